//! From timings of a real cluster to a cluster file that predicts them.

mod file;
mod kernels;
mod links;
mod nccl_tests;
mod simplex;

use serde::Deserialize;

pub use file::{check_preset, cluster_file};
pub use kernels::{DeviceTimes, KernelTime};
pub use links::{CollectiveTime, LARGE_BYTES, collective_named, errors, fit_level, predictions};
pub use nccl_tests::read_nccl_tests;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Timings {
    /// Where they come from, a line each.
    pub sources: Vec<String>,
    /// The most devices that were seen in one node.
    pub node_size: u64,
    pub device: Option<DeviceTimes>,
    pub collectives: Vec<CollectiveTime>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CalibrationError(String);

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
