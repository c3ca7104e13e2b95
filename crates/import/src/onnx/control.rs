//! Local functions, branches and sequences, none of which is left in the graph.

use itertools::Itertools;
use shardwise_graph::{
    Source, TensorId,
    ops::{Concat, Split},
};

use super::{
    call::{self, Call, dimension},
    order,
    proto::{Function, Node, standard_opset},
    reader::{Frame, Reader, Value},
};
use crate::{
    error::{Result, ensure, error},
    limits,
};

const DEEPEST: usize = 48;

impl<'m> Reader<'m> {
    /// The outputs of a node that is no plain operator, or `None` if it has no rule.
    pub fn control(&mut self, frame: &mut Frame<'m>, node: &'m Node) -> Result<Option<Vec<Value>>> {
        let is_called =
            |it: &&Function| (&it.name, &it.domain, &it.overload) == (&node.op_type, &node.domain, &node.overload);
        if let Some(function) = self.model.functions.iter().find(is_called) {
            return self.call_function(frame, node, function).map(Some);
        }
        match node.op_type.as_str() {
            "If" => self.branch(frame, node),
            "Loop" => self.embedding_bag(frame, node),
            kind if kind.contains("Sequence") => self.sequence(frame, node),
            _ => Ok(None),
        }
    }

    fn inline(&mut self, frame: &mut Frame<'m>, nodes: &'m [Node], outputs: &[&'m str]) -> Result<Vec<Value>> {
        self.inlined += nodes.len() + 1;
        ensure!(frame.depth <= DEEPEST, "its functions and branches nest deeper than the limit of {DEEPEST}");
        limits::check_operators(self.inlined)?;
        self.run(frame, &order::sorted(nodes, outputs.iter().copied())?, outputs)?;
        outputs.iter().map(|name| frame.value(name).cloned()).collect()
    }

    fn call_function(&mut self, frame: &Frame<'m>, node: &'m Node, function: &'m Function) -> Result<Vec<Value>> {
        let mut inner = Frame::new(standard_opset(&function.opsets).unwrap_or(frame.opset), function.value_info.iter());
        (inner.caller, inner.depth) = (Some(frame.place(node)), frame.depth + 1);
        inner.arguments = frame.attributes(node);
        inner.arguments.extend(function.defaults.iter().map(|attribute| (attribute.name.as_str(), attribute)));
        for (index, formal) in function.inputs.iter().enumerate() {
            match node.inputs.get(index).filter(|name| frame.is_given(name)) {
                Some(actual) => drop(inner.values.insert(formal, frame.value(actual)?.clone())),
                None => inner.omitted.push(formal),
            }
        }
        let outputs = function.outputs.iter().take(node.outputs.len()).map(String::as_str).collect_vec();
        self.inline(&mut inner, &function.nodes, &outputs)
    }

    /// The taken branch of an `If` whose condition is known.
    fn branch(&mut self, frame: &mut Frame<'m>, node: &'m Node) -> Result<Option<Vec<Value>>> {
        let condition = frame.tensor(node.inputs.first().map_or("", |name| name))?;
        let Some(condition) = self.builder.uniform(condition) else { return Ok(None) };
        let name = if condition != 0.0 { "then_branch" } else { "else_branch" };
        let branch = frame.attributes(node).into_iter().find(|(other, _)| *other == name);
        let graph = branch.and_then(|(_, it)| it.graph.as_deref()).ok_or_else(|| error!("its `{name}` is missing"))?;
        for tensor in &graph.initializers {
            let id = self.loader.add(&mut self.builder, &tensor.name, tensor, Source::Constant)?;
            frame.values.insert(&tensor.name, Value::Tensor(id));
        }
        frame.info.extend(graph.value_info.iter().chain(&graph.outputs).map(|info| (info.name.as_str(), info)));
        frame.depth += 1;
        let outputs = self.inline(frame, &graph.nodes, &graph.output_names().collect_vec())?;
        frame.depth -= 1;
        Ok(Some(outputs))
    }

    fn sequence(&mut self, frame: &Frame<'m>, node: &'m Node) -> Result<Option<Vec<Value>>> {
        let (mut items, mut inputs) = (Vec::new(), Vec::new());
        for name in node.inputs.iter().filter(|name| frame.is_given(name)) {
            inputs.push(match frame.value(name)? {
                Value::Tensor(tensor) => Some(*tensor),
                Value::Sequence(sequence) => {
                    items.clone_from(sequence);
                    None
                }
            });
        }
        let mut call = Call::new(&mut self.builder, node, inputs, frame, self.loader);
        match on_sequence(&mut call, items) {
            Err(_) if call.lacks_rule() => Ok(None),
            value => Ok(Some(vec![value?])),
        }
    }
}

/// `items` is the sequence among the inputs.
fn on_sequence(call: &mut Call, mut items: Vec<TensorId>) -> Result<Value> {
    Ok(match call.node.op_type.as_str() {
        "SequenceEmpty" | "SequenceConstruct" => Value::Sequence(call.inputs_from(0)),
        "SequenceLength" => Value::Tensor(call.builder.scalar(shardwise_graph::DType::I64, items.len() as f64)),
        "SequenceAt" => Value::Tensor(items[dimension(call.number(1)?.unwrap_or_default() as i64, items.len())?]),
        "SequenceInsert" => {
            let position = call.number(2)?.filter(|&position| position != items.len() as f64);
            items.insert(position.map_or(Ok(items.len()), |it| dimension(it as i64, items.len()))?, call.input(1)?);
            limits::check_operands(items.len())?;
            Value::Sequence(items)
        }
        "SplitToSequence" => Value::Sequence(split_to_sequence(call)?),
        "ConcatFromSequence" => {
            let first = *items.first().ok_or_else(|| error!("the sequence is empty"))?;
            let (mut shape, stacks) = (call.builder.shape(first).to_vec(), call.flag("new_axis"));
            let dimension = dimension(call.int("axis", 0), shape.len() + usize::from(stacks))?;
            if stacks {
                shape.insert(dimension, 1);
                items = items.into_iter().map(|item| call.builder.reshape(item, &*shape)).try_collect()?;
            }
            Value::Tensor(call.builder.op(Concat { dimension }, &items)?)
        }
        _ => return Err(call.no_rule()),
    })
}

fn split_to_sequence(call: &mut Call) -> Result<Vec<TensorId>> {
    let (mut shape, dimension) = (call.shape()?, call.axis(0)?);
    let total = shape.remove(dimension);
    let given = call.optional_ints(1, "split")?.as_deref().map(call::sizes).transpose()?;
    let sizes = match (&given, call.optional(1)) {
        (Some(sizes), Some(input)) if call.builder.rank(input) > 0 => sizes.clone(),
        _ => chunks(total, given.iter().flatten().next().copied().unwrap_or(1))?,
    };
    let pieces = call.on_first(Split { dimension, sizes })?;
    if given.is_some() || call.int("keepdims", 1) != 0 {
        return Ok(pieces);
    }
    pieces.into_iter().map(|piece| call.builder.reshape(piece, &*shape)).collect()
}

/// The sizes of pieces of `chunk` elements, of which the last may be shorter.
fn chunks(total: u64, chunk: u64) -> Result<Vec<u64>> {
    ensure!(chunk > 0, "cannot split {total} elements into empty pieces");
    limits::check_operands(total.div_ceil(chunk) as usize)?;
    Ok((0..total.div_ceil(chunk)).map(|piece| chunk.min(total - piece * chunk)).collect())
}
