//! The search over meshes for plans of one stage and one microbatch that recompute nothing.

use itertools::Itertools;
use shardwise_layout::Mesh;

use super::{
    Candidate, DOUBT, Fit, Search, Trial, WORTH_AN_AXIS, best_objective, cutoff, meshes, propagate, recursive,
};
use crate::Method;
use crate::space::MOST_AXES;

/// How many meshes of three axes are solved: those whose coarser meshes did best.
pub(super) const FINE_MESHES: usize = 12;
/// The share of the cost under which a gain is no sign of further ones.
const NO_GAIN: f64 = 1e-3;
/// A plan that waits for the host for this share of its step has this many meshes solved again.
const WAITS: f64 = 0.02;
const HOST_MESHES: usize = 4;

impl Search<'_> {
    /// The plans, and on how many meshes they were looked for.
    pub(super) fn try_plain(&self, method: Method, usual: &[Trial]) -> (Vec<Trial>, usize) {
        let trials = match method {
            Method::Exact => self.try_meshes(usual),
            Method::Propagate => propagate::run(self),
            Method::Recursive => match recursive::run(self, usual) {
                // The rounds may miss the only meshes that the pins or the limit allow.
                (trials, _) if best_objective(&trials).is_none() => self.try_meshes(usual),
                found => return found,
            },
        };
        let meshes = trials.len();
        (trials, meshes)
    }

    /// Where even the best plan waits for the host, fewer collectives beat smaller ones. So the best meshes are solved again
    /// with a price on each launch.
    pub(super) fn spare_the_host<'t>(&self, trials: impl Iterator<Item = &'t Trial>) -> Vec<Trial> {
        let ranked = trials
            .filter_map(|trial| trial.fit.best.as_ref())
            .sorted_by(|a, b| self.cost(a).total_cmp(&self.cost(b)))
            .collect_vec();
        let waits = |own: &&Candidate| own.timing.launch_seconds > WAITS * own.timing.step_seconds;
        if !self.is_by_time() || self.is_late() || !ranked.iter().take(HOST_MESHES).any(waits) {
            return Vec::new();
        }
        let coarse = ranked
            .iter()
            .map(|own| own.sharding.mesh.clone())
            .filter(|mesh| mesh.rank() <= 2 || self.options.search == Method::Exact);
        let meshes = coarse.unique().take(HOST_MESHES);
        let search = Search { is_host_bound: true, ..self.clone() };
        match self.options.mesh {
            Some(_) => search.try_plain(self.options.search, &[]).0,
            None => self.options.progress.map(meshes.collect(), |mesh| search.solve(&mesh, u64::MAX)),
        }
    }

    /// All meshes of one and two axes, then the most promising of three. Four are tried only if the pins need them.
    fn try_meshes(&self, usual: &[Trial]) -> Vec<Trial> {
        if let Some(mesh) = &self.options.mesh {
            return self.solve_all(vec![mesh.clone()], usual, 1.0 + DOUBT);
        }
        let with_axes = |axes| self.meshes_for_pins(axes);
        let mut trials = self.solve_all(with_axes(1).chain(with_axes(2)).collect(), usual, 1.0 + DOUBT);
        for axes in 3..=MOST_AXES {
            if (axes > 3 && !trials.is_empty()) || self.is_one_axis_enough(trials.iter().chain(usual)) {
                break;
            }
            let promise = |fine: &Mesh| {
                let coarser = meshes::coarser(fine).map(|mesh| trials.iter().find(|trial| trial.mesh == mesh));
                coarser
                    .map(|trial| trial.map_or((u64::MAX, 0), |own| (own.fit.lower_bound, own.lean_bytes)))
                    .sorted()
                    .collect_vec()
            };
            let finer = with_axes(axes).filter(|mesh| meshes::is_first_order(mesh, self.cluster));
            let finer = finer.sorted_by_cached_key(promise).take(FINE_MESHES).collect();
            trials.extend(self.solve_all(finer, trials.iter().chain(usual), 1.0 - WORTH_AN_AXIS));
        }
        trials
    }

    /// Where a second axis gains nothing, a third is not tried.
    fn is_one_axis_enough<'t>(&self, trials: impl Iterator<Item = &'t Trial>) -> bool {
        let (mut on_one, mut on_more) = (f64::INFINITY, f64::INFINITY);
        for own in trials.filter_map(|trial| trial.fit.best.as_ref()) {
            let least = if own.sharding.mesh.rank() == 1 { &mut on_one } else { &mut on_more };
            *least = least.min(self.cost(own));
        }
        on_one * (1.0 - NO_GAIN) < on_more
    }

    pub(super) fn meshes_for_pins(&self, axes: usize) -> impl Iterator<Item = Mesh> {
        meshes::with_axes(self.cluster.devices, axes).into_iter().filter(|mesh| self.pinned.lie_on(self.flow, mesh))
    }

    pub(super) fn solve(&self, mesh: &Mesh, cutoff: u64) -> Trial {
        let space = self.space(mesh, true);
        let fit =
            if space.least_bytes() > self.limit { Fit::IMPOSSIBLE } else { Fit::find(&space, self.limit, cutoff) };
        Trial::new(&space, None, fit)
    }

    /// Looks on each mesh for a plan whose objective is under `share` of the best so far. All get the same cutoff, so
    /// the order in which threads finish changes nothing.
    pub(super) fn solve_all<'t>(
        &self,
        meshes: Vec<Mesh>,
        earlier: impl IntoIterator<Item = &'t Trial>,
        share: f64,
    ) -> Vec<Trial> {
        let best = best_objective(earlier);
        let cutoff = cutoff(best, share);
        let is_late = || best.is_some() && self.is_late();
        let trials = self.options.progress.map(meshes, |mesh| (!is_late()).then(|| self.solve(&mesh, cutoff)));
        trials.into_iter().flatten().collect()
    }
}
