//! Solves a plan's problem again with some operators held to other strategies.

use itertools::Itertools;
use shardwise_solver::{Limits, Problem, Solution, Totals};

use super::{Alternative, Alternatives, difference};
use crate::Plan;

pub(super) struct Trials<'a> {
    plan: &'a Plan,
    kept: &'a Alternatives,
    problem: Problem,
    /// What the plan's own choices come to, and the bytes that they could have.
    own: Totals,
    room: Limits,
}

impl<'a> Trials<'a> {
    pub fn new(plan: &'a Plan, kept: &'a Alternatives) -> Option<Self> {
        let problem = kept.problem()?;
        let own = problem.evaluate(&kept.choices);
        let room = Limits { bytes: own.bytes.saturating_add(kept.spare_bytes), ..Limits::NONE };
        Some(Self { plan, kept, problem, own, room })
    }

    /// `group` has variables, in order, with their common menu. Gives the objective with their present row, and the
    /// `most` best other rows against it.
    ///
    /// A solve in which they may take any row that is not yet tried names the next to try, and bounds all the rest.
    pub fn compare(&self, group: &[(usize, usize)], most: usize) -> Option<(u64, Vec<Alternative>)> {
        let (forced, menu) = (&group.iter().map(|own| own.0).collect_vec(), &self.kept.menus[group.first()?.1]);
        let choices = self.problem.choices().collect_vec();
        let row = |variable: usize, chosen: &[usize]| choices[variable][chosen[variable]].row;
        let mut tried = vec![row(forced[0], &self.kept.choices)];
        let better = self.within_limit(forced, tried[0], &self.kept.choices).filter(|own| own.cost < self.own.cost);
        let base = &better.map_or_else(|| self.kept.choices.clone(), |own| own.choices);
        let was = self.problem.evaluate(base);

        let alternative = |own: u32| {
            let fitting = self.within_limit(forced, own, base);
            let fits = fitting.is_some();
            let found =
                fitting.or_else(|| self.problem.solve_forced(forced, &|row| row == own, base, Limits::NONE).ok())?;
            let operators = self.kept.operators.iter().enumerate().filter_map(|(at, own)| Some((at, (*own)?.0)));
            let changed = operators.filter(|&(at, _)| row(at, &found.choices) != row(at, base));
            let others = changed.filter(|(at, _)| forced.binary_search(at).is_err());
            Some(Alternative {
                cutting: menu.get(own as usize)?.clone(),
                fits,
                extra_objective: difference(found.cost, was.cost),
                least_extra_objective: difference(found.lower_bound, was.cost),
                extra_bytes: difference(self.bytes(self.problem.evaluate(&found.choices)), self.bytes(was)),
                changes: others.map(|(_, operator)| self.plan.operators[operator].name.clone()).collect(),
            })
        };
        let mut best = Vec::<Alternative>::new();
        for (limits, is_over) in [(self.room, false), (Limits::NONE, true)] {
            while let Ok(next) = self.problem.solve_forced(forced, &|row| !tried.contains(&row), base, limits) {
                let bound = (is_over, difference(next.cost, was.cost));
                if best.iter().filter(|own| (!own.fits, own.extra_objective) <= bound).count() >= most {
                    break;
                }
                let rows = forced.iter().map(|&variable| row(variable, &next.choices));
                let (_, commonest) = rows.sorted().dedup_with_count().max()?;
                tried.push(commonest);
                best.extend(alternative(commonest));
            }
        }
        let ranked = best.into_iter().sorted_by_key(|own| (!own.fits, own.extra_objective, own.extra_bytes));
        Some((was.cost, ranked.take(most).collect()))
    }

    /// The simulated peak has room for the plan's largest operator, so a larger one adds what it has more.
    fn bytes(&self, totals: Totals) -> u64 {
        totals.bytes.saturating_add(totals.scratch.saturating_sub(self.own.scratch))
    }

    fn within_limit(&self, forced: &[usize], row: u32, near: &[usize]) -> Option<Solution> {
        let solve = |limits| self.problem.solve_forced(forced, &|own| own == row, near, limits).ok();
        let loose = solve(self.room)?;
        if self.bytes(self.problem.evaluate(&loose.choices)) <= self.room.bytes {
            return Some(loose);
        }
        let in_row = self.problem.choices().nth(forced[0])?.iter().filter(|own| own.row == row);
        let scratch = in_row.map(|own| own.scratch).min()?.max(self.own.scratch);
        let bytes = self.room.bytes.checked_sub(scratch - self.own.scratch)?;
        Some(Solution { lower_bound: loose.lower_bound, ..solve(Limits { bytes, scratch, ..Limits::NONE })? })
    }
}
