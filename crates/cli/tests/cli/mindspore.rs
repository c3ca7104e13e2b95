//! MindIR models, against what MindSpore 2.10 itself compiled and computed: see `testdata/mindspore/README.md`.

use std::fs;

use serde_json::{Value, json};
use shardwise::{Arrays, Mesh};
use tempfile::{TempDir, tempdir};

use crate::{Outcome, ROOT, shardwise_in};

/// The rank whose groups were recorded.
const RANK: u64 = 5;

fn data(name: &str) -> String {
    format!("{ROOT}/testdata/mindspore/{name}")
}

fn run(folder: &TempDir, command: &str, network: &str, words: &str) -> Outcome {
    let model = data(&format!("{network}.mindir"));
    shardwise_in(folder, [command, &model].into_iter().chain(words.split_whitespace()))
}

/// Also saved as plan.json.
#[track_caller]
fn plan(folder: &TempDir, network: &str, words: &str) -> Value {
    let outcome = run(folder, "plan", network, &format!("{words} --json -o plan.json"));
    assert_eq!(outcome.status, 0, "{network} {words}: {}", outcome.error);
    serde_json::from_str(&outcome.out).unwrap()
}

/// Each with its strategy file saved as pins.json in a folder, and the options that price that.
fn compiled() -> Vec<(Value, TempDir, String)> {
    let case = |line: &str| {
        let (case, folder): (Value, _) = (serde_json::from_str(line).unwrap(), tempdir().unwrap());
        fs::write(folder.path().join("pins.json"), case["file"].to_string()).unwrap();
        let words = format!("--cluster h100:{} {}", case["devices"], case["options"].as_str().unwrap());
        (case, folder, words)
    };
    fs::read_to_string(data("compiled.jsonl")).unwrap().lines().map(case).collect()
}

/// As they were recorded: the kind, the ranks of the group, and the bytes that enter.
fn collectives(plan: &Value) -> Vec<Value> {
    let mesh = Mesh::new(serde_json::from_value::<Vec<u64>>(plan["mesh"].clone()).unwrap()).unwrap();
    let hops = plan["routes"].as_array().unwrap().iter().filter(|hop| hop["kind"] != "slice" && hop["kind"] != "zero");
    let recorded = |hop: &Value| {
        let axes = hop["axes"].as_array().unwrap().iter().map(|axis| axis.as_u64().unwrap() as usize);
        json!([hop["kind"], mesh.group(axes.collect(), RANK), hop["bytes"]])
    };
    hops.map(recorded).collect()
}

fn bytes_sent(collectives: &[Value]) -> f64 {
    let sent = |own: &Value| {
        let (size, bytes) = (own[1].as_array().unwrap().len() as f64, own[2].as_f64().unwrap());
        let share = match own[0].as_str().unwrap() {
            "all_gather" => 1.0,
            "all_reduce" => 2.0 / size,
            _ => 1.0 / size,
        };
        bytes * (size - 1.0) * share
    };
    collectives.iter().map(sent).sum()
}

#[test]
fn files_that_mindspore_compiled_are_priced_with_its_collectives_and_exported_again() {
    let (mut same, mut all) = (0, 0);
    for (case, folder, words) in compiled() {
        let (network, wrapper) = (case["network"].as_str().unwrap(), case["wrapper"].as_str().unwrap());
        let mut ours = collectives(&plan(&folder, network, &format!("{words} --pins pins.json")));
        let exported = shardwise_in(&folder, ["export", "plan.json", "--to", "mindspore", "--wrapper", wrapper]);
        assert_eq!(serde_json::from_str::<Value>(&exported.out).unwrap(), case["file"], "{network} {words}");

        let theirs = case["collectives"].as_array().unwrap();
        let ratio = bytes_sent(&ours) / bytes_sent(theirs);
        assert!((0.9..1.1).contains(&ratio), "{network} {words}: we send {ratio} times MindSpore's bytes");
        for collective in theirs {
            same += usize::from(ours.iter().position(|own| own == collective).map(|at| ours.swap_remove(at)).is_some());
        }
        all += theirs.len();
    }
    assert!(all > 1000 && same * 100 >= all * 85, "{same} of {all} collectives are the same");
}

#[test]
fn the_exact_search_is_no_worse_than_the_recursive_one_or_any_compiled_file() {
    let cases = compiled().into_iter().filter(|(case, ..)| case["devices"] == 8 && case["options"] == "");
    for (case, folder, words) in cases.step_by(2) {
        for objective in ["time", "bytes"] {
            let search = |more: &str| {
                let words = format!("{words} --objective {objective} {more}");
                let search = &plan(&folder, case["network"].as_str().unwrap(), &words)["search"];
                ["lower_bound", "objective"].map(|field| search[field].as_u64().unwrap())
            };
            let ([least, exact], [floor, recursive]) = (search(""), search("--search recursive"));
            assert!(floor <= least && least <= exact.min(recursive).min(search("--pins pins.json")[1]));
            assert!(objective == "time" || exact == least);
        }
    }
}

#[test]
fn outputs_are_mindspores_and_random_strategies_agree() {
    for (network, loss) in [("lm", -38.06867218017578), ("cnn", 1.6234445571899414)] {
        let folder = tempdir().unwrap();
        fs::copy(data(&format!("{network}.npz")), folder.path().join("in.npz")).unwrap();
        let outcome = run(&folder, "verify", network, "--cluster h100:4 --random 6 --inputs in.npz --save out.npz");
        assert_eq!(outcome.status, 0, "{network}: {}{}", outcome.out, outcome.error);
        let saved = Arrays::load(folder.path().join("out.npz")).unwrap();
        let ours: f64 = saved.0["output"].1.floats().unwrap().sum();
        assert!((ours / loss - 1.0).abs() < 1e-4, "{network}: {ours} is not {loss}");
    }
}

#[test]
fn settings_are_used_only_when_memory_needs_them_and_are_printed() {
    let folder = tempdir().unwrap();
    let free = plan(&folder, "big", "--cluster h100:8 --recipe dp=8");
    assert_eq!(
        (&free["mindspore"]["optimizer_level"], &free["mindspore"]["recomputed_cells"]),
        (&json!(0), &json!([]))
    );

    let refused = run(&folder, "plan", "big", "--cluster h100:8 --pin *MatMul-op0=[[8,1],[1,1]] --memory 1MiB");
    assert!(refused.status == 3 && refused.error.contains("nothing fits"), "{}", refused.error);

    let tight = plan(&folder, "big", "--cluster h100:8 --pin *MatMul-op0=[[8,1],[1,1]] --memory 14MiB");
    assert!(tight["predicted"]["peak_bytes"].as_u64() <= Some(14 << 20));
    let exported = shardwise_in(&folder, ["export", "plan.json", "--to", "mindspore"]);
    assert!(exported.error.contains("enable_parallel_optimizer=True"), "{}", exported.error);
    assert!(exported.error.contains(r#"for name in ["blocks.0""#) && exported.out.contains("recompute_Default/blocks"));
}

#[test]
fn a_limit_bends_neither_a_recipe_nor_the_baselines() {
    let folder = tempdir().unwrap();
    let free = plan(&folder, "big", "--cluster h100:8 --recipe fsdp=8");
    let peak = free["predicted"]["peak_bytes"].as_u64().unwrap();
    let tight = plan(&folder, "big", &format!("--cluster h100:8 --memory {}B", peak - 1));
    let sharded = tight["baselines"].as_array().unwrap().iter().find(|own| own["recipe"] == "fsdp=8").unwrap();
    assert_eq!((&sharded["fits"], &sharded["step_seconds"]), (&json!(false), &free["predicted"]["step_seconds"]));
}

#[test]
fn the_parallel_optimizer_is_used_where_it_is_faster() {
    let words = ["plan", "examples/gpt-12.mindir", "--cluster", "h100:512", "--json"];
    let plan: Value = serde_json::from_str(&shardwise_in(ROOT, words).out).unwrap();
    assert_eq!(plan["mindspore"]["optimizer_level"], 1);
}

#[test]
fn the_recursive_search_starts_from_a_pinned_parameter() {
    let words = ["plan", "examples/gpt-12.mindir", "--cluster", "h100:4096", "--pin", "blocks.*.f1.w=[[4,8]]"];
    let outcome = shardwise_in(ROOT, words);
    assert_eq!(outcome.status, 0, "{}", outcome.error);
}

#[test]
fn plans_can_be_questioned() {
    let folder = tempdir().unwrap();
    for search in ["exact", "recursive"] {
        plan(&folder, "gpt", &format!("--cluster h100:8 --objective bytes --search {search}"));
        let explained = shardwise_in(&folder, ["explain", "plan.json", "Default/MatMul-op0"]);
        assert!(
            explained.status == 0 && explained.out.matches("[[").count() > 2,
            "{}{}",
            explained.out,
            explained.error
        );
        assert_eq!(shardwise_in(&folder, ["report", "plan.json", "-o", "plan.html"]).status, 0);
    }
    assert_eq!(plan(&folder, "amp", "--cluster h100:1")["job"]["precision"], "bf16");
    assert_eq!(plan(&folder, "cnn", "--cluster h100:2 --inference")["job"]["precision"], "fp32");
}

#[test]
fn an_operator_without_a_rule_in_mindspore_is_always_cut_by_batch() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("my.rules"), "Roll: batch-parallel").unwrap();
    let planned = plan(&folder, "rolled", "--cluster h100:8 --rules my.rules");
    let roll = json!({"name": "Default/Roll-op0", "strategy": [[8, 1]]});
    assert!(planned["mindspore"]["strategies"].as_array().unwrap().contains(&roll));
    assert_eq!(run(&folder, "plan", "lm", "--cluster h100:8 --pin */Divs-op0=[[1,1,1,1]]").status, 2);
}

#[test]
fn what_mindspore_cannot_do_is_refused_by_name() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("layouts.json"), r#"{"parallel_layout_item": {}}"#).unwrap();
    for (network, words, cause) in [
        ("gpt", "--cluster h100:6", "a power of two"),
        ("gpt", "--cluster h100:8 --mesh 2x4", "leave out the mesh"),
        ("gpt", "--cluster h100:8 --stages 2", "one stage"),
        ("gpt", "--cluster h100:8 --recipe dp=2,fsdp=4", "only dp or fsdp"),
        ("gpt", "--cluster h100:8 --recipe cp=8", "only dp or fsdp"),
        ("gpt", "--cluster h100:8 --dim batch=4", "no symbolic sizes"),
        ("gpt", "--cluster h100:8 --loss cross-entropy", "export the network with its loss"),
        ("gpt", "--cluster h100:8 --pin */Softmax-op0=[[1,1,1,8]]", "strategies that MindSpore accepts"),
        ("gpt", "--cluster h100:8 --pin Default/Gather-op0=[[2,2],[1]]", "strategies that MindSpore accepts"),
        ("gpt", "--cluster h100:8 --pin */Reshape-op0=[[2,1]]", "a cast or a reshape no strategy"),
        ("gpt", "--cluster h100:8 --pins layouts.json", "unknown field `parallel_layout_item`"),
        ("wide-deep", "--cluster h100:8 --pin Default/Gather-op0=[[2,1],[4,1]]->[[8,1,1]]", "that MindSpore accepts"),
        ("rolled", "--cluster h100:8", "no rule is known for Roll (Default/Roll-op0)"),
        ("cnn", "--cluster h100:16", "along its first dimension among all the devices"),
        ("amp", "--cluster h100:8 --precision fp32", "in 16 bits"),
        (
            "lm",
            "--cluster h100:8 --pin */Gather-op0=[[8,1],[1]] --pin Default/MatMul-op0=[[8,1],[1,1]]",
            "cut it alike",
        ),
    ] {
        let outcome = run(&folder, "plan", network, words);
        assert!(outcome.status == 2 && outcome.error.contains(cause), "{words}: {}", outcome.error);
    }
    let whole = fs::read(data("gpt.mindir")).unwrap();
    fs::write(folder.path().join("cut.mindir"), &whole[..whole.len() / 2]).unwrap();
    assert!(shardwise_in(&folder, ["plan", "cut.mindir", "--cluster", "h100:8"]).error.contains("truncated"));
    let other = shardwise_in(ROOT, ["export", "testdata/plans/format-1.json", "--to", "mindspore"]);
    assert!(other.status == 2 && other.error.contains("is no MindIR model"));
}
