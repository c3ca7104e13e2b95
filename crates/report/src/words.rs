//! Operators, their cuts and their weights in words that stay short on a mesh of many axes.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use itertools::Itertools;
use shardwise::Plan;
use shardwise::plan_file::{OperatorPlan, ParameterPlan, TablePlan};

use crate::fold::{fold, runs};

/// An operator as users know it: by its module, if it has one.
pub fn place(operator: &OperatorPlan) -> &str {
    if operator.scope.is_empty() { &operator.name } else { &operator.scope }
}

/// The last word of its module if it reads that module's weight, and else its kind.
pub fn short(operator: &OperatorPlan) -> &str {
    let mut words = operator.scope.rsplit(['.', '/']).filter(|_| !operator.parameters.is_empty());
    words.find(|own| own.contains(char::is_alphabetic)).unwrap_or(&operator.kind)
}

/// The places of some operators on one line.
pub fn places<'a>(operators: impl IntoIterator<Item = &'a OperatorPlan>, most: usize) -> String {
    let lines = fold(&operators.into_iter().map(place).collect_vec());
    let more = if lines.len() > most { format!(" and {} more", lines.len() - most) } else { String::new() };
    lines.iter().take(most).join(", ") + &more
}

pub fn is_view(operator: &OperatorPlan) -> bool {
    matches!(operator.kind.as_str(), "Transpose" | "Reshape")
}

/// The one that an operator looks up.
pub fn placed_table<'a>(plan: &'a Plan, operator: &OperatorPlan) -> Option<&'a TablePlan> {
    plan.tables.as_ref()?.placed.iter().find(|table| operator.parameters.contains(&table.name))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `axis 1`, or `axes 0-2,4`.
pub fn axes(axes: &[usize]) -> String {
    let numbers: BTreeSet<u32> = axes.iter().map(|&axis| axis as u32).collect();
    format!("{} {}", if axes.len() == 1 { "axis" } else { "axes" }, runs(&numbers).join(","))
}

fn pieces(mesh: &[u64], axes: &[usize]) -> u64 {
    axes.iter().unique().map(|&axis| mesh[axis]).product()
}

/// What is cut, with the axes that cut it and their devices. The axes that repeat the work come last, with no name.
pub fn by_meaning<'a>(mesh: &[u64], cuts: &'a [Option<String>]) -> Vec<(Option<&'a str>, Vec<usize>, u64)> {
    let mut meanings = IndexMap::<_, Vec<usize>>::new();
    for (axis, cut) in cuts.iter().enumerate().filter(|&(axis, _)| mesh[axis] > 1) {
        meanings.entry(cut.as_deref()).or_default().push(axis);
    }
    let sized = meanings.into_iter().map(|(meaning, axes)| (meaning, axes.clone(), pieces(mesh, &axes)));
    sized.sorted_by_key(|own| own.0.is_none()).collect()
}

/// `batch/8`, or `repeated x8`.
pub fn share(meaning: Option<&str>, devices: u64) -> String {
    meaning.map_or(format!("repeated x{devices}"), |meaning| format!("{meaning}/{devices}"))
}

/// `batch/8, heads/4`, whichever axes those are.
pub fn shares(mesh: &[u64], cuts: &[Option<String>]) -> String {
    let words = by_meaning(mesh, cuts).into_iter().sorted_by_key(|own| (own.0.is_none(), own.0));
    or_whole(words.map(|(meaning, _, devices)| share(meaning, devices)).join(", "))
}

/// `batch/8 (axes 0-2), heads/4 (axis 3)`. The axes are named only where they do different things.
pub fn cutting(mesh: &[u64], cuts: &[Option<String>]) -> String {
    let meanings = by_meaning(mesh, cuts);
    if meanings.len() < 2 {
        return shares(mesh, cuts);
    }
    meanings.iter().map(|(meaning, own, devices)| format!("{} ({})", share(*meaning, *devices), axes(own))).join(", ")
}

fn or_whole(words: String) -> String {
    if words.is_empty() { "whole".to_owned() } else { words }
}

/// `ZeRO/2` and `FSDP/8`, as far as a weight is stored so.
pub fn storage(mesh: &[u64], weight: &ParameterPlan) -> Vec<String> {
    let once = weight.gathered_axes.iter().copied().filter(|axis| !weight.released_axes.contains(axis)).collect_vec();
    let ways = [("ZeRO", pieces(mesh, &once)), ("FSDP", pieces(mesh, &weight.released_axes))];
    ways.into_iter().filter(|&(_, pieces)| pieces > 1).map(|(name, pieces)| format!("{name}/{pieces}")).collect()
}

/// A plan's parameters by name.
pub struct Weights<'a>(HashMap<&'a str, &'a ParameterPlan>);

impl<'a> Weights<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self(plan.parameters.iter().map(|own| (own.name.as_str(), own)).collect())
    }

    pub fn of(&self, operator: &OperatorPlan) -> impl Iterator<Item = &'a ParameterPlan> {
        operator.parameters.iter().filter_map(|name| self.0.get(name.as_str()).copied())
    }

    pub fn largest(&self, operator: &OperatorPlan) -> Option<&'a ParameterPlan> {
        self.of(operator).max_by_key(|own| own.elements)
    }

    /// How its largest weight is stored, and whether it is recomputed.
    pub fn remarks(&self, mesh: &[u64], operator: &OperatorPlan) -> Vec<String> {
        let stored = self.largest(operator).map(|weight| storage(mesh, weight)).unwrap_or_default();
        stored.into_iter().chain(operator.recomputed.then(|| "recomputed".to_owned())).collect()
    }
}
