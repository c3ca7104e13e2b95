//! From a sharding to its program.

mod backward;
mod builder;
mod forward;
mod overlap;
mod parameters;
mod recompute;
mod stages;
mod tables;
mod transposed;

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashMap;
use shardwise_graph::{OperatorId, TensorId};
use shardwise_layout::{Collective, Hop, Layout, Move, Placement, Route, Strategy};
use smallvec::SmallVec;

use self::builder::Builder;
use self::overlap::Chain;
pub use self::overlap::Overlap;
use self::transposed::Transposed;
use crate::{BufferId, Flow, Holding, Phase, Program, Sharding};

type Buffers = SmallVec<[BufferId; 4]>;
type OnDemand = FxHashMap<(TensorId, Layout), BufferId>;

/// `route` gives the way from one layout of a root to another, within one microbatch.
pub fn lower(
    flow: &Flow,
    sharding: &Sharding,
    overlap: Overlap,
    route: &dyn Fn(TensorId, &Layout, &Layout) -> Route,
) -> Program {
    lower_with(flow, sharding, overlap, route, None)
}

/// The program of a framework that differentiates its own forward collectives, for the simulator alone: see
/// [`transposed`]. `route` is asked only for values' routes.
pub fn lower_transposed(
    flow: &Flow,
    sharding: &Sharding,
    overlap: Overlap,
    route: &dyn Fn(TensorId, &Layout, &Layout) -> Route,
) -> Program {
    lower_with(flow, sharding, overlap, route, Some(Transposed::default()))
}

fn lower_with(
    flow: &Flow,
    sharding: &Sharding,
    overlap: Overlap,
    route: &dyn Fn(TensorId, &Layout, &Layout) -> Route,
    transposed: Option<Transposed>,
) -> Program {
    let lifted = sharding.staging.microbatches.as_ref().map(|(count, batching)| batching.lift(sharding, *count));
    let sharding = lifted.as_ref().unwrap_or(sharding);
    let mut lowering = Lowering {
        flow,
        sharding,
        find_route: route,
        out: Builder::new(flow, sharding),
        copies: FxHashMap::with_capacity_and_hasher(sharding.holdings.iter().flatten().count(), Default::default()),
        extras: index_vec![Buffers::new(); flow.graph.operators.len()],
        on_demand: OnDemand::default(),
        set_aside: Vec::new(),
        fetches: Vec::new(),
        flushes: Vec::new(),
        underway: Default::default(),
        transposed,
    };
    let chunks = stages::chunks(flow, &sharding.staging);
    lowering.ask_tables();
    lowering.forward(&chunks[0]);
    for chunk in &chunks[1..] {
        lowering.send_values(chunk);
        lowering.forward(chunk);
    }
    lowering.out.phase = Phase::Backward;
    for chunk in chunks.iter().rev() {
        lowering.backward(chunk);
        lowering.send_gradients(chunk);
    }
    lowering.accumulate_tables();
    lowering.out.phase = Phase::Optimizer;
    lowering.update_tables();
    lowering.update_parameters();
    let Lowering { out, fetches, flushes, .. } = lowering;
    overlap.schedule(out.finish(), fetches, flushes)
}

/// The buffers that a root has in one chunk.
#[derive(Clone, Default)]
struct Copies {
    /// As its operator gave it or the chunk received it, or as a parameter is stored.
    source: Option<BufferId>,
    /// As its consumers read it, in each pass.
    held: [Option<BufferId>; 2],
    /// What the backward pass starts from.
    rest: Option<BufferId>,
    /// The sum of its gradient so far.
    gradient: Option<BufferId>,
    /// How many terms of a parameter's are still to come.
    missing_terms: usize,
}

struct Lowering<'a> {
    flow: &'a Flow<'a>,
    sharding: &'a Sharding,
    find_route: &'a dyn Fn(TensorId, &Layout, &Layout) -> Route,
    out: Builder<'a>,
    /// By chunk and root.
    copies: FxHashMap<(u32, TensorId), Copies>,
    extras: IndexVec<OperatorId, Buffers>,
    /// Of the chunk that is being lowered, and of those whose backward passes are still to come.
    on_demand: OnDemand,
    set_aside: Vec<OnDemand>,
    /// The steps that bring parameters in and take their gradients out, which are scheduled last.
    fetches: Vec<Chain>,
    flushes: Vec<Chain>,
    underway: tables::Underway,
    transposed: Option<Transposed>,
}

impl<'a> Lowering<'a> {
    fn strategy(&self, operator: OperatorId) -> &'a Strategy {
        self.sharding.strategies[operator].as_ref().expect("a planned operator has a strategy")
    }

    fn holding(&self, root: TensorId) -> &'a Holding {
        self.sharding.holdings[root].as_ref().expect("a root that is used has a holding")
    }

    fn copies(&mut self, root: TensorId) -> &mut Copies {
        self.copies.entry((self.out.chunk, root)).or_default()
    }

    /// Takes a root's value or gradient to `to` by the cheapest route.
    fn route(&mut self, root: TensorId, buffer: BufferId, to: &Layout) -> BufferId {
        let from = self.out.layout(buffer);
        if from == to {
            return buffer;
        }
        if self.transposed.is_some() {
            return self.route_once(root, buffer, to);
        }
        if self.out.program.microbatches == 1 {
            let route = (self.find_route)(root, from, to);
            return self.out.follow(buffer, route);
        }
        let ((from, last), (within, _)) = (from.without_last_axis(), to.without_last_axis());
        let route = if from == within { Route::new() } else { (self.find_route)(root, &from, &within) };
        let near = route.into_iter().fold(buffer, |buffer, hop| {
            let hop = Hop { to: hop.to.with_last_axis(last), ..hop };
            match self.serves_all_microbatches(root, self.out.layout(buffer), &hop) {
                true => self.out.follow(buffer, vec![hop]),
                false => self.out.go(buffer, &hop.to),
            }
        });
        self.out.go(near, to)
    }

    /// A route is found for one size of the batch. A permute that reorders its cuts needs even shards in every microbatch.
    fn serves_all_microbatches(&self, root: TensorId, from: &Layout, hop: &Hop) -> bool {
        let (mesh, (_, last)) = (&self.sharding.mesh, from.without_last_axis());
        let (Move::Exchange(Collective::Permute), Placement::Cut { part, .. }) = (hop.kind, last) else { return true };
        let cuts = |layout: &Layout| layout.axes_on(part).into_iter().map(|axis| mesh.sizes()[axis]);
        cuts(from).eq(cuts(&hop.to)) || self.flow.shapes[root].part(part).size.is_multiple_of(from.pieces(part, mesh))
    }

    /// The views between a tensor and its root, from the tensor back.
    fn views(&self, tensor: TensorId, root: TensorId) -> SmallVec<[OperatorId; 4]> {
        let view_of = |tensor: TensorId| self.flow.producers[tensor].filter(|_| tensor != root).map(|(view, _)| view);
        std::iter::successors(view_of(tensor), |&view| view_of(self.flow.graph.operators[view].inputs[0])).collect()
    }
}
