//! `shardwise explain`, `diff`, `report` and `completions`.

use std::collections::HashMap;
use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use shardwise::Plan;
use tempfile::TempDir;

use crate::{ROOT, shardwise, shardwise_in};

const DECODER: &str = "examples/decoder-1b.toml --dim batch=16 --dim seq=1024 --cluster h100:8";

/// A folder that has the plans of some jobs as `0.json`, `1.json` and so on, and no model.
struct Plans(TempDir);

impl Plans {
    fn of(jobs: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (index, job) in jobs.iter().enumerate() {
            let outcome = shardwise(&format!("plan {job} -o {}/{index}.json", folder.path().display()));
            assert_eq!(outcome.status, 0, "{}", outcome.error);
        }
        Self(folder)
    }

    fn text(&self, words: &str) -> String {
        let outcome = shardwise_in(self.0.path(), words.split_whitespace());
        assert_eq!((outcome.status, outcome.error.as_str()), (0, ""), "{words}");
        outcome.out
    }

    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[test]
fn explain_accounts_for_the_step_and_finds_operators_by_any_name() {
    let plans = Plans::of(&[&format!("{DECODER} --mesh 2x4")]);
    let whole = plans.json("explain 0.json");
    for field in ["compute_seconds", "exposed_communication_seconds"] {
        let sum: f64 = items(&whole["modules"]).iter().map(|own| own[field].as_f64().unwrap()).sum();
        let predicted = whole["predicted"][field].as_f64().unwrap();
        assert!(sum <= predicted * 1.001 && (field != "compute_seconds" || sum >= predicted * 0.999), "{field}");
    }
    assert!(plans.text("explain 0.json").contains("model.layers.{0-15}.mlp.up_proj"));

    let one = plans.json("explain 0.json model.layers.3.mlp.up_proj");
    let name = one["groups"][0]["operators"][0].as_str().unwrap();
    for pattern in [name, "layers.3.mlp.up_proj", "*.3.mlp.up_proj.weight"] {
        assert_eq!(plans.json(&format!("explain 0.json {pattern}")), one);
    }
    // Rows, positions, both kinds of features or nothing, on each of two axes.
    assert_eq!(one["groups"][0]["strategies"], 5 * 5);
    assert_eq!(items(&plans.json("explain 0.json up_proj --top 2")["groups"][0]["alternatives"]).len(), 2);
    let text = plans.text("explain 0.json up_proj");
    assert!(text.contains("changed together") && text.contains("is not simulated"), "{text}");
    let missed = shardwise_in(plans.0.path(), ["explain", "0.json", "model.layers.3.mlp.up_prj"]);
    assert!(missed.status == 2 && missed.error.contains("are model.layers.3.mlp.up_proj"), "{}", missed.error);
}

#[test]
fn diff_finds_what_changed_and_nothing_else() {
    let recipes = ["fsdp=8", "dp=8", "fsdp=4,tp=2"].map(|recipe| format!("{DECODER} --recipe {recipe}"));
    let plans = Plans::of(&recipes.each_ref().map(String::as_str));
    assert!(items(&plans.json("diff 0.json 0.json")["changes"]).is_empty());

    let plan: Value = serde_json::from_str(&plans.file("0.json")).unwrap();
    let with_weights = items(&plan["operators"]).iter().filter(|own| !items(&own["parameters"]).is_empty());
    let stored = plans.json("diff 0.json 1.json");
    let changed = items(&stored["changes"]).iter().flat_map(|own| items(&own["operators"]));
    assert_eq!(changed.count(), with_weights.count());

    let text = plans.text("diff 0.json 2.json");
    assert!(text.contains("a: batch/8 + FSDP/8\n    b: batch/4, out features/2 + FSDP/4\n"), "{text}");
}

#[test]
fn a_mesh_of_many_prime_axes_is_told_in_few_words() {
    let plans =
        Plans::of(&["examples/decoder-1b.toml --dim batch=16 --dim seq=64 --cluster h100:64 --recipe dp=8,tp=8"]);
    let text = plans.file("0.json").replace("@1", "@3@4@5").replace("@0", "@0@1@2").replace("]+1", "]+3+4+5");
    let mut plan = Plan::from_json(&plans.file("0.json")).unwrap();
    plan.operators = serde_json::from_value(serde_json::from_str::<Value>(&text).unwrap()["operators"].take()).unwrap();
    for own in &mut plan.operators {
        own.cuts = own.cuts.iter().flat_map(|cut| vec![cut.clone(); 3]).collect();
    }
    let plan = Plan { mesh: vec![2; 6], axis_levels: vec!["node".into(); 6], alternatives: None, ..plan };
    plan.save(plans.0.path().join("1.json")).unwrap();

    assert!(shardwise_report::summary(&plan).contains("batch/8, out features/8\n"));
    assert!(plans.text("explain 1.json up_proj").contains("batch/8 (axes 0-2), out features/8 (axes 3-5)"));
    assert!(plans.text("diff 0.json 1.json").contains("are cut alike"));
    assert!(plans.text("report 1.json").contains("8 pieces of 1024×2048, each on 8 devices"));
}

#[test]
fn the_trace_has_whole_slices_that_never_overlap_and_end_with_the_step() {
    let plans = Plans::of(&[&format!("{DECODER} --recipe pp=2,fsdp=2,tp=2,interleave=2,microbatch=4")]);
    assert_eq!(plans.text("report 0.json --trace trace.json"), "");
    let [plan, trace] = ["0.json", "trace.json"].map(|name| serde_json::from_str::<Value>(&plans.file(name)).unwrap());
    let mut ends = HashMap::new();
    for event in items(&trace["traceEvents"]) {
        assert!(event["name"].is_string() && event["pid"].is_u64(), "{event}");
        let thread = event["tid"].as_u64();
        match event["ph"].as_str().unwrap() {
            "M" => {
                assert!(event["args"]["name"].is_string() && (thread.is_none() || ends.insert(thread, 0.0).is_none()))
            }
            "C" => assert!(event["args"].as_object().unwrap().values().all(Value::is_u64)),
            phase => {
                let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
                assert!(phase == "X" && ends.insert(thread, start + length).unwrap() <= start, "{event}");
            }
        }
    }
    let step = plan["predicted"]["step_seconds"].as_f64().unwrap() * 1e6;
    assert!((ends.into_values().fold(0.0, f64::max) / step - 1.0).abs() < 1e-4);
}

#[test]
fn a_plan_from_before_timelines_gives_what_it_can() {
    let old = "testdata/plans/format-1.json";
    for (words, expected) in [
        (format!("explain {old}"), "no timeline"),
        (format!("explain {old} SoftmaxCrossEntropyLoss_loss"), "no alternatives"),
        (format!("diff {old} {old}"), "cut alike"),
        (format!("report {old}"), "<code>tp=2,sp=1</code>"),
    ] {
        let outcome = shardwise(&words);
        assert!(outcome.status == 0 && outcome.out.contains(expected), "{words}: {}{}", outcome.out, outcome.error);
    }
}

#[test]
fn report_spares_the_plan_and_ends_quietly_at_a_closed_pipe() {
    let plans = Plans::of(&[&format!("{DECODER} --recipe dp=8")]);
    let before = plans.file("0.json");
    assert_eq!(shardwise_in(plans.0.path(), ["report", "0.json", "-o", "./0.json"]).status, 2);
    assert_eq!(plans.file("0.json"), before);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwise"));
    let output = command.args(["report", "0.json"]).current_dir(plans.0.path()).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn bash_completes_commands_and_options() {
    let script = shardwise("completions bash").out;
    let complete = |words: &str, last: &str, before: &str| {
        let ask = format!(
            "COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _shardwise shardwise {last} {before}"
        );
        let mut bash = Command::new("bash");
        let output = bash.args(["-c", &format!("{script}\n{ask}; echo \"${{COMPREPLY[@]}}\"")]).current_dir(ROOT);
        String::from_utf8(output.stdin(Stdio::null()).output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("shardwise expl", "expl", "shardwise"), "explain\n");
    assert_eq!(complete("shardwise plan --search rec", "rec", "--search"), "recursive\n");
}
