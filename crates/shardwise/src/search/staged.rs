//! The search over microbatches, recomputation and pipelines: outlines are ranked, and the best are solved in full,
//! given their boundaries and simulated.

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use shardwise_layout::divisors;
use shardwise_solver::{Limits, Solver};

use super::outlines::{Outline, Outlines, free_space, room};
use super::stager::{INTERLEAVES, Stager, per_chunk};
use super::{Candidate, Fit, Search, Trial, WORTH_A_SCHEDULE, WORTH_AN_AXIS};
use crate::recompute::{Relief, recomputed};
use crate::space::{Pacing, Space};
use crate::{Method, Recipe, Recompute};

/// How many outlines are solved in full, and how far over the best their estimates may be.
const FINALISTS: usize = 8;
const DOUBT: f64 = 0.08;
/// Estimates err alike for one number of stages, so no more finalists than this share it.
const ALIKE: usize = 4;
/// How many of the best outlines are also tried as plain recipes, and how many of those, with and without stages, are priced.
const RECIPE_OUTLINES: usize = 40;
const RECIPES: usize = 2;
/// How many outlines are searched for the least memory when nothing fits.
const LEAN_OUTLINES: usize = 2;

/// How often the solver's limit is lowered when no staging fits.
const ROUNDS: usize = 4;
/// The winner is solved again with these shares of the memory that its layouts spend on speed, which leaves less to recompute.
const THRIFTS: [f64; 2] = [0.6, 0.15];

#[derive(Default)]
pub(super) struct Staged {
    pub trials: Vec<Trial>,
    /// The most promising layouts that people could have written.
    pub recipes: Vec<Recipe>,
}

pub(super) fn run<'t>(search: &Search, plain: impl Iterator<Item = &'t Trial> + Clone) -> Staged {
    let fastest = |pick: fn(&Fit) -> &Option<Candidate>| {
        plain
            .clone()
            .filter_map(|trial| pick(&trial.fit).as_ref())
            .map(|own| own.timing.step_seconds)
            .fold(f64::INFINITY, f64::min)
    };
    let (best, unlimited) = (fastest(|fit| &fit.best), fastest(|fit| &fit.too_large));
    let is_by_time = search.is_by_time();
    if search.flow.job.inference || (best.is_finite() && (!is_by_time || search.is_late())) {
        return Staged::default();
    }
    let mut outlines = Outlines::new(search);
    // On one stage, microbatches and recomputation only trade time for memory.
    let is_tight = best.is_infinite() || unlimited < best || plain.clone().any(|trial| trial.lean_bytes > search.limit);
    outlines.families.retain(|family| is_tight || family[0].pp > 1);
    let (flows, searches) = (outlines.slices(), outlines.slices());
    let sliced = |count: u64| {
        searches[&count].get_or_init(|| search.on(flows[&count].get_or_init(|| search.slice(count)).as_ref(), count))
    };

    let walk = |families: Vec<&Vec<Recipe>>, bar: f64| {
        search.options.progress.map(families, |family| outlines.walk(family, bar, sliced)).concat()
    };
    let (piped, flat) = outlines.families.iter().partition(|family| family[0].pp > 1);
    let mut ranked = walk(flat, best / (1.0 + WORTH_A_SCHEDULE));
    ranked.extend(walk(
        piped,
        ranked
            .iter()
            .map(|own| own.estimate * 1e-9)
            .filter(|_| is_by_time)
            .fold(best / (1.0 + WORTH_A_SCHEDULE), f64::min),
    ));
    let is_new = |own: &Outline| {
        let Pacing { stages, microbatches, relief, .. } = own.pacing;
        stages.count > 1 || microbatches > 1 || relief != outlines.reliefs[0]
    };
    ranked.retain(|own| is_new(own) && own.estimate < best * 1e9);
    ranked.sort_by(|a, b| a.estimate.total_cmp(&b.estimate));
    let hybrids = ranked.iter().take(ALIKE).copied().collect();
    ranked.extend(
        search
            .options
            .progress
            .map(hybrids, |own| hybrid(&outlines, sliced(own.pacing.microbatches), own))
            .into_iter()
            .flatten(),
    );
    ranked.sort_by(|a, b| a.estimate.total_cmp(&b.estimate));
    let recipes = recipes(&outlines, &ranked[..ranked.len().min(RECIPE_OUTLINES)], sliced);

    // A mesh is solved without its recipe, so outlines that differ only in that are one.
    let distinct = ranked.iter().unique_by(|own| (search.mesh_for(own.recipe), own.pacing.microbatches)).collect_vec();
    let is_finalist = |&(place, own): &(usize, &Outline)| {
        let alike = distinct[..place].iter().filter(|other| other.recipe.pp == own.recipe.pp).count();
        alike < ALIKE && own.estimate <= ranked[0].estimate * (1.0 + DOUBT)
    };
    let (mut finalists, others): (Vec<_>, Vec<_>) = distinct.iter().copied().enumerate().partition(is_finalist);
    finalists.truncate(FINALISTS);
    let finish = |own: &Outline, thrift| (*own, finish(sliced(own.pacing.microbatches), own, thrift));
    let timely = |(place, own)| (place == 0 || !search.is_late()).then(|| finish(own, 1.0));
    let mut finished = search.options.progress.map(finalists, timely).into_iter().flatten().collect_vec();
    // Estimates may be wrong about memory, and then those further down are the only hope.
    for (_, own) in others.into_iter().take(FINALISTS) {
        if best.is_finite() || finished.iter().any(|(_, trial)| trial.fit.best.is_some()) {
            break;
        }
        finished.push(finish(own, 1.0));
    }
    let merits = finished.iter().filter_map(|(own, trial)| Some((search.merit(trial.fit.best.as_ref()?), *own)));
    let winner = merits.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, own)| own);
    if let Some(winner) = winner.filter(|own| own.pacing.relief.products > 0.0 && !search.is_late()) {
        finished.extend(search.options.progress.map(THRIFTS.into(), |thrift| finish(&winner, thrift)));
    }
    let trials = finished.into_iter().map(|(_, trial)| trial).collect();
    Staged { trials, recipes }
}

/// The outline with its replicas on two axes, if it gains by storing parameters cut along the inner one alone.
fn hybrid(outlines: &Outlines, search: &Search, own: Outline) -> Option<Outline> {
    let inner = divisors(own.recipe.dp).into_iter().filter(|&fsdp| 1 < fsdp && fsdp < own.recipe.dp);
    let recipes = inner.map(|fsdp| Recipe { dp: own.recipe.dp / fsdp, fsdp, ..own.recipe }).filter(Recipe::is_valid);
    let recipes =
        recipes.filter(|recipe| search.options.mesh.is_none() && search.pinned.lie_on(search.flow, &recipe.mesh()));
    let best = recipes
        .filter_map(|recipe| outlines.best(search, recipe, &[own.pacing]))
        .min_by(|a, b| a.estimate.total_cmp(&b.estimate));
    best.filter(|best| best.estimate < own.estimate * (1.0 - WORTH_AN_AXIS))
}

/// The best of the outlines when all layers store and recompute alike, and chunks have as many layers.
fn recipes<'s>(outlines: &Outlines, ranked: &[Outline], sliced: impl Fn(u64) -> &'s Search<'s> + Sync) -> Vec<Recipe> {
    let (search, most) = (outlines.search, outlines.search.options.recompute.unwrap_or(Recompute::Full));
    let allowed =
        Recompute::ALL.into_iter().filter(|&own| own <= most && (own == Recompute::None || most == Recompute::Full));
    let reliefs =
        allowed.map(|own| (own, Relief::of(search.flow, &own.operators(search.flow, &search.segments)))).collect_vec();
    let layers = search.segments.layers.len() as u64;
    let variants = |outline: &Outline| {
        let (own, count) = (outline.recipe, outline.pacing.microbatches);
        let size = search.samples().div_ceil(own.dp * own.fsdp * count);
        let own = Recipe { microbatch: (count > 1 || own.pp > 1).then_some(size), sp: own.tp > 1, ..own };
        let plain = Pacing { interleave: 1, relief: Relief::NONE, ..outline.pacing };
        let interleaves = INTERLEAVES.map(|own| own as u64).into_iter().filter(|&it| it == 1 || it * own.pp <= layers);
        let pacings =
            iproduct!(interleaves, &reliefs).map(|(interleave, &(_, relief))| Pacing { interleave, relief, ..plain });
        let pacings = pacings.filter(|pacing| pacing.schedule().is_valid());
        let stored = match own.dp * own.fsdp * own.cp {
            _ if own.microbatches(search.samples()) != count => Vec::new(),
            1 => vec![own],
            _ if own.fsdp == 1 && own.dp > 1 => {
                vec![Recipe { zero: Some(1), ..own }, Recipe { dp: 1, fsdp: own.dp, ..own }]
            }
            _ => [1, 3].map(|zero| Recipe { zero: Some(zero), ..own }).to_vec(),
        };
        let estimate = |recipe: Recipe| {
            let mesh = search.mesh_for(recipe);
            let space = sliced(count).paced(&mesh, plain, recipe.on(&mesh), false);
            let (estimate, pacing) = outlines.cheapest(&space, pacings.clone(), |own| {
                outlines.even_imbalance(own) * per_chunk(own.interleave as usize)
            })?;
            let &(recompute, _) = reliefs.iter().find(|own| own.1 == pacing.relief)?;
            // Whether less would do is for the simulator to say.
            let recompute = Recompute::ALL[(recompute as usize).saturating_sub(1)];
            Some((estimate, Recipe { interleave: pacing.interleave, recompute, ..recipe }))
        };
        stored.into_iter().filter_map(estimate).min_by(|a, b| a.0.total_cmp(&b.0))
    };
    let estimated: Vec<_> = ranked.par_iter().filter_map(variants).collect();
    let best = estimated.into_iter().sorted_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, recipe)| recipe);
    let (flat, piped): (Vec<_>, Vec<_>) = best.partition(|recipe| recipe.pp == 1);
    [flat, piped].into_iter().flat_map(|own| own.into_iter().take(RECIPES)).collect()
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
        if thrift < 1.0
            && let Ok(usual) = solver.solve(Limits { bytes, ..Limits::NONE })
        {
            bytes = space.least_bytes() + ((usual.bytes - space.least_bytes()) as f64 * thrift) as u64;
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
    let (flows, searches) = (outlines.slices(), outlines.slices());
    let keep = *search.options.recompute.unwrap_or(Recompute::Full).choices().last().expect("keeping all is a choice");
    let dropped = recomputed(search.flow, &search.segments, |_| keep);
    let relief = Relief::of(search.flow, &dropped);
    let space = |recipe: Recipe| {
        let microbatches = outlines.microbatches(recipe)[0];
        let flow = flows[&microbatches].get_or_init(|| search.slice(microbatches));
        let sliced: &Search = searches[&microbatches].get_or_init(|| search.on(flow.as_ref(), microbatches));
        free_space(sliced, recipe, Pacing { microbatches, ..search.pacing(recipe, relief) })
    };
    let bytes = |recipe: &Recipe| {
        let space = space(*recipe);
        // Stages are never as equal as the solver takes them to be.
        (space.least_bytes() as f64 * (1.0 + recipe.pp as f64 / search.segments.len() as f64)) as u128
            + u128::from(space.least_scratch())
    };
    let recipes =
        outlines.families.iter().flatten().copied().sorted_by_cached_key(bytes).take(LEAN_OUTLINES).collect_vec();
    recipes.into_par_iter().filter_map(|recipe| lean(&search.evenly(space(recipe), dropped.clone()))).collect()
}
