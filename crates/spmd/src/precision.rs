//! The type in which a job computes with each tensor.

use std::sync::Arc;

use index_vec::IndexVec;
use rustc_hash::FxHashSet;
use shardwise_graph::ops::Unary;
use shardwise_graph::{DType, Graph, Op, OperatorId, Source, Tensor, TensorId};
use shardwise_layout::RefinedRule;

use crate::Job;

/// Floats take the job's type, but those that the model makes wider than its own weights stay wider. Full
/// precision never narrows f64.
pub(crate) fn dtypes(graph: &Graph, rules: &IndexVec<OperatorId, Arc<RefinedRule>>, job: Job) -> Vec<DType> {
    let weights = graph.tensors.iter().filter(|tensor| matches!(tensor.source, Source::Parameter { .. }));
    let largest = weights.filter(|tensor| tensor.ty.dtype.is_float()).max_by_key(|tensor| tensor.ty.elements());
    let usual_bytes = largest.map_or(4, |tensor| tensor.ty.dtype.bytes());
    let follows_job = |dtype: DType| dtype.is_float() && dtype.bytes() <= usual_bytes;
    let dtype = |(tensor, is_delicate): (&Tensor, bool)| match tensor.ty.dtype {
        own if !follows_job(own) || (own == DType::F64 && job.precision.dtype() == DType::F32) => own,
        own if is_delicate && own.bytes() >= 4 => DType::F32,
        _ => job.precision.dtype(),
    };
    graph.tensors.iter().zip(delicate(graph, rules)).map(dtype).collect()
}

/// What bf16 would spoil and fp32 holds cheaply: positions and angles until they meet a weight or data, running
/// statistics, scalars, and a loss from where it is computed. Bf16 cannot even count to 257.
fn delicate(graph: &Graph, rules: &IndexVec<OperatorId, Arc<RefinedRule>>) -> IndexVec<TensorId, bool> {
    let is_bulk = |tensor: &Tensor| match tensor.source {
        Source::Input { .. } => tensor.ty.dtype.is_float() && tensor.ty.shape.len() > 1,
        ref source => matches!(source, Source::Parameter { .. }),
    };
    let mut bulk: IndexVec<TensorId, _> = graph.tensors.iter().map(is_bulk).collect();
    let mut delicate: IndexVec<TensorId, _> = bulk.iter().map(|bulk| !bulk).collect();
    for (operator, refined) in graph.operators.iter().zip(rules) {
        let bulk_inputs = || operator.inputs.iter().copied().filter(|&input| bulk[input]);
        let largest = bulk_inputs().map(|input| graph.tensors[input].ty.elements()).max();
        let is_loss = operator.op.is_loss() || bulk_inputs().all(|input| delicate[input]);
        for (&output, operand) in operator.outputs.iter().zip(&refined.rule.outputs) {
            let ty = &graph.tensors[output].ty;
            bulk[output] = largest.is_some();
            delicate[output] = largest
                .is_none_or(|most| ty.shape.is_empty() || operand.detached || (is_loss && ty.elements() <= most));
        }
        if operator.outputs.iter().any(|&output| bulk[output] && !delicate[output]) {
            let inputs = operator.inputs.iter().zip(&refined.rule.inputs);
            for (&input, _) in inputs.filter(|&(&input, operand)| !bulk[input] && !operand.detached) {
                delicate[input] &= graph.tensors[input].ty.shape.is_empty();
            }
        }
    }
    running(graph).into_iter().chain(exact(graph, &bulk)).for_each(|tensor| delicate[tensor] = true);
    delicate
}

/// The tensors on the way from a buffer to its next value, which is the output `BUFFER.update`. In bf16 a moving
/// average with a slow decay never moves.
fn running(graph: &Graph) -> FxHashSet<TensorId> {
    let elements = |tensor: TensorId| graph.tensors[tensor].ty.elements();
    let mut carries: IndexVec<TensorId, _> = graph.tensors.iter().map(|it| it.source == Source::Constant).collect();
    for operator in &graph.operators {
        for &output in &operator.outputs {
            carries[output] = operator.inputs.iter().any(|&it| carries[it] && elements(it) == elements(output));
        }
    }
    let updates =
        graph.outputs.iter().copied().filter(|&it| carries[it] && graph.tensors[it].name.ends_with(".update"));
    with_origins(graph, updates, |input, output| carries[input] && elements(input) == elements(output))
}

/// Float data on its way to becoming an index or an angle, such as a column of ids among features, or coordinates.
fn exact(graph: &Graph, bulk: &IndexVec<TensorId, bool>) -> FxHashSet<TensorId> {
    let mut weighted: IndexVec<TensorId, _> =
        graph.tensors.iter().map(|it| matches!(it.source, Source::Parameter { .. })).collect();
    let mut ends = Vec::new();
    for operator in &graph.operators {
        let is_weighted = operator.inputs.iter().any(|&input| weighted[input]);
        operator.outputs.iter().for_each(|&output| weighted[output] = is_weighted);
        let dtype = graph.tensors[operator.outputs[0]].ty.dtype;
        let needs_digits = match operator.op {
            Op::Cast(_) => !dtype.is_float() && dtype != DType::Bool,
            Op::Unary(Unary::Sin | Unary::Cos) => true,
            _ => false,
        };
        ends.extend(operator.inputs.iter().filter(|&&input| needs_digits && !is_weighted && bulk[input]));
    }
    with_origins(graph, ends, |_, _| true)
}

/// `ends` and what they are computed from, going back from an output to an input wherever `follows` holds.
fn with_origins(
    graph: &Graph,
    ends: impl IntoIterator<Item = TensorId>,
    follows: impl Fn(TensorId, TensorId) -> bool,
) -> FxHashSet<TensorId> {
    let mut found = FxHashSet::from_iter(ends);
    for operator in graph.operators.iter().rev() {
        for &output in &operator.outputs {
            if found.contains(&output) {
                found.extend(operator.inputs.iter().filter(|&&input| follows(input, output)));
            }
        }
    }
    found
}
