//! What less memory would cost a plan, and what more would gain.

use itertools::Itertools;
use shardwise_solver::{Limits, Solver, Unsolved};

use super::difference;
use crate::Plan;

/// Between the least bytes and those of the fastest plan, so many limits are tried, closer together near the least.
const LIMITS: u32 = 14;

/// Another plan on the same mesh and schedule, against this one. Both figures are the solver's, and are not simulated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trade {
    pub extra_bytes: i64,
    pub extra_objective: i64,
}

impl Plan {
    /// The leanest first, and each faster than the one before. There are none if the plan file has no alternatives.
    pub fn trades(&self) -> Vec<Trade> {
        let Some((kept, problem)) = self.alternatives.as_ref().and_then(|own| Some((&own.0, own.0.problem()?))) else {
            return Vec::new();
        };
        let (own, mut solver) = (problem.evaluate(&kept.choices), Solver::new(&problem));
        let mut solve = |bytes| solver.solve(Limits { bytes, scratch: own.scratch, ..Limits::NONE });
        let least = if let Err(Unsolved::Infeasible { least_bytes }) = solve(0) { least_bytes } else { 0 };
        let most = solve(u64::MAX).map_or(least, |fastest| fastest.bytes);
        let limit = |step: u32| {
            let share = (f64::from(step) / f64::from(LIMITS)).powi(2);
            least.saturating_add((most.saturating_sub(least) as f64 * share).ceil() as u64)
        };
        let found = (0..=LIMITS).filter_map(|step| solve(limit(step)).ok()).map(|found| (found.bytes, found.cost));
        (found.chain([(own.bytes, own.cost)]).sorted())
            .coalesce(|leaner, next| if next.1 < leaner.1 { Err((leaner, next)) } else { Ok(leaner) })
            .map(|(bytes, cost)| Trade {
                extra_bytes: difference(bytes, own.bytes),
                extra_objective: difference(cost, own.cost),
            })
            .collect()
    }
}
