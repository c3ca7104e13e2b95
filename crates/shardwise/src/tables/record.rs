//! Placed tables in the plan file, and back.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_cost::{Cluster, Machine, Stages};
use shardwise_layout::{Collective, Cuts, Mesh};
use shardwise_spmd::tables::{Placing, Setting, Spread, Table, TableOptimizer, TableStep, Tables, find};
use shardwise_spmd::{Action, Flow, Phase, Step, check_blocks};

use crate::plan_file::Transfer;
use crate::{Error, Plan};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TablesPlan {
    pub optimizer: TableOptimizer,
    /// The optimizer is fused only because nothing fits with dense updates.
    #[serde(default)]
    pub is_fallback: bool,
    /// Their share of a step, with nothing overlapped.
    pub seconds: f64,
    /// On the device that has the most, and in the host memory of the device that has the most there.
    pub device_bytes: u64,
    pub host_bytes: u64,
    pub placed: Vec<TablePlan>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TablePlan {
    pub name: String,
    pub rows: u64,
    pub columns: u64,
    pub trainable: bool,
    /// All its lookups give one row for each bag.
    pub pooled: bool,
    /// For each lookup, as it was priced.
    pub ids_per_sample: Vec<f64>,
    #[serde(flatten)]
    pub placing: Placing,
}

impl TablesPlan {
    pub(crate) fn new(flow: &Flow, cluster: &Cluster, mesh: &Mesh) -> Self {
        let (graph, tables) = (flow.graph, &flow.tables);
        let record = |table: &Table| TablePlan {
            name: graph.tensors[table.parameter].name.clone(),
            rows: table.rows,
            columns: table.columns,
            trainable: table.element.gradient,
            pooled: table.lookups.iter().all(|lookup| lookup.answer.pools()),
            ids_per_sample: table
                .lookups
                .iter()
                .map(|lookup| table.ids_of(lookup) / lookup.samples as f64)
                .collect_vec(),
            placing: table.placing.clone(),
        };
        Self {
            optimizer: tables.setting.optimizer,
            is_fallback: false,
            seconds: Machine::new(cluster, mesh, Stages::ONE, flow.job.software).tables_seconds(tables),
            device_bytes: tables.most(|load| load.state()) as u64,
            host_bytes: tables.most(|load| load.on_host) as u64,
            placed: tables.tables.iter().map(record).collect(),
        }
    }

    /// What of the plan only TorchRec has, if anything.
    pub fn needs_torchrec(&self) -> Option<&'static str> {
        if self.placed.iter().any(|table| table.placing.cache.is_some()) {
            return Some("keeps tables in host memory");
        }
        let is_fused = self.optimizer.is_fused() && self.placed.iter().any(|table| table.trainable);
        is_fused.then_some("updates its tables with a fused optimizer")
    }

    /// The plan's tables in a graph that is the planned one, at any sizes. `flow` has none placed.
    pub(crate) fn in_graph(&self, flow: &Flow, devices: u64) -> Result<Tables, Error> {
        let graph = flow.graph;
        let mut planned: FxHashMap<_, _> = self.placed.iter().map(|own| (own.name.as_str(), own)).collect();
        let name = |table: &Table| graph.tensors[table.parameter].name.as_str();
        let refuse = |name, cause| Error::Options(format!("the plan cannot place '{name}': {cause}. Plan again"));
        let mut tables = find(flow, |table| planned.contains_key(name(table)));
        for table in &mut tables {
            let own = planned.remove(name(table)).expect("it was found by its name");
            table.placing = own.placing.clone();
            if (own.rows, own.columns) != (table.rows, table.columns) {
                return Err(refuse(&own.name, format!("it had {} rows of {} columns", own.rows, own.columns)));
            }
            check_blocks(table, devices).map_err(|cause| refuse(&own.name, cause))?;
        }
        let mut others = graph.tensors.indices().filter(|&tensor| flow.is_parameter(tensor));
        match others.find_map(|tensor| planned.get(graph.tensors[tensor].name.as_str())) {
            Some(own) => Err(refuse(&own.name, "the model now does more with it than look up its inputs".into())),
            None => Ok(Tables::new(tables, Setting { job: flow.job, optimizer: self.optimizer, devices })),
        }
    }
}

/// Adds the tables to a plan that describes all else.
pub(crate) fn describe(mut plan: Plan, flow: &Flow, mesh: &Mesh) -> Plan {
    let (graph, tables) = (flow.graph, &flow.tables);
    if tables.is_empty() {
        return plan;
    }
    for (table, lookup) in tables.lookups() {
        let own = &mut plan.operators[table.reader(lookup, graph).index()];
        let (mut counts, pieces) = (own.strategy.per_input(), table.placing.blocks.len() as u64);
        counts.iter_mut().for_each(|own| own.fill(1));
        match table.placing.placement {
            Spread::Repeated => counts[1].iter_mut().take(1).for_each(|count| *count = mesh.devices()),
            Spread::Columns => counts[0][1] = pieces,
            Spread::Whole | Spread::Rows | Spread::Fields => counts[0][0] = pieces,
        }
        own.strategy = Cuts::new(counts, false);
        own.parameters = vec![graph.tensors[table.parameter].name.clone()];
        let (own, layout) = (&mut plan.operators[lookup.operator.index()], lookup.output_layout(flow, mesh));
        own.outputs = vec![flow.shapes[lookup.output].notation(&layout)];
        own.cuts = (0..mesh.rank()).map(|axis| layout.part_on(axis).map(|_| "batch".to_owned())).collect();
    }
    plan.model.trainable_parameters += tables.trained().map(|(_, table, _)| table.rows * table.columns).sum::<u64>();
    plan.tables = Some(TablesPlan::new(flow, &plan.cluster, mesh));
    plan
}

/// The collective of one of the tables' steps.
pub(crate) fn transfer(flow: &Flow, mesh: &Mesh, step: &Step) -> Option<Transfer> {
    let Action::Tables(own) = step.action else { return None };
    let (tensor, kind) = match own {
        TableStep::SendIds => ("the tables' ids", Collective::AllToAll),
        TableStep::SendRows | TableStep::SendGradients => ("the tables' rows", Collective::AllToAll),
        TableStep::Sum => ("the repeated tables", Collective::AllReduce),
        _ => return None,
    };
    Some(Transfer {
        tensor: tensor.to_owned(),
        gradient: step.phase == Phase::Backward,
        backward: step.phase == Phase::Backward,
        kind: kind.name().to_owned(),
        axes: mesh.axes().iter().collect(),
        group_size: mesh.devices(),
        bytes: flow.tables.sent(own) as u64,
        from: String::new(),
        to: String::new(),
        stage: 0,
        times: 1,
    })
}
