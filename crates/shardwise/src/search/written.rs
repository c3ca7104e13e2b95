//! The best layouts with microbatches, recomputation or stages that people could have written.

use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::outlines::{Outline, Outlines};
use super::stager::{INTERLEAVES, per_chunk};
use super::{Search, Trial};
use crate::recompute::Relief;
use crate::space::Pacing;
use crate::{Recipe, Recompute};

/// How many of the best outlines are tried as recipes.
const OUTLINES: usize = 40;
/// How many recipes with stages, and how many without, are always priced.
const SURE: usize = 2;
/// How many more are, if the best plan so far costs this many times their estimates.
const HOPEFUL: usize = 8;
const DOUBT: f64 = 1.05;

/// `bar` is the least cost of any plan so far.
pub(super) fn price(outlines: &Outlines, ranked: &[Outline], bar: f64) -> Vec<Trial> {
    let estimated = recipes(outlines, &ranked[..ranked.len().min(OUTLINES)]);
    let (flat, piped): (Vec<_>, Vec<_>) = estimated.into_iter().partition(|(_, recipe)| recipe.pp == 1);
    let worthwhile = |own: Vec<(f64, Recipe)>| {
        let hopeful = own.partition_point(|&(estimate, _)| estimate * DOUBT < bar);
        own.into_iter().take(hopeful.clamp(SURE, SURE + HOPEFUL)).map(|(_, recipe)| recipe)
    };
    let search = outlines.search;
    let price = |recipe: Recipe| to_fit(outlines.sliced(recipe.microbatches(search.samples())), recipe);
    search.options.progress.map([flat, piped].into_iter().flat_map(worthwhile).collect(), price)
}

/// With more recomputation, if that is what it takes.
fn to_fit(search: &Search, recipe: Recipe) -> Trial {
    let trial = search.price(recipe, false);
    let more = allowed(search).find(|&own| own > recipe.recompute).filter(|_| trial.fit.best.is_none());
    more.map_or(trial, |recompute| to_fit(search, Recipe { recompute, ..recipe }))
}

/// A recipe's selective recomputation is more than a search's.
fn allowed(search: &Search) -> impl Iterator<Item = Recompute> + use<> {
    let is_free = search.options.recompute.is_none_or(|most| most == Recompute::Full);
    Recompute::ALL.into_iter().filter(move |&own| is_free || own == Recompute::None)
}

/// The outlines with all layers storing and recomputing alike and as many in each chunk, by their estimates.
fn recipes(outlines: &Outlines, ranked: &[Outline]) -> Vec<(f64, Recipe)> {
    let search = outlines.search;
    let relief = |own: Recompute| (own, Relief::of(search.flow, &own.operators(search.flow, &search.segments)));
    let reliefs = allowed(search).map(relief).collect_vec();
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
            let space = outlines.sliced(count).paced(&mesh, plain, recipe.on(&mesh), false);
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
    estimated.into_iter().sorted_by(|a, b| a.0.total_cmp(&b.0)).collect()
}
