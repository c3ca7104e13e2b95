//! The exchange of borders between the devices that share a windowed dimension.

use std::ops::Range;
use std::sync::Arc;

use itertools::{Itertools, izip};
use ndarray::ArrayD;
use shardwise_graph::{OperatorId, Values};
use shardwise_layout::Axes;

use super::collectives::group;
use super::shards::{MIXED, Shards, lengths, stretch, stretch_mut};
use super::{Machine, Stepped};
use crate::{Pass, Step};

/// Where two boxes overlap, counted from the corner of the first.
fn overlap(own: &[Range<u64>], other: &[Range<u64>]) -> Vec<Range<u64>> {
    let along = |(own, other): (&Range<u64>, &Range<u64>)| {
        let [start, end] = [other.start, other.end].map(|at| at.clamp(own.start, own.end) - own.start);
        start..end
    };
    izip!(own, other).map(along).collect()
}

impl Machine<'_> {
    /// Forward, each device receives what it needs from those that own it. Backward, each owner sums what they send back.
    pub(super) fn exchange_halo(&self, step: &Step, operator: OperatorId, axes: Axes, pass: Pass) -> Stepped<Shards> {
        let (refined, mesh, shards) =
            (&self.flow.node(operator).refined, &self.program.mesh, self.read(step.inputs[0])?);
        let strategy = step.halo_strategy(self.program);
        // What a device has before the exchange and after it.
        let boxes = |rank: usize| {
            let mut boxes = [(); 2].map(|()| shards[rank].shape().iter().map(|&size| 0..size as u64).collect_vec());
            for reach in refined.cut_reaches(&strategy, mesh) {
                let own = refined.stretches(reach, &strategy, mesh, rank as u64);
                (boxes[0][reach.dimension], boxes[1][reach.dimension]) = (own.owned, own.needed);
            }
            boxes.rotate_left(usize::from(pass == Pass::Backward));
            boxes
        };
        let receive = |rank| {
            let [_, wanted] = boxes(rank);
            let mut received = ArrayD::zeros(lengths(&wanted));
            for sender in group(mesh, axes, rank) {
                let ([had, _], sent) = (boxes(sender), shards[sender].floats().ok_or(MIXED)?.view());
                if sent.shape() != lengths(&had) {
                    return Err(format!(
                        "device {sender} has a shard of shape {:?} in place of {:?}",
                        sent.shape(),
                        lengths(&had)
                    ));
                }
                let mut place = stretch_mut(&mut received, &overlap(&wanted, &had));
                if !place.is_empty() {
                    place += &stretch(&sent, &overlap(&had, &wanted));
                }
            }
            Ok(Arc::new(Values::Float(received)))
        };
        (0..mesh.devices() as usize).map(receive).collect::<Stepped<Vec<_>>>().map(Shards::from)
    }
}
