//! Cluster files that are fitted to timings.

use std::path::Path;

pub use shardwise_cost::calibrate::{CalibrationError, Timings, check_preset, cluster_file, read_nccl_tests};

use crate::{Error, output};

pub fn save(path: &Path, cluster_file: &str) -> Result<(), Error> {
    output::write(path, || Ok(cluster_file.into()))
}

impl From<CalibrationError> for Error {
    fn from(error: CalibrationError) -> Self {
        Self::Options(error.to_string())
    }
}
