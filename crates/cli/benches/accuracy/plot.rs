//! Predicted against measured step times, on logarithmic axes.

use itertools::Itertools;

use crate::Point;

const SIDE: f64 = 440.0;
const MARGIN: f64 = 56.0;
/// Seconds, at the two ends of both axes.
const RANGE: [f64; 2] = [0.2, 400.0];
/// Okabe and Ito's, which people with any colour vision tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000"];

fn place(measured: f64, predicted: f64) -> (f64, f64) {
    let along = |seconds: f64| SIDE * (seconds / RANGE[0]).ln() / (RANGE[1] / RANGE[0]).ln();
    (MARGIN + along(measured), MARGIN / 2.0 + SIDE - along(predicted))
}

pub fn svg(points: &[Point]) -> String {
    let line = |(x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str| {
        format!(r#"<path d="M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}" stroke="{colour}"/>"#)
    };
    let text = |(x, y): (f64, f64), anchor: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
    };
    let dot = |(x, y): (f64, f64), colour: &str| {
        format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}" opacity=".7"/>"#)
    };
    let [low, high] = RANGE;
    let mut shapes = Vec::new();
    for tick in [0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0] {
        let ((x, bottom), (left, y), label) = (place(tick, low), place(low, tick), tick.to_string());
        shapes.extend([line((x, bottom), place(tick, high), "#eee"), line((left, y), place(high, tick), "#eee")]);
        shapes.extend([text((x, bottom + 16.0), "middle", &label), text((left - 6.0, y + 4.0), "end", &label)]);
    }
    shapes.push(line(place(low, low), place(high, high), "#555"));
    shapes.push(line(place(low, low * 1.1), place(high / 1.1, high), "#bbb"));
    shapes.push(line(place(low / 0.9, low), place(high, high * 0.9), "#bbb"));
    let sets = points.iter().map(|point| point.run.set.as_str()).unique();
    for (row, (set, colour)) in sets.zip(COLOURS.iter().cycle()).enumerate() {
        let own = points.iter().filter(|point| point.run.set == set);
        shapes.extend(own.map(|point| dot(place(point.measured, point.predicted()), colour)));
        let y = MARGIN + 18.0 * row as f64;
        shapes.extend([
            dot((MARGIN + 16.0, y - 4.0), colour),
            text((MARGIN + 26.0, y), "start", &set.replace(['<', '&'], "")),
        ]);
    }
    shapes.push(text(
        (MARGIN + SIDE / 2.0, SIDE + MARGIN + 8.0),
        "middle",
        "measured step, seconds (grey lines: 10% off)",
    ));
    shapes.push(text((MARGIN - 30.0, 16.0), "start", "predicted step, seconds"));
    let size = SIDE + 1.4 * MARGIN;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{size}\" height=\"{size}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}
