//! The checker accepts programs with stages, microbatches and recomputation, and none that mixes them up.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardwise_graph::ops::{Binary, MatMul, Reduce, Reduction, Unary};
use shardwise_graph::{DType, Graph, Op, OperatorId, Source, TensorId, TensorType};
use shardwise_layout::{Collective, Hop, Layout, Move, Router, Shape, Strategy};
use shardwise_spmd::{
    Action, Batching, Flow, Holding, Job, Overlap, Program, Staging, When, check, lower, random_sharding,
};

use crate::check::bypassing;
use crate::harness::{Trial, mesh};
use crate::models::Model;

const BATCH: u64 = 7;

/// One weight is used twice. `tail` is applied to the sum over the batch.
fn model(tail: Unary) -> Graph {
    let (mut graph, ty) = (Graph::default(), |shape: [u64; 2]| TensorType::new(DType::F32, shape));
    let x = graph.add_tensor("x", ty([BATCH, 4]), Source::Input { size_names: vec![None; 2] });
    let [tied, own] =
        ["tied", "own"].map(|name| graph.add_tensor(name, ty([4, 4]), Source::Parameter { trainable: true }));
    let mut add = |op: Op, inputs: &[TensorId]| {
        graph.add_operator(&format!("op{}", graph.operators.len()), "", op, inputs).unwrap()[0]
    };
    let product = Op::from(MatMul { transpose_a: false, transpose_b: false });
    let first = add(product.clone(), &[x, tied]);
    let bent = add(Unary::Tanh.into(), &[first]);
    let weight = add(Unary::Tanh.into(), &[own]);
    let second = add(product.clone(), &[bent, weight]);
    let both = add(Binary::Mul.into(), &[second, first]);
    let last = add(product, &[both, tied]);
    let sum =
        add(Reduce { reduction: Reduction::Mean, dimensions: vec![0, 1], keep_dimensions: false }.into(), &[last]);
    let loss = add(tail.into(), &[sum]);
    Graph { outputs: vec![loss], ..graph }
}

fn batching(flow: &Flow) -> Result<Batching, OperatorId> {
    Batching::new(flow, |operator| flow.node(operator).refined.rule.factors.iter().position(|own| own.size == BATCH))
}

fn each_program(mut visit: impl FnMut(&Program, &Flow)) {
    let graph = model(Unary::Neg);
    let flow = Flow::new(&graph, Job::default(), |_| false);
    let microbatches = Some((3, Arc::new(batching(&flow).unwrap())));
    for seed in 0..40 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut sharding = random_sharding(&flow, &"2x2".parse().unwrap(), rng, |_, _| true);
        let starts =
            [rng.random_range(1..3), rng.random_range(3..6), rng.random_range(6..8)].map(OperatorId::new).into();
        let (recomputed, scattered) = ((0..8).filter(|_| rng.random()).collect(), sharding.mesh.axes());
        sharding.staging = Staging { stages: 2, starts, microbatches: microbatches.clone(), recomputed, scattered };
        let overlap =
            if seed % 2 == 0 { Overlap::NONE } else { Overlap { bucket_bytes: 1 << 20, window_bytes: 1 << 20 } };
        visit(&lower(&flow, &sharding, overlap, &|root, from, to| Hop::direct(&flow.shapes[root], from, to)), &flow);
    }
}

/// Puts a fault at each step that can have it.
fn catches(causes: &[&str], fault: impl Fn(Program, usize) -> Option<Program>) {
    let mut caught = 0;
    each_program(|program, flow| {
        for faulty in (0..program.steps.len()).filter_map(|at| fault(program.clone(), at)) {
            let error = check(&faulty, flow).expect_err("the fault is missed");
            assert!(causes.iter().any(|cause| error.cause.contains(cause)), "{error}");
            caught += 1;
        }
    });
    assert!(caught >= 30, "only {caught} faults were tried");
}

#[test]
fn staged_programs_pass() {
    each_program(|program, flow| check(program, flow).unwrap());
}

#[test]
fn a_loss_whose_gradient_needs_the_whole_batchs_sum_has_no_microbatches() {
    let graph = model(Unary::Tanh);
    assert_eq!(batching(&Flow::new(&graph, Job::default(), |_| false)).err(), Some(OperatorId::new(7)));
}

#[test]
fn a_missing_send_or_pooled_term_is_caught() {
    catches(&["another chunk"], |program, at| {
        (program.steps[at].action == Action::Send).then(|| bypassing(&program, at))
    });
    catches(&["lacks the term"], |mut program, at| {
        program.steps[at].inputs.pop();
        (program.steps[at].action == Action::Pool).then_some(program)
    });
}

#[test]
fn a_step_in_too_few_microbatches_is_caught() {
    for (when, cause) in [(When::First, "its inputs change"), (When::Last, "all microbatches but the last")] {
        catches(&[cause], |mut program, at| {
            program.steps[at].when = when;
            (program.steps[at].action == Action::Accumulate).then_some(program)
        });
    }
}

#[test]
fn a_collective_between_microbatches_is_caught() {
    catches(&["between microbatches", "it turns"], |mut program, at| {
        let summing = Action::Move { kind: Move::Exchange(Collective::AllReduce), axes: program.microbatch_axis() };
        (std::mem::replace(&mut program.steps[at].action, summing) == Action::Accumulate).then_some(program)
    });
}

/// Of 11 samples in two microbatches, the 6 of the first are cut alike in either order of the axes, but the 5 are not.
#[test]
fn a_permute_that_suits_only_the_largest_microbatch_is_not_taken() {
    let mut m = Model::default();
    let (x, scale) = (m.input("x", DType::F32, &[11]), m.weight("scale", &[]));
    let scaled = m.op("scaled", Binary::Mul, &[x, scale]);
    let y = m.op("bent", Unary::Tanh, &[scaled]);
    let (graph, mesh) = (m.giving(&[y]), mesh("2x3"));
    let trial = Trial::new(&graph);
    let [first, second] = [[0, 1], [1, 0]].map(|axes| Layout::repeated(&mesh).cut(0, axes));
    let router = Router::new(&Shape::plain([6]), &mesh, |_, _, volume| volume);
    assert_eq!(router.route(&first, &second)[0].kind, Move::Exchange(Collective::Permute));

    let mut sharding = trial.sharding(&mesh, 0);
    sharding.strategies = [&first, &second].into_iter().map(|layout| Some(Strategy(layout.clone()))).collect();
    for (tensor, layout) in [(scale, Layout::repeated(&mesh)), (scaled, first), (y, second)] {
        sharding.holdings[tensor] = Some(Holding::fixed(layout));
    }
    sharding.staging.microbatches = Some((2, Arc::new(Batching::new(&trial.flow, |_| Some(0)).unwrap())));
    let program = lower(&trial.flow, &sharding, Overlap::NONE, &|_, from, to| router.route(from, to));
    trial.verified(&program).unwrap();
}
