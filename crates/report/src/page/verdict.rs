//! The predicted step and peak, against the baselines.

use maud::{Markup, html};
use shardwise::{Memory, Plan};

use super::{bar, legend};
use crate::stages::schedule;
use crate::summary::{mesh, notes, particulars, rates, standing};
use crate::units::{bytes, percent, seconds};

/// What stands for a baseline in the charts.
pub fn letter(baseline: usize) -> char {
    char::from(b'A' + (baseline % 26) as u8)
}

pub fn section(plan: &Plan) -> Markup {
    let predicted = &plan.predicted;
    let times = [
        ("forward", "compute", predicted.compute_seconds),
        ("communication", "exposed communication", predicted.exposed_communication_seconds),
        ("bubble", "bubble", predicted.bubble_seconds),
        ("host", "waiting for the host", predicted.launch_seconds),
    ];
    let times = times.into_iter().filter(|own| own.2 > predicted.step_seconds / 1000.0);
    let kinds = Memory::KINDS.into_iter().zip(predicted.memory.by_kind()).filter(|own| own.1 > 0);
    html! {
        p.lead { (sentence(plan)) }
        div.cards {
            div.card {
                h3 { "Predicted step" }
                p.figure {
                    (seconds(predicted.step_seconds))
                    @if predicted.floor_seconds > 0.0 {
                        small title="If compute alone took time and were shared evenly" {
                            "floor " (seconds(predicted.floor_seconds))
                        }
                    }
                }
                (bar(times.clone().map(|(class, _, own)| (class, own)), predicted.step_seconds))
                (legend(times.map(|(class, name, own)| (class, format!("{name} {}", seconds(own))))))
            }
            div.card {
                h3 { "Peak memory on a device" }
                p.figure { (bytes(predicted.peak_bytes)) small { "of " (bytes(predicted.limit_bytes)) } }
                (bar(kinds.clone().map(|(kind, own)| (kind, own as f64)), room(plan)))
                (legend(kinds.map(|(kind, own)| (kind, format!("{kind} {}", bytes(own))))))
            }
            div.card {
                h3 title="Model FLOPs utilisation" { "MFU" }
                p.figure { (percent(predicted.mfu)) }
                (bar([("backward", predicted.mfu)], 1.0))
                ul.legend { @for rate in rates(predicted) { li { (rate) } } }
            }
        }
        @if !plan.baselines.is_empty() { (baselines(plan)) }
        dl {
            dt { "mesh" } dd { (mesh(plan)) }
            @if let Some(text) = schedule(plan) { dt { "step" } dd { (text) } }
            @if !plan.pins.is_empty() { dt { "pins" } dd { code { (plan.pins.join("  ")) } } }
            @for (label, text) in particulars(plan) { dt { (label) } dd { (text) } }
            @if plan.mindspore.is_some() {
                dt { "MindSpore" } dd { @for line in plan.settings() { div { code { (line) } } } }
            }
            dt { "search" } dd { @for line in notes(plan).lines() { div { (line) } } }
        }
    }
}

/// The limit, unless there is as good as none.
fn room(plan: &Plan) -> f64 {
    let (limit, peak) = (plan.predicted.limit_bytes, plan.predicted.peak_bytes);
    if limit < u64::MAX { limit.max(peak) as f64 } else { peak as f64 }
}

fn sentence(plan: &Plan) -> String {
    let predicted = &plan.predicted;
    let fits = if predicted.peak_bytes <= predicted.limit_bytes { "fits" } else { "does not fit" };
    let fitting = plan.baselines.iter().filter(|own| own.fits);
    let against = match fitting.min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds)) {
        None if plan.baselines.is_empty() => String::new(),
        None => " No baseline fits.".to_owned(),
        Some(best) => match best.step_seconds / predicted.step_seconds - 1.0 {
            more if more >= 0.005 => format!(" The best baseline that fits takes {} longer.", percent(more)),
            less if less <= -0.005 => format!(" The baseline {} fits and takes {} less.", best.recipe, percent(-less)),
            _ => format!(" The baseline {} is as fast.", best.recipe),
        },
    };
    format!("This plan {fits} in memory, and is predicted to take {} a step.{against}", seconds(predicted.step_seconds))
}

fn baselines(plan: &Plan) -> Markup {
    let predicted = &plan.predicted;
    let longest = plan.baselines.iter().map(|own| own.step_seconds).fold(predicted.step_seconds, f64::max);
    let cells = |class: &str, step_seconds: f64, peak_bytes: u64| {
        let fullness = if peak_bytes > predicted.limit_bytes { "wait" } else { class };
        html! {
            td.number { (seconds(step_seconds)) } td.drawn { (bar([(class, step_seconds)], longest)) }
            td.number { (bytes(peak_bytes)) } td.drawn { (bar([(fullness, peak_bytes as f64)], room(plan))) }
        }
    };
    html! {
        table {
            tr { th { "Against the baselines" } th.number { "step" } th {} th.number { "peak" } th {} th {} }
            tr.own {
                td { b.mark.chosen { "★" } "this plan" }
                (cells("forward", predicted.step_seconds, predicted.peak_bytes))
                td {}
            }
            @for (index, own) in plan.baselines.iter().enumerate() {
                tr {
                    td { b.mark { (letter(index)) } code { (own.recipe) } }
                    (cells("bubble", own.step_seconds, own.peak_bytes))
                    td.over[!own.fits] { (standing(plan, own)) }
                }
            }
        }
    }
}
