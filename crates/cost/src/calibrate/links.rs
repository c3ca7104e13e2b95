//! Timed collectives, how far [`Network`] is from them, and the constants of a level that bring it closest.

use itertools::Itertools;
use serde::de::{Deserialize, Deserializer, Error};
use shardwise_layout::Collective::{AllGather, AllReduce, AllToAll, Permute, ReduceScatter};
use shardwise_layout::{Axes, Collective, Mesh};

use super::simplex;
use crate::{Cluster, Level, Network};

/// Messages of at least this size carry most of a training step's traffic.
pub const LARGE_BYTES: u64 = 1 << 20;
/// What a smaller message counts in a fit.
const SMALL_WEIGHT: f64 = 0.1;
/// Switches are said to add up, or to have stopped doing so, only if that lowers the error by this much.
const EVIDENCE: f64 = 0.01;
/// Constants are fitted as logarithms, so none starts from less.
const SHORTEST_SECONDS: f64 = 1e-8;

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub struct CollectiveTime {
    #[serde(deserialize_with = "by_name")]
    pub collective: Collective,
    pub nodes: u64,
    /// The members in each node. Across nodes, it divides the size of a node.
    pub per_node: u64,
    /// The whole tensor, as in nccl-tests: for an all-gather, the result.
    pub bytes: u64,
    pub seconds: f64,
}

/// The inverse of [`Collective::name`].
pub fn collective_named(name: &str) -> Option<Collective> {
    [AllGather, ReduceScatter, AllReduce, AllToAll, Permute].into_iter().find(|own| own.name() == name)
}

fn by_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Collective, D::Error> {
    collective_named(&String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom("an unknown collective"))
}

impl CollectiveTime {
    pub fn ranks(&self) -> u64 {
        self.nodes * self.per_node
    }

    /// The outermost level that it crosses.
    pub fn level(&self) -> usize {
        usize::from(self.nodes > 1)
    }

    fn network(&self, cluster: &Cluster) -> Network {
        let groups = if self.nodes > 1 { cluster.levels[0].size / self.per_node } else { 1 };
        let sizes = if groups > 1 { [self.nodes, groups, self.per_node] } else { [1, 1, self.ranks()] };
        Network::new(cluster, &Mesh::new(sizes).expect("the group is in the cluster"))
    }

    fn predicted(&self, network: &Network) -> f64 {
        let shards = if self.collective == AllGather { self.ranks() } else { 1 };
        network.seconds(self.collective, Axes::from_iter([0, 2]), self.bytes as f64 / shards as f64)
    }
}

/// What `cluster` predicts for each of `times`.
pub fn predictions(cluster: &Cluster, times: &[CollectiveTime]) -> Vec<f64> {
    let groups = times.chunk_by(|a, b| (a.nodes, a.per_node) == (b.nodes, b.per_node));
    let predicted = groups.flat_map(|group| {
        let network = group[0].network(cluster);
        group.iter().map(move |time| time.predicted(&network))
    });
    predicted.collect()
}

/// The distance of each prediction from its timing, as a share of the timing.
pub fn errors(cluster: &Cluster, times: &[CollectiveTime]) -> Vec<f64> {
    let predicted = predictions(cluster, times);
    times.iter().zip(predicted).map(|(time, predicted)| (predicted / time.seconds - 1.0).abs()).collect()
}

/// Fits the node (`index` 0) or the network between nodes (1) to `times`, which all cross it and nothing outside it.
/// What they leave open stays as it is in `cluster`. The fitted bandwidth is the one reached, at an efficiency of 1.
pub fn fit_level(cluster: &Cluster, index: usize, times: &[CollectiveTime]) -> Level {
    let base = &cluster.levels[index];
    let weights = times.iter().map(|time| if time.bytes >= LARGE_BYTES { 1.0 } else { SMALL_WEIGHT }).collect_vec();
    let level = |constants: &[f64]| Level {
        bandwidth: constants[0],
        efficiency: 1.0,
        latency: constants[1],
        startup: if index == 0 { Some(constants[2]) } else { base.startup },
        step_latency: if index == 0 { base.step_latency } else { constants[2] },
        all_reduce_bandwidth: constants.get(3).copied(),
        ..base.clone()
    };
    let error = |constants: &[f64]| {
        let mut cluster = cluster.clone();
        cluster.levels[index] = level(constants);
        let weighted = errors(&cluster, times).into_iter().zip(&weights).map(|(error, weight)| error * weight);
        weighted.sum::<f64>() / weights.iter().sum::<f64>()
    };
    let third = |level: &Level| match index {
        0 => level.startup.unwrap_or(cluster.device.kernel_seconds),
        _ => level.step_latency,
    };
    let [prior, guess] = [base, &rough_level(base.name.clone(), times)].map(|level| {
        let rate = level.bandwidth * level.efficiency;
        let [latency, third] = [level.latency, third(level)].map(|seconds| seconds.max(SHORTEST_SECONDS));
        [rate, latency, third, level.all_reduce_bandwidth.unwrap_or(rate)]
    });
    let fit = |in_switch: bool| {
        let count = if in_switch { 4 } else { 3 };
        let (constants, cost) = simplex::fit(&prior[..count], &guess[..count], error);
        (constants, cost + if in_switch == base.all_reduce_bandwidth.is_some() { 0.0 } else { EVIDENCE })
    };
    // All-reduce alone cannot tell switches that add up from faster links, so then it only adjusts what is known.
    let [has_sums, has_others] =
        [true, false].map(|sums| times.iter().any(|own| (own.collective == AllReduce) == sums));
    let in_switch = (has_sums && (has_others || base.all_reduce_bandwidth.is_some())).then(|| fit(true));
    let plain = fit(false);
    let mut constants = in_switch.filter(|fitted| fitted.1 < plain.1).unwrap_or(plain).0;
    if error(&constants[..3]) < error(&constants) + EVIDENCE / 10.0 {
        constants.truncate(3);
    }
    level(&constants)
}

/// A level read straight off `times`, to start a fit from.
pub fn rough_level(name: String, times: &[CollectiveTime]) -> Level {
    let links = |time: &CollectiveTime| match time.collective {
        AllToAll | Permute => 1,
        _ if time.nodes == 1 => 1,
        _ => time.per_node,
    };
    let rates = times.iter().map(|time| time.bytes as f64 / time.seconds / links(time) as f64);
    let shortest = times.iter().map(|time| time.seconds).fold(f64::INFINITY, f64::min);
    Level {
        name,
        size: 1,
        bandwidth: rates.fold(1.0, f64::max),
        efficiency: 1.0,
        latency: shortest / 3.0,
        step_latency: if times.iter().any(|time| time.nodes > 1) { shortest / 30.0 } else { 0.0 },
        startup: None,
        switched: true,
        all_reduce_bandwidth: None,
    }
}
