//! A model with its sizes bound.

use std::collections::BTreeMap;
use std::path::Path;

use shardwise_graph::{Graph, Source, Tensor};
use shardwise_import::mindir::Primitive;

use crate::{Error, ModelOptions};

#[derive(Clone, Debug)]
pub struct Model {
    pub name: String,
    pub graph: Graph,
    /// How the Python package captured it from a module, which the plan keeps so that it can be captured again.
    pub capture: Option<serde_json::Value>,
    /// Only a MindIR model has them, and it is planned within what MindSpore accepts.
    pub primitives: Vec<Primitive>,
}

impl Model {
    pub fn new(name: impl Into<String>, graph: Graph) -> Self {
        Self { name: name.into(), graph, capture: None, primitives: Vec::new() }
    }

    /// Reads an ONNX, `.pt2` or MindIR file, or a decoder description.
    pub fn load(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(match shardwise_import::load_mindir(path, options).transpose()? {
            Some((graph, primitives)) => Self { primitives, ..Self::new(name, graph) },
            None => Self::new(name, shardwise_import::load(path, options)?),
        })
    }

    pub(crate) fn is_for_mindspore(&self) -> bool {
        !self.primitives.is_empty()
    }

    fn inputs(&self) -> impl Iterator<Item = (&Tensor, &[Option<String>])> {
        self.graph.tensors.iter().filter_map(|tensor| match &tensor.source {
            Source::Input { size_names } => Some((tensor, size_names.as_slice())),
            _ => None,
        })
    }

    /// The symbolic sizes, as they were bound. Expressions of them are left out.
    pub fn sizes(&self) -> BTreeMap<String, u64> {
        let sizes = self.inputs().flat_map(|(tensor, names)| names.iter().zip(&tensor.ty.shape));
        let is_plain = |name: &String| !name.contains(['+', '-', '*', '/', '(']);
        sizes.filter_map(|(name, &size)| Some((name.clone().filter(is_plain)?, size))).collect()
    }

    /// Whether it is a module that returns no loss.
    pub(crate) fn has_outside_loss(&self) -> bool {
        self.capture.is_some() && !self.graph.outputs.iter().any(|&output| self.graph.tensors[output].name == "loss")
    }

    /// The global batch.
    pub fn samples(&self) -> Option<u64> {
        self.inputs().find_map(|(tensor, names)| tensor.ty.shape.get(batch_dimension(names)).copied())
    }

    /// The tokens of one step, if the first input is a batch of sequences of ids.
    pub fn tokens(&self) -> Option<u64> {
        let (first, names) = self.inputs().next()?;
        let is_sequence = names.iter().all(Option::is_some) || first.name == "input_ids";
        (first.ty.shape.len() == 2 && !first.ty.dtype.is_float() && is_sequence).then(|| first.ty.elements())
    }
}

/// The dimension of an input that is named as a batch, or else its first.
pub(crate) fn batch_dimension(size_names: &[Option<String>]) -> usize {
    size_names
        .iter()
        .position(|name| name.as_ref().is_some_and(|name| name.to_lowercase().contains("batch")))
        .unwrap_or(0)
}
