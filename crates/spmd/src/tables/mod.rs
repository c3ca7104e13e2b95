//! Embedding tables that are placed block by block on the devices, in place of being cut along the mesh.
//!
//! Each device sends the ids of its own samples to the devices that hold their rows, and gets the rows back. The ids of
//! all tables travel in one all-to-all, and so do the rows and their gradients. To the rest of the graph a lookup is an
//! operator whose output is cut by batch along every axis.

mod find;
mod load;

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_graph::{DType, FactorKind, Graph, OperatorId, TensorId};
use shardwise_layout::{Layout, Mesh, PartId, Strategy};

pub use self::find::find;
pub use self::load::{Demand, Load};
use crate::{Element, Flow, Job, Node, Role};

/// How tables are trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum TableOptimizer {
    /// Like any other parameter: the gradient is as large as the table, and the job's optimizer updates every row.
    #[default]
    Dense,
    /// The gradient has only the rows that were read, and the job's optimizer updates those.
    Sparse,
    /// The same, within the backward pass, so that no gradient is stored.
    Fused,
    /// Fused, and Adagrad with one number for each row whatever the job's optimizer.
    RowwiseAdagrad,
}

impl TableOptimizer {
    pub fn is_fused(self) -> bool {
        matches!(self, Self::Fused | Self::RowwiseAdagrad)
    }
}

/// What the user knows of a table's ids.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    /// The mean, for each lookup that pools.
    pub ids_per_sample: Option<f64>,
    /// The share of a global batch's ids that are distinct.
    pub distinct: Option<f64>,
    /// The share of those that a cache has.
    pub hit_rate: Option<f64>,
    /// The rows of each field, if the table is several end to end that are read equally often.
    pub fields: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Spread {
    #[default]
    Repeated,
    Whole,
    Rows,
    /// By rows, at the borders of its fields.
    Fields,
    Columns,
}

/// What one device holds of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Block {
    pub device: u64,
    pub rows: Range<u64>,
    pub columns: Range<u64>,
}

impl Block {
    pub fn height(&self) -> u64 {
        self.rows.end - self.rows.start
    }

    pub fn width(&self) -> u64 {
        self.columns.end - self.columns.start
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placing {
    pub placement: Spread,
    /// In the table's order, each on a device of its own. A table that is repeated lists none.
    pub blocks: Vec<Block>,
    /// For a table in host memory, the share of each block's rows that its device caches.
    pub cache: Option<f64>,
}

/// What a device gets back for its ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// The sum of each bag, from each block. One id for each sample is a bag of one.
    Sums,
    /// The same, which the device then divides by the bags' lengths.
    Means,
    /// A row for each id.
    Rows,
    /// A row for each of its distinct ids, which it then expands.
    Distinct,
}

impl Answer {
    pub fn pools(self) -> bool {
        matches!(self, Self::Sums | Self::Means)
    }
}

/// One use of a table. Its output has a row for each bag, and without pooling each id is a bag.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The operator that gives the output.
    pub operator: OperatorId,
    /// Those before it that the lookup stands for, such as a `Unique`.
    pub absorbed: Vec<OperatorId>,
    pub output: TensorId,
    pub answer: Answer,
    pub ids: TensorId,
    /// Where each bag starts, and perhaps where the last ends. Without them, bags are equally long.
    pub offsets: Option<TensorId>,
    pub weights: Option<TensorId>,
    /// In the global batch.
    pub samples: u64,
    pub bags: u64,
    pub id_count: u64,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub parameter: TensorId,
    pub element: Element,
    pub rows: u64,
    pub columns: u64,
    pub lookups: Vec<Lookup>,
    pub statistics: Statistics,
    pub placing: Placing,
}

/// What holds for all the tables of a plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setting {
    pub job: Job,
    pub optimizer: TableOptimizer,
    pub devices: u64,
}

/// The placed tables of a plan, of which there may be none.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    pub setting: Setting,
    pub tables: Vec<Table>,
    /// By device.
    pub loads: Vec<Load>,
    /// What each table takes on the device that holds the most.
    pub on_fullest: Vec<Load>,
    roles: FxHashMap<OperatorId, Role>,
    parameters: FxHashSet<TensorId>,
}

/// A step that works on all tables at once. Between these steps, each device has a parcel for or from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TableStep {
    /// Reads each lookup's [sources](Lookup::sources), and writes the ids sorted by who holds their rows.
    Sort,
    SendIds,
    /// Reads the ids that came and the tables, and writes their rows, pooled where the lookup pools.
    Read,
    SendRows,
    /// Reads the rows that came and the sorted ids, and writes each lookup's output.
    Assemble,
    /// Reads the sorted ids and the gradients of the outputs that have one, and writes those of the rows that came.
    Scatter,
    SendGradients,
    /// Reads the gradients and the ids that came, and writes each trained table's gradient.
    Accumulate,
    /// All-reduces the gradients of the tables that are repeated.
    Sum,
    /// Reads each trained table's value, gradient and moments.
    Update,
}

impl TableStep {
    pub fn communicates(self) -> bool {
        matches!(self, Self::SendIds | Self::SendRows | Self::SendGradients | Self::Sum)
    }
}

/// Of a lookup's operator. A device has its own samples, unless the output has no batch to cut.
pub fn strategy(node: &Node, mesh: &Mesh) -> Strategy {
    let (rule, port, whole) = (&node.refined.rule, &node.refined.outputs[0], Layout::repeated(mesh));
    let is_batch = |&factor: &usize| {
        rule.factors[factor].kind == FactorKind::Parallel && port.shape.part(0).dimension + 1 < port.shape.rank
    };
    Strategy(match port.factor_of(0).filter(is_batch) {
        Some(factor) => whole.cut(factor as PartId, mesh.live_axes().iter()),
        None => whole,
    })
}

impl Lookup {
    /// The ids, and then the offsets and the weights if it has them.
    pub fn sources(&self) -> impl Iterator<Item = TensorId> + use<> {
        [Some(self.ids), self.offsets, self.weights].into_iter().flatten()
    }

    pub fn output_layout(&self, flow: &Flow, mesh: &Mesh) -> Layout {
        let node = flow.node(self.operator);
        node.refined.output(0, &strategy(node, mesh)).value
    }

    /// A source is cut as the output is if it starts with the same part. A jagged bag may lie anywhere.
    pub fn source_layout(&self, source: TensorId, flow: &Flow, mesh: &Mesh) -> Layout {
        let outermost = |tensor: TensorId| flow.shapes[tensor].parts.first().map(|part| part.size);
        match self.offsets.is_none() && outermost(source) == outermost(self.output) {
            true => self.output_layout(flow, mesh),
            false => Layout::repeated(mesh),
        }
    }

    /// The bags of a device's samples.
    pub fn bags_of(&self, device: u64, flow: &Flow, mesh: &Mesh) -> Range<u64> {
        let (shape, layout) = (&flow.shapes[self.output], self.output_layout(flow, mesh));
        if layout.cut_axes().is_empty() {
            return 0..self.bags;
        }
        let (own, inner) = (shape.ranges(&layout, mesh, device).remove(0), self.bags / shape.part(0).size);
        own.start * inner..own.end * inner
    }

    /// Of devices that have the same bags, only the first returns their gradients.
    pub fn returns_gradient(&self, device: u64, flow: &Flow, mesh: &Mesh) -> bool {
        device == 0 || !self.output_layout(flow, mesh).cut_axes().is_empty()
    }
}

impl Table {
    pub fn is_repeated(&self) -> bool {
        self.placing.placement == Spread::Repeated
    }

    /// The ids of one of its lookups in a global batch.
    pub fn ids_of(&self, lookup: &Lookup) -> f64 {
        let each = self.statistics.ids_per_sample.filter(|_| lookup.answer.pools());
        each.map_or(lookup.id_count as f64, |each| each * lookup.samples as f64)
    }

    /// Of a lookup's operators, the one whose input is the table.
    pub fn reader(&self, lookup: &Lookup, graph: &Graph) -> OperatorId {
        let mut absorbed = lookup.absorbed.iter().copied();
        absorbed.find(|&own| graph.operators[own].inputs[0] == self.parameter).unwrap_or(lookup.operator)
    }

    pub fn whole_on(&self, device: u64) -> Block {
        Block { device, rows: 0..self.rows, columns: 0..self.columns }
    }

    /// The blocks that a device asks for rows.
    pub fn asked_by(&self, device: u64) -> Cow<'_, [Block]> {
        if self.is_repeated() { vec![self.whole_on(device)].into() } else { self.placing.blocks.as_slice().into() }
    }

    pub fn block_on(&self, device: u64) -> Option<Block> {
        self.asked_by(device).iter().find(|block| block.device == device).cloned()
    }
}

impl Tables {
    /// Every block must be on one of the setting's devices.
    pub fn new(tables: Vec<Table>, setting: Setting) -> Self {
        let mut loads = vec![Load::default(); setting.devices as usize];
        let demands = Vec::from_iter(tables.iter().map(|table| Demand::new(table, setting)));
        for (table, demand) in tables.iter().zip(&demands) {
            if table.is_repeated() {
                let load = demand.on(&table.whole_on(0), &table.placing);
                loads.iter_mut().for_each(|own| *own += load);
            }
            for block in &table.placing.blocks {
                loads[block.device as usize] += demand.on(block, &table.placing);
            }
        }
        let fullest = (0..loads.len()).max_by(|&a, &b| loads[a].state().total_cmp(&loads[b].state())).unwrap_or(0);
        let on_fullest = |(table, demand): (&Table, &Demand)| {
            table.block_on(fullest as u64).map(|block| demand.on(&block, &table.placing)).unwrap_or_default()
        };
        let roles = tables.iter().flat_map(|table| &table.lookups).flat_map(|lookup| {
            lookup.absorbed.iter().map(|&own| (own, Role::OnDemand)).chain([(lookup.operator, Role::Planned)])
        });
        Self {
            setting,
            loads,
            on_fullest: tables.iter().zip(&demands).map(on_fullest).collect(),
            roles: roles.collect(),
            parameters: tables.iter().map(|table| table.parameter).collect(),
            tables,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn holds(&self, tensor: TensorId) -> bool {
        self.parameters.contains(&tensor)
    }

    /// Whether the operator's output comes from the tables, so that it is never called.
    pub fn answers(&self, operator: OperatorId) -> bool {
        self.role(operator) == Some(Role::Planned)
    }

    /// Nothing ever demands what a lookup absorbs.
    pub(crate) fn role(&self, operator: OperatorId) -> Option<Role> {
        self.roles.get(&operator).copied()
    }

    /// In the order in which steps list them.
    pub fn lookups(&self) -> impl Iterator<Item = (&Table, &Lookup)> + Clone {
        self.tables.iter().flat_map(|table| table.lookups.iter().map(move |lookup| (table, lookup)))
    }

    /// Each with its place among all, and what it takes on the fullest device.
    pub fn trained(&self) -> impl Iterator<Item = (usize, &Table, &Load)> + Clone {
        itertools::izip!(0.., &self.tables, &self.on_fullest).filter(|(_, table, _)| table.element.gradient)
    }

    /// The type in which rows travel.
    pub fn dtype(&self) -> DType {
        self.tables.iter().map(|table| table.element.dtype).max_by_key(|dtype| dtype.bytes()).unwrap_or(DType::F32)
    }

    /// The most that any device has of something.
    pub fn most(&self, measure: impl Fn(&Load) -> f64) -> f64 {
        self.loads.iter().map(measure).fold(0.0, f64::max)
    }

    /// What each device has of the ids or rows that all devices serve.
    pub fn mean(&self, measure: impl Fn(&Load) -> f64) -> f64 {
        self.loads.iter().map(measure).sum::<f64>() / self.loads.len() as f64
    }

    /// The bytes that enter a step's collective on the busiest device.
    pub fn sent(&self, step: TableStep) -> f64 {
        match step {
            TableStep::SendIds => self.most(|load| load.sent_ids),
            TableStep::SendRows => self.most(|load| load.sent_rows),
            TableStep::SendGradients => self.most(|load| load.sent_gradients),
            TableStep::Sum => self.most(|load| load.summed),
            _ => 0.0,
        }
    }
}
