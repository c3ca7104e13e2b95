//! Where the embedding tables are.

use std::cmp::Reverse;

use itertools::Itertools;
use shardwise::plan_file::TablePlan;
use shardwise::{Plan, Spread, TableOptimizer};

use crate::fold::fold;
use crate::table::table;
use crate::units::{bytes, count, seconds};

/// One line for each kind of placement, the largest tables first.
pub fn tables(plan: &Plan) -> Option<String> {
    let tables = plan.tables.as_ref()?;
    let kinds = tables.placed.iter().into_group_map_by(|own| (own.placing.placement, own.placing.cache.is_some()));
    let kinds = kinds.into_values().sorted_by_key(|kind| Reverse(kind.iter().map(|own| (own.rows, &own.name)).max()));
    let heading = ["Tables", "count", "rows", "placement"].map(str::to_owned).to_vec();
    let mut text = table(&[heading].into_iter().chain(kinds.map(|kind| line(&kind))).collect_vec());

    let host = (tables.host_bytes > 0).then(|| format!(", and {} of its host's memory", bytes(tables.host_bytes)));
    let (time, held) = (seconds(tables.seconds), bytes(tables.device_bytes));
    text += &format!("  They take {time} of a step, and {held} on the fullest device{}.\n", host.unwrap_or_default());
    if tables.placed.iter().any(|own| own.trainable) {
        text += match tables.optimizer {
            TableOptimizer::Dense => {
                "  Every row is updated in each step; with --table-optimizer sparse, only those that are read.\n"
            }
            TableOptimizer::Sparse => "  Their gradients are sparse, and only the rows that are read are updated.\n",
            TableOptimizer::Fused => "  The backward pass updates the rows that are read.\n",
            TableOptimizer::RowwiseAdagrad => {
                "  The backward pass updates the rows that are read, by row-wise Adagrad.\n"
            }
        };
    }
    if tables.is_fallback {
        text += "  The optimizer is fused because nothing fits with dense gradients.\n";
        if tables.host_bytes == 0 {
            text += "  If the model fits with --table-optimizer sparse, parallelize runs that plan.\n";
        }
    }
    if tables.needs_torchrec().is_some() {
        text += "  Only TorchRec runs this: shardwise export PLAN --to torchrec.\n";
    }
    Some(text)
}

fn span(values: impl Iterator<Item = u64>, show: impl Fn(u64) -> String) -> String {
    let (least, most) = values.minmax().into_option().unwrap_or_default();
    [show(least), show(most)].iter().dedup().join(" to ")
}

fn line(kind: &[&TablePlan]) -> Vec<String> {
    let names = fold(&kind.iter().map(|own| own.name.strip_suffix(".weight").unwrap_or(&own.name)).collect_vec());
    let devices = span(kind.iter().map(|own| own.placing.blocks.len() as u64), |own| own.to_string());
    let mut placement = match kind[0].placing.placement {
        Spread::Repeated => "repeated".to_owned(),
        Spread::Whole => "whole on one device".to_owned(),
        Spread::Rows => format!("by rows on {devices} devices"),
        Spread::Fields => format!("by field on {devices} devices"),
        Spread::Columns => format!("by columns on {devices} devices"),
    };
    if kind[0].placing.cache.is_some() {
        let thousandths = kind.iter().filter_map(|own| Some((own.placing.cache? * 1e3).round() as u64));
        placement +=
            &format!(", in host memory with {} cached", span(thousandths, |own| format!("{}%", own as f64 / 10.0)));
    }
    vec![
        format!("  {}{}", names[0], if names.len() > 1 { ", ..." } else { "" }),
        kind.len().to_string(),
        span(kind.iter().map(|own| own.rows), |rows| count(rows as f64)),
        placement,
    ]
}
