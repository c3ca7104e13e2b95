//! The best answer in which some variables may take only some rows, and all the others are chosen again.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::problem::{Assignment, Problem, Totals, VariableId};
use crate::{Choice, Limits, Solution, Solver, Unsolved};

impl Problem {
    /// The choices of each variable.
    pub fn choices(&self) -> impl ExactSizeIterator<Item = &[Choice]> {
        self.variables.iter().map(|variable| self.domains[variable.domain].choices.as_slice())
    }

    /// Each of the `forced` variables, which are distinct, takes a row that `allows`. Away from them, the answer keeps
    /// the choices in `near` if that costs nothing, so that what differs from `near` is what they bring about.
    pub fn solve_forced(
        &self,
        forced: &[usize],
        allows: &dyn Fn(u32) -> bool,
        near: &[usize],
        limits: Limits,
    ) -> Result<Solution, Unsolved> {
        let (mut narrowed, mut domains) = (self.clone(), FxHashMap::default());
        for &variable in forced {
            let (id, domain) = (self.variables[variable].domain, self.domain(variable.into()));
            narrowed.variables[variable].domain = *domains.entry(id).or_insert_with(|| {
                narrowed.add_domain(domain.rows, domain.choices.iter().filter(|own| allows(own.row)).copied().collect())
            });
        }
        let mut solution = Solver::new(&narrowed).solve(limits)?;
        for &variable in forced {
            let mut allowed = self.domain(variable.into()).choices.iter().positions(|own| allows(own.row));
            solution.choices[variable] = allowed.nth(solution.choices[variable]).expect("the choice is allowed");
        }
        let Assignment { choices, totals: Totals { cost, bytes, scratch } } =
            Assignment::new(self, self.around(forced, near, &solution.choices));
        let is_as_good = cost <= solution.cost && bytes <= limits.bytes && scratch <= limits.scratch;
        Ok(if is_as_good { Solution { choices, cost, bytes, ..solution } } else { solution })
    }

    /// `near`, with the choices of `found` as far from the forced variables as their rows differ.
    fn around(&self, forced: &[usize], near: &[usize], found: &[usize]) -> Vec<usize> {
        let moves = |id: &VariableId| self.chosen(*id, near).row != self.chosen(*id, found).row;
        let mut choices = near.to_vec();
        let mut stack = forced.iter().copied().map(VariableId::new).filter(moves).collect_vec();
        while let Some(id) = stack.pop() {
            if std::mem::replace(&mut choices[id.index()], found[id.index()]) != found[id.index()] {
                stack.extend(self.variables[id].links.iter().map(|link| link.neighbour).filter(moves));
            }
        }
        choices
    }
}
