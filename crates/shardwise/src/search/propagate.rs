//! The search that completes a plan from pins, with the least redistribution.

use std::cmp::Reverse;

use itertools::Itertools;
use num_integer::Integer;
use shardwise_layout::{Axes, Mesh};
use shardwise_spmd::Flow;

use super::plain::FINE_MESHES;
use super::{Search, Trial, best_objective};
use crate::classes::weight;
use crate::pinned::Pinned;
use crate::space::MOST_AXES;

/// How many times over an exchange of activations counts. The rest of the objective then little more than breaks ties.
pub(super) const REDISTRIBUTION_WEIGHT: u64 = 256;

/// Solves the meshes with the fewest axes on which the pins lie and a plan fits, with tensor parallel innermost.
pub(super) fn run(search: &Search) -> Vec<Trial> {
    if let Some(mesh) = &search.options.mesh {
        return vec![search.solve(mesh, u64::MAX)];
    }
    let mut trials = Vec::new();
    for axes in 1..=MOST_AXES {
        if best_objective(&trials).is_some() || (axes == MOST_AXES && !trials.is_empty()) {
            break;
        }
        let meshes = search.meshes_for_pins(axes);
        let mut meshes = meshes.max_set_by_key(|mesh| nearness(tensor_axes(search.flow, search.pinned, mesh)));
        meshes.truncate(FINE_MESHES);
        trials.extend(search.solve_all(meshes, [], 1.0));
    }
    trials
}

/// The axes that the pins make tensor parallel: the innermost that have as many devices as every pinned contraction
/// cuts its weight into. Other weights are cut along them too, since to repeat all work would redistribute least.
pub(super) fn tensor_axes(flow: &Flow, pinned: &Pinned, mesh: &Mesh) -> Axes {
    let pieces = pinned.operators.iter_enumerated().filter_map(|(operator, counts)| {
        let (counts, refined) = (counts.as_ref()?, &flow.node(operator).refined);
        let weight = weight(flow, operator).filter(|_| !refined.rule.products.is_empty())?;
        let (input, _) = refined.inputs.iter().find_position(|&port| std::ptr::eq(port, weight))?;
        Some(counts[input].iter().product::<u64>())
    });
    let pieces = pieces.fold(0, |common: u64, own| common.gcd(&own));
    mesh.live_axes()
        .subsets()
        .filter(|&axes| mesh.group_size(axes) == pieces)
        .max_by_key(|&axes| nearness(axes))
        .unwrap_or_default()
}

/// Tensor parallel is best on one axis, and on the nearest devices.
fn nearness(axes: Axes) -> (bool, Reverse<usize>, Axes) {
    (!axes.is_empty(), Reverse(axes.len()), axes)
}
