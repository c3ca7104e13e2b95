//! The step over time: all of it, and a short stretch of each pass.

use std::collections::BTreeMap;

use itertools::Itertools;
use maud::{Markup, html};
use shardwise::plan_file::trace::{Kind, Lane, Taken};

use super::chart::{LEFT, RIGHT, Scale, Unit, area, beside, chart, tenths};
use super::legend;
use crate::played::{Event, NO_TIMELINE, Played, counted_spans, direction, kind_name};
use crate::units::seconds;

/// A lane with more blocks than this is drawn as the share of each kind in each column.
const MOST_BLOCKS: usize = 330;
/// All the lanes of a chart together have no more blocks, and no more columns.
const BUDGET: usize = 4000;
const MOST_STAGES: usize = 32;
/// A single stage with more events is drawn by whole passes, as a pipeline is.
const MOST_EVENTS: usize = 400_000;
/// A close look covers so many of the device's events.
const CLOSE_EVENTS: usize = 32;
const CHARACTER_WIDTH: f64 = 6.4;

#[derive(Clone, Copy)]
struct Block<'a> {
    start: f64,
    end: f64,
    kind: Kind,
    subject: Subject<'a>,
}

#[derive(Clone, Copy)]
enum Subject<'a> {
    Event(Event<'a>),
    Microbatch(usize),
    Many,
}

impl<'a> From<Event<'a>> for Block<'a> {
    fn from(event: Event<'a>) -> Self {
        Self { start: event.start, end: event.end, kind: event.activity.kind, subject: Subject::Event(event) }
    }
}

fn class(kind: Kind) -> &'static str {
    match kind {
        Kind::Wait => "wait",
        Kind::Host => "host",
        Kind::Optimizer => "update",
        other => kind_name(other),
    }
}

pub fn section(played: Option<&Played>) -> Markup {
    let Some(played) = played else { return html! { p.note { (NO_TIMELINE) } } };
    let kinds = counted_spans(played.trace, played.schedule).map(|(_, own, _)| own.kind).unique().sorted();
    let is_by_passes = played.turns.len() > 1 || played.event_count() > MOST_EVENTS;
    let lanes = if is_by_passes { stages(played) } else { whole(played) };
    html! {
        p.note {
            @if is_by_passes { "Each block is a microbatch's pass through a stage, and the gaps are the bubble. " }
            @else { "The device's work, and below it the collectives that run in the background. " }
            "Where events are too fine to draw, the height of a colour is its share of the time. "
            code { "shardwise report --trace" } " writes them for Perfetto."
        }
        (legend(kinds.map(|kind| (class(kind), kind_name(kind).to_owned()))))
        (draw(played, "The whole step", [0.0, played.plan.predicted.step_seconds], lanes))
        @for is_backward in [false, true] { (close_look(played, is_backward).unwrap_or_default()) }
    }
}

type Lanes<'a> = Vec<(String, Vec<Block<'a>>)>;

fn by_lane<'a>(played: &Played, events: impl Iterator<Item = Event<'a>>) -> Lanes<'a> {
    let mut lanes = BTreeMap::<Lane, Vec<Block>>::new();
    events.for_each(|event| lanes.entry(event.activity.lane).or_default().push(event.into()));
    lanes.into_iter().map(|(lane, blocks)| (played.lane_name(lane), blocks)).collect()
}

fn whole<'a>(played: &Played<'a>) -> Lanes<'a> {
    by_lane(played, played.turns[0].iter().flat_map(|taken| played.in_turn(taken)).chain(played.outside_turns(0)))
}

fn stages<'a>(played: &Played<'a>) -> Lanes<'a> {
    let (all, shown) = (played.turns.len(), played.turns.len().min(MOST_STAGES));
    let lane = |stage: usize| {
        let pass = |own: &Taken| Block {
            start: own.start,
            end: own.end,
            kind: direction(own),
            subject: Subject::Microbatch(own.turn.microbatch),
        };
        let last = played.outside_turns(stage).filter(|own| own.activity.lane == Lane::Device).collect_vec();
        let last = last.chunk_by(|a, b| a.activity.kind == b.activity.kind).map(|alike| Block {
            end: alike[alike.len() - 1].end,
            subject: Subject::Many,
            ..alike[0].into()
        });
        (format!("stage {stage}"), played.turns[stage].iter().map(pass).chain(last).collect())
    };
    (0..shown).map(|at| lane(at * (all - 1) / (shown - 1).max(1))).collect()
}

/// The middle of a pass in the middle of the model. Backward it is the last microbatch's, which sums the gradients.
fn close_look(played: &Played, is_backward: bool) -> Option<Markup> {
    let (chunk, microbatches) = (played.trace.passes.len() / 2, played.schedule.microbatches);
    let (stage, microbatch) =
        (chunk % played.turns.len(), if is_backward { microbatches - 1 } else { microbatches / 2 });
    let wanted = (chunk, microbatch, is_backward);
    let taken =
        played.turns[stage].iter().find(|own| (own.turn.chunk, own.turn.microbatch, own.turn.is_backward) == wanted)?;
    let device = played.in_turn(taken).filter(|own| own.activity.lane == Lane::Device).collect_vec();
    let first = device.len().saturating_sub(CLOSE_EVENTS) / 2;
    let [start, end] = [device.get(first)?.start, device[(first + CLOSE_EVENTS).min(device.len()) - 1].end];
    let events = played.in_turn(taken).filter(|own| own.end > start && own.start < end);
    let events = events.map(|own| Event { start: own.start - start, end: own.end - start, ..own });
    let place = if played.turns.len() > 1 { format!(" in stage {stage}") } else { String::new() };
    let title = format!(
        "Closer: {} of a {} pass{place}, from {}",
        seconds(end - start),
        kind_name(direction(taken)),
        seconds(start)
    );
    Some(draw(played, &title, [0.0, end - start], by_lane(played, events)))
}

fn draw(played: &Played, title: &str, times: [f64; 2], lanes: Lanes) -> Markup {
    let scale = Scale::linear(Unit::Seconds, times, [LEFT, RIGHT]);
    let (pitch, budget) = ((400 / lanes.len().max(1)).clamp(15, 38) as f64, BUDGET / lanes.len().max(1));
    let (height, bottom) = (pitch - (pitch / 8.0).round(), pitch * lanes.len() as f64);
    let is_exact = |blocks: &[Block]| blocks.len() <= MOST_BLOCKS.min(budget);
    let content = html! {
        (scale.along_bottom(0.0, bottom))
        @for (at, (name, blocks)) in lanes.iter().enumerate() {
            @let top = pitch * at as f64;
            (beside(top + height / 2.0, name))
            rect.lane x=(LEFT) y=(top) width=(RIGHT - LEFT) height=(height) {}
            @if is_exact(blocks) { @for own in blocks { (block(played, own, &scale, top, height)) } }
            @else { (shares(blocks, &scale, top, height, (2 * budget).min(490))) }
        }
    };
    html! { h3 { (title) } (chart(title, bottom + 26.0, content)) }
}

fn block(played: &Played, block: &Block, scale: &Scale, top: f64, height: f64) -> Markup {
    let (x, kind) = (scale.place(block.start), kind_name(block.kind));
    let width = tenths(scale.place(block.end) - x);
    let (label, detail) = match &block.subject {
        Subject::Event(event) => (played.name(event), format!("{}: {}", played.name(event), played.detail(event))),
        Subject::Microbatch(number) => (number.to_string(), format!("{kind} {number}")),
        Subject::Many => (kind.to_owned(), kind.to_owned()),
    };
    html! {
        @if width > 0.0 {
            @let with_gap = if width > 2.0 { tenths(width - 0.7) } else { width };
            rect class=(class(block.kind)) x=(x) y=(top) width=(with_gap) height=(height) {
                title { (detail) ", " (seconds(block.end - block.start)) }
            }
        }
        @if width > CHARACTER_WIDTH * label.chars().count() as f64 + 3.0 {
            text.label x=(tenths(x + width / 2.0)) y=(top + height / 2.0) { (label) }
        }
    }
}

fn shares(blocks: &[Block], scale: &Scale, top: f64, height: f64, columns: usize) -> Markup {
    let mut kinds = BTreeMap::<Kind, Vec<f64>>::new();
    for block in blocks {
        let [start, end] = [block.start, block.end].map(|own| scale.share(own) * columns as f64);
        let own = kinds.entry(block.kind).or_insert_with(|| vec![0.0; columns]);
        for (column, share) in own.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            *share += end.min(column as f64 + 1.0) - start.max(column as f64);
        }
    }
    let mut stacked = vec![0.0; columns];
    let layer = |(kind, own): (Kind, Vec<f64>)| {
        stacked.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
        area(class(kind), top + height, stacked.iter().map(|share| top + height * (1.0 - share.min(1.0))))
    };
    let layers = kinds.into_iter().map(layer).collect_vec();
    html! { @for layer in layers.iter().rev() { (layer) } }
}
