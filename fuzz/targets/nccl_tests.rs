#![no_main]

use shardwise::{Cluster, calibrate};
use shardwise_fuzz::file;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let timings = calibrate::read_nccl_tests(&[file("run.log", data)]);
    if let Ok(text) = timings.and_then(|timings| calibrate::cluster_file(&timings, Some("h100"), None)) {
        Cluster::load(file("fitted.toml", text.as_bytes()).to_str().unwrap()).unwrap();
    }
});
