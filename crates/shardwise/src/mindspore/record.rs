//! What a plan file holds for MindSpore.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_graph::{Op, OperatorId};
use shardwise_import::mindir::{Family, Name, Operand, Primitive, RECOMPUTED};
use shardwise_layout::{Collective, Move};
use shardwise_spmd::{Action, Sharding};

use super::Planner;
use super::grid::Row;
use super::pins::padded;
use super::settings::Settings;
use crate::Cuts;
use crate::search::Candidate;
use crate::segments::layer;

/// The strategies of a MindIR model as MindSpore takes them, and the settings that the plan was priced with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MindSporePlan {
    pub strategies: Vec<NamedStrategy>,
    /// That of the parallel optimizer, or 0 without it.
    pub optimizer_level: u8,
    /// The cells on which to call `recompute()`.
    pub recomputed_cells: Vec<String>,
    pub uses_all_to_all: bool,
    /// Some batch norm is cut, and so takes its statistics over one device's share.
    pub has_local_statistics: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NamedStrategy {
    pub name: String,
    pub strategy: Cuts,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Cuts>,
}

impl MindSporePlan {
    /// The Python that makes MindSpore run what was priced, beside loading the strategies.
    pub fn settings(&self, devices: u64) -> Vec<String> {
        let all_to_all = if self.uses_all_to_all { ", enable_alltoall=True" } else { "" };
        let context = format!(
            r#"ms.set_auto_parallel_context(device_num={devices}, parallel_mode="auto_parallel", search_mode="sharding_propagation", dataset_strategy="full_batch"{all_to_all})"#
        );
        let optimizer = (self.optimizer_level > 0).then(|| {
            format!(
                r#"ms.set_auto_parallel_context(enable_parallel_optimizer=True, parallel_optimizer_config={{"optimizer_level": "level{}"}})"#,
                self.optimizer_level
            )
        });
        let recompute = (!self.recomputed_cells.is_empty()).then(|| {
            let names = serde_json::to_string(&self.recomputed_cells).expect("names are plain data");
            format!("for name in {names}: dict(net.cells_and_names())[name].recompute()")
        });
        [Some(context), optimizer, recompute].into_iter().flatten().collect()
    }
}

impl Planner<'_> {
    /// Each variable's row in a plan.
    pub fn rows_of(&self, sharding: &Sharding) -> Vec<Row> {
        let (flow, mut known) = (self.search.flow, rustc_hash::FxHashMap::default());
        let row = |&(operator, kind): &(OperatorId, usize)| {
            let strategy = sharding.strategies[operator].as_ref().expect("a variable has a strategy");
            let output = flow.graph.operators[operator].outputs[0];
            let held = &sharding.holdings[output].as_ref().expect("an output is held").used.value;
            *known.entry((kind, strategy, held)).or_insert_with(|| {
                let (refined, counts) =
                    (&flow.node(operator).refined, flow.shapes[output].cut_counts(held, &sharding.mesh));
                let row = self.wiring.grids[kind].0.row_of(
                    refined,
                    &refined.cut_counts(strategy, &sharding.mesh),
                    Some(&counts),
                    &self.mesh,
                );
                row.expect("the strategy came from its grid")
            })
        };
        self.wiring.variables.iter().map(row).collect()
    }

    pub fn record(&self, chosen: &Candidate, rows: &[Row], settings: Settings) -> MindSporePlan {
        let (flow, sharding, wiring) = (self.search.flow, &chosen.sharding, &self.wiring);
        let (graph, cells) = (flow.graph, settings.cells(flow));
        let named = |primitive: &Primitive| {
            let variable =
                primitive.operator.and_then(|id| wiring.variables.binary_search_by_key(&id, |own| own.0).ok());
            let (mut counts, mut output, name) = (Vec::new(), None, primitive.name.clone());
            if let Some((variable, (id, kind))) = variable.map(|at| (at, wiring.variables[at])) {
                let (operator, strategy) = (&graph.operators[id], sharding.strategies[id].as_ref()?);
                counts = flow.node(id).refined.cut_counts(strategy, &sharding.mesh);
                if wiring.grids[kind].0.needs_output_strategy(rows[variable]) {
                    let held = &sharding.holdings[operator.outputs[0]].as_ref()?.used.value;
                    output =
                        Some(Cuts::new(vec![flow.shapes[operator.outputs[0]].cut_counts(held, &sharding.mesh)], false));
                }
            }
            let of_operand =
                |operand: &Operand| padded(operand.input.and_then(|input| counts.get(input)), operand.rank);
            Some(NamedStrategy {
                name,
                strategy: Cuts::new(primitive.operands.iter().map(of_operand).collect(), false),
                output,
            })
        };
        // Marking a cell renames its operators, but for some that functions make. Spare names do no harm.
        let renamed = |own: &NamedStrategy| {
            let is_marked = || layer(&Name::of(&own.name).path()).is_some_and(|own| cells.contains(&own));
            let is_renamed = !cells.is_empty() && !own.name.starts_with(RECOMPUTED) && is_marked();
            is_renamed.then(|| NamedStrategy { name: format!("{RECOMPUTED}{}", own.name), ..own.clone() })
        };
        let with_strategy = self.primitives.iter().filter(|own| own.family != Family::Follower);
        let mut strategies: Vec<_> = with_strategy.filter_map(named).collect();
        strategies.extend(strategies.iter().filter_map(renamed).collect::<Vec<_>>());
        let is_all_to_all =
            |action: &Action| matches!(action, Action::Move { kind: Move::Exchange(Collective::AllToAll), .. });
        let is_local = |&(id, _): &(OperatorId, usize)| {
            matches!(graph.operators[id].op, Op::BatchNorm(own) if own.training)
                && sharding.strategies[id]
                    .as_ref()
                    .is_some_and(|own| !flow.node(id).refined.statistics_axes(own).is_empty())
        };
        MindSporePlan {
            strategies,
            optimizer_level: settings.optimizer_level,
            recomputed_cells: cells.iter().map(|&cell| cell.to_owned()).collect(),
            uses_all_to_all: chosen.program.steps.iter().any(|step| is_all_to_all(&step.action)),
            has_local_statistics: wiring.variables.iter().any(is_local),
        }
    }
}
