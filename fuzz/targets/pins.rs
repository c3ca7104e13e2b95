#![no_main]

use std::sync::LazyLock;

use shardwise::{Model, Options, Pin};
use shardwise_fuzz::{file, model, plan};

static MODEL: LazyLock<Model> = LazyLock::new(|| model("testdata/models/cases/norms.onnx"));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some(pins) = Pin::read_all(file("my.pins", data)).ok().filter(|pins| !pins.is_empty()) {
        plan(&MODEL, &Options { pins, ..Options::default() });
    }
});
