//! A device's memory over the step, by kind.

use itertools::Itertools;
use maud::{Markup, html};
use shardwise::{Memory, Plan};

use super::chart::{LEFT, RIGHT, Scale, Unit, area, chart};
use super::{bar, legend};
use crate::played::{NO_TIMELINE, Played};
use crate::units::{bytes, memory_by_kind, seconds};

const COLUMNS: usize = 490;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 270.0;
/// The limit is drawn if it is no more than this many times the peak.
const REACH: f64 = 2.5;
const MOST_STAGES: usize = 32;

pub fn section(plan: &Plan, played: Option<&Played>) -> Markup {
    let stages = &plan.predicted.stages;
    let fullest =
        stages.iter().rev().position_max_by_key(|own| own.peak_bytes).map_or(0, |back| stages.len() - 1 - back);
    html! {
        p.note {
            @if stages.len() > 1 { "A device of stage " (fullest) ", which holds the most. " }
            "At the peak: " (memory_by_kind(&plan.predicted.memory)) ". "
            @if played.is_none() { (NO_TIMELINE) }
        }
        @if let Some(played) = played { (over_time(played, fullest)) }
        @if stages.len() > 1 { (by_stage(plan)) }
    }
}

/// Each column has the moment in it at which the most is held.
fn columns(played: &Played, stage: usize, time: &Scale) -> Vec<Memory> {
    let mut columns = vec![Memory::default(); COLUMNS];
    let column = |seconds: f64| ((time.share(seconds) * COLUMNS as f64) as usize).min(COLUMNS - 1);
    let levels = played.trace.memory(stage, &played.turns[stage]).chain([(f64::INFINITY, Memory::default())]);
    for ((start, memory), (end, _)) in levels.tuple_windows() {
        for own in columns.iter_mut().take(column(end) + 1).skip(column(start)) {
            *own = std::cmp::max_by_key(*own, memory, Memory::total);
        }
    }
    columns
}

fn over_time(played: &Played, stage: usize) -> Markup {
    let predicted = &played.plan.predicted;
    let time = Scale::linear(Unit::Seconds, [0.0, predicted.step_seconds], [LEFT, RIGHT]);
    let columns = columns(played, stage, &time);
    let (peak, limit) = (predicted.peak_bytes as f64, predicted.limit_bytes as f64);
    let shows_limit = limit <= REACH * peak;
    let size =
        Scale::linear(Unit::Bytes, [0.0, 1.04 * if shows_limit { limit.max(peak) } else { peak }], [BOTTOM, TOP]);
    let kinds =
        Memory::KINDS.into_iter().enumerate().filter(|&(at, _)| columns.iter().any(|own| own.by_kind()[at] > 0));
    let up_to = |kind: usize, own: &Memory| own.by_kind()[..=kind].iter().map(|&own| own as f64).sum();
    let highest = columns.iter().map(Memory::total).position_min_by_key(|&own| std::cmp::Reverse(own)).unwrap_or(0);
    let (x, y) = (time.place(predicted.step_seconds * (highest as f64 + 0.5) / COLUMNS as f64), size.place(peak));
    let content = html! {
        (time.along_bottom(BOTTOM, BOTTOM))
        (size.along_left())
        @for (at, kind) in kinds.clone().rev() { (area(kind, BOTTOM, columns.iter().map(|own| size.place(up_to(at, own))))) }
        @if shows_limit {
            path.limit d=(format!("M{LEFT} {}H{RIGHT}", size.place(limit))) {}
            @let (edge, anchor) = if x > 800.0 { (LEFT, "start") } else { (RIGHT, "end") };
            text.over x=(edge) y=(size.place(limit) - 7.0) text-anchor=(anchor) { "limit " (bytes(predicted.limit_bytes)) }
        }
        circle.peak cx=(x) cy=(y) r="3.5" {}
        text.strong x=(x.clamp(LEFT + 50.0, RIGHT - 50.0)) y=(y - 10.0) text-anchor="middle" {
            "peak " (bytes(predicted.peak_bytes))
        }
    };
    html! {
        (legend(kinds.map(|(_, kind)| (kind, kind.to_owned()))))
        (chart("Memory over the step", BOTTOM + 26.0, content))
    }
}

fn by_stage(plan: &Plan) -> Markup {
    let predicted = &plan.predicted;
    let room = predicted.stages.iter().map(|own| own.peak_bytes).max().unwrap_or(0) as f64;
    let stages = predicted.stages.iter().enumerate().step_by(predicted.stages.len().div_ceil(MOST_STAGES));
    html! {
        details.rest open[predicted.stages.len() <= 8] {
            summary { "Each stage" }
            table.stages {
                tr { th { "stage" } th.number { "peak" } th {} th.number { "busy" } th {} }
                @for (stage, own) in stages {
                    tr {
                        td { (stage) }
                        td.number { (bytes(own.peak_bytes)) }
                        td.drawn { (bar([("activations", own.peak_bytes as f64)], room)) }
                        td.number { (seconds(own.busy_seconds)) }
                        td.drawn { (bar([("forward", own.busy_seconds)], predicted.step_seconds)) }
                    }
                }
            }
        }
    }
}
