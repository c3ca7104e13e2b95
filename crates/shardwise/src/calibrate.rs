//! Cluster files that are fitted to timings.

pub use shardwise_cost::calibrate::{CalibrationError, Timings, check_preset, cluster_file, read_nccl_tests};

use crate::Error;

impl From<CalibrationError> for Error {
    fn from(error: CalibrationError) -> Self {
        Self::Options(error.to_string())
    }
}
