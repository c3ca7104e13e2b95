//! Which published runs, if any, speak for a prediction.

use shardwise_graph::{Op, Operator};
use shardwise_spmd::Flow;

use crate::plan_file::Validation;
use crate::{Cluster, Optimizer, Precision, Software};

/// The smallest model among the runs has a few more.
const LEAST_PARAMETERS: u64 = 100_000_000;
const SHORTEST_SEQUENCE: u64 = 512;

/// For some software on the devices whose names start so: the runs, and the mean error of their predicted step times.
/// The accuracy benchmark fails when these are not what it finds.
pub const VALIDATED: [(Software, &str, Validation); 6] = [
    (Software::TorchEager, "A100", Validation { runs: 105, mean_error: 0.040 }),
    (Software::TorchEager, "H100", Validation { runs: 126, mean_error: 0.113 }),
    (Software::TorchCompile, "H100", Validation { runs: 6, mean_error: 0.039 }),
    (Software::MegatronCore, "H100", Validation { runs: 17, mean_error: 0.140 }),
    (Software::MegatronCore, "B200", Validation { runs: 16, mean_error: 0.029 }),
    (Software::Megatron2022, "A100", Validation { runs: 55, mean_error: 0.044 }),
];

/// All the runs train every weight of a dense decoder with Adam, in 16 bits.
pub(crate) fn of(flow: &Flow, cluster: &Cluster) -> Option<Validation> {
    let (graph, job) = (flow.graph, flow.job);
    let is_causal = |own: &Operator| {
        let queries = || graph.tensors[own.inputs[0]].ty.shape.iter().rev().nth(1).copied();
        matches!(own.op, Op::Attention(it) if it.causal || it.masks_are_causal) && queries() >= Some(SHORTEST_SEQUENCE)
    };
    let is_usual = |id| match &graph.operators[id] {
        own if is_causal(own) => true,
        Operator { op: Op::MatMul(_) | Op::Gemm(_), .. } => true,
        Operator { op: Op::TopK(_), .. } => false,
        own => own.op.has_rule() && flow.node(id).refined.rule.products.is_empty(),
    };
    let is_alike = (job.optimizer, job.precision) == (Optimizer::Adam, Precision::Bf16)
        && graph.parameters() >= LEAST_PARAMETERS
        && graph.tensors.indices().all(|tensor| !flow.is_parameter(tensor) || flow.elements[tensor].gradient)
        && graph.operators.iter().any(is_causal)
        && flow.planned().all(is_usual);
    let row = VALIDATED
        .iter()
        .find(|(software, device, _)| *software == job.software && cluster.device.name.starts_with(device));
    row.filter(|_| is_alike).map(|&(.., validation)| validation)
}
