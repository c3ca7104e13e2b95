//! Plan files as people save and edit them.

use std::fs;
use std::path::Path;

use itertools::Itertools;
use serde_json::{Value, json};
use shardwise::{Plan, Target};

use crate::{Outcome, ROOT, shardwise};

const PIPELINE: &str = "testdata/models/tiny/gpt2.onnx --dim batch=8 --dim seq=8 --cluster h100:4 --recipe pp=2,fsdp=2";
const TABLES: &str = "testdata/models/tiny/dlrm.onnx --dim batch=8 --cluster h100:2 --table-optimizer fused";

fn planned(job: &str) -> String {
    let outcome = shardwise(&format!("plan {job} --json"));
    assert_eq!(outcome.status, 0, "{}", outcome.error);
    outcome.out
}

fn explained(file: impl AsRef<[u8]>) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.json");
    fs::write(&path, file).unwrap();
    shardwise(&format!("explain {}", path.display()))
}

/// Where each value is, as a pointer. One item stands for a list, and one holding for all.
fn pointers(value: &Value, at: String) -> Vec<String> {
    let inside = match value {
        Value::Object(fields) => fields
            .iter()
            .take(if at == "/holdings" { 1 } else { usize::MAX })
            .map(|(key, own)| (key.clone(), own))
            .collect(),
        Value::Array(items) => items.first().map(|own| ("0".to_owned(), own)).into_iter().collect(),
        _ => Vec::new(),
    };
    inside.into_iter().flat_map(|(key, own)| pointers(own, format!("{at}/{key}"))).chain([at.clone()]).collect()
}

fn edited(plan: &Value, pointer: &str, value: Value) -> String {
    let mut plan = plan.clone();
    *plan.pointer_mut(pointer).unwrap() = value;
    plan.to_string()
}

#[test]
fn the_published_schema_is_that_of_the_types() {
    let path = Path::new(ROOT).join("docs/plan.schema.json");
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        fs::write(&path, Plan::schema()).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == Plan::schema(), "run this test with UPDATE_SCHEMA=1");
}

#[test]
fn a_file_from_windows_reads_alike_or_names_its_encoding() {
    let text = planned(TABLES);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let (clean, same) = (explained(&text), explained(&windows));
    assert_eq!((same.status, same.out), (0, clean.out));
    let wide = explained(windows.encode_utf16().flat_map(u16::to_le_bytes).collect_vec());
    assert!(wide.status == 2 && wide.error.contains("UTF-8"), "{}", wide.error);
}

#[test]
fn nonsense_is_refused_with_its_cause() {
    let text = planned(PIPELINE);
    let plan: Value = serde_json::from_str(&text).unwrap();
    let other: Value = serde_json::from_str(&planned(TABLES)).unwrap();
    let timeline = plan["timeline"].as_str().unwrap();
    for (file, cause) in [
        (edited(&plan, "/format", json!(2)), "format 2"),
        (edited(&plan, "/mesh", json!([])), "mesh []"),
        (edited(&plan, "/mesh", json!([4])), "the 4 devices"),
        (edited(&plan, "/pipeline/stages", json!(0)), "stages 0"),
        (edited(&plan, "/pipeline/microbatches", json!(1u64 << 40)), "microbatches 1099511627776"),
        (edited(&plan, "/parameters/0/gathered_axes", json!([7])), "an axis that the mesh 2 does not have"),
        (edited(&plan, "/operators/0/outputs", json!(["[8@5]"])), "\"[8@5]\" is no layout"),
        (edited(&plan, "/timeline", json!(timeline[..timeline.len() / 8 * 4])), "damaged"),
        (edited(&plan, "/timeline", other["timeline"].clone()), "of another plan"),
        (text[..text.len() / 2].to_owned(), "not a plan file"),
        (format!("[{text}]"), "not a plan file"),
    ] {
        let outcome = explained(file);
        assert!(outcome.status == 2 && outcome.error.contains(cause), "{cause}: {}", outcome.error);
    }
}

#[test]
fn no_object_takes_an_unknown_key() {
    let mut plan: Value = serde_json::from_str(&planned(TABLES)).unwrap();
    plan.as_object_mut().unwrap().retain(|key, _| !["timeline", "alternatives"].contains(&key.as_str()));
    for pointer in pointers(&plan, String::new()) {
        let Some(mut fields) = plan.pointer(&pointer).unwrap().as_object().cloned() else { continue };
        fields.insert("misspelt".into(), json!("1"));
        let error = Plan::from_json(&edited(&plan, &pointer, fields.into())).err().unwrap_or_default();
        let is_map = ["/holdings", "/model/sizes"].contains(&pointer.as_str());
        assert!(error.contains(if is_map { "invalid type" } else { "unknown field `misspelt`" }), "{pointer}: {error}");
    }
}

#[test]
fn no_edit_of_one_value_makes_a_view_panic() {
    let small = "testdata/models/cases/own-loss.onnx --dim batch=4 --dim seq=4 --cluster h100:2";
    let (mut opened, mut refused) = (0, 0);
    for (job, within) in [(small, ""), (TABLES, "/tables")] {
        let text = planned(job);
        let (plan, original): (Value, _) = (serde_json::from_str(&text).unwrap(), Plan::from_json(&text).unwrap());
        for pointer in pointers(plan.pointer(within).unwrap(), within.to_owned()) {
            let values = match plan.pointer(&pointer).unwrap() {
                Value::Number(own) if own.is_f64() => vec![json!(0), json!(-1), json!(1e308)],
                Value::Number(_) => vec![json!(0), json!(7), json!(u64::MAX)],
                Value::String(_) => vec![json!("")],
                Value::Array(_) => vec![json!([])],
                _ => Vec::new(),
            };
            for value in values {
                let Ok(own) = Plan::from_json(&edited(&plan, &pointer, value.clone())) else {
                    refused += 1;
                    continue;
                };
                println!("{pointer} = {value}");
                opened += 1;
                let pages = [shardwise_report::page(&own), shardwise_report::summary(&own)];
                let diffs = [shardwise_report::diff(&own, &original), shardwise_report::diff(&original, &own)];
                assert!(pages.iter().chain(diffs.iter().map(|own| &own.text)).all(|text| !text.is_empty()));
                let _ = [None, Some("*")].map(|pattern| shardwise_report::explain(&own, pattern, 2));
                let _ = shardwise_report::trace(&own);
                Target::NAMES.iter().for_each(|target| _ = own.export(target.1));
            }
        }
    }
    assert!(opened > 100 && refused > 30, "{opened} opened and {refused} were refused");
}
