//! The search over meshes: price the baselines, solve each mesh, and let the simulator rank what fits.

mod baselines;
mod chain;
pub(crate) mod conflicts;
mod fit;
mod lean;
pub(crate) mod meshes;
mod outlines;
mod propagate;
mod recursive;
mod round;
mod setting;
mod staged;
mod stager;
#[cfg(test)]
mod tests;
mod written;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use itertools::Itertools;
use rayon::prelude::*;
use shardwise_cost::{Cluster, Machine, Stages};
use shardwise_graph::OperatorId;
use shardwise_layout::Mesh;
use shardwise_solver::Solver;
use shardwise_spmd::{Batching, Flow, Overlap};

pub(crate) use self::fit::Candidate;
use self::fit::Fit;
use self::lean::leanest;
use crate::classes::Classes;
use crate::pinned::Pinned;
use crate::plan_file::Baseline;
use crate::segments::Segments;
use crate::space::{Blueprint, MOST_AXES, Space};
use crate::{Error, Method, Model, Objective, Options, Recipe, describe};

/// How many meshes of three axes are solved: those whose coarser meshes did best.
const FINE_MESHES: usize = 12;
/// How many meshes are searched for the least memory when nothing fits.
const LEAN_MESHES: usize = 3;
/// The objective only stands in for the step time, so plans this much over the best are still simulated.
const DOUBT: f64 = 0.1;
/// A plan that waits for the host for this share of its step has this many meshes solved again.
const WAITS: f64 = 0.02;
const HOST_MESHES: usize = 4;
/// A further axis must gain this much to be worth its complexity.
const WORTH_AN_AXIS: f64 = 0.005;
/// So must microbatches or stages, which also tie the user to `step`.
const WORTH_A_SCHEDULE: f64 = 0.01;

pub(crate) struct Search<'a> {
    /// That of the global batch, and that of one of `microbatches`.
    pub flow: &'a Flow<'a>,
    sliced: &'a Flow<'a>,
    microbatches: u64,
    pub pinned: &'a Pinned,
    pub cluster: &'a Cluster,
    pub options: &'a Options,
    pub classes: Arc<Classes>,
    pub segments: Arc<Segments>,
    pub batching: Result<Arc<Batching>, OperatorId>,
    /// Its user computes the loss, between the two passes of the whole batch.
    has_outside_loss: bool,
    is_host_bound: bool,
    pub limit: u64,
    overlap: Overlap,
    /// Without and with the pins, by the number of axes.
    blueprints: [[OnceLock<Blueprint>; MOST_AXES + 1]; 2],
}

pub(crate) struct Found {
    pub chosen: Candidate,
    /// The one that was asked for, or a baseline that the simulator found faster than all that the search did.
    pub recipe: Option<Recipe>,
    /// For the objective on the chosen mesh, within that recipe.
    pub lower_bound: u64,
    pub baselines: Vec<Baseline>,
    pub unsqueezed: Option<Baseline>,
    pub meshes: usize,
}

/// What came of one mesh, searched freely or under a recipe.
struct Trial {
    mesh: Mesh,
    recipe: Option<Recipe>,
    fit: Fit,
    /// About the least peak of its plans.
    lean_bytes: u64,
    /// It has one stage and one microbatch, and recomputes nothing.
    is_plain: bool,
}

impl<'a> Search<'a> {
    pub fn new(flow: &'a Flow<'a>, pinned: &'a Pinned, cluster: &'a Cluster, options: &'a Options) -> Self {
        let all = Machine::new(cluster, &meshes::mesh(vec![cluster.devices]), Stages::ONE, flow.job.software);
        let (weights, classes) = (flow.graph.parameters() as f64, Classes::new(flow));
        Self {
            flow,
            sliced: flow,
            microbatches: 1,
            pinned,
            cluster,
            options,
            segments: Arc::new(Segments::new(flow)),
            batching: classes.batching(flow).map(Arc::new),
            has_outside_loss: false,
            is_host_bound: false,
            classes: Arc::new(classes),
            limit: options.limit_bytes(cluster),
            overlap: all.overlap(4.0 * weights),
            blueprints: Default::default(),
        }
    }

    /// With what only the model knows of its graph.
    pub fn of(self, model: &Model) -> Self {
        Self { has_outside_loss: model.has_outside_loss(), ..self }
    }

    /// The same search with some tables placed.
    pub fn with_tables<'b>(&self, flow: &'b Flow<'b>) -> Search<'b>
    where
        'a: 'b,
    {
        Search { has_outside_loss: self.has_outside_loss, ..Search::new(flow, self.pinned, self.cluster, self.options) }
    }

    /// Whether it must have one stage and one microbatch.
    fn is_unpaced(&self) -> bool {
        self.has_outside_loss || !self.flow.tables.is_empty()
    }

    fn usual(&self) -> Vec<Trial> {
        let mesh = self.options.mesh.as_ref().filter(|mesh| mesh.devices() == self.cluster.devices);
        self.options
            .progress
            .map(baselines::recipes(self.cluster, mesh, self.experts()), |recipe| self.price(recipe, false))
    }

    pub fn baselines(&self) -> Vec<Baseline> {
        baselines::summarise(&self.usual())
    }

    pub fn run(&self) -> Result<Found, Error> {
        self.check_pacing(self.options.recipe)?;
        let mut usual = self.usual();
        let mut baselines = baselines::summarise(&usual);
        // The baselines are also candidates, unless the user has ruled them out.
        let is_free = self.options.recipe.is_none() && self.pinned.is_empty();
        usual.retain(|_| is_free && self.may_be_plain());
        let (mut trials, mut meshes) = match (self.options.recipe, self.options.search) {
            (Some(recipe), _) => (vec![self.price(recipe, true)], 0),
            _ if !self.may_be_plain() => (Vec::new(), 0),
            (None, method) => self.try_plain(method, &usual),
        };
        if self.options.recipe.is_none() {
            trials.extend(self.spare_the_host(trials.iter().chain(&usual)));
            let staged = staged::run(self, trials.iter().chain(&usual));
            let recipes = staged.recipes;
            baselines.extend(baselines::best(&recipes).filter(|best| {
                best.fits
                    && (!self.may_be_plain()
                        || baselines.iter().all(|own| !own.fits || best.step_seconds < own.step_seconds))
            }));
            usual.extend(recipes.into_iter().filter(|_| is_free));
            meshes += staged.trials.len();
            trials.extend(staged.trials);
        }
        if best_objective(trials.iter().chain(&usual)).is_none() {
            trials = vec![self.leanest(&trials)?];
        }
        let unsqueezed = trials.first().and_then(baselines::unsqueezed);
        let (chosen, recipe, lower_bound) = self.choose(trials, usual);
        Ok(Found { chosen, recipe, lower_bound, baselines, unsqueezed, meshes })
    }

    /// The plans of one stage and one microbatch that recompute nothing, and on how many meshes they were looked for.
    fn try_plain(&self, method: Method, usual: &[Trial]) -> (Vec<Trial>, usize) {
        let trials = match method {
            Method::Exact => self.try_meshes(usual),
            Method::Propagate => propagate::run(self),
            Method::Recursive => match recursive::run(self, usual) {
                // The rounds may miss the only meshes that the pins or the limit allow.
                (trials, _) if best_objective(&trials).is_none() => self.try_meshes(usual),
                found => return found,
            },
        };
        let meshes = trials.len();
        (trials, meshes)
    }

    /// Where even the best plan waits for the host, fewer collectives beat smaller ones. So the best meshes are solved again
    /// with a price on each launch.
    fn spare_the_host<'t>(&self, trials: impl Iterator<Item = &'t Trial>) -> Vec<Trial> {
        let ranked = trials
            .filter_map(|trial| trial.fit.best.as_ref())
            .sorted_by(|a, b| self.cost(a).total_cmp(&self.cost(b)))
            .collect_vec();
        let waits = |own: &&Candidate| own.timing.launch_seconds > WAITS * own.timing.step_seconds;
        if !self.is_by_time() || self.is_late() || !ranked.iter().take(HOST_MESHES).any(waits) {
            return Vec::new();
        }
        let coarse = ranked
            .iter()
            .map(|own| own.sharding.mesh.clone())
            .filter(|mesh| mesh.rank() <= 2 || self.options.search == Method::Exact);
        let meshes = coarse.unique().take(HOST_MESHES);
        let search = Search { is_host_bound: true, ..self.on(None, 1) };
        match self.options.mesh {
            Some(_) => search.try_plain(self.options.search, &[]).0,
            None => self.options.progress.map(meshes.collect(), |mesh| search.solve(&mesh, u64::MAX)),
        }
    }

    fn is_by_time(&self) -> bool {
        self.options.objective == Objective::Time && self.options.search != Method::Propagate
    }

    /// All meshes of one and two axes, then the most promising of three. Four are tried only if the pins need them.
    fn try_meshes(&self, usual: &[Trial]) -> Vec<Trial> {
        if let Some(mesh) = &self.options.mesh {
            return self.solve_all(vec![mesh.clone()], usual, 1.0 + DOUBT);
        }
        let with_axes = |axes| self.meshes_for_pins(axes);
        let mut trials = self.solve_all(with_axes(1).chain(with_axes(2)).collect(), usual, 1.0 + DOUBT);
        for axes in 3..=MOST_AXES {
            if axes > 3 && !trials.is_empty() {
                break;
            }
            let promise = |fine: &Mesh| {
                let coarser = meshes::coarser(fine).map(|mesh| trials.iter().find(|trial| trial.mesh == mesh));
                coarser
                    .map(|trial| trial.map_or((u64::MAX, 0), |own| (own.fit.lower_bound, own.lean_bytes)))
                    .sorted()
                    .collect_vec()
            };
            let finer = with_axes(axes).filter(|mesh| meshes::is_first_order(mesh, self.cluster));
            let finer = finer.sorted_by_cached_key(promise).take(FINE_MESHES).collect();
            trials.extend(self.solve_all(finer, trials.iter().chain(usual), 1.0 - WORTH_AN_AXIS));
        }
        trials
    }

    fn meshes_for_pins(&self, axes: usize) -> impl Iterator<Item = Mesh> {
        meshes::with_axes(self.cluster.devices, axes).into_iter().filter(|mesh| self.pinned.lie_on(self.flow, mesh))
    }

    fn cost(&self, candidate: &Candidate) -> f64 {
        if self.is_by_time() { candidate.timing.step_seconds } else { candidate.objective as f64 }
    }

    /// Its cost once it has paid for its axes and its schedule.
    fn merit(&self, candidate: &Candidate) -> f64 {
        let is_scheduled = candidate.program.microbatches > 1 || candidate.program.stages > 1;
        let axes = (1.0 + WORTH_AN_AXIS).powi(candidate.sharding.mesh.rank() as i32);
        self.cost(candidate) * axes * if is_scheduled { 1.0 + WORTH_A_SCHEDULE } else { 1.0 }
    }

    /// The best, once each has paid for its axes, among those no worse than any baseline. With its recipe and bound.
    fn choose(&self, trials: Vec<Trial>, usual: Vec<Trial>) -> (Candidate, Option<Recipe>, u64) {
        let cost = |candidate: &Candidate| self.cost(candidate);
        let to_beat = usual.iter().filter_map(|trial| trial.fit.best.as_ref()).map(cost).fold(f64::INFINITY, f64::min);
        let candidates = trials
            .into_iter()
            .chain(usual)
            .filter_map(|trial| Some((trial.fit.best?, trial.recipe, trial.fit.lower_bound)));
        candidates
            .filter(|(own, ..)| cost(own) <= to_beat)
            .min_by(|(a, ..), (b, ..)| self.merit(a).total_cmp(&self.merit(b)))
            .expect("a plan fits")
    }

    /// `None` if the recipe cannot be laid on this model and cluster.
    pub fn baseline(&self, recipe: Recipe) -> Option<Baseline> {
        let is_valid = recipe.devices() == self.cluster.devices && self.check_pacing(Some(recipe)).is_ok();
        baselines::best([&is_valid.then(|| self.price(recipe, true))?])
    }

    /// A recipe's time is wanted even when it does not fit.
    fn price(&self, recipe: Recipe, with_pins: bool) -> Trial {
        self.under(recipe, with_pins, |space| Trial::new(space, Some(recipe), Fit::find(space, self.limit, u64::MAX)))
    }

    fn solve(&self, mesh: &Mesh, cutoff: u64) -> Trial {
        let space = self.space(mesh, true);
        let fit =
            if space.least_bytes() > self.limit { Fit::IMPOSSIBLE } else { Fit::find(&space, self.limit, cutoff) };
        Trial::new(&space, None, fit)
    }

    /// Looks on each mesh for a plan whose objective is under `share` of the best so far. All get the same cutoff, so
    /// the order in which threads finish changes nothing.
    fn solve_all<'t>(&self, meshes: Vec<Mesh>, earlier: impl IntoIterator<Item = &'t Trial>, share: f64) -> Vec<Trial> {
        let best = best_objective(earlier);
        let cutoff = cutoff(best, share);
        let is_late = || best.is_some() && self.is_late();
        let trials = self.options.progress.map(meshes, |mesh| (!is_late()).then(|| self.solve(&mesh, cutoff)));
        trials.into_iter().flatten().collect()
    }

    fn is_late(&self) -> bool {
        self.options.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// The plan that needs the least memory, whatever the limit, unless even that does not fit.
    fn leanest(&self, trials: &[Trial]) -> Result<Trial, Error> {
        let plain = trials.iter().filter(|trial| trial.is_plain || trial.recipe.is_some());
        let by_memory = plain.sorted_by_key(|trial| {
            (trial.lean_bytes == u64::MAX, trial.mesh.rank() > 2, trial.lean_bytes, trial.mesh.rank())
        });
        let lean = |space: &Space| {
            let problem = space.has_plans().then(|| space.problem())?;
            leanest(space, &problem, &mut Solver::new(&problem))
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

impl Trial {
    fn new(space: &Space, recipe: Option<Recipe>, fit: Fit) -> Self {
        let lean_bytes = space.least_bytes().saturating_add(space.least_scratch());
        Self { mesh: space.prices.mesh().clone(), recipe, fit, lean_bytes, is_plain: true }
    }
}

/// The least objective that is over `share` of the best.
fn cutoff(best: Option<u64>, share: f64) -> u64 {
    best.filter(|_| share.is_finite()).map_or(u64::MAX, |best| ((best as f64 * share) as u64).saturating_add(1))
}

fn best_objective<'t>(trials: impl IntoIterator<Item = &'t Trial>) -> Option<u64> {
    trials.into_iter().filter_map(|trial| Some(trial.fit.best.as_ref()?.objective)).min()
}
