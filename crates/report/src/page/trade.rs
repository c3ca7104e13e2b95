//! Step time against peak memory: the plan, its baselines, and what the solver expects of other limits.

use itertools::Itertools;
use maud::{Markup, html};
use shardwise::{Objective, Plan};

use super::chart::{LEFT, RIGHT, Scale, Unit, chart};
use super::verdict::letter;
use crate::units::{bytes, seconds};

const TOP: f64 = 14.0;
const BOTTOM: f64 = 320.0;
/// The curve is followed until it is this many times as slow as the plan or the slowest baseline.
const REACH: f64 = 1.3;
const RADIUS: f64 = 10.0;

/// Peak bytes and step seconds.
type Point = [f64; 2];

/// The plan's own figures, moved by what the solver's move.
fn estimates(plan: &Plan, own: Point, slowest: f64) -> Vec<Point> {
    let trades = if plan.search.minimised == Objective::Time { plan.trades() } else { Vec::new() };
    let moved =
        trades.iter().map(|trade| [own[0] + trade.extra_bytes as f64, own[1] + trade.extra_objective as f64 * 1e-9]);
    moved.filter(|point| point[0] > 0.0 && point[1] > 0.0 && point[1] <= REACH * slowest).collect()
}

fn scales(points: &[Point], limit: f64) -> [Scale; 2] {
    let range = |side: usize| points.iter().map(|own| own[side]).minmax().into_option().unwrap_or_default();
    let ((least, most), (fastest, slowest)) = (range(0), range(1));
    let most = if limit <= 4.0 * most { most.max(limit) } else { most };
    let is_logarithmic = least > 0.0 && most > 6.0 * least;
    let values = if is_logarithmic { [least / 1.3, most * 1.3] } else { [0.0, most * 1.12] };
    let margin = ((slowest - fastest) * 0.14).max(slowest * 0.04);
    [
        Scale { unit: Unit::Bytes, values, places: [LEFT, RIGHT], is_logarithmic },
        Scale::linear(Unit::Seconds, [(fastest - margin).max(0.0), slowest + margin], [BOTTOM, TOP]),
    ]
}

pub fn section(plan: &Plan) -> Markup {
    let (predicted, limit) = (&plan.predicted, plan.predicted.limit_bytes as f64);
    let own = [predicted.peak_bytes as f64, predicted.step_seconds];
    let baselines = plan.baselines.iter().map(|own| [own.peak_bytes as f64, own.step_seconds]).collect_vec();
    let curve = estimates(plan, own, baselines.iter().map(|own| own[1]).fold(own[1], f64::max));
    let [across, up] = scales(&[&[own][..], &baselines, &curve].concat(), limit);
    let place = |point: &Point| [across.place(point[0]), up.place(point[1])];
    let figures = |point: &Point| format!("{} in {}", seconds(point[1]), bytes(point[0] as u64));

    // A mark that would cover another stands beside its place.
    let mut marks: Vec<Point> = Vec::new();
    let mut mark = |point: &Point, class: &str, sign: char, name: &str| {
        let [x, y] = place(point);
        let is_free = |&at: &f64| marks.iter().all(|own| (own[0] - at).hypot(own[1] - y) >= 2.0 * RADIUS);
        let away = if x > (LEFT + RIGHT) / 2.0 { -RADIUS } else { RADIUS };
        let at = (0..16).map(|step| x + f64::from(step) * away).find(is_free).unwrap_or(x);
        marks.push([at, y]);
        html! {
            g class=(class) {
                title { (name) ": " (figures(point)) }
                @if at != x { path d=(format!("M{x} {y}H{at}")) {} }
                circle cx=(at) cy=(y) r=(RADIUS) {} text x=(at) y=(y) { (sign) }
            }
        }
    };
    let chosen = mark(&own, "point chosen", '★', "this plan");
    let content = html! {
        @if limit <= across.values[1] {
            rect.beyond x=(across.place(limit)) y=(TOP) width=(RIGHT - across.place(limit)) height=(BOTTOM - TOP) {}
            path.limit d=(format!("M{} {TOP}V{BOTTOM}", across.place(limit))) {}
            text.over x=(across.place(limit) + 7.0) y=(TOP + 16.0) { "limit " (bytes(predicted.limit_bytes)) }
        }
        (across.along_bottom(TOP, BOTTOM))
        (up.along_left())
        text.tick x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 40.0) text-anchor="middle" { "peak memory on a device" }
        text.tick transform=(format!("translate(18 {})rotate(-90)", BOTTOM / 2.0)) text-anchor="middle" { "step time" }
        polyline.estimate points=(curve.iter().flat_map(place).join(" ")) {}
        @for point in curve.iter().dedup_by(|a, b| place(b)[0] - place(a)[0] < 2.0 * RADIUS) {
            circle.estimate cx=(place(point)[0]) cy=(place(point)[1]) r="3" { title { "estimate: " (figures(point)) } }
        }
        @for (index, (point, own)) in baselines.iter().zip(&plan.baselines).enumerate() {
            (mark(point, "point", letter(index), &own.recipe))
        }
        (chosen)
    };
    html! {
        p.note {
            "Down and to the left is better. The marks are simulated. "
            @if curve.len() > 1 {
                "The dashed line is not: it is the search's estimate for other limits on this mesh, "
                "with the same stages, microbatches and recomputation. Plan with "
                code { "--memory" } " to simulate one: it is often a little slower."
            }
        }
        ul.legend {
            li { b.mark.chosen { "★" } "this plan" }
            @for (index, own) in plan.baselines.iter().enumerate() { li { b.mark { (letter(index)) } code { (own.recipe) } } }
        }
        (chart("Step time against peak memory", BOTTOM + 48.0, content))
    }
}
