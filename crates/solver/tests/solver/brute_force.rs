//! Seeded random problems, small enough to enumerate.

use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardwise_solver::{Choice, Limits, Problem, Solver, Totals, Unsolved};

/// A problem, and the totals of all its assignments, summed without the crate's help.
struct Case {
    problem: Problem,
    all: Vec<(Vec<usize>, Totals)>,
}

/// Few domains and tables, so that steps are shared; edges repeat, and rows have any number of choices.
fn random_case(rng: &mut SmallRng, mut cost: impl FnMut(&mut SmallRng) -> u64) -> Case {
    let mut problem = Problem::default();
    let count = rng.random_range(0..=7);
    let most_choices = if count <= 3 { 14 } else { 4 };
    let domains = (0..rng.random_range(1..=3)).map(|_| {
        let rows = rng.random_range(1..=most_choices);
        let choices = (0..rng.random_range(1..=most_choices)).map(|_| Choice {
            row: rng.random_range(0..rows),
            cost: cost(rng),
            bytes: rng.random_range(0..1000),
            scratch: rng.random_range(0..10),
        });
        let choices = choices.collect_vec();
        (problem.add_domain(rows as usize, choices.clone()), rows as usize, choices)
    });
    let domains = domains.collect_vec();
    let variables = (0..count).map(|_| domains.choose(rng).unwrap()).collect_vec();
    let ids = variables.iter().map(|domain| problem.add_variable(domain.0)).collect_vec();

    let (mut tables, mut edges) = (Vec::new(), Vec::new());
    let density = rng.random_range(0.1..0.9);
    for (a, b) in (0..count).cartesian_product(0..count).filter(|(a, b)| a != b) {
        if !rng.random_bool(density) {
            continue;
        }
        let shape = (variables[a].1, variables[b].1);
        if rng.random_bool(0.3) || !tables.iter().any(|&(_, known, _)| known == shape) {
            let costs = (0..shape.0 * shape.1).map(|_| cost(rng)).collect_vec();
            tables.push((problem.add_table(shape.0, shape.1, costs.clone()), shape, costs));
        }
        let (table, _, costs) = tables.iter().rfind(|table| table.1 == shape).unwrap();
        problem.connect(ids[a], ids[b], *table);
        edges.push((a, b, costs.clone()));
    }

    let all = variables.iter().map(|domain| 0..domain.2.len()).multi_cartesian_product().map(|choices| {
        let chosen = variables.iter().zip(&choices).map(|(domain, &choice)| domain.2[choice]).collect_vec();
        let row = |variable: usize| chosen[variable].row as usize;
        let pairwise = edges.iter().map(|(a, b, costs)| costs[row(*a) * variables[*b].1 + row(*b)]);
        let totals = Totals {
            cost: chosen.iter().map(|choice| choice.cost).chain(pairwise).fold(0, u64::saturating_add),
            bytes: chosen.iter().map(|choice| choice.bytes).sum(),
            scratch: chosen.iter().map(|choice| choice.scratch).max().unwrap_or(0),
        };
        (choices, totals)
    });
    Case { problem, all: all.collect() }
}

fn cases(count: u64) -> impl Iterator<Item = (Case, SmallRng)> {
    (0..count).map(|seed| {
        let mut rng = SmallRng::seed_from_u64(seed);
        // Many ties, few ties, and forbidden entries among large ones.
        let case = random_case(&mut rng, |rng| match seed % 3 {
            0 => rng.random_range(0..5),
            1 => rng.random_range(0..1_000_000),
            _ if rng.random_bool(0.05) => u64::MAX,
            _ => rng.random_range(0..1 << 44),
        });
        (case, rng)
    })
}

impl Case {
    fn within(&self, limits: Limits) -> impl Iterator<Item = Totals> {
        let totals = self.all.iter().map(|assignment| assignment.1);
        totals.filter(move |totals| totals.bytes <= limits.bytes && totals.scratch <= limits.scratch)
    }

    fn optimum(&self, limits: Limits) -> Option<u64> {
        self.within(limits).map(|totals| totals.cost).min()
    }

    /// Checks all that holds of any solve, and returns whether the answer is the best there is.
    fn check(&self, solver: &mut Solver, limits: Limits) -> bool {
        let optimum = self.optimum(limits);
        match solver.solve(limits) {
            Ok(solution) => {
                let totals = self.all.iter().find(|assignment| assignment.0 == solution.choices).unwrap().1;
                assert_eq!(self.problem.evaluate(&solution.choices), totals);
                assert_eq!((solution.cost, solution.bytes), (totals.cost, totals.bytes));
                assert!(totals.bytes <= limits.bytes && totals.scratch <= limits.scratch);
                assert!(solution.lower_bound <= optimum.unwrap());
                assert!(solution.lower_bound < limits.cutoff || limits.cutoff == u64::MAX);
                return Some(solution.cost) == optimum;
            }
            Err(Unsolved::Cutoff) => assert!(optimum.unwrap() >= limits.cutoff),
            Err(Unsolved::Infeasible { least_bytes }) => {
                let least = self.within(Limits { bytes: u64::MAX, ..limits }).map(|totals| totals.bytes).min();
                assert_eq!((optimum, least_bytes), (None, least.unwrap_or(u64::MAX)));
            }
        }
        true
    }

    /// Limits at or just below what some assignment needs.
    fn random_limits(&self, rng: &mut SmallRng) -> Limits {
        let mut sample = |field: fn(Totals) -> u64, chance| {
            let value = field(self.all.choose(rng).unwrap().1).saturating_sub(rng.random_range(0..2));
            if rng.random_bool(chance) { value } else { u64::MAX }
        };
        Limits {
            bytes: sample(|totals| totals.bytes, 0.9),
            scratch: sample(|totals| totals.scratch, 0.4),
            cutoff: sample(|totals| totals.cost, 0.2),
        }
    }
}

#[test]
fn without_a_byte_limit_the_answer_is_optimal_and_proven() {
    for (case, mut rng) in cases(1000) {
        let mut solver = Solver::new(&case.problem);
        for scratch in [rng.random_range(5..10), u64::MAX, rng.random_range(5..10)] {
            let limits = Limits { scratch, ..Limits::NONE };
            assert!(case.check(&mut solver, limits));
            if let Some(optimum) = case.optimum(limits).filter(|&cost| cost < u64::MAX) {
                assert_eq!(solver.solve(limits).unwrap().lower_bound, optimum);
                assert_eq!(solver.solve(Limits { cutoff: optimum, ..limits }), Err(Unsolved::Cutoff));
            }
        }
    }
}

#[test]
fn under_limits_the_optimum_lies_between_bound_and_answer() {
    let mut optimal = 0;
    for (case, mut rng) in cases(1000) {
        let mut solver = Solver::new(&case.problem);
        for _ in 0..4 {
            let limits = case.random_limits(&mut rng);
            optimal += usize::from(case.check(&mut solver, limits));
            let optimum = case.optimum(Limits { scratch: u64::MAX, ..limits });
            assert!(solver.lower_bound(limits.bytes) <= optimum.unwrap_or(u64::MAX));
        }
    }
    assert!(optimal >= 3950, "only {optimal} of 4000 answers are optimal");
}

#[test]
fn bounds_and_limits_hold_on_any_budget() {
    for (case, mut rng) in cases(600) {
        for budget in [0, 2, 500, 20_000] {
            let mut solver = Solver::with_budget(&case.problem, budget);
            for limits in [case.random_limits(&mut rng), Limits::NONE, case.random_limits(&mut rng)] {
                case.check(&mut solver, limits);
            }
        }
    }
}

#[test]
fn a_lower_bound_needs_no_earlier_solve() {
    for (case, _) in cases(60) {
        if let Some(optimum) = case.optimum(Limits::NONE).filter(|&cost| cost < u64::MAX) {
            assert_eq!(Solver::new(&case.problem).lower_bound(u64::MAX), optimum);
        }
    }
}

#[test]
fn a_stored_problem_with_rows_forced_gives_the_best_of_the_answers_that_have_them() {
    for (case, mut rng) in cases(150).filter(|(case, _)| !case.all[0].0.is_empty()) {
        let problem = shardwise_solver::Stored::new(&case.problem).problem(u32::MAX).unwrap();
        let choices = problem.choices().collect_vec();
        let (near, rows) = (&case.all.choose(&mut rng).unwrap().0, rng.random::<u32>());
        let allows = |row: u32| rows >> row & 1 == 1;
        let forced = [(); 2].map(|()| rng.random_range(0..choices.len())).into_iter().dedup().collect_vec();
        let all = case.all.iter().filter(|own| forced.iter().all(|&at| allows(choices[at][own.0[at]].row)));

        for limits in [Limits::NONE, Limits { cutoff: u64::MAX, ..case.random_limits(&mut rng) }] {
            let within = all.clone().filter(|own| own.1.bytes <= limits.bytes && own.1.scratch <= limits.scratch);
            let optimum = within.clone().map(|own| own.1.cost).min();
            let Ok(solution) = problem.solve_forced(&forced, &allows, near, limits) else {
                assert_eq!(optimum, None);
                continue;
            };
            let totals = within.clone().find(|own| own.0 == solution.choices).expect("it has the rows, and fits").1;
            assert_eq!((solution.cost, solution.bytes), (totals.cost, totals.bytes));
            assert!(Some(solution.lower_bound) <= optimum);
            assert!(limits != Limits::NONE || Some(solution.cost) == optimum);
        }
    }
}
