//! One of MindSpore's operators as one of ours.

use std::collections::BTreeMap;

use itertools::Itertools;
use shardwise_graph::{
    Op, Source, TensorId, TensorType,
    ops::{Cast, Reshape},
};

use super::{Family, Operand, Value, proto::Primitive, signatures};
use crate::{
    builder::Builder,
    error::Result,
    onnx::single::{self, Attributes},
    rules::Rules,
};

pub struct Call<'a> {
    pub primitive: &'a Primitive,
    pub inputs: Vec<Value>,
    /// As the file declares them.
    pub outputs: Vec<TensorType>,
    /// The outputs that other nodes pick.
    pub picked: &'a [usize],
}

pub struct Lowered {
    pub family: Family,
    pub operands: Vec<Operand>,
    pub outputs: Vec<Value>,
}

/// A node's arguments, sorted by what they are to our operator.
#[derive(Default)]
struct Arguments {
    /// By their places among its inputs.
    inputs: BTreeMap<usize, TensorId>,
    attributes: Attributes,
    operands: Vec<Operand>,
}

impl Call<'_> {
    /// What we do not know in this form has the user's rule, or none.
    pub fn lower(&self, builder: &mut Builder, rules: &Rules) -> Result<Lowered> {
        if let Some(lowered) = self.known(builder) {
            return Ok(lowered);
        }
        let inputs = self.inputs.iter().flat_map(Value::tensors).collect_vec();
        let operand = |(index, &input)| Operand { input: Some(index), rank: builder.rank(input) };
        let operands = inputs.iter().enumerate().map(operand).collect();
        let op = Op::Opaque { kind: self.primitive.op_type.clone(), outputs: self.outputs.clone(), call: None };
        let (op, family) = match rules.find("", &self.primitive.op_type) {
            Some(declaration) => (declaration.apply(op, &builder.graph, &inputs)?, Family::Batch),
            None => (op, Family::Uncut),
        };
        let outputs = builder.apply(op, &inputs)?.into_iter().map(Value::Tensor).collect();
        Ok(Lowered { family, operands, outputs })
    }

    fn known(&self, builder: &mut Builder) -> Option<Lowered> {
        let name = self.primitive.op_type.as_str();
        let signature = signatures::find(name)?;
        let Arguments { inputs, mut attributes, mut operands } = self.arguments(signature.arguments, builder)?;
        let is_grouped = attributes.get("group").is_some_and(|groups| groups != 1);
        let family = if is_grouped { Family::Batch } else { signature.family };
        let (mut inputs, output) = (inputs.into_values().collect_vec(), self.outputs.get(signature.first_output)?);
        let first = builder.ty(*inputs.first()?).clone();
        signatures::as_typed(name, &mut attributes, first.shape.len());
        match name {
            "Square" => inputs.push(builder.scalar(first.dtype, 2.0)),
            // Its strategy has a count for the depth too.
            "OneHot" => operands.first_mut()?.rank += 1,
            "BatchNorm" => {
                for &statistic in &inputs[3..] {
                    let source = &mut builder.graph.tensors[statistic].source;
                    if matches!(source, Source::Parameter { .. }) {
                        *source = Source::Constant;
                    }
                }
            }
            _ => {}
        }
        let given = match signature.kind {
            "Reshape" => builder.apply(Reshape { shape: output.shape.clone() }, &inputs),
            "Cast" => builder.apply(Cast { to: output.dtype }, &inputs),
            "BiasAdd" if first.shape.len() == 2 => single::known(builder, "Add", &inputs, attributes),
            kind => single::known(builder, kind, &inputs, attributes),
        };
        // Only a split's further outputs are MindSpore's too.
        let count = if name == "Split" { self.outputs.len() } else { 1 };
        let given = given.ok()?.into_iter().take(count).collect_vec();
        let places = signature.first_output..signature.first_output + count;
        let is_right = given.iter().map(|&own| builder.ty(own)).eq(self.outputs.get(places.clone())?)
            && self.picked.iter().all(|place| places.contains(place));
        let outputs = std::iter::repeat_n(Value::NOTHING, places.start).chain(given.into_iter().map(Value::Tensor));
        is_right.then(|| Lowered { family, operands, outputs: outputs.collect() })
    }

    fn arguments(&self, words: &str, builder: &mut Builder) -> Option<Arguments> {
        let (mut arguments, mut inputs) = (Arguments::default(), self.inputs.iter());
        let dtype = builder.dtype(self.inputs.iter().flat_map(Value::tensors).next()?);
        for word in words.split(' ') {
            let (name, required) = word.split_once('=').map_or((word, None), |(name, json)| (name, Some(json)));
            let (name, value) = match name.strip_prefix('@') {
                Some(name) => {
                    (name, &Value::Plain(self.primitive.attributes.iter().find(|it| it.name == name)?.plain()))
                }
                None => (name, inputs.next()?),
            };
            let place = name.trim_start_matches('#').parse::<usize>().ok();
            for (index, tensor) in value.tensors().into_iter().enumerate() {
                let input = place.or((name == "*").then_some(index));
                arguments.inputs.extend(input.zip(Some(tensor)));
                arguments
                    .operands
                    .extend((!name.starts_with('#')).then(|| Operand { input, rank: builder.rank(tensor) }));
            }
            match (place, value) {
                (Some(place), Value::Plain(number)) => {
                    arguments.inputs.insert(place, builder.scalar(dtype, number.as_f64()?));
                }
                (Some(_), Value::Tensor(_)) => {}
                (Some(_), Value::Tuple { .. }) => return None,
                _ if matches!(name, "*" | "_") => {}
                _ => {
                    let value = value.plain(builder)?;
                    if let Some(json) = required {
                        let required: serde_json::Value = json.parse().expect("signatures hold JSON");
                        (value == required || value.as_f64().is_some_and(|own| required.as_f64() == Some(own)))
                            .then_some(())?;
                    } else if !value.is_null() {
                        arguments.attributes.insert(name.to_owned(), value);
                    }
                }
            }
        }
        Some(arguments)
    }
}
