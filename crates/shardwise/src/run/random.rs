//! A random valid plan as a plan file, so that a runtime can be tried on layouts that no search would choose.

use std::time::Instant;

use shardwise_cost::{Machine, Peak};

use crate::search::{Candidate, Found, Search, meshes};
use crate::space::Pacing;
use crate::tables::Unplaced;
use crate::verify::random::RandomPlans;
use crate::{Cluster, Error, Model, Options, Plan, Recompute, Stages, Timing, describe, prepare};

/// It keeps the mesh and the pins in `options`, and need not fit in memory. It has stages, microbatches and recomputation
/// only where they ask for those. Nothing is searched, so its objective is 0.
pub fn random_plan(model: &Model, cluster: &Cluster, options: &Options, seed: u64) -> Result<Plan, Error> {
    let start = Instant::now();
    let (flow, pinned) = prepare(model, cluster, options)?;
    let search = Search::new(&flow, &pinned, cluster, options).of(model);
    let placed = Unplaced::new(&search)?.random_flow(seed, seed);
    let search = placed.as_ref().map(|flow| search.with_tables(flow)).unwrap_or(search);
    let flow = search.flow;
    search.check_pacing(None)?;
    let stages = Stages { count: options.fixed_stages(cluster).unwrap_or(1), axis: 0 };
    let mesh = options.mesh.clone().unwrap_or_else(|| meshes::with_axes(cluster.devices / stages.count, 1).remove(0));
    let (microbatches, recomputes) =
        (options.microbatches.map_or(1, u64::from), options.recompute > Some(Recompute::None));
    let (sharding, overlap, program) =
        RandomPlans::new(&search, &mesh, seed).first(stages.count, microbatches, recomputes);
    let stages =
        Stages { axis: if stages.count > 1 { seed as usize % (sharding.mesh.rank() + 1) } else { 0 }, ..stages };
    let machine = Machine::new(cluster, &sharding.mesh, stages, flow.job.software);
    let (timing, peak) = (Timing::of(&program, flow, &machine), Peak::of(&program, flow));
    let pacing = Pacing { stages, interleave: (program.chunks / program.stages).into(), microbatches, ..Pacing::PLAIN };
    let chosen = Candidate { sharding, overlap, program, objective: 0, timing, peak, stages, pacing, axis_uses: None };
    let found = Found { chosen, recipe: None, lower_bound: 0, baselines: Vec::new(), unsqueezed: None, meshes: 0 };
    Ok(describe::plan(model, &search, &found, start))
}
