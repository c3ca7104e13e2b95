//! Reads a program's nodes in order.

use std::{hash::BuildHasher, sync::Arc};

use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use shardwise_graph::{Source, TensorId};

use super::{
    Exported, Literals,
    call::{Call, Failure, Value},
    distinct,
    lower::{self, Lowered},
    memory::{DETACH, Memory, Place},
    opaque,
    schema::{Argument, Graph, InputSpec, Node, OutputSpec, TensorMeta},
    symbolic::{DEPENDS_ON_DATA, Symbols},
};
use crate::{
    builder::Builder,
    error::{Result, ensure, error},
    rules::Rules,
};

const ONLY_ROTARY: &str = "complex tensors can only be constants, multiplied and rearranged; use their two parts";

pub struct Reader<'p, 's> {
    pub builder: Builder,
    exported: &'p Exported,
    symbols: &'s Symbols<'p>,
    rules: &'s Rules,
    memory: Memory,
    /// The tensors of the graph that is being read.
    places: FxHashMap<&'p str, Place>,
    /// The parameters and buffers, by the module's names.
    state: FxHashMap<&'p str, Place>,
    /// How many calls of each operator each module has made.
    calls: FxHashMap<(&'p str, String), u64>,
    /// It differs from call to call, and does not depend on the sizes.
    seed: u64,
}

impl<'p, 's> Reader<'p, 's> {
    pub fn new(exported: &'p Exported, symbols: &'s Symbols<'p>, rules: &'s Rules) -> Self {
        let (places, state, calls) = Default::default();
        Self {
            builder: Builder::exact(),
            exported,
            symbols,
            rules,
            memory: Memory::default(),
            places,
            state,
            calls,
            seed: 0,
        }
    }

    /// Adds the inputs, parameters and buffers.
    pub fn declare(&mut self, literal: Literals) -> Result<()> {
        let Exported { program, notes, inputs } = self.exported;
        let (graph, symbols) = (&program.graph_module.graph, self.symbols);
        let type_of = |placeholder, name: &str| {
            symbols.tensor_type(graph.meta(placeholder)?).map_err(|cause| error!("`{name}`: {cause}"))
        };
        for input in inputs {
            ensure!(!graph.meta(&input.placeholder)?.is_complex(), "`{}`: {ONLY_ROTARY}", input.name);
            let ty = type_of(&input.placeholder, &input.name)?;
            let size_names = input.sizes.iter().map(|size| size.name.clone()).collect();
            let tensor = self.builder.source(&input.name, ty, Source::Input { size_names })?;
            self.places.insert(&input.placeholder, self.memory.allocate(tensor, None));
        }
        for spec in &program.graph_module.signature.input_specs {
            let (placeholder, name, source) = match spec {
                InputSpec::Parameter { arg, parameter_name } => {
                    (&arg.name, parameter_name, Source::Parameter { trainable: graph.meta(&arg.name)?.requires_grad })
                }
                InputSpec::Buffer { arg, buffer_name } => (&arg.name, buffer_name, Source::Constant),
                InputSpec::UserInput { .. } | InputSpec::ConstantInput(_) => continue,
            };
            let name = self.own_name(name);
            let first = notes.tied.get(name).map_or(name, String::as_str);
            if first != name && source != Source::Constant {
                self.builder.aliases.push((first.to_owned(), name.to_owned()));
            }
            if !self.state.contains_key(first) {
                let (ty, buffer) =
                    (type_of(placeholder, first)?, (source == Source::Constant).then(|| first.to_owned()));
                ensure!(buffer.is_some() || ty.dtype.is_float(), "`{name}` is a quantised weight; use floats");
                let values = buffer.as_ref().and_then(|name| literal(name, &ty));
                let is_complex = graph.meta(placeholder)?.is_complex();
                ensure!(buffer.is_some() || !is_complex, "`{name}`: {ONLY_ROTARY}");
                // The module has no real tensor of this name, so the runtime asks the capture for it.
                let suffix = if is_complex && !notes.prefix.is_empty() { ":pairs" } else { "" };
                let tensor = self.builder.source(&format!("{first}{suffix}"), ty, source)?;
                self.builder.graph.tensors[tensor].values = values.map(Arc::new);
                self.state.insert(first, self.memory.allocate(tensor, buffer));
            }
            self.places.insert(placeholder, self.state[first].clone());
        }
        Ok(())
    }

    /// The module's outputs, with their names.
    pub fn returned(&mut self) -> Result<Vec<(String, TensorId)>> {
        let mut returned = Vec::new();
        for spec in &self.exported.program.graph_module.signature.output_specs {
            match spec {
                OutputSpec::UserOutput { arg: Argument::Tensor(tensor) } => {
                    let name = self.exported.notes.outputs.get(returned.len()).unwrap_or(&tensor.name);
                    let graph = &self.exported.program.graph_module.graph;
                    ensure!(!varies(self.symbols, graph, &tensor.name), "`{name}`: {}", distinct::ONLY_LOOKUPS);
                    returned.push((name.clone(), self.tensor(&tensor.name)?));
                }
                OutputSpec::BufferMutation { arg, buffer_name } => {
                    let (value, buffer) = (self.tensor(&arg.name)?, self.state.get(self.own_name(buffer_name)));
                    let buffer = buffer.ok_or_else(|| error!("there is no buffer `{buffer_name}`"))?;
                    self.memory.write(&mut self.builder, buffer, value)?;
                }
                OutputSpec::ParameterMutation(_) => {
                    return Err(error!(
                        "the program changes or differentiates its parameters; export the forward pass"
                    ));
                }
                OutputSpec::UserOutput { .. } | OutputSpec::UserInputMutation(_) => {}
            }
        }
        Ok(returned)
    }

    /// Makes an output of each buffer that changed, and gives their names.
    pub fn add_updates(&mut self) -> Result<Vec<String>> {
        let updates = self.memory.updates();
        for (buffer, value) in &updates {
            let name = format!("{buffer}.update");
            self.builder.at(&name, buffer.rsplit_once('.').map_or("", |(module, _)| module));
            let value = self.memory.step(&mut self.builder, &DETACH, *value)?;
            self.builder.add_output(&name, value);
        }
        Ok(updates.into_iter().map(|(buffer, _)| buffer).collect())
    }

    pub fn run(&mut self, graph: &'p Graph) -> Result<()> {
        for node in &graph.nodes {
            let outputs = node.outputs.iter().flat_map(Argument::tensors).collect_vec();
            let target = node.target.trim_start_matches("torch.ops.");
            if outputs.is_empty() && has_no_effect(node, target) {
                continue;
            }
            let path = node.metadata.nn_module_stack.rsplit(';').next().and_then(|module| module.split(',').nth(1));
            let scope = path.filter(|path| !path.starts_with("_empty_nn")).map_or("", |path| self.own_name(path));
            let name = node.name.as_deref().or(outputs.first().copied()).unwrap_or(target);
            // At fixed sizes the export leaves out the slices that take everything, so these must not count.
            let operator = if self.takes_everything(graph, node, target) { "aten.alias" } else { target };
            let name = if self.exported.notes.prefix.is_empty() { name.to_owned() } else { self.name(scope, operator) };
            self.builder.at(&name, scope);
            self.seed = FxBuildHasher.hash_one(&name) >> u32::BITS;
            let places = match target.strip_prefix("higher_order.") {
                Some(kind) => self.region(kind, node),
                None => self.call(graph, node, target, &outputs),
            };
            let within = || if scope.is_empty() { String::new() } else { format!(" in `{scope}`") };
            self.places.extend(
                outputs
                    .iter()
                    .copied()
                    .zip(places.map_err(|cause| error!("`{name}` ({target}){}: {cause}", within()))?),
            );
        }
        Ok(())
    }

    fn takes_everything(&self, graph: &'p Graph, node: &'p Node, target: &str) -> bool {
        let shape = |argument: &Argument| self.symbols.sizes(&graph.meta(argument.tensors().first()?).ok()?.sizes);
        target == "aten.slice.Tensor" && node.inputs.first().map(|it| shape(&it.arg)) == node.outputs.first().map(shape)
    }

    /// FX numbers its nodes through the whole program, so one call more in training would rename all later ones.
    fn name(&mut self, scope: &'p str, target: &str) -> String {
        let operator = target.split('.').nth(1).unwrap_or(target).trim_matches('_');
        let earlier = self.calls.entry((scope, operator.to_owned())).and_modify(|count| *count += 1).or_default();
        let dot = if scope.is_empty() { "" } else { "." };
        if *earlier == 0 { format!("{scope}{dot}{operator}") } else { format!("{scope}{dot}{operator}_{earlier}") }
    }

    /// A part of the program under `torch.no_grad` or `torch.autocast`.
    fn region(&mut self, kind: &str, node: &'p Node) -> Result<Vec<Place>> {
        let arguments = node.inputs.iter().map(|input| &input.arg).collect_vec();
        let (has_gradients, region, operands) = match (kind, &arguments[..]) {
            ("wrap_with_set_grad_enabled", [Argument::Bool(enabled), Argument::Graph(region), operands @ ..]) => {
                (*enabled, &region.graph, operands)
            }
            ("wrap_with_autocast", [_, _, Argument::Bool(enabled), _, Argument::Graph(region), operands @ ..]) => {
                ensure!(!enabled, "it runs under torch.autocast; remove that, since the plan sets the precision");
                (true, &region.graph, operands)
            }
            _ => return Err(error!("control flow and other higher-order operators are not read")),
        };
        let mut inner = FxHashMap::default();
        for (input, operand) in region.inputs.iter().zip(operands) {
            for (input, operand) in input.tensors().into_iter().zip(operand.tensors()) {
                let tensor = self.tensor(operand)?;
                let place = match has_gradients {
                    true => self.places[operand].clone(),
                    false => {
                        let detached = self.memory.step(&mut self.builder, &DETACH, tensor)?;
                        Memory::view(&self.places[operand], vec![DETACH], detached)
                    }
                };
                inner.insert(input, place);
            }
        }
        let outer = std::mem::replace(&mut self.places, inner);
        self.run(region)?;
        let results = region.outputs.iter().flat_map(Argument::tensors).map(|name| self.place(name).cloned()).collect();
        self.places = outer;
        results
    }

    fn call(&mut self, graph: &'p Graph, node: &'p Node, target: &str, outputs: &[&str]) -> Result<Vec<Place>> {
        ensure!(
            !outputs.is_empty() && !target.ends_with(".out") && !target.ends_with("_out"),
            "it writes to its arguments; use a form that returns its result"
        );
        let arguments = node.inputs.iter().map(|input| Ok((input.name.as_str(), self.value(graph, &input.arg)?)));
        let arguments = arguments.collect::<Result<_>>()?;
        let first = node.inputs.first().and_then(|input| input.arg.tensors().first().copied());
        let strides = || {
            let of = |name| self.symbols.sizes(&graph.meta(name).ok()?.strides);
            of(first?)
        };
        let (builder, memory) = (&mut self.builder, &mut self.memory);
        let (types, writes) = Default::default();
        let mut call = Call { builder, memory, arguments, types, strides: &strides, seed: self.seed, writes };
        let (kind, is_in_place) = lower::kind(target);
        call.builder.indexes_from_zero = lower::indexes_from_zero(&kind);
        let read = node.inputs.iter().flat_map(|input| input.arg.tensors());
        let varying = read.map(|name| varies(self.symbols, graph, name)).collect_vec();
        if let Some(tensors) = distinct::lower(&kind, &mut call, &varying)? {
            return Ok(tensors.into_iter().map(|it| self.memory.allocate(it, None)).collect());
        }
        call.types = outputs.iter().map(|name| self.symbols.tensor_type(graph.meta(name)?)).try_collect()?;
        let tensors = node.inputs.iter().flat_map(|input| input.arg.tensors()).chain(outputs.iter().copied());
        let is_complex = tensors.map(|name| graph.meta(name).is_ok_and(TensorMeta::is_complex)).collect_vec();
        let lowered = match is_complex.contains(&true) {
            true => {
                lower::lower_pairs(&kind, &mut call, &is_complex).map_err(|_| Failure::Refused(error!("{ONLY_ROTARY}")))
            }
            false => lower::lower(&kind, &mut call),
        };
        let lowered = match lowered {
            // Its by-products come from the original operator, which falls away unless they are read.
            Ok(Lowered::New(mut tensors)) if tensors.len() < outputs.len() => {
                let (op, inputs) = opaque::operator(&call, target, self.rules)?;
                tensors.extend(call.builder.apply(op, &inputs)?.split_off(tensors.len()));
                Lowered::New(tensors)
            }
            Ok(lowered) => lowered,
            Err(Failure::Refused(cause)) => return Err(cause),
            Err(Failure::NoRule) => {
                let (op, inputs) = opaque::operator(&call, target, self.rules)?;
                let tensors = call.builder.apply(op.clone(), &inputs)?;
                call.writes.clear();
                match lower::is_view(&kind) {
                    true => Lowered::Views(tensors.into_iter().map(|tensor| (tensor, vec![op.clone()])).collect()),
                    false => Lowered::New(tensors),
                }
            }
        };
        for (argument, value) in call.writes {
            let written =
                node.inputs.iter().filter(|input| input.name == argument).flat_map(|input| input.arg.tensors());
            written.into_iter().try_for_each(|name| self.write(name, value).map(drop))?;
        }
        match (lowered, first) {
            (Lowered::Views(views), Some(base)) => {
                Ok(views.into_iter().map(|(tensor, steps)| Memory::view(&self.places[base], steps, tensor)).collect())
            }
            (Lowered::New(tensors), Some(written)) if is_in_place => Ok(vec![self.write(written, tensors[0])?]),
            (Lowered::New(tensors), _) => Ok(tensors.into_iter().map(|it| self.memory.allocate(it, None)).collect()),
            (Lowered::Views(_), None) => Err(error!("it has no tensor to view")),
        }
    }

    fn write(&mut self, name: &str, value: TensorId) -> Result<Place> {
        self.memory.write(&mut self.builder, &self.places[name], value)
    }

    fn place(&mut self, name: &str) -> Result<&mut Place> {
        self.places.get_mut(name).ok_or_else(|| error!("nothing computes `{name}`; export the model again"))
    }

    fn tensor(&mut self, name: &str) -> Result<TensorId> {
        self.place(name)?;
        self.memory.read(&mut self.builder, self.places.get_mut(name).expect("it was just found"))
    }

    fn value(&mut self, graph: &'p Graph, argument: &'p Argument) -> Result<Value<'p>> {
        Ok(match argument {
            Argument::None(_) => Value::None,
            Argument::Tensor(tensor) => Value::Tensor(self.tensor(&tensor.name)?),
            Argument::Tensors(tensors) => {
                Value::List(tensors.iter().map(|tensor| self.tensor(&tensor.name).map(Value::Tensor)).try_collect()?)
            }
            Argument::Int(value) => Value::Int(*value),
            Argument::Ints(values) => Value::List(values.iter().copied().map(Value::Int).collect()),
            Argument::Float(value) => Value::Float(value.value()),
            Argument::Floats(values) => Value::List(values.iter().map(|value| Value::Float(value.value())).collect()),
            Argument::Bool(value) => Value::Bool(*value),
            Argument::Bools(values) => Value::List(values.iter().copied().map(Value::Bool).collect()),
            Argument::Text(text) => Value::Text(text),
            Argument::Computed(name) => {
                let of = |table: &'p FxHashMap<_, _>| self.symbols.value(table.get(name)?);
                let value = of(&graph.sym_int_values).map(|value| Value::Int(value as i64));
                let value = value.or_else(|| of(&graph.sym_float_values).map(Value::Float));
                let value = value.or_else(|| of(&graph.sym_bool_values).map(|value| Value::Bool(value != 0.0)));
                value.ok_or_else(|| error!("the number `{name}` {DEPENDS_ON_DATA}"))?
            }
            Argument::Wrapped(inner) => self.value(graph, inner)?,
            Argument::List(list) => Value::List(list.iter().map(|item| self.value(graph, item)).try_collect()?),
            Argument::DType(code) => Value::Code("dtype", *code),
            Argument::MemoryFormat(code) => Value::Code("memory_format", *code),
            Argument::Layout(code) => Value::Code("layout", *code),
            Argument::Device(_) => Value::Code("device", 0),
            Argument::Graph(_) | Argument::Other(_) => {
                return Err(error!("it has an argument that is no tensor, real number, text or flat list of those"));
            }
        })
    }

    fn own_name(&self, name: &'p str) -> &'p str {
        let prefix = self.exported.notes.prefix.as_str();
        name.strip_prefix(prefix).unwrap_or(if Some(name) == prefix.strip_suffix('.') { "" } else { name })
    }
}

/// Whether a tensor has a size that is known only at run time.
fn varies<'p>(symbols: &Symbols<'p>, graph: &'p Graph, name: &str) -> bool {
    graph.meta(name).is_ok_and(|meta| symbols.sizes(&meta.sizes).is_none())
}

/// Of a node that gives no tensor: whether it is a check, or computes a size that we take from its expression.
fn has_no_effect(node: &Node, target: &str) -> bool {
    let reads_tensors = node.inputs.iter().any(|input| !input.arg.tensors().is_empty());
    !reads_tensors || (target.starts_with("aten.") && !lower::kind(target).1)
}
