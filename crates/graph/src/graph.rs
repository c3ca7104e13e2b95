//! The forward graph of a model.

use index_vec::IndexVec;

use crate::{Op, Rule, ShapeError, Source, Tensor, TensorId, TensorType};

index_vec::define_index_type! {
    /// An operator's place in its graph.
    pub struct OperatorId = u32;
}

#[derive(Clone, Debug)]
pub struct Operator {
    /// The node's name in the model file.
    pub name: String,
    /// The path of the module that it belongs to, such as `model.layers.0.mlp.up_proj`; empty when unknown.
    pub scope: String,
    pub op: Op,
    pub inputs: Vec<TensorId>,
    pub outputs: Vec<TensorId>,
    /// In the model's framework its indices do not count from the end, so a runtime must refuse a negative one.
    pub indexes_from_zero: bool,
}

/// Operators are in an order in which they can run.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub tensors: IndexVec<TensorId, Tensor>,
    pub operators: IndexVec<OperatorId, Operator>,
    /// In training, gradients arrive at the float outputs. A graph with a loss has that scalar as its only output.
    pub outputs: Vec<TensorId>,
}

impl Graph {
    /// Adds an input, a parameter or a constant.
    pub fn add_tensor(&mut self, name: impl Into<String>, ty: TensorType, source: Source) -> TensorId {
        self.tensors.push(Tensor { name: name.into(), ty, source, values: None })
    }

    /// Appends an operator and returns its outputs, whose types it infers.
    pub fn add_operator(
        &mut self,
        name: &str,
        scope: &str,
        op: Op,
        inputs: &[TensorId],
    ) -> Result<Vec<TensorId>, ShapeError> {
        let types = op.infer(&self.types(inputs))?;
        let outputs: Vec<_> = (types.into_iter().enumerate())
            .map(|(index, ty)| self.add_tensor(format!("{name}:{index}"), ty, Source::Computed))
            .collect();
        let (name, scope, inputs) = (name.to_owned(), scope.to_owned(), inputs.to_vec());
        self.operators.push(Operator { name, scope, op, inputs, outputs: outputs.clone(), indexes_from_zero: false });
        Ok(outputs)
    }

    pub fn types(&self, tensors: &[TensorId]) -> Vec<&TensorType> {
        tensors.iter().map(|&tensor| &self.tensors[tensor].ty).collect()
    }

    pub fn rule(&self, operator: &Operator) -> Rule {
        operator.op.rule(&self.types(&operator.inputs), &self.types(&operator.outputs))
    }

    /// The number of weights, trainable or frozen. A tied weight counts once.
    pub fn parameters(&self) -> u64 {
        let parameters = self.tensors.iter().filter(|tensor| matches!(tensor.source, Source::Parameter { .. }));
        parameters.map(|tensor| tensor.ty.elements()).sum()
    }

    /// Contractions and convolutions only, 2 per multiply-add, attention in full.
    pub fn forward_flops(&self) -> u128 {
        self.operators.iter().map(|operator| self.rule(operator).forward_flops()).sum()
    }
}
