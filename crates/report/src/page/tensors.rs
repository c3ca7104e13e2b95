//! A gallery of the weights, the placed tables and the activations, each kind once.

use std::cmp::Reverse;

use indexmap::IndexMap;
use itertools::Itertools;
use maud::{Markup, html};
use shardwise::{Plan, Shape};

use super::tiles::Tiles;
use crate::fold::pattern;
use crate::tables::tables;
use crate::words::{axes, counted, is_view, short};

/// So many are shown at once, and no more than the second number at all.
const SHOWN: usize = 6;
const MOST: usize = 60;

pub fn section<'a>(plan: &'a Plan, tiles: &mut Tiles<'a>) -> Markup {
    let levels = plan.axis_levels.iter().enumerate().filter(|&(axis, _)| plan.mesh[axis] > 1).chunk_by(|own| own.1);
    let levels =
        levels.into_iter().map(|(level, own)| format!("{} in the {level}", axes(&own.map(|own| own.0).collect_vec())));
    let levels = levels.collect_vec();
    html! {
        p.note {
            "On the left is the tensor in its pieces. On the right are the devices"
            @if plan.pipeline.stages > 1 { " of a stage" }
            ", row by row, each in the colour of the piece that it holds. "
            "Hatching marks a partial sum, and grey a device with nothing. "
            code { "64@0" } " is a size of 64 cut along axis 0 of the mesh " (plan.mesh.iter().join("x"))
            @if !levels.is_empty() { " (" (levels.join(", ")) ")" } "."
            @if plan.pipeline.microbatches > 1 { " Sizes are those of the global batch, not of a microbatch." }
        }
        (gallery("Weights, as stored", weights(plan, tiles)))
        @if let (Some(own), Some(text)) = (&plan.tables, tables(plan)) {
            @let largest = own.placed.iter().sorted_by_key(|own| Reverse(own.rows.saturating_mul(own.columns)));
            (gallery("Placed tables", largest.take(MOST).map(|own| tiles.table(&own.name, own)).collect()))
            pre { (text) }
        }
        (gallery("Activations, as their operators give them", activations(plan, tiles)))
    }
}

fn gallery(title: &str, figures: Vec<Markup>) -> Markup {
    let (first, rest) = figures.split_at(figures.len().min(SHOWN));
    html! {
        @if !first.is_empty() { h3 { (title) } div.figures.gallery { @for figure in first { (figure) } } }
        @if !rest.is_empty() {
            details.rest {
                summary { (counted(rest.len(), "smaller one")) }
                div.figures.gallery { @for figure in rest { (figure) } }
            }
        }
    }
}

fn weights<'a>(plan: &'a Plan, tiles: &mut Tiles<'a>) -> Vec<Markup> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for own in &plan.parameters {
        groups.entry((pattern(&own.name), &own.state)).or_default().push(own);
    }
    let largest = groups.into_values().sorted_by_key(|own| Reverse(u128::from(own[0].elements) * own.len() as u128));
    let title = |first: &str, copies: usize| match copies {
        1 => first.to_owned(),
        _ => format!("{} ×{copies}", pattern(first).into_iter().map(|own| own.unwrap_or("*")).join(".")),
    };
    let figures = largest.take(MOST).map(|own| tiles.tensor(&title(&own[0].name, own.len()), &own[0].state));
    figures.collect()
}

fn activations<'a>(plan: &'a Plan, tiles: &mut Tiles<'a>) -> Vec<Markup> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for own in plan.operators.iter().filter(|own| !is_view(own)) {
        own.outputs.iter().for_each(|layout| groups.entry(layout).or_default().push(short(own)));
    }
    let elements = |layout: &str| {
        plan.stage_mesh().ok().and_then(|mesh| Shape::parse(layout, &mesh)).map_or(0, |own| own.0.elements())
    };
    let largest = groups
        .into_iter()
        .sorted_by_cached_key(|(layout, names)| Reverse(u128::from(elements(layout)) * names.len() as u128));
    let title = |names: Vec<&str>| {
        let names = names.into_iter().unique().collect_vec();
        names.iter().take(2).join(", ") + if names.len() > 2 { " and more" } else { "" }
    };
    largest.take(MOST).map(|(layout, names)| tiles.tensor(&title(names), layout)).collect()
}
