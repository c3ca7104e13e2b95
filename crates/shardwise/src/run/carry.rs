//! Carries a plan's cuts over to a graph: the one it was made for, or the same model at other sizes or in eval mode.
//!
//! Operators are matched by name. Whatever has no match follows its input, so the result is always a valid sharding.

use index_vec::{IndexVec, index_vec};
use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;
use shardwise_graph::ops::Reduction;
use shardwise_graph::{FactorKind, Op, OperatorId, TensorId};
use shardwise_layout::{Axes, Layout, Layouts, Mesh, PartId, RefinedRule, Shape, Strategy};
use shardwise_spmd::{Flow, Holding, Root, Sharding, Storage};

use super::staging::staging;
use super::{parse, record};
use crate::plan_file::{HoldingPlan, OperatorPlan};
use crate::{Error, Plan};

/// The part of `new` that gives every device the very elements that this cut of `old` gives it.
pub(super) fn same_part(old: &Shape, part: PartId, pieces: u64, new: &Shape) -> Option<PartId> {
    let size = old.part(part).size;
    new.parts_of(old.part(part).dimension).find(|&own| {
        let sizes = [size, new.part(own).size];
        new.outer(own) == old.outer(part) && (sizes[1] == size || sizes.iter().all(|it| it.is_multiple_of(pieces)))
    })
}

/// The part of `new` that most likely stands for this one, when sizes have changed.
fn similar_part(old: &Shape, part: PartId, new: &Shape) -> Option<PartId> {
    let dimension = old.part(part).dimension;
    let (before, mut now) = (old.parts_of(dimension), new.parts_of(dimension));
    if before.len() == now.len() {
        return Some(now.start + part - before.start);
    }
    let as_large = now.clone().find(|&own| new.part(own).size == old.part(part).size);
    as_large.or_else(|| now.find(|&own| new.outer(own) == old.outer(part)))
}

/// Moves each cut to the part that `part_of` gives, and drops it where there is none.
pub(super) fn recut(old: &Shape, layout: &Layout, mesh: &Mesh, part_of: impl Fn(PartId) -> Option<PartId>) -> Layout {
    let uncut = Layout::repeated(mesh).partial(layout.partial_axes());
    old.part_ids().fold(uncut, |new, part| match part_of(part) {
        Some(own) => new.cut(own, layout.axes_on(part)),
        None => new,
    })
}

pub(super) fn sharding(plan: &Plan, flow: &Flow, mesh: &Mesh) -> Result<Sharding, Error> {
    let graph = flow.graph;
    let planned: FxHashMap<_, _> = plan.operators.iter().map(|own| (own.name.as_str(), own)).collect();
    let mut holdings: IndexVec<TensorId, _> = index_vec![None; graph.tensors.len()];
    let is_used = |tensor: TensorId| flow.roots[tensor].as_ref().is_some_and(Root::is_used);
    for root in graph.tensors.indices().filter(|&tensor| is_used(tensor)) {
        if let Some(old) = plan.holdings.get(&record::key(flow, root)) {
            holdings[root] = holding(old, flow, root, mesh)?;
        }
        if flow.is_parameter(root) {
            holdings[root].get_or_insert_with(|| Holding::fixed(Layout::repeated(mesh)));
        }
    }
    let mut strategies = index_vec![None; graph.operators.len()];
    for id in flow.planned() {
        let (operator, refined) = (&graph.operators[id], &flow.node(id).refined);
        let strategy = match planned.get(operator.name.as_str()).filter(|old| old.kind == operator.op.kind()) {
            Some(old) => strategy(old, &operator.op, refined, mesh)?,
            None => following(flow, id, &holdings).unwrap_or_else(|| Strategy(Layout::repeated(mesh))),
        };
        for (index, &output) in operator.outputs.iter().enumerate().filter(|&(_, &output)| is_used(output)) {
            holdings[output].get_or_insert_with(|| Holding::fixed(refined.output(index, &strategy).value.summed()));
        }
        strategies[id] = Some(strategy);
    }
    Ok(Sharding { mesh: mesh.clone(), strategies, holdings, staging: staging(plan, flow)? })
}

fn holding(old: &HoldingPlan, flow: &Flow, root: TensorId, mesh: &Mesh) -> Result<Option<Holding>, Error> {
    let new = &flow.shapes[root];
    if parse(&old.used, mesh)?.0.rank != new.rank {
        return Ok(None);
    }
    let carry = |text: &str| {
        let (shape, layout) = parse(text, mesh)?;
        Ok::<_, Error>(recut(&shape, &layout, mesh, |part| match flow.is_parameter(root) {
            true => same_part(&shape, part, layout.pieces(part, mesh), new),
            false => similar_part(&shape, part, new),
        }))
    };
    let mut used = Layouts { value: carry(&old.used)?, gradient: carry(&old.gradient)? };
    if flow.roots[root].as_ref().is_some_and(|own| own.is_output) {
        used.value = used.value.summed();
    }
    let storage = Storage { rest: carry(&old.rest)?, state: carry(&old.state)?, whole_gradient: old.whole_gradient };
    Ok(Some(Holding { used, storage }))
}

/// Whether the runtime's kernel can combine the operator's statistics. The others get their inputs gathered.
fn has_rounds(op: &Op) -> bool {
    match op {
        Op::Reduce(reduce) => {
            !matches!(reduce.reduction, Reduction::Prod | Reduction::ArgMax { .. } | Reduction::ArgMin { .. })
        }
        Op::Softmax(_) | Op::CrossEntropy(_) => true,
        Op::LayerNorm(_) | Op::RmsNorm(_) | Op::GroupNorm(_) | Op::BatchNorm(_) | Op::LpNorm(_) => true,
        _ => false,
    }
}

/// Reads the strategy off the operands' layouts.
fn strategy(old: &OperatorPlan, op: &Op, refined: &RefinedRule, mesh: &Mesh) -> Result<Strategy, Error> {
    let (mut cutting, mut partial) = (Axes::NONE, Axes::NONE);
    let mut cuts = Vec::new();
    for (text, port) in chain(old.outputs.iter().zip(&refined.outputs), old.inputs.iter().zip(&refined.inputs)) {
        let (shape, layout) = parse(text, mesh)?;
        (cutting, partial) = (cutting | layout.cut_axes(), partial | layout.partial_axes());
        for part in shape.part_ids().filter(|_| shape.rank == port.shape.rank) {
            if let Some(factor) = similar_part(&shape, part, &port.shape).and_then(|own| port.factor_of(own)) {
                cuts.extend(layout.axes_on(part).into_iter().map(|axis| (axis, factor as PartId)));
            }
        }
    }
    let passing = Layout::repeated(mesh).partial(if refined.rule.linear { partial - cutting } else { Axes::NONE });
    cuts.retain(|&(_, factor)| {
        refined.rule.factors[usize::from(factor)].kind != FactorKind::Normalised || has_rounds(op)
    });
    let routed = |&(axis, factor): &(usize, PartId)| {
        let cuts_both = |&[_, tokens, experts]: &[usize; 3]| {
            tokens == usize::from(factor) && cuts.contains(&(axis, experts as PartId))
        };
        (axis, refined.routed().find(cuts_both).map_or(factor, |[routed, ..]| routed as PartId))
    };
    let cuts = cuts.iter().map(routed).unique_by(|&(axis, _)| axis);
    Ok(Strategy(cuts.fold(passing, |layout, (axis, factor)| layout.cut(factor, [axis]))))
}

/// The strategy that reads the first input that has a holding as it is held.
fn following(flow: &Flow, operator: OperatorId, holdings: &IndexVec<TensorId, Option<Holding>>) -> Option<Strategy> {
    flow.graph.operators[operator].inputs.iter().enumerate().find_map(|(input, &tensor)| {
        let (root, _) = flow.root_of(tensor)?;
        let held = holdings[root].as_ref()?.used.value.summed().renumber(|part| flow.part_in_view(tensor, part));
        Some(flow.node(operator).refined.strategy_for_input(input, &held))
    })
}
