//! Faults that users of other systems met, where the right result is the planner's. `spmd` tests those of numbers.

use itertools::Itertools;
use shardwise::Precision;
use shardwise::run::Rank;
use shardwise_graph::ops::{Gather, MatMul, Reshape, Softmax, Unary};
use shardwise_graph::{DType, Graph, Op, Source, TensorId, TensorType};

use crate::*;

fn weight(graph: &mut Graph, name: &str, shape: &[u64]) -> TensorId {
    graph.add_tensor(name, TensorType::new(DType::F32, shape), Source::Parameter { trainable: true })
}

fn apply(graph: &mut Graph, name: &str, op: impl Into<Op>, inputs: &[TensorId]) -> TensorId {
    graph.add_operator(name, "", op.into(), inputs).unwrap()[0]
}

fn giving(graph: Graph, output: TensorId) -> Model {
    Model::new("case", Graph { outputs: vec![output], ..graph })
}

fn fp32(inference: bool, pins: &[&str]) -> Options {
    Options { job: Job { inference, precision: Precision::Fp32, ..Job::default() }, ..pinned(pins) }
}

fn collectives(plan: &Plan) -> Vec<&str> {
    plan.routes.iter().map(|hop| hop.kind.as_str()).filter(|&kind| kind != "slice").collect()
}

#[test]
fn a_cut_sequence_is_flattened_multiplied_and_restored_with_no_communication() {
    let mut graph = Graph::default();
    let (x, matrix) = (weight(&mut graph, "x", &[2, 4, 8]), weight(&mut graph, "matrix", &[8, 8]));
    let x = apply(&mut graph, "before", Softmax { dimension: 2, log: false }, &[x]);
    let rows = apply(&mut graph, "flatten", Reshape { shape: vec![8, 8] }, &[x]);
    let rows = apply(&mut graph, "product", MatMul::default(), &[rows, matrix]);
    let y = apply(&mut graph, "restore", Reshape { shape: vec![2, 4, 8] }, &[rows]);
    let y = apply(&mut graph, "after", Softmax { dimension: 2, log: false }, &[y]);
    let plan = plan(&giving(graph, y), "h100:4", &fp32(true, &["{before,after}=[[1,4,1]]"]));
    assert_eq!(of_kind(&plan, "MatMul")[0].inputs, ["[2*4@0, 8]", "[8, 8]"]);
    assert_eq!(collectives(&plan), [""; 0]);
}

#[test]
fn the_layout_of_a_reshape_follows_its_consumer() {
    let mut graph = Graph::default();
    let x = weight(&mut graph, "x", &[8, 2048]);
    let x = apply(&mut graph, "before", Softmax { dimension: 1, log: false }, &[x]);
    let y = apply(&mut graph, "reshape", Reshape { shape: vec![2, 4, 2048] }, &[x]);
    let y = apply(&mut graph, "after", Softmax { dimension: 2, log: false }, &[y]);
    let model = giving(graph, y);
    for (consumer, rows) in [("after=[[1,4,1]]", "[2*4@0@1, 2048]"), ("after=[[2,2,1]]", "[2@0*4@1, 2048]")] {
        let options = Options { mesh: "2x2".parse().ok(), ..fp32(true, &["before=[[4,1]]", consumer]) };
        let plan = plan(&model, "h100:4", &options);
        let read = &of_kind(&plan, "Reshape")[0].inputs[0];
        assert!(*read == rows || *read == "[2@1*4@0, 2048]" && consumer.contains("2,2"), "{read}");
        assert_eq!(collectives(&plan), [""; 0]);
    }
}

#[test]
fn a_tied_table_is_counted_once_in_memory() {
    let mut graph = Graph::default();
    let table = weight(&mut graph, "table", &[16, 8]);
    let ids = graph.add_tensor("ids", TensorType::new(DType::I64, [4]), Source::Input { size_names: vec![None] });
    let rows = apply(&mut graph, "embed", Gather { dimension: 0, batch_dimensions: 0 }, &[table, ids]);
    let logits = apply(&mut graph, "head", MatMul { transpose_a: false, transpose_b: true }, &[rows, table]);
    let plan = plan(&giving(graph, logits), "h100:1", &fp32(false, &[]));
    let memory = plan.predicted.memory;
    assert_eq!((plan.model.parameters, plan.parameters.len()), (128, 1));
    assert_eq!([memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes], [512, 512, 1024]);
}

#[test]
fn a_route_between_cut_layouts_holds_two_shards_and_the_peak_counts_both() {
    let mut graph = Graph::default();
    let x = weight(&mut graph, "x", &[16, 16, 16]);
    let y = apply(&mut graph, "from", Unary::Tanh, &[x]);
    let y = apply(&mut graph, "to", Unary::Tanh, &[y]);
    let pins = ["x=[[2,1,4]]", "from=[[2,1,4]]", "to=[[1,8,1]]"];
    let mut cluster = Cluster::load("h100:8").unwrap();
    cluster.levels[0].bandwidth /= 1e6;
    let options = Options { mesh: "4x2".parse().ok(), ..fp32(true, &pins) };
    let (plan, shard) = (shardwise::plan(&giving(graph, y), &cluster, &options).unwrap(), 4 * 16 * 16 * 16 / 8);
    assert_eq!(plan.routes.iter().map(|hop| (&*hop.kind, hop.bytes)).collect_vec(), [("all_to_all", shard); 2]);
    assert_eq!((plan.predicted.memory.transient_bytes, plan.predicted.peak_bytes), (2 * shard, 3 * shard));
}

#[test]
fn thirty_two_stages_lie_in_the_order_of_the_ranks_and_each_fits() {
    let (model, limit) = (with_loss(LLAMA_8B, 32, 2048), 16 << 30);
    let options = Options { stages: 32.try_into().ok(), memory_bytes: Some(limit), ..Options::default() };
    let plan = plan(&model, "h100:32", &options);
    assert_eq!((plan.predicted.stages.len(), plan.pipeline.interleave), (32, 1));
    assert!(plan.predicted.stages.iter().all(|stage| stage.peak_bytes <= limit));
    let chunk = |rank| Rank::new(&plan, rank, 32).unwrap().steps(&model.graph, &[]).unwrap().steps[0].chunk;
    assert_eq!([0, 7, 8, 31].map(chunk), [0, 7, 8, 31]);
}
