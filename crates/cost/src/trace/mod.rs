//! What the simulator played, kept so that it can be shown. Each pass is kept once, however many microbatches take it.

mod held;
mod recorder;

use serde::{Deserialize, Serialize};
use shardwise_spmd::{Flow, Program};

pub use self::held::Charge;
use crate::{Lap, Machine, Memory, Schedule, Turn};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trace {
    pub activities: Vec<Activity>,
    /// By chunk, forward and then backward.
    pub passes: Vec<[Pass; 2]>,
    pub stages: Vec<Stage>,
    /// By operator.
    pub charges: Vec<Charge>,
}

/// What a span is spent on, whichever operator it serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Activity {
    pub kind: Kind,
    pub name: String,
    pub lane: Lane,
    /// Of a collective, as in the plan's routes.
    pub group_size: u64,
    pub bytes: u64,
}

/// Where a span runs. The device goes on while those of the other lanes do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lane {
    Device,
    /// On the links of this level of the cluster.
    Link(usize),
    Sends,
    /// The gathers that a pipeline's stage starts when the step begins.
    Opening,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Forward,
    Backward,
    Recompute,
    Optimizer,
    Communication,
    /// The device waits for a collective that runs in the background.
    Wait,
    /// It waits for the host to issue work.
    Host,
}

/// Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 5]", into = "[u64; 5]")]
pub struct Span {
    pub operator: usize,
    pub activity: usize,
    pub start: u64,
    pub length: u64,
    /// How much of its length a kernel loses to the collectives that run beside it.
    pub slowed: u64,
}

/// Its spans count from its own start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pass {
    /// As most microbatches take it, and as the first takes it forward or the last backward.
    pub laps: [Lap; 2],
    pub spans: [Vec<Span>; 2],
    /// The most that the microbatch holds from each of these shares of the pass until the next.
    pub held: Vec<(f32, Memory)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    /// What belongs to no pass: the gathers that open a pipeline's step, and the optimizer.
    pub spans: Vec<Span>,
    /// Held through the step.
    pub resident: Memory,
    /// For each of its chunks, what a microbatch keeps between its passes.
    pub kept_bytes: Vec<u64>,
}

/// A turn with its time, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub turn: Turn,
    pub start: f64,
    pub end: f64,
}

impl From<[u64; 5]> for Span {
    fn from([operator, activity, start, length, slowed]: [u64; 5]) -> Self {
        Self { operator: operator as usize, activity: activity as usize, start, length, slowed }
    }
}

impl From<Span> for [u64; 5] {
    fn from(span: Span) -> Self {
        [span.operator as u64, span.activity as u64, span.start, span.length, span.slowed]
    }
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.length)
    }
}

impl Trace {
    pub fn of(program: &Program, flow: &Flow, machine: &Machine) -> Self {
        let (mut trace, shares) = recorder::record(program, flow, machine);
        held::add(&mut trace, program, flow, &shares);
        trace
    }

    /// Whether it can be that of a plan with this schedule and so many operators.
    pub fn is_of(&self, schedule: Schedule, operators: usize) -> bool {
        let in_passes = self.passes.iter().flatten().flat_map(|pass| pass.spans.iter().flatten());
        let mut spans = in_passes.chain(self.stages.iter().flat_map(|stage| &stage.spans));
        (self.stages.len(), self.passes.len()) == (schedule.stages, schedule.stages * schedule.interleave)
            && self.stages.iter().all(|stage| stage.kept_bytes.len() == schedule.interleave)
            && self.charges.len() == operators
            && spans.all(|span| span.operator < operators && span.activity < self.activities.len())
    }

    /// Each stage's turns, in order.
    pub fn turns(&self, schedule: Schedule) -> Vec<Vec<Taken>> {
        let lap = |turn: Turn| self.pass(turn).laps[usize::from(schedule.is_special(turn))];
        let mut stages = vec![Vec::new(); schedule.stages];
        schedule.play(lap, |turn, end| {
            stages[turn.chunk % schedule.stages].push(Taken { turn, start: end - lap(turn).seconds, end });
        });
        stages
    }

    pub fn pass(&self, turn: Turn) -> &Pass {
        &self.passes[turn.chunk][usize::from(turn.is_backward)]
    }

    /// The spans of a turn, counted from its start.
    pub fn spans(&self, schedule: Schedule, turn: Turn) -> &[Span] {
        &self.pass(turn).spans[usize::from(schedule.is_special(turn))]
    }

    /// What a device of a stage holds from each of these seconds until the next. `turns` are the stage's.
    pub fn memory<'a>(&'a self, stage: usize, turns: &'a [Taken]) -> impl Iterator<Item = (f64, Memory)> + 'a {
        let (own, mut waiting) = (&self.stages[stage], 0u64);
        let sum = |memory: &Memory, activation_bytes: u64| {
            own.resident.plus(memory).plus(&Memory { activation_bytes, ..Memory::default() })
        };
        let levels = turns.iter().flat_map(move |&Taken { turn, start, end }| {
            let kept = own.kept_bytes[turn.chunk / self.stages.len()];
            let others = waiting.saturating_sub(if turn.is_backward { kept } else { 0 });
            waiting = others.saturating_add(if turn.is_backward { 0 } else { kept });
            let held = self.pass(turn).held.iter();
            let held =
                held.map(move |(share, memory)| (start + f64::from(*share) * (end - start), sum(memory, others)));
            held.chain([(end, sum(&Memory::default(), waiting))])
        });
        [(0.0, own.resident)].into_iter().chain(levels)
    }
}
