//! What is known of a tensor.

use itertools::Itertools;
use ndarray::ArrayD;
use shardwise_graph::{DType, Op, OperatorId, Source, TensorId, TensorType, Values};

use super::{Builder, is_small};
use crate::error::{Result, error};

impl Builder {
    pub fn ty(&self, tensor: TensorId) -> &TensorType {
        &self.graph.tensors[tensor].ty
    }

    pub fn shape(&self, tensor: TensorId) -> &[u64] {
        &self.ty(tensor).shape
    }

    pub fn rank(&self, tensor: TensorId) -> usize {
        self.shape(tensor).len()
    }

    pub fn dtype(&self, tensor: TensorId) -> DType {
        self.ty(tensor).dtype
    }

    /// The sizes of a tensor that must have rank `N`.
    pub fn sizes<const N: usize>(&self, tensor: TensorId) -> Result<[u64; N]> {
        let shape = self.shape(tensor);
        shape.try_into().map_err(|_| error!("an input has shape {shape:?}, but needs {N} dimensions"))
    }

    pub fn producer_id(&self, tensor: TensorId) -> Option<OperatorId> {
        *self.producers.get(tensor.index())?
    }

    /// The operator that computes a tensor, and its inputs.
    pub fn producer(&self, tensor: TensorId) -> Option<(&Op, &[TensorId])> {
        let operator = &self.graph.operators[self.producer_id(tensor)?];
        Some((&operator.op, &operator.inputs))
    }

    /// The values of a small constant. Those of larger ones are not always loaded, so they must not shape the graph.
    pub fn values(&self, tensor: TensorId) -> Option<&Values> {
        let tensor = &self.graph.tensors[tensor];
        tensor.values.as_deref().filter(|_| tensor.source == Source::Constant && is_small(&tensor.ty))
    }

    pub fn int_values(&self, tensor: TensorId) -> Option<&ArrayD<i64>> {
        match self.values(tensor)? {
            Values::Int(array) => Some(array),
            Values::Float(_) => None,
        }
    }

    pub fn numbers(&self, tensor: TensorId) -> Option<Vec<f64>> {
        Some(match self.values(tensor)? {
            Values::Float(array) => array.iter().copied().collect(),
            Values::Int(array) => array.iter().map(|&value| value as f64).collect(),
        })
    }

    /// The one value that all elements of a tensor are known to have.
    pub fn uniform(&self, mut tensor: TensorId) -> Option<f64> {
        loop {
            match self.producer(tensor) {
                Some((Op::Fill(fill), _)) => return Some(fill.value),
                Some((Op::Expand(_) | Op::Reshape(_), &[input])) => tensor = input,
                _ => return self.numbers(tensor)?.into_iter().all_equal_value().ok(),
            }
        }
    }
}
