//! Planning, and the plan file.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use pyo3::prelude::*;
use shardwise::Target;
use shardwise::run::random_plan;
use shardwise_cli::JobArgs;

use crate::error::{BadInputError, exception, usage};
use crate::graph::read;
use crate::interrupt::interruptibly;

#[pyclass(frozen, module = "shardwise._native")]
pub struct Plan(pub shardwise::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn from_json(text: &str) -> PyResult<Self> {
        shardwise::Plan::from_json(text).map(Self).map_err(BadInputError::new_err)
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.to_json(),)
    }

    #[staticmethod]
    fn load(path: PathBuf) -> PyResult<Self> {
        shardwise::Plan::load(path).map(Self).map_err(exception)
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(path).map_err(exception)
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    /// The text, and where the target will differ from what was priced.
    fn export(&self, to: &str, path: Option<PathBuf>, wrapper: Option<&str>) -> PyResult<(String, Vec<String>)> {
        let known = Target::NAMES.iter().map(|own| own.0).collect::<Vec<_>>().join(" or ");
        let &(_, target) = (Target::NAMES.iter().find(|own| own.0.eq_ignore_ascii_case(to)))
            .ok_or_else(|| BadInputError::new_err(format!("a plan is exported to {known}, and not to '{to}'")))?;
        let wrapped = wrapper.map(|levels| self.0.clone().inside(levels)).transpose().map_err(exception)?;
        let plan = wrapped.as_ref().unwrap_or(&self.0);
        let text = path.map_or(Ok(()), |path| plan.export_to(target, path)).and_then(|()| plan.export(target));
        Ok((text.map_err(exception)?, plan.differences(target)))
    }

    /// Refuses a plan that `parallelize` cannot run.
    fn check_runs(&self) -> PyResult<()> {
        let Some(need) = self.0.tables.as_ref().and_then(|tables| tables.needs_torchrec()) else { return Ok(()) };
        Err(BadInputError::new_err(format!(
            "the plan {need}, which only TorchRec does: hand it over with `shardwise export plan.json --to torchrec` \
             or shardwise.torchrec.sharding_plan. To train here, plan with table_optimizer=\"sparse\" or \"dense\""
        )))
    }

    fn summary(&self) -> String {
        shardwise_report::summary(&self.0)
    }

    /// As text and as JSON, like `diff`.
    fn explain(&self, py: Python, operator: Option<&str>, top: usize) -> PyResult<(String, String)> {
        let view = py.detach(|| shardwise_report::explain(&self.0, operator, top)).map_err(exception)?;
        Ok((view.text, view.json))
    }

    fn diff(&self, other: &Self) -> (String, String) {
        let view = shardwise_report::diff(&self.0, &other.0);
        (view.text, view.json)
    }

    fn report(&self, py: Python, path: Option<PathBuf>) -> PyResult<String> {
        py.detach(|| saved(shardwise_report::page(&self.0), path)).map_err(exception)
    }

    fn trace(&self, py: Python, path: Option<PathBuf>) -> PyResult<String> {
        py.detach(|| saved(shardwise_report::trace(&self.0)?, path)).map_err(exception)
    }

    fn notebook_cell(&self, py: Python) -> String {
        py.detach(|| shardwise_report::notebook_cell(&self.0))
    }
}

fn saved(text: String, path: Option<PathBuf>) -> Result<String, shardwise::Error> {
    path.map_or(Ok(()), |path| shardwise::save(&path, &text)).map(|()| text)
}

/// The options and `MODEL`, as they follow `shardwise plan`.
pub fn job(words: Vec<OsString>) -> PyResult<JobArgs> {
    JobArgs::try_parse_from(["shardwise".into()].into_iter().chain(words)).map_err(usage)
}

/// With a `seed` the plan is a random one.
#[pyfunction]
pub fn plan(py: Python, words: Vec<OsString>, reader: Py<PyAny>, is_module: bool, seed: Option<u64>) -> PyResult<Plan> {
    let job = job(words)?;
    let (cluster, options) = (job.cluster().map_err(exception)?, job.options(Instant::now()).map_err(exception)?);
    py.detach(|| {
        let model = read(&reader, is_module, &job.model, &job.model_options().map_err(exception)?)?;
        interruptibly(options, move |options| match seed {
            Some(seed) => random_plan(&model, &cluster, options, seed).map(Plan),
            None => shardwise::plan(&model, &cluster, options).map(Plan),
        })
    })
}

/// A device count, its peak and its plan, if one fits.
type Sizing = (u64, Option<u64>, Option<Plan>);

/// The table as the command prints it, and its rows.
#[pyfunction]
pub fn sweep(py: Python, words: Vec<OsString>, reader: Py<PyAny>, is_module: bool) -> PyResult<(String, Vec<Sizing>)> {
    let job = job(words)?;
    let (clusters, options) = (job.clusters().map_err(exception)?, job.options(Instant::now()).map_err(exception)?);
    py.detach(|| {
        let model = read(&reader, is_module, &job.model, &job.model_options().map_err(exception)?)?;
        let sizings = interruptibly(options, move |options| shardwise::sweep(&model, &clusters, options))?;
        let table = shardwise_report::sweep(&sizings);
        Ok((table, sizings.into_iter().map(|own| (own.devices, own.peak_bytes, own.plan.map(Plan))).collect()))
    })
}
