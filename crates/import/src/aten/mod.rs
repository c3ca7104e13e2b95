//! Programs from `torch.export`, whether they come in a `.pt2` file or straight from a module.

mod archive;
mod call;
mod distinct;
mod inputs;
mod lower;
mod memory;
mod opaque;
mod reader;
mod schema;
mod symbolic;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use ndarray::ArrayD;
use serde::Deserialize;
use shardwise_graph::{Graph, Source, TensorType, Values};

use self::{archive::Archive, inputs::Input, reader::Reader, symbolic::Symbols};
use crate::{
    DeclaredInput, Options,
    builder::FOLD_LIMIT,
    error::{Result, ensure, error},
    rules::Rules,
};

/// What a capture knows of its module beyond the program. A `.pt2` file has none of it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Notes {
    /// What precedes the module's own names, since it was exported inside another.
    prefix: String,
    /// The names of the tensors that go in and come out.
    inputs: Vec<String>,
    outputs: Vec<String>,
    /// The first name of each parameter or buffer that has several, by its others.
    tied: BTreeMap<String, String>,
    /// For each input, the names of its sizes.
    size_names: Vec<Vec<Option<String>>>,
    /// What the module's code took to be true of the sizes.
    guards: Vec<String>,
    /// The elements of small tensors that the module's code writes out.
    literals: BTreeMap<String, Vec<schema::Float>>,
}

/// A program, read once, which gives a graph for any sizes that it allows.
pub struct Exported {
    program: schema::Program,
    notes: Notes,
    inputs: Vec<Input>,
}

/// A graph, and what its outputs are.
pub struct Imported {
    pub graph: Graph,
    /// The names of the graph's first outputs, which are the module's.
    pub outputs: Vec<String>,
    /// The remaining outputs are the new values of these buffers.
    pub updates: Vec<String>,
}

/// By the names of the inputs.
pub type Shapes = BTreeMap<String, Vec<u64>>;

/// Which of a module's outputs a graph has.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outputs {
    All,
    /// Its loss alone, if it has one.
    Loss,
    ButLoss,
}

impl Exported {
    /// Both are JSON.
    pub fn parse(program: &[u8], notes: &[u8]) -> Result<Self> {
        let malformed = |cause| match serde_json::from_slice(program) {
            Ok(schema::Header { schema_version: version }) if version.major != schema::MAJOR_VERSION => error!(
                "the program has schema version {}, and this release reads version {}",
                version.major,
                schema::MAJOR_VERSION
            ),
            _ => error!("cannot read the exported program: {cause}"),
        };
        let (program, notes) = (serde_json::from_slice(program), serde_json::from_slice(notes));
        let (program, notes) = (program.map_err(malformed)?, notes.map_err(malformed)?);
        let inputs = inputs::declared(&program, &notes)?;
        Ok(Self { program, notes, inputs })
    }

    /// Whether the program is right for inputs of these shapes.
    pub fn admits(&self, shapes: &Shapes) -> bool {
        inputs::admitted(self, shapes).is_some()
    }

    /// The text of `rules` stands in for the file that `options` names. Parameters and buffers have no values.
    pub fn import(&self, shapes: &Shapes, options: &Options, rules: &str, outputs: Outputs) -> Result<Imported> {
        let rules = Rules::parse(rules, options.rules.as_deref().unwrap_or("rules".as_ref()))?;
        let symbols =
            inputs::admitted(self, shapes).ok_or_else(|| error!("the program does not hold for {shapes:?}"))?;
        self.read(&symbols, options, &rules, outputs, &mut |name, ty| {
            let numbers = self.notes.literals.get(name)?.iter().map(schema::Float::value).collect();
            let array =
                ArrayD::from_shape_vec(Vec::from_iter(ty.shape.iter().map(|&size| size as usize)), numbers).ok()?;
            Some(if ty.dtype.is_float() { Values::Float(array) } else { Values::Int(array.mapv(|it| it as i64)) })
        })
    }

    fn read<'p>(
        &'p self,
        symbols: &Symbols<'p>,
        options: &Options,
        rules: &Rules,
        outputs: Outputs,
        literal: Literals,
    ) -> Result<Imported> {
        let mut reader = Reader::new(self, symbols, rules);
        reader.declare(literal)?;
        reader.run(&self.program.graph_module.graph)?;
        let mut returned = reader.returned()?;
        let builder = &mut reader.builder;
        let scalars = returned.iter().filter(|(_, it)| builder.rank(*it) == 0 && builder.dtype(*it).is_float());
        // A capture has named its loss. In a file it is the first scalar.
        let loss = { scalars }.find(|(name, _)| name == "loss" || self.notes.outputs.is_empty()).cloned();
        match (outputs, loss) {
            (Outputs::Loss, Some(loss)) => returned = vec![loss],
            (Outputs::ButLoss, Some(loss)) => returned.retain(|output| *output != loss),
            _ => {}
        }
        ensure!(!returned.is_empty(), "the model returns no tensor");
        returned.iter().for_each(|(name, tensor)| builder.add_output(name, *tensor));
        crate::append_loss(builder, options.loss)?;
        let outputs = builder.output_names.clone();
        let updates = reader.add_updates()?;
        Ok(Imported { graph: crate::finish(reader.builder, options, rules)?, outputs, updates })
    }
}

/// The values of a constant, if they are a part of the program and not of the module's state.
type Literals<'a> = &'a mut dyn FnMut(&str, &TensorType) -> Option<Values>;

pub(crate) fn declared_inputs(bytes: Bytes) -> Result<Vec<DeclaredInput>> {
    let inputs = Exported::parse(&Archive::open(bytes)?.1, b"{}")?.inputs.into_iter();
    let names = |sizes: Vec<inputs::Size>| sizes.into_iter().map(|size| size.name).collect();
    Ok(inputs.map(|input| DeclaredInput { name: input.name, sizes: names(input.sizes) }).collect())
}

/// Reads a `.pt2` file.
pub(crate) fn read(bytes: Bytes, options: &Options, rules: &Rules) -> Result<Graph> {
    let (mut archive, program) = Archive::open(bytes)?;
    let outputs = if options.inference { Outputs::All } else { Outputs::Loss };
    let mut literal = |name: &str, ty: &TensorType| {
        (name.contains("lifted_tensor_") && ty.elements() <= FOLD_LIMIT).then(|| archive.values(name, ty))?
    };
    let exported = Exported::parse(&program, b"{}")?;
    let symbols = inputs::bind(&exported, &options.dims)?;
    let mut graph = exported.read(&symbols, options, rules, outputs, &mut literal)?.graph;
    for tensor in graph.tensors.iter_mut().filter(|tensor| options.weights && tensor.values.is_none()) {
        if matches!(tensor.source, Source::Parameter { .. } | Source::Constant) {
            tensor.values = archive.values(&tensor.name, &tensor.ty).map(Arc::new);
        }
    }
    Ok(graph)
}
