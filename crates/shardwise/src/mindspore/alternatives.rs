//! The problem of the chosen plan, as its file keeps it.

use itertools::Itertools;

use super::Planner;
use super::grid::Row;
use super::offers::Offers;
use super::routes::Routes;
use super::search::Within;
use super::settings::Settings;
use super::space::Space;
use crate::alternatives::{Alternatives, Cutting, MOST_CELLS, Scope};
use crate::describe;
use crate::search::Candidate;

impl Planner<'_> {
    pub fn alternatives(
        &self,
        chosen: &Candidate,
        rows: &[Row],
        settings: Settings,
        routes: &mut Routes,
    ) -> Option<Alternatives> {
        let (search, mut offers) = (self.search, Offers::new(self, settings));
        let sized = |within| (self.menus(&mut offers, routes, within), within);
        // The variables of tensors have tables too.
        let is_small = |(menus, _): &(super::space::Menus, _)| menus.cells(&self.wiring) <= MOST_CELLS / 4;
        let (menus, within) = [self.around(rows), Within::Reach(rows, 1)].into_iter().map(sized).find(is_small)?;
        let space = Space::new(&offers, &menus, routes);
        let operator_of =
            |variable: usize| Some((self.wiring.variables.get(variable)?.0.index(), menus.index(variable)));
        let describe = |variable: usize, row: usize| {
            let own = describe::cutting(
                search,
                self.wiring.variables[variable].0,
                &menus.of(variable)[row].strategy,
                &self.mesh,
            );
            let mut halves = own.cuts.into_iter();
            let joined = |&size: &u64| {
                let words = halves.by_ref().take(size.ilog2().max(1) as usize).flatten().dedup().join(" and ");
                Some(words).filter(|words| !words.is_empty())
            };
            let mut cuts = chosen.sharding.mesh.sizes().iter().map(joined).collect_vec();
            if let Some(last) = cuts.iter_mut().flatten().last().filter(|_| menus.of(variable)[row].row.scatters) {
                *last += " (sums scattered)";
            }
            Cutting { cuts, strategy: own.strategy }
        };
        let spare_bytes = search.limit.saturating_sub(chosen.peak.bytes);
        let mut alternatives =
            Alternatives::new(&space.problem, space.choices(rows)?, spare_bytes, operator_of, describe);
        let (follows_recipe, is_near) = (matches!(within, Within::Recipe(_)), matches!(within, Within::Reach(..)));
        alternatives.scope = Scope { follows_recipe, is_near, fixed_axes: Vec::new() };
        Some(alternatives)
    }
}
