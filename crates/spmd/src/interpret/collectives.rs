//! The collectives, as a communication library defines them.
//!
//! The layouts give only their arguments: along which part to join or split, and in which order of the axes.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use ndarray::ArrayD;
use shardwise_graph::{Combine, DType, Values, map_values};
use shardwise_layout::{Axes, Collective, Layout, Mesh, Move, Shape};

use super::shards::{self, Shards, dimensions, lengths, per_rank};
use super::{Machine, Stepped};
use crate::BufferId;

/// The ranks that differ from this one only along `axes`, in order.
pub(super) fn group(mesh: &Mesh, axes: Axes, rank: usize) -> Vec<usize> {
    mesh.group(axes, rank as u64).into_iter().map(|member| member as usize).collect()
}

/// Gives every member of each group what `merge` makes of their shards.
fn among(
    shards: &Shards,
    axes: Axes,
    mesh: &Mesh,
    merge: impl Fn(&[&Arc<Values>]) -> Stepped<Values>,
) -> Stepped<Shards> {
    let key = |rank| group(mesh, axes, rank).into_iter().map(|member| shards.identity(member)).collect_vec();
    let members = |rank| group(mesh, axes, rank).into_iter().map(|member| &shards[member]).collect_vec();
    Ok(per_rank(mesh, key, |rank| merge(&members(rank)).map(Arc::new))?.into())
}

pub(super) fn all_reduce(shards: &Shards, axes: Axes, mesh: &Mesh, dtype: DType) -> Stepped<Shards> {
    among(shards, axes, mesh, |terms| shards::sum(terms.iter().copied(), dtype))
}

/// One round of statistics.
pub(super) fn combine(shares: &Shards, how: Combine, axes: Axes, mesh: &Mesh) -> Stepped<Shards> {
    among(shares, axes, mesh, |shares| {
        let all = shares[1..]
            .iter()
            .fold(shares[0].floats().cloned(), |all, share| shardwise_kernels::combine(how, &all?, share.floats()?));
        all.map(Values::Float).ok_or_else(|| "the devices' statistics differ in shape".to_owned())
    })
}

/// Each of `axes` with the part that it cuts, outermost cut first.
fn cuts(layout: &Layout, axes: Axes) -> Stepped<Vec<(usize, usize)>> {
    let cut = |axis| Ok((axis, usize::from(layout.part_on(axis).ok_or("one of its axes cuts nothing")?)));
    axes.iter().sorted_by_key(|&axis| layout.placements()[axis]).map(cut).collect()
}

/// Shards on their way, with the length that each has of each part.
struct Parted<'a> {
    shape: &'a Shape,
    mesh: &'a Mesh,
    shards: Shards,
    lengths: Vec<Vec<usize>>,
}

/// A device's shard, and a stretch of one of its parts.
type Piece = (usize, Range<usize>);

impl Parted<'_> {
    fn all_gather(self, from: &Layout, axes: Axes) -> Stepped<Self> {
        cuts(from, axes)?.into_iter().rev().try_fold(self, |own, (axis, part)| {
            let all_of = |member: usize| (member, 0..own.lengths[member][part]);
            own.spliced(part, |rank| group(own.mesh, Axes::of(axis), rank).into_iter().map(all_of).collect())
        })
    }

    fn keep_own_chunk(self, to: &Layout, axes: Axes) -> Stepped<Self> {
        cuts(to, axes)?.into_iter().try_fold(self, |own, (axis, part)| {
            own.spliced(part, |rank| {
                let (size, place) = (own.lengths[rank][part], own.mesh.coordinate(rank as u64, axis) as usize);
                let length = size.div_ceil(own.mesh.sizes()[axis] as usize);
                vec![(rank, size.min(place * length)..size.min((place + 1) * length))]
            })
        })
    }

    /// Gives each device its `pieces`, end to end along a part.
    fn spliced(&self, part: usize, pieces: impl Fn(usize) -> Vec<Piece>) -> Stepped<Self> {
        let source = |(rank, stretch): Piece| (self.shards.identity(rank), &self.lengths[rank], stretch);
        let splice = |rank: usize| {
            let (pieces, mut lengths) = (pieces(rank), self.lengths[rank].clone());
            lengths[part] = pieces.iter().map(|(_, stretch)| stretch.len()).sum();
            let values = match *self.shards[rank] {
                Values::Float(_) => self.joined(&pieces, part, &lengths, Values::floats).map(Values::Float),
                Values::Int(_) => self.joined(&pieces, part, &lengths, Values::ints).map(Values::Int),
            };
            Stepped::Ok((Arc::new(values.ok_or("the devices' pieces do not fit together")?), lengths))
        };
        let spliced = per_rank(self.mesh, |rank| pieces(rank).into_iter().map(source).collect_vec(), splice)?;
        let (shards, lengths): (Vec<_>, _) = spliced.into_iter().unzip();
        Ok(Self { shards: shards.into(), lengths, ..*self })
    }

    fn joined<T: Copy>(
        &self,
        pieces: &[Piece],
        part: usize,
        lengths: &[usize],
        sort: fn(&Values) -> Option<&ArrayD<T>>,
    ) -> Option<ArrayD<T>> {
        let [rows, step] = [&lengths[..part], &lengths[part + 1..]].map(|lengths| lengths.iter().product::<usize>());
        let sources = pieces.iter().map(|&(rank, _)| Some(sort(&self.shards[rank])?.as_standard_layout()));
        let sources = sources.collect::<Option<Vec<_>>>()?;
        let sources = sources.iter().map(|source| source.as_slice()).collect::<Option<Vec<_>>>()?;
        let mut elements = Vec::with_capacity(rows * lengths[part] * step);
        for row in 0..rows {
            for ((rank, stretch), source) in pieces.iter().zip(&sources) {
                let first = row * self.lengths[*rank][part];
                elements.extend_from_slice(source.get((first + stretch.start) * step..(first + stretch.end) * step)?);
            }
        }
        ArrayD::from_shape_vec(dimensions(self.shape, lengths), elements).ok()
    }
}

fn zero_all_but_first(shards: &Shards, axes: Axes, mesh: &Mesh) -> Stepped<Shards> {
    let is_first = |rank: usize| axes.iter().all(|axis| mesh.coordinate(rank as u64, axis) == 0);
    let term = |rank| match is_first(rank) {
        true => Stepped::Ok(Arc::clone(&shards[rank])),
        false => Ok(Arc::new(map_values!(&*shards[rank], |array| ArrayD::default(array.shape())))),
    };
    Ok(per_rank(mesh, |rank| (shards.identity(rank), is_first(rank)), term)?.into())
}

impl Machine<'_> {
    pub(super) fn relocate(&self, kind: Move, axes: Axes, input: BufferId, output: BufferId) -> Stepped<Shards> {
        let (mesh, shape, shards) = (&self.program.mesh, &self.flow.shapes[self.tensor(input)?], self.read(input)?);
        let [from, to] = [input, output].map(|buffer| &self.program.buffers[buffer].layout);
        let dtype = self.program.buffers[input].dtype;
        let ranges = |layout, rank: usize| shape.ranges(layout, mesh, rank as u64);
        let parted = |shards: Shards| {
            let lengths = (0..mesh.devices() as usize).map(|rank| lengths(&ranges(from, rank))).collect_vec();
            match lengths.iter().enumerate().find(|&(rank, own)| shards[rank].shape() != dimensions(shape, own)) {
                Some((rank, _)) => {
                    Err(format!("device {rank} has a shard of the wrong shape, {:?}", shards[rank].shape()))
                }
                None => Ok(Parted { shape, mesh, shards, lengths }),
            }
        };
        let moved = match kind {
            Move::Zero => return zero_all_but_first(shards, axes, mesh),
            Move::Exchange(Collective::AllReduce) => return all_reduce(shards, axes, mesh, dtype),
            Move::Exchange(Collective::Permute) => {
                let receive = |rank| {
                    let sender = group(mesh, axes, rank).into_iter().find(|&it| ranges(from, it) == ranges(to, rank));
                    Some(Arc::clone(&shards[sender?]))
                };
                let received: Option<Vec<_>> = (0..mesh.devices() as usize).map(receive).collect();
                return Ok(received.ok_or("no device of the group has the shard that another needs")?.into());
            }
            Move::Slice => parted(shards.clone())?.keep_own_chunk(to, axes)?,
            Move::Exchange(Collective::AllGather) => parted(shards.clone())?.all_gather(from, axes)?,
            Move::Exchange(Collective::ReduceScatter) => {
                parted(all_reduce(shards, axes, mesh, dtype)?)?.keep_own_chunk(to, axes)?
            }
            // Joining what the group has and keeping one chunk is the same as receiving that chunk from each member.
            Move::Exchange(Collective::AllToAll) => {
                parted(shards.clone())?.all_gather(from, axes)?.keep_own_chunk(to, axes)?
            }
        };
        Ok(moved.shards)
    }
}
