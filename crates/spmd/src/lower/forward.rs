//! The forward pass, and how any step gets a value in the layout that it needs.

use shardwise_graph::{Kept, OperatorId, TensorId, Traffic};
use shardwise_layout::{Layout, Strategy};
use smallvec::smallvec;

use super::stages::Chunk;
use super::{Buffers, Lowering};
use crate::{Action, BufferId, Content, Pass, Phase, Use};

impl Lowering<'_> {
    pub(super) fn forward(&mut self, chunk: &Chunk) {
        chunk.operators.iter().for_each(|&operator| self.compute(operator));
        for &output in &chunk.outputs {
            let value = self.value(output, &self.output_layout(output));
            self.out.step(Action::Emit, smallvec![value], smallvec![]);
        }
    }

    /// Runs a planned operator forward.
    pub(super) fn compute(&mut self, operator: OperatorId) {
        self.out.serves = operator;
        if self.flow.tables.answers(operator) {
            return self.assemble_lookups();
        }
        let (strategy, own) = (self.strategy(operator), &self.flow.graph.operators[operator]);
        let inputs = (0..own.inputs.len()).map(|input| self.input(operator, input)).collect();
        for (&tensor, buffer) in own.outputs.iter().zip(self.run(operator, strategy, inputs)) {
            self.copies(tensor).source = Some(buffer);
        }
    }

    /// Outputs stay as they are held.
    pub(super) fn output_layout(&self, output: TensorId) -> Layout {
        let Some((root, _)) = self.flow.root_of(output) else { return Layout::repeated(&self.sharding.mesh) };
        self.holding(root).used.value.renumber(|part| self.flow.part_in_view(output, part))
    }

    /// One input of a planned operator, as its strategy needs it.
    pub(super) fn input(&mut self, operator: OperatorId, input: usize) -> BufferId {
        let strategy = self.strategy(operator);
        let layout = self.flow.node(operator).refined.input(input, strategy).value;
        let value = self.value(self.flow.graph.operators[operator].inputs[input], &layout);
        let Some(widened) = (input == 0).then(|| self.out.widened(operator, strategy)).flatten() else { return value };
        self.out.halo(operator, strategy, Pass::Forward, value, widened);
        widened
    }

    pub(super) fn value(&mut self, tensor: TensorId, layout: &Layout) -> BufferId {
        let Some((root, parts)) = self.flow.root_of(tensor) else {
            if self.transposed.is_none() {
                return self.demand(tensor, layout);
            }
            let whole = self.demand(tensor, &Layout::repeated(&self.sharding.mesh));
            return self.route(tensor, whole, layout);
        };
        let held = self.held(root);
        let routed = self.route(root, held, &layout.renumber(|part| parts[usize::from(part)]));
        self.views(tensor, root).into_iter().rev().fold(routed, |buffer, view| {
            let strategy = self.flow.node(view).refined.strategy_for_input(0, self.out.layout(buffer));
            self.run(view, &strategy, smallvec![buffer])[0]
        })
    }

    /// The copy of a root that its consumers read in this pass.
    pub(super) fn held(&mut self, root: TensorId) -> BufferId {
        let (pass, copies) = (usize::from(self.out.phase != Phase::Forward), self.copies(root).clone());
        if let Some(held) = copies.held[pass] {
            return held;
        }
        let holding = self.holding(root);
        let held = if self.flow.is_parameter(root) {
            self.fetch(root)
        } else if let Some(rest) = copies.rest {
            self.out.go(rest, &holding.used.value)
        } else {
            let source = copies.source.expect("operators are in order");
            let held = self.route(root, source, &holding.used.value);
            if self.out.phase == Phase::Forward {
                self.copies(root).rest = match self.recomputer(root) {
                    Some(producer) => self.is_kept_all_the_same(root, producer).then_some(held),
                    None => self.rest(root, source, held),
                };
            }
            held
        };
        *self.copies(root).held[pass].insert(held)
    }

    /// What the backward pass starts from, unless it is `source`.
    fn rest(&mut self, root: TensorId, source: BufferId, held: BufferId) -> Option<BufferId> {
        let (own, holding, staging) = (self.flow.roots[root].as_ref()?, self.holding(root), &self.sharding.staging);
        let is_here = |used: &Use| staging.chunk_of(used.operator) == self.out.chunk;
        let bytes = |buffer: BufferId| self.out.program.buffers[buffer].bytes;
        // What its producer keeps anyway is routed again, not kept twice.
        if own.kept_by_producer || !own.uses.iter().any(is_here) {
            None
        } else if own.kept_by_consumer && holding.is_gathered_again() {
            Some(self.out.go(held, &holding.storage.rest))
        } else {
            (own.kept_by_consumer || bytes(held) <= bytes(source)).then_some(held)
        }
    }

    /// Runs an operator forward and gives its outputs.
    fn run(&mut self, operator: OperatorId, strategy: &Strategy, inputs: Buffers) -> Buffers {
        let node = self.flow.node(operator);
        let tensors = self.flow.graph.operators[operator].outputs.iter().enumerate();
        let outputs: Buffers = tensors
            .map(|(index, &tensor)| {
                self.out.buffer(Content::Value(tensor), node.refined.output(index, strategy).value, None)
            })
            .collect();
        if node.refined.rule.traffic == Traffic::View {
            self.out.share(outputs[0], inputs[0]);
        }
        self.extras[operator].clear();
        for kept in node.kept() {
            if let Kept::Extra { factors, dtype } = kept {
                self.extras[operator].push(self.out.internal(operator, strategy, factors, *dtype));
            }
        }
        let written = outputs.iter().chain(&self.extras[operator]).copied().collect();
        self.out.call(operator, strategy, Pass::Forward, inputs, written);
        outputs
    }

    /// Computes just the wanted shard of a tensor that depends on no parameter.
    fn demand(&mut self, tensor: TensorId, layout: &Layout) -> BufferId {
        let wanted = (tensor, layout.clone());
        // A stack of our own, since such chains can be as long as the graph.
        let mut pending = Vec::from_iter((!self.on_demand.contains_key(&wanted)).then(|| wanted.clone()));
        while let Some((tensor, layout)) = pending.last().cloned() {
            let missing = self.try_to_make(tensor, &layout);
            if missing.is_empty() {
                pending.pop();
            }
            pending.extend(missing);
        }
        self.on_demand[&wanted]
    }

    /// Makes an on-demand tensor, or lists what must be made first.
    fn try_to_make(&mut self, tensor: TensorId, layout: &Layout) -> Vec<(TensorId, Layout)> {
        if self.on_demand.contains_key(&(tensor, layout.clone())) {
            return Vec::new();
        }
        let near = match self.flow.producers[tensor] {
            None => {
                let loaded = self.out.buffer(Content::Value(tensor), layout.summed(), None);
                self.out.make_resident(loaded);
                self.out.step(Action::Load, smallvec![], smallvec![loaded]);
                loaded
            }
            Some((operator, index)) => {
                let (refined, own) = (&self.flow.node(operator).refined, &self.flow.graph.operators[operator]);
                let strategy = refined.strategy_for_output(index, &layout.summed());
                let near = (tensor, refined.output(index, &strategy).value);
                if !self.on_demand.contains_key(&near) {
                    let inputs = own.inputs.iter().enumerate();
                    let mut needs: Vec<_> =
                        inputs.map(|(index, &input)| (input, refined.input(index, &strategy).value)).collect();
                    let Some(inputs) = needs.iter().map(|need| self.on_demand.get(need).copied()).collect() else {
                        needs.retain(|need| !self.on_demand.contains_key(need));
                        return needs;
                    };
                    for (&output, buffer) in own.outputs.iter().zip(self.run(operator, &strategy, inputs)) {
                        self.on_demand.insert((output, self.out.layout(buffer).clone()), buffer);
                    }
                }
                self.on_demand[&near]
            }
        };
        let exact = self.out.go(near, layout);
        self.on_demand.insert((tensor, layout.clone()), exact);
        Vec::new()
    }
}
