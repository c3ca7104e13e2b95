//! An automatic sharding planner: the fastest way to cut every operator that fits in memory.
//!
//! ```
//! use shardwise::{Cluster, Model, ModelOptions, Options};
//!
//! let dims = [("batch".to_owned(), 16), ("seq".to_owned(), 1024)].into();
//! let model = Model::load("../../examples/decoder-1b.toml", &ModelOptions { dims, ..Default::default() })?;
//! let plan = shardwise::plan(&model, &Cluster::load("h100:8")?, &Options::default())?;
//! assert!(plan.predicted.peak_bytes <= plan.predicted.limit_bytes);
//! # Ok::<(), shardwise::Error>(())
//! ```

pub mod alternatives;
pub mod calibrate;
mod classes;
mod describe;
mod error;
mod export;
mod floor;
mod mindspore;
mod model;
pub mod op;
mod options;
mod output;
mod pin;
mod pinned;
pub mod plan_file;
pub mod problem_file;
mod recipe;
mod recompute;
pub mod run;
mod search;
mod segments;
mod space;
mod sweep;
mod tables;
mod validation;
mod verify;

use std::time::Instant;

pub use shardwise_cost::{Cluster, Memory, Schedule, Stages, Timing, parse_bytes};
pub use shardwise_graph::{DType, Imbalance, Values};
pub use shardwise_import::{Loss, Options as ModelOptions};
pub use shardwise_layout::{Cuts, Layout, Mesh, Shape};
use shardwise_spmd::Flow;
pub use shardwise_spmd::tables::{Spread, TableOptimizer};
pub use shardwise_spmd::{Job, Optimizer, Precision, Software};

pub use crate::error::{Error, Shortfall};
pub use crate::export::Target;
pub use crate::model::Model;
pub use crate::options::{Method, Objective, Options, Progress};
pub use crate::output::save;
pub use crate::pin::{Pin, PinError};
use crate::pinned::Pinned;
pub use crate::plan_file::Plan;
use crate::plan_file::{Baseline, Packed};
pub use crate::recipe::{Recipe, RecipeError};
pub use crate::recompute::Recompute;
use crate::search::Search;
pub use crate::sweep::{Sizing, sweep};
use crate::tables::Unplaced;
pub use crate::tables::{TableNotes, TableOptions};
pub use crate::validation::VALIDATED;
pub use crate::verify::{Arrays, Outcome, Trials, Verdict, verify, verify_model};

/// Finds the fastest plan that fits, or prices the recipe in `options`.
///
/// The same input gives the same plan whatever the number of threads, unless a deadline cuts the search short.
pub fn plan(model: &Model, cluster: &Cluster, options: &Options) -> Result<Plan, Error> {
    let start = Instant::now();
    if options.tokens.is_some() && model.tokens().is_none() {
        return Err(Error::Options(format!(
            "{} takes no batch of token ids, so tokens say nothing of its steps: leave them out",
            model.name
        )));
    }
    if model.is_for_mindspore() {
        return mindspore::plan(model, cluster, options, start);
    }
    let (flow, pinned) = prepare(model, cluster, options)?;
    let search = Search::new(&flow, &pinned, cluster, options).of(model);
    let ((placed, found), remarks) = options.install(|| Unplaced::new(&search)?.solve())??;
    let search = placed.as_ref().map(|flow| search.with_tables(flow)).unwrap_or(search);
    let described = || {
        let checked = shardwise_spmd::check(&found.chosen.program, search.flow);
        checked.map(|()| remarks.added_to(describe::plan(model, &search, &found, start)))
    };
    let (plan, alternatives) = options.install(|| rayon::join(described, || search.alternatives(&found.chosen)))?;
    let mut plan = Plan { alternatives: alternatives.map(Packed), ..plan? };
    plan.search.seconds = start.elapsed().as_secs_f64();
    problem_file::emit(&search, &found)?;
    Ok(plan)
}

/// Prices many recipes at once, each as [`plan`] would. `None` stands for one that cannot be laid on the model and the cluster.
pub fn price(
    model: &Model,
    cluster: &Cluster,
    options: &Options,
    recipes: Vec<Recipe>,
) -> Result<Vec<Option<Baseline>>, Error> {
    if model.is_for_mindspore() {
        return mindspore::price(model, cluster, options, recipes);
    }
    let (flow, pinned) = prepare(model, cluster, options)?;
    let search = Search::new(&flow, &pinned, cluster, options).of(model);
    options.install(|| options.progress.map(recipes, |recipe| search.baseline(recipe)))
}

/// Checks the options against the model and the cluster.
fn prepare<'a>(model: &'a Model, cluster: &Cluster, options: &Options) -> Result<(Flow<'a>, Pinned), Error> {
    options.check(cluster)?;
    let pinned = Pinned::new(&model.graph, &options.pins, cluster.devices)?;
    let job = Job { software: cluster.device.version_of(options.job.software), ..options.job };
    let flow = Flow::new(&model.graph, job, |operator| pinned.operators[operator].is_some());
    pinned.check(&flow, cluster.devices)?;
    Ok((flow, pinned))
}
