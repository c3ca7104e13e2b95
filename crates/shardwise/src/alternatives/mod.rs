//! The problem that a plan was chosen from, kept in the plan so that it can be solved again with something changed.

mod explain;
mod trade;
mod trials;

use std::hash::Hash;

use indexmap::IndexMap;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_solver::{Problem, Stored};

pub use self::explain::{Alternative, Explanation, Group};
pub use self::trade::Trade;
use crate::{Cuts, Mesh};

/// The most costs between pairs that a plan file is made to hold.
pub(crate) const MOST_CELLS: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Alternatives {
    problem: Stored,
    /// The plan's, and how far the simulator found them under the limit.
    choices: Vec<usize>,
    spare_bytes: u64,
    /// For each variable that stands for an operator, its index among the plan's, and its menu.
    operators: Vec<Option<(usize, usize)>>,
    /// What each row means. Equal operators share one.
    menus: Vec<Vec<Cutting>>,
    pub(crate) scope: Scope,
}

/// An operator's strategy, as the plan's operators have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cutting {
    pub strategy: Cuts,
    pub cuts: Vec<Option<String>>,
}

/// What narrows the alternatives, besides the plan's mesh, schedule and pins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// Each axis does what a recipe says.
    pub follows_recipe: bool,
    /// Only strategies that differ from the plan's by one halving are kept.
    #[serde(default)]
    pub is_near: bool,
    /// These axes do as in the plan, because the whole problem is too large to keep.
    pub fixed_axes: Vec<usize>,
}

impl Alternatives {
    /// `choices` are the plan's, which leaves `spare_bytes` of its limit.
    ///
    /// `operator_of` gives for a variable the index of its operator, if it has one, and a key that is equal where rows
    /// mean the same. `describe` says what a row of a variable means, and is asked for one variable of each key.
    pub(crate) fn new<K: Eq + Hash>(
        problem: &Problem,
        choices: Vec<usize>,
        spare_bytes: u64,
        operator_of: impl Fn(usize) -> Option<(usize, K)>,
        describe: impl Fn(usize, usize) -> Cutting,
    ) -> Self {
        let mut menus = IndexMap::new();
        let operators = problem.choices().enumerate().map(|(variable, own)| {
            let (operator, key) = operator_of(variable)?;
            let entry = menus.entry(key);
            let menu = entry.index();
            let rows = || own.iter().map(|choice| choice.row as usize + 1).max().unwrap_or(0);
            entry.or_insert_with(|| (0..rows()).map(|row| describe(variable, row)).collect_vec());
            Some((operator, menu))
        });
        let operators = operators.collect();
        let menus = menus.into_values().collect();
        Self { problem: Stored::new(problem), choices, spare_bytes, operators, menus, scope: Scope::default() }
    }

    /// Whether they can be those of a plan on this mesh with so many operators.
    pub(crate) fn are_of(&self, mesh: &Mesh, operators: usize) -> bool {
        self.menus.iter().flatten().all(|own| own.cuts.len() == mesh.rank())
            && self.operators.iter().flatten().all(|&(operator, menu)| operator < operators && menu < self.menus.len())
    }

    /// `None` if it does not go with the choices and the menus.
    fn problem(&self) -> Option<Problem> {
        let problem = self.problem.problem(MOST_CELLS as u32)?;
        let is_sound = problem.choices().len() == self.choices.len()
            && self.choices.len() == self.operators.len()
            && itertools::izip!(problem.choices(), &self.choices, &self.operators).all(|(own, &chosen, operator)| {
                let rows = operator.map_or(usize::MAX, |(_, menu)| self.menus[menu].len());
                own.get(chosen).is_some_and(|choice| (choice.row as usize) < rows)
            });
        is_sound.then_some(problem)
    }
}

fn difference(new: u64, old: u64) -> i64 {
    new.checked_signed_diff(old).unwrap_or(if new > old { i64::MAX } else { i64::MIN })
}
