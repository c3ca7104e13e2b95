//! Exported programs, and the graphs that they give.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pythonize::{depythonize, pythonize};
use serde::{Deserialize, Serialize};
use shardwise::{Error, Imbalance, Loss, Model, ModelOptions};
use shardwise_import::{Exported, ImportError, Outputs, Shapes, is_hugging_face};

use crate::error::{BadInputError, CaptureError, exception};

#[pyclass(frozen, module = "shardwise._native")]
pub struct Graph {
    pub model: Model,
    /// The module's outputs, which come first among the graph's.
    #[pyo3(get)]
    pub outputs: Vec<String>,
    /// The buffers whose new values are the remaining outputs.
    #[pyo3(get)]
    pub updates: Vec<String>,
}

/// The options that shape a graph, as Python keeps them.
#[derive(Serialize, Deserialize)]
struct Options {
    #[serde(default)]
    dims: BTreeMap<String, u64>,
    inference: bool,
    appends_loss: bool,
    freeze: Vec<String>,
    trainable: Vec<String>,
    /// The name of the file and its text, since a plan must not need the file.
    rules: Option<(PathBuf, String)>,
    #[serde(default)]
    imbalance: Imbalance,
}

#[pyclass(frozen, module = "shardwise._native")]
pub struct Program(Exported);

fn refusal(error: ImportError) -> PyErr {
    CaptureError::new_err(error.to_string())
}

#[pymethods]
impl Program {
    #[new]
    fn parse(text: &[u8], notes: &str) -> PyResult<Self> {
        Exported::parse(text, notes.as_bytes()).map(Self).map_err(refusal)
    }

    fn admits(&self, shapes: Shapes) -> bool {
        self.0.admits(&shapes)
    }

    fn graph(
        &self,
        name: String,
        record: &str,
        shapes: Shapes,
        outputs: Bound<PyAny>,
        options: Bound<PyAny>,
    ) -> PyResult<Graph> {
        let Options { appends_loss, freeze, trainable, rules, imbalance, .. } = depythonize(&options)?;
        let (py, outputs, (rules, text)): (_, Outputs, _) = (options.py(), depythonize(&outputs)?, rules.unzip());
        let loss = appends_loss.then_some(Loss::CrossEntropy);
        let options = ModelOptions { loss, freeze, trainable, rules, imbalance, ..Default::default() };
        let imported =
            py.detach(|| self.0.import(&shapes, &options, &text.unwrap_or_default(), outputs)).map_err(refusal)?;
        let model = Model { capture: serde_json::from_str(record).ok(), ..Model::new(name, imported.graph) };
        Ok(Graph { model, outputs: imported.outputs, updates: imported.updates })
    }
}

/// Reads a file here, and leaves a module or a Hugging Face model to Python's `reader`.
pub fn read(reader: &Py<PyAny>, is_module: bool, path: &Path, options: &ModelOptions) -> PyResult<Model> {
    if !is_module && !is_hugging_face(path) {
        return Model::load(path, options).map_err(exception);
    }
    let with_text = |path: PathBuf| match shardwise_text::read(&path) {
        Ok(text) => Ok((path.file_name().unwrap_or_default().into(), text)),
        Err(cause) => Err(BadInputError::new_err(format!("cannot read the rules in {}: {cause}", path.display()))),
    };
    let ModelOptions { dims, loss, freeze, trainable, inference, rules, imbalance, .. } = options.clone();
    let rules = rules.map(with_text).transpose()?;
    let options = Options { dims, inference, appends_loss: loss.is_some(), freeze, trainable, rules, imbalance };
    Python::attach(|py| {
        let graph = reader.bind(py).call1((path.to_string_lossy(), pythonize(py, &options)?))?;
        Ok(graph.cast::<Graph>()?.get().model.clone())
    })
}

/// As the command reports it.
pub fn read_for_command(reader: Option<&Py<PyAny>>, path: &Path, options: &ModelOptions) -> Result<Model, Error> {
    let Some(reader) = reader else { return Model::load(path, options) };
    read(reader, false, path, options).map_err(|error| Error::Options(Python::attach(|py| error.value(py).to_string())))
}
