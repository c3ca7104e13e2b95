//! A plan's microbatches, stages and recomputation.

use itertools::Itertools;
use shardwise::Plan;
use shardwise::plan_file::OperatorPlan;

use crate::table::table;
use crate::units::{bytes, seconds};
use crate::words::place;

/// Of more stages, only the first and the last few are shown.
const MOST_LINES: usize = 8;

/// `None` for one stage and one microbatch with nothing recomputed.
pub fn schedule(plan: &Plan) -> Option<String> {
    let pipeline = &plan.pipeline;
    let order = match pipeline.interleave {
        1 => "1F1B".to_owned(),
        chunks => format!("interleaved 1F1B, {chunks} chunks each"),
    };
    let size = plan.model.samples.unwrap_or(1).div_ceil(pipeline.microbatches);
    let facts = [
        (pipeline.stages > 1).then(|| format!("{} stages ({order})", pipeline.stages)),
        (pipeline.microbatches > 1).then(|| format!("{} microbatches of {size}", pipeline.microbatches)),
        plan.operators
            .iter()
            .any(|own| own.recomputed)
            .then(|| format!("recomputes {}", recomputed(plan.operators.iter()))),
    ];
    Some(facts.into_iter().flatten().join(", ")).filter(|text| !text.is_empty())
}

fn recomputed<'a>(operators: impl Iterator<Item = &'a OperatorPlan> + Clone) -> String {
    let again = operators.clone().filter(|own| own.recomputed);
    let [part, whole] =
        [again.clone().map(|own| own.forward_flops).sum::<u128>(), operators.map(|own| own.forward_flops).sum()];
    match (part, again.count()) {
        (_, 0) => "nothing".to_owned(),
        (0, count) => format!("{count} cheap operators"),
        _ => format!("up to {:.0}% of the forward FLOPs", (100.0 * part as f64 / whole as f64).ceil()),
    }
}

/// `None` for one stage.
pub fn stages(plan: &Plan) -> Option<String> {
    let level = plan.pipeline.level.as_ref()?;
    let all_flops = plan.model.forward_flops.max(1) as f64;
    let row = |(stage, figures): (usize, &shardwise::plan_file::StageFigures)| {
        let own = plan.operators.iter().filter(|own| own.stage as usize == stage);
        let first = own.clone().find(|own| !own.parameters.is_empty()).or(own.clone().next());
        vec![
            format!("  {stage}"),
            first.map_or("", place).to_owned(),
            format!("{:.1}%", 100.0 * own.clone().map(|own| own.forward_flops).sum::<u128>() as f64 / all_flops),
            seconds(figures.busy_seconds),
            bytes(figures.peak_bytes),
            recomputed(own),
        ]
    };
    let mut rows = plan.predicted.stages.iter().enumerate().map(row).collect_vec();
    if rows.len() > MOST_LINES {
        rows.splice(MOST_LINES / 2..rows.len() + 1 - MOST_LINES / 2, [vec!["  ...".to_owned()]]);
    }
    let heading = [&format!("Stages ({level})"), "starts at", "FLOPs", "busy", "peak memory", "recomputes"];
    Some(table(&[vec![heading.map(str::to_owned).to_vec()], rows].concat()))
}
