//! From a strategy for each operator to the step that MindSpore runs.

use index_vec::{IndexVec, index_vec};
use shardwise_cost::{Machine, Peak, Stages, Timing};
use shardwise_graph::{OperatorId, TensorId};
use shardwise_import::mindir::Family;
use shardwise_layout::{Layout, Strategy};
use shardwise_spmd::{Sharding, Staging, lower_transposed};

use super::joined::join_axes;
use super::offers::{Offer, Offers};
use super::routes::route;
use super::settings::activation;
use super::wiring::{carry_back, keeps_cuts, stored_for_reshape, uncut};
use crate::search::Candidate;

pub(super) fn play<'o>(offers: &Offers, chosen: impl Iterator<Item = &'o Offer>, objective: u64) -> Candidate {
    let (search, mesh, overlap) = (offers.planner.search, &offers.planner.mesh, offers.prices.overlap);
    let (flow, mut sharding) = (search.flow, sharding(offers, chosen));
    let mut program =
        lower_transposed(flow, &sharding, overlap, &|root, from, to| route(&flow.shapes[root], from, to, mesh));
    join_axes(&mut sharding, &mut program);
    let machine = Machine::new(search.cluster, &sharding.mesh, Stages::ONE, flow.job.software);
    let (timing, peak) = (Timing::of(&program, flow, &machine), Peak::of(&program, flow));
    let (stages, pacing) = (Stages::ONE, offers.prices.pacing);
    Candidate { sharding, overlap, program, objective, timing, peak, stages, pacing, axis_uses: None }
}

/// A reshape gives its first reader's layout, and a cast runs on its input as that lies.
pub(super) fn sharding<'o>(offers: &Offers, chosen: impl Iterator<Item = &'o Offer>) -> Sharding {
    let (flow, mesh, wiring) = (offers.planner.search.flow, &offers.planner.mesh, &offers.planner.wiring);
    let (graph, whole) = (flow.graph, Layout::repeated(mesh));
    let mut strategies: IndexVec<OperatorId, Option<Strategy>> = index_vec![None; graph.operators.len()];
    let mut lies: IndexVec<TensorId, Option<Layout>> = index_vec![None; graph.tensors.len()];
    for (&(operator, _), offer) in wiring.variables.iter().zip(chosen) {
        for (index, &output) in graph.operators[operator].outputs.iter().enumerate() {
            lies[output] = Some(offer.row.finished(&flow.node(operator).refined, index, &offer.strategy));
        }
        strategies[operator] = Some(offer.strategy.clone());
    }

    let mut wanted: IndexVec<TensorId, Option<Layout>> = index_vec![None; graph.tensors.len()];
    for (id, operator) in graph.operators.iter_enumerated().rev() {
        for (index, &input) in operator.inputs.iter().enumerate() {
            wanted[input] = match &strategies[id] {
                Some(strategy) => Some(flow.node(id).refined.input(index, strategy).value),
                None if wiring.families[id] == Family::Reshape && flow.is_parameter(wiring.trace(flow, input).0) => {
                    Some(stored_for_reshape(&flow.shapes[input], mesh))
                }
                None => wanted[operator.outputs[0]].as_ref().map(|own| carry_back(flow, flow.node_ids[id], own)),
            };
        }
    }
    for parameter in graph.tensors.indices().filter(|&tensor| flow.is_parameter(tensor)) {
        lies[parameter] = Some(wanted[parameter].clone().unwrap_or_else(|| whole.clone()));
    }
    for (id, operator) in graph.operators.iter_enumerated().filter(|&(id, _)| wiring.follows(id)) {
        let (refined, input, output) = (&flow.node(id).refined, operator.inputs[0], operator.outputs[0]);
        let given = lies[input].as_ref().unwrap_or(&whole);
        let layout = match &wanted[output] {
            _ if wiring.families[id] != Family::Reshape => given.clone(),
            _ if !keeps_cuts(&flow.shapes[input], given, &flow.shapes[output]) => uncut(given),
            Some(layout) => carry_back(flow, flow.node_ids[id], layout),
            None => Some(given)
                .filter(|own| refined.strategy_for_input(0, own).0.cut_axes() == own.cut_axes())
                .unwrap_or(&whole)
                .clone(),
        };
        let strategy = refined.strategy_for_input(0, &layout);
        lies[output] = Some(refined.output(0, &strategy).value);
        strategies[id] = Some(strategy);
    }

    let holding = |(tensor, layout): (TensorId, Option<Layout>)| match flow.is_parameter(tensor) {
        true => Some(offers.settings.parameter(&flow.shapes[tensor], flow.elements[tensor], layout?, mesh)),
        false => Some(activation(layout?, mesh)),
    };
    let staging = Staging { recomputed: offers.recomputed.clone(), ..Staging::default() };
    Sharding { mesh: mesh.clone(), strategies, holdings: lies.into_iter_enumerated().map(holding).collect(), staging }
}
