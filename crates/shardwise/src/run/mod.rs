//! From a saved plan and a graph to the checked steps of one rank, for a runtime to carry out.

mod carry;
mod compare;
mod export;
mod placement;
mod random;
pub(crate) mod record;
mod routes;
mod shard;
mod staging;
mod step;
mod tables;

use std::collections::BTreeMap;
use std::ops::Range;

use shardwise_cost::Machine;
use shardwise_graph::{Graph, OperatorId, Source};
use shardwise_layout::{Layout, Shape};
use shardwise_spmd::{Flow, Overlap, check, lower};

pub use self::placement::{Placed, Stored};
pub use self::random::random_plan;
use self::routes::Routes;
pub use self::shard::{Cargo, Pieces, Region, Stretch};
pub use self::step::{Block, Call, Home, Operand, Output, Step, Steps, Work};
use crate::plan_file::InputPlan;
use crate::{Error, Mesh, Plan, Stages};

/// One rank of a plan.
pub struct Rank<'a> {
    plan: &'a Plan,
    /// That of one stage, and this rank's number on it.
    mesh: Mesh,
    device: u64,
    stages: Stages,
    stage: u32,
}

fn parse(text: &str, mesh: &Mesh) -> Result<(Shape, Layout), Error> {
    Shape::parse(text, mesh)
        .ok_or_else(|| Error::Options(format!("the plan has '{text}', which is no layout on {mesh}")))
}

impl<'a> Rank<'a> {
    pub fn new(plan: &'a Plan, rank: u64, world_size: u64) -> Result<Self, Error> {
        let mesh = plan.stage_mesh().map_err(|cause| Error::Options(format!("the plan is not valid: {cause}")))?;
        let stages = Stages { count: plan.pipeline.stages, axis: plan.pipeline.stage_axis };
        let devices = mesh.devices().saturating_mul(stages.count);
        if devices != world_size || rank >= world_size {
            return Err(Error::Options(format!(
                "the plan is for {devices} devices, but {world_size} processes are running: start as many as it has \
                 devices, or plan again for {world_size}"
            )));
        }
        let inner: u64 = mesh.sizes()[stages.axis..].iter().product();
        let (device, stage) =
            (rank / inner / stages.count * inner + rank % inner, (rank / inner % stages.count) as u32);
        Ok(Self { plan, mesh, device, stages, stage })
    }

    /// How each parameter that the plan reads is stored, which never changes with the sizes of a batch. Refuses a graph
    /// that is not the one that was planned, with the first difference.
    pub fn parameters(&self, planned: &Graph) -> Result<BTreeMap<String, Stored>, Error> {
        let (flow, mut parameters) = (self.flow(planned)?, BTreeMap::new());
        compare::graph(self.plan, &flow, &self.mesh)?;
        for (id, tensor) in planned.tensors.iter_enumerated() {
            let Source::Parameter { trainable } = tensor.source else { continue };
            let Some((shape, layout)) = self.stored(&tensor.name)? else { continue };
            let (placed, dtype) =
                (Placed::new(&shape, &layout, &self.mesh, self.device), flow.elements[id].stored_dtype());
            parameters.insert(tensor.name.clone(), Stored { placed, dtype, is_frozen: !trainable });
        }
        parameters.extend(tables::stored(&flow, self.device));
        Ok(parameters)
    }

    /// This rank's share of an input's `samples`.
    pub fn samples(&self, input: &str, samples: u64) -> Range<u64> {
        let shape = Shape::plain([samples]);
        let layout = self.plan.inputs.iter().find(|own| own.name == input).map(|own| self.by_samples(own, &shape, 0));
        layout.and_then(|layout| shape.ranges(&layout, &self.mesh, self.device).pop()).unwrap_or(0..samples)
    }

    /// The forward and backward steps for `graph`, which is the planned model at any sizes and in either mode. Of the
    /// inputs in `local`, the rank is given only [its samples](Self::samples).
    pub fn steps(&self, graph: &Graph, local: &[String]) -> Result<Steps, Error> {
        let (plan, flow) = (self.plan, self.flow(graph)?);
        let sharding = carry::sharding(plan, &flow, &self.mesh)?;
        let routes = Routes::new(plan, &flow, Machine::new(&plan.cluster, &self.mesh, self.stages, plan.job.software));
        let overlap = Overlap { bucket_bytes: plan.bucket_bytes, window_bytes: plan.window_bytes };
        let program = lower(&flow, &sharding, overlap, &|root, from, to| routes.between(root, from, to));
        check(&program, &flow)?;
        export::steps(self, &flow, &program, local)
    }

    fn flow<'g>(&self, graph: &'g Graph) -> Result<Flow<'g>, Error> {
        let is_held = |name: &str| self.plan.holdings.contains_key(&record::output_key(name, 0));
        let is_planned = |operator: OperatorId| is_held(&graph.operators[operator].name);
        let flow = Flow::new(graph, self.plan.job, is_planned);
        let Some(tables) = &self.plan.tables else { return Ok(flow) };
        Ok(Flow::with_tables(graph, flow.job, is_planned, tables.in_graph(&flow, self.mesh.devices())?))
    }

    fn stored(&self, parameter: &str) -> Result<Option<(Shape, Layout)>, Error> {
        let Some(holding) = self.plan.holdings.get(parameter) else { return Ok(None) };
        let (shape, state) = parse(&holding.state, &self.mesh)?;
        let layout = placement::nearest(&shape, &state.summed(), &self.mesh);
        Ok(Some((shape, layout)))
    }

    /// The layout of a rank's own samples, which lie along `dimension`.
    fn by_samples(&self, input: &InputPlan, shape: &Shape, dimension: usize) -> Layout {
        let axes = input.batch_axes.iter().copied().filter(|&axis| axis < self.mesh.rank());
        shape
            .parts_of(dimension)
            .take(1)
            .fold(Layout::repeated(&self.mesh), |whole, part| whole.cut(part, axes.clone()))
    }
}
