//! Devices arranged as a grid.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

use itertools::Itertools;

/// A set of mesh axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axes(u32);

impl Axes {
    pub const NONE: Self = Self(0);

    pub fn of(axis: usize) -> Self {
        Self(1 << axis)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    /// A dense index: the sets of a mesh with `n` axes number from 0 to `2^n - 1`.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The axes, outermost first.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let axis = (left != 0).then(|| left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(axis)
        })
    }

    /// Every subset in order of [`Axes::index`], the empty one included.
    pub fn subsets(self) -> impl Iterator<Item = Self> + Clone {
        let next = move |subset: &Self| (*subset != self).then(|| Self(subset.0.wrapping_sub(self.0) & self.0));
        std::iter::successors(Some(Self::NONE), next)
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().map(Self::of).fold(Self::NONE, Self::bitor)
    }
}

impl BitOr for Axes {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Axes {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Axes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// A grid of devices. Ranks count through it row by row, so the last axis joins the nearest neighbours.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mesh(Vec<u64>);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("'{0}' is not a mesh: write up to 31 positive axis sizes joined by x, such as 8x8")]
pub struct MeshError(String);

impl Mesh {
    pub fn new(sizes: impl Into<Vec<u64>>) -> Result<Self, MeshError> {
        let mesh = Self(sizes.into());
        let devices = mesh.0.iter().try_fold(1u64, |devices, &size| devices.checked_mul(size));
        if (1..32).contains(&mesh.rank()) && devices > Some(0) { Ok(mesh) } else { Err(MeshError(mesh.to_string())) }
    }

    pub fn sizes(&self) -> &[u64] {
        &self.0
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    pub fn axes(&self) -> Axes {
        (0..self.rank()).collect()
    }

    /// The axes of more than one device. The others never cut anything.
    pub fn live_axes(&self) -> Axes {
        (0..self.rank()).filter(|&axis| self.0[axis] > 1).collect()
    }

    pub fn devices(&self) -> u64 {
        self.0.iter().product()
    }

    /// How many devices differ only along `axes`.
    pub fn group_size(&self, axes: Axes) -> u64 {
        axes.iter().map(|axis| self.0[axis]).product()
    }

    /// The difference in rank between neighbours along `axis`.
    pub fn stride(&self, axis: usize) -> u64 {
        self.0[axis + 1..].iter().product()
    }

    /// The ranks that differ from this one only along `axes`, in order.
    pub fn group(&self, axes: Axes, rank: u64) -> Vec<u64> {
        axes.iter().fold(vec![rank], |ranks, axis| {
            let along = |&rank: &u64| {
                let first = rank - self.coordinate(rank, axis) * self.stride(axis);
                (0..self.0[axis]).map(move |at| first + at * self.stride(axis))
            };
            ranks.iter().flat_map(along).collect()
        })
    }

    /// The mesh with one more axis, before the one that is now at `place`.
    pub fn with_axis(&self, place: usize, size: u64) -> Self {
        Self([&self.0[..place], &[size], &self.0[place..]].concat())
    }

    /// Where a rank lies along `axis`.
    pub fn coordinate(&self, rank: u64, axis: usize) -> u64 {
        rank / self.stride(axis) % self.0[axis]
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.iter().format("x"))
    }
}

impl FromStr for Mesh {
    type Err = MeshError;

    fn from_str(text: &str) -> Result<Self, MeshError> {
        let sizes: Result<Vec<u64>, _> = text.split(['x', 'X', '×', ',']).map(|size| size.trim().parse()).collect();
        Self::new(sizes.map_err(|_| MeshError(text.to_owned()))?)
    }
}
