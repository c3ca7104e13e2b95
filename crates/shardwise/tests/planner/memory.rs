//! Memory against published formulas, and limits on it.

use shardwise::{Optimizer, Precision};

use crate::*;

/// Bytes for each parameter, as the ZeRO paper counts them but with fp32 gradients: 2 in use, 4 + 4 + 8 of state.
#[test]
fn each_zero_stage_holds_what_it_should() {
    let model = with_loss(LLAMA_8B, 8, 16);
    for (text, bytes) in [
        ("dp=8", 18.0),
        ("dp=8,zero=1", 2.0 + 4.0 + 16.0 / 8.0),
        ("dp=8,zero=2", 2.0 + 16.0 / 8.0),
        ("fsdp=8", 16.0 / 8.0),
    ] {
        let memory = plan(&model, "h100:8", &recipe(text)).predicted.memory;
        let held = memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes;
        // The lookup's table has no lasting copy in use, and the output layer's may be gone by the time of the peak.
        let table = if text == "fsdp=8" { 0.0 } else { 2.0 * 128_256.0 * 4096.0 };
        let expected = [1.0, 2.0].map(|gone| (bytes * 8_030_261_248.0 - gone * table) as u64);
        assert!(
            expected.iter().any(|&own| own.abs_diff(held) < 1 << 20),
            "{text} holds {held}, not one of {expected:?}"
        );
    }
}

/// Korthikanti et al. give a layer `sbh(10 + 24/t)` bytes, and `34sbh/t` with sequence parallel, of which 2 are dropout's.
#[test]
fn a_gpt_layer_saves_the_activations_that_megatrons_formula_gives() {
    let folder = tempfile::tempdir().unwrap();
    let saved = |layers: u64, devices: u64, options: &Options| {
        let path = folder.path().join("gpt.toml");
        std::fs::write(
            &path,
            format!("layers = {layers}\nhidden = 2048\nffn = 8192\nheads = 16\nvocab = 32768\nmlp = 'gelu'"),
        )
        .unwrap();
        plan(&with_loss(&path, 2, 2048), &format!("h100:{devices}"), options).predicted.memory.activation_bytes
    };
    for (devices, text, bytes) in [(1, "dp=1", 32.0), (4, "tp=4", 8.0 + 24.0 / 4.0)] {
        assert_near(
            saved(3, devices, &recipe(text)) - saved(2, devices, &recipe(text)),
            bytes * 2.0 * 2048.0 * 2048.0,
            0.005,
        );
    }
    // Only a limit makes it gather the norms' outputs again, as Megatron does.
    let least = |layers| {
        saved(layers, 4, &recipe("tp=4,sp=1"));
        let none = Options { memory_bytes: Some(1), ..recipe("tp=4,sp=1") };
        shortfall(&with_loss(folder.path().join("gpt.toml"), 2, 2048), "h100:4", &none).memory.activation_bytes
    };
    assert_near(least(3) - least(2), 32.0 / 4.0 * 2.0 * 2048.0 * 2048.0, 0.01);
}

#[test]
fn the_optimizer_the_precision_and_freezing_change_the_state() {
    let memory = |freeze: &[&str], optimizer, precision| {
        let options = ModelOptions {
            freeze: freeze.iter().map(|&glob| glob.to_owned()).collect(),
            ..sizes(&[("batch", 1), ("seq", 8)])
        };
        let job = Job { optimizer, precision, ..Job::default() };
        let memory = plan(&load(GPT2, &options), "h100:1", &Options { job, ..Options::default() }).predicted.memory;
        (memory.gradient_bytes, memory.optimizer_bytes)
    };
    // The tied table counts once.
    let (all, table) = (124_439_808, 50_257 * 768);
    assert_eq!(memory(&[], Optimizer::Adam, Precision::Bf16), (4 * all, 8 * all));
    assert_eq!(memory(&[], Optimizer::Adagrad, Precision::Fp32), (4 * all, 4 * all));
    assert_eq!(memory(&[], Optimizer::Sgd, Precision::Bf16), (4 * all, 0));
    assert_eq!(memory(&["*wte*"], Optimizer::Adam, Precision::Bf16), (4 * (all - table), 8 * (all - table)));
}

#[test]
fn inference_holds_only_the_weights() {
    let memory = plan(&load(LLAMA_8B, &sizes(&[("batch", 1), ("seq", 128)])), "h100:1", &inference()).predicted.memory;
    assert_eq!((memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes), (2 * 8_030_261_248, 0, 0));
}

#[test]
fn every_limit_down_to_the_least_is_met_and_below_it_nothing_fits() {
    let model = with_loss(DECODER_1B, 8, 512);
    let limited = |bytes| Options { memory_bytes: Some(bytes), ..Options::default() };
    let free = plan(&model, "h100:8", &Options::default()).predicted;
    let least = shortfall(&model, "h100:8", &limited(1)).least_bytes;
    assert!(least < free.peak_bytes && least > 16 * model.graph.parameters() / 8);
    for step in 0..5 {
        let limit = least + (free.peak_bytes - least) * step / 5;
        let plan = plan(&model, "h100:8", &limited(limit));
        assert!(plan.predicted.peak_bytes <= limit);
        assert!(plan.search.lower_bound <= plan.search.objective);
    }
    assert_eq!(shortfall(&model, "h100:8", &limited(least * 19 / 20)).least_bytes, least);
}
