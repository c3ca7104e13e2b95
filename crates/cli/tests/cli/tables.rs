//! Placing embedding tables, and handing the placement to TorchRec.

use itertools::Itertools;
use serde_json::Value;
use shardwise::plan_file::TablesPlan;
use shardwise::{Plan, Spread, TableOptimizer};

use crate::{Outcome, shardwise};

const DLRM: &str = "plan examples/dlrm.onnx --dim batch=65536 --json";
const TINY: &str = "plan testdata/models/tiny/dlrm.onnx --dim batch=4096 --json";

fn with_file(words: &str, contents: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    std::fs::write(&path, contents).unwrap();
    shardwise(&format!("{words} {}", path.display()))
}

fn planned(outcome: &Outcome) -> (Plan, TablesPlan) {
    assert_eq!(outcome.status, 0, "{}", outcome.error);
    let plan = Plan::from_json(&outcome.out).unwrap();
    assert!(plan.predicted.peak_bytes <= plan.predicted.limit_bytes);
    (plan.clone(), plan.tables.unwrap())
}

fn exported(plan: &Plan) -> Outcome {
    with_file("export --to torchrec", &plan.to_json())
}

#[test]
fn small_tables_are_repeated_and_large_ones_spread_evenly() {
    let (plan, tables) = planned(&shardwise(&format!("{DLRM} --cluster h100:8")));
    assert_eq!(plan.model.trainable_parameters, 24_036_595_969);
    for table in &tables.placed {
        let is_repeated = table.placing.placement == Spread::Repeated;
        assert!(if is_repeated { table.rows < 100_000 } else { table.rows > 100 }, "{table:?}");
    }
    // A value, a gradient and two moments for each weight.
    assert!((tables.device_bytes as f64) < 1.05 * 16.0 * 24_036_595_969.0 / 8.0);
    assert!(plan.baselines.iter().all(|own| own.step_seconds > plan.predicted.step_seconds));
    assert_eq!(plan.routes.iter().filter(|route| route.kind == "all_to_all").count(), 3);
    let export = exported(&plan);
    assert!(export.status == 0 && [export.out, export.error].iter().all(|text| text.contains("updates every row")));
}

#[test]
fn the_default_is_no_slower_than_tables_pinned_by_columns() {
    let plan =
        |pin: &str| Plan::from_json(&shardwise(&format!("{DLRM} --cluster h100:64 --mesh 64{pin}")).out).unwrap();
    let (free, pinned) = (plan(""), plan(" --pin tables.*.weight=[[1,64]]"));
    assert!(free.predicted.step_seconds <= pinned.predicted.step_seconds);
    let export = exported(&free);
    assert!(export.status == 0 && export.error.contains("cuts its tables along the mesh"), "{}", export.error);
}

#[test]
fn a_name_lists_tables_and_ranges_of_them() {
    let notes = "[[table]]\nname = 'tables.{0, 2-3 ,5}'\nids_per_sample = 7";
    let (_, tables) = planned(&with_file(&format!("{TINY} --cluster h100:2 --table-optimizer fused --tables"), notes));
    let noted = tables.placed.iter().filter(|own| own.ids_per_sample == [7.0]).map(|own| own.name.clone());
    assert_eq!(noted.sorted().collect_vec(), [0, 2, 3, 5].map(|at| format!("tables.{at}.weight")));
}

#[test]
fn a_limit_that_forces_host_memory_is_met_and_exported() {
    let words = format!("{DLRM} --cluster h100:8 --table-optimizer rowwise-adagrad");
    let (_, roomy) = planned(&shardwise(&words));
    assert_eq!(roomy.host_bytes, 0);
    let (plan, tight) = planned(&shardwise(&format!("{words} --memory 6GiB")));
    assert!(tight.host_bytes > 0 && tight.seconds > roomy.seconds);

    let file: Value = serde_json::from_str(&exported(&plan).out).unwrap();
    assert_eq!(file["differences"], serde_json::json!([]));
    for (own, table) in file["tables"].as_array().unwrap().iter().zip_eq(&tight.placed) {
        assert_eq!(own["compute_kernel"] == "fused_uvm_caching", table.placing.cache.is_some());
        let area = |shard: &Value| shard["sizes"][0].as_u64().unwrap() * shard["sizes"][1].as_u64().unwrap();
        let copies = if own["sharding_type"] == "data_parallel" { 8 } else { 1 };
        assert_eq!(own["shards"].as_array().unwrap().iter().map(area).sum::<u64>(), copies * table.rows * 128);
    }
}

#[test]
fn tables_are_fused_only_if_nothing_else_fits() {
    let words = "plan testdata/models/tiny/dlrm.onnx --dim batch=2 --json --cluster h100:1 --memory 400000";
    let (_, tables) = planned(&shardwise(words));
    assert_eq!((tables.optimizer, tables.is_fallback), (TableOptimizer::Fused, true));
    assert_eq!(shardwise(&format!("{words} --table-optimizer dense")).status, 3);
}

#[test]
fn no_way_to_deal_out_whole_tables_is_faster() {
    let seconds = |devices: &[Option<u32>]| {
        let entry = |(at, (ids, device)): (usize, (u32, &Option<u32>))| {
            let devices = device.map_or(String::new(), |own| format!("devices = [{own}]\n"));
            format!("[[table]]\nname = 'tables.{at}'\nids_per_sample = {ids}\nplacement = 'whole'\n{devices}")
        };
        let notes = [30, 30, 20, 20, 20, 3].into_iter().zip(devices).enumerate().map(entry).join("");
        planned(&with_file(&format!("{TINY} --cluster h100:2 --table-optimizer fused --tables"), &notes)).1.seconds
    };
    let all = (0..32).map(|bits| seconds(&(0..6).map(|at| Some(bits >> at & 1)).collect_vec()));
    let (least, most) = all.minmax().into_option().unwrap();
    assert!(seconds(&[None; 6]) <= least * (1.0 + 1e-9) && least < 0.9 * most);
}

#[test]
fn a_unique_is_priced_by_the_distinct_ids() {
    let rows = |notes: &str| {
        let words = "plan testdata/models/tiny/wide-deep.onnx --dim batch=64 --json --cluster h100:2 --precision fp32";
        let notes = format!("[[table]]\nname = '*'\nplacement = 'rows'\n{notes}");
        let (plan, _) = planned(&with_file(&format!("{words} --tables"), &notes));
        plan.routes.iter().find(|route| route.tensor == "the tables' rows").unwrap().bytes as f64 / (9.0 * 4.0)
    };
    // Each device draws 32 * 39 ids from 1,000 rows, or from the 25 that a hundredth of all ids are.
    assert!((rows("") - 1000.0 * (1.0 - 0.999f64.powi(32 * 39))).abs() < 1.0);
    assert!((rows("distinct = 0.01") - 25.0).abs() < 1.0);
}

#[test]
fn placements_verify() {
    for (model, options) in [
        ("tiny/dlrm", "--cluster h100:6 --dim batch=5"),
        ("tiny/wide-deep", "--cluster h100:4 --dim batch=3 --freeze wide.weight"),
        ("variants/dlrm-embeddingbag", "--cluster h100:3 --dim batch=1"),
    ] {
        let run =
            shardwise(&format!("verify testdata/models/{model}.onnx {options} --table-optimizer sparse --random 4"));
        assert_eq!(run.status, 0, "{model}: {}{}", run.out, run.error);
    }
}

#[test]
fn what_cannot_be_placed_or_exported_is_refused_with_its_cause() {
    let noted = |keys: &str| {
        with_file(&format!("{TINY} --cluster h100:4 --tables"), &format!("[[table]]\nname = 'tables.0'\n{keys}"))
    };
    let uneven = planned(&noted("placement = 'Rows'\ndevices = [0, 1, 1]")).0;
    let cut = Plan { tables: None, ..uneven.clone() };
    let fused = format!("{TINY} --cluster h100:4 --table-optimizer fused");
    for (outcome, cause) in [
        (noted("[[table]]\nname = 'table.1'"), "nearest names are tables.1.weight"),
        (noted("[[table]]\nname = 'tables.{0,99}'"), "'tables.99', from 'tables.{0,99}',"),
        (noted("[[table]]\nname = 'tables.{2-99999999999}'"), "matches no table"),
        (with_file(&format!("{TINY} --cluster h100:4 --tables"), "[table]\nname = '*'"), "two pairs of brackets"),
        (noted(&format!("[[table]]\nname = 'tables.0{}'", "{,}".repeat(40))), "too many names"),
        (noted(&format!("[[table]]\nname = 'tables.0{}'", "{,,,,,,,,,}".repeat(8))), "too many names"),
        (noted("distinct = 30"), "at most 1"),
        (noted("pooling = 3"), "ids_per_sample"),
        (noted("fields = [400, 500]"), "they have 900"),
        (noted("placement = 'whole'\ndevices = [4]"), "from 0 to 3"),
        (noted("placement = 'repeated'\nhost = true"), "cannot be in host memory"),
        (shardwise(&format!("{TINY} --cluster h100:4 --table-optimizer sparse --stages 2")), "one stage"),
        (
            shardwise("plan testdata/models/tiny/resnet.onnx --dim batch=4 --cluster h100:4 --table-optimizer sparse"),
            "no table",
        ),
        (exported(&uneven), "cuts rows evenly"),
        (exported(&cut), "places no table"),
        (exported(&planned(&shardwise(&format!("{fused} --recipe fsdp=4"))).0), "--recipe dp=4"),
    ] {
        assert!(outcome.status == 2 && outcome.error.contains(cause), "{cause}: {}", outcome.error);
    }
}
