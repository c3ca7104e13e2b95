//! Whether the fields of a plan go together, since people edit plan files by hand.

use itertools::{Itertools, chain};
use shardwise_cost::Schedule;
use shardwise_layout::{Mesh, Shape};

use super::{Plan, TablesPlan};

/// The most devices, stages, chunks of a stage, and microbatches.
const MOST_DEVICES: u64 = 1 << 20;
const MOST_COUNT: u64 = 1 << 16;
/// No sum of such counts overflows.
const MOST_FLOPS: u128 = 1 << 100;

fn require(holds: bool, cause: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(cause()) }
}

impl Plan {
    pub fn schedule(&self) -> Schedule {
        let [stages, interleave, microbatches] =
            [self.pipeline.stages, self.pipeline.interleave, self.pipeline.microbatches].map(|count| count as usize);
        Schedule { stages, interleave, microbatches }
    }

    /// The mesh of one stage, if it and the pipeline are valid.
    pub fn stage_mesh(&self) -> Result<Mesh, String> {
        let mesh = Mesh::new(&*self.mesh)
            .map_err(|_| format!("its mesh {:?} is not a list of 1 to 31 positive sizes", self.mesh))?;
        let own = &self.pipeline;
        for (name, count) in
            [("stages", own.stages), ("interleave", own.interleave), ("microbatches", own.microbatches)]
        {
            require((1..=MOST_COUNT).contains(&count), || {
                format!("its pipeline has {name} {count}, and not 1 to {MOST_COUNT}")
            })?;
        }
        require(self.schedule().is_valid(), || "its pipeline cannot interleave these stages and microbatches".into())?;
        require(own.stage_axis <= mesh.rank() && own.scattered_axes.iter().all(|&axis| axis < mesh.rank()), || {
            format!("its pipeline names an axis that the mesh {mesh} does not have")
        })?;
        Ok(mesh)
    }

    /// All that the views and exports of a plan rely on.
    pub(super) fn check(&self) -> Result<(), String> {
        let (mesh, stages, cluster) = (self.stage_mesh()?, self.pipeline.stages, &self.cluster);
        require(mesh.devices().checked_mul(stages) == Some(cluster.devices), || {
            format!("its mesh {mesh} in {stages} stages does not make the {} devices of its cluster", cluster.devices)
        })?;
        require(cluster.devices <= MOST_DEVICES, || format!("its cluster has more than {MOST_DEVICES} devices"))?;
        require(!cluster.levels.is_empty() && cluster.levels.iter().all(|level| level.size > 0), || {
            "its cluster has no levels, or one of size 0".into()
        })?;
        require(self.axis_levels.len() == mesh.rank(), || {
            format!("its axis_levels are not one for each axis of {mesh}")
        })?;
        require([0, stages as usize].contains(&self.predicted.stages.len()), || {
            format!("its prediction has figures for {} stages, and not for {stages}", self.predicted.stages.len())
        })?;
        self.check_places(&mesh)?;
        self.check_layouts(&mesh)?;
        self.tables.iter().chain(&self.unchosen_tables).try_for_each(|own| check_tables(own, cluster.devices))?;

        let stray = |field: &str| format!("its `{field}` field is of another plan (this one opens without it)");
        let operators = self.operators.len();
        require(self.timeline.iter().all(|own| own.0.is_of(self.schedule(), operators)), || stray("timeline"))?;
        require(self.alternatives.iter().all(|own| own.0.are_of(&mesh, operators)), || stray("alternatives"))
    }

    /// The stages and axes that operators, parameters, inputs and routes name.
    fn check_places(&self, mesh: &Mesh) -> Result<(), String> {
        let check = |name: &str, stages: &[u32], axes: &[&[usize]]| {
            require(stages.iter().all(|&stage| u64::from(stage) < self.pipeline.stages), || {
                format!("{name:?} is in a stage that the pipeline does not have")
            })?;
            require(axes.iter().copied().flatten().all(|&axis| axis < mesh.rank()), || {
                format!("{name:?} names an axis that the mesh {mesh} does not have")
            })
        };
        for own in &self.operators {
            check(&own.name, &[own.stage], &[])?;
            require(own.cuts.len() == mesh.rank(), || {
                format!("the cuts of {:?} are not one for each axis of {mesh}", own.name)
            })?;
            require(own.forward_flops <= MOST_FLOPS, || format!("{:?} has too many FLOPs to count", own.name))?;
        }
        (self.parameters.iter())
            .try_for_each(|own| check(&own.name, &own.stages, &[&own.gathered_axes, &own.released_axes]))?;
        self.inputs.iter().try_for_each(|own| check(&own.name, &[], &[&own.batch_axes]))?;
        self.routes.iter().try_for_each(|own| check(&own.tensor, &[own.stage], &[&own.axes]))
    }

    fn check_layouts(&self, mesh: &Mesh) -> Result<(), String> {
        let layouts = chain!(
            self.operators.iter().flat_map(|own| own.inputs.iter().chain(&own.outputs)),
            self.parameters.iter().flat_map(|own| [&own.used, &own.rest, &own.state]),
            self.holdings.values().flat_map(|own| [&own.used, &own.gradient, &own.rest, &own.state]),
            self.routes.iter().flat_map(|own| [&own.from, &own.to]).filter(|text| !text.is_empty()),
        );
        let is_countable =
            |shape: &Shape| shape.parts.iter().try_fold(1u64, |all, part| all.checked_mul(part.size.max(1)));
        let is_valid = |text: &str| Shape::parse(text, mesh).and_then(|(shape, _)| is_countable(&shape)).is_some();
        let wrong = layouts.unique().find(|text| !is_valid(text));
        wrong.map_or(Ok(()), |text| Err(format!("{text:?} is no layout on the mesh {mesh}")))
    }
}

fn check_tables(tables: &TablesPlan, devices: u64) -> Result<(), String> {
    tables.placed.iter().try_for_each(|table| {
        let is_within = |range: &std::ops::Range<u64>, size: u64| range.start <= range.end && range.end <= size;
        let mut blocks = table.placing.blocks.iter();
        let are_within = blocks.all(|own| {
            own.device < devices && is_within(&own.rows, table.rows) && is_within(&own.columns, table.columns)
        });
        require(are_within, || format!("a block of {:?} lies outside the table or the cluster", table.name))?;
        require(table.rows.saturating_mul(table.columns.max(1)) < 1 << 60, || format!("{:?} is too large", table.name))
    })
}
