//! Why there is no plan.

use std::path::PathBuf;

use shardwise_cost::{ClusterError, Memory};
use shardwise_import::ImportError;
use shardwise_solver::{Malformed, Overfull};
use shardwise_spmd::CheckError;

use crate::{Job, Pin, Recipe};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] ImportError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// Options that contradict each other or the cluster.
    #[error("{0}")]
    Options(String),
    /// A model or inputs that cannot be run.
    #[error("{0}")]
    Verify(String),
    #[error("{}: {cause}", path.display())]
    PlanFile { path: PathBuf, cause: String },
    #[error("{}: {cause}", path.display())]
    ProblemFile { path: PathBuf, cause: Malformed },
    #[error(transparent)]
    Overfull(#[from] Overfull),
    /// A fault in Shardwise, not in its input.
    #[error("{0}. This is a fault in Shardwise, so no plan is given: please report it")]
    Unsound(#[from] CheckError),
    #[error("the search was stopped")]
    Stopped,
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
    #[error("nothing fits: the least that a plan needs is {} bytes on each device, and the limit is {}", .0.least_bytes, .0.limit_bytes)]
    NothingFits(Box<Shortfall>),
}

/// The plan that needs the least memory, when even that is too much.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortfall {
    /// With this limit, a plan is found.
    pub least_bytes: u64,
    pub limit_bytes: u64,
    pub memory: Memory,
    /// The largest things in memory at the peak, with their bytes on one device.
    pub largest: Vec<(String, u64)>,
    pub devices: u64,
    pub job: Job,
    /// The model's file decides the precision.
    pub has_fixed_types: bool,
    /// The names of the model's symbolic sizes.
    pub sizes: Vec<String>,
    /// The restrictions under which nothing fits.
    pub recipe: Option<Recipe>,
    pub pins: Vec<Pin>,
    /// The options that narrow the search, as the command line names them.
    pub fixed: Vec<&'static str>,
}
