#![no_main]

use shardwise::{Plan, Target};
use shardwise_fuzz::structured;

structured!(json);

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(plan) = Plan::from_json(text) {
        Target::NAMES.iter().for_each(|&(_, target)| drop(plan.export(target)));
    }
});
