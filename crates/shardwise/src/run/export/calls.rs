//! An operator's calls on one rank.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;
use shardwise_graph::{Kept, OperatorId};
use shardwise_layout::{Axes, Layout, PartId, Port, Shape, Strategy, Stretches};
use shardwise_spmd::{self as spmd, Element, Pass, Role};

use super::Export;
use crate::run::{Block, Call, Operand, Region, Work};

impl Export<'_> {
    pub(super) fn forward(
        &mut self,
        call: &spmd::Call,
        mut inputs: Vec<Option<usize>>,
        mut outputs: Vec<Option<usize>>,
    ) {
        let node = self.flow.node(call.operator);
        inputs.truncate(node.inputs.len());
        outputs.truncate(node.outputs.len());
        let runs_again = !self.is_backward && self.run_again.contains(&call.operator);
        if node.has_backward() && self.flow.roles[call.operator] == Role::Planned && !runs_again {
            let by_product = self.fresh();
            self.by_products.insert(call.operator, by_product);
            outputs.push(Some(by_product));
        }
        self.push_varying(self.variation(call), |own| Work::Forward { call: own.call(call) }, inputs, outputs);
    }

    pub(super) fn backward(&mut self, call: &spmd::Call, read: Vec<Option<usize>>, written: Vec<Option<usize>>) {
        let node = self.flow.node(call.operator);
        let (mut read, mut written) = (read.into_iter().flatten(), written.into_iter().flatten());
        let kept: FxHashMap<_, _> = node.kept().zip(read.by_ref()).collect();
        let operands = chain((0..node.inputs.len()).map(Kept::Input), (0..node.outputs.len()).map(Kept::Output));
        let mut inputs = operands.map(|operand| kept.get(&operand).copied()).collect_vec();
        inputs.extend(node.outputs.iter().map(|output| output.gradient.then(|| read.next()).flatten()));
        inputs.push(self.by_products.remove(&call.operator));
        let outputs = node.inputs.iter().map(|input| input.gradient.then(|| written.next()).flatten()).collect();
        self.push_varying(self.variation(call), |own| Work::Backward { call: own.call(call) }, inputs, outputs);
    }

    /// What a rank owns of the first input under the operator's window, and what its windows cover.
    fn blocks(&self, operator: OperatorId, strategy: &Strategy, rank: u64) -> (Block, Block) {
        let (refined, mesh) = (&self.flow.node(operator).refined, &self.program.mesh);
        let sizes = refined.inputs.first().filter(|_| !refined.rule.reaches.is_empty()).map(|port| port.shape.sizes());
        let along = |(dimension, size)| match refined.cut_reaches(strategy, mesh).find(|it| it.dimension == dimension) {
            Some(reach) => {
                let Stretches { owned, needed } = refined.stretches(reach, strategy, mesh, rank);
                ((owned.start, owned.end), (needed.start, needed.end))
            }
            None => ((0, size), (0, size)),
        };
        sizes.into_iter().flatten().enumerate().skip(2).map(along).unzip()
    }

    pub(super) fn halo(&self, operator: OperatorId, strategy: &Strategy, axes: Axes, pass: Pass) -> Work {
        let members = self.program.mesh.group(axes, self.rank);
        let (owned, needed) = members.iter().map(|&member| self.blocks(operator, strategy, member)).unzip();
        let (had, wanted) = if pass == Pass::Forward { (owned, needed) } else { (needed, owned) };
        let member = members.partition_point(|&member| member < self.rank);
        Work::Halo { axes: axes.iter().collect(), member, had, wanted }
    }

    fn experts(&self, call: &spmd::Call) -> Block {
        let (refined, mesh) = (&self.flow.node(call.operator).refined, &self.program.mesh);
        let Some([_, _, experts]) = refined.routed().next() else { return Block::new() };
        let holds = |(at, port): (usize, &Port)| Some((at, port.parts[experts]?));
        let (input, part) = refined.inputs.iter().enumerate().find_map(holds).expect("some input has the experts");
        let (shape, layout) = (&refined.inputs[input].shape, refined.input(input, &call.strategy).value);
        let inner = shape.sizes()[0] / shape.part(part).size;
        let held = |member| shape.ranges(&layout, mesh, member).swap_remove(part.into());
        let members = mesh.group(refined.statistics_axes(&call.strategy), self.rank);
        members.into_iter().map(held).map(|own| (own.start * inner, own.end * inner)).collect()
    }

    fn call(&self, call: &spmd::Call) -> Box<Call> {
        let (operator, node) = (&self.flow.graph.operators[call.operator], self.flow.node(call.operator));
        let (refined, strategy, mesh, rank) = (&node.refined, &call.strategy, &self.program.mesh, self.rank);
        let operand = |port: &Port, layout: Layout, &Element { dtype, gradient }: &Element, what: Kept| Operand {
            region: Region::new(&port.shape, &layout, mesh, rank),
            dtype,
            gradient,
            kept: node.kept().contains(&what),
        };
        let input = |(at, port)| operand(port, refined.input(at, strategy).value, &node.inputs[at], Kept::Input(at));
        let output =
            |(at, port)| operand(port, refined.output(at, strategy).value, &node.outputs[at], Kept::Output(at));
        let mut factors = BTreeMap::new();
        for (id, factor) in refined.rule.factors.iter().enumerate() {
            let axes = PartId::try_from(id).into_iter().flat_map(|id| strategy.0.axes_on(id));
            let held = Shape::plain([factor.size]).local(&Layout::repeated(mesh).cut(0, axes), mesh, rank)[0];
            let count: &mut u64 = factors.entry(factor.name).or_insert(1);
            *count = count.saturating_mul(held);
        }
        Box::new(Call {
            name: operator.name.clone(),
            op: operator.op.clone(),
            indexes_from_zero: operator.indexes_from_zero,
            inputs: refined.inputs.iter().enumerate().map(input).collect(),
            outputs: refined.outputs.iter().enumerate().map(output).collect(),
            factors,
            statistics_axes: refined.statistics_axes(strategy).iter().collect(),
            experts: self.experts(call),
            covered: self.blocks(call.operator, strategy, rank).1,
            on_demand: self.flow.roles[call.operator] == Role::OnDemand,
        })
    }
}
