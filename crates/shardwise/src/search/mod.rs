//! The whole search: price the baselines, solve plain and then staged plans, and let the simulator rank what fits.

mod baselines;
mod chain;
pub(crate) mod conflicts;
mod fit;
mod lean;
pub(crate) mod meshes;
mod outlines;
mod plain;
mod propagate;
mod record;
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

use shardwise_cost::{Cluster, Machine, Stages};
use shardwise_graph::OperatorId;
use shardwise_layout::Mesh;
use shardwise_spmd::{Batching, Flow, Overlap};

pub(crate) use self::fit::{Candidate, Fit, Plans};
pub(crate) use self::lean::leanest;
use crate::classes::Classes;
use crate::pinned::Pinned;
use crate::plan_file::Baseline;
use crate::segments::Segments;
use crate::space::{Blueprint, MOST_AXES, Space};
use crate::{Error, Method, Model, Objective, Options, Recipe};

/// The objective only stands in for the step time, so plans this much over the best are still simulated.
const DOUBT: f64 = 0.1;
/// A further axis must gain this much to be worth its complexity.
const WORTH_AN_AXIS: f64 = 0.005;
/// So must microbatches or stages, which also tie the user to `step`.
const WORTH_A_SCHEDULE: f64 = 0.01;

#[derive(Clone)]
pub(crate) struct Search<'a> {
    /// That of the global batch, and that of one of `microbatches` if there are several.
    pub flow: &'a Flow<'a>,
    sliced: Option<Arc<Flow<'a>>>,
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
    pub overlap: Overlap,
    /// Without and with the pins, by the number of axes.
    blueprints: Arc<[[OnceLock<Blueprint>; MOST_AXES + 1]; 2]>,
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
            sliced: None,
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
        // The baselines are also candidates, unless the user has ruled them out. Those that are shown place no table.
        let is_free = self.options.recipe.is_none() && self.pinned.is_empty();
        let mut usual = if is_free || self.flow.tables.is_empty() { self.usual() } else { Vec::new() };
        let mut baselines = baselines::summarise(&usual);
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

    pub fn is_by_time(&self) -> bool {
        self.options.objective == Objective::Time && self.options.search != Method::Propagate
    }

    pub fn cost(&self, candidate: &Candidate) -> f64 {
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

    pub fn is_late(&self) -> bool {
        self.options.deadline.is_some_and(|deadline| Instant::now() >= deadline)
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
