//! Carries a plan's stages, microbatches and recomputation over to a graph, by the names of its operators.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_cost::Schedule;
use shardwise_graph::{OperatorId, Source};
use shardwise_spmd::{Batching, Flow, Staging};

use super::record;
use crate::classes::Classes;
use crate::plan_file::OperatorPlan;
use crate::{Error, Plan};

pub(super) fn staging(plan: &Plan, flow: &Flow) -> Result<Staging, Error> {
    let by_name: FxHashMap<_, _> = plan.operators.iter().map(|own| (own.name.as_str(), own)).collect();
    let planned = |id: OperatorId| {
        let own = &flow.graph.operators[id];
        let is_held = (0..own.outputs.len()).any(|at| plan.holdings.contains_key(&record::output_key(&own.name, at)));
        by_name.get(own.name.as_str()).copied().filter(|old| is_held && old.kind == own.op.kind())
    };
    let recomputed = flow.planned().filter(|&id| planned(id).is_some_and(|old| old.recomputed));
    Ok(Staging {
        stages: plan.pipeline.stages as u32,
        starts: starts(plan, flow, planned)?,
        microbatches: microbatches(plan, flow),
        recomputed: recomputed.map(OperatorId::index).collect(),
        scattered: plan.pipeline.scattered_axes.iter().copied().collect(),
    })
}

/// An operator without a match goes with the one before it. Each is kept in a stage that stores what it reads.
fn starts<'a>(
    plan: &'a Plan,
    flow: &Flow,
    planned: impl Fn(OperatorId) -> Option<&'a OperatorPlan>,
) -> Result<Vec<OperatorId>, Error> {
    let (stages, chunks) = (plan.pipeline.stages as u32, (plan.pipeline.stages * plan.pipeline.interleave) as u32);
    let stored: FxHashMap<_, _> = plan.parameters.iter().map(|own| (own.name.as_str(), &own.stages)).collect();
    let can_run = |id: OperatorId, chunk: u32| {
        let roots = flow.graph.operators[id].inputs.iter().filter_map(|&input| flow.root_of(input));
        let names = roots.filter(|&(root, _)| flow.is_parameter(root)).map(|(root, _)| &flow.graph.tensors[root].name);
        names.filter_map(|name| stored.get(name.as_str())).all(|own| own.contains(&(chunk % stages)))
    };
    let (mut latest, mut chunk) = (Vec::new(), chunks - 1);
    for id in flow.planned().rev() {
        chunk = (0..=chunk).rfind(|&chunk| can_run(id, chunk)).ok_or_else(|| {
            Error::Options(format!(
                "for this batch or mode the model reads its parameters in another order than was planned, so no stage \
                 can run '{}': plan with stages=1",
                flow.graph.operators[id].name
            ))
        })?;
        latest.push((id, chunk));
    }
    let mut starts = Vec::new();
    for (id, latest) in latest.into_iter().rev() {
        let wanted = planned(id).map_or(0, |old| old.chunk).clamp(starts.len() as u32, latest);
        starts.resize((wanted..latest).find(|&chunk| can_run(id, chunk)).unwrap_or(latest) as usize, id);
    }
    starts.resize(chunks as usize - 1, flow.graph.operators.next_idx());
    Ok(starts)
}

/// For a smaller batch, as few as keep each within the planned size and the schedule valid.
fn microbatches(plan: &Plan, flow: &Flow) -> Option<(u64, Arc<Batching>)> {
    let (pipeline, most) = (&plan.pipeline, plan.pipeline.microbatches);
    let input = plan.inputs.iter().find(|own| most > 1 && own.batch_dimension < own.shape.len())?;
    let mut given = flow.graph.tensors.iter().filter(|own| matches!(own.source, Source::Input { .. }));
    let samples = *given.find(|own| own.name == input.name)?.ty.shape.get(input.batch_dimension)?;
    let planned = input.shape[input.batch_dimension];
    let least = if samples == planned { most } else { samples.div_ceil(planned.div_ceil(most).max(1)) };
    let (stages, interleave) = (pipeline.stages as usize, pipeline.interleave as usize);
    let is_valid = |&count: &u64| Schedule { stages, interleave, microbatches: count as usize }.is_valid();
    let count = (least..=most).find_or_last(is_valid).filter(|&count| count > 1)?;
    let batching = Classes::new(flow).batching(flow).ok().filter(Batching::cuts_anything)?;
    Some((count, Arc::new(batching)))
}
