//! A saved plan gives back the program that was priced.

use itertools::Itertools;
use shardwise::run::{Rank, Step, Work, random_plan};
use shardwise::{Cluster, Model, Options, Plan};
use shardwise_graph::DType;

use crate::{plan, recipe, with_loss};

fn tiny(name: &str, batch: u64, seq: u64) -> Model {
    with_loss(format!("testdata/models/tiny/{name}.onnx"), batch, seq)
}

fn plans(model: &Model) -> Vec<Plan> {
    let cluster = Cluster::load("h100:8").unwrap();
    let random = (0..12).map(|seed| random_plan(model, &cluster, &Options::default(), seed).unwrap());
    random.chain([plan(model, "h100:8", &recipe("fsdp=4,tp=2,sp=1"))]).collect()
}

/// The kind, axes and bytes of each collective that a tensor enters.
fn collectives(steps: &[Step]) -> Vec<(&str, &[usize], u64)> {
    let mut all = Vec::new();
    for step in steps {
        if let Work::Move { kind, axes, cargo, dtypes, .. } = &step.work {
            let bytes =
                cargo.iter().zip(dtypes).map(|(own, dtype)| own.source.shape.iter().product::<u64>() * dtype.bytes());
            all.extend(bytes.map(|bytes| (*kind, axes.as_slice(), bytes)));
        }
    }
    all.into_iter().filter(|&(kind, ..)| !["slice", "zero"].contains(&kind)).collect()
}

#[test]
fn the_planned_sizes_take_the_planned_routes() {
    let model = tiny("llama", 8, 16);
    for plan in plans(&model) {
        let rank = Rank::new(&plan, 0, 8).unwrap();
        assert_eq!(rank.parameters(&model.graph).unwrap().len(), plan.parameters.len());
        let steps = rank.steps(&model.graph, &[]).unwrap().steps;
        let planned = plan.routes.iter().filter(|hop| hop.from != hop.to && !["slice", "zero"].contains(&&*hop.kind));
        let planned = planned.map(|hop| (hop.kind.as_str(), hop.axes.as_slice(), hop.bytes)).collect_vec();
        assert_eq!(collectives(&steps), planned);
    }
}

#[test]
fn smaller_sizes_give_checked_programs() {
    for name in ["llama", "gpt2", "bert"] {
        let plans = plans(&tiny(name, 8, 16));
        for (batch, seq) in [(1, 1), (1, 16), (3, 7), (8, 2)] {
            let model = tiny(name, batch, seq);
            for plan in &plans {
                let steps = Rank::new(plan, 7, 8).unwrap().steps(&model.graph, &[]).unwrap().steps;
                let delivered = steps.iter().filter(|step| matches!(step.work, Work::Deliver { .. }));
                assert_eq!(delivered.count(), plan.parameters.iter().filter(|own| own.trainable).count());
            }
        }
    }
}

#[test]
fn a_smaller_batch_takes_fewer_microbatches_and_each_stage_reads_what_it_stores() {
    let plan = plan(&tiny("llama", 16, 16), "h100:4", &recipe("pp=2,dp=2,microbatch=1,recompute=full"));
    for (batch, seq, microbatches) in [(16, 16, 8), (5, 7, 3), (2, 16, 1), (1, 1, 1)] {
        let (model, mut stages) = (tiny("llama", batch, seq), Vec::new());
        for rank in 0..4 {
            let own = Rank::new(&plan, rank, 4).unwrap().steps(&model.graph, &[]).unwrap();
            assert_eq!(own.microbatches, microbatches);
            stages.push(own.steps[0].chunk);
            for step in &own.steps {
                if let Work::Parameter { name } = &step.work {
                    assert_eq!(plan.parameters.iter().find(|it| it.name == *name).unwrap().stages, [step.chunk]);
                }
            }
            let by_place = own.steps.iter().filter(|step| step.variants.len() > own.smaller.len()).count();
            assert!(by_place * 10 < own.steps.len(), "{by_place} of {}", own.steps.len());
        }
        assert_eq!(stages.into_iter().sorted().collect_vec(), [0, 0, 1, 1]);
    }
}

#[test]
fn another_model_or_world_size_is_refused_with_the_difference() {
    let plan = plan(&tiny("llama", 8, 16), "h100:8", &recipe("dp=8"));
    assert!(Rank::new(&plan, 0, 4).err().unwrap().to_string().contains("8 devices, but 4 processes"));
    let refusal = Rank::new(&plan, 0, 8).unwrap().parameters(&tiny("gpt2", 8, 16).graph).unwrap_err().to_string();
    assert!(refusal.contains("the plan is for another model: the plan has the "), "{refusal}");
}

#[test]
fn bf16_leaves_the_loss_in_fp32() {
    let model = tiny("llama", 8, 16);
    let plan = plan(&model, "h100:8", &recipe("dp=8"));
    let steps = Rank::new(&plan, 0, 8).unwrap().steps(&model.graph, &[]).unwrap().steps;
    let dtypes = |kind: &str| {
        let calls =
            steps.iter().filter_map(|step| if let Work::Forward { call } = &step.work { Some(call) } else { None });
        calls.filter(|call| call.op.kind() == kind).map(|call| call.outputs[0].dtype).unique().collect_vec()
    };
    assert_eq!(dtypes("Attention"), [DType::Bf16]);
    assert_eq!([dtypes("SoftmaxCrossEntropyLoss"), dtypes("ReduceSum")], [[DType::F32], [DType::F32]]);
}
