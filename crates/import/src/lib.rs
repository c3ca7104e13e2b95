//! Model files into graphs.
//!
//! [`load`] reads an ONNX, `.pt2` or MindIR file or a decoder description, binds its symbolic sizes, and recognises
//! attention, norms, activations and routed experts from their decomposed forms. It needs no weights.

mod aten;
mod bags;
mod bounds;
mod builder;
mod decoder;
mod error;
mod expression;
mod file;
mod freeze;
mod limits;
mod loss;
pub mod mindir;
mod names;
mod onnx;
mod passes;
mod pattern;
mod rules;
mod sizes;

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::{Path, PathBuf},
};

pub use aten::{Exported, Imported, Outputs, Shapes};
use builder::Builder;
use bytes::Bytes;
pub use error::ImportError;
use error::{ensure, error};
pub use onnx::single::{Attributes, single};
pub use pattern::{NamePattern, nearest};
use rules::Rules;
use shardwise_graph::{Graph, Imbalance};
pub use sizes::{DeclaredInput, bind_numbered};

/// How to read a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The value of each symbolic size.
    pub dims: BTreeMap<String, u64>,
    /// A loss to append to a model that ends in logits.
    pub loss: Option<Loss>,
    /// Globs of the parameters that are not trained.
    pub freeze: Vec<String>,
    /// Globs of the parameters that are trained. Alone they freeze all others, and they win over `freeze`.
    pub trainable: Vec<String>,
    /// Whether to load the values of parameters and large constants, which planning never needs.
    pub weights: bool,
    /// Whether a decoder description ends in logits and not in its loss.
    pub inference: bool,
    /// A file of rules that the user declares, one to a line.
    pub rules: Option<PathBuf>,
    /// How unevenly tokens are taken to fall on experts.
    pub imbalance: Imbalance,
}

impl Options {
    fn rules(&self) -> error::Result<Rules> {
        Ok(self.rules.as_deref().map(Rules::read).transpose()?.unwrap_or_default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    CrossEntropy,
}

const FORMATS: &str = "an ONNX file (.onnx), an exported PyTorch program (.pt2), a MindIR file (.mindir) or a decoder description (.toml)";

/// Reads a model file into its forward graph.
pub fn load(path: &Path, options: &Options) -> Result<Graph, ImportError> {
    read(path, options, &options.rules()?).map_err(|cause| error!("{}: {cause}", path.display()))
}

/// Reads a MindIR file into its forward graph and MindSpore's view of its operators. `None` for any other file.
pub fn load_mindir(path: &Path, options: &Options) -> Option<Result<(Graph, Vec<mindir::Primitive>), ImportError>> {
    let read = |rules| {
        let model = contents(path).and_then(|bytes| mindir::read(bytes, folder(path), options, &rules));
        model.map_err(|cause| error!("{}: {cause}", path.display()))
    };
    path.extension()?.eq_ignore_ascii_case("mindir").then(|| options.rules().and_then(read))
}

/// A model's inputs before any size is bound. A file that cannot be read has none, and [`load`] says why.
pub fn declared_inputs(path: &Path) -> Vec<DeclaredInput> {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("onnx") => contents(path).ok().and_then(onnx::declared_inputs).unwrap_or_default(),
        Some("pt2") => contents(path).and_then(aten::declared_inputs).unwrap_or_default(),
        Some("toml") => vec![decoder::input()],
        _ => Vec::new(),
    }
}

/// Whether it is `hf:NAME`, a model's `config.json`, or a folder that holds one.
pub fn is_hugging_face(path: &Path) -> bool {
    let is_config = path.extension().is_some_and(|extension| extension == "json") && path.is_file();
    path.to_string_lossy().starts_with("hf:") || is_config || path.join("config.json").is_file()
}

fn read(path: &Path, options: &Options, rules: &Rules) -> error::Result<Graph> {
    ensure!(
        !is_hugging_face(path),
        "a Hugging Face model can only be planned, and only by the command of the Python package (pip install \
         'shardwise[hf]'); otherwise give {FORMATS}"
    );
    let bytes = contents(path)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let (mut builder, loss) = if extension == "onnx" {
        (onnx::read(bytes, folder(path), options, rules)?, options.loss)
    } else if extension == "mindir" {
        return Ok(mindir::read(bytes, folder(path), options, rules)?.0);
    } else if extension == "pt2" {
        return aten::read(bytes, options, rules);
    } else if extension == "toml" {
        (decoder::read(path, &options.dims)?, options.loss.or((!options.inference).then_some(Loss::CrossEntropy)))
    } else {
        return Err(error!("this kind of file is not read; give {FORMATS}"));
    };
    append_loss(&mut builder, loss)?;
    finish(builder, options, rules)
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn append_loss(builder: &mut Builder, loss: Option<Loss>) -> error::Result<()> {
    loss.map_or(Ok(()), |Loss::CrossEntropy| loss::append_cross_entropy(builder))
}

/// What every format's graph goes through.
fn finish(mut builder: Builder, options: &Options, rules: &Rules) -> error::Result<Graph> {
    let aliases = std::mem::take(&mut builder.aliases);
    builder.imbalance = options.imbalance;
    let mut graph = passes::clean_up(builder)?;
    limits::check_total(&graph)?;
    rules.finish(&mut graph)?;
    freeze::apply(&mut graph, &aliases, &options.freeze, &options.trainable)?;
    Ok(graph)
}

fn contents(path: &Path) -> error::Result<Bytes> {
    ensure!(!path.is_dir(), "this is a folder; give {FORMATS}");
    let bytes = file::map(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => error!("there is no such file; check the path"),
        _ => error!("cannot read the file: {cause}"),
    })?;
    ensure!(!bytes.is_empty(), "the file is empty; give {FORMATS}");
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "this is a Git LFS pointer, not the model; fetch the file with `git lfs pull`"
    );
    Ok(bytes)
}
