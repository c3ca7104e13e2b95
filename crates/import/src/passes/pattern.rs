//! Questions about how a tensor is computed, from which the fusions build their patterns.

use shardwise_graph::{
    DType, Op, TensorId,
    ops::{Binary, Unary},
};

use crate::builder::Builder;

impl Builder {
    /// `x`, if the tensor is `function(x)`.
    pub fn unary(&self, tensor: TensorId, function: Unary) -> Option<TensorId> {
        match self.producer(tensor)? {
            (Op::Unary(op), &[x]) if *op == function => Some(x),
            _ => None,
        }
    }

    /// `[a, b]`, if the tensor is `function(a, b)`.
    pub fn binary(&self, tensor: TensorId, function: Binary) -> Option<[TensorId; 2]> {
        match self.producer(tensor)? {
            (Op::Binary(op), &[a, b]) if *op == function => Some([a, b]),
            _ => None,
        }
    }

    /// The first match among both orders of a commutative function's operands.
    pub fn either<T>(
        &self,
        tensor: TensorId,
        function: Binary,
        matcher: impl Fn(TensorId, TensorId) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.binary(tensor, function)?;
        matcher(a, b).or_else(|| matcher(b, a))
    }

    /// `(x, c)`, if the tensor is `function(x, c)` for a number `c`, and shaped like `x`.
    pub fn with_number(&self, tensor: TensorId, function: Binary) -> Option<(TensorId, f64)> {
        let [a, b] = self.binary(tensor, function)?;
        let matcher = |x, number| Some((x, self.uniform(number)?)).filter(|_| self.shape(x) == self.shape(tensor));
        let commutes = matches!(function, Binary::Add | Binary::Mul);
        matcher(a, b).or_else(|| matcher(b, a).filter(|_| commutes))
    }

    /// `(x, c)`, if the tensor is `c * x` in floats.
    pub fn scaled(&self, tensor: TensorId) -> Option<(TensorId, f64)> {
        let divided = || self.with_number(tensor, Binary::Div).map(|(x, divisor)| (x, divisor.recip()));
        self.with_number(tensor, Binary::Mul).or_else(divided).filter(|&(x, _)| self.dtype(x).is_float())
    }

    /// `x`, if the tensor is a cast of `x` from one float type to another.
    pub fn float_cast(&self, tensor: TensorId) -> Option<TensorId> {
        match self.producer(tensor)? {
            (Op::Cast(cast), &[x]) if cast.to.is_float() && self.dtype(x).is_float() => Some(x),
            _ => None,
        }
    }

    /// The tensor before a cast to a wider float, or else the tensor itself.
    pub fn unwidened(&self, tensor: TensorId) -> TensorId {
        self.float_cast(tensor).filter(|&x| self.dtype(x).bytes() < self.dtype(tensor).bytes()).unwrap_or(tensor)
    }

    /// Whether its elements count from 0 up to `size`, over and over.
    pub fn counts(&self, tensor: TensorId, size: u64) -> bool {
        let tensor = earliest(tensor, |&own| match self.producer(own)? {
            (Op::Reshape(_), &[x]) => Some(x),
            (Op::Expand(_), &[x]) => self.shape(x).ends_with(&[size]).then_some(x),
            _ => None,
        });
        match self.producer(tensor) {
            Some((Op::Range(range), _)) => (range.start, range.step, range.length) == (0.0, 1.0, size),
            _ => self.numbers(tensor).is_some_and(|numbers| {
                let positions = (0..size).cycle().map(|position| position as f64);
                size > 0 && numbers.into_iter().zip(positions).all(|(number, position)| number == position)
            }),
        }
    }

    /// Whether the tensor counts from 0 up to `size` along its columns, or else along its rows.
    pub fn counts_columns(&self, tensor: TensorId, size: u64) -> Option<bool> {
        let along_columns = self.shape(tensor).ends_with(&[size]);
        (self.counts(tensor, size) && (along_columns || self.shape(tensor).ends_with(&[size, 1])))
            .then_some(along_columns)
    }

    /// The tensor before a reshape, or else the tensor itself.
    pub fn unreshaped(&self, tensor: TensorId) -> TensorId {
        match self.producer(tensor) {
            Some((Op::Reshape(_), &[x])) => x,
            _ => tensor,
        }
    }
}

/// The most operators in a chain that is followed back.
pub const DEEPEST: usize = 64;

/// Where a chain of operators starts, as far back as it is followed.
pub fn earliest(tensor: TensorId, before: impl FnMut(&TensorId) -> Option<TensorId>) -> TensorId {
    std::iter::successors(Some(tensor), before).take(DEEPEST).last().unwrap_or(tensor)
}

/// Whether a constant in a file of this type stands for `exact`.
pub fn is_close(value: f64, exact: f64, dtype: DType) -> bool {
    let tolerance = if dtype.bytes() == 2 { 1e-2 } else { 1e-5 };
    (value - exact).abs() <= tolerance * exact.abs()
}

/// Whether two shapes are stacks of matrices of one size.
pub fn same_matrices(a: &[u64], b: &[u64]) -> bool {
    a.last_chunk::<2>().is_some_and(|matrix| b.ends_with(matrix))
}
