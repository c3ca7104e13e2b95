//! What a rank must know to look up placed tables.

use serde::Serialize;
use shardwise_graph::{DType, TensorId};
use shardwise_layout::Mesh;
use shardwise_spmd::Flow;
use shardwise_spmd::tables::{self, Answer, Block, TableOptimizer, TableStep};

use super::{Placed, Region, Stored, Stretch, Work};

#[derive(Debug, Serialize)]
pub struct Exchange {
    pub axes: Vec<usize>,
    /// In which rows travel.
    pub dtype: DType,
    pub is_sparse: bool,
    pub tables: Vec<Table>,
}

#[derive(Debug, Serialize)]
pub struct Table {
    pub name: String,
    pub rows: u64,
    pub columns: u64,
    pub is_trained: bool,
    pub is_repeated: bool,
    /// Those that this rank asks.
    pub blocks: Vec<Block>,
    pub lookups: Vec<Lookup>,
}

#[derive(Debug, Serialize)]
pub struct Lookup {
    /// Of the operator that reads the table.
    pub name: String,
    pub indexes_from_zero: bool,
    pub answer: Answer,
    /// This rank's, and the ids in each unless they have offsets.
    pub bags: (u64, u64),
    pub bag_size: Option<u64>,
    /// For the ids, and for the weights if it has any, whether the rank is given only those of its own bags.
    pub is_cut: Vec<bool>,
    /// Of this rank's output.
    pub shape: Vec<u64>,
    pub dtype: DType,
    pub has_gradient: bool,
    pub returns_gradient: bool,
}

/// How a rank holds a table, beyond its region.
#[derive(Debug, Serialize)]
pub struct Holder {
    pub is_repeated: bool,
    pub is_sparse: bool,
}

pub(super) fn work(step: TableStep, flow: &Flow, mesh: &Mesh, rank: u64) -> Work {
    let exchange = matches!(step, TableStep::Sort | TableStep::Sum).then(|| Exchange::new(flow, mesh, rank));
    Work::Tables { step, exchange }
}

impl Exchange {
    fn new(flow: &Flow, mesh: &Mesh, rank: u64) -> Self {
        let graph = flow.graph;
        let lookup = |table: &tables::Table, own: &tables::Lookup| {
            let is_cut = |source: TensorId| !own.source_layout(source, flow, mesh).cut_axes().is_empty();
            let (bags, reader) = (own.bags_of(rank, flow, mesh), &graph.operators[table.reader(own, graph)]);
            Lookup {
                name: reader.name.clone(),
                indexes_from_zero: reader.indexes_from_zero,
                answer: own.answer,
                bags: (bags.start, bags.end),
                bag_size: own.offsets.is_none().then(|| own.id_count / own.bags),
                is_cut: [own.ids].into_iter().chain(own.weights).map(is_cut).collect(),
                shape: flow.shapes[own.output].local(&own.output_layout(flow, mesh), mesh, rank),
                dtype: flow.elements[own.output].dtype,
                has_gradient: flow.elements[own.output].gradient,
                returns_gradient: own.returns_gradient(rank, flow, mesh),
            }
        };
        let table = |own: &tables::Table| Table {
            name: graph.tensors[own.parameter].name.clone(),
            rows: own.rows,
            columns: own.columns,
            is_trained: own.element.gradient,
            is_repeated: own.is_repeated(),
            blocks: own.asked_by(rank).into_owned(),
            lookups: own.lookups.iter().map(|it| lookup(own, it)).collect(),
        };
        let tables = flow.tables.tables.iter().map(table).collect();
        Self { axes: mesh.axes().iter().collect(), dtype: flow.tables.dtype(), is_sparse: is_sparse(flow), tables }
    }
}

fn is_sparse(flow: &Flow) -> bool {
    flow.tables.setting.optimizer == TableOptimizer::Sparse
}

/// Each placed table by its name. A rank that has no block holds no rows.
pub(super) fn stored<'a>(flow: &'a Flow, rank: u64) -> impl Iterator<Item = (String, Stored)> + 'a {
    flow.tables.tables.iter().map(move |table| {
        let block = table.block_on(rank).unwrap_or(Block { rows: 0..0, ..table.whole_on(rank) });
        let parts = [(0, table.rows, &block.rows), (1, table.columns, &block.columns)]
            .map(|(dimension, size, own)| Stretch { dimension, size, start: own.start, stop: own.end });
        let (whole, shape) = (vec![table.rows, table.columns], vec![block.height(), block.width()]);
        let holder = Holder { is_repeated: table.is_repeated(), is_sparse: is_sparse(flow) };
        let placed = Placed {
            region: Region { whole, shape, parts: parts.into() },
            placements: Vec::new(),
            table: Some(holder),
        };
        let tensor = &flow.graph.tensors[table.parameter];
        let is_frozen = tensor.source == shardwise_graph::Source::Parameter { trainable: false };
        (tensor.name.clone(), Stored { placed, dtype: table.element.stored_dtype(), is_frozen })
    })
}
