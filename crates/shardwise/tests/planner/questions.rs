//! What a plan keeps so that it can be questioned: its alternatives, and its timeline.

use std::num::NonZeroU64;

use itertools::Itertools;
use shardwise::alternatives::Alternative;
use shardwise::plan_file::trace::{Kind, Lane};
use shardwise::{Recompute, Software};

use super::*;

fn on_mesh(mesh: &str, memory_bytes: Option<u64>) -> Options {
    let (mesh, one) = (Some(mesh.parse().unwrap()), NonZeroU64::new(1));
    Options {
        mesh,
        memory_bytes,
        stages: one,
        microbatches: one,
        recompute: Some(Recompute::None),
        ..Options::default()
    }
}

/// Through its file, which is all that `explain` may need.
fn saved(plan: &Plan) -> Plan {
    let copy = Plan::from_json(&plan.to_json()).unwrap();
    assert!(copy == *plan);
    copy
}

#[test]
fn an_alternative_costs_what_planning_again_with_it_pinned_does() {
    let model = with_loss(DECODER_1B, 16, 4096);
    let roomy = plan(&model, "a100:8", &on_mesh("8", None)).predicted.peak_bytes;
    let mut unfitting = 0;
    let tight = Some(roomy - (1 << 30));
    for (mesh, limit, pattern, tolerance) in
        [("2x4", None, "*.3.mlp.up_proj", 0.0), ("8", tight, "*.mlp.up_proj", 0.005), ("8", tight, "lm_head", 0.005)]
    {
        let options = on_mesh(mesh, limit);
        let free = saved(&plan(&model, "a100:8", &options));
        let [group] = &free.explain(pattern, usize::MAX).unwrap().groups[..] else { panic!("{pattern} has one group") };
        let objective = group.objective.unwrap();
        assert_near(objective, free.search.objective as f64, tolerance);
        assert_eq!(group.alternatives.len() + 1, group.strategies);
        let costs = |own: &[Alternative]| own.iter().take(3).map(|own| own.extra_objective).collect_vec();
        assert_eq!(costs(&free.explain(pattern, 3).unwrap().groups[0].alternatives), costs(&group.alternatives));
        let others = group.alternatives.iter().filter(|own| own.cutting.strategy != group.chosen.strategy);
        let others = others.unique_by(|own| &own.cutting.strategy).collect_vec();
        assert!(others.len() >= 4);
        for other in others.into_iter().take(5) {
            let pins = vec![format!("{pattern}={}", other.cutting.strategy).parse().unwrap()];
            let pinned = try_plan(&model, "a100:8", &Options { pins, ..options.clone() });
            assert_eq!(pinned.is_ok(), other.fits, "{other:?}");
            let Ok(pinned) = pinned else {
                unfitting += 1;
                continue;
            };
            assert_near(pinned.search.objective, objective as f64 + other.extra_objective as f64, tolerance);
        }
    }
    assert!(unfitting > 0);
}

#[test]
fn planning_with_less_memory_lands_between_that_trade_and_the_leanest() {
    let model = with_loss(DECODER_1B, 8, 1024);
    let roomy = plan(&model, "a100:8", &on_mesh("8", None));
    let trades = roomy.trades();
    assert!(trades.is_sorted_by(|a, b| a.extra_bytes < b.extra_bytes && a.extra_objective > b.extra_objective));
    let trade = trades[trades.len() * 2 / 3];
    assert!(trade.extra_bytes < 0 && trade.extra_objective > 0);
    let limit = roomy.predicted.peak_bytes.strict_add_signed(trade.extra_bytes);
    let tight = plan(&model, "a100:8", &on_mesh("8", Some(limit)));
    // The solver does not see the gathered weights that leaner plans hold for a moment.
    let extra = tight.search.objective as i64 - roomy.search.objective as i64;
    assert!((trade.extra_objective..=trades[0].extra_objective).contains(&extra), "{extra} and {trades:?}");
}

#[test]
fn the_timeline_adds_up_to_the_prediction() {
    let (decoder, dlrm) = (with_loss(DECODER_1B, 16, 512), load("examples/dlrm.onnx", &sizes(&[("batch", 8192)])));
    let old = |options: Options| Options { job: Job { software: Software::Megatron2022, ..options.job }, ..options };
    for (model, options) in [
        (&decoder, recipe("fsdp=4,tp=2,recompute=full")),
        (&decoder, recipe("dp=8,zero=1,microbatch=1")),
        (&decoder, recipe("pp=2,dp=2,tp=2,zero=1,interleave=2")),
        (&decoder, old(recipe("pp=4,dp=2"))),
        (&decoder, Options { mesh: Some("8".parse().unwrap()), ..inference() }),
        (&dlrm, on_mesh("8", None)),
    ] {
        let plan = saved(&plan(model, "a100:8", &options));
        let (trace, schedule, predicted) = (&plan.timeline.as_ref().unwrap().0, plan.schedule(), &plan.predicted);
        let (mut ends, mut computes) = (Vec::new(), Vec::new());
        for (stage, turns) in trace.turns(schedule).iter().enumerate() {
            let peak = trace.memory(stage, turns).map(|(_, memory)| memory.total()).max();
            assert_eq!(peak, Some(predicted.stages[stage].peak_bytes), "{:?}", plan.recipe);
            let lists = turns.iter().map(|own| (own.start, own.end, trace.spans(schedule, own.turn)));
            let mut compute = 0;
            for (start, end, spans) in lists.chain([(0.0, f64::NAN, &trace.stages[stage].spans[..])]) {
                let own =
                    spans.iter().filter(|span| trace.activities[span.activity].lane == Lane::Device).collect_vec();
                assert!(own.is_sorted_by(|a, b| a.end() <= b.start + 1));
                let last = start + own.last().map_or(0, |span| span.end()) as f64 * 1e-9;
                assert!(end.is_nan() || (last - end).abs() <= 1e-8, "{:?}", plan.recipe);
                ends.push(last);
                let kernels = own.iter().filter(|span| trace.activities[span.activity].kind <= Kind::Optimizer);
                compute += kernels.map(|span| span.length - span.slowed).sum::<u64>();
            }
            computes.push(compute);
        }
        let busiest = predicted.stages.iter().position_max_by(|a, b| a.busy_seconds.total_cmp(&b.busy_seconds));
        assert_near(computes[busiest.unwrap()], predicted.compute_seconds * 1e9, 1e-4);
        assert_near((ends.into_iter().fold(0.0, f64::max) * 1e9) as u64, predicted.step_seconds * 1e9, 1e-5);
    }
}
