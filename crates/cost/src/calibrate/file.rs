//! The cluster file that calibration writes: each fitted table under a comment on its timings and its error.

use itertools::Itertools;

use super::kernels::fit_device;
use super::links::rough_level;
use super::{CalibrationError, CollectiveTime, DeviceTimes, LARGE_BYTES, Timings, errors, fit_level, mean};
use crate::cluster::parse_count;
use crate::{Cluster, ClusterError, Device, Level, presets};

const LEVELS: [(&str, &str); 2] = [("node", "inside a node"), ("cluster", "between nodes")];
/// Above this mean error, the file warns of its own fit.
const POOR_FIT: f64 = 0.25;

/// The preset's own spelling of its name.
pub fn check_preset(name: &str) -> Result<&'static str, ClusterError> {
    Ok(presets::find(name)?.0)
}

/// What was not timed is left to `preset`, a name from [`check_preset`]. `node_size` is for timings of part of a node.
pub fn cluster_file(
    timings: &Timings,
    preset: Option<&str>,
    node_size: Option<u64>,
) -> Result<String, CalibrationError> {
    let fail = |cause: ClusterError| CalibrationError(cause.to_string());
    let node_size = node_size.unwrap_or(timings.node_size);
    check(timings, preset, node_size).map_err(CalibrationError)?;
    let nodes = timings.collectives.iter().map(|time| time.nodes).max().unwrap_or(1);
    let devices = parse_count(&nodes.saturating_mul(node_size).to_string()).map_err(fail)?;
    let mut cluster = Cluster::load(&format!("{}:{devices}", preset.unwrap_or("cpu"))).map_err(fail)?;

    let mut lines = vec!["# Written by `shardwise calibrate`, from:".to_owned()];
    lines.extend(timings.sources.iter().map(|source| format!("#   {}", source.replace(char::is_control, " "))));
    lines.push(String::new());
    lines.extend(preset.map(|name| format!("preset = \"{name}\"  # for all that is not given below")));
    lines.push(format!("devices = {devices}"));
    if let Some(times) = &timings.device {
        let (device, error) = fit_device(&cluster.device, &times.kernels);
        lines.extend(device_table(times, &device, preset.map(|_| &cluster.device), error));
        cluster.device = device;
    }
    if preset.is_none() {
        cluster.levels.clear();
    } else if devices == 1 {
        return Ok(lines.join("\n") + "\n\n# One device was timed, so the nodes and the network are the preset's.\n");
    }
    for (index, (name, place)) in LEVELS.into_iter().enumerate().take(if nodes > 1 { 2 } else { 1 }) {
        let times = timings.collectives.iter().copied().filter(|time| time.level() == index).collect_vec();
        let is_known = index < cluster.levels.len();
        if !is_known {
            cluster.levels.push(rough_level(name.to_owned(), &times));
        }
        cluster.levels[0].size = node_size;
        let (comment, keys) = if !times.is_empty() {
            cluster.levels[index] = fit_level(&cluster, index, &times);
            (describe(&cluster, place, &times)?, level_keys(&cluster.levels[index]))
        } else if node_size == 1 {
            let keys = if is_known { vec![] } else { vec!["bandwidth = \"1 GB/s\"".into(), "latency = \"0s\"".into()] };
            (vec!["# A node has one device, so nothing crosses this level.".into()], keys)
        } else if is_known {
            (vec!["# Nothing was timed inside a node, so its links are the preset's.".into()], vec![])
        } else {
            return Err(CalibrationError("nothing was timed inside a node: give a --preset for its links".into()));
        };
        lines.push(String::new());
        lines.extend(comment);
        lines.extend(["[[level]]".to_owned(), format!("name = \"{name}\"")]);
        lines.extend((index == 0).then(|| format!("size = {node_size}")).into_iter().chain(keys));
    }
    if nodes == 1 && cluster.levels.len() > 1 {
        lines.push("\n# Nothing was timed between nodes, so that network is the preset's.".into());
    }
    Ok(lines.join("\n") + "\n")
}

fn check(timings: &Timings, preset: Option<&str>, node_size: u64) -> Result<(), String> {
    let misfits = |time: &&CollectiveTime| time.nodes > 1 && !node_size.is_multiple_of(time.per_node);
    if let Some(name) = preset.filter(|&name| name != "cpu" && timings.device.as_ref().is_some_and(|own| own.is_cpu)) {
        Err(format!(
            "PyTorch sees no GPU here, so these timings are not of {name}: run on the GPUs, or give their logs"
        ))
    } else if timings.device.is_none() && preset.is_none() {
        Err("nccl-tests times only the network: name the device, as in --preset h100".into())
    } else if node_size < timings.node_size {
        Err(format!("--node-size is {node_size}, but {} devices were timed in one node", timings.node_size))
    } else if let Some(time) = timings.collectives.iter().find(misfits) {
        Err(format!("a run has {} devices on each node, which does not divide nodes of {node_size}", time.per_node))
    } else {
        Ok(())
    }
}

/// With a preset, its peaks stay, so that plans give their MFU as others do.
fn device_table(times: &DeviceTimes, fitted: &Device, preset: Option<&Device>, error: f64) -> Vec<String> {
    let share = |rate: f64, peak: Option<f64>| peak.map_or(1.0, |peak| (rate / peak).min(1.0));
    let compute = share(fitted.bf16_flops, preset.map(|device| device.bf16_flops));
    let memory = share(fitted.memory_bandwidth, preset.map(|device| device.memory_bandwidth));
    let count = times.kernels.len();
    let mut lines = vec![format!("\n# Fitted to {count} kernels, with a mean error of {}.", percent(error))];
    lines.extend(warning(error, "its clock rate varies"));
    if preset.is_none() {
        lines.push("# The peaks are the rates that were reached, so a plan's MFU is a share of those.".into());
    }
    lines.extend([
        "[device]".into(),
        format!("name = {}", toml::Value::from(times.name.as_str())),
        format!("memory = \"{} MiB\"", times.memory_bytes >> 20),
        quantity("memory_bandwidth", fitted.memory_bandwidth / memory / 1e9, "GB/s"),
        format!("memory_efficiency = {:?}", rounded(memory)),
        quantity("host_bandwidth", times.host_bandwidth / 1e9, "GB/s"),
        quantity("bf16_flops", fitted.bf16_flops / compute / 1e12, "TFLOP/s"),
        quantity("fp32_flops", fitted.fp32_flops / compute / 1e12, "TFLOP/s"),
        format!("compute_efficiency = {:?}", rounded(compute)),
        quantity("kernel_time", fitted.kernel_seconds * 1e6, "us"),
    ]);
    lines
}

fn level_keys(level: &Level) -> Vec<String> {
    let keys = [
        Some(quantity("bandwidth", level.bandwidth / 1e9, "GB/s")),
        Some("efficiency = 1.0  # the bandwidth is what was reached".into()),
        level.startup.map(|seconds| quantity("startup", seconds * 1e6, "us")),
        Some(quantity("latency", level.latency * 1e6, "us")),
        (level.step_latency > 0.0).then(|| quantity("step_latency", level.step_latency * 1e6, "us")),
        level.all_reduce_bandwidth.map(|rate| quantity("all_reduce_bandwidth", rate / 1e9, "GB/s")),
    ];
    keys.into_iter().flatten().collect()
}

fn describe(cluster: &Cluster, place: &str, times: &[CollectiveTime]) -> Result<Vec<String>, CalibrationError> {
    let large = times.iter().copied().filter(|time| time.bytes >= LARGE_BYTES).collect_vec();
    if large.is_empty() {
        let cure = "run nccl-tests with -b 8 -e 1G -f 2";
        return Err(CalibrationError(format!("no message {place} has 1 MiB, so its bandwidth is unknown: {cure}")));
    }
    let groups = times.iter().map(CollectiveTime::ranks).sorted().dedup().join(", ");
    let most = large.iter().map(|time| time.bytes >> 20).max().unwrap_or(0);
    let error = mean(&errors(cluster, &large));
    let mut lines = vec![
        format!("# Fitted to {} timings {place}, on {groups} devices, of up to {most} MiB.", times.len()),
        format!("# From 1 MiB up, the mean error is {}:", percent(error)),
    ];
    let kinds = large.into_iter().into_group_map_by(|time| time.collective).into_iter().sorted_by_key(|kind| kind.0);
    let mut kinds = kinds.map(|(kind, own)| format!("{} {}", kind.name(), percent(mean(&errors(cluster, &own)))));
    lines.push(format!("#   {}", kinds.join(", ")));
    lines.extend(warning(error, "these links are not all alike, or the library is unlike NCCL"));
    Ok(lines)
}

fn warning(error: f64, causes: &str) -> Option<String> {
    (error > POOR_FIT).then(|| format!("# That is a poor fit. Perhaps the machine was busy, or {causes}."))
}

fn quantity(key: &str, value: f64, unit: &str) -> String {
    format!("{key} = \"{} {unit}\"", rounded(value))
}

/// To four figures.
fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().expect("a number reads back")
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
