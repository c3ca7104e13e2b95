//! The one operator of a graph, as seen through the views around it.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_graph::{DType, Dimension, Factor, FactorKind, Graph, Op, OperatorId, TensorId, TensorType, Traffic};
use shardwise_layout::{PartId, Port, RefinedRule, Shape};
use shardwise_spmd::{Element, Flow, Job, Node};

use super::Refusal;

/// How many of several operators a refusal lists.
const SHOWN: usize = 12;

/// The operator, its node, and the types of its outputs. The node's inputs are the graph's first `inputs` tensors.
pub(super) fn only(graph: &Graph, inputs: usize) -> Result<(Op, Node, Vec<TensorType>), Refusal> {
    let several = || {
        let kinds = graph.operators.iter().map(|own| own.op.kind()).take(SHOWN).join(", ");
        let more = if graph.operators.len() > SHOWN { " and more" } else { "" };
        format!("in this form it is planned as {kinds}{more}: ask about each of those").into()
    };
    let is_view = |&id: &OperatorId| graph.rule(&graph.operators[id]).traffic == Traffic::View;
    let working = graph.operators.indices().filter(|id| graph.operators.len() == 1 || !is_view(id));
    let Ok(id) = working.exactly_one() else { return Err(several()) };
    let (operator, flow) = (&graph.operators[id], Flow::new(graph, Job::default(), |own| own == id));
    let root = |tensor| flow.root_of(tensor).map(|(root, _)| root);
    if operator.inputs.len() < inputs {
        let count = operator.inputs.len();
        return Err(format!(
            "it takes {count} input(s), not {inputs}: give axes, sizes and other constants as attributes"
        )
        .into());
    }
    let reads_inputs =
        operator.inputs.iter().map(|&input| root(input)).eq((0..inputs).map(|at| Some(TensorId::new(at))));
    if !reads_inputs || flow.planned().count() > 1 {
        return Err(several());
    }

    let mut refined = RefinedRule::clone(&flow.node(id).refined);
    for (index, &read) in operator.inputs.iter().enumerate() {
        let (given, parts) = flow.root_of(read).expect("inputs are roots");
        if given != read {
            let port = &refined.inputs[index].clone();
            (refined.inputs[index], refined.rule.inputs[index].dimensions) =
                viewed(&mut refined, port, &flow.shapes[given], |part| parts[usize::from(part)]);
        }
    }
    let shown = |&made: &TensorId| graph.outputs.iter().copied().find(|&own| root(own) == Some(made)).unwrap_or(made);
    let outputs = operator.outputs.iter().map(shown).collect_vec();
    for (index, &output) in outputs.iter().enumerate() {
        let (made, _) = flow.root_of(output).expect("outputs are roots or their views");
        if made != output {
            let port = &refined.outputs[index].clone();
            (refined.outputs[index], refined.rule.outputs[index].dimensions) =
                viewed(&mut refined, port, &flow.shapes[output], |part| flow.part_in_view(output, part));
        }
    }
    let factors = refined.rule.factors.len();
    refined.inputs.iter_mut().chain(&mut refined.outputs).for_each(|port| port.parts.resize(factors, None));

    // A job would compute in its own precision, where these keep the types that the user gave.
    let typed = |tensors: &[TensorId], elements: &[Element]| {
        let typed =
            |(&tensor, &element): (&TensorId, &Element)| Element { dtype: graph.tensors[tensor].ty.dtype, ..element };
        tensors.iter().zip(elements).map(typed).collect()
    };
    let inputs: Vec<Element> = typed(&operator.inputs, &flow.node(id).inputs);
    let node = Node {
        refined: Arc::new(refined).keeping_rows_in(inputs.first().map_or(DType::F32, |first| first.dtype)),
        inputs,
        outputs: typed(&operator.outputs, &flow.node(id).outputs),
    };
    Ok((operator.op.clone(), node, graph.types(&outputs).into_iter().cloned().collect()))
}

/// The port and dimensions of an operand in another shape of the same parts. Parts that are never cut get new factors.
fn viewed(
    refined: &mut RefinedRule,
    port: &Port,
    shape: &Shape,
    part_of: impl Fn(PartId) -> PartId,
) -> (Port, Vec<Dimension>) {
    let port = Port { shape: shape.clone(), parts: port.parts.iter().map(|part| part.map(&part_of)).collect() };
    let mut dimensions = vec![Dimension::new(); shape.rank];
    for part in shape.part_ids() {
        dimensions[shape.part(part).dimension].push(port.factor_of(part).unwrap_or_else(|| {
            refined.origins.push(refined.rule.factors.len());
            refined.rule.factors.push(Factor { name: "", size: shape.part(part).size, kind: FactorKind::Whole });
            refined.rule.factors.len() - 1
        }));
    }
    (port, dimensions)
}
