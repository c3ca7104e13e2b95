#![no_main]

use shardwise::Cluster;
use shardwise_fuzz::file;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(cluster) = Cluster::load(file("cluster.toml", data).to_str().unwrap()) {
        assert!(cluster.levels.iter().map(|level| level.size).fold(1, u64::saturating_mul) >= cluster.devices);
        assert!(cluster.device.reserve_bytes < cluster.device.memory_bytes);
        assert!(cluster.levels.iter().all(|level| level.bandwidth >= 1.0 && level.latency >= 0.0));
    }
});
