//! The search over microbatches, recomputation and pipelines: outlines are ranked, and the best are solved in full,
//! given their boundaries and simulated.

use itertools::Itertools;
use rayon::prelude::*;

use shardwise_layout::divisors;
use shardwise_solver::{Limits, Solver};

use super::outlines::{Outline, Outlines, free_space, room};
use super::stager::Stager;
use super::{Candidate, Fit, Search, Trial, WORTH_A_SCHEDULE, WORTH_AN_AXIS, written};
use crate::recompute::{Relief, recomputed};
use crate::space::{Pacing, Space};
use crate::{Method, Recipe, Recompute};

/// How many outlines are solved in full, and how far over the best their estimates may be.
const FINALISTS: usize = 9;
const DOUBT: f64 = 0.08;
/// Estimates err alike for one number of stages, so no more finalists than this share it, and one stage always has its share.
const ALIKE: usize = 4;
/// How many outlines are searched for the least memory when nothing fits.
const LEAN_OUTLINES: usize = 2;

/// How often the solver's limit is lowered when no staging fits.
const ROUNDS: usize = 4;
/// A winner's layouts are solved again with these multiples of the memory that they spent on speed. Recomputation makes
/// up the difference.
const THRIFTS: [f64; 2] = [0.3, 1.6];

#[derive(Default)]
pub(super) struct Staged {
    pub trials: Vec<Trial>,
    /// The most promising layouts that people could have written.
    pub recipes: Vec<Trial>,
}

pub(super) fn run<'t>(search: &Search, plain: impl Iterator<Item = &'t Trial> + Clone) -> Staged {
    let best = least_cost(search, plain.clone().map(|trial| &trial.fit.best));
    if search.flow.job.inference || (best.is_finite() && (!search.is_by_time() || search.is_late())) {
        return Staged::default();
    }
    let mut outlines = Outlines::new(search);
    // On one stage, microbatches and recomputation only trade time for memory.
    let is_tight = best.is_infinite()
        || least_cost(search, plain.clone().map(|trial| &trial.fit.too_large)) < best
        || plain.clone().any(|trial| trial.lean_bytes > search.limit);
    outlines.families.retain(|family| is_tight || family[0].pp > 1);
    let ranked = rank(&outlines, best);
    let trials = finish_best(&outlines, &ranked, best);
    let best = best.min(least_cost(search, trials.iter().map(|trial| &trial.fit.best)));
    Staged { trials, recipes: written::price(&outlines, &ranked, best) }
}

/// In the units of the objective and of estimates.
fn least_cost<'c>(search: &Search, candidates: impl Iterator<Item = &'c Option<Candidate>>) -> f64 {
    let unit = if search.is_by_time() { 1e9 } else { 1.0 };
    candidates.flatten().map(|own| search.cost(own) * unit).fold(f64::INFINITY, f64::min)
}

/// The outlines that may cost less than `best`, the most promising first.
fn rank(outlines: &Outlines, best: f64) -> Vec<Outline> {
    let (search, progress) = (outlines.search, &outlines.search.options.progress);
    let walk = |families: Vec<&Vec<Recipe>>, bar: f64| {
        let seconds = if search.is_by_time() { bar.min(best / (1.0 + WORTH_A_SCHEDULE)) * 1e-9 } else { f64::INFINITY };
        progress.map(families, |family| outlines.walk(family, seconds)).concat()
    };
    let by_estimate = |a: &Outline, b: &Outline| a.estimate.total_cmp(&b.estimate);
    let (piped, flat) = outlines.families.iter().partition(|family| family[0].pp > 1);
    let mut ranked = walk(flat, f64::INFINITY);
    ranked.extend(walk(piped, ranked.iter().map(|own| own.estimate).fold(f64::INFINITY, f64::min)));
    ranked.retain(|own| own.estimate < best);
    let leaders = ranked.iter().copied().k_smallest_by(ALIKE, by_estimate).collect();
    let hybrids = progress.map(leaders, |own| hybrid(outlines, own));
    ranked.into_iter().chain(hybrids.into_iter().flatten()).sorted_by(by_estimate).collect()
}

/// Solves the finalists; then more, if those fell far short of their estimates; then the best with and without stages in other ways.
fn finish_best(outlines: &Outlines, ranked: &[Outline], best: f64) -> Vec<Trial> {
    let search = outlines.search;
    let finish_all = |due: Vec<(Outline, f64)>, is_needed: bool| {
        let timely = |(place, (own, thrift)): (usize, (Outline, f64))| {
            ((is_needed && place == 0) || !search.is_late())
                .then(|| (own, finish(outlines.sliced(own.pacing.microbatches), &own, thrift)))
        };
        search.options.progress.map(due.into_iter().enumerate().collect(), timely).into_iter().flatten()
    };
    // A mesh is solved without its recipe, so outlines that differ only in that are one.
    let distinct = ranked.iter().unique_by(|own| (search.mesh_for(own.recipe), own.pacing.microbatches)).collect_vec();
    let near = |is_piped: bool, most: usize| {
        let kind = (0..distinct.len()).filter(|&place| (distinct[place].recipe.pp > 1) == is_piped).collect_vec();
        let is_near = |&place: &usize| {
            let alike = distinct[..place].iter().filter(|other| other.recipe.pp == distinct[place].recipe.pp).count();
            let bar = (distinct[kind[0]].estimate * (1.0 + DOUBT)).min(distinct[0].estimate * (1.0 + 2.0 * DOUBT));
            alike < ALIKE && distinct[place].estimate <= bar
        };
        kind.iter().copied().filter(is_near).take(most).collect_vec()
    };
    let finalists = near(false, ALIKE).into_iter().merge(near(true, FINALISTS - ALIKE)).collect_vec();
    let mut finished = finish_all(finalists.iter().map(|&place| (*distinct[place], 1.0)).collect(), true).collect_vec();

    let best = best.min(least_cost(search, finished.iter().map(|(_, trial)| &trial.fit.best)));
    let hopeful = (0..distinct.len())
        .filter(|place| !finalists.contains(place) && distinct[*place].estimate * (1.0 + DOUBT) < best);
    finished
        .extend(finish_all(hopeful.take(FINALISTS).map(|place| (*distinct[place], 1.0)).collect(), best.is_infinite()));

    let fitting = finished.iter().filter_map(|(own, trial)| Some((*own, trial.fit.best.as_ref()?)));
    let fitting = fitting.sorted_by(|a, b| search.merit(a.1).total_cmp(&search.merit(b.1))).collect_vec();
    let may_gain = |(_, played): &&(Outline, &Candidate)| {
        played.peak.bytes as f64 > search.limit as f64 * (1.0 - DOUBT)
            && search.merit(played) < search.merit(fitting[0].1) * (1.0 + DOUBT)
    };
    let winners = fitting.iter().unique_by(|(own, _)| own.recipe.pp > 1).filter(may_gain);
    let variants = winners.flat_map(|&(own, _)| THRIFTS.map(|thrift| (own, thrift))).collect();
    finished.extend(finish_all(variants, false));
    finished.into_iter().map(|(_, trial)| trial).collect()
}

/// The outline with its replicas on two axes, if it gains by storing parameters cut along the inner one alone.
fn hybrid(outlines: &Outlines, own: Outline) -> Option<Outline> {
    let search = outlines.search;
    let inner = divisors(own.recipe.dp).into_iter().filter(|&fsdp| 1 < fsdp && fsdp < own.recipe.dp);
    let recipes = inner.map(|fsdp| Recipe { dp: own.recipe.dp / fsdp, fsdp, ..own.recipe }).filter(Recipe::is_valid);
    let recipes =
        recipes.filter(|recipe| search.options.mesh.is_none() && search.pinned.lie_on(search.flow, &recipe.mesh()));
    let best = recipes
        .filter_map(|recipe| outlines.best(recipe, &[own.pacing]))
        .min_by(|a, b| a.estimate.total_cmp(&b.estimate));
    best.filter(|best| best.estimate < own.estimate * (1.0 - WORTH_AN_AXIS))
}

/// Solves an outline's mesh without its recipe, where it has few enough axes.
fn finish(search: &Search, outline: &Outline, thrift: f64) -> Trial {
    let mesh = search.mesh_for(outline.recipe);
    let free = search.paced(&mesh, outline.pacing, None, true);
    let is_free = mesh.live_axes().len() <= if search.options.search == Method::Exact { 3 } else { 2 };
    let bound = (!is_free).then(|| free.bound_without_routes(search.limit));
    let space = if is_free { free } else { free_space(search, outline.recipe, outline.pacing) };
    let mut fit = Fit::IMPOSSIBLE;
    if let Some(mut bytes) = room(&space, search.limit).map(|bytes| bytes.max(space.least_bytes())) {
        let problem = space.problem();
        let mut solver = Solver::new(&problem);
        if thrift != 1.0
            && let Ok(usual) = solver.solve(Limits { bytes, ..Limits::NONE })
        {
            let spent = (usual.bytes - space.least_bytes()).max(if thrift > 1.0 { search.limit / 8 } else { 0 });
            bytes = space.least_bytes().saturating_add((spent as f64 * thrift) as u64);
        }
        for round in 0..ROUNDS {
            let Ok(solution) = solver.solve(Limits { bytes, ..Limits::NONE }) else { break };
            Stager::new(search, &space, space.sharding(&solution.choices), solution.cost).offer_to(&mut fit);
            if fit.best.is_some() || solution.bytes == space.least_bytes() {
                break;
            }
            bytes = solution.bytes.saturating_sub((search.limit / 16) << round).max(space.least_bytes());
        }
        fit.lower_bound = bound.unwrap_or_else(|| solver.lower_bound(search.limit));
    }
    Trial { is_plain: false, ..Trial::new(&space, None, fit) }
}

/// What `lean` makes of the outlines that hold the least, with the smallest microbatches and the most recomputation.
pub(super) fn leanest(search: &Search, lean: impl Fn(&Space) -> Option<Candidate> + Sync) -> Vec<Candidate> {
    if search.flow.job.inference || search.options.recipe.is_some() {
        return Vec::new();
    }
    let outlines = Outlines::new(search);
    let keep = *search.options.recompute.unwrap_or(Recompute::Full).choices().last().expect("keeping all is a choice");
    let dropped = recomputed(search.flow, &search.segments, |_| keep);
    let relief = Relief::of(search.flow, &dropped);
    let space = |recipe: Recipe| {
        let spaces = outlines.microbatches(recipe).into_iter().map(|microbatches| {
            free_space(outlines.sliced(microbatches), recipe, Pacing { microbatches, ..search.pacing(recipe, relief) })
        });
        // Pins that cut the batch may rule out the smallest microbatches.
        spaces.find_or_first(Space::has_plans).expect("a recipe has a count of microbatches")
    };
    let bytes = |recipe: Recipe| {
        let space = space(recipe);
        // Stages are never as equal as the solver takes them to be.
        let held = space.least_bytes() as f64 * (1.0 + recipe.pp as f64 / search.segments.len() as f64);
        (held as u128 + u128::from(space.least_scratch()), recipe)
    };
    let sized = search.options.progress.map(outlines.families.concat(), bytes);
    let recipes = sized.into_iter().sorted_by_key(|own| own.0).take(LEAN_OUTLINES).map(|own| own.1).collect_vec();
    let of_recipe = |recipe: Recipe| {
        let space = search.evenly(space(recipe), dropped.clone());
        let even = lean(&space)?;
        Some(if recipe.pp > 1 {
            Stager::new(search, &space, even.sharding.clone(), even.objective).balance(even)
        } else {
            even
        })
    };
    recipes.into_par_iter().filter_map(of_recipe).collect()
}
