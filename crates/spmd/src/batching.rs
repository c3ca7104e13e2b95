//! Microbatches, as one more mesh axis that cuts the batch and whose devices take turns.
//!
//! The graph stays that of the global batch, so means and counts of labels stay global. Nothing can be exchanged along
//! this axis, but sums can be finished: each microbatch adds its term to a running total.

use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashMap;
use shardwise_graph::{FactorId, FactorKind, Kept, OperatorId, TensorId};
use shardwise_layout::{Layouts, PartId, Placement, Strategy};

use crate::{Flow, Holding, Node, Sharding, Storage};

/// What a root or a planned operator is to the microbatches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Share {
    /// Each has its own stretch of this part or factor.
    Cut(PartId),
    /// The same for all, as a parameter is. Each gives a term of its gradient.
    Common,
    /// It follows from a sum over the batch, so it is right only in the last.
    Total,
}

#[derive(Debug)]
pub struct Batching {
    operators: IndexVec<OperatorId, Share>,
    roots: IndexVec<TensorId, Share>,
    gives_total: IndexVec<OperatorId, bool>,
}

impl Share {
    fn placement(self) -> Placement {
        if let Self::Cut(part) = self { Placement::cut(part) } else { Placement::Repeated }
    }
}

impl Batching {
    /// The error is the first operator that needs several microbatches at once, as a batch norm or a contrastive loss does.
    pub fn new(flow: &Flow, batch_factor: impl Fn(OperatorId) -> Option<FactorId>) -> Result<Self, OperatorId> {
        let operators = index_vec![Share::Common; flow.roles.len()];
        let (roots, gives_total) = (index_vec![Share::Common; flow.roots.len()], index_vec![false; flow.roles.len()]);
        let mut batching = Self { operators, roots, gives_total };
        for operator in flow.planned() {
            batching.add(flow, operator, batch_factor(operator)).ok_or(operator)?;
        }
        Ok(batching)
    }

    fn add(&mut self, flow: &Flow, operator: OperatorId, factor: Option<FactorId>) -> Option<()> {
        let (own, node) = (&flow.graph.operators[operator], flow.node(operator));
        let (refined, mut share) = (&node.refined, factor.map_or(Share::Common, |it| Share::Cut(it as PartId)));
        for (&tensor, port) in own.inputs.iter().zip(&refined.inputs) {
            let Some((root, parts)) = flow.root_of(tensor) else { continue };
            match (self.roots[root], factor.and_then(|factor| port.parts[factor])) {
                (Share::Cut(held), Some(wanted)) if held == parts[usize::from(wanted)] => {}
                (Share::Common, None) => {}
                (Share::Total, None) if factor.is_none() => share = Share::Total,
                _ => return None,
            }
        }
        for (&output, port) in own.outputs.iter().zip(&refined.outputs) {
            self.roots[output] = factor.map_or(share, |factor| port.parts[factor].map_or(Share::Total, Share::Cut));
        }
        let is_total = |tensor| flow.root_of(tensor).is_some_and(|(root, _)| self.roots[root] == Share::Total);
        let keeps_total = node.kept().any(|kept| match *kept {
            Kept::Input(at) => is_total(own.inputs[at]),
            Kept::Output(at) => is_total(own.outputs[at]),
            Kept::Extra { .. } => share == Share::Total,
        });
        let can_be_cut = match factor.map(|factor| refined.rule.factors[factor].kind) {
            Some(FactorKind::Parallel) => true,
            Some(FactorKind::Summed) => !refined.rule.inputs.iter().any(|input| input.added_once),
            Some(_) => false,
            None => refined.rule.reaches.is_empty(),
        };
        self.gives_total[operator] = own.outputs.iter().any(|&output| is_total(output));
        self.operators[operator] = share;
        (can_be_cut && !keeps_total).then_some(())
    }

    /// Whether microbatches have any work to share.
    pub fn cuts_anything(&self) -> bool {
        self.operators.iter().any(|share| matches!(share, Share::Cut(_)))
    }

    pub(crate) fn gives_total(&self, operator: OperatorId) -> bool {
        self.gives_total[operator]
    }

    /// Whether each microbatch takes its own term of the gradient back through the operator.
    pub(crate) fn passes_terms(&self, operator: OperatorId) -> bool {
        self.operators[operator] == Share::Common
    }

    /// The sharding with the microbatches as its mesh's last axis.
    pub(crate) fn lift(&self, sharding: &Sharding, count: u64) -> Sharding {
        let strategy = |(own, share): (&Option<Strategy>, &Share)| {
            Some(Strategy(own.as_ref()?.0.with_last_axis(share.placement())))
        };
        let holding = |(own, &share): (&Option<Holding>, &Share)| {
            let Holding { used, storage } = own.as_ref()?;
            let [value, rest, state] =
                [&used.value, &storage.rest, &storage.state].map(|layout| layout.with_last_axis(share.placement()));
            let last = if share == Share::Common { Placement::Partial } else { share.placement() };
            let used = Layouts { value, gradient: used.gradient.with_last_axis(last) };
            Some(Holding { used, storage: Storage { rest, state, ..*storage } })
        };
        Sharding {
            mesh: sharding.mesh.with_axis(sharding.mesh.rank(), count),
            strategies: sharding.strategies.iter().zip(&self.operators).map(strategy).collect(),
            holdings: sharding.holdings.iter().zip(&self.roots).map(holding).collect(),
            staging: sharding.staging.clone(),
        }
    }

    /// The flow as the largest of `count` microbatches sees it, to search on. Parts keep their numbers, even at size 1.
    pub fn slice<'a>(&self, flow: &Flow<'a>, count: u64) -> Flow<'a> {
        let shrink = |size: &mut u64| *size = size.div_ceil(count);
        let mut sliced = flow.clone();
        for (shape, share) in sliced.shapes.iter_mut().zip(&self.roots) {
            if let &Share::Cut(part) = share {
                shrink(&mut shape.parts[usize::from(part)].size);
            }
        }
        let mut known = FxHashMap::default();
        for (id, share) in sliced.node_ids.iter_mut().zip(&self.operators) {
            let &Share::Cut(factor) = share else { continue };
            *id = *known.entry((*id, factor)).or_insert_with(|| {
                let (mut refined, factor) = (flow.nodes[*id].refined.as_ref().clone(), usize::from(factor));
                shrink(&mut refined.rule.factors[factor].size);
                for port in refined.inputs.iter_mut().chain(&mut refined.outputs) {
                    if let Some(part) = port.parts[factor] {
                        shrink(&mut port.shape.parts[usize::from(part)].size);
                    }
                }
                sliced.nodes.push(Node { refined: Arc::new(refined), ..flow.nodes[*id].clone() })
            });
        }
        sliced
    }
}
