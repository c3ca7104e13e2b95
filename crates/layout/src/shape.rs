//! A tensor's shape, split into the parts that layouts cut.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{Axes, Layout, Mesh, PartId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub dimension: usize,
    pub size: u64,
}

/// Each dimension is the product of its parts, outermost first. A dimension of size 1 has none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rank: usize,
    pub parts: SmallVec<[Part; 5]>,
}

/// One of `count` pieces of a stretch.
pub(crate) fn piece(range: Range<u64>, count: u64, index: u64) -> Range<u64> {
    let length = (range.end - range.start).div_ceil(count);
    let start = range.end.min(range.start + length * index);
    start..range.end.min(start + length)
}

impl Shape {
    /// A shape whose dimensions are not split.
    pub fn plain(sizes: impl IntoIterator<Item = u64>) -> Self {
        Self::split(sizes.into_iter().map(|size| [size]))
    }

    /// A shape from the sizes of each dimension's parts.
    pub fn split(dimensions: impl IntoIterator<Item = impl IntoIterator<Item = u64>>) -> Self {
        let mut shape = Self { rank: 0, parts: SmallVec::new() };
        for sizes in dimensions {
            let dimension = shape.rank;
            shape.parts.extend(sizes.into_iter().filter(|&size| size != 1).map(|size| Part { dimension, size }));
            shape.rank += 1;
        }
        shape
    }

    pub fn part_ids(&self) -> Range<PartId> {
        0..self.parts.len() as PartId
    }

    pub fn part(&self, part: PartId) -> Part {
        self.parts[usize::from(part)]
    }

    pub fn elements(&self) -> u64 {
        self.parts.iter().map(|part| part.size).product()
    }

    /// The elements of rank 0's shard, which no other exceeds.
    pub fn largest_shard(&self, layout: &Layout, mesh: &Mesh) -> u64 {
        self.shard_under(mesh, |axis| layout.part_on(axis))
    }

    /// The elements of the largest shard, given the part that each axis cuts.
    pub(crate) fn shard_under(&self, mesh: &Mesh, part_on: impl Fn(usize) -> Option<PartId>) -> u64 {
        let mut parts = SmallVec::<[Part; 8]>::from_slice(&self.parts);
        for (axis, &devices) in mesh.sizes().iter().enumerate() {
            if let Some(part) = part_on(axis) {
                let size = &mut parts[usize::from(part)].size;
                *size = size.div_ceil(devices);
            }
        }
        parts.iter().map(|part| part.size).product()
    }

    /// The stretch of each part that a rank holds. Each axis cuts pieces of equal size until the part runs out, so the
    /// last pieces may be short or empty.
    pub fn ranges(&self, layout: &Layout, mesh: &Mesh, rank: u64) -> Vec<Range<u64>> {
        let own = |range, axis: usize| piece(range, mesh.sizes()[axis], mesh.coordinate(rank, axis));
        self.part_ids().map(|part| layout.axes_on(part).into_iter().fold(0..self.part(part).size, own)).collect()
    }

    /// The shape of a rank's shard.
    pub fn local(&self, layout: &Layout, mesh: &Mesh, rank: u64) -> Vec<u64> {
        self.per_dimension(self.ranges(layout, mesh, rank).into_iter().map(|range| range.end - range.start))
    }

    /// Into how many pieces each dimension is cut.
    pub fn cut_counts(&self, layout: &Layout, mesh: &Mesh) -> Vec<u64> {
        self.per_dimension(self.part_ids().map(|part| layout.pieces(part, mesh)))
    }

    fn per_dimension(&self, per_part: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut products = vec![1; self.rank];
        self.parts.iter().zip(per_part).for_each(|(part, count)| products[part.dimension] *= count);
        products
    }

    /// A layout as plan files write it: `[64@0, 4096, 8@1*4*128]` has its first dimension cut along axis 0, and the
    /// first of its last dimension's three parts along axis 1. `+2` after it would mean partial along axis 2.
    pub fn notation(&self, layout: &Layout) -> String {
        let mut text = String::with_capacity(32) + "[";
        let mut number = itoa::Buffer::new();
        for dimension in 0..self.rank {
            text += if dimension == 0 { "" } else { ", " };
            let mut separator = "";
            for part in self.parts_of(dimension) {
                text.extend([std::mem::replace(&mut separator, "*"), number.format(self.part(part).size)]);
                layout.axes_on(part).iter().for_each(|&axis| text.extend(["@", number.format(axis)]));
            }
            text += if separator.is_empty() { "1" } else { "" };
        }
        text.push(']');
        layout.partial_axes().iter().for_each(|axis| text.extend(["+", number.format(axis)]));
        text
    }

    /// Reads what [`Shape::notation`] writes.
    pub fn parse(text: &str, mesh: &Mesh) -> Option<(Self, Layout)> {
        let (dimensions, partial) = text.strip_prefix('[')?.split_once(']')?;
        let (mut shape, mut layout) = (Self::plain([]), Layout::repeated(mesh));
        let free = |axis: &str, layout: &Layout| {
            axis.parse().ok().filter(|&axis| axis < mesh.rank() && layout.repeated_axes().contains(axis))
        };
        for dimension in dimensions.split_terminator(", ") {
            for part in dimension.split('*').filter(|&part| part != "1") {
                let (mut words, id) = (part.split('@'), PartId::try_from(shape.parts.len()).ok()?);
                shape.parts.push(Part { dimension: shape.rank, size: words.next()?.parse().ok()? });
                for axis in words {
                    layout = layout.clone().cut(id, [free(axis, &layout)?]);
                }
            }
            shape.rank += 1;
        }
        for axis in partial.split('+').skip(1) {
            layout = layout.clone().partial(Axes::of(free(axis, &layout)?));
        }
        Some((shape, layout))
    }

    /// The size of each dimension.
    pub fn sizes(&self) -> Vec<u64> {
        self.per_dimension(self.parts.iter().map(|part| part.size))
    }

    /// The parts of one dimension, outermost first.
    pub fn parts_of(&self, dimension: usize) -> Range<PartId> {
        let start = |dimension| self.parts.partition_point(|part| part.dimension < dimension) as PartId;
        start(dimension)..start(dimension + 1)
    }

    /// The product of the parts that come before this one in its dimension.
    pub fn outer(&self, part: PartId) -> u64 {
        (self.parts_of(self.part(part).dimension).start..part).map(|earlier| self.part(earlier).size).product()
    }

    /// Cuts a parameter's `layout` further along `axes`, so as to leave the smallest shard that can be stored.
    pub fn spread(&self, layout: &Layout, axes: Axes, mesh: &Mesh) -> Layout {
        self.spread_by(layout, axes, mesh, &|own| (!self.can_be_stored(own, mesh), self.largest_shard(own, mesh)))
    }

    /// The same for a tensor that only a program holds, in any layout. Of equal shards it takes one that can be stored.
    pub fn spread_freely(&self, layout: &Layout, axes: Axes, mesh: &Mesh) -> Layout {
        self.spread_by(layout, axes, mesh, &|own| (self.largest_shard(own, mesh), !self.can_be_stored(own, mesh)))
    }

    /// The cuts with the least `rating`: on one part, or else on a part for each axis. A scalar stays as it is.
    fn spread_by<R: Ord>(&self, layout: &Layout, axes: Axes, mesh: &Mesh, rating: &impl Fn(&Layout) -> R) -> Layout {
        if axes.is_empty() {
            return layout.clone();
        }
        let is_block = |own: &Layout| (0..self.rank).all(|dimension| self.is_one_stretch(own, dimension, mesh));
        let on_one_part = self.part_ids().map(|part| layout.clone().cut(part, axes.iter()));
        // Nothing beats an even block, and mostly there is one.
        let even = self.largest_shard(layout, mesh) / mesh.group_size(axes);
        let is_ideal =
            |own: &Layout| self.largest_shard(own, mesh) == even && is_block(own) && self.can_be_stored(own, mesh);
        if let Some(ideal) = on_one_part.clone().find(is_ideal) {
            return ideal;
        }
        let best = on_one_part.chain([layout.clone()]).min_by_key(|own| (rating(own), !is_block(own)));
        let best = best.expect("the layout itself is one");
        let is_even =
            self.largest_shard(&best, mesh).saturating_mul(mesh.group_size(axes)) == self.largest_shard(layout, mesh);
        if is_even || axes.len() == 1 {
            return best;
        }
        let by_axis = axes.iter().fold(layout.clone(), |own, axis| self.spread_by(&own, Axes::of(axis), mesh, rating));
        std::cmp::min_by_key(best, by_axis, |own| self.largest_shard(own, mesh))
    }

    /// Whether each shard is one stretch of the dimension.
    fn is_one_stretch(&self, layout: &Layout, dimension: usize, mesh: &Mesh) -> bool {
        let mut inner = self.parts_of(dimension).skip_while(|&part| layout.pieces(part, mesh) == self.part(part).size);
        inner.next();
        inner.all(|part| layout.pieces(part, mesh) == 1)
    }

    /// Whether PyTorch's DTensor can hold the layout. It cuts unevenly only a plain dimension, in mesh order. Its
    /// strided placements mean either a cut of an inner part or another order of the axes, and it gathers wrongly when
    /// one dimension has an inner cut among others, or one tensor needs both meanings.
    pub fn can_be_stored(&self, layout: &Layout, mesh: &Mesh) -> bool {
        let (mut any_inner, mut any_reordered) = (false, false);
        for dimension in 0..self.rank {
            let parts = self.parts_of(dimension);
            let axes: SmallVec<[usize; 4]> = parts.clone().flat_map(|part| layout.axes_on(part)).collect();
            let is_even = parts.clone().all(|part| self.part(part).size.is_multiple_of(layout.pieces(part, mesh)));
            let (is_inner, is_reordered) = (!self.is_one_stretch(layout, dimension, mesh), !axes.is_sorted());
            if (!is_even && (parts.len() > 1 || is_reordered)) || (is_inner && axes.len() > 1) {
                return false;
            }
            (any_inner, any_reordered) = (any_inner || is_inner, any_reordered || is_reordered);
        }
        !(any_inner && any_reordered)
    }
}
