//! One round of the recursive search: it is solved, then simulated once, and at last fitted to the memory limit.

use itertools::Itertools;
use shardwise_layout::Mesh;
use shardwise_solver::{Limits, Problem, Solution, Solver};
use shardwise_spmd::Sharding;

use super::{Candidate, Fit, Search, Trial, meshes};
use crate::space::{Narrowing, Space};

#[derive(Clone, PartialEq)]
pub(super) struct Round {
    pub mesh: Mesh,
    /// The index of the plan that the fixed axes copy, if any is fixed.
    earlier: Option<usize>,
    /// For each axis that is fixed, the axis of that plan.
    origins: Vec<Option<usize>>,
}

impl Round {
    fn new(mesh: Mesh, earlier: usize, origins: Vec<Option<usize>>) -> Self {
        Self { mesh, earlier: origins.iter().any(Option::is_some).then_some(earlier), origins }
    }

    pub fn whole(mesh: Mesh) -> Self {
        Self { origins: vec![None; mesh.rank()], earlier: None, mesh }
    }

    /// Splits an axis of the earlier plan's mesh, so that `inner` of its devices are an axis of their own.
    pub fn split(earlier: usize, mesh: &Mesh, axis: usize, inner: u64) -> Self {
        let mut origins = (0..mesh.rank()).map(Some).collect_vec();
        origins.splice(axis..=axis, [None, None]);
        Self::new(meshes::split(mesh, axis, inner), earlier, origins)
    }

    /// Decides two of its axes again, after the first has given `factor` of its devices to the second.
    pub fn revisit(earlier: usize, mesh: &Mesh, [from, to]: [usize; 2], factor: u64) -> Self {
        let mut sizes = mesh.sizes().to_vec();
        (sizes[from], sizes[to]) = (sizes[from] / factor, sizes[to] * factor);
        let is_fixed = |axis: usize| axis != from && axis != to && sizes[axis] > 1;
        let origins = (0..mesh.rank()).map(|axis| is_fixed(axis).then_some(axis)).collect();
        Self::new(meshes::mesh(sizes), earlier, origins)
    }

    /// Whether both decide the same axes of the same mesh.
    pub fn is_like(&self, other: &Self) -> bool {
        self.mesh == other.mesh && self.origins.iter().zip(&other.origins).all(|(a, b)| a.is_some() == b.is_some())
    }
}

/// A round that is solved.
pub(super) struct Draft<'a> {
    round: Round,
    space: Space<'a>,
    problem: Problem,
    solution: Solution,
}

impl<'a> Draft<'a> {
    /// `None` if it has no plan within the limit and under the cutoff.
    pub fn solve(search: &'a Search, round: Round, plans: &[&Sharding], cutoff: u64) -> Option<Self> {
        let narrowing = round.earlier.map_or(Narrowing::None, |index| Narrowing::Keep(plans[index], &round.origins));
        let space = search.narrowed(&round.mesh, true, narrowing);
        if !space.has_plans() || space.least_bytes() > search.limit {
            return None;
        }
        let bytes = search.limit.saturating_sub(space.least_scratch()).max(space.least_bytes());
        let problem = space.problem();
        let solution = Solver::new(&problem).solve(Limits { bytes, cutoff, ..Limits::NONE }).ok()?;
        Some(Self { round, space, problem, solution })
    }

    pub fn objective(&self) -> u64 {
        self.solution.cost
    }

    pub fn simulate(self, search: &Search) -> Sketch<'a> {
        let Self { round, space, problem, solution } = self;
        let played = Candidate::play(&space, &solution.choices, solution.cost, space.prices.overlap);
        let (mut objective, mut merit) = (solution.cost, search.merit(&played));
        if played.peak.bytes > search.limit {
            let bytes = solution.bytes.saturating_sub(played.peak.bytes - search.limit);
            let leaner = Solver::new(&problem).solve(Limits { bytes, ..Limits::NONE });
            objective = leaner.map_or(u64::MAX, |leaner| leaner.cost);
            merit *= objective as f64 / solution.cost.max(1) as f64;
        }
        Sketch { round, space, plan: played.sharding, objective, merit }
    }
}

/// A round's plan, which may be over the limit. Its figures count what the solver would pay to shed the excess.
pub(super) struct Sketch<'a> {
    pub round: Round,
    space: Space<'a>,
    pub plan: Sharding,
    pub objective: u64,
    pub merit: f64,
}

impl Sketch<'_> {
    pub fn mesh(&self) -> &Mesh {
        &self.round.mesh
    }

    pub fn settle(&self, search: &Search) -> Trial {
        let mut fit = Fit::find(&self.space, search.limit, u64::MAX);
        if self.round.earlier.is_some() {
            // The solver's bound holds only for the axes as they were fixed.
            fit.lower_bound = search.space(self.mesh(), true).bound_without_routes(search.limit);
        }
        Trial::new(&self.space, None, fit)
    }
}
