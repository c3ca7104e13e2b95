//! Compares predicted and published times of collectives: `cargo bench --bench collectives -- MEASURED`, where
//! `MEASURED` is the folder of `collectives.csv`. With `--fit` it also prints each level's best constants.

use std::path::Path;

use itertools::Itertools;
use serde::Deserialize;
use shardwise_cost::Cluster;
use shardwise_cost::calibrate::{CollectiveTime, LARGE_BYTES, collective_named, errors, fit_level};

/// By the start of a GPU's name: a preset, or a file in `clusters/`.
const CLUSTERS: [(&str, &str); 7] = [
    ("A100", "a100"),
    ("H100", "h100"),
    ("H200", "h200"),
    ("B200", "b200"),
    ("GH200", "gh200.toml"),
    ("GB200", "gb200.toml"),
    ("L40S", "l40s.toml"),
];

#[derive(Deserialize)]
struct Row {
    collective: String,
    ranks: u64,
    nodes: u64,
    gpu: String,
    bytes: u64,
    time_us: f64,
    source_repo: String,
}

struct Point {
    spec: &'static str,
    source: String,
    time: CollectiveTime,
}

fn main() {
    let folder = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).expect("give the folder");
    // Cargo runs a benchmark in its crate's folder.
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder).join("collectives.csv");
    let rows = csv::Reader::from_path(path).expect("the folder has collectives.csv").into_deserialize();
    let points = rows.filter_map(|row| point(row.expect("every row is readable"))).collect_vec();

    println!("| cluster | source | devices | nodes | points | mean error | median | below 1 MiB | calibrated |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- | --- |");
    let sets = points.iter().into_group_map_by(|point| (point.time.level(), point.spec, &point.source));
    for ((level, spec, source), set) in sets.into_iter().sorted_by_key(|set| set.0) {
        let span = |count: fn(&CollectiveTime) -> u64| {
            let (least, most) = set.iter().map(|point| count(&point.time)).minmax().into_option().unwrap();
            [least, most].iter().dedup().join(" to ")
        };
        let (devices, nodes) = (span(CollectiveTime::ranks), span(|time| time.nodes));
        let calibrated = 100.0 * held_out(&load(spec), level, &set);
        println!("| `{spec}` | `{source}` | {devices} | {nodes} | {} | {calibrated:.1}% |", cells(&set));
    }
    let presets = points.iter().filter(|point| !point.spec.ends_with(".toml") && point.time.nodes == 1);
    println!("| presets | all | | 1 | {} | |", cells(&presets.collect_vec()));
    println!("| all | all | | | {} | |", cells(&points.iter().collect_vec()));

    if std::env::args().any(|argument| argument == "--fit") {
        let sets = points.iter().map(|point| ((point.spec, point.time.level()), point.time)).into_group_map();
        for ((spec, level), times) in sets.into_iter().sorted_by_key(|set| set.0) {
            println!("{spec}: {:?}", fit_level(&load(spec), level, &times));
        }
    }
}

fn load(spec: &str) -> Cluster {
    let folder = if spec.ends_with(".toml") { concat!(env!("CARGO_MANIFEST_DIR"), "/benches/clusters/") } else { "" };
    Cluster::load(&format!("{folder}{spec}:65536")).expect("the cluster is valid")
}

fn point(row: Row) -> Option<Point> {
    let collective = collective_named(&row.collective.replace("send_recv", "permute"));
    let spec = CLUSTERS.iter().find(|(gpu, _)| row.gpu.starts_with(gpu)).map(|known| known.1);
    let Some((collective, spec)) = collective.zip(spec) else {
        eprintln!("left out: {} on {}", row.collective, row.gpu);
        return None;
    };
    // NVLink joins all the hosts of a GB200 rack, which is therefore one node to us.
    let nodes = if row.gpu == "GB200" { row.ranks.div_ceil(72) } else { row.nodes };
    let (per_node, seconds) = (row.ranks / nodes, row.time_us / 1e6);
    let time = CollectiveTime { collective, nodes, per_node, bytes: row.bytes, seconds };
    Some(Point { spec, source: row.source_repo, time })
}

/// The count, mean and median of the errors from 1 MiB up, and the mean below that.
fn cells(points: &[&Point]) -> String {
    let sorted = |is_large: bool| {
        let chosen = points.iter().filter(|point| (point.time.bytes >= LARGE_BYTES) == is_large);
        let sets = chosen.map(|point| (point.spec, point.time)).into_group_map();
        sets.into_iter().flat_map(|(spec, times)| errors(&load(spec), &times)).sorted_by(f64::total_cmp).collect_vec()
    };
    let mean = |errors: &[f64]| (!errors.is_empty()).then(|| errors.iter().sum::<f64>() / errors.len() as f64);
    let (large, small) = (sorted(true), sorted(false));
    let shares = [mean(&large), large.get(large.len() / 2).copied(), mean(&small)];
    let shares = shares.map(|share| share.map(|share| format!("{:.1}%", 100.0 * share)).unwrap_or_default());
    format!("{} | {}", large.len(), shares.join(" | "))
}

/// The mean error from 1 MiB up, when every second message size is predicted from a fit to the others.
fn held_out(cluster: &Cluster, level: usize, points: &[&Point]) -> f64 {
    let sizes = points.iter().map(|point| point.time.bytes).sorted().dedup().collect_vec();
    let is_even = |time: &CollectiveTime| sizes.partition_point(|&size| size < time.bytes) % 2 == 0;
    let (even, odd): (Vec<_>, Vec<_>) = points.iter().map(|point| point.time).partition(is_even);
    let folds = [(&even, &odd), (&odd, &even)].map(|(seen, unseen)| {
        let mut cluster = cluster.clone();
        cluster.levels[level] = fit_level(&cluster, level, seen);
        errors(&cluster, &unseen.iter().copied().filter(|time| time.bytes >= LARGE_BYTES).collect_vec())
    });
    let errors = folds.concat();
    errors.iter().sum::<f64>() / errors.len() as f64
}
