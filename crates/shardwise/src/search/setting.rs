//! The space of plans for a mesh, a number of microbatches and stages, and perhaps a recipe.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use shardwise_cost::{Machine, Stages};
use shardwise_layout::Mesh;
use shardwise_solver::Problem;
use shardwise_spmd::Staging;

use super::{Candidate, Search, propagate};
use crate::pinned::Pinned;
use crate::recipe::AxisUse;
use crate::recompute::{Keep, Relief, recomputed};
use crate::space::{Blueprint, Narrowing, Pacing, Prices, Space, open_classes};
use crate::{Error, Method, Recipe, describe};

/// The simulator plays every microbatch's turn in every chunk.
pub(super) const MOST_MICROBATCHES: u64 = 1 << 16;

impl<'a> Search<'a> {
    /// Why the expert groups, stages and microbatches that the user asks for cannot be.
    pub fn check_pacing(&self, recipe: Option<Recipe>) -> Result<(), Error> {
        let (options, samples, segments) = (self.options, self.samples(), self.segments.len() as u64);
        let laid = recipe.map_or(Ok(()), |recipe| recipe.check_experts(self.experts()));
        laid.map_err(|cause| Error::Options(cause.to_string()))?;
        let asked = options.microbatches.map_or(1, u64::from);
        let microbatches = recipe.map_or(asked, |recipe| recipe.microbatches(samples));
        let (stages, interleave) =
            recipe.map_or((options.fixed_stages(self.cluster).unwrap_or(1), 1), |own| (own.pp, own.interleave));
        let pacing = || Pacing { stages: Stages { count: stages, axis: 0 }, interleave, microbatches, ..Pacing::PLAIN };
        let chunks = stages.saturating_mul(interleave);
        let cause = match &self.batching {
            _ if stages == 1 && microbatches == 1 => return Ok(()),
            _ if self.flow.job.inference => {
                "an inference pass has one stage and one microbatch: give it all the devices as one mesh".into()
            }
            _ if !self.flow.tables.is_empty() => {
                "placed tables need one stage and one microbatch: leave out either those or the options for tables"
                    .into()
            }
            _ if self.has_outside_loss => {
                "stages and microbatches need a model that returns its loss: give it labels, or give loss= a function"
                    .into()
            }
            Err(operator) if microbatches > 1 => format!(
                "the batch cannot be taken in microbatches, since {} needs all its samples at once: {}",
                describe::place(self.flow, *operator),
                recipe.map_or("give --microbatches 1".to_owned(), |own| format!(
                    "set microbatch={} in the recipe, which is all of a replica's samples{}",
                    samples.div_ceil(own.dp * own.fsdp),
                    if own.microbatch.is_none() { " (in a pipeline the default is 1)" } else { "" }
                ))
            ),
            _ if microbatches > samples.min(MOST_MICROBATCHES) => format!(
                "{microbatches} microbatches are too many: the batch has {samples} samples, and the limit is {MOST_MICROBATCHES}"
            ),
            _ if chunks > segments => {
                format!("the model can be cut into at most {segments} chunks, not {chunks}: give fewer stages")
            }
            _ if !pacing().schedule().is_valid() => format!(
                "an interleaved pipeline takes its microbatches in equal rounds, and {microbatches} make none for {stages} stages: make them a multiple of {stages}"
            ),
            _ => return Ok(()),
        };
        Err(Error::Options(cause))
    }

    pub fn samples(&self) -> u64 {
        self.classes.samples().unwrap_or(1)
    }

    /// The most experts that a layer has. A dense model has one.
    pub(super) fn experts(&self) -> u64 {
        let rules = self.flow.nodes.iter().map(|node| &node.refined.rule);
        rules.filter_map(|rule| Some(rule.factors[rule.routing.as_ref()?.experts].size)).max().unwrap_or(1)
    }

    /// Whether the options allow one stage and one microbatch.
    pub fn may_be_plain(&self) -> bool {
        self.options.fixed_stages(self.cluster).unwrap_or(1) == 1 && self.options.microbatches.map_or(1, u64::from) == 1
    }

    /// The same search on the flow of one of so many microbatches.
    pub(super) fn sliced(&self, microbatches: u64) -> Self {
        if microbatches == self.microbatches {
            return self.clone();
        }
        let batching = self.batching.as_ref().ok().filter(|_| microbatches > 1);
        let sliced = batching.map(|own| Arc::new(own.slice(self.flow, microbatches)));
        Self { sliced, microbatches, blueprints: Default::default(), ..self.clone() }
    }

    /// The plans of one stage and one microbatch that recompute nothing.
    pub fn space(&self, mesh: &Mesh, with_pins: bool) -> Space<'_> {
        self.narrowed(mesh, with_pins, self.narrowing(mesh, with_pins))
    }

    pub(super) fn narrowed(&self, mesh: &Mesh, with_pins: bool, narrowing: Narrowing) -> Space<'_> {
        let fused = recomputed(self.flow, &self.segments, |_| Keep::All);
        let pacing =
            Pacing { relief: Relief::of(self.flow, &fused), is_host_bound: self.is_host_bound, ..Pacing::PLAIN };
        self.evenly(self.build(mesh, pacing, None, with_pins, narrowing), fused)
    }

    /// Does some work on the plans that follow a recipe.
    pub(super) fn under<T>(&self, recipe: Recipe, with_pins: bool, work: impl FnOnce(&Space) -> T) -> T {
        let dropped = recipe.recompute.operators(self.flow, &self.segments);
        let (mesh, pacing) = (self.mesh_for(recipe), self.pacing(recipe, Relief::of(self.flow, &dropped)));
        let search = self.sliced(pacing.microbatches);
        work(&search.evenly(search.paced(&mesh, pacing, recipe.on(&mesh), with_pins), dropped))
    }

    pub(super) fn mesh_for(&self, recipe: Recipe) -> Mesh {
        self.options.mesh.clone().filter(|mesh| recipe.on(mesh).is_some()).unwrap_or_else(|| recipe.mesh())
    }

    pub(super) fn pacing(&self, recipe: Recipe, relief: Relief) -> Pacing {
        let (stages, microbatches) = (Stages { count: recipe.pp, axis: 0 }, recipe.microbatches(self.samples()));
        Pacing { stages, interleave: recipe.interleave, microbatches, relief, is_host_bound: false }
    }

    /// The problem that a candidate's objective is of.
    pub fn problem_of(&self, own: &Candidate) -> Problem {
        let search = self.sliced(own.pacing.microbatches);
        search.paced(&own.sharding.mesh, own.pacing, own.axis_uses.clone(), true).problem()
    }

    pub(super) fn paced(&self, mesh: &Mesh, pacing: Pacing, uses: Option<Vec<AxisUse>>, with_pins: bool) -> Space<'_> {
        self.build(mesh, pacing, uses, with_pins, self.narrowing(mesh, with_pins))
    }

    /// Gives each chunk as many layers.
    pub(super) fn evenly<'s>(&self, mut space: Space<'s>, recomputed: FixedBitSet) -> Space<'s> {
        let pacing = space.prices.pacing;
        space.staging.starts = self.segments.even((pacing.stages.count * pacing.interleave) as usize);
        space.staging.recomputed = recomputed;
        space
    }

    fn narrowing(&self, mesh: &Mesh, with_pins: bool) -> Narrowing<'static> {
        match self.propagates(with_pins) {
            true => Narrowing::CutWeights(propagate::tensor_axes(self.flow, self.pinned, mesh)),
            false => Narrowing::None,
        }
    }

    /// The baselines, which have no pins, are priced as they always are.
    fn propagates(&self, with_pins: bool) -> bool {
        with_pins && self.options.search == Method::Propagate
    }

    pub fn exchange_weight(&self) -> u64 {
        if self.propagates(true) { propagate::REDISTRIBUTION_WEIGHT } else { 1 }
    }

    pub(super) fn build(
        &self,
        mesh: &Mesh,
        pacing: Pacing,
        uses: Option<Vec<AxisUse>>,
        with_pins: bool,
        narrowing: Narrowing,
    ) -> Space<'_> {
        let flow = self.sliced.as_deref().unwrap_or(self.flow);
        let (axes, with_pins) = (mesh.live_axes().len(), with_pins && !self.pinned.is_empty());
        let blueprint = self.blueprints[usize::from(with_pins)][axes].get_or_init(|| {
            let pinned = if with_pins { self.pinned } else { &Pinned::none(flow.graph) };
            // Meshes of all stages' sizes share it, so it must not depend on which comes first.
            let open =
                open_classes(flow, &self.classes, pinned, axes, self.cluster.devices.saturating_mul(self.microbatches));
            Blueprint::new(flow, &self.classes, pinned, open)
        });
        let machine = Machine::new(self.cluster, mesh, pacing.stages, flow.job.software);
        let staging = Staging {
            stages: pacing.stages.count as u32,
            microbatches: self
                .batching
                .clone()
                .ok()
                .filter(|_| self.microbatches > 1)
                .map(|own| (self.microbatches, own)),
            scattered: machine.scattered(),
            ..Staging::default()
        };
        let exchange_weight = if with_pins { self.exchange_weight() } else { 1 };
        let prices =
            Prices { objective: self.options.objective, machine, overlap: self.overlap, pacing, exchange_weight };
        Space::new([flow, self.flow], blueprint, prices, uses, narrowing, staging)
    }
}
