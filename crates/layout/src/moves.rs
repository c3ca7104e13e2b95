//! Every layout of a tensor, and the moves that lead from one straight to another.

use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::{SmallVec, smallvec};

use crate::{Axes, Collective, Layout, Mesh, Move, PartId, Placement, Shape};

/// A move, as the layout that it leads to sees it.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub from: u32,
    pub kind: Move,
    pub axes: Axes,
}

/// What is the same for all shapes with as many parts, on all meshes with the same live axes.
pub(crate) struct Moves {
    pub layouts: IndexSet<Layout, FxBuildHasher>,
    /// For each layout, all moves to it but the permutes.
    pub arrivals: Vec<Vec<Arrival>>,
    /// For each layout, its parts with the axes that cut them, in the order in which they do.
    cuts: Vec<SmallVec<[(PartId, u8); 8]>>,
}

impl Moves {
    /// A search asks for the same few thousands of times, so they are kept.
    pub fn of(shape: &Shape, mesh: &Mesh) -> Arc<Self> {
        type Known = FxHashMap<(usize, usize, Axes), Arc<Moves>>;
        static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
        let (mut known, key) =
            (KNOWN.lock().expect("listing moves does not panic"), (shape.parts.len(), mesh.rank(), mesh.live_axes()));
        Arc::clone(known.entry(key).or_insert_with(|| Arc::new(Self::new(shape.part_ids(), mesh))))
    }

    fn new(parts: Range<PartId>, mesh: &Mesh) -> Self {
        let placements = [Placement::Repeated, Placement::Partial].into_iter().chain(parts.clone().map(Placement::cut));
        let mut layouts: IndexSet<_, FxBuildHasher> =
            Layout::combinations(mesh, |_| placements.clone().collect()).into_iter().collect();
        let (mut arrivals, mut from) = (vec![Vec::new(); layouts.len()], 0);
        while let Some(layout) = layouts.get_index(from as usize).cloned() {
            each_move(&layout, parts.clone(), mesh, |kind, axes, to| {
                let (to, _) = layouts.insert_full(to);
                arrivals.resize(layouts.len(), Vec::new());
                arrivals[to].push(Arrival { from, kind, axes });
            });
            from += 1;
        }
        let cuts = |layout: &Layout| {
            parts
                .clone()
                .flat_map(|part| layout.axes_on(part).into_iter().map(move |axis| (part, axis as u8)))
                .collect()
        };
        Self { cuts: layouts.iter().map(cuts).collect(), layouts, arrivals }
    }

    /// The moves between layouts that have the same shards on other devices.
    pub fn permutes(&self, shape: &Shape, mesh: &Mesh) -> Permutes<'_> {
        let mut known = IndexSet::<_, FxBuildHasher>::default();
        let mut permutes = Permutes { moves: self, places: Vec::with_capacity(self.cuts.len()), groups: Vec::new() };
        for (index, (layout, cuts)) in self.layouts.iter().zip(&self.cuts).enumerate() {
            let mut shards = SmallVec::<[(PartId, u64); 4]>::new();
            let mut outer: SmallVec<_> = smallvec![1; mesh.rank()];
            for cuts in cuts.chunk_by(|a, b| a.0 == b.0) {
                let (part, axes, mut pieces) = (cuts[0].0, cuts.iter().map(|cut| usize::from(cut.1)), 1);
                for axis in axes.clone() {
                    outer[axis] = pieces;
                    pieces *= mesh.sizes()[axis];
                }
                match shape.part(part).size.is_multiple_of(pieces) {
                    true => shards.push((part, pieces)),
                    // Uneven shards depend on the order of the cuts.
                    false => shards.extend(axes.map(|axis| (part, mesh.sizes()[axis]))),
                }
            }
            let (group, _) = known.insert_full((shards, layout.partial_axes()));
            permutes.groups.resize(known.len(), SmallVec::new());
            permutes.groups[group].push(index as u32);
            permutes.places.push((group, outer));
        }
        permutes
    }
}

pub(crate) struct Permutes<'a> {
    moves: &'a Moves,
    /// For each layout, its group, and for each axis the pieces into which the axes before it have cut its part.
    places: Vec<(usize, SmallVec<[u64; 4]>)>,
    /// The layouts that have the same shards.
    groups: Vec<SmallVec<[u32; 4]>>,
}

impl Permutes<'_> {
    pub fn to(&self, to: usize) -> impl Iterator<Item = Arrival> {
        // An axis that keeps its depth still cuts elsewhere when the axes before it make another number of pieces.
        let roles = |layout: usize| self.moves.layouts[layout].placements().iter().zip(&self.places[layout].1);
        self.groups[self.places[to].0].iter().filter(move |&&from| from as usize != to).map(move |&from| Arrival {
            from,
            kind: Move::Exchange(Collective::Permute),
            axes: roles(from as usize).zip(roles(to)).positions(|(before, after)| before != after).collect(),
        })
    }
}

/// Every move out of a layout but the permutes.
fn each_move(layout: &Layout, parts: Range<PartId>, mesh: &Mesh, mut visit: impl FnMut(Move, Axes, Layout)) {
    for axis in (layout.repeated_axes() & mesh.live_axes()).iter() {
        visit(Move::Zero, Axes::of(axis), layout.clone().partial(Axes::of(axis)));
        parts.clone().for_each(|part| visit(Move::Slice, Axes::of(axis), layout.clone().cut(part, [axis])));
    }
    for axes in layout.partial_axes().subsets().skip(1) {
        visit(Move::Exchange(Collective::AllReduce), axes, layout.clone().repeat(axes));
        for part in parts.clone() {
            visit(Move::Exchange(Collective::ReduceScatter), axes, layout.clone().cut(part, axes.iter()));
        }
    }
    for part in parts.clone() {
        let cutting = layout.axes_on(part);
        for last in (0..cutting.len()).map(|kept| &cutting[kept..]) {
            let axes = last.iter().copied().collect();
            let gathered = layout.clone().repeat(axes);
            for other in parts.clone().filter(|&other| other != part) {
                visit(Move::Exchange(Collective::AllToAll), axes, gathered.clone().cut(other, last.iter().copied()));
            }
            visit(Move::Exchange(Collective::AllGather), axes, gathered);
        }
    }
}
