//! The problem of the chosen plan, as its file keeps it.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Candidate, Search};
use crate::alternatives::{Alternatives, MOST_CELLS, Scope};
use crate::space::{Narrowing, Space};
use crate::{Method, Options, describe};

impl Search<'_> {
    /// A baseline that won is compared with all that the search had, where that is cheap. Too large a problem is kept
    /// with the smallest axes fixed.
    pub fn alternatives(&self, chosen: &Candidate) -> Option<Alternatives> {
        let mesh = &chosen.sharding.mesh;
        let largest_first = mesh.live_axes().iter().sorted_by_key(|&axis| Reverse(mesh.sizes()[axis])).collect_vec();
        let uses = chosen.axis_uses.clone().filter(|_| self.options.recipe.is_some() || largest_first.len() > 2);
        // It should cost little beside the search, and the other searches never solve more than two axes at once.
        let most_free = match self.options.search {
            _ if uses.is_some() => largest_first.len(),
            Method::Exact => 3,
            Method::Recursive | Method::Propagate => 2,
        };
        let within = |search: &Search, free: usize| {
            let fixed_axes = largest_first[free..].iter().copied().sorted().collect_vec();
            let origins = (0..mesh.rank()).map(|axis| fixed_axes.contains(&axis).then_some(axis)).collect_vec();
            let narrowing = Narrowing::Keep(&chosen.sharding, &origins);
            let space = search.build(mesh, chosen.pacing, uses.clone(), true, narrowing);
            let scope = Scope { follows_recipe: uses.is_some(), is_near: false, fixed_axes };
            (space.cells() <= MOST_CELLS).then(|| self.record(&space, chosen, scope))?
        };
        let widest =
            |search: &Search| (0..=most_free.min(largest_first.len())).rev().find_map(|free| within(search, free));
        if self.options.search == Method::Propagate {
            // Its own objective counts exchanges many times over, which says nothing of time.
            let options = &Options { search: Method::Exact, ..self.options.clone() };
            return widest(&Search { options, ..self.sliced(chosen.pacing.microbatches) });
        }
        widest(&self.sliced(chosen.pacing.microbatches))
    }

    fn record(&self, space: &Space, chosen: &Candidate, scope: Scope) -> Option<Alternatives> {
        let operator_of = |variable| {
            let (operator, kind) = space.operator_of(variable)?;
            let factors = self.flow.node(operator).refined.cuttable();
            Some((
                operator.index(),
                (kind, factors.map(|own| self.classes.label(self.flow, operator, own)).collect_vec()),
            ))
        };
        let describe = |variable, row| {
            let (operator, _) = space.operator_of(variable).expect("only operators are described");
            describe::cutting(self, operator, &space.strategy(variable, row), &chosen.sharding.mesh)
        };
        let (choices, spare_bytes) = (space.choices(&chosen.sharding)?, self.limit.saturating_sub(chosen.peak.bytes));
        let mut alternatives = Alternatives::new(&space.problem(), choices, spare_bytes, operator_of, describe);
        alternatives.scope = scope;
        Some(alternatives)
    }
}
