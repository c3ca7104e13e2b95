//! Ranks the ways to spend devices on stages, replicas, the sequence and tensor parallel, and the batch on microbatches.
//!
//! Each is solved with all layers alike and each axis kept to its use, which takes a fraction of a millisecond.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use itertools::{Itertools, iproduct};
use num_integer::Integer;
use shardwise_cost::Profile;
use shardwise_layout::{Mesh, divisors};
use shardwise_solver::{Limits, Solver};
use shardwise_spmd::Flow;

use super::Search;
use super::setting::MOST_MICROBATCHES;
use crate::classes::Meaning;
use crate::recipe::AxisUse;
use crate::recompute::{Keep, Relief, recomputed};
use crate::space::{Pacing, Space};
use crate::{Objective, Recipe, Recompute, floor};

/// A walk over ever larger microbatches or cuts of the sequence ends once it is this much over its best.
const PATIENCE: f64 = 0.02;
/// Of a step without recomputation.
const FORWARD_SHARE: f64 = 1.0 / 3.0;
/// The most chunks of a stage that estimates count on.
const MOST_INTERLEAVE: u64 = 8;

/// A recipe whose storage and recomputation are left to the search.
#[derive(Clone, Copy)]
pub(super) struct Outline {
    pub recipe: Recipe,
    pub pacing: Pacing,
    /// About its objective, with what the solver does not see: uneven stages, sends and the host.
    pub estimate: f64,
}

pub(super) struct Outlines<'a> {
    pub search: &'a Search<'a>,
    /// The least time of each segment for the global batch on one device.
    floors: Vec<f64>,
    /// The share of that in operators without products.
    light: f64,
    /// From no recomputation to all that is allowed.
    reliefs: Vec<Relief>,
    /// With the smallest cut of the sequence first, for each number of stages and size of tensor and expert parallel.
    pub families: Vec<Vec<Recipe>>,
    /// The search for each number of microbatches that any of them may have, made when first needed.
    slices: BTreeMap<u64, OnceLock<Search<'a>>>,
}

impl<'a> Outlines<'a> {
    pub fn new(search: &'a Search<'a>) -> Self {
        let (flow, segments) = (search.flow, &search.segments);
        let seconds = floor::seconds_by_node(flow, search.cluster);
        let floor = |segment| segments.operators(segment).iter().map(|&own| seconds[flow.node_ids[own]]).sum();
        let relief = |keep| Relief::of(flow, &recomputed(flow, segments, |segment| in_layers(search, segment, keep)));
        let reliefs = match *search.options.recompute.unwrap_or(Recompute::Full).choices() {
            [all, costly, .., least] => {
                let [all, costly, least] = [all, costly, least].map(relief);
                vec![all, costly, costly.towards(least, 0.25), costly.towards(least, 0.6), least]
            }
            ref few => few.iter().copied().map(relief).collect(),
        };
        let floors = (0..segments.len()).map(floor).collect_vec();
        let light = flow.planned().filter(|&own| flow.node(own).refined.rule.products.is_empty());
        let light = light.map(|own| seconds[flow.node_ids[own]]).sum::<f64>()
            / floors.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let (reliefs, families) = (reliefs.into_iter().dedup().collect(), families(search));
        let mut outlines = Self { search, floors, light, reliefs, families, slices: BTreeMap::new() };
        let counts = outlines.families.iter().flatten().flat_map(|&recipe| outlines.microbatches(recipe));
        outlines.slices = counts.map(|count| (count, OnceLock::new())).collect();
        outlines
    }

    pub fn sliced(&self, microbatches: u64) -> &Search<'a> {
        self.slices[&microbatches].get_or_init(|| self.search.sliced(microbatches))
    }

    /// From the most to the fewest.
    pub fn microbatches(&self, recipe: Recipe) -> Vec<u64> {
        let (search, own) = (self.search, self.search.samples().div_ceil(recipe.dp));
        if let Some(count) = search.options.microbatches {
            return vec![count.get()];
        }
        if search.is_unpaced() || !search.batching.as_ref().is_ok_and(|batching| batching.cuts_anything()) {
            return vec![1];
        }
        let sizes = divisors(own).into_iter().merge((0..own.ilog2() + 1).map(|power| 1 << power));
        sizes.map(|size| own.div_ceil(size)).filter(|&count| count <= MOST_MICROBATCHES).dedup().collect()
    }

    /// The outlines of one family that could take less than `bar` seconds.
    pub fn walk(&self, family: &[Recipe], bar: f64) -> Vec<Outline> {
        let least = |found: &[Outline]| found.iter().map(|own| own.estimate).min_by(f64::total_cmp);
        let extend = |found: &mut Vec<Outline>, more: Vec<Outline>| {
            let is_worse =
                least(found).is_some_and(|best| least(&more).is_none_or(|own| own > best * (1.0 + PATIENCE)));
            found.extend(more);
            !is_worse
        };
        let of_recipe = |recipe: Recipe| {
            let mut found = Vec::new();
            for count in self.microbatches(recipe) {
                let pacings =
                    self.pacings(recipe, count).filter(|&pacing| self.floor(recipe, pacing) < bar).collect_vec();
                let more = Vec::from_iter(self.best(recipe, &pacings));
                if !extend(&mut found, more) {
                    break;
                }
            }
            found
        };
        let mut found = Vec::new();
        family.iter().take_while(|&&recipe| extend(&mut found, of_recipe(recipe))).for_each(drop);
        found
    }

    fn pacings(&self, recipe: Recipe, microbatches: u64) -> impl Iterator<Item = Pacing> {
        let plain = Pacing { microbatches, ..self.search.pacing(recipe, Relief::NONE) };
        let interleave = (self.search.segments.layers.len() as u64 / recipe.pp).clamp(1, MOST_INTERLEAVE);
        [plain, Pacing { interleave, ..plain }].into_iter().dedup().filter(|pacing| pacing.schedule().is_valid())
    }

    /// The step if only compute, uneven shares and the bubble took time, or only the host.
    fn floor(&self, recipe: Recipe, pacing: Pacing) -> f64 {
        let samples = self.search.samples();
        let share = samples.div_ceil(pacing.microbatches).div_ceil(recipe.dp) as f64 / samples as f64;
        let compute = self.floors.iter().sum::<f64>() * share / (recipe.cp * recipe.tp) as f64;
        (compute * pacing.each() * self.imbalance(pacing)).max(self.host_seconds(&self.search.mesh_for(recipe), pacing))
    }

    /// Each operator is launched in both passes, and more axes bring more collectives.
    fn host_seconds(&self, mesh: &Mesh, pacing: Pacing) -> f64 {
        let launches = ((2 + mesh.rank() / 2) * self.search.segments.planned()) as f64;
        launches * Profile::of(self.search.flow.job.software).launch_seconds * pacing.each()
    }

    /// The slowest stage over the mean. A boundary misses its best place by a quarter of a segment, on average.
    fn imbalance(&self, pacing: Pacing) -> f64 {
        let (stages, total) = (pacing.stages.count as f64, self.floors.iter().sum::<f64>().max(f64::MIN_POSITIVE));
        let largest = self.floors.iter().copied().fold(0.0, f64::max);
        (1.0 + (stages - 1.0) / (3 * self.floors.len()) as f64).max(largest * stages / total)
    }

    /// The best of these pacings, with as much recomputation as pays.
    pub fn best(&self, recipe: Recipe, pacings: &[Pacing]) -> Option<Outline> {
        let search = self.sliced(pacings.first()?.microbatches);
        let space = free_space(search, recipe, Pacing { relief: Relief::NONE, ..pacings[0] });
        // The plain search has had one stage and one microbatch with nothing recomputed.
        let is_plain = pacings[0].stages.count == 1 && pacings[0].microbatches == 1;
        let all = iproduct!(pacings, &self.reliefs[usize::from(is_plain)..])
            .map(|(&pacing, &relief)| Pacing { relief, ..pacing });
        let (estimate, pacing) = self.cheapest(&space, all, |pacing| self.imbalance(pacing))?;
        Some(Outline { recipe, pacing, estimate })
    }

    /// Scales one space's answers to pacings that differ from its own in their chunks and their recomputation, which
    /// its own has none of. `None` if nothing fits.
    pub fn cheapest(
        &self,
        space: &Space,
        pacings: impl Iterator<Item = Pacing>,
        imbalance: impl Fn(Pacing) -> f64,
    ) -> Option<(f64, Pacing)> {
        let (own, room) = (space.prices.pacing, room(space, self.search.limit)?);
        let with_room = |pacing: Pacing| {
            let bytes = room as f64 + space.least_kept() as f64 * (1.0 - pacing.kept() / own.kept());
            (bytes >= space.least_bytes() as f64).then_some((pacing, bytes as u64))
        };
        let mut pacings = pacings.filter_map(with_room).peekable();
        let problem = pacings.peek().map(|_| space.folded())?;
        let mut solver = Solver::new(&problem);
        let fastest = solver.solve(Limits::NONE).ok()?.cost as f64;
        let mut best: Option<(f64, Pacing)> = None;
        for (pacing, bytes) in pacings {
            let estimate = |cost: f64| {
                let again = pacing.relief.products * (1.0 - self.light) + pacing.relief.others * self.light;
                let cost = (cost + fastest * FORWARD_SHARE * again) * pacing.each() / own.each() * imbalance(pacing);
                match self.search.options.objective {
                    Objective::Time => {
                        cost.max(self.host_seconds(space.prices.mesh(), pacing) * 1e9) + self.sends(space, pacing) * 1e9
                    }
                    Objective::Bytes => cost,
                }
            };
            if best.is_none_or(|best| estimate(fastest) < best.0) {
                // Layers may differ, so the bound that mixes two answers is nearly reached.
                let found = estimate(solver.solve(Limits { bytes, ..Limits::NONE }).ok()?.lower_bound as f64);
                best = best.filter(|best| best.0 <= found).or(Some((found, pacing)));
            }
        }
        best
    }

    /// The slowest stage over the mean when chunks have as many layers.
    pub fn even_imbalance(&self, pacing: Pacing) -> f64 {
        let (stages, segments) = (pacing.stages.count as usize, &self.search.segments);
        let (starts, mut loads) = (segments.even(stages * pacing.interleave as usize), vec![0.0; stages]);
        for (segment, floor) in self.floors.iter().enumerate() {
            loads[starts.partition_point(|start| Some(start) <= segments.operators(segment).first()) % stages] += floor;
        }
        loads.iter().copied().fold(0.0, f64::max) * stages as f64 / loads.iter().sum::<f64>().max(f64::MIN_POSITIVE)
    }

    /// Without interleaving, each microbatch waits for one send each way.
    fn sends(&self, space: &Space, pacing: Pacing) -> f64 {
        let machine = &space.prices.machine;
        if pacing.stages.count == 1 {
            return 0.0;
        }
        let bytes = boundary_bytes(space.flow, self.search) / machine.mesh.devices() as f64;
        let hidden = machine.profile.interference * pacing.interleave as f64;
        let exposed = pacing.microbatches as f64 * if pacing.interleave == 1 { 1.0 } else { hidden };
        2.0 * machine.send_seconds(0, pacing.stages.count as u32 - 1, bytes) * (exposed + pacing.stages.count as f64)
    }
}

/// What the solver may hold through the step, once some is left for what is short-lived. It errs on the high side, since
/// the simulator rejects a plan that is too large but nothing finds one that was ruled out.
pub(super) fn room(space: &Space, limit: u64) -> Option<u64> {
    let short_lived = space.has_plans().then(|| space.least_scratch() / 2)?;
    limit.checked_sub(short_lived)
}

pub(super) fn free_space<'s>(search: &'s Search, recipe: Recipe, pacing: Pacing) -> Space<'s> {
    let mesh = search.mesh_for(recipe);
    let uses = recipe.on(&mesh).map(|uses| uses.into_iter().map(AxisUse::with_free_storage).collect());
    search.paced(&mesh, pacing, uses, true)
}

/// What lies outside the layers is seldom worth recomputing.
fn in_layers(search: &Search, segment: usize, keep: Keep) -> Keep {
    search.segments.layer_of(segment).map_or(Keep::All, |_| keep)
}

/// What the segment in the middle hands on.
fn boundary_bytes(flow: &Flow, search: &Search) -> f64 {
    let last = search.segments.operators(search.segments.len() / 2).last();
    let outputs = last.into_iter().flat_map(|&operator| &flow.graph.operators[operator].outputs);
    outputs.map(|&tensor| flow.shapes[tensor].elements() as f64 * flow.elements[tensor].dtype.bytes() as f64).sum()
}

/// No expert parallelism, the most that stays within a node, and all that is more. Less has as much imbalance and traffic
/// for a smaller gain.
fn expert_groups(search: &Search, pp: u64, tp: u64) -> impl Iterator<Item = u64> {
    let sizes = divisors(search.experts().gcd(&(search.cluster.devices / pp / tp)));
    let in_node = sizes.partition_point(|ep| ep * tp <= search.cluster.node_size());
    [1].into_iter().chain(sizes.into_iter().skip(in_node.saturating_sub(1))).dedup()
}

fn families(search: &Search) -> Vec<Vec<Recipe>> {
    let (cluster, fixed) = (search.cluster, search.options.fixed_stages(search.cluster));
    let most_stages = if search.is_unpaced() { 1 } else { search.segments.layers.len() as u64 };
    let positions = search.classes.classes.iter().filter(|class| class.meaning == Meaning::Position);
    let longest = positions.map(|class| class.size).max().unwrap_or(1);
    let stages = divisors(cluster.devices).into_iter().filter(|&pp| fixed.map_or(pp <= most_stages, |own| own == pp));
    let with_tp = stages.flat_map(|pp| divisors(cluster.devices / pp).into_iter().map(move |tp| (pp, tp)));
    let with_ep = with_tp.flat_map(|(pp, tp)| expert_groups(search, pp, tp).map(move |ep| (pp, tp, ep)));
    let family = |(pp, tp, ep): (u64, u64, u64)| {
        let rest = cluster.devices / pp / tp;
        let recipe = |cp| Recipe { dp: rest / cp, cp, tp, pp, ep, sp: true, ..Recipe::default() };
        // Routes take ten times as long to find on a fourth axis.
        let is_quick = |recipe: &Recipe| recipe.is_valid() && recipe.mesh().rank() <= 3;
        let is_allowed = |recipe: &Recipe| match &search.options.mesh {
            Some(mesh) => recipe.on(mesh).is_some(),
            None => tp <= cluster.node_size() || !search.pinned.is_empty(),
        };
        let recipes =
            divisors(rest).into_iter().filter(|&cp| cp <= longest).map(recipe).filter(is_quick).filter(is_allowed);
        let mut recipes =
            recipes.filter(|&recipe| search.pinned.lie_on(search.flow, &search.mesh_for(recipe))).collect_vec();
        // Replicas without a sample are idle, so such recipes are the last resort.
        recipes.drain(
            ..recipes.partition_point(|recipe| recipe.dp > search.samples()).min(recipes.len().saturating_sub(1)),
        );
        recipes
    };
    with_ep.map(family).filter(|family| !family.is_empty()).collect()
}
