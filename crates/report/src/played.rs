//! The simulated step of a plan, laid out in time and charged to its operators.

use std::iter::Sum;

use itertools::Itertools;
use serde::Serialize;
use shardwise::plan_file::trace::{Activity, Charge, Kind, Lane, Span, Taken, Trace};
use shardwise::{Plan, Schedule};

use crate::units::bytes;
use crate::words::{place, short};

/// A step of more turns than this is not laid out.
const MOST_TURNS: usize = 1 << 21;

pub const NO_TIMELINE: &str = "The plan file has no timeline that can be shown. Plan again to get one.";

pub struct Played<'a> {
    pub plan: &'a Plan,
    pub trace: &'a Trace,
    pub schedule: Schedule,
    /// By stage.
    pub turns: Vec<Vec<Taken>>,
}

/// A span at its time in the step, in seconds.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub start: f64,
    pub end: f64,
    pub operator: usize,
    pub activity: &'a Activity,
}

/// What operators take of one device in a step. In a pipeline it is the mean over the stages.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Spent {
    pub compute_seconds: f64,
    pub exposed_communication_seconds: f64,
    pub launch_seconds: f64,
    /// Their parameters, with gradients and the optimizer's state.
    pub weight_bytes: f64,
    /// Kept for the backward pass.
    pub activation_bytes: f64,
}

impl Spent {
    pub fn seconds(&self) -> f64 {
        self.compute_seconds + self.exposed_communication_seconds + self.launch_seconds
    }

    pub fn bytes(&self) -> f64 {
        self.weight_bytes + self.activation_bytes
    }
}

impl Sum for Spent {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            compute_seconds: a.compute_seconds + b.compute_seconds,
            exposed_communication_seconds: a.exposed_communication_seconds + b.exposed_communication_seconds,
            launch_seconds: a.launch_seconds + b.launch_seconds,
            weight_bytes: a.weight_bytes + b.weight_bytes,
            activation_bytes: a.activation_bytes + b.activation_bytes,
        })
    }
}

/// Every span of a trace, with its activity and how often a stage takes it, on average.
pub fn counted_spans(trace: &Trace, schedule: Schedule) -> impl Iterator<Item = (&Span, &Activity, f64)> {
    let times = [schedule.microbatches as f64 - 1.0, 1.0];
    let in_passes = trace.passes.iter().flatten().flat_map(move |pass| pass.spans.iter().zip(times));
    let lists = in_passes.chain(trace.stages.iter().map(|stage| (&stage.spans, 1.0)));
    lists.flat_map(move |(spans, times)| {
        spans.iter().map(move |span| (span, &trace.activities[span.activity], times / schedule.stages as f64))
    })
}

/// By operator. `None` if the plan file has no timeline.
pub fn spent(plan: &Plan) -> Option<Vec<Spent>> {
    let (trace, stages) = (&plan.timeline.as_ref()?.0, plan.pipeline.stages as f64);
    let held = |&Charge(lasting, kept): &Charge| Spent {
        weight_bytes: lasting as f64 / stages,
        activation_bytes: kept as f64 / stages,
        ..Spent::default()
    };
    let mut spent = trace.charges.iter().map(held).collect_vec();
    for (span, activity, times) in counted_spans(trace, plan.schedule()).filter(|own| own.1.lane == Lane::Device) {
        let own = &mut spent[span.operator];
        let [all, slowed] = [span.length, span.slowed].map(|nanoseconds| nanoseconds as f64 * 1e-9 * times);
        own.exposed_communication_seconds += slowed;
        *match activity.kind {
            Kind::Communication | Kind::Wait => &mut own.exposed_communication_seconds,
            Kind::Host => &mut own.launch_seconds,
            Kind::Forward | Kind::Backward | Kind::Recompute | Kind::Optimizer => &mut own.compute_seconds,
        } += all - slowed;
    }
    Some(spent)
}

pub fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Forward => "forward",
        Kind::Backward => "backward",
        Kind::Recompute => "recompute",
        Kind::Optimizer => "optimizer",
        Kind::Communication => "communication",
        Kind::Wait => "waiting for a collective",
        Kind::Host => "waiting for the host",
    }
}

pub fn direction(taken: &Taken) -> Kind {
    if taken.turn.is_backward { Kind::Backward } else { Kind::Forward }
}

impl<'a> Played<'a> {
    pub fn new(plan: &'a Plan) -> Option<Self> {
        let (trace, schedule) = (&plan.timeline.as_ref()?.0, plan.schedule());
        (2 * trace.passes.len() * schedule.microbatches <= MOST_TURNS).then(|| Self {
            plan,
            trace,
            schedule,
            turns: trace.turns(schedule),
        })
    }

    fn at(&self, origin: f64, spans: &'a [Span]) -> impl ExactSizeIterator<Item = Event<'a>> + Clone + use<'a> {
        let activities = &self.trace.activities;
        spans.iter().map(move |span| {
            let [start, end] = [span.start, span.end()].map(|nanoseconds| origin + nanoseconds as f64 * 1e-9);
            Event { start, end, operator: span.operator, activity: &activities[span.activity] }
        })
    }

    pub fn in_turn(&self, taken: &Taken) -> impl ExactSizeIterator<Item = Event<'a>> + Clone + use<'a> {
        self.at(taken.start, self.trace.spans(self.schedule, taken.turn))
    }

    pub fn outside_turns(&self, stage: usize) -> impl ExactSizeIterator<Item = Event<'a>> + Clone + use<'a> {
        self.at(0.0, &self.trace.stages[stage].spans)
    }

    /// Of all stages and turns.
    pub fn event_count(&self) -> usize {
        self.turns.iter().flatten().map(|taken| self.in_turn(taken).len()).sum()
    }

    /// The device first.
    pub fn lanes(&self) -> Vec<Lane> {
        let used = counted_spans(self.trace, self.schedule).map(|(_, activity, _)| activity.lane);
        used.chain([Lane::Device]).unique().sorted().collect()
    }

    pub fn lane_name(&self, lane: Lane) -> String {
        match lane {
            Lane::Device => "device".to_owned(),
            Lane::Link(level) => {
                format!("{} links", self.plan.cluster.levels.get(level).map_or("outer", |level| &level.name))
            }
            Lane::Sends => "sends".to_owned(),
            Lane::Opening => "first gathers".to_owned(),
        }
    }

    /// What an event is, in a word or two.
    pub fn name(&self, event: &Event) -> String {
        match event.activity {
            Activity { kind: Kind::Wait | Kind::Host, .. } => "wait".to_owned(),
            Activity { name, .. } if !name.is_empty() => name.replace('_', "-"),
            _ => short(&self.plan.operators[event.operator]).to_owned(),
        }
    }

    /// And all the rest of it.
    pub fn detail(&self, event: &Event) -> String {
        let (operator, own) = (&self.plan.operators[event.operator], event.activity);
        let what = match (own.kind, own.group_size) {
            (Kind::Communication, 1) => bytes(own.bytes),
            (Kind::Communication, devices) => format!("{} from each of {devices} devices", bytes(own.bytes)),
            (kind, _) => kind_name(kind).to_owned(),
        };
        format!("{what}, for {} in {}", operator.kind, place(operator))
    }
}
