//! What one rank holds of a tensor, and what it exchanges with its group.

use std::ops::Range;

use itertools::Itertools;
use serde::Serialize;
use shardwise_layout::{Axes, Collective, Layout, Mesh, Move, Shape};

/// A rank's stretch of one part of a dimension.
#[derive(Clone, Debug, Serialize)]
pub struct Stretch {
    pub dimension: usize,
    pub size: u64,
    pub start: u64,
    pub stop: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Region {
    pub whole: Vec<u64>,
    pub shape: Vec<u64>,
    pub parts: Vec<Stretch>,
}

impl Region {
    pub(super) fn new(shape: &Shape, layout: &Layout, mesh: &Mesh, rank: u64) -> Self {
        let parts = shape.parts.iter().zip(shape.ranges(layout, mesh, rank));
        let parts = parts.map(|(part, own)| Stretch {
            dimension: part.dimension,
            size: part.size,
            start: own.start,
            stop: own.end,
        });
        Self { whole: shape.sizes(), shape: shape.local(layout, mesh, rank), parts: parts.collect() }
    }
}

/// The stretch of one part that each member of a group holds.
#[derive(Debug, Serialize)]
pub struct Pieces {
    pub part: usize,
    pub stretches: Vec<(u64, u64)>,
}

/// One tensor of a move.
#[derive(Debug, Serialize)]
pub struct Cargo {
    pub source: Region,
    pub target: Region,
    /// Before the move, if its axes cut the tensor then.
    pub joined: Option<Pieces>,
    /// After it, likewise.
    pub split: Option<Pieces>,
    /// In a permute, the members that this rank sends to and receives from.
    pub peers: Option<(usize, usize)>,
}

impl Cargo {
    pub(super) fn new(kind: Move, axes: Axes, shape: &Shape, [from, to]: [&Layout; 2], mesh: &Mesh, rank: u64) -> Self {
        let members = mesh.group(axes, rank);
        let held = |layout: &Layout| members.iter().map(|&member| shape.ranges(layout, mesh, member)).collect_vec();
        let is_permute = kind == Move::Exchange(Collective::Permute);
        let pieces = |layout: &Layout| {
            let part = axes.iter().find_map(|axis| layout.part_on(axis)).filter(|_| kind != Move::Slice && !is_permute);
            let part = usize::from(part?);
            Some(Pieces { part, stretches: held(layout).iter().map(|own| (own[part].start, own[part].end)).collect() })
        };
        let peers = is_permute.then(|| {
            let (own, before, after) = (members.partition_point(|&member| member < rank), held(from), held(to));
            (partner(own, &before, &after), partner(own, &after, &before))
        });
        let [source, target] = [from, to].map(|layout| Region::new(shape, layout, mesh, rank));
        Self { source, target, joined: pieces(from), split: pieces(to), peers }
    }
}

/// Of the members that have one shard on this side, the nth is paired with the nth that has it on the other.
fn partner(member: usize, here: &[Vec<Range<u64>>], there: &[Vec<Range<u64>>]) -> usize {
    let earlier = here[..member].iter().filter(|&shard| *shard == here[member]).count();
    there.iter().positions(|shard| *shard == here[member]).nth(earlier).expect("a permute keeps every shard")
}
