//! The two sorts of number, and their conversions to element types.

use std::cmp::Ordering;

use ndarray::{ArrayD, Axis, Zip};
use shardwise_graph::{Combine, DType, Values};

use crate::arrays::converted;

/// Arithmetic that is written once for f64 and i64. Integers wrap, and NaN is greater than everything.
pub(crate) trait Number: Copy + Default + PartialOrd + 'static {
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to_f64(self) -> f64;
    /// Its bits as an f64, which is only carried, so that no integer is rounded on the way.
    fn packed(self) -> f64;
    fn unpacked(bits: f64) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn values(array: ArrayD<Self>) -> Values;

    fn order(&self, other: &Self) -> Ordering {
        self.partial_cmp(other).unwrap_or_else(|| self.to_f64().is_nan().cmp(&other.to_f64().is_nan()))
    }

    /// The minimum and maximum of a NaN are NaN.
    fn combined(self, how: Combine, other: Self) -> Self {
        match how {
            Combine::Sum => self.plus(other),
            Combine::Product => self.times(other),
            Combine::Max if other > self => other,
            Combine::Min if other < self => other,
            _ if other.to_f64().is_nan() => other,
            _ => self,
        }
    }

    /// What combines with any value of the type to give that value.
    fn identity(how: Combine, dtype: DType) -> Self {
        let [lowest, highest] = bounds(dtype);
        Self::from_f64(match how {
            Combine::Sum => 0.0,
            Combine::Product => 1.0,
            Combine::Max => lowest,
            Combine::Min => highest,
            Combine::Join | Combine::Route(_) => unreachable!("records are sent, not folded"),
        })
    }
}

impl Number for f64 {
    fn from_f64(value: f64) -> Self {
        value
    }

    fn from_i64(value: i64) -> Self {
        value as Self
    }

    fn to_f64(self) -> f64 {
        self
    }

    fn packed(self) -> f64 {
        self
    }

    fn unpacked(bits: f64) -> Self {
        bits
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn values(array: ArrayD<Self>) -> Values {
        Values::Float(array)
    }
}

impl Number for i64 {
    fn from_f64(value: f64) -> Self {
        value as Self
    }

    fn from_i64(value: i64) -> Self {
        value
    }

    fn to_f64(self) -> f64 {
        self as f64
    }

    fn packed(self) -> f64 {
        f64::from_bits(self.cast_unsigned())
    }

    fn unpacked(bits: f64) -> Self {
        bits.to_bits().cast_signed()
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn values(array: ArrayD<Self>) -> Values {
        Values::Int(array)
    }
}

/// Combines two shards' shares of a statistic, unless their shapes do not fit.
pub fn combine(how: Combine, a: &ArrayD<f64>, b: &ArrayD<f64>) -> Option<ArrayD<f64>> {
    if how == Combine::Join {
        return ndarray::concatenate(Axis(0), &[a.view(), b.view()]).ok();
    }
    (a.shape() == b.shape()).then(|| Zip::from(a).and(b).map_collect(|&a, &b| a.combined(how, b)))
}

/// One for true and zero for false.
pub(crate) fn indicator(condition: bool) -> f64 {
    f64::from(u8::from(condition))
}

/// Like `signum`, but zero at zero.
pub(crate) fn sign(x: f64) -> f64 {
    if x == 0.0 { 0.0 } else { x.signum() }
}

/// A quotient that is zero where the divisor is.
pub(crate) fn ratio(dividend: f64, divisor: f64) -> f64 {
    if divisor == 0.0 { 0.0 } else { dividend / divisor }
}

fn bounds(dtype: DType) -> [f64; 2] {
    let values = 256f64.powi(dtype.bytes() as i32);
    match dtype {
        DType::Bool => [0.0, 1.0],
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => [0.0, values - 1.0],
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => [-values / 2.0, values / 2.0 - 1.0],
        DType::F16 | DType::Bf16 | DType::F32 | DType::F64 => [f64::NEG_INFINITY, f64::INFINITY],
    }
}

/// An integer as a type of this width holds it.
pub fn wrapped(value: i64, dtype: DType) -> i64 {
    match dtype {
        DType::Bool => (value != 0).into(),
        DType::I8 => (value as i8).into(),
        DType::U8 => (value as u8).into(),
        DType::I16 => (value as i16).into(),
        DType::U16 => (value as u16).into(),
        DType::I32 => (value as i32).into(),
        DType::U32 => (value as u32).into(),
        _ => value,
    }
}

/// The values as the sort of `dtype`, in standard layout. Integers wrap to it, and floats keep their precision.
pub(crate) fn conform(values: Values, dtype: DType) -> Values {
    match values {
        Values::Float(ref array) if dtype.is_float() && array.is_standard_layout() => values,
        _ if dtype.is_float() => Values::Float(converted(&values)),
        _ if dtype == DType::Bool => Values::Int(converted::<f64>(&values).mapv(|value| (value != 0.0).into())),
        _ => Values::Int(converted(&values).mapv_into(|value| wrapped(value, dtype))),
    }
}
