//! Random valid plans that keep the pins, on random meshes and with random stages, microbatches and recomputation.

use std::cell::RefCell;

use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use shardwise_cost::Schedule;
use shardwise_graph::{OperatorId, TensorId};
use shardwise_layout::{Hop, Layout, Mesh, Router, Strategy};
use shardwise_spmd::{Flow, Holding, Overlap, Program, Sharding, Staging, lower, random_sharding};

use crate::pinned::{Pinned, TensorPin, extensions};
use crate::recompute::can_run_again;
use crate::search::{Search, meshes};

const MOST_AXES: usize = 3;
/// Plans are made this many at a time, so that those on one mesh share their routers.
const BATCH: u64 = 64;
/// A tensor with more layouts than this takes direct routes, since its router would take longer than the run.
const MOST_LAYOUTS: usize = 256;

/// The interpreter runs each device once for each.
const MOST_MICROBATCHES: u64 = 3;

/// The stages, the microbatches, and whether anything is recomputed.
type Pace = (u64, u64, bool);
type Drawn = (Sharding, Overlap, Program);

pub(crate) struct RandomPlans<'a> {
    search: &'a Search<'a>,
    flow: &'a Flow<'a>,
    pinned: &'a Pinned,
    meshes: Vec<Mesh>,
    seed: u64,
}

impl<'a> RandomPlans<'a> {
    pub fn new(search: &'a Search<'a>, chosen: &Mesh, seed: u64) -> Self {
        let (flow, pinned, is_mesh_fixed) = (search.flow, search.pinned, search.options.mesh.is_some());
        let others =
            (1..=MOST_AXES).filter(|_| !is_mesh_fixed).flat_map(|axes| meshes::with_axes(chosen.devices(), axes));
        let meshes =
            others.filter(|mesh| mesh != chosen && pinned.lie_on(flow, mesh)).chain([chosen.clone()]).collect();
        Self { search, flow, pinned, meshes, seed }
    }

    /// A plan depends only on the seed and on its number.
    pub fn batches(&self, count: u64) -> impl Iterator<Item = Vec<Program>> + '_ {
        (0..count).step_by(BATCH as usize).map(move |first| {
            let by_mesh = (first..count).take(BATCH as usize).map(|number| self.draw(number)).into_group_map();
            let programs: Vec<_> =
                by_mesh.into_par_iter().flat_map(|(mesh, draws)| self.on_mesh(mesh, draws, None)).collect();
            programs.into_iter().sorted_by_key(|&(number, _)| number).map(|(_, (.., program))| program).collect()
        })
    }

    pub fn first(&self, stages: u64, microbatches: u64, recomputes: bool) -> Drawn {
        let (mesh, draw) = self.draw(0);
        self.on_mesh(mesh, vec![draw], Some((stages, microbatches, recomputes))).remove(0).1
    }

    fn draw(&self, number: u64) -> (&Mesh, (u64, SmallRng)) {
        let key: u64 = SmallRng::seed_from_u64(self.seed).random();
        let mut rng = SmallRng::seed_from_u64(key.wrapping_add(number));
        (self.meshes.choose(&mut rng).expect("the chosen mesh is one"), (number, rng))
    }

    fn on_mesh(&self, mesh: &Mesh, draws: Vec<(u64, SmallRng)>, pace: Option<Pace>) -> Vec<(u64, Drawn)> {
        let routers = RefCell::new(FxHashMap::default());
        let route = |root: TensorId, from: &Layout, to: &Layout| {
            let shape = &self.flow.shapes[root];
            if (shape.parts.len() + 2).saturating_pow(mesh.rank() as u32) > MOST_LAYOUTS {
                return Hop::direct(shape, from, to);
            }
            let new = || Router::new(shape, mesh, |_, _, volume| volume);
            routers.borrow_mut().entry(shape).or_insert_with(new).route(from, to)
        };
        let program = |(number, mut rng): (u64, SmallRng)| {
            let bucket_bytes = rng.random_range(0..=self.flow.graph.parameters());
            let overlap =
                if rng.random() { Overlap::NONE } else { Overlap { bucket_bytes, window_bytes: bucket_bytes } };
            let mut sharding = self.sharding(mesh, &mut rng);
            let pace = pace.unwrap_or_else(|| self.pace(&mut rng));
            sharding.staging = self.staging(mesh, pace, &mut rng);
            let program = lower(self.flow, &sharding, overlap, &route);
            (number, (sharding, overlap, program))
        };
        draws.into_iter().map(program).collect()
    }

    /// Each of the three is plain in half of the plans.
    fn pace(&self, rng: &mut SmallRng) -> Pace {
        let trains = !self.flow.job.inference;
        let mut count = |most: u64| if trains && most > 1 && rng.random() { rng.random_range(2..=most) } else { 1 };
        let samples = if self.search.batching.is_ok() { self.search.samples() } else { 1 };
        (count(3.min(self.search.segments.planned() as u64)), count(samples.min(MOST_MICROBATCHES)), count(2) > 1)
    }

    /// Chunks end anywhere, not only where a search would end them.
    fn staging(&self, mesh: &Mesh, (stages, microbatches, recomputes): Pace, rng: &mut SmallRng) -> Staging {
        let (flow, planned) = (self.flow, self.search.segments.planned());
        let twice = Schedule { stages: stages as usize, interleave: 2, microbatches: microbatches as usize };
        let interleave = if twice.is_valid() && 2 * twice.stages <= planned && rng.random() { 2 } else { 1 };
        let mut starts = flow.planned().skip(1).choose_multiple(rng, twice.stages * interleave - 1);
        starts.sort_unstable();
        let share = if recomputes { rng.random_range(0.3..1.0) } else { 0.0 };
        let recomputed = flow.planned().filter(|&operator| can_run_again(flow, operator) && rng.random_bool(share));
        Staging {
            stages: stages as u32,
            starts,
            microbatches: self.search.batching.clone().ok().filter(|_| microbatches > 1).map(|own| (microbatches, own)),
            recomputed: recomputed.map(OperatorId::index).collect(),
            scattered: mesh.live_axes().iter().filter(|_| stages > 1 && rng.random()).collect(),
        }
    }

    fn sharding(&self, mesh: &Mesh, rng: &mut SmallRng) -> Sharding {
        let keeps_pin = |operator: OperatorId, strategy: &Strategy| {
            let counts = self.pinned.operators[operator].as_ref();
            counts.is_none_or(|counts| self.flow.node(operator).refined.cut_counts(strategy, mesh) == *counts)
        };
        let mut sharding = random_sharding(self.flow, mesh, rng, keeps_pin);
        for (tensor, holding) in sharding.holdings.iter_mut_enumerated() {
            let (Some(holding), whole) = (holding, Layout::repeated(mesh)) else { continue };
            if self.flow.is_parameter(tensor) && !self.flow.shapes[tensor].can_be_stored(&holding.storage.state, mesh) {
                *holding = Holding::fixed(whole.clone());
            }
            let Some(pin) = &self.pinned.tensors[tensor] else { continue };
            let layouts = extensions(&self.flow.shapes[tensor], &whole, pin.counts(), mesh);
            let layout = layouts.choose(rng).expect("the pins lie on the mesh").clone();
            let is_gathered = matches!(pin, TensorPin::Stored(_)) && rng.random();
            *holding = Holding::fixed(if is_gathered { whole } else { layout.clone() });
            holding.storage.state = layout;
        }
        sharding
    }
}

#[cfg(test)]
mod tests {
    use shardwise_spmd::{Action, Content};

    use super::*;
    use crate::{Cluster, Model, ModelOptions, Options};

    #[test]
    fn random_plans_keep_the_pins_and_vary_the_mesh() {
        let dims = [("batch".to_owned(), 4), ("seq".to_owned(), 8)].into();
        let model = Model::load("../../testdata/models/tiny/llama.onnx", &ModelOptions { dims, ..Default::default() });
        let pins = ["*.up_proj=[[2,1,1],[1,4]]", "*.embed_tokens.weight=[[4,1]]"].map(|pin| pin.parse().unwrap());
        let (model, options) = (model.unwrap(), Options { pins: pins.into(), ..Options::default() });
        let cluster = Cluster::load("h100:8").unwrap();
        let (flow, pinned) = crate::prepare(&model, &cluster, &options).unwrap();
        let (search, mesh) = (Search::new(&flow, &pinned, &cluster, &options), "2x4".parse().unwrap());
        let programs = (0..12).map(|seed| RandomPlans::new(&search, &mesh, seed).first(1, 1, false).2).collect_vec();
        assert!(!programs.iter().map(|program| &program.mesh).all_equal());
        for Program { mesh, steps, buffers, .. } in &programs {
            let mut kept = [0, 0];
            for step in steps {
                if let Action::Call(call) = &step.action
                    && let Some(counts) = &pinned.operators[call.operator]
                {
                    assert_eq!(flow.node(call.operator).refined.cut_counts(&call.strategy, mesh), *counts);
                    kept[0] += 1;
                }
                if step.action == Action::Update
                    && let Content::Value(parameter) = buffers[step.inputs[0]].content
                    && pinned.tensors[parameter].is_some()
                {
                    assert_eq!(flow.shapes[parameter].cut_counts(&buffers[step.inputs[0]].layout, mesh), [4, 1]);
                    kept[1] += 1;
                }
            }
            assert_eq!(kept, [4, 1]);
        }
    }
}
