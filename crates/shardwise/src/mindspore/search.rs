//! The searches among MindSpore's strategies.

use itertools::Itertools;
use shardwise_cost::Shard;
use shardwise_graph::OperatorId;
use shardwise_import::mindir::Family;
use shardwise_layout::{Layout, PartId, Placement, Strategy};
use shardwise_solver::{Limits, Solver, Unsolved};
use shardwise_spmd::Node;

use super::Planner;
use super::grid::Row;
use super::offers::Offers;
use super::routes::Routes;
use super::settings::Settings;
use super::space::{FORBIDDEN, Menus, Space};
use crate::plan_file::Baseline;
use crate::search::{Candidate, Fit, Found, Plans, leanest};
use crate::space::Cuttable;
use crate::{Error, Method, Recipe, Shortfall, describe};

/// Past this many pairs of neighbours' strategies, the exact search gives way to the recursive one.
const MOST_CELLS: usize = 1 << 22;
/// With fewer operators, starting a thread takes longer than pricing the baselines.
const WORTH_A_THREAD: usize = 64;
/// The parallel optimizer hides some of the gradients' exchange. That is tried if this share of the step is exposed.
const WORTH_HIDING: f64 = 0.1;

/// The best plan under some settings.
struct Trial {
    settings: Settings,
    recipe: Option<Recipe>,
    fit: Fit,
}

/// Which strategies an operator may have.
#[derive(Clone, Copy)]
pub(super) enum Within<'r> {
    All,
    Recipe(Recipe),
    Extremes,
    /// So many halvings away from these.
    Reach(&'r [Row], u8),
}

impl Planner<'_> {
    pub fn run(&self, routes: &mut Routes) -> Result<(Found, Settings), Error> {
        let (search, options) = (self.search, self.search.options);
        let all = match options.recipe {
            Some(recipe) => vec![Settings::of(recipe, search.flow)],
            None => Settings::all(search.flow, options.recompute),
        };
        let (mut usual, mut trials) = match self.wiring.variables.len() < WORTH_A_THREAD {
            true => (self.usual(routes), self.try_settings(&all, routes)),
            false => {
                let both = || rayon::join(|| self.try_settings(&all, routes), || self.usual(&mut Routes::default()));
                options.install(both).map(|(trials, usual)| (usual, trials))?
            }
        };
        let baselines = usual.iter().filter_map(Trial::line).collect();
        // Data parallel is a candidate too, unless the user has ruled it out.
        if options.recipe.is_none() && !usual.is_empty() {
            let mut data_parallel = usual.swap_remove(0);
            data_parallel.fit.lower_bound = trials[0].fit.lower_bound;
            trials.push(data_parallel);
        }
        let fitting =
            trials.into_iter().filter_map(|own| Some((own.fit.best?, own.settings, own.recipe, own.fit.lower_bound)));
        let best = fitting
            .filter(|own| own.0.objective < FORBIDDEN)
            .min_by(|a, b| search.cost(&a.0).total_cmp(&search.cost(&b.0)));
        let (chosen, settings, recipe, lower_bound) = match best {
            Some(best) => best,
            None => {
                let settings = *all.last().expect("there are settings");
                (self.leanest(settings, routes)?, settings, options.recipe, 0)
            }
        };
        let meshes = usize::from(options.recipe.is_none());
        Ok((Found { chosen, recipe, lower_bound, baselines, unsqueezed: None, meshes }, settings))
    }

    /// The baselines. Pins would bend them, so there are none then.
    fn usual(&self, routes: &mut Routes) -> Vec<Trial> {
        let (search, plain) = (self.search, Recipe::default());
        if !search.pinned.is_empty() {
            return Vec::new();
        }
        let data_parallel = self.price(Recipe { dp: search.cluster.devices, ..plain }, routes);
        let is_too_large = data_parallel.fit.best.is_none() && !search.flow.job.inference && search.cluster.devices > 1;
        let sharded = is_too_large.then(|| self.price(Recipe { fsdp: search.cluster.devices, ..plain }, routes));
        [data_parallel].into_iter().chain(sharded).collect()
    }

    /// Those after the second are tried only if the fastest plan does not fit without them.
    fn try_settings(&self, all: &[Settings], routes: &mut Routes) -> Vec<Trial> {
        let mut trials = Vec::<Trial>::new();
        for &settings in all {
            let is_late = self.search.is_late() && trials.iter().any(|trial| trial.fit.best.is_some());
            let is_wanted =
                |first: &Trial| first.fit.too_large.is_some() || trials.len() == 1 && self.waits_long(first);
            if is_late || !trials.first().is_none_or(is_wanted) {
                break;
            }
            trials.push(self.solve(settings, routes));
        }
        trials
    }

    /// Pinned plans are priced as they stand.
    fn waits_long(&self, trial: &Trial) -> bool {
        let waits = |own: &Candidate| own.timing.exposed_communication_seconds > WORTH_HIDING * own.timing.step_seconds;
        self.search.is_by_time() && self.search.pinned.is_empty() && trial.fit.best.as_ref().is_some_and(waits)
    }

    pub fn baseline(&self, recipe: Recipe) -> Option<Baseline> {
        self.price(recipe, &mut Routes::default()).line()
    }

    fn price(&self, recipe: Recipe, routes: &mut Routes) -> Trial {
        let mut offers = Offers::new(self, Settings::of(recipe, self.search.flow));
        let menus = self.menus(&mut offers, routes, Within::Recipe(recipe));
        // Under the limit, it would be squeezed into something else than the recipe.
        let mut fit = Fit::find(&Space::new(&offers, &menus, routes), u64::MAX, u64::MAX);
        fit.too_large = fit.best.take_if(|own| own.peak.bytes > self.search.limit);
        Trial { settings: offers.settings, recipe: Some(recipe), fit }
    }

    fn solve(&self, settings: Settings, routes: &mut Routes) -> Trial {
        if let Some(recipe) = self.search.options.recipe {
            return self.price(recipe, routes);
        }
        let (mut offers, is_exact) = (Offers::new(self, settings), self.is_exact());
        let menus =
            if is_exact { self.menus(&mut offers, routes, Within::All) } else { self.close_in(&mut offers, routes) };
        let mut fit = Fit::find(&Space::new(&offers, &menus, routes), self.search.limit, u64::MAX);
        if !is_exact {
            fit.lower_bound = self.floor(&offers);
        }
        Trial { settings, recipe: None, fit }
    }

    pub fn is_exact(&self) -> bool {
        let cells = || {
            let rows = (0..self.wiring.kinds.len()).map(|kind| self.rows(kind, Within::All, None).len()).collect_vec();
            self.wiring.cells(|variable| self.wiring.variables[variable].1, |kind| rows[kind])
        };
        self.search.options.search != Method::Recursive && cells() <= MOST_CELLS
    }

    /// The recursive search puts all the devices on one dimension of each operator. Each later round may move half as
    /// many halvings as the one before, and is solved exactly. These are the last round's menus.
    fn close_in(&self, offers: &mut Offers, routes: &mut Routes) -> Menus {
        let (mut menus, mut reach) = (self.menus(offers, routes, Within::Extremes), self.mesh.rank() as u8);
        while reach > 1 {
            reach = reach.div_ceil(2);
            let space = Space::new(offers, &menus, routes);
            let (mut solver, limits) =
                (Solver::new(&space.problem), Limits { bytes: self.search.limit, ..Limits::NONE });
            let solution = match solver.solve(limits) {
                Err(Unsolved::Infeasible { least_bytes }) if least_bytes < u64::MAX => {
                    solver.solve(Limits { bytes: least_bytes, ..limits })
                }
                other => other,
            };
            let Ok(solution) = solution else { break };
            let rows = space.rows(&solution.choices);
            menus = self.menus(offers, routes, Within::Reach(&rows, reach));
        }
        menus
    }

    /// What a plan with these rows was chosen from, or as much of it as is near them.
    pub fn around<'r>(&self, rows: &'r [Row]) -> Within<'r> {
        match self.search.options.recipe {
            Some(recipe) => Within::Recipe(recipe),
            None if self.is_exact() => Within::All,
            None => Within::Reach(rows, 1),
        }
    }

    /// No plan has a lower objective than all the kernels shared evenly.
    fn floor(&self, offers: &Offers) -> u64 {
        let (flow, whole) = (self.search.flow, Strategy(Layout::repeated(&self.mesh)));
        let price = |node: &Node| offers.prices.operator(node, &whole, &Shard::new(node, &whole, &self.mesh)).0;
        let prices =
            self.wiring.kinds.iter().map(|kind| price(&flow.nodes[kind.node]) / self.mesh.devices()).collect_vec();
        self.wiring.variables.iter().map(|&(_, kind)| prices[kind]).sum()
    }

    pub fn menus(&self, offers: &mut Offers, routes: &mut Routes, within: Within) -> Menus {
        let row = |variable: usize| if let Within::Reach(rows, _) = within { Some(rows[variable]) } else { None };
        Menus::new(offers, routes, row, |kind, row| self.rows(kind, within, row))
    }

    fn rows(&self, kind: usize, within: Within, row: Option<Row>) -> Vec<Row> {
        let (grid, operator) = &self.wiring.grids[kind];
        match (self.pinned_rows[kind], within) {
            (Some(row), _) => vec![row],
            (_, Within::All) => grid.all().to_vec(),
            // A pin on a parameter can rule out all the extremes, and leaves few of the others.
            (_, Within::Extremes) if self.wiring.kinds[kind].feeds.iter().any(|feed| feed.pin.is_some()) => {
                grid.all().to_vec()
            }
            (_, Within::Extremes) => grid.extremes(),
            (_, Within::Reach(_, count)) => grid.around(row.unwrap_or_default(), count),
            (_, Within::Recipe(recipe)) => {
                let (mesh, factors) = (recipe.mesh(), self.factors(*operator));
                let factor = |placement| if let Placement::Cut { part, .. } = placement { Some(part) } else { None };
                let uses = recipe.on(&mesh).into_iter().flatten().map(|own| own.for_operator(&factors, false));
                let groups = uses.map(|placements| placements.into_iter().map(factor).collect());
                grid.following(&mesh.sizes().iter().copied().zip(groups).collect_vec())
            }
        }
    }

    /// As a recipe sees them.
    fn factors(&self, operator: OperatorId) -> Vec<Cuttable> {
        let (flow, classes) = (self.search.flow, &self.search.classes);
        let refined = &flow.node(operator).refined;
        let is_weight =
            |&input: &usize| flow.is_parameter(self.wiring.trace(flow, flow.graph.operators[operator].inputs[input]).0);
        let weight = (0..refined.inputs.len()).find(is_weight).filter(|_| {
            matches!(self.wiring.families[operator], Family::Product { .. } | Family::Lookup | Family::Convolution)
        });
        let factor = |factor: usize| Cuttable {
            id: factor as PartId,
            meaning: classes.classes[classes.of_factor(flow, operator, factor)].meaning,
            in_weight: weight.is_some_and(|input| refined.inputs[input].parts[factor].is_some()),
            is_routed: false,
        };
        refined.cuttable().map(factor).collect()
    }

    /// The plan that needs the least memory, unless even that does not fit.
    fn leanest(&self, settings: Settings, routes: &mut Routes) -> Result<Candidate, Error> {
        let (search, mut offers) = (self.search, Offers::new(self, settings));
        let menus = match search.options.recipe {
            Some(recipe) => self.menus(&mut offers, routes, Within::Recipe(recipe)),
            None if self.is_exact() => self.menus(&mut offers, routes, Within::All),
            None => self.menus(&mut offers, routes, Within::Extremes),
        };
        let space = Space::new(&offers, &menus, routes);
        let least = space.problem().and_then(|problem| leanest(&space, &problem, &mut Solver::new(&problem), u64::MAX));
        match least.filter(|least| least.objective < FORBIDDEN) {
            Some(least) if least.peak.bytes <= search.limit => Ok(least),
            Some(least) => Err(Error::NothingFits(Box::new(Shortfall { has_fixed_types: true, ..describe::shortfall(search, &least) }))),
            None => Err(Error::Options(
                "the pins cannot all hold: MindSpore stores a parameter just as its readers cut it, so each needs a strategy that cuts it as pinned, and they must all cut it alike".into(),
            )),
        }
    }
}

impl Trial {
    fn line(&self) -> Option<Baseline> {
        self.fit.line(self.recipe?)
    }
}
