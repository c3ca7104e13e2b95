//! What each other strategy of some operators would cost the whole plan.

use std::cmp::Reverse;

use indexmap::IndexMap;
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use shardwise_import::NamePattern;

use super::trials::Trials;
use super::{Cutting, Scope};
use crate::plan_file::OperatorPlan;
use crate::{Error, Objective, Plan};

/// Each takes many solves, so only so many are worked out.
const MOST_GROUPS: usize = 4;

#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    /// The objective is in nanoseconds that stand in for the step time, or in weighted bytes. It is not simulated.
    pub minimised: Objective,
    /// `None` if the plan file has no alternatives.
    pub scope: Option<Scope>,
    /// The heaviest first.
    pub groups: Vec<Group>,
    /// The operators that also match, in lighter groups.
    pub left_out: Vec<String>,
}

/// Equal operators that are cut alike, and change together.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub operators: Vec<String>,
    /// Their places among the plan's operators.
    #[serde(skip)]
    pub indices: Vec<usize>,
    pub kind: String,
    #[serde(flatten)]
    pub chosen: Cutting,
    /// Of the best plan in which they are cut as now. `None` if no search decides them.
    pub objective: Option<u64>,
    /// How many strategies they could take, their own included.
    pub strategies: usize,
    /// The cheapest first, and then those that do not fit.
    pub alternatives: Vec<Alternative>,
}

/// The best plan in which a group takes another strategy, against the best in which it takes its own.
#[derive(Clone, Debug, Serialize)]
pub struct Alternative {
    #[serde(flatten)]
    pub cutting: Cutting,
    /// If not, the other figures are those with no limit on memory.
    pub fits: bool,
    pub extra_objective: i64,
    /// The solver has proved that it is no less.
    pub least_extra_objective: i64,
    /// On each device, as the solver counts them.
    pub extra_bytes: i64,
    /// The other operators that then take another strategy.
    pub changes: Vec<String>,
}

impl Plan {
    /// `pattern` is an operator's name, or a glob for names of operators, modules or parameters, or a module's name or
    /// the end of one. Each group gets its `most` next-best strategies.
    pub fn explain(&self, pattern: &str, most: usize) -> Result<Explanation, Error> {
        let kept = self.alternatives.as_ref().map(|own| &own.0);
        let damaged = || Error::Options("the plan's `alternatives` field is damaged: plan again".into());
        let trials = kept.map(|own| Trials::new(self, own).ok_or_else(damaged)).transpose()?;
        let variables: FxHashMap<usize, (usize, usize)> =
            (kept.iter().flat_map(|own| own.operators.iter().enumerate()))
                .filter_map(|(variable, own)| own.map(|(operator, menu)| (operator, (variable, menu))))
                .collect();

        let mut matched = matching(&self.operators, pattern)?;
        if matched.iter().any(|operator| variables.contains_key(operator)) {
            matched.retain(|operator| variables.contains_key(operator));
        }
        let mut groups = IndexMap::<_, Vec<usize>>::new();
        for index in matched {
            let (own, menu) = (&self.operators[index], variables.get(&index).map(|&(_, menu)| menu));
            groups.entry((menu, &own.kind, &own.cuts, &own.inputs)).or_default().push(index);
        }
        let flops = |group: &Vec<usize>| group.iter().map(|&index| self.operators[index].forward_flops).sum::<u128>();
        let mut groups = groups.into_values().sorted_by_key(|group| Reverse(flops(group)));

        let names = |indices: &[usize]| indices.iter().map(|&index| self.operators[index].name.clone()).collect_vec();
        let group = |indices: Vec<usize>| {
            let own = indices.iter().filter_map(|index| variables.get(index)).copied().sorted().collect_vec();
            let (objective, alternatives) = trials.as_ref().and_then(|trials| trials.compare(&own, most)).unzip();
            let first = &self.operators[indices[0]];
            Group {
                operators: names(&indices),
                kind: first.kind.clone(),
                chosen: Cutting { strategy: first.strategy.clone(), cuts: first.cuts.clone() },
                objective,
                strategies: kept.zip(own.first()).map_or(1, |(kept, &(_, menu))| kept.menus[menu].len()),
                alternatives: alternatives.unwrap_or_default(),
                indices,
            }
        };
        Ok(Explanation {
            minimised: self.search.minimised,
            scope: kept.map(|own| own.scope.clone()),
            groups: groups.by_ref().take(MOST_GROUPS).collect_vec().into_par_iter().map(group).collect(),
            left_out: names(&groups.concat()),
        })
    }
}

fn names(operator: &OperatorPlan) -> impl Iterator<Item = &str> {
    let all = [&operator.name, &operator.scope].into_iter().chain(&operator.parameters);
    all.map(String::as_str).filter(|name| !name.is_empty())
}

/// The operators of the first reading of `pattern` that has any.
fn matching(operators: &[OperatorPlan], pattern: &str) -> Result<Vec<usize>, Error> {
    let pattern = pattern.trim();
    let named = operators.iter().positions(|own| own.name == pattern).collect_vec();
    let wider = [pattern.to_owned(), format!("*[./]{pattern}")].into_iter().map(|text| {
        let inside = format!("{text}[./]*");
        let patterns = [&text, &inside].map(|own| NamePattern::new(own));
        let is_match = |name| patterns.iter().any(|own| own.matches(name));
        operators.iter().positions(|own| names(own).any(is_match)).collect_vec()
    });
    [named].into_iter().chain(wider).find(|found| !found.is_empty()).ok_or_else(|| {
        let near = NamePattern::new(pattern).nearest(operators.iter().flat_map(names));
        Error::Options(format!(
            "'{pattern}' matches no operator, module or parameter of the plan; the nearest names are {}",
            near.escape_debug()
        ))
    })
}
