//! Fitting a few positive constants, by the method of Nelder and Mead, since the cost model has corners.

use itertools::Itertools;

const STEPS: usize = 150;
/// A simplex can collapse in a corner, so it is opened again this wide, in natural logarithms.
const WIDTHS: [f64; 5] = [1.0, -0.5, 0.25, -0.1, 0.02];
/// What straying from the prior by a factor of e costs. It decides only what the timings leave open.
const STRAYING: f64 = 5e-4;

/// The constants with the least `error`, searched for from `prior` and from `guess`, and that error with the cost of
/// their straying from `prior`.
pub fn fit(prior: &[f64], guess: &[f64], error: impl Fn(&[f64]) -> f64) -> (Vec<f64>, f64) {
    let constants = |point: &[f64]| prior.iter().zip(point).map(|(prior, log)| prior * log.exp()).collect_vec();
    let cost = |point: &[f64]| error(&constants(point)) + STRAYING * point.iter().map(|log| log.abs()).sum::<f64>();
    let descents = [prior, guess].map(|start| {
        let point = start.iter().zip(prior).map(|(start, prior)| (start / prior).ln()).collect_vec();
        WIDTHS.iter().fold((point, 0.0), |(point, _), &width| descend(&point, width, cost))
    });
    let (point, cost) = descents.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are two");
    (constants(&point), cost)
}

fn descend(start: &[f64], width: f64, cost: impl Fn(&[f64]) -> f64) -> (Vec<f64>, f64) {
    let last = start.len();
    let corner = |point: Vec<f64>| {
        let cost = cost(&point);
        (point, cost)
    };
    let along = |from: &[f64], to: &[f64], share: f64| {
        corner(from.iter().zip(to).map(|(from, to)| from + share * (to - from)).collect())
    };
    let moved = |axis| start.iter().enumerate().map(|(own, &at)| if own == axis { at + width } else { at }).collect();
    let mut corners = (0..=last).map(|axis| corner(moved(axis))).collect_vec();
    for _ in 0..STEPS {
        corners.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mean = |axis: usize| corners[..last].iter().map(|corner| corner.0[axis]).sum::<f64>() / last as f64;
        let centre = (0..last).map(mean).collect_vec();
        let trial = |share| along(&centre, &corners[last].0, share);
        let mirrored = trial(-1.0);
        if mirrored.1 < corners[0].1 {
            corners[last] = std::cmp::min_by(mirrored, trial(-2.0), |a, b| a.1.total_cmp(&b.1));
        } else if mirrored.1 < corners[last - 1].1 {
            corners[last] = mirrored;
        } else if let Some(inner) = Some(trial(0.5)).filter(|inner| inner.1 < corners[last].1) {
            corners[last] = inner;
        } else {
            corners = corners.iter().map(|corner| along(&corners[0].0, &corner.0, 0.5)).collect();
        }
    }
    corners.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("a simplex has corners")
}
