//! Work grows no faster than the job, and graphs that are wide or never repeat get plans near their bounds.

use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use shardwise_graph::ops::{Binary, Concat, Gather, MatMul};
use shardwise_graph::{DType, Graph, Op, Source, TensorId, TensorType};
use shardwise_solver::{Limits, Solver};
use shardwise_spmd::Flow;

use super::Space;
use crate::pinned::Pinned;
use crate::search::Search;
use crate::{Cluster, Model, Options, Plan};

const WIDTH: u64 = 4096;

#[derive(Default)]
struct Net(Graph);

impl Net {
    /// `body` gets a product of the input, and gives the output.
    fn model(samples: u64, body: impl FnOnce(&mut Self, TensorId) -> TensorId) -> Model {
        let mut net = Self::default();
        let x = net.input(DType::F32, &[samples, WIDTH]);
        let x = net.linear(x, WIDTH);
        net.0.outputs = vec![body(&mut net, x)];
        Model::new("net", net.0)
    }

    fn tensor(&mut self, dtype: DType, shape: &[u64], source: Source) -> TensorId {
        self.0.add_tensor(format!("t{}", self.0.tensors.len()), TensorType::new(dtype, shape.to_vec()), source)
    }

    fn input(&mut self, dtype: DType, shape: &[u64]) -> TensorId {
        self.tensor(dtype, shape, Source::Input { size_names: vec![None; shape.len()] })
    }

    fn weight(&mut self, rows: u64, columns: u64) -> TensorId {
        self.tensor(DType::F32, &[rows, columns], Source::Parameter { trainable: true })
    }

    fn apply(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> TensorId {
        self.0.add_operator(&format!("op{}", self.0.operators.len()), "", op.into(), inputs).unwrap()[0]
    }

    fn product(&mut self, x: TensorId, weight: TensorId) -> TensorId {
        self.apply(MatMul { transpose_a: false, transpose_b: false }, &[x, weight])
    }

    fn linear(&mut self, x: TensorId, width: u64) -> TensorId {
        let weight = self.weight(self.0.tensors[x].ty.shape[1], width);
        self.product(x, weight)
    }

    fn join(&mut self, pieces: &[TensorId]) -> TensorId {
        self.apply(Concat { dimension: 1 }, pieces)
    }
}

/// Residual blocks, each wider inside than the last by `step`.
fn blocks(count: u64, step: u64) -> Model {
    let block = |net: &mut Net, x, block| {
        let inner = net.linear(x, 2 * WIDTH + block * step);
        let back = net.linear(inner, WIDTH);
        net.apply(Binary::Add, &[x, back])
    };
    Net::model(8192, |net, x| (0..count).fold(x, |x, index| block(net, x, index)))
}

/// Each layer reads all before it.
fn dense(count: u64) -> Model {
    Net::model(8192, |net, x| {
        let mut all = vec![x];
        for _ in 0..count {
            let joined = net.join(&all);
            all.push(net.linear(joined, 512));
        }
        net.join(&all)
    })
}

fn branches(count: u64) -> Model {
    Net::model(8192, |net, x| {
        let all = (1..=count).map(|branch| net.linear(x, 128 * branch)).collect_vec();
        net.join(&all)
    })
}

/// As a U-Net: each layer on the way up also reads one of those on the way down.
fn skips(count: u64) -> Model {
    Net::model(8192, |net, mut x| {
        let mut down = Vec::new();
        for depth in 0..count {
            down.push(x);
            x = net.linear(x, WIDTH + 256 * depth);
        }
        for &skipped in down.iter().rev() {
            let joined = net.join(&[x, skipped]);
            x = net.linear(joined, WIDTH);
        }
        x
    })
}

/// Each layer also reads one of all before it, at random.
fn wired(count: u64) -> Model {
    Net::model(8192, |net, x| {
        let (mut all, mut rng) = (vec![x], SmallRng::seed_from_u64(0));
        for _ in 0..count {
            let sum = net.apply(Binary::Add, &[all[all.len() - 1], *all.choose(&mut rng).unwrap()]);
            all.push(net.linear(sum, WIDTH));
        }
        all[all.len() - 1]
    })
}

/// One operator holds all the weights.
fn joined_weights(count: u64) -> Model {
    Net::model(8192, |net, x| {
        let weights = (1..=count).map(|piece| net.weight(WIDTH, 64 * piece)).collect_vec();
        let weight = net.join(&weights);
        net.product(x, weight)
    })
}

fn tables(count: u64) -> Model {
    Net::model(8192, |net, _| {
        let lookup = |table| {
            let inputs = [net.weight(1_000_000 + 1000 * table, 64), net.input(DType::I64, &[8192])];
            net.apply(Gather { dimension: 0, batch_dimensions: 0 }, &inputs)
        };
        let rows = (0..count).map(lookup).collect_vec();
        let joined = net.join(&rows);
        net.linear(joined, 256)
    })
}

fn on_two_axes<T>(model: &Model, work: impl FnOnce(&Space) -> T) -> T {
    let (cluster, options) = (Cluster::load("h100:16").unwrap(), Options::default());
    let (flow, pinned) = (Flow::new(&model.graph, options.job, |_| false), Pinned::none(&model.graph));
    work(&Search::new(&flow, &pinned, &cluster, &options).space(&"2x8".parse().unwrap(), false))
}

/// The choices that are listed and the prices that are tabled.
fn work(model: &Model) -> usize {
    on_two_axes(model, |space| {
        let mut work = space.domains.iter().map(|domain| domain.choices.len()).sum();
        space.each_table(|_, prices| work += prices.len());
        work
    })
}

/// With the number of trials that the search made.
fn plan(model: &Model, devices: u64, options: Options) -> (Plan, u64) {
    let plan = crate::plan(model, &Cluster::load(&format!("h100:{devices}")).unwrap(), &options).unwrap();
    (plan, options.progress.read().0)
}

type Family = (&'static str, fn(u64) -> Model);

const HARD: [Family; 6] = [
    ("unlike", |count| blocks(count, 64)),
    ("dense", dense),
    ("branches", branches),
    ("skips", skips),
    ("wired", wired),
    ("joined weights", joined_weights),
];

#[test]
fn repeated_layers_add_no_work() {
    assert_eq!(work(&blocks(40, 0)), work(&blocks(4, 0)));
}

#[test]
fn ten_times_the_layers_or_tables_take_about_ten_times_the_work() {
    for (name, model) in HARD.into_iter().chain([("tables", tables as fn(u64) -> Model)]) {
        let [few, many] = [8, 80].map(|count| work(&model(count)));
        assert!(many <= 12 * few, "{name}: {few}, then {many}");
    }
}

#[test]
fn hard_graphs_are_solved_near_their_bounds_with_and_without_a_limit() {
    for (name, model) in HARD {
        on_two_axes(&model(24), |space| {
            let problem = space.problem();
            let mut solver = Solver::new(&problem);
            let free = solver.solve(Limits::NONE).unwrap();
            let tight =
                solver.solve(Limits { bytes: free.bytes.midpoint(space.least_bytes()), ..Limits::NONE }).unwrap();
            for (found, allowed) in [(free, 0.001), (tight, 0.1)] {
                let gap = 1.0 - found.lower_bound as f64 / found.cost as f64;
                assert!((0.0..=allowed).contains(&gap), "{name}: a gap of {gap}");
            }
        });
    }
}

#[test]
fn trials_grow_slower_than_devices_and_tables() {
    let trials = |model: Model, devices| plan(&model, devices, Options::default()).1;
    let [few, many] = [64, 640].map(|devices| trials(blocks(4, 0), devices));
    assert!(many <= 4 * few, "{few} trials, then {many} on ten times the devices");
    let [few, many] = [8, 80].map(|count| trials(tables(count), 16));
    assert!(many <= 2 * few, "{few} trials, then {many} with ten times the tables");
}

#[test]
fn a_model_that_waits_for_the_host_is_tried_on_no_third_axis() {
    let (plan, _) = plan(
        &Net::model(64, |net, x| net.linear(x, 8)),
        64,
        Options { job: crate::Job { inference: true, ..Default::default() }, ..Options::default() },
    );
    // Six meshes have one or two axes, and four are solved again for the host.
    assert!(plan.search.meshes <= 10, "{} meshes", plan.search.meshes);
}
