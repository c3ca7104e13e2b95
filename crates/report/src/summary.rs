//! A plan on one screen.

use std::collections::BTreeMap;

use itertools::Itertools;
use shardwise::plan_file::{Baseline, Conflict, ConflictKind, Prediction};
use shardwise::{Method, Optimizer, Plan, Precision, Recipe, Software, Target};

use crate::cuts::cuts;
use crate::stages::{schedule, stages};
use crate::table::{plain, row, table};
use crate::tables::tables;
use crate::units::{bytes, count, days, memory_by_kind, seconds};

pub fn summary(plan: &Plan) -> String {
    let sections = [
        Some(heading(plan)),
        Some(prediction(plan)),
        stages(plan),
        Some(cuts(plan)),
        tables(plan),
        (!plan.baselines.is_empty()).then(|| baselines(plan)),
        needs(plan),
        Some(notes(plan)),
    ];
    sections.into_iter().flatten().join("\n")
}

fn needs(plan: &Plan) -> Option<String> {
    let remarks = plan.differences(Target::MindSpore).into_iter().map(|own| format!("# {own}."));
    let lines = plan.settings().into_iter().chain(remarks).map(|line| format!("  {}\n", plain(&line)));
    plan.mindspore.as_ref().map(|_| format!("MindSpore needs, beside the exported strategies\n{}", lines.format("")))
}

pub(crate) fn subject(plan: &Plan) -> String {
    let (model, job) = (&plan.model, plan.job);
    let mut facts = vec![format!("{} parameters", count(model.parameters as f64))];
    if !job.inference && model.trainable_parameters != model.parameters {
        facts.push(format!("{} trained", count(model.trainable_parameters as f64)));
    }
    facts.extend(model.sizes.iter().map(|(name, size)| format!("{name}={size}")));
    format!("{}: {}", model.name, facts.join(", "))
}

pub(crate) fn job(plan: &Plan) -> String {
    let job = plan.job;
    let precision = match job.precision {
        Precision::Bf16 => "bf16",
        Precision::Fp32 => "fp32",
    };
    let work = match job.optimizer {
        _ if job.inference => "inference",
        Optimizer::Adam => "training with Adam",
        Optimizer::Sgd => "training with SGD",
        Optimizer::Adagrad => "training with Adagrad",
    };
    format!("{work} in {precision} on {} x {}", plan.cluster.devices, plan.cluster.name)
}

pub(crate) fn mesh(plan: &Plan) -> String {
    let recipe = plan.recipe.as_ref().map_or(String::new(), |recipe| format!(", recipe {recipe}"));
    let each = if plan.pipeline.stages > 1 { " in each stage" } else { "" };
    format!("{}{each}{recipe}", plan.mesh.iter().join("x"))
}

fn heading(plan: &Plan) -> String {
    let mut rows = vec![row(["Model", &subject(plan)]), row(["Job", &job(plan)]), row(["Mesh", &mesh(plan)])];
    rows.extend(schedule(plan).map(|text| vec!["Step".into(), text]));
    table(&rows)
}

pub(crate) fn rates(predicted: &Prediction) -> impl Iterator<Item = String> {
    let rates = [(predicted.tokens_per_second, "tokens"), (predicted.samples_per_second, "samples")];
    rates.into_iter().filter_map(|(rate, unit)| Some(format!("{} {unit}/s", count(rate?))))
}

pub(crate) fn peak(predicted: &Prediction) -> String {
    format!("{} of {} on each device", bytes(predicted.peak_bytes), bytes(predicted.limit_bytes))
}

pub(crate) fn step(predicted: &Prediction) -> String {
    let waits = [(predicted.bubble_seconds, "bubble"), (predicted.launch_seconds, "waiting for the host")];
    let waits = waits.into_iter().filter(|&(own, _)| own > predicted.step_seconds / 200.0);
    format!(
        "{} = {} compute + {} exposed communication (of {} in all){}",
        seconds(predicted.step_seconds),
        seconds(predicted.compute_seconds),
        seconds(predicted.exposed_communication_seconds),
        seconds(predicted.communication_seconds),
        waits.map(|(own, what)| format!(" + {} {what}", seconds(own))).join("")
    )
}

fn prediction(plan: &Plan) -> String {
    let predicted = &plan.predicted;
    let rows = [
        ("step time", step(predicted)),
        ("floor", format!("{} if compute alone took time and were shared evenly", seconds(predicted.floor_seconds))),
        ("throughput", rates(predicted).chain([format!("MFU {:.1}%", 100.0 * predicted.mfu)]).join(", ")),
        ("peak memory", peak(predicted)),
        ("", memory_by_kind(&predicted.memory)),
    ];
    let rows = rows.into_iter().chain(particulars(plan)).map(|(label, text)| vec![format!("  {label}"), text]);
    "Predicted\n".to_owned() + &table(&rows.collect_vec())
}

/// What a prediction counts and assumes, each with its label.
pub(crate) fn particulars(plan: &Plan) -> impl Iterator<Item = (&'static str, String)> {
    let usual = [("collectives", collectives(plan)), ("software", software(plan)), ("accuracy", accuracy(plan))];
    let imbalance = plan.model.imbalance.map(|factor| {
        (
            "imbalance",
            format!("where experts are cut, the busiest device is taken to get {factor}x its share of the tokens"),
        )
    });
    let run = plan.predicted.run.map(|run| {
        let cost = run.cost.map_or(String::new(), |cost| format!(", costing {}", count(cost)));
        (
            "whole run",
            format!(
                "{} tokens in {} days, {} device-hours{cost}",
                count(run.tokens),
                days(run.days),
                count(run.device_hours)
            ),
        )
    });
    usual.into_iter().chain(imbalance).chain(run)
}

pub(crate) fn software(plan: &Plan) -> String {
    let reach = match plan.job.software {
        _ if plan.mindspore.is_some() => "in place of MindSpore's graph mode, to which nothing was fitted",
        Software::TorchEager => "whose kernels parallelize runs (it has not been timed on a GPU)",
        Software::TorchCompile => "which parallelize(compile=True) uses (it has not been timed on a GPU)",
        _ => "whose kernels parallelize does not have, so it will not reach this",
    };
    format!("{}, {reach}", plan.job.software.name())
}

pub(crate) fn accuracy(plan: &Plan) -> String {
    plan.predicted.validation.map_or("unvalidated: no published run is of this kind of job".to_owned(), |own| {
        let searched = if plan.recipe.is_none() { "; searched layouts are unvalidated" } else { "" };
        format!(
            "mean error {:.1}% on {} published runs of dense decoders in recipes{searched}",
            100.0 * own.mean_error,
            own.runs
        )
    })
}

/// The whole tensors that one device's collectives carry in a step, by kind. In a pipeline, a device of the first stage.
pub(crate) fn carried(plan: &Plan) -> BTreeMap<String, u64> {
    let exchanges = plan.routes.iter().filter(|hop| hop.stage == 0 && !matches!(hop.kind.as_str(), "slice" | "zero"));
    let mut carried = BTreeMap::<_, u64>::new();
    for hop in exchanges {
        let pieces = if hop.kind == "all_gather" { hop.group_size } else { 1 };
        let total = carried.entry(hop.kind.replace('_', "-")).or_default();
        *total = total.saturating_add(hop.bytes.saturating_mul(hop.times).saturating_mul(pieces));
    }
    carried
}

fn collectives(plan: &Plan) -> String {
    let text = carried(plan).into_iter().map(|(kind, total)| format!("{kind} {}", bytes(total))).join(", ");
    if text.is_empty() { "none".to_owned() } else { text }
}

/// How a baseline compares with the plan.
pub(crate) fn standing(plan: &Plan, baseline: &Baseline) -> String {
    let ratio = baseline.step_seconds / plan.predicted.step_seconds;
    let verdict = match baseline.fits {
        false => "does not fit".to_owned(),
        true if ratio.is_nan() || (ratio - 1.0).abs() < 0.005 => "as fast".to_owned(),
        true => format!("{ratio:.2}x this plan's time"),
    };
    let replicas = baseline.recipe.parse().map_or(1, |recipe: Recipe| recipe.dp.saturating_mul(recipe.fsdp));
    let is_idle = plan.model.samples.is_some_and(|samples| samples < replicas);
    verdict + if is_idle { " (more replicas than samples)" } else { "" }
}

fn baselines(plan: &Plan) -> String {
    let line = |own: &Baseline| {
        row([&format!("  {}", own.recipe), &seconds(own.step_seconds), &bytes(own.peak_bytes), &standing(plan, own)])
    };
    let heading = row(["Baselines", "step time", "peak memory"]);
    table(&[heading].into_iter().chain(plan.baselines.iter().map(line)).collect_vec())
}

fn conflict(Conflict { kind, pins: [first, second], operators }: &Conflict) -> String {
    let more = if operators.len() > 1 { format!(" and {} more", operators.len() - 1) } else { String::new() };
    let place = operators.iter().take(1).join("") + &more;
    let outcome = match kind {
        ConflictKind::Overruled => format!("both match {place}, and the second holds"),
        ConflictKind::Redistributed => format!("the output of {place} is redistributed between them"),
    };
    format!("The pins {first} and {second} conflict: {outcome}.")
}

pub(crate) fn notes(plan: &Plan) -> String {
    let search = &plan.search;
    let gap = search.objective.saturating_sub(search.lower_bound) as f64 / search.lower_bound.max(1) as f64;
    let (how, within) = match search.method {
        Method::Exact => ("", "on this mesh"),
        Method::Recursive => (" recursively", "on this mesh"),
        Method::Propagate => (" by propagating the pins", "for propagation on this mesh"),
    };
    let within = match search.method {
        _ if plan.mindspore.is_none() => within,
        Method::Propagate => "for propagation",
        _ => "with these settings",
    };
    let within = if plan.recipe.is_some() { "for this recipe" } else { within };
    let quality = match gap {
        0.0 => format!("its objective is the least possible {within}"),
        _ if search.lower_bound == 0 => "it is the leanest plan found, and nothing is known of faster ones".to_owned(),
        _ => format!("its objective is within {:.2}% of the least possible {within}", (1e4 * gap).ceil() / 100.0),
    };
    let time = seconds(search.seconds);
    let searched = format!(
        "Searched {}{how} in {time}",
        match search.meshes {
            _ if plan.mindspore.is_some() => "MindSpore's strategies".to_owned(),
            1 => "1 mesh".to_owned(),
            meshes => format!("{meshes} meshes"),
        }
    );
    let mut text = match plan.recipe {
        Some(_) if search.meshes == 0 && plan.tables.is_some() => {
            format!("Placed the tables in {time}; the rest is priced as {}.\n", plan.recipe.iter().join(""))
        }
        Some(_) if search.meshes == 0 => format!("Priced in {time}; {quality}.\n"),
        Some(_) if plan.tables.is_some() => {
            format!("{searched}; besides the tables, nothing simulates faster than {}.\n", plan.recipe.iter().join(""))
        }
        Some(_) => format!("{searched}, and found nothing that simulates faster than this baseline.\n"),
        None => format!("{searched}; {quality}.\n"),
    };
    if let Some(own) = &search.unsqueezed {
        text += "To fit, it gathers more often or cuts otherwise within the recipe. ";
        text += &format!(
            "With memory to spare it takes {} and needs {}.\n",
            seconds(own.step_seconds),
            bytes(own.peak_bytes)
        );
    }
    text.extend(search.conflicts.iter().map(|own| plain(&conflict(own)) + "\n"));
    if !plan.without_rule.is_empty() {
        let lacking = plan.operators.iter().filter(|operator| plan.without_rule.contains(&operator.name));
        let kinds = lacking.into_group_map_by(|operator| &operator.kind).into_iter().sorted_by_key(|(kind, _)| *kind);
        let mut kinds = kinds.map(|(kind, operators)| match operators.len() {
            1 => format!("{kind} ({})", operators[0].name),
            count => format!("{kind} ({} and {} more)", operators[0].name, count - 1),
        });
        text += &plain(&format!(
            "No rule, so repeated on whole inputs with their FLOPs not counted: {}.",
            kinds.join(", ")
        ));
        text += "\n";
    }
    text
}
