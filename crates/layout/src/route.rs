//! The steps that take a tensor from one layout to another.

use itertools::Itertools;

use crate::{Axes, Collective, Layout, Mesh, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    /// Each device keeps its own piece of a repeated tensor.
    Slice,
    /// A repeated tensor becomes a partial sum: the first device keeps it and the others take zeros.
    Zero,
    Exchange(Collective),
}

impl Move {
    /// The move whose matrix is this one's transpose. That of a slice pads with zeros.
    pub fn transposed(self) -> Self {
        match self {
            Self::Slice => Self::Zero,
            Self::Zero => Self::Slice,
            Self::Exchange(Collective::AllGather) => Self::Exchange(Collective::ReduceScatter),
            Self::Exchange(Collective::ReduceScatter) => Self::Exchange(Collective::AllGather),
            own => own,
        }
    }

    /// The name in plan files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slice => "slice",
            Self::Zero => "zero",
            Self::Exchange(collective) => collective.name(),
        }
    }
}

/// One move among the devices that differ only along `axes`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hop {
    pub kind: Move,
    pub axes: Axes,
    pub to: Layout,
}

pub type Route = Vec<Hop>;

impl Hop {
    /// The elements that the move is priced by, given the largest shards before and after it: what enters it, padded as
    /// uneven shards are, or for a slice what is copied.
    pub fn volume(kind: Move, group_size: u64, before: u64, after: u64) -> u64 {
        match kind {
            Move::Slice => after,
            Move::Exchange(Collective::ReduceScatter) => after.saturating_mul(group_size),
            Move::Exchange(Collective::AllToAll) => before.max(after),
            _ => before,
        }
    }

    /// The route that needs no search: gather what is cut wrongly, cut what is missing, then finish or start sums. It
    /// is the cheapest when one layout only adds cuts to the other.
    pub fn direct(shape: &Shape, from: &Layout, to: &Layout) -> Route {
        let mut route = Route::new();
        if from == to {
            return route;
        }
        let mut at = from.clone();
        let differing =
            from.placements().iter().zip(to.placements()).positions(|(have, want)| have != want).collect::<Axes>();
        let parts = |layout, axes: Axes| {
            shape.part_ids().filter(move |&part| axes.iter().any(|axis| Layout::part_on(layout, axis) == Some(part)))
        };
        let mut hop = |at: &mut Layout, kind, axes: Axes, next: Layout| {
            if !axes.is_empty() {
                route.push(Self { kind, axes, to: next.clone() });
                *at = next;
            }
        };
        for part in parts(from, differing) {
            let (have, want) = (at.axes_on(part), to.axes_on(part));
            let common = have.iter().zip(&want).take_while(|(a, b)| a == b).count();
            let axes = have[common..].iter().copied().collect();
            let next = at.clone().repeat(axes);
            hop(&mut at, Move::Exchange(Collective::AllGather), axes, next);
        }
        let (partial, uncut) = (from.partial_axes(), to.cut_axes() - at.cut_axes());
        for part in parts(to, uncut) {
            let missing = to.axes_on(part).into_iter().skip(at.axes_on(part).len());
            for (summing, run) in &missing.chunk_by(|&axis| partial.contains(axis)) {
                let next = at.clone().cut(part, run);
                let kind = if summing { Move::Exchange(Collective::ReduceScatter) } else { Move::Slice };
                let axes = next.cut_axes() - at.cut_axes();
                hop(&mut at, kind, axes, next);
            }
        }
        let axes = at.partial_axes() - to.partial_axes();
        let next = at.clone().repeat(axes);
        hop(&mut at, Move::Exchange(Collective::AllReduce), axes, next);
        hop(&mut at, Move::Zero, to.partial_axes() - partial, to.clone());
        route
    }

    /// Each hop's kind, axes and volume along a route.
    pub fn volumes<'a>(
        route: &'a [Self],
        shape: &'a Shape,
        from: &Layout,
        mesh: &'a Mesh,
    ) -> impl Iterator<Item = (Move, Axes, u64)> + 'a {
        route.iter().scan(shape.largest_shard(from, mesh), move |before, hop| {
            let after = shape.largest_shard(&hop.to, mesh);
            let volume = Self::volume(hop.kind, mesh.group_size(hop.axes), std::mem::replace(before, after), after);
            Some((hop.kind, hop.axes, volume))
        })
    }
}
