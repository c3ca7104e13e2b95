//! The best plan on one mesh that the simulator finds within the limit.
//!
//! The solver counts what is held through the step, and the simulator adds what is short-lived. So the solver's limit is
//! lowered by what the simulator added to its last answer, until an answer fits.

use shardwise_cost::{Machine, Peak, Stages, Timing};
use shardwise_solver::{Limits, Problem, Solver, Unsolved};
use shardwise_spmd::{Overlap, Program, Sharding, lower};

use super::lean::leanest;
use crate::Recipe;
use crate::plan_file::Baseline;
use crate::recipe::AxisUse;
use crate::space::{Pacing, Space};

const ROUNDS: usize = 6;

/// A plan as the simulator played it.
pub(crate) struct Candidate {
    pub sharding: Sharding,
    pub overlap: Overlap,
    pub program: Program,
    pub objective: u64,
    pub timing: Timing,
    pub peak: Peak,
    pub stages: Stages,
    /// With its mesh, these say which problem the objective is of.
    pub pacing: Pacing,
    pub axis_uses: Option<Vec<AxisUse>>,
}

impl Candidate {
    pub(super) fn play(space: &Space, choices: &[usize], objective: u64, overlap: Overlap) -> Self {
        Self::play_on(&space.prices.machine, space, space.sharding(choices), objective, overlap)
    }

    pub(super) fn play_on(
        machine: &Machine,
        space: &Space,
        sharding: Sharding,
        objective: u64,
        overlap: Overlap,
    ) -> Self {
        let program = lower(space.whole, &sharding, overlap, &|root, from, to| space.route(root, from, to));
        let (timing, peak) = (Timing::of(&program, space.whole, machine), Peak::of(&program, space.whole));
        let (stages, pacing, axis_uses) = (machine.stages, space.prices.pacing, space.recipe.clone());
        Self { sharding, overlap, program, objective, timing, peak, stages, pacing, axis_uses }
    }
}

/// Plans that the solver chooses among and the simulator plays.
pub(crate) trait Plans {
    /// `None` if pins leave some variable no choice.
    fn problem(&self) -> Option<Problem>;
    fn play(&self, choices: &[usize], objective: u64, overlap: Overlap) -> Candidate;
    fn overlap(&self) -> Overlap;
    fn is_recipe(&self) -> bool;
    /// No plan holds less through the step.
    fn least_bytes(&self) -> u64;
    /// In every plan, some operator works on this much at once.
    fn least_scratch(&self) -> u64;
    /// Sets of like variables, each with its choices from the one that takes the least memory.
    fn leanest_first(&self) -> Vec<(Vec<usize>, Vec<usize>)>;
}

impl Plans for Space<'_> {
    fn problem(&self) -> Option<Problem> {
        self.has_plans().then(|| self.problem())
    }

    fn play(&self, choices: &[usize], objective: u64, overlap: Overlap) -> Candidate {
        Candidate::play(self, choices, objective, overlap)
    }

    fn overlap(&self) -> Overlap {
        self.prices.overlap
    }

    fn is_recipe(&self) -> bool {
        self.recipe.is_some()
    }

    fn least_bytes(&self) -> u64 {
        self.least_bytes()
    }

    fn least_scratch(&self) -> u64 {
        self.least_scratch()
    }

    fn leanest_first(&self) -> Vec<(Vec<usize>, Vec<usize>)> {
        self.leanest_first()
    }
}

pub(crate) struct Fit {
    /// The fastest that fits.
    pub best: Option<Candidate>,
    /// The fastest when memory is ignored, if that is over the limit.
    pub too_large: Option<Candidate>,
    /// No plan on this mesh that fits has a lower objective.
    pub lower_bound: u64,
}

impl Fit {
    pub const IMPOSSIBLE: Self = Self { best: None, too_large: None, lower_bound: u64::MAX };

    /// Plans whose objective is `cutoff` or more are not wanted.
    pub fn find(space: &impl Plans, limit: u64, cutoff: u64) -> Self {
        let Some(problem) = space.problem() else { return Self::IMPOSSIBLE };
        let mut solver = Solver::new(&problem);
        let (least, overlap) = (space.least_bytes(), space.overlap());
        let mut fit = Self::IMPOSSIBLE;
        let mut limits = Limits { cutoff, ..Limits::NONE };
        // The solver's bytes in the leanest answer that was over the limit.
        let mut too_many = u64::MAX;
        let mut is_cut_off = false;
        for round in 0..ROUNDS {
            let solution = match solver.solve(limits) {
                Ok(solution) => solution,
                Err(why) => {
                    is_cut_off = matches!(why, Unsolved::Cutoff);
                    break;
                }
            };
            let candidate = space.play(&solution.choices, solution.cost, overlap);
            let peak = candidate.peak.bytes;
            let room = limit.saturating_sub(peak.saturating_sub(solution.bytes));
            if peak <= limit {
                fit.offer(candidate);
                if round == 0 || room.min(too_many) <= limits.bytes + limit / 100 {
                    break;
                }
                limits.bytes = limits.bytes.midpoint(room.min(too_many)).max(room.min(too_many) - limit / 100);
                continue;
            }
            if round == 0 {
                fit.too_large = Some(candidate);
            }
            if least > limit || fit.best.is_some() {
                break;
            }
            too_many = solution.bytes;
            // A little more each time, so that the rounds do not creep.
            limits.bytes = room.saturating_sub((limit / 1000) << round);
            if limits.bytes < least {
                let unhurried = space.play(&solution.choices, solution.cost, Overlap::NONE);
                if unhurried.peak.bytes <= limit {
                    fit.offer(unhurried);
                    break;
                }
                limits.scratch = (problem.evaluate(&solution.choices).scratch / 2).max(space.least_scratch());
                limits.bytes = least.midpoint(limit.min(solution.bytes));
                too_many = u64::MAX;
            }
        }
        if least <= limit {
            // A recipe leaves little to choose.
            if fit.best.is_none() && !is_cut_off && !space.is_recipe() {
                fit.best = leanest(space, &problem, &mut solver, limit).filter(|lean| lean.peak.bytes <= limit);
            }
            fit.lower_bound = solver.lower_bound(limit);
        }
        fit
    }

    /// As the baseline of a recipe.
    pub fn line(&self, recipe: Recipe) -> Option<Baseline> {
        let own = self.best.as_ref().or(self.too_large.as_ref())?;
        let (step_seconds, peak_bytes) = (own.timing.step_seconds, own.peak.bytes);
        Some(Baseline { recipe: recipe.to_string(), fits: self.best.is_some(), step_seconds, peak_bytes })
    }

    pub fn offer(&mut self, candidate: Candidate) {
        if self.best.as_ref().is_none_or(|best| candidate.timing.step_seconds < best.timing.step_seconds) {
            self.best = Some(candidate);
        }
    }
}
