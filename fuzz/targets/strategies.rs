#![no_main]

use std::sync::LazyLock;

use shardwise::{Model, Options, Pin};
use shardwise_fuzz::{file, model, plan, structured};

static MODEL: LazyLock<Model> = LazyLock::new(|| model("testdata/mindspore/wide-deep.mindir"));

structured!(json);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(pins) = Pin::read_all(file("strategies.json", data)) {
        plan(&MODEL, &Options { pins, ..Options::default() });
    }
});
