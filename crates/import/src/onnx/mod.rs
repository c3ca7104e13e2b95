//! ONNX files into graphs.

mod call;
mod control;
pub(crate) mod data;
mod embedding_bag;
mod inputs;
mod lower;
mod opaque;
mod order;
mod origin;
pub(crate) mod proto;
mod reader;
mod scope;
pub(crate) mod single;
mod stored;

use std::path::Path;

use bytes::Bytes;
use itertools::{Either, Itertools};
use prost::{DecodeError, Message};

use self::{
    origin::Origins,
    reader::{Frame, Reader, Value},
    stored::{Loader, Stored},
};
use crate::{
    Options,
    builder::Builder,
    error::{Result, ensure, error},
    limits,
    rules::Rules,
    sizes::bind_numbered,
};

/// Before this, broadcasting worked differently.
const OLDEST_OPSET: i64 = 7;
const DAMAGED: &str = "this is not an ONNX model, or it is truncated or damaged; export or copy it again";

pub(crate) fn declared_inputs(bytes: Bytes) -> Option<Vec<crate::DeclaredInput>> {
    Some(decode(bytes).ok()?.graph?.open_inputs().filter_map(inputs::declared).collect())
}

fn decode(bytes: Bytes) -> Result<proto::Model> {
    let refusal = |cause: DecodeError| match cause.to_string().contains("recursion limit") {
        true => error!("its subgraphs nest deeper than the limit of about 30"),
        false => error!("{DAMAGED}"),
    };
    let census = proto::Census::decode(bytes.clone()).map_err(refusal)?;
    limits::check_operators(census.graph.map_or(0, |graph| graph.nodes.len()))?;
    proto::Model::decode(bytes).map_err(refusal)
}

pub(crate) fn read(bytes: Bytes, folder: &Path, options: &Options, rules: &Rules) -> Result<Builder> {
    let model = decode(bytes)?;
    let graph = model.graph.as_ref().filter(|_| !model.opsets.is_empty()).ok_or_else(|| error!("{DAMAGED}"))?;
    let opset = proto::standard_opset(&model.opsets).unwrap_or(i64::MAX);
    ensure!(opset >= OLDEST_OPSET, "opset {opset} is too old; export the model with opset 11 or later");
    ensure!(!graph.outputs.is_empty(), "the model has no outputs; export it again");

    let nodes = order::sorted(&graph.nodes, graph.output_names())?;
    let mut frame = Frame::new(opset, graph.value_info.iter().chain(&graph.inputs).chain(&graph.outputs));
    let origins = Origins::new(graph, &nodes);
    let (weights, fed): (Vec<_>, Vec<_>) = (graph.open_inputs())
        .partition_map(|input| stored::declared_as_input(input, &origins).map_or(Either::Right(input), Either::Left));
    let dims = bind_numbered(&fed.iter().copied().filter_map(inputs::declared).collect_vec(), &options.dims);
    inputs::check_sizes(&fed, &dims)?;

    let mut builder = Builder::default();
    for input in fed {
        frame.values.insert(&input.name, Value::Tensor(inputs::add(&mut builder, input, &dims)?));
    }
    let loader = Loader { folder, weights: options.weights };
    let stored = Stored::add_all(&mut builder, &model, graph.initializers.iter().chain(&weights), &origins, loader)?;
    frame.values.extend(stored.by_name.iter().map(|(&name, &tensor)| (name, Value::Tensor(tensor))));

    let mut reader = Reader::new(builder, &model, stored, loader, &dims, rules);
    reader.run(&mut frame, &nodes, &graph.output_names().collect_vec()).map_err(|cause| reader.explain(cause))?;
    let mut builder = reader.builder;
    for name in graph.output_names() {
        let output = frame.tensor(name).map_err(|cause| error!("the model's output: {cause}"))?;
        builder.add_output(name, output);
    }
    Ok(builder)
}
