//! The search against brute force, on seeded random graphs.

use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardwise_graph::ops::{Binary, MatMul, Softmax, Transpose, Unary};
use shardwise_graph::{DType, Graph, Op, Source, TensorType};
use shardwise_solver::Solution;
use shardwise_spmd::{Flow, Job};

use super::{Candidate, Fit, Search};
use crate::pinned::Pinned;
use crate::space::Space;
use crate::{Cluster, Options};

/// Operators on earlier tensors, with shared tensors, tied weights, views and uneven sizes.
fn random_graph(rng: &mut SmallRng, operators: usize) -> Graph {
    let mut graph = Graph::default();
    let size = |rng: &mut SmallRng| *[3, 64, 1000, 4096].choose(rng).unwrap();
    let input = Source::Input { size_names: vec![None; 2] };
    let mut tensors = vec![graph.add_tensor("x", TensorType::new(DType::F32, [size(rng), size(rng)]), input)];
    let mut weights = Vec::new();
    for index in 0..operators {
        let x = *tensors.last().unwrap();
        let shape = graph.tensors[x].ty.shape.clone();
        let alike = tensors.iter().copied().filter(|&other| graph.tensors[other].ty.shape == shape).collect_vec();
        let (op, inputs): (Op, _) = match rng.random_range(0..if index == 0 { 1 } else { 6 }) {
            0 | 1 => {
                let tied = weights
                    .iter()
                    .copied()
                    .find(|&w: &shardwise_graph::TensorId| graph.tensors[w].ty.shape[1] == shape[1]);
                let weight = tied.filter(|_| rng.random()).unwrap_or_else(|| {
                    let source = Source::Parameter { trainable: rng.random_bool(0.8) };
                    graph.add_tensor(format!("w{index}"), TensorType::new(DType::F32, [shape[1], size(rng)]), source)
                });
                let transpose_b = weights.contains(&weight);
                weights.push(weight);
                (MatMul { transpose_a: false, transpose_b }.into(), vec![x, weight])
            }
            2 => ((*[Binary::Add, Binary::Mul].choose(rng).unwrap()).into(), vec![x, alike[0]]),
            3 => (Unary::Relu.into(), vec![x]),
            4 => (Softmax { dimension: 1, log: false }.into(), vec![x]),
            _ => (Transpose { permutation: vec![1, 0] }.into(), vec![x]),
        };
        tensors.push(graph.add_operator(&format!("op{index}"), "", op, &inputs).unwrap()[0]);
    }
    graph.outputs = vec![*tensors.last().unwrap()];
    graph
}

/// Runs `check` on random spaces of at most `most` plans, with every plan listed.
fn on_random_spaces(cases: usize, most: usize, mut check: impl FnMut(&Space, Vec<Solution>, &mut SmallRng)) {
    let mut checked = 0;
    for seed in 0.. {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mesh: crate::Mesh = ["2", "3", "16", "2x2", "2x8"].choose(rng).unwrap().parse().unwrap();
        let operators = rng.random_range(1..=6 / mesh.rank());
        let graph = random_graph(rng, operators);
        let cluster = Cluster::load(&format!("{}:{}", ["h100", "cpu"].choose(rng).unwrap(), mesh.devices())).unwrap();
        let options = Options { job: Job { inference: rng.random_bool(0.2), ..Job::default() }, ..Options::default() };
        let (flow, pinned) = (Flow::new(&graph, options.job, |_| false), Pinned::none(&graph));
        let search = Search::new(&flow, &pinned, &cluster, &options);
        let space = search.space(&mesh, false);
        let (kinds, problem) = (space.leanest_first(), space.problem());
        let counts =
            kinds.iter().flat_map(|(variables, choices)| variables.iter().map(|&variable| (variable, choices.len())));
        let counts = counts.sorted().map(|(_, count)| count).collect_vec();
        if !(50..=most).contains(&counts.iter().product::<usize>()) {
            continue;
        }
        let solution = |choices: Vec<usize>| {
            let totals = problem.evaluate(&choices);
            Solution { choices, cost: totals.cost, bytes: totals.bytes, lower_bound: 0 }
        };
        check(&space, counts.into_iter().map(|count| 0..count).multi_cartesian_product().map(solution).collect(), rng);
        checked += 1;
        if checked == cases {
            return;
        }
    }
}

#[test]
fn without_a_limit_the_search_equals_brute_force() {
    on_random_spaces(150, 50_000, |space, plans, _| {
        let (fit, least) = (Fit::find(space, u64::MAX, u64::MAX), plans.iter().map(|plan| plan.cost).min().unwrap());
        assert_eq!((fit.best.unwrap().objective, fit.lower_bound), (least, least));
    });
}

#[test]
fn under_a_limit_brute_force_lies_between_the_bound_and_the_answer() {
    let (mut binding, mut missed) = (0, 0);
    on_random_spaces(80, 2_000, |space, plans, rng| {
        let play = |plan: &Solution, overlap| {
            let peak = Candidate::play(space, &plan.choices, plan.cost, overlap).peak.bytes;
            assert!(plan.bytes <= peak, "the solver counts {} bytes, more than the peak of {peak}", plan.bytes);
            peak
        };
        let peak = |plan| play(plan, space.prices.overlap).min(play(plan, shardwise_spmd::Overlap::NONE));
        let played = plans.iter().map(|plan| (plan.cost, peak(plan))).collect_vec();
        let (&(fastest, its_peak), least_peak) =
            (played.iter().min().unwrap(), played.iter().map(|own| own.1).min().unwrap());
        let limit = rng.random_range(least_peak..=its_peak);
        let best = played.iter().filter(|own| own.1 <= limit).min().unwrap().0;
        binding += usize::from(best > fastest);

        let fit = Fit::find(space, limit, u64::MAX);
        assert!(fit.lower_bound <= best, "{} is no bound on {best}", fit.lower_bound);
        // The leanest plan is searched for, not proven, so a limit just above the true least may find none.
        let Some(answer) = fit.best else {
            assert!(limit < least_peak + least_peak / 20, "a plan of {least_peak} bytes fits in {limit}");
            missed += 1;
            return;
        };
        assert!(answer.peak.bytes <= limit);
        assert!(best <= answer.objective, "{} beats the best, {best}", answer.objective);
    });
    assert!(binding >= 30 && missed <= 2, "the limit bound in {binding} cases, and {missed} found no plan");
}

/// With no weights to gather there is nothing to overlap, and the objective is then the device's simulated time itself.
#[test]
fn the_objective_is_what_the_simulator_measures() {
    let mut compared = 0;
    on_random_spaces(60, 500, |space, plans, _| {
        for plan in plans {
            let played = Candidate::play(space, &plan.choices, plan.cost, space.prices.overlap);
            if !played.program.steps.iter().any(|step| step.background) {
                let nanoseconds = (played.timing.step_seconds - played.timing.launch_seconds) * 1e9;
                let rounding = played.program.steps.len() as f64;
                assert!((plan.cost as f64 - nanoseconds).abs() <= rounding, "{} against {nanoseconds}", plan.cost);
                compared += 1;
            }
        }
    });
    assert!(compared > 1000, "only {compared} plans were compared");
}
