//! One operator, from its ONNX or MindSpore name and its attributes as JSON.

mod attributes;
mod forms;
mod spelling;

use std::{collections::BTreeMap, path::Path};

use itertools::Itertools;
use serde_json::Value;
use shardwise_graph::{Graph, Op, Source, TensorId, TensorType, ops::Unary};

use super::{
    call::{Call, Outputs},
    lower::{self, Lowering},
    proto::Node,
    reader::Frame,
    stored::Loader,
};
use crate::{
    ImportError,
    builder::Builder,
    error::{Result, ensure, error},
    limits::MOST_OPERANDS,
    nearest,
    rules::{Declaration, Rules},
};

pub type Attributes = BTreeMap<String, Value>;

/// Operators have the meanings of this version of ONNX.
const OPSET: i64 = 24;

fn lowering(name: &str) -> Option<Lowering> {
    forms::find(name).or_else(|| lower::find("", name)).or_else(|| lower::find("com.microsoft", name))
}

/// The graph of one node. Its first tensors are the inputs, as parameters that are trainable where `inputs` says so.
///
/// It has at least one operator, and more when the node is planned as several. A line for `kind` in the file `rules`
/// comes before what we know of it.
pub fn single(
    kind: &str,
    inputs: &[(TensorType, bool)],
    attributes: &Attributes,
    rules: Option<&Path>,
) -> std::result::Result<Graph, ImportError> {
    let mut builder = Builder::default();
    builder.at(kind, "");
    let add = |(index, (ty, trainable)): (usize, &(TensorType, bool))| {
        builder.source(&format!("input {index}"), ty.clone(), Source::Parameter { trainable: *trainable })
    };
    let tensors: Vec<_> = inputs.iter().enumerate().map(add).try_collect()?;
    let rules = rules.map(Rules::read).transpose()?.unwrap_or_default();
    builder.graph.outputs = match rules.find("", kind) {
        Some(declaration) => declared(&mut builder, kind, &tensors, declaration)?,
        None => known(&mut builder, kind, &tensors, attributes.clone())?,
    };
    if builder.graph.operators.is_empty() {
        restore_identity(&mut builder.graph, kind, &tensors)?;
    }
    Ok(builder.graph)
}

fn declared(builder: &mut Builder, kind: &str, tensors: &[TensorId], declaration: &Declaration) -> Outputs {
    let outputs = declaration.output_types(&builder.graph.types(tensors))?;
    let outputs =
        outputs.ok_or_else(|| error!("its rule does not give its outputs' shapes: write it in factor notation"))?;
    let op = declaration.apply(Op::Opaque { kind: kind.to_owned(), call: None, outputs }, &builder.graph, tensors)?;
    builder.apply(op, tensors)
}

pub(crate) fn known(builder: &mut Builder, kind: &str, tensors: &[TensorId], mut attributes: Attributes) -> Outputs {
    let (name, renames) = spelling::in_onnx(kind);
    let lowering = lowering(name).ok_or_else(|| unknown(kind))?;
    spelling::translate(
        kind,
        name,
        renames,
        &mut attributes,
        tensors.first().map_or(&[], |&first| builder.shape(first)),
    )?;
    let operands = attributes::operands(name, builder, tensors, &mut attributes)?;
    let mut outputs = vec![String::new(); output_count(name, &mut attributes)?];
    outputs[0] = kind.to_owned();
    let node = Node {
        op_type: name.to_owned(),
        inputs: vec![String::new(); operands.len()],
        outputs,
        attributes: attributes.iter().map(|(name, value)| attributes::encode(name, value)).try_collect()?,
        ..Node::default()
    };

    let (frame, loader) = (Frame::new(OPSET, [].into_iter()), Loader { folder: Path::new(""), weights: false });
    let mut call = Call::new(builder, &node, operands, &frame, loader);
    let outputs = lowering(&mut call).map_err(|cause| match call.lacks_rule() {
        true => {
            error!("it has no rule in this form; give axes, sizes and other constants as attributes, not as inputs")
        }
        false => cause,
    })?;
    let unread = call.unread().find(|name| !attributes::is_harmless(name));
    unread.map_or(Ok(outputs), |name| Err(error!("it has no attribute `{name}`")))
}

/// The builder leaves out an operator that changes nothing.
fn restore_identity(graph: &mut Graph, kind: &str, inputs: &[TensorId]) -> Result<()> {
    ensure!(
        graph.outputs.first() == inputs.first(),
        "it only makes a constant, of which each device makes its own slice"
    );
    graph.outputs = graph.add_operator(kind, "", Unary::Identity.into(), &inputs[..1])?;
    Ok(())
}

fn output_count(name: &str, attributes: &mut Attributes) -> Result<usize> {
    if name != "Split" {
        return Ok(1);
    }
    let listed = attributes.get("split").and_then(Value::as_array).map(|sizes| sizes.len() as u64);
    let count = attributes.remove("num_outputs").and_then(|count| count.as_u64()).or(listed);
    let count = count.filter(|count| (1..=MOST_OPERANDS).contains(count));
    Ok(count.ok_or_else(|| error!("give `num_outputs`, from 1 to {MOST_OPERANDS}, or the sizes as `split`"))? as usize)
}

fn unknown(kind: &str) -> ImportError {
    let nearest = nearest(kind, spelling::names());
    error!(
        "no operator has this name. The nearest are {}; docs/op.md has the names, and --rules declares others",
        nearest[..3].join(", ")
    )
}
