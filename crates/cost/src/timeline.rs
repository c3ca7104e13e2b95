//! Plays a program: each pass on a host, a compute stream and a link for each level of the cluster, and then the passes
//! in the order of the schedule.

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashMap;
use shardwise_layout::{Axes, Move};
use shardwise_spmd::{Action, BufferId, Flow, Phase, Program, Step, When};

use crate::durations::durations;
use crate::{Lap, Machine, Schedule, Turn};

/// The share of the host's time for a launch that is left in inference. It is assumed: all published runs train.
const WITHOUT_AUTOGRAD: f64 = 0.3;

/// Where the time of one step goes, on the busiest stage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    pub step_seconds: f64,
    pub compute_seconds: f64,
    /// The time that the device loses to collectives.
    pub exposed_communication_seconds: f64,
    /// The time in which it waits for the host to issue work.
    pub launch_seconds: f64,
    /// The time in which it waits for other stages.
    pub bubble_seconds: f64,
    /// All collectives, hidden behind compute or not.
    pub communication_seconds: f64,
    /// For each stage, the step less its bubble.
    pub stage_seconds: Vec<f64>,
}

/// What a pass takes, or several.
#[derive(Clone, Copy, Default)]
struct Played {
    lap: Lap,
    compute: f64,
    launch: f64,
    communication: f64,
    /// How long the last microbatch's sums of gradients go on after the pass.
    tail: f64,
}

/// When the device reaches a step, when the step's inputs are there, and when the device goes on.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub reached: f64,
    pub start: f64,
    pub left: f64,
}

/// Hears what is played. `ends` are those of the pass's background steps so far.
pub(crate) trait Watcher {
    fn step(&mut self, _step: &Step, _seconds: f64, _clock: Clock, _ends: &[f64]) {}
    fn pass(&mut self, _first: &Step, _when: When, _ends: &[f64]) {}
    fn lap(&mut self, _turn: Turn, _lap: Lap) {}
}

impl Watcher for () {}

struct Player<'a> {
    machine: &'a Machine<'a>,
    launch_seconds: f64,
    /// For each buffer that a background step of the present pass writes, that step's index among them.
    written_by: IndexVec<BufferId, Option<usize>>,
}

impl Timing {
    pub fn of(program: &Program, flow: &Flow, machine: &Machine) -> Self {
        Self::watched(program, flow, machine, &mut ())
    }

    pub(crate) fn watched(program: &Program, flow: &Flow, machine: &Machine, watcher: &mut impl Watcher) -> Self {
        let schedule = Schedule::of(program);
        let steps: Vec<_> = program.steps.iter().zip(durations(program, flow, machine)).collect();
        let (steps, optimizer) = steps.split_at(steps.partition_point(|(step, _)| step.phase < Phase::Optimizer));
        let launch_seconds = machine.profile.launch_seconds * if flow.job.inference { WITHOUT_AUTOGRAD } else { 1.0 };
        let mut player = Player { machine, launch_seconds, written_by: index_vec![None; program.buffers.len()] };
        // By chunk, by direction, and by whether it is the first forward or the last backward pass.
        let mut passes = vec![[[Played::default(); 2]; 2]; program.chunks as usize];
        let mut gathered = vec![0.0; schedule.stages];
        for pass in steps.chunk_by(|a, b| a.0.pass_order() == b.0.pass_order()) {
            let (chunk, is_backward) = (pass[0].0.chunk as usize, pass[0].0.phase == Phase::Backward);
            let own = &mut passes[chunk][usize::from(is_backward)];
            if program.microbatches > 1 {
                own[0] = player.play(pass, When::Each, watcher);
            }
            own[1] = if is_backward || program.microbatches == 1 || program.stages == 1 {
                player.play(pass, if is_backward { When::Last } else { When::First }, watcher)
            } else {
                // A stage starts the step's gathers for all its chunks at once, or they would delay every later stage.
                let seconds: f64 = pass.iter().filter(|(step, _)| step.when == When::First).map(|own| own.1).sum();
                let gathered = &mut gathered[chunk % schedule.stages];
                *gathered += seconds;
                let lost = if chunk < schedule.stages { 0.0 } else { seconds * machine.profile.interference };
                let lap = Lap { earliest: *gathered, seconds: own[0].lap.seconds + lost, ..own[0].lap };
                Played { lap, communication: own[0].communication + seconds, ..own[0] }
            };
        }
        let played =
            |turn: Turn| &passes[turn.chunk][usize::from(turn.is_backward)][usize::from(schedule.is_special(turn))];

        let (mut totals, mut summed) = (vec![Played::default(); schedule.stages], vec![0.0f64; schedule.stages]);
        let ends = schedule.play(
            |turn| played(turn).lap,
            |turn, end| {
                let (own, stage) = (played(turn), turn.chunk % schedule.stages);
                watcher.lap(turn, own.lap);
                totals[stage].add(own);
                summed[stage] = summed[stage].max(end) + own.tail;
            },
        );
        // The optimizer starts when all gradients are there, since their norm is usually wanted first.
        let mut step_seconds = summed.iter().chain(&ends).copied().fold(0.0, f64::max);
        let mut updates = vec![0.0; schedule.stages];
        for (step, seconds) in optimizer {
            if step.action == Action::Pool {
                step_seconds += seconds;
                totals.iter_mut().for_each(|total| total.add(&Played::exchange(*seconds)));
            } else {
                updates[program.stage_of(step.chunk) as usize] += seconds;
            }
        }
        step_seconds += updates.iter().copied().fold(0.0, f64::max);

        let busy = |stage: usize| totals[stage].lap.seconds + (summed[stage] - ends[stage]).max(0.0) + updates[stage];
        let stage_seconds: Vec<_> = (0..schedule.stages).map(busy).collect();
        let busiest = (0..schedule.stages).max_by(|&a, &b| busy(a).total_cmp(&busy(b))).expect("there is a stage");
        let (total, compute_seconds) = (totals[busiest], totals[busiest].compute + updates[busiest]);
        Self {
            step_seconds,
            compute_seconds,
            exposed_communication_seconds: (busy(busiest) - compute_seconds - total.launch).max(0.0),
            launch_seconds: total.launch,
            bubble_seconds: if schedule.stages > 1 { (step_seconds - busy(busiest)).max(0.0) } else { 0.0 },
            communication_seconds: total.communication,
            stage_seconds,
        }
    }
}

impl Played {
    fn exchange(seconds: f64) -> Self {
        Self { lap: Lap { seconds, ..Lap::default() }, communication: seconds, ..Self::default() }
    }

    fn add(&mut self, other: &Self) {
        self.lap.seconds += other.lap.seconds;
        self.compute += other.compute;
        self.launch += other.launch;
        self.communication += other.communication;
    }
}

impl Player<'_> {
    /// Plays the steps for each microbatch, and those for the one that `when` names. Background collectives on one
    /// level's links queue behind each other, and give way to one that the device is waiting for.
    fn play(&mut self, steps: &[(&Step, f64)], when: When, watcher: &mut impl Watcher) -> Played {
        let (machine, profile) = (self.machine, self.machine.profile);
        let (mut played, mut now, mut host) = (Played::default(), 0.0f64, 0.0f64);
        let (mut links, mut ends) = (FxHashMap::<usize, Vec<usize>>::default(), Vec::<f64>::new());
        for &(step, seconds) in steps.iter().filter(|(step, _)| step.when == When::Each || step.when == when) {
            if host > now {
                (played.launch, now) = (played.launch + host - now, host);
            }
            let reached = now;
            host += if is_launched(step, seconds) { self.launch_seconds } else { 0.0 };
            let written = step.inputs.iter().filter_map(|&input| self.written_by[input]);
            let start = written.map(|end| ends[end]).fold(now, f64::max);
            let mut link =
                exchange_axes(&step.action, machine).map(|axes| links.entry(machine.level(axes)).or_default());
            link.iter_mut().for_each(|queue| queue.retain(|&end| ends[end] > now));
            let is_exchange = link.is_some() || step.action == Action::Send;
            *(if is_exchange { &mut played.communication } else { &mut played.compute }) += seconds;
            if step.action == Action::Send {
                now = start + seconds * profile.interference;
                played.lap.send_seconds += seconds * (1.0 - profile.interference);
            } else if step.background && !profile.overlaps() && step.when == When::Last {
                played.tail += seconds;
            } else if step.background && profile.overlaps() {
                let free = link.as_ref().and_then(|queue| queue.last()).map_or(start, |&last| ends[last]);
                link.into_iter().for_each(|queue| queue.push(ends.len()));
                step.outputs.iter().for_each(|&output| self.written_by[output] = Some(ends.len()));
                ends.push(start.max(free) + seconds);
                now += if is_exchange { 0.0 } else { seconds };
            } else if let Some(queue) = link {
                queue.iter().for_each(|&end| ends[end] += if ends[end] > start { seconds } else { 0.0 });
                now = start + seconds * profile.exchange;
                played.communication += seconds * (profile.exchange - 1.0);
            } else {
                let busy_until =
                    links.values().filter_map(|queue| queue.last()).map(|&last| ends[last]).fold(start, f64::max);
                now = start + seconds + profile.interference * seconds.min(busy_until - start);
            }
            watcher.step(step, seconds, Clock { reached, start, left: now }, &ends);
        }
        watcher.pass(steps[0].0, when, &ends);
        steps.iter().flat_map(|(step, _)| &step.outputs).for_each(|&output| self.written_by[output] = None);
        let end = ends.into_iter().fold(now, f64::max);
        played.lap.seconds = if when == When::Last { now } else { end };
        Played { tail: played.tail + end - played.lap.seconds, ..played }
    }
}

/// Casts and sums ride with the operators around them.
fn is_launched(step: &Step, seconds: f64) -> bool {
    seconds > 0.0 && !matches!(step.action, Action::Cast | Action::Accumulate | Action::Add)
}

pub(crate) fn exchange_axes(action: &Action, machine: &Machine) -> Option<Axes> {
    match *action {
        Action::Tables(step) if step.communicates() => Some(machine.mesh.axes()),
        Action::Move { kind: Move::Exchange(_), axes } | Action::Combine { axes, .. } | Action::Halo { axes, .. } => {
            Some(axes)
        }
        _ => None,
    }
}
