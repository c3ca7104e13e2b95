//! What changes when each backward route is the transpose of a forward one, as in MindSpore.
//!
//! Every repeated value then has a partial gradient. Each consumer's copy is routed from the producer's and kept,
//! and consumers that want the same layout share one. Inputs arrive whole.

use rustc_hash::FxHashMap;
use shardwise_graph::TensorId;
use shardwise_layout::{Hop, Layout};
use smallvec::smallvec;

use super::{Buffers, Lowering};
use crate::{Action, BufferId, Content};

#[derive(Default)]
pub(super) struct Transposed {
    routed: FxHashMap<(BufferId, Layout), BufferId>,
    /// A sum of the terms in each layout, which travels when all are there.
    terms: FxHashMap<TensorId, Buffers>,
}

impl Lowering<'_> {
    fn notes(&mut self) -> &mut Transposed {
        self.transposed.as_mut().expect("routes are transposed")
    }

    pub(super) fn route_once(&mut self, root: TensorId, buffer: BufferId, to: &Layout) -> BufferId {
        let key = (buffer, to.clone());
        if let Some(&routed) = self.notes().routed.get(&key) {
            return routed;
        }
        let (from, mesh) = (self.out.layout(buffer), &self.sharding.mesh);
        let route = if matches!(self.out.program.buffers[buffer].content, Content::Gradient(_)) {
            let start = to.dual(mesh);
            let forward = (self.find_route)(root, &start, &from.dual(mesh));
            let before = |at: usize| at.checked_sub(1).map_or(&start, |earlier| &forward[earlier].to);
            let back = |(at, hop): (usize, &Hop)| Hop {
                kind: hop.kind.transposed(),
                axes: hop.axes,
                to: before(at).dual(mesh),
            };
            forward.iter().enumerate().rev().map(back).collect()
        } else {
            (self.find_route)(root, from, to)
        };
        let routed = self.out.follow(buffer, route);
        self.notes().routed.insert(key, routed);
        routed
    }

    /// Says whether the term now waits for others of its layout.
    pub(super) fn defer_term(&mut self, root: TensorId, mut term: BufferId) -> bool {
        let Some(notes) = self.transposed.as_mut().filter(|_| !self.flow.is_parameter(root)) else { return false };
        let (terms, layout) = (notes.terms.entry(root).or_default(), self.out.layout(term).clone());
        if let Some(at) = terms.iter().position(|&earlier| *self.out.layout(earlier) == layout) {
            term =
                self.out.derive(Action::Add, smallvec![terms.remove(at), term], layout, self.flow.elements[root].dtype);
        }
        terms.push(term);
        true
    }

    pub(super) fn settle_terms(&mut self, root: TensorId) {
        let terms = self.transposed.as_mut().and_then(|notes| notes.terms.remove(&root));
        terms.into_iter().flatten().for_each(|term| self.add_to_gradient(root, term));
    }
}
