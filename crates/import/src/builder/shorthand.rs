//! Shorthands for common operators.

use itertools::Itertools;
use shardwise_graph::{
    DType, Op, TensorId,
    ops::{Cast, Expand, Range, Reduce, Reduction, Reshape, Slice, SliceRange, Transpose},
};

use super::Builder;
use crate::error::{Result, ensure};

impl Builder {
    pub fn reshape(&mut self, x: TensorId, shape: impl Into<Vec<u64>>) -> Result<TensorId> {
        self.op(Reshape { shape: shape.into() }, &[x])
    }

    pub fn expand(&mut self, x: TensorId, shape: impl Into<Vec<u64>>) -> Result<TensorId> {
        self.op(Expand { shape: shape.into() }, &[x])
    }

    pub fn transpose(&mut self, x: TensorId, permutation: &[usize]) -> Result<TensorId> {
        self.op(Transpose { permutation: permutation.to_vec() }, &[x])
    }

    /// Swaps the last two dimensions.
    pub fn transpose_matrices(&mut self, x: TensorId) -> Result<TensorId> {
        let rank = self.rank(x);
        ensure!(rank >= 2, "a tensor of shape {:?} cannot be transposed", self.shape(x));
        self.transpose(x, &(0..rank - 2).chain([rank - 1, rank - 2]).collect_vec())
    }

    pub fn cast(&mut self, x: TensorId, to: DType) -> Result<TensorId> {
        self.op(Cast { to }, &[x])
    }

    /// A binary operator whose second operand is a number.
    pub fn with_scalar(&mut self, op: impl Into<Op>, x: TensorId, value: f64) -> Result<TensorId> {
        let scalar = self.scalar(self.dtype(x), value);
        self.op(op, &[x, scalar])
    }

    /// The integers from `start` on.
    pub fn positions(&mut self, start: u64, length: u64) -> Result<TensorId> {
        self.op(Range { start: start as f64, step: 1.0, length, dtype: DType::I64 }, &[])
    }

    /// A vector as a tensor of this rank, whose other dimensions have size 1.
    pub fn along(&mut self, vector: TensorId, dimension: usize, rank: usize) -> Result<TensorId> {
        let length = self.ty(vector).elements();
        self.reshape(vector, (0..rank).map(|at| if at == dimension { length } else { 1 }).collect_vec())
    }

    /// A stretch of one dimension.
    pub fn narrow(&mut self, x: TensorId, dimension: usize, start: u64, length: u64) -> Result<TensorId> {
        let range =
            |(at, &size)| if at == dimension { SliceRange { start, step: 1, length } } else { SliceRange::all(size) };
        self.op(Slice { ranges: self.shape(x).iter().enumerate().map(range).collect() }, &[x])
    }

    pub fn sum_all(&mut self, x: TensorId) -> Result<TensorId> {
        let dimensions = (0..self.rank(x)).collect();
        self.op(Reduce { reduction: Reduction::Sum, dimensions, keep_dimensions: false }, &[x])
    }

    /// `[batch, seq, heads * d]` into `[batch, heads, seq, d]`.
    pub fn split_heads(&mut self, x: TensorId, heads: u64) -> Result<TensorId> {
        let [batch, seq, features] = self.sizes(x)?;
        ensure!(heads > 0 && features.is_multiple_of(heads), "{features} features do not divide into {heads} heads");
        let split = self.reshape(x, [batch, seq, heads, features / heads])?;
        self.transpose(split, &[0, 2, 1, 3])
    }

    /// The inverse of [`Self::split_heads`].
    pub fn merge_heads(&mut self, x: TensorId) -> Result<TensorId> {
        let [batch, heads, seq, features] = self.sizes(x)?;
        let moved = self.transpose(x, &[0, 2, 1, 3])?;
        self.reshape(moved, [batch, seq, heads * features])
    }
}
