#![no_main]

use std::sync::LazyLock;

use shardwise::{Model, Options, TableNotes, TableOptions};
use shardwise_fuzz::{file, model, plan};

static MODEL: LazyLock<Model> = LazyLock::new(|| model("testdata/models/tiny/dlrm.onnx"));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(notes) = TableNotes::load(file("tables.toml", data)) {
        plan(&MODEL, &Options { tables: TableOptions { notes: Some(notes), optimizer: None }, ..Options::default() });
    }
});
