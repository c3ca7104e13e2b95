//! Mixtures of experts.

use shardwise::{Loss, Model, ModelOptions, Options, Plan};

use crate::{load, of_kind, plan, recipe, sizes, try_plan, with_loss};

/// Two layers of 4 experts, of which a token of 64 features takes 2.
const MOE: &str = "testdata/models/tiny/moe.onnx";

fn moe(imbalance: &str) -> Model {
    let sized = sizes(&[("batch", 8), ("seq", 512)]);
    load(MOE, &ModelOptions { loss: Some(Loss::CrossEntropy), imbalance: imbalance.parse().unwrap(), ..sized })
}

/// The bytes of the first layer's all-to-alls.
fn messages(plan: &Plan) -> Vec<u64> {
    let name = &of_kind(plan, "Experts")[0].name;
    plan.routes.iter().filter(|hop| hop.tensor == *name && hop.kind == "all_to_all").map(|hop| hop.bytes).collect()
}

#[test]
fn rows_go_out_and_back_in_both_passes_and_at_most_all_reach_one_device() {
    let (counts, rows) = (4 * 8, 512 * 2 * 64 * 2);
    let plans = ["1", "1.5", "100"].map(|imbalance| plan(&moe(imbalance), "h100:8", &recipe("dp=8,ep=4")));
    for (plan, rows) in plans.iter().zip([rows, rows * 3 / 2, rows * 4]) {
        assert_eq!(messages(plan), [counts, rows, rows, rows, rows]);
    }
    assert_eq!(plans[1].model.imbalance, Some(1.5));
    assert!(plans.is_sorted_by(|a, b| a.predicted.compute_seconds < b.predicted.compute_seconds));
    assert!(plans.is_sorted_by(|a, b| a.predicted.peak_bytes < b.predicted.peak_bytes));
}

#[test]
fn expert_groups_are_the_nearest_replicas() {
    let model = moe("1");
    for (text, cuts, stored) in [
        ("fsdp=8,ep=4", &["batch", "batch to experts"][..], &[0][..]),
        ("dp=4,fsdp=2,ep=4", &["batch", "batch to experts", "batch to experts"], &[]),
        ("dp=4,tp=2,ep=4,sp=1,microbatch=1", &["batch to experts", "expert width"], &[]),
    ] {
        let plan = plan(&model, "h100:8", &recipe(text));
        let experts = of_kind(&plan, "Experts")[0];
        assert!(experts.cuts.iter().flatten().eq(cuts), "{text}: {:?}", experts.cuts);
        let matrices = plan.parameters.iter().find(|own| own.name == experts.parameters[0]).unwrap();
        assert_eq!(matrices.gathered_axes, stored, "{text}");
    }
}

#[test]
fn a_pin_may_cut_tokens_and_experts_over_the_same_devices() {
    let pins = vec!["*.experts=[[4,1],[4,1],[4,1],[4,1,1],[4,1,1]]".parse().unwrap()];
    assert_eq!(messages(&plan(&moe("1"), "h100:4", &Options { pins, ..Options::default() })).len(), 5);
}

#[test]
fn expert_groups_that_cannot_be_are_refused() {
    let (moe, dense) = (moe("1"), with_loss("testdata/models/tiny/llama.onnx", 8, 8));
    for (model, text, cause) in [
        (&moe, "dp=8,ep=3", "must divide fsdp"),
        (&moe, "dp=2,tp=4,ep=4", "takes no devices of its own"),
        (&moe, "dp=8,ep=8", "only 4 experts"),
        (&dense, "dp=8,ep=2", "no routed experts"),
    ] {
        let message = try_plan(model, "h100:8", &recipe(text)).unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}
