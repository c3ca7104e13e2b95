//! The usual hand-written layouts, against which every plan is shown.

use itertools::{Itertools, iproduct};
use shardwise_cost::Cluster;
use shardwise_layout::{Mesh, divisors};

use super::Trial;
use crate::Recipe;
use crate::plan_file::Baseline;

/// Data parallel, FSDP, and FSDP with each size of tensor parallel that a node, or a fixed mesh, allows. Those with FSDP
/// come also with each size of expert parallel that shares the experts evenly.
pub(super) fn recipes(cluster: &Cluster, mesh: Option<&Mesh>, experts: u64) -> Vec<Recipe> {
    let (devices, plain) = (cluster.devices, Recipe::default());
    let is_allowed = |recipe: &Recipe| match mesh {
        Some(mesh) => recipe.on(mesh).is_some() && (recipe.fsdp > 1 || mesh.live_axes().len() == 1),
        None => recipe.tp <= cluster.node_size(),
    };
    let with_tp = divisors(devices).into_iter().skip(1).map(|tp| Recipe { fsdp: devices / tp, tp, sp: true, ..plain });
    let without = [Recipe { dp: devices, ..plain }, Recipe { fsdp: devices, ..plain }];
    let dense = without.into_iter().chain(with_tp.filter(is_allowed)).dedup().collect_vec();
    let with_ep = iproduct!(&dense[1..], &divisors(experts)[1..]).map(|(&own, &ep)| Recipe { ep, ..own }).collect_vec();
    dense.into_iter().chain(with_ep.into_iter().filter(|own| own.is_valid() && is_allowed(own))).collect()
}

/// One line for each kind of baseline: of the sizes of tensor parallel, and of expert parallel, the best.
pub(super) fn summarise(trials: &[Trial]) -> Vec<Baseline> {
    let (with_ep, dense): (Vec<_>, Vec<_>) =
        trials.iter().partition(|trial| trial.recipe.is_some_and(|own| own.ep > 1));
    let (with_tp, without): (Vec<&Trial>, Vec<_>) =
        dense.into_iter().partition(|trial| trial.recipe.is_some_and(|own| own.tp > 1));
    without.into_iter().filter_map(line).chain(best(with_tp)).chain(best(with_ep)).collect()
}

/// The fastest that fits, or else the smallest.
pub(super) fn best<'t>(trials: impl IntoIterator<Item = &'t Trial>) -> Option<Baseline> {
    // The bits of a positive float are in the same order as its value.
    let merit = |own: &Baseline| if own.fits { (0, own.step_seconds.to_bits()) } else { (1, own.peak_bytes) };
    trials.into_iter().filter_map(line).min_by_key(merit)
}

/// A recipe as it is with memory to spare, if it had to give up speed to fit.
pub(super) fn unsqueezed(trial: &Trial) -> Option<Baseline> {
    let (own, recipe) = (trial.fit.too_large.as_ref()?, trial.recipe?.to_string());
    Some(Baseline { recipe, fits: false, step_seconds: own.timing.step_seconds, peak_bytes: own.peak.bytes })
}

fn line(trial: &Trial) -> Option<Baseline> {
    trial.fit.line(trial.recipe?)
}
