//! What the fuzz targets share. A target may get any answer or any error; a panic, a hang or a flood of memory is a fault.

pub mod json;
pub mod protobuf;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rand::{Rng, rngs::SmallRng, seq::IndexedRandom};
use shardwise::{Cluster, Model, ModelOptions, Options};
use tempfile::TempDir;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// Writes a file, so that the input is read as a user's would be.
pub fn file(name: &str, contents: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    std::fs::write(&path, contents).unwrap();
    path
}

/// A sound zip archive with one entry, since no mutation of an archive's bytes gets past its checksums.
pub fn archive(name: &str, entry: &str, contents: &[u8]) -> PathBuf {
    let mut zip = ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file(entry, SimpleFileOptions::default().compression_method(CompressionMethod::Stored)).unwrap();
    std::io::Write::write_all(&mut zip, contents).unwrap();
    file(name, zip.finish().unwrap().get_ref())
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Gives every symbolic size the value 4.
pub fn sized(model: &Path) -> ModelOptions {
    let names = shardwise_import::declared_inputs(model).into_iter().flat_map(|own| own.size_names(&[].into()));
    ModelOptions { dims: names.map(|name| (name, 4)).collect(), ..Default::default() }
}

/// Reads a model, and derives every operator's rule.
pub fn import(model: &Path, options: &ModelOptions) {
    if let Ok(Model { graph, .. }) = Model::load(model, options) {
        std::hint::black_box((graph.parameters(), graph.forward_flops()));
    }
}

pub fn model(path: &str) -> Model {
    let path = in_repository(path);
    Model::load(&path, &sized(&path)).unwrap()
}

pub fn plan(model: &Model, options: &Options) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| Cluster::load("cpu:2").unwrap());
    let outcome = shardwise::plan(model, &CLUSTER, options);
    assert!(!matches!(outcome, Err(shardwise::Error::Unsound(_))), "{:?}", outcome.err());
}

/// Small, or at the edge of some type.
fn number(random: &mut SmallRng) -> i64 {
    let edges = [1025, 1 << 16, 1 << 31, 1 << 32, 1 << 40, 1 << 59, 1 << 62, -(1 << 40), i64::MAX, i64::MIN];
    if random.random_ratio(1, 3) { *edges.choose(random).unwrap() } else { random.random_range(-3..10) }
}

/// One of libFuzzer's own mutations.
fn garbled(bytes: &[u8]) -> Vec<u8> {
    let (mut buffer, most) = ([bytes, &[0; 16]].concat(), bytes.len() + 16);
    let length = libfuzzer_sys::fuzzer_mutate(&mut buffer, bytes.len(), most);
    buffer.truncate(length);
    buffer
}

/// Hands libFuzzer an input, or leaves the old one if there is none that fits.
pub fn put(new: Option<Vec<u8>>, buffer: &mut [u8], old_length: usize) -> usize {
    let Some(new) = new.filter(|new| new.len() <= buffer.len()) else { return old_length };
    buffer[..new.len()].copy_from_slice(&new);
    new.len()
}

/// Has libFuzzer mutate and cross inputs field by field, with the module [`json`] or [`protobuf`].
#[macro_export]
macro_rules! structured {
    ($format:ident) => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], length: usize, most: usize, seed: u32| {
            let new = $crate::$format::mutated(&data[..length], seed);
            $crate::put(new, &mut data[..most], length.min(most))
        });
        libfuzzer_sys::fuzz_crossover!(|first: &[u8], second: &[u8], out: &mut [u8], seed: u32| {
            $crate::put($crate::$format::crossed(first, second, seed), out, 0)
        });
    };
}
