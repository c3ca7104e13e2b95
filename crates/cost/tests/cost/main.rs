//! Tests of the crate through its public interface.

mod calibrate;
mod clusters;
mod schedules;
mod times;
