//! The route that MindSpore takes between two layouts, which is not always the cheapest.
//!
//! It splits both device matrices and the tensor's dimensions until each group of devices cuts one stretch of one
//! dimension. Then it slices and trades stretches while it can, gathers what is not wanted, and breaks a deadlock by
//! gathering the first stretch.

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;
use shardwise_layout::{Axes, Collective, Hop, Layout, Mesh, Move, Placement, Route, Shape};
use smallvec::SmallVec;

use super::grid::twos;
use crate::space::Prices;

pub(super) const MOST_AXES: usize = 16;
/// Above every place, and not next to any.
const UNCUT: u16 = u16::MAX - 1;
/// A dimension can be halved fewer times than this.
const DIMENSION: u16 = 64;

/// For each axis, which halving of which dimension it makes. It says nothing of sizes, so tensors share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Places([u16; MOST_AXES]);

/// A move, with the axes that cut as in the first layout and as in the second after it.
#[derive(Clone, Copy)]
struct Leg {
    kind: Move,
    axes: Axes,
    left: Axes,
    arrived: Axes,
}

/// Neighbouring axes that move as one.
struct Group {
    axes: Axes,
    at: u16,
    wanted: u16,
}

impl Places {
    const WHOLE: Self = Self([UNCUT; MOST_AXES]);

    pub fn of(shape: &Shape, layout: &Layout) -> Self {
        let mut places = Self::WHOLE;
        for (place, placement) in places.0.iter_mut().zip(layout.placements()) {
            if let Placement::Cut { part, depth } = *placement {
                let dimension = shape.part(part).dimension as u16 % (UNCUT / DIMENSION);
                *place = dimension * DIMENSION + u16::from(twos([shape.outer(part)]) + depth);
            }
        }
        places
    }

    fn cut_axes(&self) -> Axes {
        self.0.iter().positions(|&place| place != UNCUT).collect()
    }

    fn groups(&self, to: &Self, axes: usize) -> SmallVec<[Group; 8]> {
        let (both, mut starts) = ([&self.0[..axes], &to.0[..axes]], [true; MOST_AXES + 1]);
        let follows =
            |own: &[u16], axis: usize| own[axis] == if own[axis - 1] == UNCUT { UNCUT } else { own[axis - 1] + 1 };
        (1..axes).for_each(|axis| starts[axis] = !both.iter().all(|own| follows(own, axis)));
        // A stretch that begins or ends inside one of the other layout's splits that too.
        let splits = |starts: &[bool], axis: usize| {
            let is_border = |own: &[u16], place: u16| {
                (0..axes).any(|at| (starts[at] && own[at] == place) || (starts[at + 1] && own[at] + 1 == place))
            };
            (0..2).any(|side| both[side][axis] != UNCUT && is_border(both[1 - side], both[side][axis]))
        };
        while let Some(axis) = (1..axes).find(|&axis| !starts[axis] && splits(&starts, axis)) {
            starts[axis] = true;
        }
        let firsts = (0..=axes).filter(|&axis| starts[axis]).tuple_windows();
        let moving = firsts.filter(|&(first, _)| self.0[first] != to.0[first]);
        moving
            .map(|(first, end)| Group { axes: (first..end).collect(), at: self.0[first], wanted: to.0[first] })
            .collect()
    }

    fn legs(&self, to: &Self, axes: usize) -> SmallVec<[Leg; 8]> {
        let (mut groups, mut legs) = (self.groups(to, axes), SmallVec::<[Leg; 8]>::new());
        groups.sort_unstable_by_key(|group| (group.wanted, group.at));
        let (mut left, mut arrived) = (self.cut_axes(), Axes::NONE);
        let mut last = (UNCUT, UNCUT);
        let mut go = |group: &mut Group, place: u16| {
            let from = std::mem::replace(&mut group.at, place);
            let kind = match (from, place) {
                (UNCUT, _) => Move::Slice,
                (_, UNCUT) => Move::Exchange(Collective::AllGather),
                _ => Move::Exchange(Collective::AllToAll),
            };
            left = left - group.axes;
            arrived = arrived | if place == UNCUT { Axes::NONE } else { group.axes };
            // A stretch goes with the one before it if they are neighbours at both ends.
            let is_next = |earlier: &Leg| {
                let [before, own] = [earlier.axes, group.axes].map(|axes| axes.iter().next().unwrap_or(0) as i32);
                let is_touching = before + earlier.axes.len() as i32 == own || own + group.axes.len() as i32 == before;
                let goes_on = |old: u16, new: u16| new == UNCUT || i32::from(new) - i32::from(old) == own - before;
                is_touching && goes_on(last.0, from) && goes_on(last.1, place)
            };
            let is_joined = legs.last().is_some_and(|own| own.kind == kind && (kind == Move::Slice || is_next(own)));
            let earlier = if is_joined { legs.pop().map(|own| own.axes) } else { None };
            if earlier.is_none_or(|axes| axes > group.axes) {
                last = (from, place);
            }
            legs.push(Leg { kind, axes: group.axes | earlier.unwrap_or_default(), left, arrived });
        };
        let mut is_trading = false;
        loop {
            let is_free = |group: &Group| group.wanted != UNCUT && groups.iter().all(|other| other.at != group.wanted);
            let free = |trades: bool| groups.iter().position(|group| (group.at != UNCUT) == trades && is_free(group));
            if let Some(next) = free(is_trading).or_else(|| free(!is_trading)) {
                let wanted = groups[next].wanted;
                is_trading = groups[next].at != UNCUT;
                go(&mut groups[next], wanted);
                continue;
            }
            is_trading = false;
            let is_unwanted = |group: &Group| group.wanted == UNCUT && group.at != UNCUT;
            if groups.iter().any(is_unwanted) {
                groups.iter_mut().rev().filter(|group| is_unwanted(group)).for_each(|group| go(group, UNCUT));
                continue;
            }
            let stuck = groups.iter_mut().filter(|group| group.at != group.wanted && group.at != UNCUT);
            let Some(first) = stuck.min_by_key(|group| group.at) else { return legs };
            go(first, UNCUT);
        }
    }
}

/// A set of a tensor's dimensions, a bit for each.
pub(super) type Dimensions = u64;

/// The dimensions with a cut that is not on a border of their parts. A reshape that changes one cannot keep the cuts.
pub(super) fn misaligned(shape: &Shape, layout: &Layout) -> Dimensions {
    let cut = (0..layout.placements().len()).filter_map(|axis| layout.part_on(axis));
    cut.filter(|&part| !shape.outer(part).is_power_of_two()).fold(0, |set, part| set | 1 << shape.part(part).dimension)
}

/// The dimensions of `shape` that a reshape to `other` splits or joins.
pub(super) fn reshaped(shape: &Shape, other: &Shape) -> Dimensions {
    let spans = |shape: &Shape| {
        let span = |outer: &mut u64, size: u64| Some((std::mem::replace(outer, outer.saturating_mul(size)), size));
        shape.sizes().into_iter().scan(1, span).collect_vec()
    };
    let kept = spans(other);
    spans(shape).iter().positions(|span| !kept.contains(span)).fold(0, |set, dimension| set | 1 << dimension)
}

/// A hop may move an outer cut from under an inner one, which no layout can say. Its layout then has the right size.
pub(super) fn route(shape: &Shape, from: &Layout, to: &Layout, mesh: &Mesh) -> Route {
    let summed = from.partial_axes();
    if !summed.is_empty() {
        let collective =
            if to.cut_axes() == from.cut_axes() { Collective::AllReduce } else { Collective::ReduceScatter };
        return vec![Hop { kind: Move::Exchange(collective), axes: summed, to: to.clone() }];
    }
    let [start, end] = [from, to].map(|layout| Places::of(shape, layout));
    let hop = |leg: Leg| {
        let ends = [(leg.left, from, start), (leg.arrived, to, end)].into_iter();
        let cuts = ends.flat_map(|(axes, layout, places)| {
            axes.iter().map(move |axis| (places.0[axis], axis, layout.part_on(axis)))
        });
        let cut = |layout: Layout, (_, axis, part): (_, _, Option<_>)| layout.cut(part.expect("the axis cuts"), [axis]);
        Hop { kind: leg.kind, axes: leg.axes, to: cuts.sorted().fold(Layout::repeated(mesh), cut) }
    };
    start.legs(&end, mesh.rank()).into_iter().map(hop).collect()
}

/// A move, with how many axes cut the tensor before and after it.
type Toll = (Move, Axes, [u8; 2]);

/// The routes that have been asked for. Few differ in their moves, so a tensor prices each of those once.
#[derive(Default)]
pub(super) struct Routes {
    places: IndexSet<Places, FxBuildHasher>,
    tolls: IndexSet<SmallVec<[Toll; 6]>, FxBuildHasher>,
    /// From each of the places to each: one more than an index into the tolls, or 0.
    between: Vec<Vec<u32>>,
}

/// The prices of routes for one size of tensor.
pub(super) struct Fares<'a> {
    routes: &'a mut Routes,
    prices: &'a Prices<'a>,
    bytes: u64,
    has_gradient: bool,
    known: Vec<Option<u64>>,
}

impl Routes {
    pub fn index(&mut self, places: Places) -> usize {
        self.places.insert_full(places).0
    }

    pub fn whole(&mut self) -> usize {
        self.index(Places::WHOLE)
    }

    pub fn fares<'a>(&'a mut self, prices: &'a Prices, bytes: u64, has_gradient: bool) -> Fares<'a> {
        self.between.resize(self.places.len(), Vec::new());
        Fares { routes: self, prices, bytes, has_gradient, known: Vec::new() }
    }
}

impl Fares<'_> {
    pub fn between(&mut self, from: usize, to: usize) -> u64 {
        let Routes { places, tolls, between } = &mut *self.routes;
        if between[from].len() <= to {
            between[from].resize(places.len(), 0);
        }
        if between[from][to] == 0 {
            let mut cuts = places[from].cut_axes().len() as u8;
            let toll = |leg: Leg| {
                let after = (leg.left | leg.arrived).len() as u8;
                (leg.kind, leg.axes, [std::mem::replace(&mut cuts, after), after])
            };
            let legs = places[from].legs(&places[to], self.prices.mesh().rank());
            between[from][to] = 1 + tolls.insert_full(legs.into_iter().map(toll).collect()).0 as u32;
        }
        let route = between[from][to] as usize - 1;
        if self.known.len() <= route {
            self.known.resize(tolls.len(), None);
        }
        let toll = |&(kind, axes, cuts): &Toll| {
            price(self.prices, kind, axes, cuts.map(|own| self.bytes >> own), self.has_gradient)
        };
        *self.known[route].get_or_insert_with(|| tolls[route].iter().map(toll).sum())
    }
}

/// A move between shards of these bytes, and its transpose if a gradient comes back.
pub(super) fn price(prices: &Prices, kind: Move, axes: Axes, [before, after]: [u64; 2], has_gradient: bool) -> u64 {
    let one = |kind, before, after| prices.hop(kind, axes, Hop::volume(kind, 1 << axes.len(), before, after) as f64);
    one(kind, before, after) + if has_gradient { one(kind.transposed(), after, before) } else { 0 }
}
