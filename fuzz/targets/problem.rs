#![no_main]

use std::time::{Duration, Instant};

use shardwise::problem_file::{Instance, Watch};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(instance) = Instance::read(data) else { return };
    let deadline = Some(Instant::now() + Duration::from_millis(20));
    if let Ok((best, _)) = instance.solve(Watch { deadline, ..Watch::default() }) {
        assert!(best.lower_bound <= best.cost && best.cost == instance.cost(&best.choices));
        assert!(instance.limit().is_none_or(|limit| instance.peak(&best.choices).usage <= limit.into()));
    }
});
