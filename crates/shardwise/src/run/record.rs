//! What a plan file must hold, beyond what users read, for its program to be made again.

use std::collections::BTreeMap;

use itertools::Itertools;
use shardwise_graph::{Source, TensorId};
use shardwise_spmd::{Action, Content, Flow, Holding, Program, Sharding};

use crate::model::batch_dimension;
use crate::plan_file::{HoldingPlan, InputPlan};

/// A root's name among the holdings. Tensors' own names are not unique, but operators' are.
pub(super) fn key(flow: &Flow, root: TensorId) -> String {
    match flow.producers[root] {
        Some((operator, output)) => output_key(&flow.graph.operators[operator].name, output),
        None => flow.graph.tensors[root].name.clone(),
    }
}

pub(super) fn output_key(operator: &str, output: usize) -> String {
    format!("{operator}:{output}")
}

pub(crate) fn holdings(flow: &Flow, sharding: &Sharding) -> BTreeMap<String, HoldingPlan> {
    let record = |(root, holding): (TensorId, &Option<Holding>)| {
        let Holding { used, storage } = holding.as_ref()?;
        let [used, gradient, rest, state] =
            [&used.value, &used.gradient, &storage.rest, &storage.state].map(|own| flow.shapes[root].notation(own));
        Some((key(flow, root), HoldingPlan { used, gradient, rest, state, whole_gradient: storage.whole_gradient }))
    };
    sharding.holdings.iter_enumerated().filter_map(record).collect()
}

pub(crate) fn inputs(flow: &Flow, program: &Program) -> Vec<InputPlan> {
    let loads = program.steps.iter().filter(|step| step.action == Action::Load);
    let loaded = loads.map(|step| &program.buffers[step.outputs[0]]).collect_vec();
    let record = |id: TensorId| {
        let tensor = &flow.graph.tensors[id];
        let Source::Input { size_names } = &tensor.source else { return None };
        let batch_dimension = batch_dimension(size_names);
        // Microbatches are cut first, so a device has no one stretch of the batch.
        let part = flow.shapes[id].parts_of(batch_dimension).exactly_one().ok().filter(|_| program.microbatches == 1);
        let cuts = part.into_iter().flat_map(|part| {
            loaded.iter().filter(|own| own.content == Content::Value(id)).map(move |own| own.layout.axes_on(part))
        });
        let common = cuts.reduce(|a, b| a.into_iter().zip(b).map_while(|(a, b)| (a == b).then_some(a)).collect());
        let batch_axes = common.unwrap_or_default().to_vec();
        Some(InputPlan { name: tensor.name.clone(), shape: tensor.ty.shape.clone(), batch_dimension, batch_axes })
    };
    flow.graph.tensors.indices().filter_map(record).collect()
}
