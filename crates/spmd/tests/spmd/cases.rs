//! Faults that users of other systems met, each with its right result.

use itertools::Itertools;
use shardwise_graph::ops::*;
use shardwise_graph::{DType, Graph, TensorId};
use shardwise_layout::{Axes, Layout, Strategy};
use shardwise_spmd::{Action, Content};

use crate::harness::{Trial, mesh, numbers};
use crate::models::{self, Model};

const LINEAR: MatMul = MatMul { transpose_a: false, transpose_b: true };

fn counting(m: &mut Model, shape: &[u64]) -> TensorId {
    let x = m.weight("x", shape);
    m.holding(x, (0..shape.iter().product()).map(|number: u64| number as f64))
}

fn given(m: &mut Model, shape: &[u64], numbers: &[f64]) -> TensorId {
    let x = m.weight("given", shape);
    m.holding(x, numbers.iter().copied())
}

/// The first output when the first operator's first input has one dimension cut two ways.
fn output_when_cut(graph: &Graph, dimension: usize) -> Vec<f64> {
    let (trial, two) = (Trial::planned(graph), mesh("2"));
    trial.output(&two, &[trial.cutting(0, &two, &[dimension])])
}

#[test]
fn a_vocabulary_of_50_257_on_two_devices_gives_the_same_loss() {
    let mut m = Model::default();
    let (ids, labels) = (m.input("ids", DType::I64, &[3]), m.input("labels", DType::I64, &[3]));
    let (ids, labels) = (m.holding(ids, [25_128.0, 25_129.0, 50_256.0]), m.holding(labels, [50_256.0, 0.0, 25_129.0]));
    let table = m.weight("table", &[50_257, 2]);
    let x = m.op("embed", Gather { dimension: 0, batch_dimensions: 0 }, &[table, ids]);
    let logits = m.op("head", LINEAR, &[x, table]);
    let losses = m.op("losses", CrossEntropy { class_dimension: 1, ignore_index: None }, &[logits, labels]);
    let loss = m.reduce("loss", Reduction::Mean, losses, &[0]);
    let (graph, two) = (m.giving(&[loss]), mesh("2"));
    let trial = Trial::new(&graph);
    let vocabulary = trial.flow.node(1.into()).refined.rule.inputs[1].dimensions[0][0];
    let head = Strategy(Layout::repeated(&two).cut(vocabulary as u8, [0]));
    let program = trial.with_strategies(&two, 0, &[trial.cutting(0, &two, &[0]), head, trial.cutting(2, &two, &[1])]);
    let run = trial.verified(&program).unwrap();
    assert!((numbers(&run.outputs[0].1)[0] - numbers(trial.reference.value(loss))[0]).abs() < 1e-12);
    let first_logits = program.buffers.iter().find(|buffer| buffer.content == Content::Value(logits)).unwrap();
    assert_eq!(first_logits.bytes, 3 * 25_129 * 2);
}

#[test]
fn a_mean_is_right_on_uneven_shards() {
    let mut m = Model::default();
    let x = counting(&mut m, &[3, 4]);
    let mean = m.reduce("mean", Reduction::Mean, x, &[0, 1]);
    assert_eq!(output_when_cut(&m.giving(&[mean]), 0), [5.5]);
}

/// A dimension of size 1 has nothing to cut, so the work is repeated; two rows on three devices leave a shard empty.
#[test]
fn an_empty_shard_puts_no_nan_into_a_mean() {
    for (rows, devices, due) in [(1, "2", 1.5), (2, "3", 3.5)] {
        let mut m = Model::default();
        let x = counting(&mut m, &[rows, 4]);
        let mean = m.reduce("mean", Reduction::Mean, x, &[0, 1]);
        let (graph, mesh) = (m.giving(&[mean]), mesh(devices));
        let trial = Trial::new(&graph);
        trial.flow.nodes[0].refined.check_cuts(&[vec![mesh.devices(), 1]], mesh.devices()).unwrap();
        let strategy = trial.cutting(0, &mesh, if rows == 1 { &[] } else { &[0] });
        assert_eq!(trial.output(&mesh, &[strategy]), [due]);
    }
}

#[test]
fn four_kv_heads_on_eight_devices_are_never_halved() {
    let mut m = Model::default();
    let inputs = [8, 4, 4].map(|heads| m.weight("qkv", &[1, heads, 2, 128]));
    let attention = Attention {
        scale: 0.1,
        causal: true,
        masks_are_causal: false,
        past: 0,
        softcap: None,
        zero_masked_rows: true,
        dropout: None,
    };
    let mixed = m.op("attention", attention, &inputs);
    let (graph, mesh) = (m.giving(&[mixed]), mesh("4x2"));
    let trial = Trial::new(&graph);
    let refined = &trial.flow.nodes[0].refined;
    let heads = &refined.rule.inputs[0].dimensions[1];
    let strategy = Strategy(Layout::repeated(&mesh).cut(heads[0] as u8, [0]).cut(heads[1] as u8, [1]));
    assert_eq!(refined.cut_counts(&strategy, &mesh), [[1, 8, 1, 1], [1, 4, 1, 1], [1, 4, 1, 1]]);
    assert_eq!(refined.input(1, &strategy).value.repeated_axes(), Axes::of(1));
    trial.output(&mesh, &[strategy]);
    assert!(refined.check_cuts(&[vec![1, 4, 1, 2], vec![1, 4, 1, 2], vec![1, 4, 1, 1]], 8).is_err());
}

#[test]
fn a_constant_is_added_once_to_a_partial_sum() {
    let mut m = Model::default();
    let (x, ten) = (counting(&mut m, &[10]), given(&mut m, &[], &[10.0]));
    let sum = m.reduce("sum", Reduction::Sum, x, &[0]);
    let total = m.op("add", Binary::Add, &[sum, ten]);
    let (graph, two) = (m.giving(&[total]), mesh("2"));
    let trial = Trial::new(&graph);
    for add in [Layout::repeated(&two), Layout::repeated(&two).partial(Axes::of(0))] {
        assert_eq!(trial.output(&two, &[trial.cutting(0, &two, &[0]), Strategy(add)]), [55.0]);
    }
}

#[test]
fn a_maximum_waits_for_a_partial_sum() {
    let mut m = Model::default();
    let pieces = given(&mut m, &[2, 2], &[3.0, -1.0, -3.0, 2.0]);
    let sum = m.reduce("sum", Reduction::Sum, pieces, &[0]);
    let max = m.reduce("max", Reduction::Max, sum, &[0]);
    assert_eq!(output_when_cut(&m.giving(&[max]), 0), [1.0]);
}

#[test]
fn a_bias_is_added_once_when_the_contraction_is_cut() {
    let mut m = Model::default();
    let (x, weight) = (counting(&mut m, &[1, 4]), given(&mut m, &[3, 4], &[0.0; 12]));
    let bias = given(&mut m, &[3], &[1.0, 2.0, 3.0]);
    let y = m.op("linear", Gemm { product: LINEAR, alpha: 1.0, beta: 1.0 }, &[x, weight, bias]);
    let loss = m.reduce("loss", Reduction::Sum, y, &[0, 1]);
    let graph = m.giving(&[y]);
    assert_eq!(output_when_cut(&graph, 1), [1.0, 2.0, 3.0]);
    let graph = Graph { outputs: vec![loss], ..graph };
    assert_eq!(output_when_cut(&graph, 1), [6.0]);
    assert_eq!(numbers(&Trial::new(&graph).reference.gradient(bias)), [1.0; 3]);
}

/// Every repeat of the output is compared with the uncut one, so they are equal too.
#[test]
fn dropout_masks_are_equal_across_repeats_and_differ_across_shards() {
    let mut m = Model::default();
    let ones = given(&mut m, &[2, 64], &[1.0; 128]);
    let dropped = m.op("dropout", Dropout { ratio: 0.5, seed: 3 }, &[ones]);
    let (graph, mesh) = (m.giving(&[dropped]), mesh("2x2"));
    let trial = Trial::new(&graph);
    let masks = trial.output(&mesh, &[trial.cutting(0, &mesh, &[0])]);
    assert!(masks.iter().all(|kept| [0.0, 2.0].contains(kept)));
    assert!((16..48).contains(&masks[..64].iter().zip(&masks[64..]).filter(|(a, b)| a != b).count()));
}

#[test]
fn a_tied_table_is_stored_once_and_gets_both_gradients() {
    let mut m = Model::default();
    let (table, ids) = (given(&mut m, &[16, 8], &[1.0; 128]), m.input("ids", DType::I64, &[1]));
    let ids = m.holding(ids, [5.0]);
    let x = m.op("embed", Gather { dimension: 0, batch_dimensions: 0 }, &[table, ids]);
    let logits = m.op("head", LINEAR, &[x, table]);
    let loss = m.reduce("loss", Reduction::Sum, logits, &[0, 1]);
    let graph = m.giving(&[loss]);
    let trial = Trial::new(&graph);
    assert_eq!(graph.parameters(), 128);
    let due = (0..128).map(|at| if at / 8 == 5 { 17.0 } else { 1.0 }).collect_vec();
    assert_eq!(numbers(&trial.reference.gradient(table)), due);
    for program in trial.random_programs(&mesh("2x2"), 20) {
        trial.verified(&program).unwrap();
        assert_eq!(program.steps.iter().filter(|step| step.action == Action::Update).count(), 1);
        assert_eq!(
            program.buffers.iter().filter(|own| own.resident && own.content == Content::Value(table)).count(),
            1
        );
    }
}

#[test]
fn a_sum_over_two_cut_dimensions_is_partial_on_both_axes() {
    let mut m = Model::default();
    let x = counting(&mut m, &[4, 4, 8]);
    let sum = m.reduce("sum", Reduction::Sum, x, &[0, 1]);
    let (graph, mesh) = (m.giving(&[sum]), mesh("2x2"));
    let trial = Trial::new(&graph);
    let strategy = trial.cutting(0, &mesh, &[0, 1]);
    assert_eq!(trial.flow.nodes[0].refined.output(0, &strategy).value.partial_axes(), mesh.axes());
    assert_eq!(trial.output(&mesh, &[strategy]), (0..8).map(|column| f64::from(960 + 16 * column)).collect_vec());
}

#[test]
fn ignored_labels_are_divided_by_the_global_count() {
    let mut m = Model::default();
    let (logits, labels) = (given(&mut m, &[6, 2], &[0.0; 12]), m.input("labels", DType::I64, &[6]));
    let labels = m.holding(labels, [0.0, 1.0, -100.0, 1.0, -100.0, -100.0]);
    let losses = m.op("losses", CrossEntropy { class_dimension: 1, ignore_index: Some(-100) }, &[logits, labels]);
    let sum = m.reduce("sum", Reduction::Sum, losses, &[0]);
    let ignored = m.op("ignored", Fill { value: -100.0, ty: shardwise_graph::TensorType::new(DType::I64, []) }, &[]);
    let counted = m.op("counted", Binary::NotEqual, &[labels, ignored]);
    let counted = m.op("ones", Cast { to: DType::F32 }, &[counted]);
    let count = m.reduce("count", Reduction::Sum, counted, &[0]);
    let loss = m.op("mean", Binary::Div, &[sum, count]);
    let (graph, three) = (m.giving(&[loss]), mesh("3"));
    let trial = Trial::planned(&graph);
    let strategies = (0..6).map(|operator| trial.cutting(operator, &three, if operator == 2 { &[] } else { &[0] }));
    assert!((trial.output(&three, &strategies.collect_vec())[0] - 2f64.ln()).abs() < 1e-15);
    let sixths = numbers(&trial.reference.gradient(logits)).iter().map(|own| (own * 6.0).round()).collect_vec();
    assert_eq!(sixths, [-1.0, 1.0, 1.0, -1.0, 0.0, 0.0, 1.0, -1.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn an_axis_of_size_one_and_a_single_device_are_valid() {
    let graph = models::tied();
    let trial = Trial::new(&graph);
    for program in ["1", "1x1", "2x1", "1x3"].iter().flat_map(|sizes| trial.random_programs(&mesh(sizes), 5)) {
        trial.verified(&program).unwrap();
    }
}

#[test]
fn an_infinite_row_of_a_table_does_not_leak_from_another_shard() {
    let mut m = Model::default();
    let (table, ids) = (given(&mut m, &[4], &[f64::NAN, 1.0, 2.0, f64::INFINITY]), m.input("ids", DType::I64, &[2]));
    let ids = m.holding(ids, [2.0, -3.0]);
    let rows = m.op("lookup", Gather { dimension: 0, batch_dimensions: 0 }, &[table, ids]);
    assert_eq!(output_when_cut(&m.giving(&[rows]), 0), [2.0, 1.0]);
}

/// Eight rows on two devices under a window of three: each device needs one row of the other.
#[test]
fn a_halo_is_as_wide_as_the_window_reaches() {
    let mut m = Model::default();
    let (x, weight) = (counting(&mut m, &[1, 1, 8, 3]), given(&mut m, &[1, 1, 3, 1], &[1.0; 3]));
    let window = Window { kernel: vec![3, 1], strides: vec![1; 2], dilations: vec![1; 2], pads: vec![[1, 1], [0, 0]] };
    let y = m.op("conv", Conv { window, groups: 1 }, &[x, weight]);
    let graph = m.giving(&[y]);
    assert_eq!(
        output_when_cut(&graph, 2).into_iter().step_by(3).collect_vec(),
        [3.0, 9.0, 18.0, 27.0, 36.0, 45.0, 54.0, 39.0]
    );
    let trial = Trial::new(&graph);
    let refined = &trial.flow.nodes[0].refined;
    for (devices, rows_received, rows) in [("2", 1, 5), ("4", 2, 4), ("8", 2, 3)] {
        let mesh = mesh(devices);
        let halo = refined.halo(&trial.cutting(0, &mesh, &[2]), &mesh).unwrap();
        assert_eq!((halo.received, halo.widened), (3 * rows_received, 3 * rows));
        refined.check_cuts(&[vec![1, 1, mesh.devices(), 1], vec![1; 4]], mesh.devices()).unwrap();
    }
}

#[test]
fn a_layer_norm_keeps_both_a_mean_and_a_variance_for_each_row() {
    let mut m = Model::default();
    let x = m.weight("x", &[6, 8]);
    let y = m.op("norm", LayerNorm { first_dimension: 1, epsilon: 1e-5 }, &[x]);
    let graph = m.giving(&[y]);
    let program = Trial::new(&graph).random_programs(&mesh("1"), 1).remove(0);
    let by_products = program.buffers.iter().filter(|buffer| matches!(buffer.content, Content::Internal(_)));
    assert_eq!(by_products.map(|buffer| buffer.bytes).collect_vec(), [6 * 4; 2]);
}
