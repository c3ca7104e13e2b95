//! The model as a tree that folds, with each module's cuts, time and memory.

use std::cmp::Reverse;

use indexmap::IndexMap;
use itertools::Itertools;
use maud::{Markup, html};
use shardwise::Plan;
use shardwise::plan_file::OperatorPlan;

use super::tiles::Tiles;
use super::tree::{Node, tree};
use super::{bar, legend};
use crate::fold::runs;
use crate::played::{Spent, spent};
use crate::units::{bytes, percent, seconds};
use crate::words::{Weights, by_meaning, counted, cutting, is_view, placed_table, places, share};

/// A module with this share of the step starts open, if it has no more than so many children.
const WORTH_OPENING: f64 = 0.12;
const FEW_CHILDREN: usize = 16;
/// These keep the page small for a large model in which nothing repeats. The heaviest are kept.
const MOST_CHILDREN: usize = 120;
const MOST_ROWS: usize = 1200;
const MOST_DRAWN: usize = 400;
const MOST_VARIANTS: usize = 6;

const WAYS_TO_SPEND: [(&str, &str); 3] =
    [("forward", "compute"), ("communication", "exposed communication"), ("host", "waiting for the host")];

struct Writer<'a, 'p> {
    plan: &'p Plan,
    tiles: &'a mut Tiles<'p>,
    weights: Weights<'p>,
    spent: Option<Vec<Spent>>,
    /// The seconds or, without a timeline, the FLOPs of all operators.
    whole: f64,
    rows: usize,
    drawn: usize,
}

pub fn section<'p>(plan: &'p Plan, tiles: &mut Tiles<'p>) -> Markup {
    let mut writer =
        Writer { plan, tiles, weights: Weights::new(plan), spent: spent(plan), whole: 0.0, rows: 0, drawn: 0 };
    writer.whole = writer.weight(&(0..plan.operators.len()).collect_vec());
    let nodes = tree(&plan.operators, |index| writer.matters(index));
    let is_timed = writer.spent.is_some();
    html! {
        p.note {
            "Repeated layers are shown once, with the figures of all of them on one device"
            @if plan.pipeline.stages > 1 { ", as means over the stages" }
            ". Views and masks are left out, since they follow their readers. Open an operator to see its tensors. "
            @if plan.tables.is_some() { "The time of all placed tables goes to the first lookup. " }
            code { "batch/8" } " cuts the batch 8 ways. "
            "A weight under ZeRO is stored cut and gathered once a step, and under FSDP for each use."
        }
        div.tree {
            div.row.head {
                span { "module" } span { "cut" }
                @if is_timed { span.number { "time" } span {} span.number { "weights" } span.number { "activations" } }
                @else { span.number { "FLOPs" } }
            }
            (writer.nodes(&nodes, 0))
        }
        @if is_timed { (legend(WAYS_TO_SPEND.map(|(class, name)| (class, name.into())))) }
    }
}

impl<'p> Writer<'_, 'p> {
    fn sum(&self, operators: &[usize]) -> Option<Spent> {
        self.spent.as_ref().map(|spent| operators.iter().map(|&index| spent[index]).sum())
    }

    fn matters(&self, index: usize) -> bool {
        let own = &self.plan.operators[index];
        match self.sum(&[index]) {
            Some(spent) if spent.seconds() > 0.0 => true,
            _ if is_view(own) => false,
            Some(_) => !own.parameters.is_empty() || self.plan.without_rule.contains(&own.name),
            None => true,
        }
    }

    fn weight(&self, operators: &[usize]) -> f64 {
        let flops = || operators.iter().map(|&index| self.plan.operators[index].forward_flops as f64).sum();
        self.sum(operators).map_or_else(flops, |own| own.seconds())
    }

    fn nodes(&mut self, nodes: &[Node<'p>], depth: usize) -> Markup {
        let room = MOST_CHILDREN.min(MOST_ROWS.saturating_sub(self.rows));
        let by_weight =
            (0..nodes.len()).sorted_by_cached_key(|&at| Reverse(self.weight(&nodes[at].operators).to_bits()));
        let shown = by_weight.take(room).sorted().collect_vec();
        self.rows += shown.len();
        html! {
            @for &at in &shown { (self.node(&nodes[at], depth, nodes.len() == 1)) }
            @if shown.len() < nodes.len() {
                p.note style=(format!("--depth:{depth}")) {
                    "and " (counted(nodes.len() - shown.len(), "lighter one")) ", which the plan file has"
                }
            }
        }
    }

    fn node(&mut self, node: &Node<'p>, depth: usize, is_alone: bool) -> Markup {
        let (is_operator, variants) = (node.children.is_empty(), self.variants(&node.operators));
        let is_heavy =
            self.weight(&node.operators) >= WORTH_OPENING * self.whole && node.children.len() <= FEW_CHILDREN;
        let name = node.name();
        let is_named = name.is_empty() && node.first.scope.is_empty();
        html! {
            details open[!is_operator && (is_alone || is_heavy)] style=(format!("--depth:{depth}")) {
                summary.row {
                    span.name {
                        @if is_operator { (if is_named { &node.first.name } else { &name }) " " em { (node.first.kind) } }
                        @else { b { (name) } }
                        @if node.copies > 1 { " " span.copies { "×" (node.copies) } }
                    }
                    span.cuts { (self.cuts(&variants, is_operator)) }
                    (self.figures(&node.operators))
                }
                @if is_operator { (self.operator(&variants)) } @else { (self.nodes(&node.children, depth + 1)) }
            }
        }
    }

    /// The operators by how they are cut, stored and recomputed. Those with the most work come first.
    fn variants(&self, operators: &[usize]) -> Vec<Vec<&'p OperatorPlan>> {
        let mut variants = IndexMap::<_, Vec<_>>::new();
        for own in operators.iter().sorted().map(|&index| &self.plan.operators[index]) {
            let stored = self.weights.of(own).map(|weight| (&weight.rest, &weight.state)).collect_vec();
            variants.entry((&own.cuts, &own.inputs, own.recomputed, stored)).or_default().push(own);
        }
        let work = |own: &Vec<&OperatorPlan>| {
            let weights = own.iter().filter_map(|own| self.weights.largest(own)).map(|own| u128::from(own.elements));
            Reverse((
                own.iter().map(|own| own.forward_flops).sum::<u128>(),
                weights.sum::<u128>(),
                own[0].cuts.iter().flatten().count(),
                own.len(),
            ))
        };
        variants.into_values().sorted_by_cached_key(work).collect()
    }

    /// A module shows what its heaviest operators do.
    fn cuts(&self, variants: &[Vec<&OperatorPlan>], is_operator: bool) -> Markup {
        let others = match is_operator {
            true => variants.len() - 1,
            false => variants.iter().map(|own| &own[0].cuts).unique().count() - 1,
        };
        html! {
            (self.chips(variants[0][0]))
            @if others > 0 { span.more { "+" (counted(others, "other way")) } }
        }
    }

    fn chips(&self, operator: &OperatorPlan) -> Markup {
        let meanings = by_meaning(&self.plan.mesh, &operator.cuts);
        let class = |meaning: Option<&str>| match meaning {
            Some("batch") => "chip forward",
            Some(_) => "chip communication",
            None => "chip bubble",
        };
        html! {
            @if meanings.is_empty() { span.chip.bubble { "whole" } }
            @for (meaning, _, devices) in meanings { span class=(class(meaning)) { (share(meaning, devices)) } }
            @if placed_table(self.plan, operator).is_some() { span.chip.backward { "placed table" } }
            @for remark in self.weights.remarks(&self.plan.mesh, operator) {
                span class=(if remark == "recomputed" { "chip recompute" } else { "chip backward" }) { (remark) }
            }
        }
    }

    fn figures(&self, operators: &[usize]) -> Markup {
        let size = |own: f64| if own >= 1.0 { bytes(own as u64) } else { String::new() };
        html! {
            @if let Some(own) = self.sum(operators) {
                span.number { @if own.seconds() > 0.0 { (seconds(own.seconds())) } }
                @let parts = [own.compute_seconds, own.exposed_communication_seconds, own.launch_seconds];
                (bar(WAYS_TO_SPEND.map(|way| way.0).into_iter().zip(parts), self.whole))
                span.number { (size(own.weight_bytes)) }
                span.number { (size(own.activation_bytes)) }
            } @else {
                span.number { (percent(self.weight(operators) / self.whole)) }
                (bar([("forward", self.weight(operators))], self.whole))
            }
        }
    }

    fn operator(&mut self, variants: &[Vec<&'p OperatorPlan>]) -> Markup {
        html! {
            div.operator {
                @for members in variants.iter().take(MOST_VARIANTS) { (self.variant(members, variants.len() > 1)) }
                @if variants.len() > MOST_VARIANTS { p.note { "and " (counted(variants.len() - MOST_VARIANTS, "other way")) } }
            }
        }
    }

    fn variant(&mut self, members: &[&'p OperatorPlan], is_one_of_several: bool) -> Markup {
        let (plan, first) = (self.plan, members[0]);
        let stages = members.iter().map(|own| own.stage).collect();
        let role = |side: &str, at: usize, all: usize| if all > 1 { format!("{side} {at}") } else { side.to_owned() };
        self.drawn += 1;
        html! {
            p {
                code { (first.name) }
                @if members.len() > 1 { " and " (members.len() - 1) " more in " (places(members.iter().copied(), 2)) }
                @if plan.pipeline.stages > 1 { ", stage " (runs(&stages).join(",")) }
                ": " (cutting(&plan.mesh, &first.cuts)) " " code { (first.strategy.to_string()) }
                @if is_one_of_several { " " (self.chips(first)) }
            }
            @if self.drawn <= MOST_DRAWN {
                div.figures {
                    @if let Some(table) = placed_table(plan, first) { (self.tiles.table("table", table)) } @else {
                        @for (at, layout) in first.inputs.iter().enumerate().take(8) {
                            (self.tiles.tensor(&role("input", at, first.inputs.len()), layout))
                        }
                    }
                    @for (at, layout) in first.outputs.iter().enumerate().take(4) {
                        (self.tiles.tensor(&role("output", at, first.outputs.len()), layout))
                    }
                    @for weight in self.weights.of(first).filter(|own| own.state != own.used).take(2).collect_vec() {
                        (self.tiles.tensor("weight as stored", &weight.state))
                    }
                }
            }
        }
    }
}
