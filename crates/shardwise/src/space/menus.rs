//! What the solver's variables and choices stand for, from a plan back to them.

use index_vec::index_vec;
use shardwise_graph::OperatorId;
use shardwise_layout::Strategy;
use shardwise_spmd::Sharding;

use super::Space;
use super::blueprint::{KindId, Subject, Variable};

impl Space<'_> {
    /// The costs between pairs that its problem has.
    pub fn cells(&self) -> usize {
        let rows = |kind: KindId| self.domains[kind].rows();
        self.blueprint.link_kinds.iter().map(|link| rows(link.from.kind) * rows(link.to.kind)).sum()
    }

    /// The operator that a variable decides, and a number that variables with the same choices share.
    pub fn operator_of(&self, variable: usize) -> Option<(OperatorId, usize)> {
        let Variable { subject: Subject::Operator(operator), kind } = self.blueprint.variables[variable] else {
            return None;
        };
        Some((operator, kind.index()))
    }

    /// That of one row of an operator's variable.
    pub fn strategy(&self, variable: usize, row: usize) -> Strategy {
        let domain = &self.domains[self.blueprint.variables[variable].kind];
        domain.strategy(domain.choices.partition_point(|own| (own.row as usize) < row))
    }

    /// The choices that stand for a plan. Where it holds a tensor in a way that is never worthwhile here, as a recipe
    /// may, the leanest way with the same layouts stands in.
    pub fn choices(&self, plan: &Sharding) -> Option<Vec<usize>> {
        let mut last = index_vec![0; self.domains.len()];
        let choose = |variable: &Variable| {
            let domain = &self.domains[variable.kind];
            let row = match variable.subject {
                Subject::Operator(operator) => &plan.strategies[operator].as_ref()?.0,
                Subject::Tensor(root) => &plan.holdings[root].as_ref()?.used.gradient,
            };
            let holds_alike = |&choice: &usize| {
                domain.holdings(choice).all(|(input, own)| match variable.subject {
                    Subject::Tensor(root) => plan.holdings[root].as_ref() == Some(own),
                    Subject::Operator(operator) => {
                        self.flow.root_of(self.flow.graph.operators[operator].inputs[input]).is_some_and(
                            |(root, parts)| plan.holdings[root] == Some(own.renumber(|part| parts[usize::from(part)])),
                        )
                    }
                })
            };
            // Equal layers mostly choose alike.
            let all = [last[variable.kind]].into_iter().chain(0..domain.choices.len());
            let mut in_row = all.filter(|&choice| domain.strategy(choice).0 == *row);
            last[variable.kind] = in_row.clone().find(holds_alike).or_else(|| in_row.next_back())?;
            Some(last[variable.kind])
        };
        self.has_plans().then(|| self.blueprint.variables.iter().map(choose).collect())?
    }
}
