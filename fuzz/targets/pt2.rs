#![no_main]

use shardwise::ModelOptions;
use shardwise_fuzz::{archive, import, structured};

structured!(json);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let options = ModelOptions { inference: true, ..Default::default() };
    import(&archive("model.pt2", "model/models/model.json", data), &options);
});
