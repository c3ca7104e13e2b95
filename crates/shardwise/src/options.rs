//! What the user asks of a plan.

use std::num::{NonZeroU64, NonZeroUsize};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::space::MOST_AXES;
use crate::{Cluster, Error, Job, Mesh, Pin, Recipe, Recompute, TableOptions};

/// What the search minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// The step's time.
    #[default]
    Time,
    /// A weighted sum of the bytes read and sent, as in MindSpore.
    Bytes,
}

/// How a plan is searched for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Solves all the axes of each mesh at once.
    #[default]
    Exact,
    /// Splits the devices by one prime factor at a time, and solves two axes at once.
    Recursive,
    /// Completes a plan from the pins, with the least redistribution.
    Propagate,
}

/// How far a search has come, for another thread to show or to stop.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    due: AtomicU64,
    is_stopped: AtomicBool,
}

/// What a stopped search unwinds with, so that none of its steps need know of stopping.
struct Stopped;

impl Progress {
    /// The trials that are done, and all that are known of so far.
    pub fn read(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.due.load(Relaxed))
    }

    /// Makes the search end with [`Error::Stopped`], as soon as the trials that are under way have ended.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    fn unwind_if_stopped(&self) {
        if self.is_stopped.load(Relaxed) {
            resume_unwind(Box::new(Stopped));
        }
    }

    /// Does some work on each item, in parallel.
    pub(crate) fn map<T: Send, U: Send>(&self, items: Vec<T>, work: impl Fn(T) -> U + Sync) -> Vec<U> {
        self.due.fetch_add(items.len() as u64, Relaxed);
        let results = items.into_par_iter().with_max_len(1).inspect(|_| self.unwind_if_stopped()).map(&work);
        results.inspect(|_| _ = self.done.fetch_add(1, Relaxed)).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub job: Job,
    pub objective: Objective,
    pub search: Method,
    /// The limit per device. The default is the device's memory less its reserve.
    pub memory_bytes: Option<u64>,
    /// Fixes the mesh inside a stage.
    pub mesh: Option<Mesh>,
    /// Fix how many of these there are.
    pub stages: Option<NonZeroU64>,
    pub microbatches: Option<NonZeroU64>,
    /// The most that a search may recompute. The default is all.
    pub recompute: Option<Recompute>,
    /// Prices this layout in place of a search.
    pub recipe: Option<Recipe>,
    /// Where two match the same thing, the later one holds. They overrule a recipe.
    pub pins: Vec<Pin>,
    pub tables: TableOptions,
    /// The default is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// From then on no further mesh is tried, once some plan fits.
    pub deadline: Option<Instant>,
    /// Where to write the chosen mesh's problem.
    pub emit_problem: Option<PathBuf>,
    /// How many the whole run trains on, and what one device costs an hour. They change no plan.
    pub tokens: Option<f64>,
    pub price: Option<f64>,
    pub progress: Arc<Progress>,
}

impl Options {
    pub(crate) fn limit_bytes(&self, cluster: &Cluster) -> u64 {
        self.memory_bytes.unwrap_or(cluster.device.memory_bytes.saturating_sub(cluster.device.reserve_bytes))
    }

    /// The number of stages, if anything fixes it.
    pub(crate) fn fixed_stages(&self, cluster: &Cluster) -> Option<u64> {
        let by_mesh = self.mesh.as_ref().map(|mesh| cluster.devices / mesh.devices());
        self.stages.map(NonZeroU64::get).or(self.recipe.map(|recipe| recipe.pp)).or(by_mesh)
    }

    pub(crate) fn check(&self, cluster: &Cluster) -> Result<(), Error> {
        let devices = cluster.devices;
        let refuse = |message| Err(Error::Options(message));
        let stages = self.fixed_stages(cluster).unwrap_or(1).max(1);
        match (&self.mesh, &self.recipe) {
            (_, Some(recipe)) if self.search != Method::Exact => refuse(format!(
                "the recipe {recipe} is priced in place of a search: leave out either the recipe or the search"
            )),
            (_, Some(recipe)) if self.stages.or(self.microbatches).is_some() || self.recompute.is_some() => {
                refuse(format!(
                    "the recipe {recipe} says all that is priced: put stages, microbatches and recomputation in it, as pp, microbatch and recompute"
                ))
            }
            (_, None) if !devices.is_multiple_of(stages) && self.stages.is_some() => refuse(format!(
                "{devices} devices cannot make {stages} equal stages: give a number that divides {devices}"
            )),
            _ if self.search == Method::Propagate && self.pins.is_empty() => refuse(format!(
                "the propagate search completes a plan from pins, and there are none: give some, as in --pin '*.up_proj=[[{devices},1,1],[1,1]]', or use the exact search"
            )),
            (Some(mesh), None) if mesh.devices().saturating_mul(stages) != devices => refuse(format!(
                "the mesh {mesh} has {} devices but the cluster has {devices}: give sizes that multiply to {devices}, or to the devices of one stage",
                mesh.devices()
            )),
            (Some(mesh), _) if mesh.live_axes().len() > MOST_AXES => refuse(format!(
                "the mesh {mesh} has more than {MOST_AXES} axes: join some, since one axis can do the work of two that cut alike"
            )),
            (_, Some(recipe)) if recipe.devices() != devices => {
                let cure = match devices.is_multiple_of(recipe.devices()) {
                    true => format!(
                        ", as they do in {}",
                        Recipe { dp: recipe.dp * (devices / recipe.devices()), ..*recipe }
                    ),
                    false => String::new(),
                };
                refuse(format!(
                    "the recipe {recipe} is for {} devices but the cluster has {devices}: dp, fsdp, cp, tp and pp must multiply to {devices}{cure}",
                    recipe.devices()
                ))
            }
            (Some(mesh), Some(recipe)) if recipe.is_valid() && recipe.on(mesh).is_none() => refuse(format!(
                "the recipe {recipe} does not lie on the mesh {mesh}: leave the mesh out, or give {}",
                recipe.mesh()
            )),
            _ => Ok(()),
        }
    }

    /// Runs `work` on the threads that these options allow.
    pub(crate) fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        let work = || {
            let unless_stopped = AssertUnwindSafe(|| (work(), self.progress.unwind_if_stopped()).0);
            catch_unwind(unless_stopped)
                .map_err(|cause| if cause.is::<Stopped>() { Error::Stopped } else { resume_unwind(cause) })
        };
        let Some(threads) = self.threads else { return work() };
        // No search has work for more.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.get().min(256)).build();
        pool.map_err(|error| Error::Options(format!("cannot start {threads} threads: {error}")))?.install(work)
    }
}
