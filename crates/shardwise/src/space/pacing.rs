//! How often each cost is paid in a step, and how much of each buffer one device holds.

use shardwise_cost::{Schedule, Stages};

use crate::recompute::Relief;

/// The solver sees one microbatch through the whole graph. Its sums stand for a pipeline of equal stages, each as full
/// as the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pacing {
    pub stages: Stages,
    pub interleave: u64,
    pub microbatches: u64,
    pub relief: Relief,
    /// The host sets the pace, so each step of a route also costs its launch.
    pub is_host_bound: bool,
}

impl Pacing {
    pub const PLAIN: Self =
        Self { stages: Stages::ONE, interleave: 1, microbatches: 1, relief: Relief::NONE, is_host_bound: false };
    pub fn schedule(&self) -> Schedule {
        let [stages, interleave, microbatches] =
            [self.stages.count, self.interleave, self.microbatches].map(|it| it as usize);
        Schedule { stages, interleave, microbatches }
    }

    /// The weight of what is done once a step, and of what is held through it.
    pub fn once(&self) -> f64 {
        (self.stages.count as f64).recip()
    }

    /// The weight of what is done for each microbatch, with the pipeline's filling and draining.
    pub fn each(&self) -> f64 {
        let [stages, interleave, microbatches] =
            [self.stages.count, self.interleave, self.microbatches].map(|it| it as f64);
        // However few the microbatches, one must pass through all the stages.
        ((microbatches + (stages - 1.0) / interleave) / stages).max(1.0 + (microbatches - 1.0) / (stages * interleave))
    }

    /// The weight of what a microbatch keeps for its backward pass.
    pub fn kept(&self) -> f64 {
        let (stages, interleave) = (self.stages.count as f64, self.interleave as f64);
        let in_flight = if self.interleave > 1 { stages + (stages - 1.0) / interleave } else { stages };
        self.relief.kept * in_flight.min(self.microbatches as f64) / stages
    }
}
