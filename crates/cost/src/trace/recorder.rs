//! Turns what the simulator plays into spans.

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;
use shardwise_layout::Collective;
use shardwise_spmd::tables::TableStep;
use shardwise_spmd::{Action, Flow, Pass as Direction, Phase, Program, Step, When};

use super::held::{is_weight, owner};
use super::{Activity, Kind, Lane, Pass, Span, Stage, Trace};
use crate::durations::durations;
use crate::timeline::{Clock, Watcher, exchange_axes};
use crate::{Lap, Machine, Schedule, Timing, Turn};

/// The fields of an [`Activity`].
type Key = (Kind, &'static str, Lane, u64, u64);

struct Recorder<'a> {
    program: &'a Program,
    flow: &'a Flow<'a>,
    machine: &'a Machine<'a>,
    activities: IndexSet<Key, FxBuildHasher>,
    passes: Vec<[Pass; 2]>,
    /// For each step, the share of its pass that comes before it.
    shares: Vec<f32>,
    open: Open,
}

/// The pass that is being played.
#[derive(Default)]
struct Open {
    spans: Vec<Span>,
    /// When the device left the last step.
    now: f64,
    /// Each step, and when it was reached.
    reached: Vec<(usize, f64)>,
    /// For each step in the background, its span if it is a collective.
    background: Vec<Option<usize>>,
    /// Sums of gradients that wait for the end of the pass.
    tail: Vec<Span>,
}

/// A trace without memory, and for each step the share of its pass that comes before it.
pub(super) fn record(program: &Program, flow: &Flow, machine: &Machine) -> (Trace, Vec<f32>) {
    let mut recorder = Recorder {
        program,
        flow,
        machine,
        activities: IndexSet::default(),
        passes: vec![Default::default(); program.chunks as usize],
        shares: vec![0.0; program.steps.len()],
        open: Open::default(),
    };
    let timing = Timing::watched(program, flow, machine, &mut recorder);
    let stages = recorder.stages(&durations(program, flow, machine), timing.step_seconds);
    let activity =
        |(kind, name, lane, group_size, bytes): Key| Activity { kind, name: name.into(), lane, group_size, bytes };
    let activities = recorder.activities.into_iter().map(activity).collect();
    (Trace { activities, passes: recorder.passes, stages, charges: Vec::new() }, recorder.shares)
}

fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
}

fn name(action: &Action) -> &'static str {
    match *action {
        Action::Call(ref call) if call.round.is_some() => "statistics",
        Action::Call(_) => "",
        Action::Move { kind, .. } => kind.name(),
        Action::Combine { combine, .. } => Collective::combining(combine).name(),
        Action::Halo { .. } => "halo",
        Action::Send => "send",
        Action::Pool => "pool",
        Action::Cast => "cast",
        Action::Add | Action::Accumulate => "add gradients",
        Action::Tables(TableStep::Sum) => Collective::AllReduce.name(),
        Action::Tables(step) if step.communicates() => Collective::AllToAll.name(),
        Action::Tables(TableStep::Read) => "read tables",
        Action::Tables(TableStep::Update) => "update tables",
        Action::Tables(TableStep::Sort) => "sort ids",
        Action::Tables(TableStep::Assemble) => "assemble rows",
        Action::Tables(_) => "tables' gradients",
        Action::Update => "update",
        Action::Load | Action::Emit | Action::Seed | Action::Wait => "",
    }
}

impl Recorder<'_> {
    /// Work on weights and tables is charged to their readers, wherever in the program it is done.
    fn operator(&self, step: &Step) -> usize {
        let first = step.inputs.first().map(|&input| self.program.buffers[input].content);
        let reader = match step.action {
            Action::Call(_) => None,
            Action::Tables(_) => self.flow.tables.lookups().next().map(|(_, lookup)| lookup.operator),
            _ => first.filter(|&own| is_weight(own, self.flow)).and_then(|own| owner(own, self.flow)),
        };
        reader.unwrap_or(step.serves).index()
    }

    fn span(&mut self, step: &Step, activity: Key, [start, end]: [f64; 2]) -> Span {
        let (activity, start) = (self.activities.insert_full(activity).0, nanoseconds(start));
        Span {
            operator: self.operator(step),
            activity,
            start,
            length: nanoseconds(end).saturating_sub(start),
            slowed: 0,
        }
    }

    /// The step's own work.
    fn work(&mut self, step: &Step, lane: Lane, times: [f64; 2]) -> Span {
        let (program, axes) = (self.program, exchange_axes(&step.action, self.machine));
        let kind = match (&step.action, step.phase) {
            (Action::Send | Action::Pool, _) => Kind::Communication,
            _ if axes.is_some() || lane == Lane::Opening => Kind::Communication,
            (Action::Call(call), Phase::Backward) if call.pass == Direction::Forward => Kind::Recompute,
            (_, Phase::Forward) => Kind::Forward,
            (_, Phase::Backward) => Kind::Backward,
            (_, Phase::Optimizer) => Kind::Optimizer,
        };
        let group_size = axes.map_or(1, |axes| program.mesh.group_size(axes));
        let sent = step.inputs.iter().filter(|_| kind == Kind::Communication);
        let bytes = sent.map(|&input| program.buffers[input].bytes).fold(0, u64::saturating_add);
        self.span(step, (kind, name(&step.action), lane, group_size, bytes), times)
    }

    fn idle(&mut self, step: &Step, kind: Kind, times: [f64; 2]) {
        if times[1] > times[0] {
            let span = self.span(step, (kind, "", Lane::Device, 1, 0), times);
            self.open.spans.push(span);
        }
    }

    fn stages(&mut self, durations: &[f64], step_seconds: f64) -> Vec<Stage> {
        let program = self.program;
        let mut stages = vec![Stage::default(); program.stages as usize];
        let timed = program.steps.iter().zip(durations.iter().copied()).filter(|&(_, seconds)| seconds > 0.0);
        let stage_of = |step: &Step| program.stage_of(step.chunk) as usize;

        let mut clocks = vec![0.0; stages.len()];
        let opens_step = program.stages > 1 && program.microbatches > 1;
        for (step, seconds) in timed.clone().filter(|(step, _)| opens_step && step.when == When::First) {
            let start = clocks[stage_of(step)];
            clocks[stage_of(step)] += seconds;
            stages[stage_of(step)].spans.push(self.work(step, Lane::Opening, [start, start + seconds]));
        }

        let (pools, updates): (Vec<_>, Vec<_>) =
            timed.filter(|(step, _)| step.phase == Phase::Optimizer).partition(|(step, _)| step.action == Action::Pool);
        let longest = updates.iter().map(|&(step, seconds)| (stage_of(step), seconds)).into_grouping_map().sum();
        let mut start = step_seconds - longest.into_values().fold(0.0, f64::max);
        clocks.fill(start);
        start -= pools.iter().map(|own| own.1).sum::<f64>();
        for (step, seconds) in pools {
            let span = self.work(step, Lane::Device, [start, start + seconds]);
            stages.iter_mut().for_each(|stage| stage.spans.push(span));
            start += seconds;
        }
        for (step, seconds) in updates {
            let start = clocks[stage_of(step)];
            clocks[stage_of(step)] += seconds;
            stages[stage_of(step)].spans.push(self.work(step, Lane::Device, [start, start + seconds]));
        }
        stages
    }
}

impl Watcher for Recorder<'_> {
    fn step(&mut self, step: &Step, seconds: f64, Clock { reached, start, left }: Clock, ends: &[f64]) {
        let index = self.program.steps.element_offset(step).expect("the step is the program's");
        self.open.reached.push((index, reached));
        self.idle(step, Kind::Host, [self.open.now, reached]);
        self.open.now = left;
        let link = exchange_axes(&step.action, self.machine).map(|axes| Lane::Link(self.machine.level(axes)));
        if ends.len() > self.open.background.len() {
            // The device only issues it, or does a copy on its way without waiting for what comes before.
            self.open.background.push(link.map(|_| self.open.spans.len()));
            let (lane, times) = link.map_or((Lane::Device, [reached, left]), |link| (link, [0.0, seconds]));
            let span = self.work(step, lane, times);
            self.open.spans.push(span);
        } else if step.background && step.when == When::Last && left == reached {
            let span = self.work(step, link.unwrap_or(Lane::Device), [0.0, seconds]);
            self.open.tail.push(span);
        } else {
            self.idle(step, Kind::Wait, [reached, start]);
            let span = self.work(step, Lane::Device, [start, left]);
            let is_kernel = link.is_none() && step.action != Action::Send;
            let slowed = if is_kernel { nanoseconds(left - start - seconds).min(span.length) } else { 0 };
            self.open.spans.push(Span { slowed, ..span });
            if step.action == Action::Send {
                let span = self.work(step, Lane::Sends, [left, start + seconds]);
                self.open.spans.push(span);
            }
        }
    }

    fn pass(&mut self, first: &Step, when: When, ends: &[f64]) {
        let end = ends.iter().copied().fold(self.open.now, f64::max);
        let last = self.open.reached.last().map_or(first, |&(index, _)| &self.program.steps[index]);
        if when != When::Last {
            self.idle(last, Kind::Wait, [self.open.now, end]);
        }
        let Open { mut spans, reached, background, tail, now } = std::mem::take(&mut self.open);
        for (span, &end) in background.into_iter().zip(ends).filter_map(|(span, end)| Some((span?, end))) {
            spans[span].start = nanoseconds(end).saturating_sub(spans[span].length);
        }
        let mut start = nanoseconds(end);
        for span in tail {
            spans.push(Span { start, ..span });
            start += span.length;
        }
        spans.retain(|span| span.length > 0);
        let length = if when == When::Last { now } else { end };
        for (index, reached) in reached.into_iter().filter(|_| length > 0.0) {
            self.shares[index] = (reached / length) as f32;
        }
        let pass = &mut self.passes[first.chunk as usize][usize::from(first.phase == Phase::Backward)];
        // A pipeline's first microbatch is not played apart.
        pass.spans[1].clone_from(&spans);
        if when == When::Each {
            pass.spans[0] = spans;
        }
    }

    fn lap(&mut self, turn: Turn, lap: Lap) {
        let is_special = Schedule::of(self.program).is_special(turn);
        let pass = &mut self.passes[turn.chunk][usize::from(turn.is_backward)];
        pass.laps[usize::from(is_special)] = lap;
        // What a pipeline's first microbatch loses to the gathers that open the step.
        let is_opening = is_special && !turn.is_backward && self.program.stages > 1;
        let mut own =
            pass.spans[1].iter().filter(|span| is_opening && self.activities[span.activity].2 == Lane::Device);
        if let Some(last) = own.next_back().copied().filter(|last| last.end() + 1 < nanoseconds(lap.seconds)) {
            let activity = self.activities.insert_full((Kind::Wait, "", Lane::Device, 1, 0)).0;
            let (start, length) = (last.end(), nanoseconds(lap.seconds) - last.end());
            pass.spans[1].push(Span { activity, start, length, slowed: 0, ..last });
        }
    }
}
