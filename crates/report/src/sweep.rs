//! How many devices a job needs, and what more of them gain.

use itertools::Itertools;
use shardwise::{Plan, Sizing};

use crate::stages::schedule;
use crate::summary::{accuracy, software, subject};
use crate::table::{plain, table};
use crate::units::{bytes, bytes_at_least, count, days, seconds};

pub fn sweep(sizings: &[Sizing]) -> String {
    let first = sizings.iter().find_map(|own| own.plan.as_ref());
    let figures = first.map_or(Vec::new(), |first| figures(first, first));
    let heading = ["Devices", "peak memory"].into_iter().chain(figures.iter().map(|&(name, _)| name));
    let row = |own: &Sizing| match own.plan.as_ref().zip(first) {
        Some((plan, first)) => {
            let figures = self::figures(plan, first).into_iter().map(|(_, text)| text);
            [own.devices.to_string(), bytes(plan.predicted.peak_bytes)].into_iter().chain(figures).collect()
        }
        None => match own.peak_bytes {
            Some(least) => vec![own.devices.to_string(), bytes_at_least(least), "does not fit".to_owned()],
            None => vec![own.devices.to_string(), "not planned".to_owned()],
        },
    };
    let rows = table(&[heading.map(str::to_owned).collect()].into_iter().chain(sizings.iter().map(row)).collect_vec());
    let refusal = |own: &Sizing| Some(format!("Not planned on {}: {}\n", own.devices, plain(own.refusal.as_ref()?)));
    let rows = rows + &sizings.iter().filter_map(refusal).join("");
    let limit = bytes(sizings.first().map_or(0, |own| own.limit_bytes));
    let Some(plan) = first else {
        return format!("{rows}\nNothing fits in {limit} on each device: try more devices.\n");
    };
    // Where any layout was searched, the weaker claim holds for the table.
    let weakest = sizings.iter().filter_map(|own| own.plan.as_ref()).find(|own| own.recipe.is_none()).unwrap_or(plan);
    let facts = [("Model", subject(plan)), ("Software", software(plan)), ("Accuracy", accuracy(weakest))];
    format!(
        "{}\n{rows}\nThe figures are predictions. The fewest {} devices here that fit in {limit} each are {}; the gain is over those.\n",
        table(&facts.map(|(name, text)| vec![name.to_owned(), text])),
        plain(&plan.cluster.name),
        plan.cluster.devices
    )
}

fn figures(plan: &Plan, first: &Plan) -> Vec<(&'static str, String)> {
    let (predicted, more) = (&plan.predicted, plan.cluster.devices as f64 / first.cluster.devices as f64);
    let gain = first.predicted.step_seconds / predicted.step_seconds;
    let mesh = format!("mesh {}", plan.mesh.iter().join("x"));
    let all = [
        ("step time", Some(seconds(predicted.step_seconds))),
        ("tokens/s", predicted.tokens_per_second.map(count)),
        ("MFU", Some(format!("{:.1}%", 100.0 * predicted.mfu))),
        ("gain", Some(format!("{gain:.2}x of {}x", count(more)))),
        ("days", predicted.run.map(|run| days(run.days))),
        ("cost", predicted.run.and_then(|run| run.cost).map(count)),
        ("plan", Some([mesh].into_iter().chain(schedule(plan)).join(", "))),
    ];
    all.into_iter().filter_map(|(name, text)| Some((name, text?))).collect()
}
