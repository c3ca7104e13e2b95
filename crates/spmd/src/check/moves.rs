//! What each kind of move can do to a layout.

use itertools::Itertools;
use shardwise_layout::Placement::{Cut, Partial, Repeated};
use shardwise_layout::{Axes, Collective, Layout, Mesh, Move, Shape};

use super::{Checked, Checker, ensure};
use crate::{BufferId, Content};

impl Checker<'_> {
    pub(super) fn relocate(&mut self, kind: Move, axes: Axes, input: BufferId, output: BufferId) -> Checked {
        let [from, to] = [input, output].map(|buffer| self.buffer(buffer).dtype);
        ensure!(from == to, "it turns {from:?} into {to:?}");
        self.change_layout(kind, axes, input, output)
    }

    pub(super) fn change_layout(&mut self, kind: Move, axes: Axes, input: BufferId, output: BufferId) -> Checked {
        let (from, to, mesh) = (self.buffer(input), self.buffer(output), &self.program.mesh);
        let (Content::Value(tensor) | Content::Gradient(tensor)) = from.content else {
            return Err("only values and gradients change layout".into());
        };
        let shape = &self.flow.shapes[tensor];

        ensure!(
            leads_to(kind, axes, shape, mesh, &from.layout, &to.layout),
            "along axes {:?} it does not take {} to {}",
            axes.iter().collect_vec(),
            self.show(input),
            shape.notation(&to.layout)
        );
        self.carry(input, output)
    }
}

/// Both layouts are well formed and the other axes keep their depths, so the cuts that a move makes or undoes are the
/// innermost of their parts.
fn leads_to(kind: Move, axes: Axes, shape: &Shape, mesh: &Mesh, from: &Layout, to: &Layout) -> bool {
    let change = |axis: usize| (from.placements()[axis], to.placements()[axis]);
    let is_its_change = |axis| {
        matches!(
            (kind, change(axis)),
            (Move::Slice, (Repeated, Cut { .. }))
                | (Move::Zero, (Repeated, Partial))
                | (Move::Exchange(Collective::AllGather), (Cut { .. }, Repeated))
                | (Move::Exchange(Collective::ReduceScatter), (Partial, Cut { .. }))
                | (Move::Exchange(Collective::AllReduce), (Partial, Repeated))
                | (Move::Exchange(Collective::AllToAll), (Cut { .. }, Cut { .. }))
                | (Move::Exchange(Collective::Permute), (Repeated | Cut { .. }, Repeated | Cut { .. }))
        )
    };
    let mut others = (mesh.axes() - axes).iter();
    let fits = !axes.is_empty() && (axes - mesh.axes()).is_empty() && axes.iter().all(is_its_change);
    fits && others.clone().all(|axis| change(axis).0 == change(axis).1)
        && match kind {
            Move::Exchange(Collective::AllToAll) => {
                let parts = axes.iter().map(|axis| (from.part_on(axis), to.part_on(axis))).all_equal_value();
                parts.is_ok_and(|(source, target)| source != target)
            }
            // A shard stays in its group only if the other axes cut as coarsely as before.
            Move::Exchange(Collective::Permute) => {
                has_same_shards(shape, mesh, from, to)
                    && others.all(|axis| pieces_before(axis, from, mesh) == pieces_before(axis, to, mesh))
            }
            _ => true,
        }
}

/// Into how many pieces the part that `axis` cuts is cut already.
fn pieces_before(axis: usize, layout: &Layout, mesh: &Mesh) -> u64 {
    let axes = layout.part_on(axis).into_iter().flat_map(|part| layout.axes_on(part));
    axes.take_while(|&outer| outer != axis).map(|outer| mesh.sizes()[outer]).product()
}

fn has_same_shards(shape: &Shape, mesh: &Mesh, from: &Layout, to: &Layout) -> bool {
    shape.part_ids().all(|part| {
        let cuts = |layout: &Layout| layout.axes_on(part).into_iter().map(|axis| mesh.sizes()[axis]);
        let pieces: u64 = cuts(from).product();
        // Uneven pieces depend on the order of the cuts.
        cuts(from).eq(cuts(to)) || (pieces == cuts(to).product::<u64>() && shape.part(part).size.is_multiple_of(pieces))
    })
}
