//! `shardwise plan`: what it prints and writes, and how it refuses.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{Outcome, ROOT, shardwise};

const TINY: &str = "testdata/models/tiny/llama.onnx --dim batch=8 --dim seq=16";

fn plan(words: &str) -> Outcome {
    shardwise(&format!("plan {words}"))
}

#[test]
fn the_readmes_first_command_prints_what_the_readme_shows() {
    let readme = fs::read_to_string(Path::new(ROOT).join("README.md")).unwrap();
    let (_, rest) = readme.split_once("cargo run --release -- ").unwrap();
    let outcome = shardwise(rest.lines().next().unwrap());
    assert_eq!((outcome.status, outcome.error.as_str()), (0, ""));
    // The last line has the time that the search took.
    let (summary, _) = outcome.out.split_once("Searched ").unwrap();
    assert!(readme.contains(summary), "the README should show:\n{}", outcome.out);
    assert!(summary.lines().count() < 40 && summary.lines().all(|line| line.len() <= 120));
}

#[test]
fn the_plan_file_has_the_promised_fields_and_is_what_json_prints() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.json");
    let outcome = plan(&format!("{TINY} --cluster a100:4 --mesh 2x2 --memory 40GiB --json -o {}", path.display()));
    assert_eq!(outcome.out, fs::read_to_string(path).unwrap());
    let file: Value = serde_json::from_str(&outcome.out).unwrap();
    assert_eq!((&file["format"], &file["mesh"]), (&1.into(), &[2, 2].into()));
    assert_eq!(file["model"]["parameters"], 106_816);
    assert_eq!(file["predicted"]["limit_bytes"], 40u64 << 30);
    for field in [
        "/model/forward_flops",
        "/predicted/step_seconds",
        "/predicted/peak_bytes",
        "/search/objective",
        "/search/lower_bound",
        "/search/seconds",
        "/baselines/2/step_seconds",
        "/operators/0/stage",
    ] {
        assert!(file.pointer(field).is_some_and(Value::is_number), "{field}");
    }
    let memory = file["predicted"]["memory"].as_object().unwrap();
    assert_eq!(file["predicted"]["peak_bytes"], memory.values().filter_map(Value::as_u64).sum::<u64>());
}

#[test]
fn bad_input_gets_one_message_and_leaves_the_output_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name).display().to_string()
    };
    let model = fs::read(Path::new(ROOT).join("testdata/models/tiny/llama.onnx")).unwrap();
    let earlier = file("plan.json", b"an earlier plan");
    let llama = "testdata/models/tiny/llama.onnx --cluster h100:8";
    for (words, cause) in [
        (format!("{} --cluster h100:8", file("cut.onnx", &model[..model.len() / 2])), "truncated"),
        (format!("{} --cluster h100:8", file("empty.onnx", b"")), "is empty"),
        (format!("{} --cluster h100:8", file("notes.onnx", b"Dear diary")), "ONNX"),
        ("README.md --cluster h100:8".into(), ".onnx"),
        (format!("{llama} --dim batch=8"), "--dim seq="),
        (format!("{llama} --dim batch=8 --dim sqe=16"), "seq"),
        (format!("{TINY} --cluster h100:8 --dim batch=4"), "both 8 and 4"),
        (format!("{llama} --dim batch=8,seq=16"), "its own --dim"),
        (format!("{TINY} --cluster h1000:8"), "h100"),
        (format!("{TINY} --cluster h100:0"), "not a device count"),
        (format!("{TINY} --cluster h100:8 --mesh 4x4"), "multiply to 8"),
        (format!("{TINY} --cluster h100:32 --mesh 2x2x2x2x2"), "more than 4 axes"),
        (format!("{TINY} --cluster h100:8 --recipe tp=4"), "dp=2,tp=4"),
        (format!("{TINY} --cluster h100:8 --recipe fspd=8"), "the keys are"),
        (format!("{TINY} --cluster h100:8 --recipe dp=2,tp=4 --mesh 4x2"), "give 2x4"),
        (format!("{TINY} --cluster h100:8 --memory lots"), "lots"),
        (format!("{TINY} --cluster h100:8 --freeze decoder.*"), "matches no parameter"),
        (format!("{TINY} --cluster h100:8 --pin nothing=[[1]]"), "matches no operator"),
    ] {
        let outcome = plan(&format!("{words} -o {earlier}"));
        assert_eq!((outcome.status, outcome.out.as_str()), (2, ""), "{words}");
        assert!(
            outcome.error.contains(cause) && outcome.error.matches("error:").count() == 1,
            "{words}: {}",
            outcome.error
        );
        assert_eq!(fs::read(&earlier).unwrap(), b"an earlier plan");
    }
    let outcome = plan(&format!("{TINY} --cluster h100:8 -o {}/missing/plan.json", folder.path().display()));
    assert!(outcome.status == 2 && outcome.error.contains("missing/plan.json"), "{}", outcome.error);
}

#[test]
fn when_nothing_fits_it_names_a_limit_that_does() {
    let job = "examples/decoder-1b.toml --cluster h100:4 --dim batch=16 --dim seq=2048";
    let plain = format!("{job} --stages 1 --microbatches 1 --recompute none");
    for (job, cures) in [(job, ["--freeze", "--optimizer sgd"]), (&plain, ["--dim batch=N", "leave out --stages"])] {
        let outcome = plan(&format!("{job} --memory 4GiB"));
        assert_eq!((outcome.status, outcome.out.as_str()), (3, ""));
        let facts = ["least memory", "over the limit of 4.00 GiB", "activations", "embed_tokens", "more devices"];
        for words in facts.iter().chain(&cures) {
            assert!(outcome.error.contains(words), "{}", outcome.error);
        }
        let (_, enough) = outcome.error.rsplit_once("--memory ").unwrap();
        assert_eq!(plan(&format!("{job} --memory {enough}")).status, 0);
    }
}

#[test]
fn an_operator_with_no_rule_is_listed() {
    let outcome =
        plan("testdata/models/cases/opaque-custom.onnx --cluster h100:4 --dim batch=4 --dim x.1=3 --dim extra=1");
    assert!(outcome.out.contains("No rule") && outcome.out.contains("Mystery"), "{}{}", outcome.out, outcome.error);
}
