//! Shardings drawn at random, to try layouts and routes that a search would never choose.

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use shardwise_graph::{OperatorId, TensorId};
use shardwise_layout::{Axes, Layout, Layouts, Mesh, PartId, Placement, RefinedRule, Shape, Strategy};

use crate::{Flow, Holding, Root, Sharding, Staging, Storage};

/// Any valid sharding. Each strategy is one for which `allowed` holds; an operator that is allowed none repeats its work.
pub fn random_sharding(
    flow: &Flow,
    mesh: &Mesh,
    rng: &mut impl Rng,
    allowed: impl Fn(OperatorId, &Strategy) -> bool,
) -> Sharding {
    let mut strategies: IndexVec<OperatorId, _> = index_vec![None; flow.graph.operators.len()];
    for operator in flow.planned() {
        strategies[operator] = Some(strategy(&flow.node(operator).refined, mesh, rng, |own| allowed(operator, own)));
    }
    let holdings = index_vec![None; flow.roots.len()];
    let mut sharding = Sharding { mesh: mesh.clone(), strategies, holdings, staging: Staging::default() };
    for (tensor, root) in flow.roots.iter_enumerated() {
        if let Some(root) = root.as_ref().filter(|root| root.is_used()) {
            sharding.holdings[tensor] = Some(holding(flow, &sharding, tensor, root, rng));
        }
    }
    sharding
}

fn strategy(refined: &RefinedRule, mesh: &Mesh, rng: &mut impl Rng, allowed: impl Fn(&Strategy) -> bool) -> Strategy {
    let options = placements(refined.cuttable().map(|factor| factor as PartId), refined.rule.linear);
    let draws = std::iter::repeat_with(|| Strategy(place(Layout::repeated(mesh), mesh.live_axes(), &options, rng)));
    // A pin may allow so few that draws miss them all.
    let drawn = draws.take(32).find(&allowed);
    let listed = || {
        let all = Layout::combinations(mesh, |_| options.clone()).into_iter().map(Strategy);
        all.filter(&allowed).collect_vec().choose(rng).cloned()
    };
    drawn.or_else(listed).unwrap_or_else(|| Strategy(Layout::repeated(mesh)))
}

fn holding(flow: &Flow, sharding: &Sharding, tensor: TensorId, root: &Root, rng: &mut impl Rng) -> Holding {
    let (mesh, shape, is_parameter) = (&sharding.mesh, &flow.shapes[tensor], flow.is_parameter(tensor));
    let may_be_partial = !is_parameter && !root.is_output && flow.elements[tensor].dtype.is_float();
    let as_read = root.uses.choose(rng).filter(|_| rng.random()).and_then(|used| {
        let (_, parts) = flow.root_of(flow.graph.operators[used.operator].inputs[used.input])?;
        let read = flow.node(used.operator).refined.input(used.input, sharding.strategies[used.operator].as_ref()?);
        Some(read.renumber(|part| parts[usize::from(part)]))
    });
    let mut used = as_read.unwrap_or_else(|| {
        let value = place(Layout::repeated(mesh), mesh.live_axes(), &placements(shape.part_ids(), may_be_partial), rng);
        let partial = (value.repeated_axes() & mesh.live_axes()).iter().filter(|_| rng.random()).collect();
        Layouts { gradient: value.summed().partial(partial), value }
    });
    if !may_be_partial {
        used.value = used.value.summed();
    }
    let rest = cut_further(used.value.summed(), shape, mesh, rng);
    let state = if is_parameter { cut_further(rest.clone(), shape, mesh, rng) } else { rest.clone() };
    Holding { used, storage: Storage { whole_gradient: state != rest && rng.random(), rest, state } }
}

fn cut_further(layout: Layout, shape: &Shape, mesh: &Mesh, rng: &mut impl Rng) -> Layout {
    let axes = (layout.repeated_axes() & mesh.live_axes()).iter().filter(|_| rng.random()).collect();
    place(layout, axes, &placements(shape.part_ids(), false), rng)
}

fn placements(parts: impl Iterator<Item = PartId>, may_be_partial: bool) -> Vec<Placement> {
    parts.map(Placement::cut).chain([Placement::Repeated]).chain(may_be_partial.then_some(Placement::Partial)).collect()
}

/// Gives each of the repeated `axes` one of the options, in any order of the axes.
fn place(layout: Layout, axes: Axes, options: &[Placement], rng: &mut impl Rng) -> Layout {
    let mut axes = axes.iter().collect_vec();
    axes.shuffle(rng);
    axes.into_iter().fold(layout, |layout, axis| match options.choose(rng) {
        Some(&Placement::Cut { part, .. }) => layout.cut(part, [axis]),
        Some(Placement::Partial) => layout.partial(Axes::of(axis)),
        _ => layout,
    })
}
