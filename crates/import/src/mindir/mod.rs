//! MindIR files into graphs. Nothing is fused or left out, since MindSpore wants a strategy for each of its own operators.

mod node;
mod proto;
mod signatures;
mod twins;

use std::{path::Path, rc::Rc, sync::Arc};

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use rustc_hash::FxHashMap;
use shardwise_graph::{Graph, OperatorId, Source, TensorId, TensorType};

use self::node::Call;
pub use self::twins::Name;
use crate::{
    Options,
    builder::{Builder, FOLD_LIMIT},
    error::{Result, ensure, error},
    freeze, limits,
    onnx::data,
    passes,
    rules::Rules,
};

/// An operator as MindSpore's strategy files know it.
#[derive(Clone, Debug)]
pub struct Primitive {
    /// The scoped name. It is the operator's too, unless the export merged some like it.
    pub name: String,
    pub family: Family,
    /// The model marks it to run again in the backward pass.
    pub is_recomputed: bool,
    /// The tensors that its strategy has counts for.
    pub operands: Vec<Operand>,
    /// `None` if no output depends on it.
    pub operator: Option<OperatorId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The operator's input whose first dimensions it has.
    pub input: Option<usize>,
    pub rank: usize,
}

/// Primitives of one family are cut alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// Element-wise.
    Broadcast,
    /// Adds a vector along the channels.
    Bias,
    /// Any other operator whose shards work alone.
    Plain,
    Reduction,
    /// With `scatters`, an output strategy may have its sums scattered.
    Product {
        scatters: bool,
    },
    Lookup,
    Convolution,
    BatchNorm,
    /// Always cut along its first dimension among all the devices. MindSpore takes the output of an operator that it has
    /// no rule for to be cut so, whatever its strategy says.
    Batch,
    /// It has no rule, and works on scalars or gives nothing that the outputs depend on.
    Uncut,
    /// It has no strategy, and runs on its input as that lies.
    Follower,
    /// Its strategy says nothing. It is where its input is redistributed.
    Reshape,
}

/// What `cell.recompute()` puts before the names of the cell's operators.
pub const RECOMPUTED: &str = "recompute_";

/// A tuple counts twice its entries, which bounds both its size and its depth.
const HEAVIEST_TUPLE: usize = 1 << 20;

#[derive(Clone)]
enum Value {
    Tensor(TensorId),
    Tuple { entries: Rc<[Value]>, weight: usize },
    Plain(serde_json::Value),
}

impl Value {
    const NOTHING: Self = Self::Plain(serde_json::Value::Null);

    fn tuple(entries: Vec<Self>) -> Result<Self> {
        let weight = 2 * entries.iter().map(Self::weight).sum::<usize>();
        ensure!(weight <= HEAVIEST_TUPLE, "its tuple is too large or too deeply nested");
        Ok(Self::Tuple { entries: entries.into(), weight })
    }

    fn weight(&self) -> usize {
        if let Self::Tuple { weight, .. } = self { (*weight).max(1) } else { 1 }
    }

    fn tensors(&self) -> Vec<TensorId> {
        match self {
            Self::Tensor(tensor) => vec![*tensor],
            Self::Tuple { entries, .. } => entries.iter().flat_map(Self::tensors).collect(),
            Self::Plain(_) => Vec::new(),
        }
    }

    /// As an attribute, which a constant of one number can be too.
    fn plain(&self, builder: &Builder) -> Option<serde_json::Value> {
        match self {
            Self::Tensor(tensor) => Some(builder.numbers(*tensor)?.into_iter().exactly_one().ok()?.into()),
            Self::Tuple { .. } => None,
            Self::Plain(value) => Some(value.clone()),
        }
    }
}

struct Reader<'m> {
    builder: Builder,
    folder: &'m Path,
    weights: bool,
    rules: &'m Rules,
    table: FxHashMap<&'m str, &'m proto::Primitive>,
    values: FxHashMap<&'m str, Value>,
    /// For each node with several outputs, those that are picked.
    picked: FxHashMap<&'m str, Vec<usize>>,
    primitives: Vec<Primitive>,
    /// For each of those, the ones that it reads, and for each tensor the one that gives it.
    inputs: Vec<Vec<usize>>,
    givers: FxHashMap<TensorId, usize>,
}

pub(crate) fn read(bytes: Bytes, folder: &Path, options: &Options, rules: &Rules) -> Result<(Graph, Vec<Primitive>)> {
    let damaged = || error!("this is not a MindIR model, or it is encrypted, truncated or damaged; export it again");
    let model = proto::Model::decode(bytes).map_err(|_| damaged())?;
    let file = model.graph.as_ref().filter(|graph| !graph.outputs.is_empty()).ok_or_else(damaged)?;
    ensure!(
        model.functions.is_empty(),
        "the graph has subgraphs; export it without lazy_inline, and without control flow that depends on tensors"
    );
    ensure!(
        options.dims.is_empty(),
        "a MindIR model has no symbolic sizes; export it with the global batch, and leave out --dim"
    );
    ensure!(
        options.loss.is_none(),
        "MindSpore has no strategy for a loss that we append; export the network with its loss"
    );

    let table = model.primitives.iter().map(|primitive| (primitive.name.as_str(), primitive)).collect();
    let (builder, weights) = (Builder::literal(), options.weights);
    let mut reader = Reader {
        builder,
        folder,
        weights,
        rules,
        table,
        values: Default::default(),
        picked: Default::default(),
        primitives: Vec::new(),
        inputs: Vec::new(),
        givers: Default::default(),
    };
    reader.add_sources(file)?;
    for node in file.nodes.iter().filter(|node| node.op_type != "Constant") {
        let value = reader.node(node).map_err(|cause| error!("node `{}`: {cause}", node.scoped_name))?;
        reader.values.insert(&node.name, value);
    }
    let outputs: Vec<_> = file.outputs.iter().map(|output| reader.value(&output.name)).try_collect()?;
    let Reader { mut builder, mut primitives, inputs, .. } = reader;
    for (index, output) in outputs.iter().flat_map(Value::tensors).enumerate() {
        builder.add_output(&if index == 0 { "output".to_owned() } else { format!("output_{index}") }, output);
    }
    ensure!(!builder.graph.outputs.is_empty(), "the model returns no tensor");
    if let Some(name) = primitives.iter().map(|primitive| &primitive.name).duplicates().next() {
        return Err(error!("two operators are named `{name}`, so no strategy file could tell them apart"));
    }

    let mut graph = passes::name_and_prune(builder)?;
    limits::check_total(&graph)?;
    rules.finish(&mut graph)?;
    check_rules(&graph)?;
    freeze::apply(&mut graph, &[], &options.freeze, &options.trainable)?;
    let ids: FxHashMap<_, _> = graph.operators.iter_enumerated().map(|(id, own)| (own.name.as_str(), id)).collect();
    primitives.iter_mut().for_each(|primitive| primitive.operator = ids.get(primitive.name.as_str()).copied());
    Ok((graph, twins::restore(primitives, &inputs)?))
}

/// Left whole, such an operator would give wrong numbers if MindSpore has no rule for it either: see [`Family::Batch`].
fn check_rules(graph: &Graph) -> Result<()> {
    let is_scalar = |&tensor: &TensorId| graph.tensors[tensor].ty.shape.is_empty();
    let unknown = graph
        .operators
        .iter()
        .filter(|own| !own.op.has_rule() && !own.inputs.iter().chain(&own.outputs).all(is_scalar));
    let named =
        unknown.unique_by(|own| own.op.kind()).map(|own| format!("{} ({})", own.op.kind(), own.name)).join(", ");
    ensure!(
        named.is_empty(),
        "no rule is known for {named} in this form, and MindSpore may cut such an operator along its first dimension whatever its \
         strategy says; if that is right for it, declare its rule with --rules"
    );
    Ok(())
}

impl<'m> Reader<'m> {
    fn add_sources(&mut self, file: &'m proto::Graph) -> Result<()> {
        for input in &file.inputs {
            let (name, tensors) = (own_name(&input.name), &input.tensors[..]);
            let [tensor] = tensors else { return Err(error!("the input `{name}` is no tensor; pass only tensors")) };
            let ty = tensor_type(tensor, name)?;
            let source = Source::Input { size_names: vec![None; ty.shape.len()] };
            self.values.insert(&input.name, Value::Tensor(self.builder.source(name, ty, source)?));
        }
        for parameter in &file.parameters {
            let value = self.stored(parameter, own_name(&parameter.name), true)?;
            self.values.insert(&parameter.name, value);
        }
        for node in &file.nodes {
            match (node.attribute("value"), &node.inputs[..]) {
                (Some(value), _) if node.op_type == "Constant" => {
                    let value = self.constant(value, &node.name)?;
                    self.values.insert(&node.name, value);
                }
                (_, [tuple, index]) if self.primitive(node).is_ok_and(|own| own.op_type == "TupleGetItem") => {
                    let index = self.index(index);
                    self.picked.entry(tuple).or_default().extend(index);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn constant(&mut self, value: &proto::Attribute, name: &str) -> Result<Value> {
        match &value.tensors[..] {
            // A type is a tensor's too, but for its name.
            [tensor] if !tensor.name.is_empty() || !tensor.raw_data.is_empty() => self.stored(tensor, name, false),
            _ if value.entries.iter().any(|entry| !entry.tensors.is_empty()) => {
                Value::tuple(value.entries.iter().map(|entry| self.constant(entry, name)).try_collect()?)
            }
            _ => Ok(Value::Plain(value.plain())),
        }
    }

    fn stored(&mut self, tensor: &proto::Tensor, name: &str, is_parameter: bool) -> Result<Value> {
        let ty = tensor_type(tensor, name)?;
        let source =
            if is_parameter && ty.dtype.is_float() { Source::Parameter { trainable: true } } else { Source::Constant };
        let is_wanted = self.weights || (!is_parameter && ty.elements() <= FOLD_LIMIT);
        let bytes = if is_wanted { data::bytes(&tensor.in_onnx(name), &ty, self.folder)? } else { None };
        let values = bytes.map(|bytes| Arc::new(data::values(&bytes, &ty)));
        let id = self.builder.source(name, ty, source)?;
        self.builder.graph.tensors[id].values = values;
        Ok(Value::Tensor(id))
    }

    fn value(&self, name: &str) -> Result<Value> {
        self.values
            .get(name)
            .cloned()
            .ok_or_else(|| error!("nothing before it provides `{name}`; export the model again"))
    }

    fn index(&self, name: &str) -> Option<usize> {
        self.values.get(name)?.plain(&self.builder)?.as_u64()?.try_into().ok()
    }

    fn primitive(&self, node: &proto::Node) -> Result<&'m proto::Primitive> {
        let primitive = node.op_type.strip_prefix("REF::").and_then(|name| self.table.get(name));
        primitive
            .copied()
            .ok_or_else(|| error!("`{}` is no primitive of the file; export it with MindSpore 2", node.op_type))
    }

    fn node(&mut self, node: &'m proto::Node) -> Result<Value> {
        let primitive = self.primitive(node)?;
        let inputs: Vec<_> = node.inputs.iter().map(|name| self.value(name)).try_collect()?;
        match (primitive.op_type.as_str(), &inputs[..]) {
            ("UpdateState", _) => return Ok(Value::NOTHING),
            ("Load" | "Depend", [first, ..]) => return Ok(first.clone()),
            ("MakeTuple" | "make_list", _) => return Value::tuple(inputs),
            ("TupleGetItem", [Value::Tuple { entries, .. }, _]) => {
                let entry = self.index(&node.inputs[1]).and_then(|index| entries.get(index));
                return entry.cloned().ok_or_else(|| error!("it picks an entry that its tuple lacks"));
            }
            _ => {}
        }
        let declared = node.attribute("shape").into_iter();
        let declared = declared.flat_map(|own| own.tensors.iter().chain(own.entries.iter().flat_map(|it| &it.tensors)));
        limits::check_operands(inputs.iter().map(Value::weight).sum::<usize>() / 2)?;
        let outputs: Vec<_> = declared.map(|tensor| tensor_type(tensor, "its output")).try_collect()?;
        if outputs.is_empty() {
            return Ok(Value::NOTHING);
        }
        let (name, is_tuple) =
            (node.scoped_name.clone(), node.attribute("shape").is_some_and(|own| own.tensors.is_empty()));
        self.builder.at(&name, &Name::of(&name).path());
        let picked = self.picked.get(node.name.as_str()).map_or(&[][..], Vec::as_slice);
        self.inputs
            .push(inputs.iter().flat_map(Value::tensors).filter_map(|own| self.givers.get(&own).copied()).collect());
        let mut lowered = Call { primitive, inputs, outputs, picked }.lower(&mut self.builder, self.rules)?;
        self.givers.extend(lowered.outputs.iter().flat_map(Value::tensors).map(|own| (own, self.primitives.len())));
        let is_recomputed = node.marks.iter().any(|mark| mark.name == "recompute" && mark.int == Some(1));
        let (family, operands) = (lowered.family, lowered.operands);
        self.primitives.push(Primitive { name, family, is_recomputed, operands, operator: None });
        if is_tuple { Value::tuple(lowered.outputs) } else { Ok(lowered.outputs.swap_remove(0)) }
    }
}

fn tensor_type(tensor: &proto::Tensor, name: &str) -> Result<TensorType> {
    ensure!(
        tensor.dims.iter().all(|&size| size >= 0),
        "`{name}` has a dynamic size; export the model with fixed shapes"
    );
    data::tensor_type(&tensor.in_onnx(name))
}

/// Without the graph's name before it.
fn own_name(name: &str) -> &str {
    name.split_once(':').map_or(name, |(_, own)| own)
}
