#![no_main]

use shardwise_fuzz::{file, import, sized};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let path = file("decoder.toml", data);
    import(&path, &sized(&path));
});
