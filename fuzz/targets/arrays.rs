#![no_main]

use shardwise::Arrays;
use shardwise_fuzz::{archive, file};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = Arrays::load(archive("arrays.npz", "x.npy", data));
    let _ = Arrays::load(file("damaged.npz", data));
});
