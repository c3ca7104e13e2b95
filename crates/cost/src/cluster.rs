//! Identical devices, joined by nested levels of network.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cluster_file::ClusterFile;
use crate::device::Device;

const MAX_DEVICES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub name: String,
    pub devices: u64,
    pub device: Device,
    /// Innermost first, and at least one. Ranks fill one unit of a level before the next; the last may be part full.
    pub levels: Vec<Level>,
}

/// A network that joins devices, or units of the level inside it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Level {
    pub name: String,
    /// How many it joins.
    pub size: u64,
    /// Peak bytes per second, per device and direction.
    pub bandwidth: f64,
    /// The share of `bandwidth` that large messages reach.
    pub efficiency: f64,
    /// Seconds that a collective takes for each doubling of its group on this level.
    pub latency: f64,
    /// Seconds that each step takes, at least, in a ring that crosses this level.
    #[serde(default)]
    pub step_latency: f64,
    /// Seconds that a collective takes to start, on this level and those outside. By default, a kernel's.
    pub startup: Option<f64>,
    /// Without a switch each pair has its own link, and a smaller group leaves links idle.
    pub switched: bool,
    /// Where switches add up, the bytes of a tensor that they all-reduce per second.
    pub all_reduce_bandwidth: Option<f64>,
}

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("'{name}' is not a cluster preset. {cure}; describe other hardware in a .toml file")]
    UnknownPreset { name: String, cure: String },
    #[error("cluster '{0}' has no device count: add one, as in {0}:8")]
    MissingCount(String),
    #[error("'{0}' is not a device count: give a whole number from 1 to {MAX_DEVICES}")]
    BadCount(String),
    #[error("cannot read the cluster file {path}: {cause}. Give a UTF-8 .toml file, or a preset such as h100:8")]
    Unreadable { path: String, cause: std::io::Error },
    #[error("in the cluster file {path}: {cause}")]
    Invalid { path: String, cause: String },
}

impl Cluster {
    /// Reads a preset and a device count (`h100:64`), or a TOML file. A count after a file's name replaces its own.
    pub fn load(spec: &str) -> Result<Self, ClusterError> {
        let (source, count) = match spec.trim().rsplit_once(':') {
            Some((source, count)) if !is_path(count) => (source.trim(), Some(count.trim())),
            _ => (spec.trim(), None),
        };
        let invalid = |cause| ClusterError::Invalid { path: source.to_owned(), cause };
        let (name, file) = if is_path(source) {
            let text = shardwise_text::read(source.as_ref())
                .map_err(|cause| ClusterError::Unreadable { path: source.to_owned(), cause })?;
            let stem = Path::new(source).file_stem().unwrap_or_default().to_string_lossy().into_owned();
            (stem, ClusterFile::parse(&text).map_err(invalid)?)
        } else {
            let (name, file) = ClusterFile::preset(source)?;
            if count.is_none_or(str::is_empty) {
                return Err(ClusterError::MissingCount(name.to_owned()));
            }
            (name.to_owned(), file)
        };
        file.into_cluster(name, count.map(parse_count).transpose()?).map_err(invalid)
    }

    /// The same with any number of counts, as in `h100:8,64,512`. The smallest cluster comes first.
    pub fn load_all(spec: &str) -> Result<Vec<Self>, ClusterError> {
        let Some((source, counts)) =
            spec.rsplit_once(':').filter(|(_, counts)| !is_path(counts) && counts.contains(','))
        else {
            return Ok(vec![Self::load(spec)?]);
        };
        let load = |count: &str| match count.trim() {
            // Such as the second half of 1,024.
            own if own.starts_with('0') => Err(ClusterError::BadCount(counts.trim().to_owned())),
            own => Self::load(&format!("{source}:{own}")),
        };
        let mut clusters = counts.split(',').map(load).collect::<Result<Vec<_>, _>>()?;
        clusters.sort_by_key(|cluster| cluster.devices);
        clusters.dedup();
        Ok(clusters)
    }

    /// The devices in one unit of the innermost level.
    pub fn node_size(&self) -> u64 {
        self.levels.first().map_or(1, |level| level.size).min(self.devices)
    }
}

fn is_path(text: &str) -> bool {
    text.to_lowercase().ends_with(".toml") || text.contains(std::path::is_separator)
}

pub(crate) fn parse_count(text: &str) -> Result<u64, ClusterError> {
    let count = text.parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count));
    count.ok_or_else(|| ClusterError::BadCount(text.to_owned()))
}
