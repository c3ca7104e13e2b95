//! Stages, microbatches and sweeps over device counts, as users ask for them.

use serde_json::Value;

use crate::shardwise;

const JOB: &str = "plan examples/decoder-1b.toml --dim batch=64 --dim seq=2048";

#[test]
fn pipelines_compute_the_uncut_models_numbers() {
    let recipes = [
        "pp=2,dp=2,recompute=full",
        "pp=2,tp=2,sp=1,interleave=2,microbatch=2,recompute=selective",
        "cp=2,fsdp=2,microbatch=1",
    ];
    for (model, recipe) in itertools::iproduct!(["gpt2", "llama"], recipes) {
        let sizes = "--dim batch=7 --dim seq=8 --loss cross-entropy";
        let outcome =
            shardwise(&format!("verify testdata/models/tiny/{model}.onnx {sizes} --cluster h100:4 --recipe {recipe}"));
        assert!(
            outcome.status == 0 && outcome.out.contains("on 4 devices") && outcome.out.contains("microbatches"),
            "{model} {recipe}: {}{}",
            outcome.out,
            outcome.error
        );
    }
}

#[test]
fn a_sweep_keeps_the_counts_that_do_not_fit_and_gives_days_and_money() {
    let sweep = format!("{JOB} --cluster h100:8,1,4 --memory 12GiB --tokens 1,500,000,000,000 --price $2.50/hr");
    let rows: Vec<Value> = serde_json::from_str(&shardwise(&format!("{sweep} --json")).out).unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| (row["devices"].as_u64().unwrap(), row["plan"].is_null()))),
        [(1, true), (4, false), (8, false)]
    );
    let predicted = &rows[2]["plan"]["predicted"];
    let hours = 1.5e12 / (64.0 * 2048.0) * predicted["step_seconds"].as_f64().unwrap() / 3600.0;
    for (field, due) in [("days", hours / 24.0), ("cost", hours * 8.0 * 2.5)] {
        assert!((predicted["run"][field].as_f64().unwrap() / due - 1.0).abs() < 1e-6, "{predicted}");
    }
    let outcome = shardwise(&sweep);
    for words in ["does not fit", "days", "cost", "1.00x of 1x", "torch-eager", "mean error", "each are 4"] {
        assert!(outcome.status == 0 && outcome.out.contains(words), "{}", outcome.out);
    }
}

#[test]
fn a_sweep_goes_on_past_a_count_that_cannot_take_the_options() {
    let sweep = format!("{JOB} --cluster h100:3,4 --stages 2 --microbatches 8");
    let rows: Vec<Value> = serde_json::from_str(&shardwise(&format!("{sweep} --json")).out).unwrap();
    assert!(rows[0]["refusal"].is_string() && rows[0]["peak_bytes"].is_null() && rows[1]["refusal"].is_null());
    assert_eq!(rows[1]["plan"]["pipeline"]["stages"], 2);
    assert!(shardwise(&sweep).out.contains("Not planned on 3: 3 devices cannot make 2 equal stages"));
}

#[test]
fn a_prediction_names_its_software_and_says_when_nothing_validates_it() {
    let summary = |more: &str| shardwise(&format!("{JOB} --recipe dp=8,microbatch=1 {more}")).out;
    let measured = summary("--cluster a100:8 --software Megatron");
    assert!(
        ["megatron-2022", "will not reach", "mean error"].iter().all(|words| measured.contains(words)),
        "{measured}"
    );
    for unlike in ["--cluster ascend-910b:8", "--cluster h100:8 --precision fp32", "--cluster h100:8 --freeze *.norm.*"]
    {
        assert!(summary(unlike).contains("unvalidated: no published run"), "{unlike}");
    }
}

#[test]
fn what_cannot_be_is_refused_with_its_cause() {
    let cases = [
        ("--cluster h100:1,024", "'1,024' is not a device count"),
        ("--cluster h100:8,16 -o plan.json", "give one device count"),
        ("--cluster h100:8 --price 2", "--tokens"),
        ("--cluster h100:8 --tokens 1,5T", "such as 15T"),
        ("--cluster h100:4,8 --stages 3", "4 devices cannot make 3 equal stages"),
        ("--cluster h100:8 --stages 3", "cannot make 3 equal stages"),
        ("--cluster h100:8 --stages 2 --mesh 8", "the devices of one stage"),
        ("--cluster h100:8 --stages 2 --pin *.up_proj=[[8,1,1],[1,1]]", "a mesh of 4 devices"),
        ("--cluster h100:8 --microbatches 65", "has 64 samples"),
        ("--cluster h100:64 --recipe pp=64", "chunks, not 64"),
        ("--cluster h100:8 --recipe dp=8,interleave=2", "add pp"),
        ("--cluster h100:3 --recipe pp=3,interleave=2", "a multiple of 3"),
        ("--cluster h100:8 --recipe dp=8,recompute=some", "none, selective or full"),
        ("--cluster h100:8 --recipe dp=8 --stages 2", "put stages"),
        ("--cluster h100:8 --recipe pp=8 --inference", "one stage and one microbatch"),
    ];
    for (words, cause) in cases {
        let outcome = shardwise(&format!("{JOB} {words}"));
        assert!(outcome.status == 2 && outcome.error.contains(cause), "{words}: {}", outcome.error);
    }
}
