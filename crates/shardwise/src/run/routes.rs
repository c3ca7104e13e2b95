//! The routes that a plan priced, and the cheapest ones for tensors whose size has changed since.

use std::cell::RefCell;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_cost::Machine;
use shardwise_graph::TensorId;
use shardwise_layout::{Collective, Hop, Layout, Move, Route, Router, Shape};
use shardwise_spmd::Flow;

use crate::Plan;
use crate::plan_file::Transfer;

const MOVES: [Move; 7] = [
    Move::Slice,
    Move::Zero,
    Move::Exchange(Collective::AllGather),
    Move::Exchange(Collective::ReduceScatter),
    Move::Exchange(Collective::AllReduce),
    Move::Exchange(Collective::AllToAll),
    Move::Exchange(Collective::Permute),
];

pub(super) struct Routes<'a> {
    flow: &'a Flow<'a>,
    machine: Machine<'a>,
    /// Each tensor's hops in the plan that are not yet taken. Lowering asks for them in their order.
    ahead: RefCell<FxHashMap<&'a str, Vec<&'a Transfer>>>,
    routers: RefCell<FxHashMap<(&'a Shape, u64), Router>>,
}

impl<'a> Routes<'a> {
    pub fn new(plan: &'a Plan, flow: &'a Flow<'a>, machine: Machine<'a>) -> Self {
        let hops = plan.routes.iter().filter(|hop| !["send", "pool"].contains(&hop.kind.as_str()));
        let ahead = hops.into_group_map_by(|hop| hop.tensor.as_str()).into_iter().collect();
        Self { flow, machine, ahead: RefCell::new(ahead), routers: RefCell::default() }
    }

    pub fn between(&self, root: TensorId, from: &Layout, to: &Layout) -> Route {
        self.planned(root, from, to).unwrap_or_else(|| {
            let (shape, bytes) = (&self.flow.shapes[root], self.flow.elements[root].dtype.bytes());
            let price = |kind, axes, volume| self.machine.move_seconds(kind, axes, volume as f64 * bytes as f64) * 1e9;
            let new = || Router::new(shape, &self.machine.mesh, |kind, axes, volume| price(kind, axes, volume) as u64);
            self.routers.borrow_mut().entry((shape, bytes)).or_insert_with(new).route(from, to)
        })
    }

    fn planned(&self, root: TensorId, from: &Layout, to: &Layout) -> Option<Route> {
        let [from, to] = [from, to].map(|layout| self.flow.shapes[root].notation(layout));
        let mut ahead = self.ahead.borrow_mut();
        let hops = ahead.get_mut(self.flow.graph.tensors[root].name.as_str())?;
        let chains = hops.iter().positions(|hop| hop.from == from).filter_map(|first| {
            let leads_on = |&at: &usize| at == first || (hops[at].from == hops[at - 1].to && hops[at].from != from);
            Some((first, (first..hops.len()).take_while(leads_on).find(|&at| hops[at].to == to)?))
        });
        // A longer chain may be the end of one route and the start of the next.
        let (first, last) = chains.min_by_key(|(first, last)| last - first)?;
        hops.drain(first..=last).map(|hop| self.hop(hop)).collect()
    }

    fn hop(&self, hop: &Transfer) -> Option<Hop> {
        let mesh = &self.machine.mesh;
        let kind = MOVES.into_iter().find(|kind| kind.name() == hop.kind)?;
        let axes = hop.axes.iter().map(|&axis| (axis < mesh.rank()).then_some(axis)).collect::<Option<_>>()?;
        Some(Hop { kind, axes, to: Shape::parse(&hop.to, mesh)?.1 })
    }
}
