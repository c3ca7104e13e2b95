//! How one tensor lies on a mesh.

use std::hash::{Hash, Hasher};

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use crate::{Axes, Mesh};

/// An index into [`Shape::parts`](crate::Shape::parts).
pub type PartId = u8;

/// What one mesh axis does to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Placement {
    /// The devices along the axis hold the same numbers.
    Repeated,
    /// The devices along the axis hold terms of a sum.
    Partial,
    /// Of the axes that cut one part, the one at depth 0 cuts it first, and each next one cuts those pieces.
    Cut { part: PartId, depth: u8 },
}

/// A placement for each mesh axis.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Layout(SmallVec<[Placement; 5]>);

// The search copies and hashes layouts more than anything else, and the derived ways go field by field.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let code = |placement: &Placement| match *placement {
            Placement::Repeated => 0,
            Placement::Partial => 1,
            Placement::Cut { part, depth } => 2 + u64::from(part) * 32 + u64::from(depth),
        };
        state.write_u64(self.0.iter().fold(0, |hash: u64, placement| hash.rotate_left(13) ^ code(placement)));
    }
}

/// The layouts of a value and of its gradient. They cut alike, and differ in which of them is partial.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layouts {
    pub value: Layout,
    pub gradient: Layout,
}

impl Layout {
    /// Every device holds the whole tensor.
    pub fn repeated(mesh: &Mesh) -> Self {
        Self(smallvec![Placement::Repeated; mesh.rank()])
    }

    pub fn placements(&self) -> &[Placement] {
        &self.0
    }

    /// Replaces each placement. Axes that end on one part must keep their depths distinct and gapless.
    pub fn map(&self, mut change: impl FnMut(Placement) -> Placement) -> Self {
        let mut changed = self.clone();
        changed.0.iter_mut().for_each(|placement| *placement = change(*placement));
        changed
    }

    /// The same layout on a tensor that numbers its parts differently.
    pub fn renumber(&self, part_of: impl Fn(PartId) -> PartId) -> Self {
        self.map(|placement| match placement {
            Placement::Cut { part, depth } => Placement::Cut { part: part_of(part), depth },
            uncut => uncut,
        })
    }

    fn axes_where(&self, wanted: impl Fn(Placement) -> bool) -> Axes {
        self.0.iter().positions(|&placement| wanted(placement)).collect()
    }

    pub fn repeated_axes(&self) -> Axes {
        self.axes_where(|placement| placement == Placement::Repeated)
    }

    pub fn partial_axes(&self) -> Axes {
        self.axes_where(|placement| placement == Placement::Partial)
    }

    pub fn cut_axes(&self) -> Axes {
        self.axes_where(|placement| matches!(placement, Placement::Cut { .. }))
    }

    /// The part that `axis` cuts.
    pub fn part_on(&self, axis: usize) -> Option<PartId> {
        match self.0[axis] {
            Placement::Cut { part, .. } => Some(part),
            _ => None,
        }
    }

    /// The axes that cut `part`, in the order in which they cut it.
    pub fn axes_on(&self, part: PartId) -> SmallVec<[usize; 4]> {
        let cutting = self.cutting(part);
        let mut axes = smallvec![0; cutting.len()];
        for axis in cutting.iter() {
            if let Placement::Cut { depth, .. } = self.0[axis] {
                axes[usize::from(depth)] = axis;
            }
        }
        axes
    }

    fn cutting(&self, part: PartId) -> Axes {
        self.axes_where(|placement| matches!(placement, Placement::Cut { part: own, .. } if own == part))
    }

    /// Into how many pieces `part` is cut.
    pub fn pieces(&self, part: PartId, mesh: &Mesh) -> u64 {
        mesh.group_size(self.cutting(part))
    }

    /// Cuts the pieces of `part` further, along axes that cut nothing yet.
    pub fn cut(mut self, part: PartId, axes: impl IntoIterator<Item = usize>) -> Self {
        let taken = self.cutting(part).len() as u8;
        for (depth, axis) in (taken..).zip(axes) {
            self.0[axis] = Placement::Cut { part, depth };
        }
        self
    }

    /// Makes `axes` repeated. Those that cut must be the last to cut their parts.
    pub fn repeat(self, axes: Axes) -> Self {
        self.place(axes, Placement::Repeated)
    }

    /// Makes `axes`, which cut nothing, partial.
    pub fn partial(self, axes: Axes) -> Self {
        self.place(axes, Placement::Partial)
    }

    /// The same cuts, with every sum finished.
    pub fn summed(&self) -> Self {
        self.clone().repeat(self.partial_axes())
    }

    /// The same cuts, partial where this is repeated and repeated where it is partial.
    pub fn dual(&self, mesh: &Mesh) -> Self {
        self.summed().partial(self.repeated_axes() & mesh.live_axes())
    }

    /// The same on a mesh with one more axis at its end, which cuts before all others if it cuts.
    pub fn with_last_axis(&self, last: Placement) -> Self {
        let mut longer = self.deepened(last, 1);
        longer.0.push(last);
        longer
    }

    /// Undoes [`Layout::with_last_axis`], and gives that axis's placement too.
    pub fn without_last_axis(&self) -> (Self, Placement) {
        let (&last, others) = self.0.split_last().expect("a mesh has an axis");
        (Self(others.into()).deepened(last, -1), last)
    }

    fn deepened(&self, under: Placement, by: i8) -> Self {
        self.map(|placement| match placement {
            Placement::Cut { part, depth } if under == Placement::cut(part) => {
                Placement::Cut { part, depth: depth.saturating_add_signed(by) }
            }
            other => other,
        })
    }

    fn place(mut self, axes: Axes, placement: Placement) -> Self {
        axes.iter().for_each(|axis| self.0[axis] = placement);
        self
    }

    /// Every layout in which each axis takes one of its `options`, with the axes on a part in mesh order. The first
    /// has each axis's first option.
    pub fn combinations(mesh: &Mesh, options: impl Fn(usize) -> Vec<Placement>) -> Vec<Self> {
        mesh.live_axes().iter().fold(vec![Self::repeated(mesh)], |layouts, axis| {
            let options = options(axis);
            let extend = |layout: &Self, option: Placement| match option {
                Placement::Cut { part, .. } => layout.clone().cut(part, [axis]),
                uncut => layout.clone().place(Axes::of(axis), uncut),
            };
            layouts.iter().flat_map(|layout| options.iter().map(move |&option| extend(layout, option))).collect()
        })
    }
}

impl Placement {
    /// The first cut of a part.
    pub fn cut(part: PartId) -> Self {
        Self::Cut { part, depth: 0 }
    }
}

impl Layouts {
    pub fn renumber(&self, part_of: impl Fn(PartId) -> PartId) -> Self {
        Self { value: self.value.renumber(&part_of), gradient: self.gradient.renumber(&part_of) }
    }
}
