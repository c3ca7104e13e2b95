//! One call of an ATen operator: its arguments, and what a lowering does with them.

use shardwise_graph::{
    DType, Op, TensorId, TensorType, Values,
    ops::{Binary, Fill, Reduce, Reduction},
};

use super::memory::Memory;
use crate::{ImportError, builder::Builder};

#[derive(Clone)]
pub enum Value<'p> {
    None,
    Tensor(TensorId),
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(&'p str),
    List(Vec<Value<'p>>),
    /// A type, a layout or the like, by the schema's number.
    Code(&'static str, i64),
}

pub enum Failure {
    /// This form of the call is not lowered. PyTorch has checked it, so it can still run as it is.
    NoRule,
    Refused(ImportError),
}

impl From<ImportError> for Failure {
    fn from(_: ImportError) -> Self {
        Self::NoRule
    }
}

pub type Outcome<T = TensorId> = Result<T, Failure>;

pub fn only_if(holds: bool) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Failure::NoRule) }
}

pub fn given<T>(value: Option<T>) -> Outcome<T> {
    value.ok_or(Failure::NoRule)
}

/// A dimension that may be counted from the end.
pub fn dimension(index: i64, rank: usize) -> Outcome<usize> {
    given(usize::try_from(if index < 0 { index + rank as i64 } else { index }).ok().filter(|&at| at < rank))
}

pub struct Call<'a, 'p> {
    pub builder: &'a mut Builder,
    pub memory: &'a mut Memory,
    /// Those that were left at their default are absent.
    pub arguments: Vec<(&'p str, Value<'p>)>,
    /// The outputs, as PyTorch inferred them.
    pub types: Vec<TensorType>,
    /// Those of the first argument.
    pub strides: &'a dyn Fn() -> Option<Vec<u64>>,
    /// It differs from call to call, and does not depend on the sizes.
    pub seed: u64,
    /// The new values of arguments that the call changes on the side.
    pub writes: Vec<(&'static str, TensorId)>,
}

impl Value<'_> {
    pub fn tensor(&self) -> Option<TensorId> {
        if let Self::Tensor(tensor) = self { Some(*tensor) } else { None }
    }

    pub fn int(&self) -> Option<i64> {
        match *self {
            Self::Int(value) => Some(value),
            Self::Bool(value) => Some(value.into()),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<f64> {
        if let Self::Float(value) = self { Some(*value) } else { self.int().map(|value| value as f64) }
    }
}

/// The arguments.
impl<'p> Call<'_, 'p> {
    pub fn get(&self, name: &str) -> Option<&Value<'p>> {
        let found = self.arguments.iter().find(|(other, _)| *other == name);
        found.map(|(_, value)| value).filter(|value| !matches!(value, Value::None))
    }

    pub fn at(&self, position: usize) -> Outcome<Value<'p>> {
        given(self.arguments.get(position).map(|(_, value)| value.clone()))
    }

    /// The first argument.
    pub fn x(&self) -> Outcome {
        given(self.at(0)?.tensor())
    }

    pub fn shape(&self) -> Outcome<Vec<u64>> {
        Ok(self.builder.shape(self.x()?).to_vec())
    }

    pub fn optional(&self, name: &str) -> Option<TensorId> {
        self.get(name)?.tensor()
    }

    pub fn tensor(&self, name: &str) -> Outcome {
        given(self.optional(name))
    }

    /// A list, or a single value as one. It is empty if the argument is absent.
    pub fn list(&self, name: &str) -> &[Value<'p>] {
        match self.get(name) {
            Some(Value::List(values)) => values,
            other => other.map_or(&[], std::slice::from_ref),
        }
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.list(name).iter().filter_map(Value::int).collect()
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.get(name).and_then(Value::int).unwrap_or(default)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    /// There is no rule if the argument is a tensor.
    pub fn number(&self, name: &str, default: f64) -> Outcome<f64> {
        self.get(name).map_or(Ok(default), |value| given(value.number()))
    }

    pub fn text(&self, name: &str) -> Option<&'p str> {
        if let Some(Value::Text(text)) = self.get(name) { Some(text) } else { None }
    }

    /// The argument `dim`, as a dimension of the first.
    pub fn dim(&self, default: i64) -> Outcome<usize> {
        dimension(self.int("dim", default), self.builder.rank(self.x()?))
    }

    pub fn dimensions(&self, name: &str) -> Outcome<Vec<usize>> {
        let rank = self.builder.rank(self.x()?);
        self.ints(name).into_iter().map(|index| dimension(index, rank)).collect()
    }

    /// The type of the first output.
    pub fn dtype(&self) -> DType {
        self.types[0].dtype
    }

    pub fn output_shape(&self) -> Vec<u64> {
        self.types[0].shape.clone()
    }

    pub fn output_size(&self, dimension: usize) -> Outcome<u64> {
        given(self.types[0].shape.get(dimension).copied())
    }
}

/// Building.
impl Call<'_, '_> {
    pub fn op(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> Outcome {
        Ok(self.builder.op(op, inputs)?)
    }

    /// An operator on the first argument, in the type of the output.
    pub fn on_x(&mut self, op: impl Into<Op>) -> Outcome {
        let x = self.operand(0)?;
        self.op(op, &[x])
    }

    /// Two tensors that each hold one value give a third, which is how a mask is found to hide nothing.
    pub fn binary(&mut self, function: Binary, a: TensorId, b: TensorId) -> Outcome {
        let result = self.op(function, &[a, b])?;
        let values =
            self.builder.producer(result).and_then(|_| Some([self.builder.uniform(a)?, self.builder.uniform(b)?]));
        let Some([first, second]) = values else { return Ok(result) };
        let scalars =
            [(a, first), (b, second)].map(|(like, value)| self.builder.scalar(self.builder.dtype(like), value));
        let value = self.op(function, &scalars)?;
        self.op(Fill { value: given(self.builder.uniform(value))?, ty: self.builder.ty(result).clone() }, &[])
    }

    pub fn with_number(&mut self, function: Binary, x: TensorId, number: f64) -> Outcome {
        Ok(self.builder.with_scalar(function, x, number)?)
    }

    pub fn reduce(
        &mut self,
        reduction: Reduction,
        x: TensorId,
        dimensions: &[usize],
        keep_dimensions: bool,
    ) -> Outcome {
        self.op(Reduce { reduction, dimensions: dimensions.to_vec(), keep_dimensions }, &[x])
    }

    /// A tensor or a number, as a tensor of this type.
    pub fn typed(&mut self, value: &Value, dtype: DType) -> Outcome {
        Ok(match *value {
            Value::Tensor(tensor) => self.builder.cast(tensor, dtype)?,
            Value::Int(value) if dtype == DType::I64 => {
                self.builder.constant(dtype, Values::Int(ndarray::arr0(value).into_dyn()))
            }
            _ if dtype == DType::Bool => self.builder.scalar(dtype, u8::from(given(value.number())? != 0.0).into()),
            _ => self.builder.scalar(dtype, given(value.number())?),
        })
    }

    /// An argument in the type of the output, which is the one that PyTorch promotes operands to.
    pub fn operand(&mut self, position: usize) -> Outcome {
        self.typed(&self.at(position)?, self.dtype())
    }

    /// A view of the first argument, and the steps to it.
    pub fn viewed(&mut self, steps: Vec<Op>) -> Outcome<(TensorId, Vec<Op>)> {
        let tensor = steps.iter().try_fold(self.x()?, |tensor, step| self.memory.step(self.builder, step, tensor))?;
        Ok((tensor, steps))
    }
}
