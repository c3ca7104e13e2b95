//! Nobody tells the search the answer, and it finds what experts would.

use shardwise::Precision;

use crate::*;

#[test]
fn resnet_at_a_large_batch_is_data_parallel() {
    let model = load("testdata/models/full/resnet-50.onnx", &sizes(&[("batch", 8192)]));
    for devices in [8, 64] {
        let plan = plan(&model, &format!("h100:{devices}"), &Options::default());
        for conv in of_kind(&plan, "Conv") {
            assert_eq!(conv.strategy.per_input()[..2], [vec![devices, 1, 1, 1], vec![1; 4]], "{}", conv.name);
        }
    }
}

#[test]
fn llama_8b_shards_its_state() {
    let plan = plan(&with_loss(LLAMA_8B, 64, 4096), "h100:64", &Options::default());
    assert_eq!(plan.model.parameters, 8_030_261_248);
    assert!(plan.predicted.peak_bytes <= plan.predicted.limit_bytes);
    assert_near(plan.predicted.memory.optimizer_bytes, 8.0 * 8.03e9 / 64.0, 0.01);
    assert_eq!((plan.baselines[0].recipe.as_str(), plan.baselines[0].fits), ("dp=64", false));
}

#[test]
fn a_70b_at_batch_one_is_tensor_parallel_inside_a_node_and_not_across_nodes() {
    let model =
        load("examples/decoder-70b.toml", &ModelOptions { inference: true, ..sizes(&[("batch", 1), ("seq", 4096)]) });
    for cluster in ["h100:16", "h100:64"] {
        let plan = plan(&model, cluster, &inference());
        for matmul in of_kind(&plan, "MatMul").into_iter().filter(|matmul| matmul.scope.contains("layers")) {
            let cuts_weight = |&axis: &usize| matmul.inputs[1].contains(&format!("@{axis}"));
            let levels: Vec<_> = (0..plan.mesh.len()).filter(cuts_weight).map(|axis| &plan.axis_levels[axis]).collect();
            assert!(levels.iter().all(|level| *level == "node"), "{} on {cluster}: {levels:?}", matmul.scope);
            assert!(!levels.is_empty() || !matmul.scope.contains("mlp"), "{} on {cluster} is whole", matmul.scope);
        }
    }
}

#[test]
fn gpt2s_fused_qkv_is_cut_by_heads_with_no_traffic_around_the_split() {
    // One short sequence leaves nothing else worth cutting. On faster devices the host sets the pace, and no cut pays.
    let options = Options { job: Job { precision: Precision::Fp32, ..Job::default() }, ..Options::default() };
    let plan = plan(&with_loss(GPT2, 1, 128), "cpu:4", &options);
    let fused: Vec<_> = of_kind(&plan, "Gemm").into_iter().filter(|gemm| gemm.scope.ends_with("c_attn")).collect();
    assert_eq!(fused.len(), 12);
    assert!(fused.iter().all(|gemm| gemm.inputs[1] == "[768, 3*12@0*64]"), "{:?}", fused[0]);
    for operator in fused.into_iter().chain(of_kind(&plan, "Split")).chain(of_kind(&plan, "Attention")) {
        assert_eq!(plan.routes.iter().find(|hop| hop.tensor.starts_with(&format!("{}:", operator.name))), None);
    }
}

#[test]
fn the_tensor_parallel_recipe_has_megatrons_four_all_reduces_a_layer() {
    let model = with_loss(DECODER_1B, 2, 2048);
    let count =
        |plan: &Plan, kind: &str| plan.routes.iter().filter(|hop| hop.kind == kind && hop.bytes >= 1 << 20).count();
    // The lookup adds one forward, and the output layer one backward.
    assert_eq!(count(&plan(&model, "h100:8", &recipe("tp=8")), "all_reduce"), 4 * 16 + 2);
    let with_sp = plan(&model, "h100:8", &recipe("tp=8,sp=1"));
    assert!(count(&with_sp, "reduce_scatter") >= 4 * 16 && count(&with_sp, "all_reduce") <= 2);
}

#[test]
fn no_hand_written_layout_is_faster() {
    let model = with_loss(DECODER_1B, 32, 1024);
    let found = plan(&model, "a100:32", &Options::default()).predicted.step_seconds;
    for text in ["dp=32", "dp=32,zero=1", "fsdp=32,zero=2", "dp=4,fsdp=8", "dp=16,tp=2", "fsdp=4,tp=8,sp=1,zero=2"] {
        assert!(found <= plan(&model, "a100:32", &recipe(text)).predicted.step_seconds, "{text}");
    }
}
