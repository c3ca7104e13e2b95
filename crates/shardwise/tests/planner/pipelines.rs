//! Microbatches, recomputation and stages.

use itertools::{Itertools, iproduct};
use shardwise::{Recipe, Recompute, Software};

use shardwise_graph::ops::{MatMul, Softmax};
use shardwise_graph::{DType, Graph, Source, TensorType};

use super::*;

const GIB: u64 = 1 << 30;

fn within(bytes: u64) -> Options {
    Options { memory_bytes: Some(bytes), ..Options::default() }
}

/// The layers whose `up_proj` holds.
fn layers(plan: &Plan, holds: impl Fn(&OperatorPlan) -> bool) -> usize {
    of_kind(plan, "MatMul").into_iter().filter(|own| own.scope.ends_with("up_proj") && holds(own)).count()
}

#[test]
fn the_search_is_no_slower_than_any_recipe_that_fits() {
    let (model, cluster) = (with_loss(DECODER_1B, 32, 4096), Cluster::load("a100-40:4").unwrap());
    let shapes = iproduct!([1, 2], [1, 2], [1, 2, 4]).filter(|(tp, cp, pp)| tp * cp * pp <= 4);
    let recipes = iproduct!(shapes, [1, 3], [1, 2], Recompute::ALL).map(|((tp, cp, pp), zero, size, recompute)| {
        let (dp, interleave) = (4 / (tp * cp * pp), if pp > 1 { size } else { 1 });
        Recipe {
            dp,
            tp,
            cp,
            pp,
            sp: true,
            zero: Some(zero),
            microbatch: Some(size),
            interleave,
            recompute,
            ..Recipe::default()
        }
    });
    let priced = shardwise::price(&model, &cluster, &within(u64::MAX), recipes.collect()).unwrap();
    for limit in [9 * GIB, 12 * GIB, 30 * GIB] {
        let plan = shardwise::plan(&model, &cluster, &within(limit)).unwrap();
        assert!(plan.predicted.stages.iter().all(|stage| stage.peak_bytes <= limit));
        let fitting = priced.iter().flatten().filter(|own| own.peak_bytes <= limit).collect_vec();
        let faster = fitting.iter().find(|own| own.step_seconds < plan.predicted.step_seconds);
        assert!(
            fitting.len() > 3 && faster.is_none(),
            "{} fit; {faster:?} against {:?}",
            fitting.len(),
            plan.predicted
        );
    }
}

#[test]
fn a_plain_plan_that_barely_fits_does_not_hide_one_that_recomputes() {
    let model = with_loss(LLAMA_8B, 1, 1 << 17);
    let written =
        plan(&model, "h100:16", &Options { memory_bytes: None, ..recipe("cp=2,tp=8,sp=1,zero=3,recompute=selective") });
    assert!(plan(&model, "h100:16", &Options::default()).predicted.step_seconds < written.predicted.step_seconds);
}

#[test]
fn the_least_memory_of_a_pipeline_has_its_boundaries_moved() {
    let (model, options) =
        (with_loss(DECODER_1B, 16, 2048), |bytes| Options { stages: 4.try_into().ok(), ..within(bytes) });
    let least = shortfall(&model, "h100:8", &options(GIB)).least_bytes;
    assert!(least < 4 * GIB && plan(&model, "h100:8", &options(least)).predicted.peak_bytes <= least, "{least}");
}

#[test]
fn only_as_many_layers_are_recomputed_as_must_be() {
    let model = with_loss(DECODER_1B, 1, 16384);
    let roomy = plan(&model, "h200:1", &Options::default());
    assert!(roomy.operators.iter().all(|own| !own.recomputed));
    let limit = roomy.predicted.peak_bytes - roomy.predicted.memory.activation_bytes / 2;
    let tight = plan(&model, "h200:1", &within(limit));
    assert!((1..16).contains(&layers(&tight, |own| own.recomputed)));
    assert_near(tight.predicted.peak_bytes, limit as f64, 0.03);
    assert!(
        tight.predicted.step_seconds < plan(&model, "h200:1", &recipe("dp=1,recompute=full")).predicted.step_seconds
    );
    let cheap_only = Options { recompute: Some(Recompute::Selective), ..within(limit) };
    assert!(shortfall(&model, "h200:1", &cheap_only).least_bytes > limit);
}

#[test]
fn the_stage_with_the_loss_gets_fewer_layers_and_both_ends_store_a_tied_table() {
    let model = with_loss(DECODER_1B, 64, 2048);
    let found = plan(&model, "h100:4", &Options { mesh: "1".parse().ok(), ..Options::default() });
    let counts = (0..4).map(|stage| layers(&found, |own| own.stage == stage)).collect_vec();
    assert!(found.pipeline.stages == 4 && counts[3] < counts[1] && counts.iter().sum::<usize>() == 16, "{counts:?}");
    assert!(found.predicted.step_seconds < 0.9 * plan(&model, "h100:4", &recipe("pp=4")).predicted.step_seconds);
    let shared = found.parameters.iter().filter(|own| own.stages.len() > 1).map(|own| (own.name.as_str(), &own.stages));
    assert_eq!(shared.collect_vec(), [("model.embed_tokens.weight", &vec![0, 3])]);
}

#[test]
fn a_slow_network_between_nodes_is_crossed_by_stages_alone() {
    let mut cluster = Cluster::load("h100:16").unwrap();
    cluster.levels[1].bandwidth /= 20.0;
    let plan = shardwise::plan(&with_loss(LLAMA_8B, 64, 2048), &cluster, &Options::default()).unwrap();
    assert_eq!((plan.pipeline.stages, plan.pipeline.level.as_deref()), (2, Some("cluster")));
    assert!(plan.axis_levels.iter().all(|level| level == "node"));
}

#[test]
fn gradients_are_summed_once_a_step_unless_they_are_stored_cut() {
    let model = with_loss(DECODER_1B, 32, 2048);
    let times = |text: &str, kind: &str| {
        let routes = plan(&model, "h100:8", &recipe(text)).routes.into_iter();
        routes
            .filter(|hop| hop.kind == kind && hop.tensor.ends_with("0.mlp.up_proj.weight"))
            .map(|hop| hop.times)
            .sum::<u64>()
            / 2
    };
    let counts = |text| ["all_gather", "reduce_scatter", "all_reduce"].map(|kind| times(text, kind));
    assert_eq!(counts("dp=8,microbatch=1"), [0, 0, 1]);
    assert_eq!(counts("dp=8,zero=1,microbatch=1"), [1, 1, 0]);
    assert_eq!(counts("fsdp=8,zero=2,microbatch=1"), [1, 4, 0]);
    assert_eq!(counts("fsdp=8,microbatch=1"), [8, 4, 0]);
    assert_eq!(counts("dp=2,fsdp=4,microbatch=2"), [4, 2, 1]);
}

/// Korthikanti et al. (2022), table 2, less the two dropout masks that a decoder description lacks.
#[test]
fn gpts_first_stage_keeps_what_the_formulas_say() {
    let model = with_loss("examples/decoder-gpt-175b.toml", 64, 2048);
    let (layers, tokens, hidden, heads, tp) = (96.0, 2048.0, 12288.0, 96.0, 8.0);
    let scores = 5.0 * heads * tokens / hidden;
    let job = Job { software: Software::Megatron2022, ..Job::default() };
    let ways =
        [("sp=0", 8.0 + (24.0 + scores) / tp), ("sp=1", (32.0 + scores) / tp), ("sp=1,recompute=selective", 32.0 / tp)];
    for (text, per_element) in ways {
        let plan = plan(&model, "a100:64", &Options { job, ..recipe(&format!("tp=8,pp=8,{text}")) });
        assert_near(plan.predicted.memory.activation_bytes, layers * tokens * hidden * per_element, 0.04);
    }
}

#[test]
fn a_model_that_mixes_its_samples_is_never_given_microbatches() {
    let (mut graph, ty) = (Graph::default(), |shape: [u64; 2]| TensorType::new(DType::F32, shape));
    let x = graph.add_tensor("x", ty([1 << 16, 64]), Source::Input { size_names: vec![None; 2] });
    let weight = graph.add_tensor("weight", ty([64, 64]), Source::Parameter { trainable: true });
    let product = MatMul { transpose_a: false, transpose_b: false };
    let scores = graph.add_operator("scores", "", product.into(), &[x, weight]).unwrap();
    let model = |dimension| {
        let mut graph = graph.clone();
        graph.outputs = graph.add_operator("mix", "", Softmax { dimension, log: false }.into(), &scores).unwrap();
        Model::new("mixer", graph)
    };
    assert!(plan(&model(1), "h100:1", &within(12 << 20)).pipeline.microbatches > 1);
    assert!(shortfall(&model(0), "h100:1", &within(12 << 20)).least_bytes > 24 << 20);
    let error = try_plan(&model(0), "h100:1", &recipe("microbatch=64")).unwrap_err().to_string();
    assert!(error.contains("mix needs all its samples at once: set microbatch="), "{error}");
}

#[test]
fn a_plan_file_from_before_pipelines_opens() {
    let plan = Plan::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/plans/format-1.json")).unwrap();
    assert_eq!((plan.mesh, plan.pipeline, plan.job.software), (vec![2], Default::default(), Software::TorchEager));
    assert!(plan.parameters.iter().all(|own| own.stages == [0]) && plan.routes.iter().all(|hop| hop.times == 1));
}
