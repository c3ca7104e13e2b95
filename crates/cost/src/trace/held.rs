//! What is in memory as the passes go on, and for which operators.

use serde::{Deserialize, Serialize};
use shardwise_graph::{OperatorId, TensorId};
use shardwise_spmd::{Content, Flow, Phase, Program};

use super::Trace;
use crate::memory::{lives, workspace_bytes};
use crate::{Memory, Schedule};

/// All passes together are sampled about this often, and each at least [`FEWEST_LEVELS`] times.
const LEVELS: usize = 480;
const FEWEST_LEVELS: usize = 6;

/// The bytes that one device holds for an operator: its weights with their state, and the activations of all the
/// microbatches that are in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge(pub u64, pub u64);

/// `shares` has for each step the share of its pass that comes before it.
pub(super) fn add(trace: &mut Trace, program: &Program, flow: &Flow, shares: &[f32]) {
    let (schedule, steps) = (Schedule::of(program), &program.steps);
    let (backward, in_flight) = (steps.partition_point(|step| step.phase == Phase::Forward), schedule.in_flight());
    trace.charges = vec![Charge::default(); flow.graph.operators.len()];
    trace.stages.iter_mut().for_each(|stage| stage.kept_bytes = vec![0; schedule.interleave]);
    let grow = |total: &mut u64, bytes: u64| *total = total.saturating_add(bytes);

    // The buffers that come before a step and go after it.
    let (mut come, mut go) = (Vec::new(), Vec::new());
    for (buffer, first, last) in lives(program) {
        let (own, chunk) = (&program.buffers[buffer], program.buffers[buffer].chunk as usize);
        let (stage, is_kept) = (&mut trace.stages[chunk % schedule.stages], first < backward && backward <= last);
        let operator = owner(own.content, flow).unwrap_or(steps[first].serves);
        let Some(Charge(weights, activations)) = trace.charges.get_mut(operator.index()) else { continue };
        let charged = if is_weight(own.content, flow) { weights } else { activations };
        if own.resident {
            grow(stage.resident.kind_of(own, true, flow), own.bytes);
            grow(charged, own.bytes);
            continue;
        }
        if is_kept {
            grow(&mut stage.kept_bytes[chunk / schedule.stages], own.bytes);
            grow(charged, own.bytes.saturating_mul(in_flight[chunk]));
        }
        come.push((first, own, is_kept));
        go.push((last, own, is_kept));
    }
    come.sort_by_key(|own| own.0);
    go.sort_by_key(|own| own.0);

    let (mut come, mut go) = (come.into_iter().peekable(), go.into_iter().peekable());
    let mut chunks = vec![Memory::default(); program.chunks as usize];
    let levels = (LEVELS / (2 * chunks.len())).max(FEWEST_LEVELS) as f32;
    for (index, step) in steps.iter().enumerate().take_while(|(_, step)| step.phase < Phase::Optimizer) {
        while let Some((_, own, is_kept)) = come.next_if(|own| own.0 == index) {
            grow(chunks[own.chunk as usize].kind_of(own, is_kept, flow), own.bytes);
        }
        let mut memory = chunks[step.chunk as usize];
        grow(&mut memory.transient_bytes, workspace_bytes(step, program, flow));
        let held = &mut trace.passes[step.chunk as usize][usize::from(index >= backward)].held;
        let share = (shares[index] * levels).floor() / levels;
        match held.last_mut() {
            Some((last, most)) if share <= *last => *most = std::cmp::max_by_key(*most, memory, Memory::total),
            _ => held.push((share, memory)),
        }
        while let Some((_, own, is_kept)) = go.next_if(|own| own.0 == index) {
            let kind = chunks[own.chunk as usize].kind_of(own, is_kept, flow);
            *kind = kind.saturating_sub(own.bytes);
        }
    }
}

/// A parameter, its gradient or its moments.
pub(super) fn is_weight(content: Content, flow: &Flow) -> bool {
    matches!(content, Content::Value(own) | Content::Gradient(own) | Content::Moments(own) if flow.is_parameter(own))
}

/// The operator that gives a tensor, or the first that reads a parameter.
pub(super) fn owner(content: Content, flow: &Flow) -> Option<OperatorId> {
    let of_tensor = |tensor: TensorId| match flow.root_of(tensor) {
        Some((root, _)) => {
            let reader = || Some(flow.roots[root].as_ref()?.uses.first()?.operator);
            flow.producers[root].map(|(operator, _)| operator).or_else(reader)
        }
        None => flow.tables.lookups().find(|(table, _)| table.parameter == tensor).map(|(_, lookup)| lookup.operator),
    };
    match content {
        Content::Internal(operator) => Some(operator),
        Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor) => of_tensor(tensor),
    }
}
