//! The tables' placement as TorchRec's `ParameterSharding`s, which `shardwise.torchrec` makes a `ShardingPlan` of.

use itertools::Itertools;
use serde::Serialize;
use shardwise_layout::{Mesh, Shape};

use crate::plan_file::{TablePlan, TablesPlan};
use crate::tables::forms::chunks;
use crate::{Optimizer, Plan, Spread, TableOptimizer};

const CURE: &str = "plan with --table-optimizer fused or rowwise-adagrad";

#[derive(Serialize)]
struct File<'a> {
    format: u32,
    world_size: u64,
    local_world_size: u64,
    /// For each device.
    batch_size: Option<u64>,
    optimizer: Option<&'static str>,
    differences: Vec<String>,
    tables: Vec<Table<'a>>,
}

#[derive(Serialize)]
struct Table<'a> {
    name: &'a str,
    num_embeddings: u64,
    embedding_dim: u64,
    pooled: bool,
    pooling_factors: &'a [f64],
    sharding_type: &'static str,
    compute_kernel: &'static str,
    cache_load_factor: Option<f64>,
    shards: Vec<Shard>,
}

#[derive(Serialize)]
struct Shard {
    rank: u64,
    offsets: [u64; 2],
    sizes: [u64; 2],
}

fn placement(plan: &Plan) -> Option<&TablesPlan> {
    plan.tables.as_ref().or(plan.unchosen_tables.as_ref())
}

/// The first parameter besides the tables that is stored cut, or used otherwise than on a device's own samples.
fn not_data_parallel<'a>(plan: &'a Plan, tables: &TablesPlan) -> Option<&'a str> {
    let mesh = Mesh::new(&*plan.mesh).ok()?;
    let is_cut = |text: &str| Shape::parse(text, &mesh).is_none_or(|(_, layout)| !layout.cut_axes().is_empty());
    let stored =
        plan.parameters.iter().filter(|own| plan.pipeline.stages > 1 || is_cut(&own.state) || is_cut(&own.used));
    let operators = plan.operators.iter().filter(|own| own.cuts.iter().flatten().any(|cut| cut != "batch"));
    let names = stored.map(|own| &own.name).chain(operators.flat_map(|own| &own.parameters));
    names.map(String::as_str).find(|&name| tables.placed.iter().all(|table| table.name != name))
}

/// Where TorchRec will do something else than was priced.
pub(super) fn differences(plan: &Plan) -> Vec<String> {
    let Some(tables) = placement(plan) else { return Vec::new() };
    let cut = plan.tables.is_none().then(|| {
        "the plan cuts its tables along the mesh; this is the best placement that was found, and its time is not the plan's"
            .to_owned()
    });
    let update = match tables.optimizer {
        _ if !tables.placed.iter().any(|own| own.trainable) => None,
        TableOptimizer::Dense => Some(
            "the plan updates every row in each step, and TorchRec only those that are read: time and memory differ, and \
             with momentum, Adam or weight decay so do the trained weights",
        ),
        TableOptimizer::Sparse => Some(
            "the plan stores sparse gradients, and TorchRec updates within the backward pass: time and memory differ",
        ),
        TableOptimizer::Fused | TableOptimizer::RowwiseAdagrad => None,
    };
    let update = update.map(|text| format!("{text}. To price what TorchRec runs, {CURE}"));
    let rest = not_data_parallel(plan, tables)
        .map(|name| format!("TorchRec runs all but the tables data parallel, and the plan does not, as with {name}"));
    [cut, update, rest].into_iter().flatten().collect()
}

pub(super) fn export(plan: &Plan) -> Result<String, String> {
    let tables = placement(plan).ok_or(format!("the plan places no table, so TorchRec has no use for it: {CURE}"))?;
    // Such a plan is made for TorchRec alone, so it must be what TorchRec runs.
    if let Some(name) = not_data_parallel(plan, tables).filter(|_| tables.optimizer.is_fused()) {
        return Err(format!(
            "TorchRec runs all but the tables data parallel, and the plan cuts {name}: plan with --recipe dp={} and no pins",
            plan.cluster.devices
        ));
    }
    let (world_size, local_world_size) = (plan.cluster.devices, plan.cluster.node_size());
    let optimizer = (!plan.job.inference).then_some(match (tables.optimizer, plan.job.optimizer) {
        (TableOptimizer::RowwiseAdagrad, _) => "exact_row_wise_adagrad",
        (_, Optimizer::Adam) => "adam",
        (_, Optimizer::Sgd) => "exact_sgd",
        (_, Optimizer::Adagrad) => "exact_adagrad",
    });
    let batch_size = plan.model.samples.map(|samples| samples.div_ceil(world_size.max(1)));
    let tables = tables.placed.iter().map(|own| table(own, world_size, local_world_size)).try_collect()?;
    let file =
        File { format: 1, world_size, local_world_size, batch_size, optimizer, differences: differences(plan), tables };
    Ok(serde_json::to_string_pretty(&file).expect("it is plain data") + "\n")
}

fn table(table: &TablePlan, devices: u64, node_size: u64) -> Result<Table<'_>, String> {
    let (name, blocks) = (&table.name, &table.placing.blocks);
    let shard = |rank, rows: &std::ops::Range<u64>, columns: &std::ops::Range<u64>| Shard {
        rank,
        offsets: [rows.start, columns.start],
        sizes: [rows.end.saturating_sub(rows.start), columns.end.saturating_sub(columns.start)],
    };
    let listed = || blocks.iter().map(|own| shard(own.device, &own.rows, &own.columns)).collect_vec();
    let all_columns = 0..table.columns;
    // TorchRec works out a row's device by a division, and lists the devices that are left without any.
    let even = |first: u64, count: u64| {
        let even = (first..).zip(chunks(table.rows, count.max(1))).collect_vec();
        let is_ours = even
            .iter()
            .filter(|own| !own.1.is_empty())
            .cloned()
            .eq(blocks.iter().map(|own| (own.device, own.rows.clone())));
        is_ours.then(|| even.iter().map(|(rank, rows)| shard(*rank, rows, &all_columns)).collect_vec())
    };
    let (sharding_type, shards) = match table.placing.placement {
        Spread::Repeated => {
            ("data_parallel", (0..devices).map(|rank| shard(rank, &(0..table.rows), &all_columns)).collect())
        }
        _ if blocks.len() == 1 => ("table_wise", listed()),
        Spread::Columns if listed().iter().all(|own| own.sizes[1].is_multiple_of(4)) => ("column_wise", listed()),
        Spread::Columns => {
            return Err(format!("TorchRec cuts columns in multiples of 4, unlike {name}: give it other devices"));
        }
        _ => {
            let node =
                blocks.first().map(|own| own.device).filter(|first| table.pooled && first.is_multiple_of(node_size));
            let in_node = || Some(("table_row_wise", even(node?, node_size)?));
            even(0, devices).map(|shards| ("row_wise", shards)).or_else(in_node).ok_or(format!(
                "TorchRec cuts rows evenly, over all devices or those of one node, and {name} is cut otherwise: {CURE}, \
                 and leave its placement to the search"
            ))?
        }
    };
    let compute_kernel = match (table.placing.placement, table.placing.cache) {
        (Spread::Repeated, _) => "dense",
        (_, None) => "fused",
        (_, Some(_)) => "fused_uvm_caching",
    };
    Ok(Table {
        name,
        num_embeddings: table.rows,
        embedding_dim: table.columns,
        pooled: table.pooled,
        pooling_factors: &table.ids_per_sample,
        sharding_type,
        compute_kernel,
        cache_load_factor: table.placing.cache,
        shards,
    })
}
