//! Gives outputs the model's names, and every operator a name of its own and a scope.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashSet;
use shardwise_graph::{Graph, Op, Operator, Source, ops::Unary};

use crate::{error::Result, names::Names};

/// Makes each output a computed tensor of its own, with its name.
pub fn outputs(graph: &mut Graph, names: Vec<String>) -> Result<()> {
    let mut named = FxHashSet::default();
    for (index, name) in names.into_iter().enumerate() {
        let mut output = graph.outputs[index];
        if graph.tensors[output].source != Source::Computed || !named.insert(output) {
            output = graph.add_operator(&name, "", Unary::Identity.into(), &[output])?[0];
        }
        graph.tensors[output].name = name;
        graph.outputs[index] = output;
    }
    Ok(())
}

pub fn operators(graph: &mut Graph) {
    // Of the operators that come from one node, the one that does its work keeps the name.
    let by_claim = graph.operators.iter_mut().rev().sorted_by_key(|operator| Reverse(claim(&operator.op)));
    let mut names = Names::default();
    let others = by_claim.filter(|operator| !names.claim(&operator.name)).collect_vec();
    for operator in others.into_iter().rev() {
        operator.name = names.unique(&format!("{}.{}", operator.name, operator.op.kind()));
    }
    // An exporter that folds a batch norm into a convolution gives the result the norm's scope.
    let is_unplaced =
        |operator: &Operator| operator.scope.is_empty() || matches!(operator.op, Op::Conv(_) | Op::ConvTranspose(_));
    for operator in graph.operators.iter_mut().filter(|operator| is_unplaced(operator)) {
        let inputs = operator.inputs.iter().map(|&input| &graph.tensors[input]);
        let mut weights = inputs.filter(|tensor| matches!(tensor.source, Source::Parameter { .. }));
        if let Some((module, _)) = weights.next().and_then(|weight| weight.name.rsplit_once('.')) {
            operator.scope = module.to_owned();
        }
    }
}

fn claim(op: &Op) -> u8 {
    match op {
        Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Cast(_) => 0,
        Op::MatMul(_) | Op::Gemm(_) | Op::Conv(_) | Op::LayerNorm(_) | Op::RmsNorm(_) | Op::CrossEntropy(_) => 2,
        Op::Attention(_) | Op::GroupedMatMul(_) | Op::Experts(_) => 3,
        _ => 1,
    }
}
