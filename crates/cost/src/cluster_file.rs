//! The TOML format of clusters. Every key may be left to a preset, so all are optional until the end.

use std::num::NonZeroU64;

use itertools::Itertools;
use serde::Deserialize;
use shardwise_text::{from_toml, share};

use crate::cluster::{Cluster, ClusterError, Level, parse_count};
use crate::device::Device;
use crate::presets;
use crate::units::{Bandwidth, FlopRate, Quantity, Size, Time};

const MOST_LEVELS: usize = 16;
const DEFAULT_COMPUTE_EFFICIENCY: f64 = 0.65;
const DEFAULT_MEMORY_EFFICIENCY: f64 = 0.8;
const DEFAULT_LINK_EFFICIENCY: f64 = 0.85;
/// 16 lanes of PCIe 4.0.
const DEFAULT_HOST_BANDWIDTH: f64 = 32e9;
const DEFAULT_KERNEL_SECONDS: f64 = 3e-6;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    preset: Option<String>,
    name: Option<String>,
    devices: Option<i64>,
    #[serde(default)]
    device: DeviceTable,
    #[serde(default)]
    level: Vec<LevelTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [device] table")]
struct DeviceTable {
    name: Option<String>,
    memory: Option<Quantity<Size>>,
    reserve: Option<Quantity<Size>>,
    memory_bandwidth: Option<Quantity<Bandwidth>>,
    #[serde(default, deserialize_with = "share")]
    memory_efficiency: Option<f64>,
    host_bandwidth: Option<Quantity<Bandwidth>>,
    bf16_flops: Option<Quantity<FlopRate>>,
    fp32_flops: Option<Quantity<FlopRate>>,
    #[serde(default, deserialize_with = "share")]
    compute_efficiency: Option<f64>,
    #[serde(default, deserialize_with = "share")]
    attention_efficiency: Option<f64>,
    kernel_time: Option<Quantity<Time>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[level]] table")]
struct LevelTable {
    name: String,
    size: Option<NonZeroU64>,
    bandwidth: Option<Quantity<Bandwidth>>,
    #[serde(default, deserialize_with = "share")]
    efficiency: Option<f64>,
    latency: Option<Quantity<Time>>,
    step_latency: Option<Quantity<Time>>,
    startup: Option<Quantity<Time>>,
    switched: Option<bool>,
    all_reduce_bandwidth: Option<Quantity<Bandwidth>>,
}

impl ClusterFile {
    /// A preset, with its own spelling of its name.
    pub fn preset(name: &str) -> Result<(&'static str, Self), ClusterError> {
        let (name, text) = presets::find(name)?;
        Ok((name, Self::parse(text).expect("presets are valid")))
    }

    /// Reads a file, and fills in what it leaves to its preset.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut file: Self = from_toml(text)?;
        if file.level.len() > MOST_LEVELS {
            return Err(format!("it has {} levels, and the limit is {MOST_LEVELS}", file.level.len()));
        }
        if let Some(name) = file.level.iter().map(LevelTable::key).duplicates().next() {
            return Err(format!("two levels are named '{name}': give each its own name"));
        }
        let Some(preset) = &file.preset else { return Ok(file) };
        let (_, mut base) = Self::preset(preset).map_err(|error| error.to_string())?;
        for level in file.level {
            match base.level.iter().position(|known| known.key() == level.key()) {
                Some(index) => {
                    let known = base.level.remove(index);
                    base.level.insert(index, level.or(known));
                }
                None if level.bandwidth.is_some() && level.latency.is_some() => base.level.push(level),
                None => {
                    let known = base.level.iter().map(|known| &known.name).format(", ");
                    return Err(format!(
                        "the preset has no level '{}': name one of {known}, or give a new level its bandwidth and latency",
                        level.name
                    ));
                }
            }
        }
        (file.device, file.level) = (file.device.or(base.device), base.level);
        Ok(file)
    }

    /// `name` is used if the file has none, and `count` in place of the file's.
    pub fn into_cluster(self, name: String, count: Option<u64>) -> Result<Cluster, String> {
        let device = self.device.into_device()?;
        let devices = match count {
            Some(count) => count,
            None => {
                let count = self.devices.ok_or("the device count is missing: begin the file with `devices = 64`")?;
                parse_count(&count.to_string()).map_err(|error| error.to_string())?
            }
        };
        let outermost = self.level.last().ok_or("there is no network: add a [[level]] or a `preset`")?.name.clone();
        let (mut levels, mut joined) = (Vec::new(), 1u64);
        for table in self.level {
            let level = table.into_level(&outermost, devices.div_ceil(joined))?;
            joined = joined.saturating_mul(level.size);
            levels.push(level);
        }
        if joined < devices {
            return Err(format!("the levels join only {joined} of {devices} devices: leave out the last level's size"));
        }
        Ok(Cluster { name: self.name.unwrap_or(name), devices, device, levels })
    }
}

impl DeviceTable {
    fn or(self, base: Self) -> Self {
        Self {
            name: self.name.or(base.name),
            memory: self.memory.or(base.memory),
            reserve: self.reserve.or(base.reserve),
            memory_bandwidth: self.memory_bandwidth.or(base.memory_bandwidth),
            memory_efficiency: self.memory_efficiency.or(base.memory_efficiency),
            host_bandwidth: self.host_bandwidth.or(base.host_bandwidth),
            bf16_flops: self.bf16_flops.or(base.bf16_flops),
            fp32_flops: self.fp32_flops.or(base.fp32_flops),
            compute_efficiency: self.compute_efficiency.or(base.compute_efficiency),
            attention_efficiency: self.attention_efficiency.or(base.attention_efficiency),
            kernel_time: self.kernel_time.or(base.kernel_time),
        }
    }

    fn into_device(self) -> Result<Device, String> {
        let missing = |line| format!("[device] needs a line such as `{line}`, unless the file names a `preset`");
        let memory_bytes = self.memory.ok_or_else(|| missing("memory = \"80 GiB\""))?.get() as u64;
        let reserve_bytes = self.reserve.map_or(default_reserve(memory_bytes), |reserve| reserve.get() as u64);
        if reserve_bytes >= memory_bytes {
            return Err("the device has no memory to plan with: `memory` must be positive and above `reserve`".into());
        }
        Ok(Device {
            name: self.name.unwrap_or_else(|| "device".into()),
            memory_bytes,
            reserve_bytes,
            memory_bandwidth: self.memory_bandwidth.ok_or_else(|| missing("memory_bandwidth = \"3.35 TB/s\""))?.get(),
            memory_efficiency: self.memory_efficiency.unwrap_or(DEFAULT_MEMORY_EFFICIENCY),
            host_bandwidth: self.host_bandwidth.map_or(DEFAULT_HOST_BANDWIDTH, Quantity::get),
            bf16_flops: self.bf16_flops.ok_or_else(|| missing("bf16_flops = \"989 TFLOP/s\""))?.get(),
            fp32_flops: self.fp32_flops.ok_or_else(|| missing("fp32_flops = \"67 TFLOP/s\""))?.get(),
            compute_efficiency: self.compute_efficiency.unwrap_or(DEFAULT_COMPUTE_EFFICIENCY),
            attention_efficiency: self.attention_efficiency,
            kernel_seconds: self.kernel_time.map_or(DEFAULT_KERNEL_SECONDS, Quantity::get),
        })
    }
}

/// 2 GiB for the runtime and communication buffers and 5% for fragmentation, but at most a quarter.
fn default_reserve(memory_bytes: u64) -> u64 {
    ((2 << 30) + memory_bytes / 20).min(memory_bytes / 4)
}

impl LevelTable {
    fn key(&self) -> String {
        self.name.trim().to_lowercase()
    }

    fn or(self, base: Self) -> Self {
        // What a switch adds up per second was measured on the preset's links, and says nothing of others.
        let all_reduce_bandwidth =
            base.all_reduce_bandwidth.filter(|_| self.bandwidth.is_none() && self.switched != Some(false));
        Self {
            name: base.name,
            size: self.size.or(base.size),
            bandwidth: self.bandwidth.or(base.bandwidth),
            efficiency: self.efficiency.or(base.efficiency),
            latency: self.latency.or(base.latency),
            step_latency: self.step_latency.or(base.step_latency),
            startup: self.startup.or(base.startup),
            switched: self.switched.or(base.switched),
            all_reduce_bandwidth: self.all_reduce_bandwidth.or(all_reduce_bandwidth),
        }
    }

    /// The outermost level needs no size: it joins all the `units` that there are.
    fn into_level(self, outermost: &str, units: u64) -> Result<Level, String> {
        let missing = |line| format!("level '{}' needs a line such as `{line}`", self.name);
        let size = self.size.map(NonZeroU64::get).or((self.name == outermost).then_some(units));
        Ok(Level {
            size: size.ok_or_else(|| format!("{}, since level '{outermost}' lies outside it", missing("size = 8")))?,
            bandwidth: self.bandwidth.ok_or_else(|| missing("bandwidth = \"400 Gb/s\""))?.get(),
            efficiency: self.efficiency.unwrap_or(DEFAULT_LINK_EFFICIENCY),
            latency: self.latency.ok_or_else(|| missing("latency = \"20us\""))?.get(),
            step_latency: self.step_latency.map_or(0.0, Quantity::get),
            startup: self.startup.map(Quantity::get),
            switched: self.switched.unwrap_or(true),
            all_reduce_bandwidth: self.all_reduce_bandwidth.map(Quantity::get),
            name: self.name,
        })
    }
}
