#![no_main]

use shardwise::ModelOptions;
use shardwise_fuzz::{file, import, sized, structured};

structured!(protobuf);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let path = file("model.mindir", data);
    import(&path, &ModelOptions { weights: data.len() % 2 == 0, ..sized(&path) });
});
