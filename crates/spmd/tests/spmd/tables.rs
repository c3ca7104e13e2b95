//! The checker and the interpreter each find a fault in the steps of placed tables.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use shardwise_graph::ops::{BagPooling, Bags, EmbeddingBag};
use shardwise_graph::{DType, Graph, Source, TensorType};
use shardwise_layout::{Hop, Mesh};
use shardwise_spmd::tables::{Block, Placing, Setting, Spread, TableStep, Tables, find};
use shardwise_spmd::{Action, Flow, Job, Overlap, Program, Reference, check, interpret, lower, random_sharding};

/// Whether each of the two accepts jagged, weighted bags from a table with these rows on each device, or repeated.
fn verdicts(rows: &[std::ops::Range<u64>], spoil: fn(&mut Program)) -> (bool, bool) {
    let (mut graph, job, mesh) = (Graph::default(), Job::default(), Mesh::new([3]).unwrap());
    let table = graph.add_tensor("table", TensorType::new(DType::F32, [6, 4]), Source::Parameter { trainable: true });
    let [ids, offsets, weights] = [("ids", DType::I64, 40), ("offsets", DType::I64, 7), ("weights", DType::F32, 40)]
        .map(|(name, dtype, size)| {
            graph.add_tensor(name, TensorType::new(dtype, [size]), Source::Input { size_names: vec![None] })
        });
    let bag = EmbeddingBag { pooling: BagPooling::Sum, bags: Bags::Offsets { includes_end: false } };
    graph.outputs = graph.add_operator("bag", "", bag.into(), &[table, ids, offsets, weights]).unwrap();

    let mut tables = find(&Flow::new(&graph, job, |_| false), |_| true);
    let blocks = (0..).zip(rows).map(|(device, rows)| Block { device, rows: rows.clone(), columns: 0..4 }).collect();
    let placement = if rows.is_empty() { Spread::Repeated } else { Spread::Rows };
    tables[0].placing = Placing { placement, blocks, cache: None };
    let tables = Tables::new(tables, Setting { job, devices: 3, ..Setting::default() });
    let flow = Flow::with_tables(&graph, job, |_| false, tables);
    let sharding = random_sharding(&flow, &mesh, &mut SmallRng::seed_from_u64(0), |_, _| true);
    let mut program =
        lower(&flow, &sharding, Overlap::NONE, &|root, from, to| Hop::direct(&flow.shapes[root], from, to));
    spoil(&mut program);
    let reference = Reference::new(&graph, job, shardwise_kernels::sample(&graph, 0)).unwrap();
    (check(&program, &flow).is_ok(), interpret(&program, &flow, &reference).difference.is_none())
}

/// Its readers get its input in place of its output.
fn skip(program: &mut Program, step: TableStep) {
    let at = program.steps.iter().position(|own| own.action == Action::Tables(step)).unwrap();
    let step = program.steps.remove(at);
    let inputs = program.steps.iter_mut().flat_map(|own| &mut own.inputs);
    inputs.filter(|input| **input == step.outputs[0]).for_each(|input| *input = step.inputs[0]);
}

#[test]
fn blocks_must_make_up_the_table() {
    assert_eq!(verdicts(&[0..1, 1..6], |_| ()), (true, true));
    assert_eq!(verdicts(&[0..1, 2..6], |_| ()), (false, false));
    assert_eq!(verdicts(&[0..3, 2..6], |_| ()), (false, false));
}

#[test]
fn no_collective_may_be_left_out() {
    assert_eq!(verdicts(&[], |_| ()), (true, true));
    assert_eq!(verdicts(&[], |program| skip(program, TableStep::Sum)), (false, false));
    assert_eq!(verdicts(&[0..2, 2..6], |program| skip(program, TableStep::SendIds)), (false, false));
    assert_eq!(verdicts(&[0..2, 2..6], |program| skip(program, TableStep::SendRows)), (false, false));
    assert_eq!(verdicts(&[0..2, 2..6], |program| skip(program, TableStep::SendGradients)), (false, false));
}
