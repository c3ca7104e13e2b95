//! Turns a list of nodes into operators.

use std::{cell::LazyCell, collections::BTreeMap};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwise_graph::{Op, Source, TensorId};

use super::{
    call::Call,
    lower,
    proto::{Attribute, Model, Node, ValueInfo},
    scope,
    stored::{Loader, Stored},
};
use crate::{
    ImportError,
    builder::Builder,
    error::{Result, error},
    rules::Rules,
};

#[derive(Clone)]
pub enum Value {
    Tensor(TensorId),
    Sequence(Vec<TensorId>),
}

/// The names and settings of the main graph, or of one call of a function.
#[derive(Default)]
pub struct Frame<'m> {
    pub values: FxHashMap<&'m str, Value>,
    pub info: FxHashMap<&'m str, &'m ValueInfo>,
    pub opset: i64,
    /// A function's attributes: the caller's, and then the defaults.
    pub arguments: Vec<(&'m str, &'m Attribute)>,
    /// The name and scope of the node that called the function.
    pub caller: Option<(String, String)>,
    /// The function's inputs that the caller left out.
    pub omitted: Vec<&'m str>,
    /// The scope of the latest node. A node that the exporter's optimiser made has none, and gets this one.
    pub scope: String,
    pub depth: usize,
}

impl<'m> Frame<'m> {
    pub fn new(opset: i64, info: impl Iterator<Item = &'m ValueInfo>) -> Self {
        Self { opset, info: info.map(|info| (info.name.as_str(), info)).collect(), ..Self::default() }
    }

    pub fn is_given(&self, input: &str) -> bool {
        !input.is_empty() && !self.omitted.contains(&input)
    }

    pub fn value(&self, name: &str) -> Result<&Value> {
        self.values.get(name).ok_or_else(|| error!("nothing provides `{name}`; export the model again"))
    }

    pub fn tensor(&self, name: &str) -> Result<TensorId> {
        match self.value(name)? {
            Value::Tensor(tensor) => Ok(*tensor),
            Value::Sequence(_) => Err(error!("`{name}` is a sequence, where a tensor is needed")),
        }
    }

    pub fn attributes(&self, node: &'m Node) -> Vec<(&'m str, &'m Attribute)> {
        let resolve = |attribute: &'m Attribute| match attribute.reference.as_str() {
            "" => Some(attribute),
            reference => self.arguments.iter().find(|(name, _)| *name == reference).map(|&(_, argument)| argument),
        };
        node.attributes.iter().filter_map(|attribute| Some((attribute.name.as_str(), resolve(attribute)?))).collect()
    }

    /// The name and scope of a node's operators.
    pub fn place(&self, node: &Node) -> (String, String) {
        let name = match node.name.as_str() {
            "" => format!("{}_{}", node.op_type, node.outputs.iter().find(|name| !name.is_empty()).map_or("", |it| it)),
            name => name.to_owned(),
        };
        match &self.caller {
            Some((caller, scope)) => (format!("{caller}/{name}"), scope.clone()),
            None => (name, scope::of_node(node).unwrap_or_else(|| self.scope.clone())),
        }
    }
}

pub struct Reader<'m> {
    pub builder: Builder,
    pub model: &'m Model,
    pub loader: Loader<'m>,
    pub dims: &'m BTreeMap<String, u64>,
    pub rules: &'m Rules,
    stored: Stored<'m>,
    /// Whether some size so far is only a loose upper bound.
    pub has_loose_bounds: bool,
    /// How many nodes have been inlined from functions and branches.
    pub inlined: usize,
    /// The name of a node inside a function has those of its callers, so they add nothing to its error.
    has_named_fault: bool,
}

impl<'m> Reader<'m> {
    pub fn new(
        builder: Builder,
        model: &'m Model,
        stored: Stored<'m>,
        loader: Loader<'m>,
        dims: &'m BTreeMap<String, u64>,
        rules: &'m Rules,
    ) -> Self {
        Self {
            builder,
            model,
            loader,
            dims,
            rules,
            stored,
            has_loose_bounds: false,
            inlined: 0,
            has_named_fault: false,
        }
    }

    /// Adds `nodes`, which are in running order, and binds their outputs in `frame`.
    pub fn run(&mut self, frame: &mut Frame<'m>, nodes: &[&'m Node], outputs: &[&'m str]) -> Result<()> {
        let all_reads = || nodes.iter().flat_map(|node| node.reads()).chain(outputs.iter().copied());
        let read = LazyCell::new(|| all_reads().filter(|name| !name.is_empty()).collect::<FxHashSet<_>>());
        for &node in nodes {
            let (name, scope) = frame.place(node);
            self.builder.at(&name, &scope);
            frame.scope = scope;
            let values = match self.node(frame, node) {
                Ok(Some(values)) if node.outputs.iter().skip(values.len()).all(|name| !read.contains(&**name)) => {
                    Ok(values)
                }
                Ok(_) => self.opaque(frame, node, nodes),
                Err(cause) => Err(cause),
            };
            let values = values.map_err(|cause| match std::mem::replace(&mut self.has_named_fault, true) {
                true => cause,
                false => error!("node `{name}` ({}): {cause}", node.op_type),
            })?;
            let names = node.outputs.iter().map(String::as_str);
            frame.values.extend(names.zip(values).filter(|(name, _)| !name.is_empty()));
        }
        Ok(())
    }

    /// The node's first outputs, or `None` if it has no rule.
    fn node(&mut self, frame: &mut Frame<'m>, node: &'m Node) -> Result<Option<Vec<Value>>> {
        let Some(lowering) = lower::find(&node.domain, &node.op_type) else { return self.control(frame, node) };
        if let ("Identity", [name]) = (node.op_type.as_str(), &node.inputs[..])
            && let Ok(sequence @ Value::Sequence(_)) = frame.value(name)
        {
            return Ok(Some(vec![sequence.clone()]));
        }
        let input = |(index, name): (usize, &String)| match self.stored.untied(node, index) {
            None if frame.is_given(name) => frame.tensor(name).map(Some),
            untied => Ok(untied),
        };
        let inputs = node.inputs.iter().enumerate().map(input).try_collect()?;
        let mut call = Call::new(&mut self.builder, node, inputs, frame, self.loader);
        match lowering(&mut call) {
            Err(_) if call.lacks_rule() => Ok(None),
            outputs => Ok(Some(self.tighten(frame, node, outputs?)?.into_iter().map(Value::Tensor).collect())),
        }
    }

    /// Adds the user's sizes to an error, and the table that one of them may have outgrown.
    pub fn explain(&self, cause: ImportError) -> ImportError {
        if self.dims.is_empty() {
            return cause;
        }
        let sizes = self.dims.iter().map(|(name, value)| format!("{name}={value}")).join(", ");
        let outgrown = self.builder.clamped.iter().rev().find_map(|clamp| {
            let (size, _) = self.dims.iter().find(|&(_, &value)| value == clamp.wanted)?;
            let mut table = clamp.tensor;
            while let Some((Op::Slice(_), &[whole])) = self.builder.producer(table) {
                table = whole;
            }
            let table = Some(&self.builder.graph.tensors[table]).filter(|table| table.source != Source::Computed)?;
            Some(format!("; `{}` has only {} positions, so lower `{size}` to that", table.name, clamp.available))
        });
        error!("with {sizes}, {cause}{}", outgrown.unwrap_or_default())
    }
}
