//! The tables' placement as TorchRec's `ParameterSharding`s, which `shardwise.torchrec` makes a `ShardingPlan` of.

use itertools::Itertools;
use serde::Serialize;

use crate::plan_file::TablePlan;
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

pub(super) fn export(plan: &Plan) -> Result<String, String> {
    let tables =
        plan.tables.as_ref().ok_or(format!("the plan places no table, so TorchRec has no use for it: {CURE}"))?;
    let (world_size, local_world_size) = (plan.cluster.devices, plan.cluster.node_size());
    let optimizer = (!plan.job.inference).then_some(match (tables.optimizer, plan.job.optimizer) {
        (TableOptimizer::RowwiseAdagrad, _) => "exact_row_wise_adagrad",
        (_, Optimizer::Adam) => "adam",
        (_, Optimizer::Sgd) => "exact_sgd",
        (_, Optimizer::Adagrad) => "exact_adagrad",
    });
    let batch_size = plan.model.samples.map(|samples| samples.div_ceil(world_size.max(1)));
    let tables = tables.placed.iter().map(|own| table(own, world_size, local_world_size)).try_collect()?;
    let file = File { format: 1, world_size, local_world_size, batch_size, optimizer, tables };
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
