//! The plans that exist on one mesh, as a problem for the solver.

mod blueprint;
mod domain;
mod limit;
mod links;
mod menus;
mod narrowing;
mod pacing;
mod prices;
mod storage;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use shardwise_graph::TensorId;
use shardwise_layout::{Hop, Layout, PartId, Route, Router};
use shardwise_solver::{Choice, Problem, Solver, VariableId};
use shardwise_spmd::{Flow, Sharding, Staging};

pub(crate) use self::blueprint::{Blueprint, Cuttable, Held};
use self::blueprint::{KindId, RouterId, Subject};
use self::domain::Domain;
pub(crate) use self::domain::scratch;
pub(crate) use self::limit::{MOST_AXES, open_classes};
pub(crate) use self::narrowing::Narrowing;
pub(crate) use self::pacing::Pacing;
pub(crate) use self::prices::Prices;
pub(crate) use self::storage::Holder;
use crate::recipe::AxisUse;

pub(crate) struct Space<'a> {
    /// That of one microbatch, and that of the global batch.
    pub flow: &'a Flow<'a>,
    pub whole: &'a Flow<'a>,
    /// What its plans are given, until a better one is found for them.
    pub staging: Staging,
    pub recipe: Option<Vec<AxisUse>>,
    blueprint: &'a Blueprint,
    pub prices: Prices<'a>,
    domains: IndexVec<KindId, Domain>,
    /// Those that some plan has needed for its routes.
    routers: IndexVec<RouterId, OnceCell<Router>>,
}

impl<'a> Space<'a> {
    /// With a recipe, which says what each axis is for, only the plans that follow it.
    pub fn new(
        [flow, whole]: [&'a Flow<'a>; 2],
        blueprint: &'a Blueprint,
        prices: Prices<'a>,
        recipe: Option<Vec<AxisUse>>,
        narrowing: Narrowing,
        staging: Staging,
    ) -> Self {
        let kinds = blueprint.kinds.iter().zip(narrowing.allowed(blueprint, prices.mesh()));
        let domains =
            kinds.map(|(kind, allowed)| Domain::new(kind, flow, &prices, recipe.as_deref(), &allowed)).collect();
        let routers = blueprint.routers.iter().map(|_| OnceCell::new()).collect();
        Self { flow, whole, staging, recipe, blueprint, prices, domains, routers }
    }

    /// Pins may leave some variable no choice.
    pub fn has_plans(&self) -> bool {
        self.domains.iter().all(|domain| !domain.choices.is_empty())
    }

    /// No plan on this mesh holds less through the step.
    pub fn least_bytes(&self) -> u64 {
        self.sum(|domain| domain.least(|choice| choice.bytes))
    }

    /// The same for activations alone.
    pub fn least_kept(&self) -> u64 {
        self.sum(Domain::least_kept)
    }

    fn sum(&self, measure: impl Fn(&Domain) -> u64) -> u64 {
        let all = |(domain, &count): (&Domain, &u64)| measure(domain).saturating_mul(count);
        self.domains.iter().zip(&self.blueprint.kind_counts).map(all).fold(0, u64::saturating_add)
    }

    /// In every plan on this mesh, some operator works on this much at once.
    pub fn least_scratch(&self) -> u64 {
        self.domains.iter().map(|domain| domain.least(|choice| choice.scratch)).max().unwrap_or(0)
    }

    /// No plan on this mesh that fits has a lower objective, even if routes cost nothing.
    pub fn bound_without_routes(&self, limit: u64) -> u64 {
        Solver::new(&self.unlinked().0).lower_bound(limit)
    }

    fn unlinked(&self) -> (Problem, Vec<VariableId>) {
        let mut problem = Problem::default();
        let domains: IndexVec<KindId, _> =
            self.domains.iter().map(|domain| problem.add_domain(domain.rows(), domain.choices.clone())).collect();
        let variables: Vec<_> =
            self.blueprint.variables.iter().map(|variable| problem.add_variable(domains[variable.kind])).collect();
        (problem, variables)
    }

    pub fn problem(&self) -> Problem {
        let (mut problem, variables) = self.unlinked();
        let mut tables = vec![None; self.blueprint.link_kinds.len()];
        self.each_table(|links, costs| {
            let [from, to] = self.ends(links[0]).map(|kind| self.domains[kind].rows());
            let table = problem.add_table(from, to, costs);
            links.iter().for_each(|&link| tables[link] = Some(table));
        });
        for link in &self.blueprint.links {
            problem.connect(variables[link.from], variables[link.to], tables[link.kind].expect("a link has a table"));
        }
        problem
    }

    /// The problem in which all variables of a kind choose alike. It is as small as one layer's.
    pub fn folded(&self) -> Problem {
        let (blueprint, mut problem) = (self.blueprint, Problem::default());
        let counts = &blueprint.kind_counts;
        let times = u64::saturating_mul;
        let all = |(kind, domain): (KindId, &Domain)| {
            let all = |own: &Choice| Choice {
                cost: times(counts[kind], own.cost),
                bytes: times(counts[kind], own.bytes),
                ..*own
            };
            domain.choices.iter().map(all).collect_vec()
        };
        let mut choices: IndexVec<KindId, _> = self.domains.iter_enumerated().map(all).collect();
        let mut tables = Vec::new();
        self.each_table(|links, costs| {
            for &link in links {
                let ([from, to], count) = (self.ends(link), blueprint.link_counts[link]);
                if from == to {
                    let diagonal = |row: u32| times(count, costs[row as usize * (self.domains[to].rows() + 1)]);
                    choices[to].iter_mut().for_each(|own| own.cost = own.cost.saturating_add(diagonal(own.row)));
                } else {
                    tables.push((from, to, costs.iter().map(|&price| times(count, price)).collect()));
                }
            }
        });
        let variable = |(domain, choices): (&Domain, _)| {
            let domain = problem.add_domain(domain.rows(), choices);
            problem.add_variable(domain)
        };
        let variables: IndexVec<KindId, _> = self.domains.iter().zip(choices).map(variable).collect();
        for (from, to, table) in tables {
            let table = problem.add_table(self.domains[from].rows(), self.domains[to].rows(), table);
            problem.connect(variables[from], variables[to], table);
        }
        problem
    }

    /// The kinds of variable that a kind of link joins.
    fn ends(&self, link: usize) -> [KindId; 2] {
        let kind = &self.blueprint.link_kinds[link];
        [kind.from.kind, kind.to.kind]
    }

    /// The route that the tables priced.
    pub fn route(&self, root: TensorId, from: &Layout, to: &Layout) -> Route {
        let (router, parts) = self.blueprint.routed[root].as_ref().expect("a root that is used has a router");
        let inward = |layout: &Layout| layout.renumber(|part| parts[usize::from(part)]);
        let outward =
            |part| parts.iter().position(|&own| own == part).expect("the router's parts are the root's") as PartId;
        let route = self.routers[*router].get_or_init(|| self.router(*router)).route(&inward(from), &inward(to));
        route.into_iter().map(|hop| Hop { to: hop.to.renumber(outward), ..hop }).collect()
    }

    /// The plan that the solver's choices stand for.
    pub fn sharding(&self, choices: &[usize]) -> Sharding {
        let graph = self.flow.graph;
        let mut strategies = index_vec![None; graph.operators.len()];
        let mut holdings = index_vec![None; graph.tensors.len()];
        for (variable, &choice) in self.blueprint.variables.iter().zip(choices) {
            let domain = &self.domains[variable.kind];
            match variable.subject {
                Subject::Tensor(root) => {
                    holdings[root] = domain.holdings(choice).next().map(|(_, holding)| holding.clone())
                }
                Subject::Operator(operator) => {
                    strategies[operator] = Some(domain.strategy(choice));
                    for (input, holding) in domain.holdings(choice) {
                        let (root, parts) =
                            self.flow.root_of(graph.operators[operator].inputs[input]).expect("only roots are held");
                        holdings[root] = Some(holding.renumber(|part| parts[usize::from(part)]));
                    }
                }
            }
        }
        Sharding { mesh: self.prices.mesh().clone(), strategies, holdings, staging: self.staging.clone() }
    }

    /// For each kind, its variables, and its choices from the one that takes the least memory.
    pub fn leanest_first(&self) -> Vec<(Vec<usize>, Vec<usize>)> {
        let mut members = index_vec![Vec::new(); self.domains.len()];
        self.blueprint.variables.iter().enumerate().for_each(|(index, own)| members[own.kind].push(index));
        let of_kind = |(variables, domain): (Vec<usize>, &Domain)| {
            let bytes = |&choice: &usize| {
                let own = &domain.choices[choice];
                own.bytes.saturating_mul(variables.len() as u64).saturating_add(own.scratch)
            };
            let choices = (0..domain.choices.len()).sorted_by_key(bytes).collect();
            (variables, choices)
        };
        members.into_iter().zip(&self.domains).map(of_kind).collect()
    }
}
