//! Presets, cluster files and units.

use shardwise_cost::{Cluster, parse_bytes, preset_names};

pub fn from_text(text: &str) -> Result<Cluster, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lab.toml");
    std::fs::write(&path, text).unwrap();
    Cluster::load(path.to_str().unwrap()).map_err(|error| error.to_string())
}

fn on_h100(lines: &str) -> Result<Cluster, String> {
    from_text(&format!("preset = 'h100'\ndevices = 64\n{lines}"))
}

#[track_caller]
fn assert_says(result: Result<Cluster, String>, words: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(words), "{message}");
}

#[test]
fn every_preset_loads_at_any_count() {
    for name in preset_names() {
        for devices in [1, 3, 7, 12, 48, 1024, 1 << 20] {
            let cluster = Cluster::load(&format!("{}:{devices}", name.to_uppercase())).unwrap();
            assert_eq!((cluster.name.as_str(), cluster.devices), (name, devices));
            assert_eq!(cluster.node_size(), if name == "cpu" { devices } else { devices.min(8) });
            assert!(cluster.levels.iter().map(|level| level.size).product::<u64>() >= devices);
            assert!(cluster.device.reserve_bytes <= cluster.device.memory_bytes / 4);
            let json = serde_json::to_string(&cluster).unwrap();
            assert_eq!(serde_json::from_str::<Cluster>(&json).unwrap(), cluster);
        }
    }
}

#[test]
fn a_level_in_an_older_plan_file_opens() {
    let json =
        r#"{"name": "node", "size": 8, "bandwidth": 3e11, "efficiency": 0.8, "latency": 4e-6, "switched": true}"#;
    let level: shardwise_cost::Level = serde_json::from_str(json).unwrap();
    assert_eq!((level.step_latency, level.startup), (0.0, None));
}

#[test]
fn a_bad_spec_names_the_cure() {
    for (spec, words) in [
        ("h1000:8", "Did you mean h100?"),
        ("ascend:8", "Did you mean ascend-910b?"),
        ("mi300x:8", "a100-40, a100, h100"),
        ("", "The presets are"),
        ("H100", "h100:8"),
        ("h100:", "h100:8"),
        ("h100:0", "from 1 to"),
        ("h100:-4", "from 1 to"),
        ("h100:8x8", "whole number"),
        ("h100:1048577", "from 1 to 1048576"),
        ("absent.toml", "cannot read the cluster file absent.toml"),
        ("./", "cannot read"),
    ] {
        assert_says(Cluster::load(spec).map_err(|error| error.to_string()), words);
    }
}

#[test]
fn a_file_overrides_only_what_it_names() {
    let text = "\u{feff}preset = 'H200'\r\ndevices = 12\r\n[device]\r\nreserve = '0 GB'\r\n\
                [[level]]\r\nname = 'Cluster'\r\nbandwidth = '100Gbps'\r\n";
    let mut expected = Cluster::load("h200:12").unwrap();
    expected.name = "lab".into();
    expected.device.reserve_bytes = 0;
    expected.levels[1].bandwidth = 12.5e9;
    assert_eq!(from_text(text).unwrap(), expected);
}

#[test]
fn a_count_after_a_file_replaces_its_own() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/presets/b200.toml");
    assert_eq!(Cluster::load(&format!("{path}:16")).unwrap(), Cluster::load("b200:16").unwrap());
}

#[test]
fn other_links_do_not_inherit_the_switch_s_all_reduce() {
    let node = |line| on_h100(&format!("[[level]]\nname = 'node'\n{line}")).unwrap().levels.remove(0);
    assert!(node("size = 4").all_reduce_bandwidth.is_some());
    assert_eq!(node("bandwidth = '32 GB/s'").all_reduce_bandwidth, None);
}

#[test]
fn the_examples_in_the_docs_load() {
    let page = include_str!("../../../../docs/clusters.md");
    let blocks = page.split("```toml").skip(1).map(|rest| rest.split_once('\n').unwrap().1);
    let examples = blocks.map(|rest| from_text(rest.split("```").next().unwrap()).unwrap());
    let sizes: Vec<Vec<u64>> =
        examples.map(|cluster| cluster.levels.iter().map(|level| level.size).collect()).collect();
    assert_eq!(sizes, [vec![8, 6], vec![4, 8, 3]]);
}

#[test]
fn a_bad_file_names_the_cause() {
    assert_says(from_text("\u{feff}\n"), "it is empty");
    assert_says(from_text("devices = 8"), "memory = \"80 GiB\"");
    assert_says(on_h100(&"[[level]]\nname = 'a'\n".repeat(17)), "the limit is 16");
    assert_says(from_text("preset = 'h100'"), "devices = 64");
    assert_says(from_text("preset = 'h100'\ndevices = 0"), "from 1 to");
    assert_says(from_text("preset = 'h10'"), "Did you mean h100?");
    for (lines, words) in [
        ("gpus = 8", "line 3 (`gpus = 8`): unknown field `gpus`"),
        ("name =\u{a0}'lab'", "line 3 (`name =\\u{a0}'lab'`)"),
        ("[device]\nmemroy = '80GB'", "unknown field `memroy`"),
        ("[device]\nmemory = 80", "with a unit"),
        ("[device]\nmemory = '80'", "with a unit"),
        ("[device]\nmemory = '0GB'", "must be positive"),
        ("[device]\nreserve = '90GB'", "above `reserve`"),
        ("[device]\nbf16_flops = '0 TFLOPS'", "positive"),
        ("[device]\nbf16_flops = '989 GB/s'", "989 TFLOP/s"),
        ("[device]\ncompute_efficiency = 65", "at most 1"),
        ("[device]\ncompute_efficiency = nan", "at most 1"),
        ("[[level]]\nname = 'node'\nsize = 0", "nonzero"),
        ("[[level]]\nname = 'node'\nbandwidth = '-4GB/s'", "positive"),
        ("[[level]]\nname = 'node'\nbandwidth = '400gb/s'", "bits or bytes"),
        ("[[level]]\nname = 'node'\nbandwidth = '400 GBPS'", "bits or bytes"),
        ("[[level]]\nname = 'node'\nbandwidth = '400GB'", "450 GB/s"),
        ("[[level]]\nname = 'node'\nlatency = '-1us'", "zero or more"),
        ("[[level]]\nname = 'nodes'\nsize = 4", "one of node, cluster"),
        ("[[level]]\nname = 'node'\n[[level]]\nname = 'node'", "two levels"),
        ("[[level]]\nname = 'cluster'\nsize = 2", "only 16 of 64"),
        ("[[level]]\nname = 'wan'\nbandwidth = '1GB/s'\nlatency = '1ms'", "since level 'wan' lies outside it"),
    ] {
        assert_says(on_h100(lines), words);
    }
}

#[test]
fn units_read_as_people_type_them() {
    let level = |key, text| on_h100(&format!("[[level]]\nname = 'node'\n{key} = '{text}'")).unwrap().levels.remove(0);
    for text in ["50GB/s", "50 GBps", "400Gb/s", "400 Gbps", "400 gbit/s", "0.05 TB/s", "5e10 B/s", "50 gbyte/s"] {
        assert_eq!(level("bandwidth", text).bandwidth, 50e9, "{text}");
    }
    for text in ["5us", "5 \u{b5}s", "5\u{3bc}s", "0.005 ms", "5000ns", "5e-6 s", "5 usec"] {
        assert!((level("latency", text).latency - 5e-6).abs() < 1e-18, "{text}");
    }
    for text in ["500 TFLOP/s", "500TFLOPS", "500 tflops", "0.5 PFLOP/s"] {
        assert_eq!(on_h100(&format!("[device]\nbf16_flops = '{text}'")).unwrap().device.bf16_flops, 5e14, "{text}");
    }
}

#[test]
fn sizes_are_decimal_unless_marked_binary() {
    for text in ["40GB", "40 gb", " 40G ", "40000MB", "0.04TB", "4e10", "40_000_000_000", "40000000000 bytes"] {
        assert_eq!(parse_bytes(text), Ok(40_000_000_000), "{text}");
    }
    for text in ["40GiB", "40 gib", "40Gi", "40960 MiB", "42949672960"] {
        assert_eq!(parse_bytes(text), Ok(40 << 30), "{text}");
    }
    for text in ["", "GB", "0", "0.1", "-1GB", "nan", "inf GB", "1e30GB", "40 GB/s", "40iB", "1,5GB", "４０GB"] {
        assert!(parse_bytes(text).is_err(), "{text}");
    }
}
