//! The importer against PyTorch's counts and onnxruntime's outputs.

mod decoder;
mod errors;
mod limits;
mod models;
mod numbers;
mod rules;
mod training;
mod wire;

use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwise_graph::{Graph, Source};
use shardwise_import::{Options, load};

const TEXT: [(&str, u64); 2] = [("batch", 2), ("seq", 5)];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/models").join(name)
}

fn json(name: &str) -> serde_json::Map<String, Value> {
    serde_json::from_slice(&std::fs::read(path(name)).unwrap()).unwrap()
}

fn sized(dims: &[(&str, u64)]) -> Options {
    Options { dims: dims.iter().map(|&(name, size)| (name.to_owned(), size)).collect(), ..Options::default() }
}

fn sized_by(dims: &Value) -> Options {
    Options { dims: serde_json::from_value(dims.clone()).unwrap(), ..Options::default() }
}

fn import(name: &str, dims: &[(&str, u64)]) -> Graph {
    load(&path(name), &sized(dims)).unwrap()
}

/// Loads a file that has this name and these contents.
fn load_bytes(name: &str, contents: impl AsRef<[u8]>, options: &Options) -> Result<Graph, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    load(&folder.path().join(name), options).map_err(|error| error.to_string())
}

fn count(graph: &Graph, kind: &str) -> usize {
    graph.operators.iter().filter(|operator| operator.op.kind() == kind).count()
}

fn trainable(graph: &Graph) -> Vec<&str> {
    let tensors = graph.tensors.iter().filter(|tensor| tensor.source == Source::Parameter { trainable: true });
    tensors.map(|tensor| tensor.name.as_str()).collect()
}

#[track_caller]
fn assert_refused(result: Result<Graph, impl ToString>, expected: &str) {
    let message = result.map(|_| ()).map_err(|error| error.to_string()).expect_err(expected);
    assert!(message.contains(expected), "`{message}` does not say `{expected}`");
}
