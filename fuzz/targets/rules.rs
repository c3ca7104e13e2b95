#![no_main]

use shardwise::ModelOptions;
use shardwise_fuzz::{file, import, in_repository};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (rules, dims) = (Some(file("my.rules", data)), [("batch".to_owned(), 4)].into());
    let options = ModelOptions { rules, dims, ..Default::default() };
    for model in ["testdata/custom-operators.onnx", "examples/block-sparse.onnx"] {
        import(&in_repository(model), &options);
    }
});
