//! A device's memory over a step. A buffer takes its bytes from the step that writes it to the last that reads it.

use index_vec::{IndexVec, index_vec};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_spmd::{Action, Buffer, BufferId, Content, Flow, Phase, Program, Step};

use crate::{Schedule, routed};

/// What is in memory at the peak, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Memory {
    /// As stored, and the copies kept from the forward to the backward pass.
    pub parameter_bytes: u64,
    pub gradient_bytes: u64,
    pub optimizer_bytes: u64,
    /// Saved for the backward pass, and the inputs.
    pub activation_bytes: u64,
    /// Everything short-lived: operands in use, gathered weights, gradients on their way.
    pub transient_bytes: u64,
}

/// The moment at which any stage holds the most.
pub struct Peak {
    pub bytes: u64,
    pub memory: Memory,
    /// The buffers that own memory then, but for those of microbatches that wait.
    pub live: Vec<BufferId>,
    /// Each stage's own peak.
    pub stage_bytes: Vec<u64>,
}

/// The first and the last step that touch each buffer that owns memory.
pub(crate) fn lives(program: &Program) -> Vec<(BufferId, usize, usize)> {
    let mut lives: IndexVec<BufferId, Option<(usize, usize)>> = index_vec![None; program.buffers.len()];
    for (index, step) in program.steps.iter().enumerate() {
        for &buffer in step.inputs.iter().chain(&step.outputs) {
            lives[program.buffers[buffer].home].get_or_insert((index, index)).1 = index;
        }
    }
    lives.iter_enumerated().filter_map(|(buffer, life)| life.map(|(first, last)| (buffer, first, last))).collect()
}

pub(crate) fn workspace_bytes(step: &Step, program: &Program, flow: &Flow) -> u64 {
    match &step.action {
        Action::Call(call) if call.round.is_none() => {
            routed::workspace_bytes(flow.node(call.operator), &call.strategy, &program.mesh)
        }
        _ => 0,
    }
}

/// What one microbatch holds in one chunk.
#[derive(Clone, Copy, Default)]
struct Load {
    /// Between its passes.
    kept: i128,
    /// The most in each pass, and at which step.
    most: [(i128, usize); 2],
}

impl Peak {
    pub fn of(program: &Program, flow: &Flow) -> Self {
        let (lives, schedule) = (lives(program), Schedule::of(program));
        let backward = program.steps.partition_point(|step| step.phase == Phase::Forward);
        let mut resident = vec![0i128; schedule.stages];
        let mut loads = vec![Load::default(); program.chunks as usize];
        // A chunk's steps are two stretches of the program, so its buffers are counted in and out on those alone.
        let mut spans = vec![[(0, 0); 2]; loads.len()];
        for (index, step) in program.steps.iter().enumerate().filter(|(_, step)| step.phase < Phase::Optimizer) {
            let span = &mut spans[step.chunk as usize][usize::from(index >= backward)];
            *span = (if span.1 == 0 { index } else { span.0 }, index + 1);
        }
        let mut changes = vec![0i128; program.steps.len() + 1];
        for &(buffer, first, last) in &lives {
            let (own, chunk) = (&program.buffers[buffer], program.buffers[buffer].chunk as usize);
            let bytes = i128::from(own.bytes);
            if own.resident {
                resident[chunk % schedule.stages] += bytes;
                continue;
            }
            loads[chunk].kept += if first < backward && backward <= last { bytes } else { 0 };
            for (start, end) in spans[chunk].map(|(start, end)| (start.max(first), end.min(last + 1))) {
                if start < end {
                    changes[start] += bytes;
                    changes[end] -= bytes;
                }
            }
        }
        let mut held = 0;
        for (index, (step, change)) in program.steps.iter().zip(changes).enumerate() {
            held += change;
            let most = &mut loads[step.chunk as usize].most[usize::from(index >= backward)];
            let bytes = held + i128::from(workspace_bytes(step, program, flow));
            *most = if bytes > most.0 { (bytes, index) } else { *most };
        }

        let worst = |stage: usize| {
            let (mut waiting, mut worst) = (0, (resident[stage], 0, stage, 0));
            for turn in schedule.turns(stage) {
                let Load { kept, most } = loads[turn.chunk];
                waiting -= if turn.is_backward { kept } else { 0 };
                let (bytes, when) = most[usize::from(turn.is_backward)];
                if resident[stage] + waiting + bytes > worst.0 {
                    worst = (resident[stage] + waiting + bytes, waiting, turn.chunk, when);
                }
                waiting += if turn.is_backward { 0 } else { kept };
            }
            worst
        };
        let narrow = |bytes: i128| bytes.try_into().unwrap_or(u64::MAX);
        let stages: Vec<_> = (0..schedule.stages).map(worst).collect();
        let &(bytes, waiting, chunk, when) = stages.iter().max().expect("there is a stage");
        let (mut memory, mut live) = (Memory { activation_bytes: narrow(waiting), ..Memory::default() }, Vec::new());
        memory.transient_bytes = program.steps.get(when).map_or(0, |step| workspace_bytes(step, program, flow));
        for (buffer, first, last) in lives {
            let (own, own_chunk) = (&program.buffers[buffer], program.buffers[buffer].chunk as usize);
            let is_resident = own.resident && own_chunk % schedule.stages == chunk % schedule.stages;
            if is_resident || (own_chunk == chunk && (first..=last).contains(&when)) {
                live.push(buffer);
                let kind = memory.kind_of(own, is_resident || (first < backward && backward <= last), flow);
                *kind = kind.saturating_add(own.bytes);
            }
        }
        Self { bytes: narrow(bytes), memory, live, stage_bytes: stages.iter().map(|own| narrow(own.0)).collect() }
    }
}

impl Memory {
    pub const KINDS: [&str; 5] = ["parameters", "gradients", "optimizer", "activations", "transient"];

    /// In the order of [`Self::KINDS`].
    pub fn by_kind(&self) -> [u64; 5] {
        [self.parameter_bytes, self.gradient_bytes, self.optimizer_bytes, self.activation_bytes, self.transient_bytes]
    }

    pub fn total(&self) -> u64 {
        self.by_kind().into_iter().fold(0, u64::saturating_add)
    }

    pub(crate) fn plus(&self, other: &Self) -> Self {
        let [parameter_bytes, gradient_bytes, optimizer_bytes, activation_bytes, transient_bytes] =
            std::array::from_fn(|kind| self.by_kind()[kind].saturating_add(other.by_kind()[kind]));
        Self { parameter_bytes, gradient_bytes, optimizer_bytes, activation_bytes, transient_bytes }
    }

    /// The kind that a buffer counts as.
    pub(crate) fn kind_of(&mut self, buffer: &Buffer, outlives_forward: bool, flow: &Flow) -> &mut u64 {
        match buffer.content {
            _ if !outlives_forward => &mut self.transient_bytes,
            Content::Value(tensor) if flow.is_parameter(tensor) => &mut self.parameter_bytes,
            Content::Value(_) | Content::Internal(_) => &mut self.activation_bytes,
            Content::Gradient(_) => &mut self.gradient_bytes,
            Content::Moments(_) => &mut self.optimizer_bytes,
        }
    }
}
