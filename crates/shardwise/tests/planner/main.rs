//! Tests of the planner through its public interface.

mod cases;
mod experts;
mod generator;
mod memory;
mod models;
mod pins;
mod pipelines;
mod questions;
mod random;
mod routed;
mod run;
mod searches;

use std::path::Path;

use shardwise::plan_file::OperatorPlan;
use shardwise::{Cluster, Error, Job, Loss, Model, ModelOptions, Options, Plan, Shortfall};

const LLAMA_8B: &str = "examples/llama-3-8b.onnx";
const DECODER_1B: &str = "examples/decoder-1b.toml";
const GPT2: &str = "testdata/models/full/gpt2.onnx";

fn sizes(dims: &[(&str, u64)]) -> ModelOptions {
    ModelOptions { dims: dims.iter().map(|&(name, size)| (name.to_owned(), size)).collect(), ..Default::default() }
}

fn load(path: impl AsRef<Path>, options: &ModelOptions) -> Model {
    Model::load(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path), options).unwrap()
}

fn with_loss(path: impl AsRef<Path>, batch: u64, seq: u64) -> Model {
    load(path, &ModelOptions { loss: Some(Loss::CrossEntropy), ..sizes(&[("batch", batch), ("seq", seq)]) })
}

fn try_plan(model: &Model, cluster: &str, options: &Options) -> Result<Plan, Error> {
    shardwise::plan(model, &Cluster::load(cluster).unwrap(), options)
}

fn plan(model: &Model, cluster: &str, options: &Options) -> Plan {
    try_plan(model, cluster, options).unwrap()
}

fn shortfall(model: &Model, cluster: &str, options: &Options) -> Shortfall {
    shortfall_on(model, &Cluster::load(cluster).unwrap(), options)
}

fn shortfall_on(model: &Model, cluster: &Cluster, options: &Options) -> Shortfall {
    match shardwise::plan(model, cluster, options) {
        Err(Error::NothingFits(shortfall)) => *shortfall,
        other => panic!("expected nothing to fit, not {:?}", other.map(|plan| plan.predicted)),
    }
}

fn inference() -> Options {
    Options { job: Job { inference: true, ..Job::default() }, ..Options::default() }
}

fn pinned(pins: &[&str]) -> Options {
    Options { pins: pins.iter().map(|pin| pin.parse().unwrap()).collect(), ..Options::default() }
}

/// With no limit on memory.
fn recipe(text: &str) -> Options {
    Options { recipe: Some(text.parse().unwrap()), memory_bytes: Some(u64::MAX), ..Options::default() }
}

fn of_kind<'a>(plan: &'a Plan, kind: &str) -> Vec<&'a OperatorPlan> {
    let operators: Vec<_> = plan.operators.iter().filter(|operator| operator.kind == kind).collect();
    assert!(!operators.is_empty(), "the plan has no {kind}");
    operators
}

#[track_caller]
fn assert_near(value: u64, expected: f64, tolerance: f64) {
    assert!((value as f64 - expected).abs() <= tolerance * expected, "{value} is not within {tolerance} of {expected}");
}
