//! Builds a graph one operator at a time, folding small constants and leaving out what changes nothing.

mod known;
mod shorthand;

use std::sync::Arc;

use itertools::Itertools;
use ndarray::{arr0, arr1};
use shardwise_graph::{DType, Graph, Imbalance, Op, Operator, OperatorId, Source, TensorId, TensorType, Values};

use crate::{
    bounds,
    error::{Result, ensure, error},
    limits::{self, MOST_FOLDED_ELEMENTS},
    passes::simplify,
};

/// The most elements of a folded tensor. Shape arithmetic fits, and masks and position tables stay operators.
pub(crate) const FOLD_LIMIT: u64 = 1024;
/// The most terms of an einsum that is folded.
const MOST_FOLDED_TERMS: u128 = 1 << 20;

/// Whether two runs of an operator on the same inputs are known to agree.
pub(crate) fn is_pure(op: &Op) -> bool {
    !matches!(op, Op::Opaque { .. } | Op::Declared(_) | Op::Random(_) | Op::Dropout(_))
}

/// A slice that asked for more entries than there are. It is legal, but explains a later mismatch of shapes.
pub(crate) struct Clamp {
    pub tensor: TensorId,
    pub wanted: u64,
    pub available: u64,
}

#[derive(Default)]
pub(crate) struct Builder {
    pub graph: Graph,
    /// The name of each of the graph's outputs, which its tensor gets once it is final.
    pub output_names: Vec<String>,
    /// A tied parameter's name, and another that it has in the user's module.
    pub aliases: Vec<(String, String)>,
    pub clamped: Vec<Clamp>,
    /// The graph will be trained in the model's place, so it must round and mask just as the model does.
    pub is_exact: bool,
    /// Each operator stays as it is given, even one that could be folded or left out.
    is_literal: bool,
    /// What routed experts are given.
    pub imbalance: Imbalance,
    /// Of the operators that follow, until they get another name.
    pub indexes_from_zero: bool,
    producers: Vec<Option<OperatorId>>,
    folded_elements: u64,
    name: String,
    scope: String,
}

impl Builder {
    pub fn exact() -> Self {
        Self { is_exact: true, ..Self::default() }
    }

    pub fn literal() -> Self {
        Self { is_literal: true, ..Self::default() }
    }

    /// Sets the name and scope of the operators that follow. The clean-up makes names unique.
    pub fn at(&mut self, name: &str, scope: &str) {
        name.clone_into(&mut self.name);
        scope.clone_into(&mut self.scope);
        self.indexes_from_zero = false;
    }

    /// Names the operators that follow after the one that computes `tensor`.
    pub fn at_producer(&mut self, tensor: TensorId) {
        if let Some(id) = self.producer_id(tensor) {
            self.name.clone_from(&self.graph.operators[id].name);
            self.scope.clone_from(&self.graph.operators[id].scope);
            self.indexes_from_zero = self.graph.operators[id].indexes_from_zero;
        }
    }

    /// Adds an input, a parameter or a constant.
    pub fn source(&mut self, name: &str, ty: TensorType, source: Source) -> Result<TensorId> {
        limits::check_type(&ty).map_err(|cause| error!("`{name}`: {cause}"))?;
        Ok(self.graph.add_tensor(name, ty, source))
    }

    pub fn add_output(&mut self, name: &str, tensor: TensorId) {
        self.graph.outputs.push(tensor);
        self.output_names.push(name.to_owned());
    }

    pub fn constant(&mut self, dtype: DType, values: Values) -> TensorId {
        let shape = match &values {
            Values::Float(array) => array.shape(),
            Values::Int(array) => array.shape(),
        };
        let ty = TensorType::new(dtype, shape.iter().map(|&size| size as u64).collect_vec());
        let id = self.graph.add_tensor(&self.name, ty, Source::Constant);
        self.graph.tensors[id].values = Some(Arc::new(values));
        id
    }

    pub fn scalar(&mut self, dtype: DType, value: f64) -> TensorId {
        let float = || Values::Float(arr0(value).into_dyn());
        self.constant(dtype, if dtype.is_float() { float() } else { Values::Int(arr0(value as i64).into_dyn()) })
    }

    pub fn integers(&mut self, values: &[i64]) -> TensorId {
        self.constant(DType::I64, Values::Int(arr1(values).into_dyn()))
    }

    /// The outputs of `op` on `inputs`.
    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> Result<Vec<TensorId>> {
        let op = op.into();
        let types = op.infer(&self.graph.types(inputs))?;
        limits::check_operators(self.graph.operators.len() + 1)?;
        limits::check_operands(inputs.len().max(types.len()))?;
        types.iter().try_for_each(limits::check_type)?;
        bounds::check_lookup(self, &op, inputs)?;
        if !self.is_literal
            && let Some(folded) = self.fold(&op, inputs, &types)?
        {
            return Ok(folded);
        }
        if !self.is_literal
            && let [ty] = &types[..]
            && let Some(simpler) = simplify::operator(self, &op, inputs, ty)?
        {
            return Ok(vec![simpler]);
        }
        let add_output = |(index, ty)| self.graph.add_tensor(format!("{}:{index}", self.name), ty, Source::Computed);
        let outputs = types.into_iter().enumerate().map(add_output).collect_vec();
        let (name, scope, indexes_from_zero) = (self.name.clone(), self.scope.clone(), self.indexes_from_zero);
        self.push(Operator { name, scope, op, inputs: inputs.to_vec(), outputs: outputs.clone(), indexes_from_zero });
        Ok(outputs)
    }

    /// The first output of `op` on `inputs`.
    pub fn op(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> Result<TensorId> {
        Ok(self.apply(op, inputs)?[0])
    }

    /// Appends an operator whose outputs exist already.
    pub fn push(&mut self, operator: Operator) -> OperatorId {
        self.producers.resize(self.graph.tensors.len(), None);
        for output in &operator.outputs {
            self.producers[output.index()] = Some(self.graph.operators.next_idx());
        }
        self.graph.operators.push(operator)
    }

    /// Removes all operators, for a pass to push them again.
    pub fn take_operators(&mut self) -> Vec<Operator> {
        self.producers.clear();
        std::mem::take(&mut self.graph.operators.raw)
    }

    fn fold(&mut self, op: &Op, inputs: &[TensorId], types: &[TensorType]) -> Result<Option<Vec<TensorId>>> {
        let values: Option<Vec<_>> = inputs.iter().map(|&input| self.values(input)).collect();
        let Some(values) = values.filter(|_| is_pure(op) && types.iter().all(is_small)) else { return Ok(None) };
        let outputs = types.iter().collect_vec();
        if !is_quick(op, &self.graph.types(inputs), &outputs) {
            return Ok(None);
        }
        let values =
            values.into_iter().zip(inputs).map(|(values, &it)| self.rounded(values, self.dtype(it))).collect_vec();
        let results = shardwise_kernels::forward(op, &values.iter().collect_vec(), &outputs);
        let results = results.map_err(|cause| error!("{cause}"))?;
        self.folded_elements += types.iter().map(TensorType::elements).sum::<u64>();
        ensure!(
            self.folded_elements <= MOST_FOLDED_ELEMENTS,
            "the model computes more than the limit of {MOST_FOLDED_ELEMENTS} elements of constants"
        );
        Ok(Some(types.iter().zip(results).map(|(ty, values)| self.constant(ty.dtype, values)).collect()))
    }

    /// The kernels compute in f64. Positions that are cut to integers after a logarithm come out otherwise in f32.
    fn rounded(&self, values: &Values, dtype: DType) -> Values {
        match values {
            Values::Float(array) if self.is_exact && dtype != DType::F64 => {
                Values::Float(array.mapv(|x| (x as f32).into()))
            }
            _ => values.clone(),
        }
    }
}

/// Small operands do not make small work where attributes size a window, or where many operands are multiplied out.
fn is_quick(op: &Op, inputs: &[&TensorType], outputs: &[&TensorType]) -> bool {
    match op {
        Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) | Op::Resize(_) | Op::RoiAlign(_) => false,
        Op::Einsum(_) => {
            let points = op.rule(inputs, outputs).factors.into_iter().map(|factor| u128::from(factor.size));
            points.fold(1, u128::saturating_mul) <= MOST_FOLDED_TERMS
        }
        _ => true,
    }
}

fn is_small(ty: &TensorType) -> bool {
    ty.shape.iter().map(|&size| size.max(1)).product::<u64>() <= FOLD_LIMIT
}
