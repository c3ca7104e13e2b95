//! Scales, axes and outlines for the page's charts.

use std::fmt::Write;

use maud::{Markup, html};

use crate::units::{bytes, seconds};

/// Every chart is so wide, and its plot lies between the other two.
const WIDTH: f64 = 1100.0;
pub const LEFT: f64 = 96.0;
pub const RIGHT: f64 = 1076.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    Bytes,
}

#[derive(Clone, Copy)]
pub struct Scale {
    pub unit: Unit,
    pub values: [f64; 2],
    pub places: [f64; 2],
    pub is_logarithmic: bool,
}

impl Scale {
    pub fn linear(unit: Unit, values: [f64; 2], places: [f64; 2]) -> Self {
        Self { unit, values, places, is_logarithmic: false }
    }

    /// What lies outside is at the nearer end.
    pub fn share(&self, value: f64) -> f64 {
        let [own, low, high] =
            [value, self.values[0], self.values[1]].map(|own| if self.is_logarithmic { own.ln() } else { own });
        let share = (own - low) / (high - low);
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }

    pub fn place(&self, value: f64) -> f64 {
        tenths(self.places[0] + self.share(value) * (self.places[1] - self.places[0]))
    }

    /// A few round values, as places with their labels.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let [low, high] = self.values;
        let unit = if self.unit == Unit::Bytes { 1024f64.powf(high.log(1024.0).floor()) } else { 1.0 };
        let rough = (high - low) / unit / 7.0;
        let decade = 10f64.powf(rough.log10().floor());
        let step = unit * decade * [1.0, 2.0, 5.0].into_iter().find(|own| own * decade >= rough).unwrap_or(10.0);
        let doublings = ((high / low).log2() / 8.0).ceil();
        let value = move |at: u32| match self.is_logarithmic {
            true => (low.log2().ceil() + f64::from(at) * doublings).exp2(),
            false => ((low / step).ceil() + f64::from(at)) * step,
        };
        (0..12).map(value).take_while(move |&own| own <= high).map(|own| (self.place(own), self.label(own)))
    }

    fn label(&self, value: f64) -> String {
        let text = if self.unit == Unit::Bytes { bytes(value as u64) } else { seconds(value) };
        match text.split_once(' ') {
            _ if value == 0.0 => "0".to_owned(),
            Some((number, unit)) if number.contains('.') => {
                format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.'))
            }
            _ => text,
        }
    }

    /// With a line from each label up to `top`.
    pub fn along_bottom(&self, top: f64, bottom: f64) -> Markup {
        html! {
            @for (x, label) in self.ticks() {
                path.rule d=(format!("M{x} {top}V{}", bottom + 4.0)) {}
                text.tick x=(x) y=(bottom + 18.0) text-anchor="middle" { (label) }
            }
        }
    }

    pub fn along_left(&self) -> Markup {
        html! {
            @for (y, label) in self.ticks() {
                path.rule d=(format!("M{} {y}H{RIGHT}", LEFT - 4.0)) {}
                (beside(y, &label))
            }
        }
    }
}

pub fn tenths(place: f64) -> f64 {
    (place * 10.0).round() / 10.0
}

/// A label to the left of the plot.
pub fn beside(y: f64, label: &str) -> Markup {
    html! { text.tick x=(LEFT - 10.0) y=(tenths(y + 4.0)) text-anchor="end" { (label) } }
}

pub fn chart(title: &str, height: f64, content: Markup) -> Markup {
    html! { svg.chart viewBox=(format!("0 0 {WIDTH} {height}")) role="img" aria-label=(title) { (content) } }
}

/// The area under equal columns across the plot, which reach from `base` to `tops`.
pub fn area(class: &str, base: f64, tops: impl ExactSizeIterator<Item = f64>) -> Markup {
    let (width, mut path, mut last) = ((RIGHT - LEFT) / tops.len() as f64, format!("M{LEFT} {base}"), base);
    for (column, top) in tops.map(|top| (top * 2.0).round() / 2.0).enumerate() {
        if std::mem::replace(&mut last, top) != top {
            let _ = write!(path, "H{}V{top}", tenths(LEFT + column as f64 * width));
        }
    }
    html! { path class=(class) d=(format!("{path}H{RIGHT}V{base}z")) {} }
}
