//! What saves memory beyond the strategies: switches that the user sets in MindSpore.

use fixedbitset::FixedBitSet;
use itertools::{Itertools, iproduct};
use shardwise_graph::OperatorId;
use shardwise_import::mindir::{Primitive, RECOMPUTED};
use shardwise_layout::{Layout, Layouts, Mesh, Shape};
use shardwise_spmd::{Element, Flow, Holding, Storage};

use super::grid::{halve_first, twos};
use crate::recompute::can_run_again;
use crate::segments::layer;
use crate::{Recipe, Recompute};

/// The optimizer leaves a smaller parameter as it is: the default of `parallel_optimizer_threshold`.
const LEAST_SHARDED_BYTES: u64 = 64 << 10;
/// Recomputation is tried on these quarters of the layers.
const QUARTERS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Settings {
    /// Of the parallel optimizer, or 0 without it. Level 1 gathers parameters once a step, and level 3 in both passes.
    pub optimizer_level: u8,
    /// So many of the first numbered cells are recomputed.
    pub layers: usize,
}

impl Settings {
    pub fn all(flow: &Flow, recompute: Option<Recompute>) -> Vec<Self> {
        let may_recompute = !flow.job.inference && recompute.is_none_or(|most| most == Recompute::Full);
        let layers = if may_recompute { layers(flow).count() } else { 0 };
        let counts = (0..=QUARTERS).map(|quarters| (layers * quarters).div_ceil(QUARTERS)).dedup();
        let levels = if flow.job.inference { &[0][..] } else { &[0, 1, 3] };
        iproduct!(counts, levels).map(|(layers, &optimizer_level)| Self { optimizer_level, layers }).collect()
    }

    pub fn of(recipe: Recipe, flow: &Flow) -> Self {
        let zero = recipe.zero.unwrap_or(if recipe.fsdp > 1 { 3 } else { 0 });
        let layers = if recipe.recompute == Recompute::Full { layers(flow).count() } else { 0 };
        Self { optimizer_level: if zero == 2 { 1 } else { zero }, layers }
    }

    /// The paths of the cells to recompute.
    pub fn cells<'a>(self, flow: &Flow<'a>) -> Vec<&'a str> {
        layers(flow).take(self.layers).collect()
    }

    /// The operators that the model marks, and those in these cells whose results stay in the cell.
    pub fn recomputed(self, flow: &Flow, primitives: &[Primitive]) -> FixedBitSet {
        let (cells, operators) = (self.cells(flow), &flow.graph.operators);
        let cell = |id: OperatorId| layer(&operators[id].scope);
        let is_inner = |&id: &OperatorId| {
            let mut roots = operators[id].outputs.iter().filter_map(|&output| flow.roots[output].as_ref());
            cell(id).is_some_and(|own| cells.contains(&own))
                && roots.all(|root| !root.is_output && root.uses.iter().all(|used| cell(used.operator) == cell(id)))
        };
        let marked = primitives.iter().filter(|own| own.is_recomputed).filter_map(|own| own.operator);
        let all = marked.chain(operators.indices().filter(|_| !cells.is_empty()).filter(is_inner));
        all.filter(|&id| flow.node(id).has_backward() && can_run_again(flow, id)).map(OperatorId::index).collect()
    }

    /// A parameter that is used in this layout. The optimizer cuts its first dimension among all its repeats, or not at all.
    pub fn parameter(self, shape: &Shape, element: Element, used: Layout, mesh: &Mesh) -> Holding {
        let repeats = used.repeated_axes() & mesh.live_axes();
        let is_sharded = self.optimizer_level > 0
            && element.gradient
            && shape.largest_shard(&used, mesh).saturating_mul(element.dtype.bytes()) >= LEAST_SHARDED_BYTES
            && usize::from(twos(shape.local(&used, mesh, 0).first().copied())) >= repeats.len();
        let state = if is_sharded { halve_first(shape, used.clone(), repeats.iter()) } else { used.clone() };
        let rest = if self.optimizer_level == 3 { state.clone() } else { used.clone() };
        Holding { storage: Storage { rest, state, whole_gradient: false }, ..activation(used, mesh) }
    }
}

pub(super) fn activation(value: Layout, mesh: &Mesh) -> Holding {
    Holding::plain(Layouts { gradient: value.dual(mesh), value })
}

/// The numbered cells that the model does not mark already.
fn layers<'a>(flow: &Flow<'a>) -> impl Iterator<Item = &'a str> {
    let unmarked = flow.graph.operators.iter().filter(|own| !own.name.starts_with(RECOMPUTED));
    unmarked.filter_map(|own| layer(&own.scope)).unique()
}
