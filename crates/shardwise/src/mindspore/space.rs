//! Some strategies for each operator, as a problem for the solver.

use std::rc::Rc;

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use shardwise_solver::{Choice, DomainId, Problem, TableId, VariableId};
use shardwise_spmd::Overlap;
use smallvec::SmallVec;

use super::grid::Row;
use super::offers::{Given, Offer, Offers};
use super::routes::{Routes, reshaped};
use super::wiring::{End, Readers, Wiring};
use crate::search::{Candidate, Plans};

/// The price of what MindSpore cannot do. No plan comes near it.
pub(super) const FORBIDDEN: u64 = 1 << 52;

pub(super) struct Space<'a> {
    pub offers: &'a Offers<'a>,
    pub menus: &'a Menus,
    pub problem: Problem,
    /// For each variable after the operators': whose output it carries, its readers, and its rows.
    fans: Vec<(End, &'a Readers, Rc<[Carried]>)>,
}

/// What each operator may choose from.
pub(super) struct Menus {
    /// Each with its kind.
    lists: Vec<(usize, Vec<Rc<Offer>>)>,
    of_variable: Vec<usize>,
}

/// MindSpore routes a tensor from its producer to each reader, and merges the routes that are the same. So a tensor with
/// several readers has a variable, which says either where the producer left it or where all the readers want it.
#[derive(Clone, Copy, PartialEq)]
enum Carried {
    AsGiven(Given),
    Shared(usize),
}

/// A menu, with an input or an output of its operator.
type Side = (usize, usize);

impl Menus {
    /// `rows` gives a menu from a variable's kind and its `key`. Variables with the same of both share it.
    pub fn new<K: std::hash::Hash + Eq + Copy>(
        offers: &mut Offers,
        routes: &mut Routes,
        key: impl Fn(usize) -> K,
        rows: impl Fn(usize, K) -> Vec<Row>,
    ) -> Self {
        let mut keys = IndexSet::<_, FxBuildHasher>::default();
        let variables = offers.planner.wiring.variables.iter().enumerate();
        let of_variable = variables.map(|(variable, &(_, kind))| keys.insert_full((kind, key(variable))).0).collect();
        let list =
            |(kind, key)| (kind, rows(kind, key).into_iter().filter_map(|row| offers.get(kind, row, routes)).collect());
        Self { lists: keys.into_iter().map(list).collect(), of_variable }
    }

    pub fn of(&self, variable: usize) -> &[Rc<Offer>] {
        &self.lists[self.of_variable[variable]].1
    }

    pub fn index(&self, variable: usize) -> usize {
        self.of_variable[variable]
    }

    /// About how many costs between pairs its problem has.
    pub fn cells(&self, wiring: &Wiring) -> usize {
        wiring.cells(|variable| self.index(variable), |menu| self.lists[menu].1.len())
    }

    pub fn all(&self) -> impl Iterator<Item = &[Rc<Offer>]> {
        (0..self.of_variable.len()).map(|variable| self.of(variable))
    }

    fn side(&self, (variable, operand): End) -> Side {
        (self.of_variable[variable], operand)
    }

    fn reads(&self, (menu, input): Side) -> Vec<usize> {
        self.lists[menu].1.iter().map(|offer| offer.reads[input]).collect()
    }

    fn gives(&self, (menu, output): Side) -> Vec<Given> {
        self.lists[menu].1.iter().map(|offer| offer.gives[output]).collect()
    }
}

struct Draft<'a> {
    offers: &'a Offers<'a>,
    menus: &'a Menus,
    routes: &'a mut Routes,
    problem: Problem,
}

impl<'a> Space<'a> {
    pub fn new(offers: &'a Offers<'a>, menus: &'a Menus, routes: &mut Routes) -> Self {
        let (wiring, mut fans) = (&offers.planner.wiring, Vec::new());
        let mut draft = Draft { offers, menus, routes, problem: Problem::default() };
        let domains =
            menus.lists.iter().map(|(_, list)| draft.domain(list.iter().map(|offer| offer.choice))).collect_vec();
        menus.of_variable.iter().for_each(|&menu| _ = draft.problem.add_variable(domains[menu]));
        let id = |(variable, _): End| VariableId::new(variable);

        let (mut known_tables, mut known_fans) = (FxHashMap::default(), FxHashMap::default());
        for (source, readers) in &wiring.activations {
            let (from, sides) =
                (menus.side(*source), readers.iter().map(|&end| menus.side(end)).collect::<SmallVec<[_; 2]>>());
            if let [to] = sides[..] {
                let table = *known_tables.entry((from, to)).or_insert_with(|| draft.direct(from, to));
                draft.problem.connect(id(*source), id(readers[0]), table);
                continue;
            }
            let (rows, domain, tables) =
                known_fans.entry((from, sides)).or_insert_with_key(|(_, sides)| draft.fan(from, sides));
            let fan = draft.problem.add_variable(*domain);
            draft.problem.connect(id(*source), fan, tables[0]);
            readers
                .iter()
                .zip(&tables[1..])
                .for_each(|(&reader, &table)| draft.problem.connect(fan, id(reader), table));
            fans.push((*source, readers, Rc::clone(rows)));
        }
        for (&first, &other) in wiring.ties.iter().flat_map(|readers| std::iter::repeat(&readers[0]).zip(&readers[1..]))
        {
            if first.0 != other.0 {
                let [ones, others] = [first, other].map(|end| menus.reads(menus.side(end)));
                let table = draft.table(&ones, &others, |one, other| forbid_unless(one == other));
                draft.problem.connect(id(first), id(other), table);
            }
        }
        Self { offers, menus, problem: draft.problem, fans }
    }

    /// Each operator's row.
    pub fn rows(&self, choices: &[usize]) -> Vec<Row> {
        self.menus.all().zip(choices).map(|(menu, &choice)| menu[choice].row).collect()
    }

    /// The cheapest choices that give the operators these rows, if their menus have them.
    pub fn choices(&self, rows: &[Row]) -> Option<Vec<usize>> {
        let position = |(menu, row): (&[Rc<Offer>], &Row)| menu.iter().position(|offer| offer.row == *row);
        let mut choices: Vec<_> = self.menus.all().zip(rows).map(position).collect::<Option<_>>()?;
        for &((source, output), readers, ref copies) in &self.fans {
            let chosen = |variable: usize| &self.menus.of(variable)[choices[variable]];
            let shared = readers.iter().map(|&(reader, input)| chosen(reader).reads[input]).all_equal_value();
            let copy = shared.map_or(Carried::AsGiven(chosen(source).gives[output]), Carried::Shared);
            choices.push(copies.iter().position(|&own| own == copy)?);
        }
        Some(choices)
    }
}

impl Draft<'_> {
    fn domain(&mut self, choices: impl Iterator<Item = Choice>) -> DomainId {
        let choices = (0..).zip(choices).map(|(row, choice)| Choice { row, ..choice }).collect_vec();
        self.problem.add_domain(choices.len(), choices)
    }

    fn table<A: Copy, B: Copy>(&mut self, rows: &[A], columns: &[B], price: impl FnMut(A, B) -> u64) -> TableId {
        self.problem.add_table(rows.len(), columns.len(), cells(rows, columns, price))
    }

    /// The prices of the routes to a reader's input.
    fn fares(&mut self, (menu, input): Side) -> impl FnMut(Given, usize) -> u64 {
        let (planner, whole) = (self.offers.planner, self.routes.whole());
        let kind = &planner.wiring.kinds[self.menus.lists[menu].0];
        let node = &planner.search.flow.nodes[kind.node];
        let (element, (source, _)) =
            (node.inputs[input], kind.feeds[input].source(planner.search.flow, kind.node, input));
        let reshaped = reshaped(source, &node.refined.inputs[input].shape);
        let bytes = node.refined.inputs[input].shape.elements().saturating_mul(element.dtype.bytes());
        let mut fares = self.routes.fares(&self.offers.prices, bytes, element.gradient);
        move |from, to| fares.between(from.places, if from.misaligned & reshaped == 0 { to } else { whole })
    }

    fn direct(&mut self, from: Side, to: Side) -> TableId {
        let (given, wanted) = (self.menus.gives(from), self.menus.reads(to));
        let prices = cells(&given, &wanted, self.fares(to));
        self.problem.add_table(given.len(), wanted.len(), prices)
    }

    /// Its rows and their domain, and the tables from the producer and to each reader.
    fn fan(&mut self, from: Side, readers: &[Side]) -> (Rc<[Carried]>, DomainId, Vec<TableId>) {
        let (given, wanted) =
            (self.menus.gives(from), readers.iter().map(|&side| self.menus.reads(side)).collect_vec());
        let shared =
            wanted[0].iter().copied().unique().filter(|places| wanted[1..].iter().all(|own| own.contains(places)));
        let copies: Rc<[Carried]> =
            given.iter().copied().unique().map(Carried::AsGiven).chain(shared.map(Carried::Shared)).collect();
        let mut fare = self.fares(readers[0]);
        let there = cells(&given, &copies, |given, copy| match copy {
            Carried::AsGiven(own) => forbid_unless(own == given),
            Carried::Shared(places) => fare(given, places),
        });
        let mut onward = |copy, wanted| match copy {
            Carried::AsGiven(given) => fare(given, wanted),
            Carried::Shared(places) => forbid_unless(places == wanted),
        };
        let onward = wanted.iter().map(|own| (copies.len(), own.len(), cells(&copies, own, &mut onward))).collect_vec();
        drop(fare);
        let tables = [(given.len(), copies.len(), there)].into_iter().chain(onward);
        let tables = tables.map(|(rows, columns, prices)| self.problem.add_table(rows, columns, prices)).collect();
        let domain = self.domain(copies.iter().map(|_| Choice { row: 0, cost: 0, bytes: 0, scratch: 0 }));
        (copies, domain, tables)
    }
}

fn cells<A: Copy, B: Copy>(rows: &[A], columns: &[B], mut price: impl FnMut(A, B) -> u64) -> Vec<u64> {
    let mut cells = Vec::with_capacity(rows.len() * columns.len());
    rows.iter().for_each(|&row| cells.extend(columns.iter().map(|&column| price(row, column))));
    cells
}

fn forbid_unless(is_allowed: bool) -> u64 {
    if is_allowed { 0 } else { FORBIDDEN }
}

impl Plans for Space<'_> {
    fn problem(&self) -> Option<Problem> {
        self.menus.all().all(|menu| !menu.is_empty()).then(|| self.problem.clone())
    }

    /// No setting holds MindSpore's collectives back, so less overlap is no way to fit.
    fn play(&self, choices: &[usize], objective: u64, _: Overlap) -> Candidate {
        let chosen = self.menus.all().zip(choices).map(|(menu, &choice)| &*menu[choice]);
        super::program::play(self.offers, chosen, objective)
    }

    fn overlap(&self) -> Overlap {
        self.offers.prices.overlap
    }

    fn is_recipe(&self) -> bool {
        false
    }

    fn least_bytes(&self) -> u64 {
        self.menus
            .all()
            .filter_map(|menu| menu.iter().map(|offer| offer.choice.bytes).min())
            .fold(0, u64::saturating_add)
    }

    fn least_scratch(&self) -> u64 {
        self.menus.all().filter_map(|menu| menu.iter().map(|offer| offer.choice.scratch).min()).max().unwrap_or(0)
    }

    /// A change to one kind alone would part it from the variables of its tensors.
    fn leanest_first(&self) -> Vec<(Vec<usize>, Vec<usize>)> {
        Vec::new()
    }
}
