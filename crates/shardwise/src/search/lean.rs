//! The plan with the lowest peak. It does not depend on the limit, so a limit of its peak always finds it.

use itertools::Itertools;
use rayon::prelude::*;
use shardwise_solver::{Limits, Problem, Solver, Unsolved};
use shardwise_spmd::Overlap;

use super::{Candidate, Fit, Plans, Search, Trial, conflicts, meshes, staged};
use crate::space::{MOST_AXES, Space};
use crate::{Error, Mesh, describe};

/// The simulated steps that improving it may take.
const BUDGET: usize = 300_000;
/// It is given up after this many of them, if it is still this much over the limit that it is wanted for.
const PATIENCE: usize = 30_000;
const HOPELESS: f64 = 1.05;
/// How many meshes are searched for the least memory when nothing fits.
const LEAN_MESHES: usize = 3;

impl Search<'_> {
    /// The plan that needs the least memory, whatever the limit, unless even that does not fit.
    pub(super) fn leanest(&self, trials: &[Trial]) -> Result<Trial, Error> {
        let plain = trials.iter().filter(|trial| trial.is_plain || trial.recipe.is_some());
        let by_memory = plain.sorted_by_key(|trial| {
            (trial.lean_bytes == u64::MAX, trial.mesh.rank() > 2, trial.lean_bytes, trial.mesh.rank())
        });
        let lean = |space: &Space| {
            let problem = Plans::problem(space)?;
            leanest(space, &problem, &mut Solver::new(&problem), u64::MAX)
        };
        let of_trial = |trial: &Trial| match trial.recipe {
            Some(recipe) => self.under(recipe, true, lean),
            None => lean(&self.space(&trial.mesh, true)),
        };
        let mut candidates: Vec<_> =
            by_memory.take(LEAN_MESHES).collect_vec().into_par_iter().filter_map(of_trial).collect();
        candidates.extend(staged::leanest(self, lean));
        Err(match candidates.into_iter().min_by_key(|candidate| candidate.peak.bytes) {
            Some(least) if least.peak.bytes <= self.limit => {
                let (mesh, lean_bytes) = (least.sharding.mesh.clone(), least.peak.bytes);
                let fit = Fit { best: Some(least), too_large: None, lower_bound: 0 };
                return Ok(Trial { mesh, recipe: self.options.recipe, fit, lean_bytes, is_plain: false });
            }
            Some(least) => Error::NothingFits(Box::new(describe::shortfall(self, &least))),
            None if self.options.microbatches.is_some_and(|count| count.get() > 1)
                && self.allowed_meshes().iter().any(|it| self.pinned.lie_on(self.flow, it)) =>
            {
                Error::Options(
                    "the pins cut the batch where a microbatch has one sample: give fewer --microbatches".into(),
                )
            }
            None => Error::Options(format!(
                "the counts in the pins {} cannot all be made from the axes of {}: give a mesh whose sizes multiply to each",
                conflicts::without_mesh(self.flow, &self.options.pins, &self.allowed_meshes()).iter().join(" and "),
                match trials {
                    [only] => format!("the mesh {}", only.mesh),
                    _ => format!("a mesh of {} devices with up to {MOST_AXES} axes", self.stage_devices()),
                }
            )),
        })
    }

    fn stage_devices(&self) -> u64 {
        self.cluster.devices / self.options.fixed_stages(self.cluster).unwrap_or(1)
    }

    fn allowed_meshes(&self) -> Vec<Mesh> {
        match self.options.mesh.clone().or(self.options.recipe.map(|recipe| recipe.mesh())) {
            Some(mesh) => vec![mesh],
            None => (1..=MOST_AXES).flat_map(|axes| meshes::with_axes(self.stage_devices(), axes)).collect(),
        }
    }
}

/// On one mesh. Starts from the least that the solver can hold through the step. The solver does not see what is short-lived, so the
/// simulator then judges changes to one kind of variable at a time.
pub(crate) fn leanest(space: &impl Plans, problem: &Problem, solver: &mut Solver, limit: u64) -> Option<Candidate> {
    let play = |choices: Vec<usize>| (space.play(&choices, problem.evaluate(&choices).cost, Overlap::NONE), choices);
    let start = |scratch| {
        let limits = Limits { bytes: 0, scratch, ..Limits::NONE };
        let solution = match solver.solve(limits) {
            Err(Unsolved::Infeasible { least_bytes }) => solver.solve(Limits { bytes: least_bytes, ..limits }),
            other => other,
        };
        Some(solution.ok()?.choices)
    };
    let starts = [space.least_scratch(), u64::MAX].into_iter().filter_map(start).dedup();
    let (mut best, mut choices) = starts.map(play).min_by_key(|(candidate, _)| candidate.peak.bytes)?;

    let kinds = space.leanest_first();
    let ranks = 0..kinds.iter().map(|(_, own)| own.len()).max().unwrap_or(0);
    let changes = ranks
        .flat_map(|rank| kinds.iter().filter_map(move |(variables, own)| Some((variables, *own.get(rank)?))))
        .collect_vec();
    let (steps, mut plays, mut untried) = (best.program.steps.len().max(1), 0, changes.len());
    for &(variables, choice) in changes.iter().cycle() {
        let budget = if best.peak.bytes as f64 > HOPELESS * limit as f64 { PATIENCE } else { BUDGET };
        if plays >= budget / steps || untried == 0 {
            break;
        }
        untried -= 1;
        let mut changed = choices.clone();
        variables.iter().for_each(|&variable| changed[variable] = choice);
        if changed != choices {
            plays += 1;
            let (candidate, changed) = play(changed);
            if candidate.peak.bytes < best.peak.bytes {
                (best, choices, untried) = (candidate, changed, changes.len());
            }
        }
    }
    Some(best)
}
