#![no_main]

use shardwise::op::{Attributes, Input, Operator};
use shardwise_fuzz::structured;

structured!(json);

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok((kind, inputs, attributes)) = serde_json::from_slice::<(String, Vec<String>, Attributes)>(data) else {
        return;
    };
    if let Ok(inputs) = inputs.iter().map(|input| input.parse()).collect::<Result<Vec<Input>, _>>() {
        let _ = Operator::new(&kind, &inputs, &attributes, None);
    }
});
