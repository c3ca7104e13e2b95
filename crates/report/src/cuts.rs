//! The table of what is cut how.

use std::cmp::Reverse;

use indexmap::IndexMap;
use itertools::Itertools;
use shardwise::Plan;
use shardwise::plan_file::{OperatorPlan, ParameterPlan};

use crate::fold::fold;
use crate::table::table;
use crate::words::{Weights, is_view, place, shares, storage};

const MOST_LINES: usize = 14;
/// A mesh of more axes has one column for all of them.
const MOST_COLUMNS: usize = 4;

/// The modules that are cut alike.
#[derive(Default)]
struct Group<'a> {
    names: Vec<&'a str>,
    flops: u128,
    weights: u64,
}

/// One line for each kind of module that has a weight matrix, a contraction or a norm. The rest follow their neighbours.
pub fn cuts(plan: &Plan) -> String {
    let parameters = Weights::new(plan);
    let least_weight = plan.parameters.iter().map(|own| own.elements).max().unwrap_or(0).isqrt() * 8;

    let mut groups = IndexMap::<Vec<String>, Group>::new();
    for operator in plan.operators.iter().filter(|operator| !is_view(operator)) {
        let weight = parameters.largest(operator);
        let weights = weight.map_or(0, |own| own.elements);
        if operator.forward_flops > 0
            || weights > least_weight
            || (weights > 0 && operator.kind.ends_with("Normalization"))
        {
            let group = groups.entry(cells(plan, operator, weight)).or_default();
            group.names.push(place(operator));
            (group.flops, group.weights) =
                (group.flops + operator.forward_flops, group.weights.saturating_add(weights));
        }
    }

    let mut rows = vec![["Cuts".to_owned()].into_iter().chain(heading(plan)).collect_vec()];
    let lines = groups.values().map(|group| fold(&group.names)).collect_vec();
    let quotas = quotas(&groups.values().collect_vec(), &lines);
    for ((cells, lines), &quota) in groups.keys().zip(&lines).zip(&quotas) {
        for (index, line) in lines.iter().take(quota).enumerate() {
            let more = if index + 1 == quota && lines.len() > quota {
                format!(" and {} more", lines.len() - quota)
            } else {
                String::new()
            };
            rows.push([format!("  {line}{more}")].into_iter().chain(cells.iter().cloned()).collect());
        }
    }
    let left_out = quotas.iter().filter(|&&quota| quota == 0).count();
    let mut text = table(&rows);
    if left_out > 0 {
        text += &format!("  ... and {left_out} lighter groups, which the plan file has\n");
    }
    let legend = [
        ("ZeRO", "ZeRO: stored sharded with its optimizer state, and gathered once a step."),
        ("FSDP", "FSDP: stored sharded, and gathered for each use."),
        (
            "to experts",
            "to experts: each device has some tokens and some experts, and all-to-alls take the ones to the others.",
        ),
    ];
    let is_used = |word: &&(&str, &str)| rows.iter().flat_map(|row| &row[1..]).any(|cell| cell.contains(word.0));
    legend.iter().filter(is_used).fold(text, |text, (_, meaning)| text + "  " + meaning + "\n")
}

fn heading(plan: &Plan) -> Vec<String> {
    let axes = plan.mesh.iter().zip(&plan.axis_levels).enumerate();
    match axes.len() {
        ..=MOST_COLUMNS => axes.map(|(axis, (size, level))| format!("axis {axis}: {size} ({level})")).collect(),
        all => vec![format!("over all {all} axes")],
    }
}

fn cells(plan: &Plan, operator: &OperatorPlan, weight: Option<&ParameterPlan>) -> Vec<String> {
    if plan.mesh.len() <= MOST_COLUMNS {
        return (0..plan.mesh.len()).map(|axis| cell(plan, operator, weight, axis)).collect();
    }
    let stored = weight.into_iter().flat_map(|own| storage(&plan.mesh, own));
    vec![[shares(&plan.mesh, &operator.cuts)].into_iter().chain(stored).join(" + ")]
}

fn cell(plan: &Plan, operator: &OperatorPlan, weight: Option<&ParameterPlan>, axis: usize) -> String {
    let cut = operator.cuts[axis].as_deref().unwrap_or(if plan.mesh[axis] == 1 { "whole" } else { "repeated" });
    match weight {
        Some(weight) if weight.released_axes.contains(&axis) => format!("{cut} + FSDP"),
        Some(weight) if weight.gathered_axes.contains(&axis) => format!("{cut} + ZeRO"),
        _ => cut.to_owned(),
    }
}

/// Deals the lines of one screen to the groups in turn, the heaviest first.
fn quotas(groups: &[&Group], lines: &[Vec<String>]) -> Vec<usize> {
    let heaviest_first =
        (0..groups.len()).sorted_by_key(|&group| Reverse((groups[group].flops, groups[group].weights))).collect_vec();
    let turns = (0..MOST_LINES).flat_map(|turn| heaviest_first.iter().filter(move |&&group| turn < lines[group].len()));
    let mut quotas = vec![0; groups.len()];
    turns.take(MOST_LINES).for_each(|&group| quotas[group] += 1);
    quotas
}
