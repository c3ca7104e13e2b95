//! Layouts as the placements of PyTorch's DTensor, which holds parameters and outputs.
//!
//! DTensor cuts along the mesh axes in their order, and each cut takes a chunk from every one of some equal stretches
//! of a dimension.

use itertools::Itertools;
use serde::Serialize;
use shardwise_graph::DType;
use shardwise_layout::{Layout, Mesh, Shape};

use super::shard::Region;

/// A tensor as users see it on one rank.
#[derive(Debug, Serialize)]
pub struct Placed {
    pub region: Region,
    /// For each mesh axis, the dimension that it cuts and the number of stretches.
    pub placements: Vec<Option<(usize, u64)>>,
    /// For a placed table, which has no placements.
    pub table: Option<super::tables::Holder>,
}

/// A parameter between steps.
#[derive(Debug, Serialize)]
pub struct Stored {
    pub placed: Placed,
    pub dtype: DType,
    pub is_frozen: bool,
}

/// `layout` if DTensor can hold it, and otherwise the one with the smallest shards that it can hold on the same axes.
pub(super) fn nearest(shape: &Shape, layout: &Layout, mesh: &Mesh) -> Layout {
    if shape.can_be_stored(layout, mesh) {
        return layout.clone();
    }
    layout.cut_axes().iter().fold(Layout::repeated(mesh), |said, axis| {
        let further = shape.part_ids().map(|part| said.clone().cut(part, [axis]));
        let further = further.filter(|own| shape.can_be_stored(own, mesh));
        further.min_by_key(|own| shape.largest_shard(own, mesh)).unwrap_or(said.clone())
    })
}

impl Placed {
    /// For a layout that [`nearest`] gave.
    pub(super) fn new(shape: &Shape, layout: &Layout, mesh: &Mesh, rank: u64) -> Self {
        let placement = |axis: usize| {
            let part = layout.part_on(axis)?;
            let dimension = shape.part(part).dimension;
            let pieces = |axes: Vec<usize>| mesh.group_size(axes.into_iter().collect());
            let left_of = |outer| {
                shape.part(outer).size / pieces(layout.axes_on(outer).into_iter().filter(|&own| own < axis).collect())
            };
            let outer: u64 = (shape.parts_of(dimension).start..part).map(left_of).product();
            let to_come = layout.axes_on(part).into_iter().take_while(|&own| own != axis).filter(|&own| own > axis);
            Some((dimension, outer * pieces(to_come.collect_vec())))
        };
        Self {
            region: Region::new(shape, layout, mesh, rank),
            placements: (0..mesh.rank()).map(placement).collect(),
            table: None,
        }
    }
}
