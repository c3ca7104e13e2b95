//! Random graphs under random options are planned, saved, made into a rank's steps, and run against the uncut graph.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::ops::Range;

use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use shardwise::run::{Rank, random_plan};
use shardwise::{Method, Objective, Optimizer, Pin, Precision, Software, TableOptimizer, TableOptions};
use shardwise_graph::{Graph, Source};

use crate::*;

fn any<T: Copy>(rng: &mut SmallRng, options: &[T]) -> T {
    *options.choose(rng).unwrap()
}

/// Its devices are so slow that small operators are worth cutting. Nodes are small, and the last may be part full.
fn cluster(rng: &mut SmallRng) -> Cluster {
    let mut cluster = Cluster::load("h100:16").unwrap();
    let (device, slowdown) = (&mut cluster.device, any(rng, &[1e6, 1e8]));
    for speed in [&mut device.bf16_flops, &mut device.fp32_flops, &mut device.memory_bandwidth] {
        *speed /= slowdown;
    }
    cluster.levels[0].size = any(rng, &[2, 3, 8]);
    cluster.levels[1].size = 16;
    for level in &mut cluster.levels {
        level.bandwidth /= slowdown / any(rng, &[1.0, 100.0]);
    }
    Cluster { devices: any(rng, &[1, 2, 3, 3, 4, 5, 6, 6, 7, 8, 9, 12, 15]), ..cluster }
}

fn options(rng: &mut SmallRng, model: &Model, cluster: &Cluster) -> Options {
    let job = Job {
        inference: rng.random_bool(0.2),
        optimizer: any(rng, &[Optimizer::Adam, Optimizer::Sgd]),
        precision: any(rng, &[Precision::Bf16, Precision::Fp32]),
        software: any(rng, &Software::ALL),
    };
    let mut options = Options { job, ..Options::default() };
    let (optimizer, base) = (Some(any(rng, &[TableOptimizer::Dense, TableOptimizer::Fused])), || options.clone());
    let stages = (2..4).find(|&count| cluster.devices.is_multiple_of(count)).and_then(NonZeroU64::new);
    let wishes = [
        (0.6, Options { tables: TableOptions { optimizer, notes: None }, ..base() }),
        (0.4, Options { microbatches: NonZeroU64::new(rng.random_range(2..5)), ..base() }),
        (0.4, Options { stages, ..base() }),
        (0.3, Options { objective: Objective::Bytes, ..base() }),
    ];
    let suits = |wish: &Options| !matches!(random_plan(model, cluster, wish, 0), Err(Error::Options(_)));
    if let Some((_, wish)) = wishes.into_iter().find(|(odds, wish)| rng.random_bool(*odds) && suits(wish)) {
        options = wish;
    }
    let search = any(rng, &[Method::Exact, Method::Exact, Method::Recursive, Method::Propagate]);
    if options.tables.optimizer.is_none() && (search == Method::Propagate || rng.random_bool(0.15)) {
        let valid = random_plan(model, cluster, &options, rng.random()).unwrap();
        let pin = |own: &OperatorPlan| Pin { glob: own.name.clone(), strategy: own.strategy.clone(), output: None };
        let pins = valid.operators.choose_multiple(rng, 2).map(pin).collect();
        let asking = Options { pins, ..options.clone() };
        match shardwise::plan(model, cluster, &asking) {
            // A placed table's lookup is cut as no pin can say, and a pin may leave no batch for microbatches to take.
            Err(Error::Options(cause)) if valid.tables.is_some() || cause.contains("microbatch") => {}
            _ => options = asking,
        }
    }
    if search != Method::Propagate || !options.pins.is_empty() {
        options.search = search;
    }
    if rng.random() {
        options.memory_bytes = Some(1);
        let least = shortfall_on(model, cluster, &options).least_bytes;
        options.memory_bytes = Some(least + least * any(rng, &[0, 0, 1, 4]) / 10);
    }
    options
}

/// The operators and the parameters, without the sizes of anything else.
fn outline(graph: &Graph) -> impl PartialEq {
    let parameters = graph.tensors.iter().filter(|tensor| matches!(tensor.source, Source::Parameter { .. }));
    let operators = graph.operators.iter().map(|own| (own.op.kind(), &own.inputs));
    (parameters.map(|tensor| (&tensor.ty, &tensor.source)).collect_vec(), operators.collect_vec())
}

/// A rank's steps pass the checker, at the planned batch and at a smaller one.
fn assert_runs(plan: &Plan, [graph, smaller]: [&Graph; 2], rng: &mut SmallRng) {
    let saved = Plan::from_json(&plan.to_json()).unwrap();
    assert_eq!(saved, *plan);
    let rank = Rank::new(&saved, rng.random_range(0..plan.cluster.devices), plan.cluster.devices).unwrap();
    rank.parameters(graph).unwrap();
    // The runtime cannot return what microbatches make for each sample.
    if plan.pipeline.microbatches == 1 || graph.types(&graph.outputs).iter().all(|ty| ty.shape.is_empty()) {
        rank.steps(graph, &[]).unwrap();
        if outline(smaller) == outline(graph) {
            rank.steps(smaller, &[]).unwrap();
        }
    }
}

fn trial(seed: u64) -> Plan {
    let rng = &mut SmallRng::seed_from_u64(!seed);
    let batch = rng.random_range(1..=12);
    let [graph, smaller] = [batch, rng.random_range(1..=batch)].map(|batch| generator::graph(seed, batch));
    let (model, cluster) = (Model::new(format!("graph {seed}"), graph), cluster(rng));
    let options = options(rng, &model, &cluster);
    let plan = shardwise::plan(&model, &cluster, &options).unwrap_or_else(|error| panic!("{error}: {options:?}"));
    assert!(plan.predicted.peak_bytes <= plan.predicted.limit_bytes);
    assert!(plan.search.lower_bound <= plan.search.objective);

    let verdict = shardwise::verify_model(&model, &cluster, &options, 3, seed).unwrap();
    assert!(verdict.holds(), "{:?}\n{:?}", verdict.chosen, verdict.random);
    assert_eq!((verdict.chosen.mesh.sizes(), verdict.not_numbers), (&plan.mesh[..], 0));

    let unpinned = Options { pins: Vec::new(), search: Method::Exact, ..options };
    for plan in [&plan, &random_plan(&model, &cluster, &unpinned, seed).unwrap()] {
        assert_runs(plan, [&model.graph, &smaller], rng);
    }
    plan
}

/// Gives `keep` of each plan, and fails with all the seeds that do.
fn trials<T: Send>(seeds: Range<u64>, keep: fn(Plan) -> T) -> Vec<T> {
    let run = |seed| std::panic::catch_unwind(|| keep(trial(seed))).map_err(|_| seed);
    let results: Vec<_> =
        seeds.into_par_iter().map(|seed| run(seed).inspect_err(|seed| eprintln!("seed {seed}"))).collect();
    let (kept, failed): (_, Vec<_>) = results.into_iter().partition_result();
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    kept
}

#[test]
fn the_chosen_plans_of_random_graphs_give_the_uncut_outputs_and_gradients() {
    let plans = trials(0..64, |plan| plan);
    let operators = || plans.iter().flat_map(|plan| &plan.operators);
    let count = |holds: fn(&Plan) -> bool| plans.iter().filter(|plan| holds(plan)).count();
    let counts = [
        count(|plan| plan.job.inference),
        count(|plan| plan.mesh.len() > 1),
        count(|plan| plan.pipeline.stages > 1),
        count(|plan| plan.pipeline.microbatches > 1),
        count(|plan| plan.tables.is_some()),
        count(|plan| plan.operators.iter().any(|own| own.recomputed)),
        count(|plan| plan.search.method == Method::Recursive),
        count(|plan| plan.search.method == Method::Propagate),
    ];
    let cut = operators().filter(|own| own.cuts.iter().any(Option::is_some)).count();
    let kinds: BTreeSet<_> = operators().map(|own| &own.kind).collect();
    assert!(!counts.contains(&0) && kinds.len() >= 60, "too little is tried: {counts:?}, {kinds:?}");
    assert!(2 * cut > operators().count(), "only {cut} operators are cut");
}

/// One has a placed table whose batch the search would leave whole. The others have pins that rule out small microbatches.
#[test]
fn rare_graphs_plan_and_verify() {
    for seed in [998, 201, 1758] {
        trial(seed);
    }
}

#[test]
#[ignore = "takes minutes"]
fn more_random_graphs() {
    let seeds = std::env::var("SEEDS").expect("SEEDS gives a range, as in SEEDS=64..5000");
    let (start, end) = seeds.split("..").map(|end| end.parse().unwrap()).collect_tuple().unwrap();
    trials(start..end, drop);
}
