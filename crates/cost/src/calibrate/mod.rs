//! From timings of a real cluster to a cluster file that predicts them.

mod links;
mod simplex;

pub use links::{CollectiveTime, LARGE_BYTES, errors, fit_level, predictions};
