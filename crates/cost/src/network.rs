//! The time of collectives on a mesh that is laid over a cluster, rank by rank.

use std::sync::OnceLock;

use itertools::Itertools;
use num_integer::Integer;
use shardwise_layout::{Axes, Collective, Mesh};

use crate::cluster::{Cluster, Level};

/// Prices are kept for sets of this many axes. Larger meshes work out the others at each call.
const CACHED_AXES: usize = 10;
/// A collective copies the device's own shard with few of its cores, so at this share of a large kernel's rate.
const COPY_SHARE: f64 = 5.0 / 16.0;
/// NCCL's protocols for small messages send flags with the data, and reach this share of the rate.
const EAGER_SHARE: f64 = 0.45;
/// Its protocol for large messages waits on memory fences, which multiply the latency by this.
const FENCES: f64 = 2.5;
/// Between nodes, a message to one peer takes fewer channels than a ring does, and reaches this share of its rate.
const SEND_SHARE: f64 = 0.8;
/// While a ring's steps set its time, they hide all but this share of the transfer.
const UNHIDDEN_SHARE: f64 = 0.25;

#[derive(Clone, Debug)]
pub struct Network {
    mesh: Mesh,
    levels: Vec<Level>,
    launch_seconds: f64,
    copy_bandwidth: f64,
    /// By [`Axes::index`], each worked out when first asked for.
    prices: Vec<OnceLock<Prices>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Line {
    latency: f64,
    seconds_per_byte: f64,
}

/// One collective on one group: the ways to run it, of which the library takes the fastest.
#[derive(Clone, Copy, Debug, Default)]
struct Price {
    eager: Line,
    bulk: Line,
    /// A ring takes at least this under either protocol, since its steps follow one another.
    steps: Line,
    tree: Line,
    /// The square of the time that filling the tree's pipeline takes, per byte.
    tree_fill: f64,
}

impl Line {
    const NEVER: Self = Self { latency: f64::INFINITY, seconds_per_byte: 0.0 };

    #[inline]
    fn seconds(self, bytes: f64) -> f64 {
        self.latency + bytes * self.seconds_per_byte
    }
}

impl Price {
    fn ring(latency: f64, steps_seconds: f64, seconds_per_byte: f64) -> Self {
        Self {
            eager: Line { latency, seconds_per_byte: seconds_per_byte / EAGER_SHARE },
            bulk: Line { latency: latency * FENCES, seconds_per_byte },
            steps: Line { latency: steps_seconds, seconds_per_byte: seconds_per_byte * UNHIDDEN_SHARE },
            tree: Line::NEVER,
            tree_fill: 0.0,
        }
    }

    fn send(line: Line, depth: f64) -> Self {
        Self { eager: Line::NEVER, bulk: Line::NEVER, ..Self::default() }.or_tree(line, depth)
    }

    /// Chunks pass `depth` links in turn. With the best chunk size, filling that pipeline costs a geometric mean of
    /// the latency and the transfer.
    fn or_tree(self, tree: Line, depth: f64) -> Self {
        Self { tree, tree_fill: 2.0 * depth * tree.latency * tree.seconds_per_byte, ..self }
    }

    #[inline]
    fn seconds(&self, bytes: f64) -> f64 {
        let ring = self.eager.seconds(bytes).min(self.bulk.seconds(bytes)).max(self.steps.seconds(bytes));
        let tree = self.tree.seconds(bytes);
        if ring <= tree { ring } else { ring.min(tree + (self.tree_fill * bytes).sqrt()) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Prices {
    level: usize,
    all_gather: Price,
    reduce_scatter: Price,
    all_reduce: Price,
    all_to_all: Price,
    permute: Price,
}

/// The fewest and the most members that any group has in one unit of a level, of those in which it has any.
#[derive(Clone, Copy)]
struct Members {
    fewest: u64,
    most: u64,
}

impl Network {
    /// The mesh starts at the cluster's first device, and may have fewer devices than it.
    pub fn new(cluster: &Cluster, mesh: &Mesh) -> Self {
        Self {
            mesh: mesh.clone(),
            levels: cluster.levels.clone(),
            launch_seconds: cluster.device.kernel_seconds,
            copy_bandwidth: cluster.device.memory_bandwidth * cluster.device.memory_efficiency * COPY_SHARE,
            prices: vec![OnceLock::new(); 1 << mesh.rank().min(CACHED_AXES)],
        }
    }

    /// The time of the slowest group along `axes`, when a local tensor of `bytes` enters the collective.
    #[inline]
    pub fn seconds(&self, collective: Collective, axes: Axes, bytes: f64) -> f64 {
        self.with_prices(axes, |prices| {
            let price = match collective {
                Collective::AllGather => &prices.all_gather,
                Collective::ReduceScatter => &prices.reduce_scatter,
                Collective::AllReduce => &prices.all_reduce,
                Collective::AllToAll => &prices.all_to_all,
                Collective::Permute => &prices.permute,
            };
            price.seconds(bytes)
        })
    }

    /// The outermost level that any group along `axes` crosses, or 0 if it crosses none.
    pub fn level(&self, axes: Axes) -> usize {
        self.with_prices(axes, |prices| prices.level)
    }

    #[inline]
    fn with_prices<T>(&self, axes: Axes, read: impl FnOnce(&Prices) -> T) -> T {
        match self.prices.get(axes.index()) {
            Some(prices) => read(prices.get_or_init(|| self.work_out(axes))),
            None => read(&self.work_out(axes)),
        }
    }

    /// All levels carry data at once, so the slowest sets the rate, while their latencies add up.
    fn work_out(&self, axes: Axes) -> Prices {
        let size = self.mesh.group_size(axes);
        if size == 1 {
            return Prices::default();
        }
        let count = size as f64;
        let others = (count - 1.0) / count;
        let (mut outermost, mut crossed) = (0, 0);
        let [mut hops, mut direct_hops, mut slowest_hop, mut slowest_step, mut depth] = [0.0_f64; 5];
        let [mut ring, mut all_reduce, mut tree, mut all_to_all, mut permute] = [0.0_f64; 5];
        let (mut unit, mut inner) = (1u64, Members { fewest: 1, most: 1 });
        for (index, level) in self.levels.iter().enumerate() {
            unit = if index + 1 < self.levels.len() { unit.saturating_mul(level.size.max(1)) } else { u64::MAX };
            let outer = members_per_unit(&self.mesh, axes, unit);
            if inner.fewest < outer.most {
                (outermost, crossed) = (index, crossed + 1);
                let doublings = (outer.most.div_ceil(inner.most).max(2) as f64).log2();
                hops += level.latency * doublings;
                // Inside a node a device writes to all its peers at once, and there are no trees.
                direct_hops += level.latency * if index == 0 { 1.0 } else { doublings };
                depth += if index == 0 { 0.0 } else { doublings };
                slowest_hop = slowest_hop.max(level.latency);
                slowest_step = slowest_step.max(level.step_latency);

                let peers = (outer.fewest / inner.most).max(2) - 1;
                let all_links = if level.switched { 1 } else { level.size.max(2) - 1 };
                let link = level.bandwidth * level.efficiency / all_links as f64;
                let own = link * peers.min(all_links) as f64;
                // Rings leave a unit through the links of all the members in it.
                let pooled = own * inner.fewest as f64;
                ring = ring.max(others / pooled);
                let in_switch = level.all_reduce_bandwidth.map_or(0.0, |rate| rate * inner.fewest as f64);
                let summed = |passes: f64| 1.0 / in_switch.max(pooled / passes);
                all_reduce = all_reduce.max(summed(2.0 * others));
                // Between two units, a tree sends the sum once each way.
                tree = tree.max(summed(if size <= inner.fewest + inner.most { 1.0 } else { 2.0 * others }));
                // What is addressed to one device cannot borrow another's link.
                let leaving = if level.switched { size } else { outer.most } - inner.fewest;
                let share = if index == 0 { 1.0 } else { SEND_SHARE };
                all_to_all = all_to_all.max(leaving as f64 / count / (own * share));
                permute = permute.max(1.0 / (link * share));
            }
            inner = outer;
        }
        let copy = 1.0 / (count * self.copy_bandwidth);
        let startups = self.levels.iter().take(outermost + 1).filter_map(|level| level.startup);
        let startup = startups.reduce(f64::max).unwrap_or(self.launch_seconds);
        let steps = slowest_step * (count - 1.0);
        let rounds = |rounds: f64, rate| Price::ring(startup + rounds * hops, startup + rounds * steps, rate);
        let all_reduce = rounds(2.0, all_reduce + copy);
        let tree = Line { latency: startup + 2.0 * hops, seconds_per_byte: tree + copy };
        // What changes both its node and its place in a node is relayed by a neighbour, whose NIC is on the right rail.
        let is_relayed = crossed > 1 && axes.iter().filter(|&axis| self.mesh.sizes()[axis] > 1).count() > 1;
        let relays = f64::from(is_relayed);
        Prices {
            level: outermost,
            all_gather: rounds(1.0, (ring + copy) * count),
            reduce_scatter: rounds(1.0, ring + copy),
            all_reduce: if outermost > 0 { all_reduce.or_tree(tree, depth) } else { all_reduce },
            all_to_all: Price::ring(startup + direct_hops, 0.0, all_to_all + copy),
            permute: Price::send(Line { latency: startup + slowest_hop, seconds_per_byte: permute }, relays),
        }
    }
}

/// How the groups along `axes` fall into runs of `unit` ranks.
fn members_per_unit(mesh: &Mesh, axes: Axes, unit: u64) -> Members {
    if unit >= mesh.devices() {
        return Members { fewest: mesh.group_size(axes), most: mesh.group_size(axes) };
    }
    // The pattern repeats from the first rank at which a unit and a block of the mesh start together.
    let mut period = 1;
    for &size in mesh.sizes().iter().rev() {
        let needed = unit / unit.gcd(&period);
        period *= if size.is_multiple_of(needed) { needed } else { size };
    }
    let spans = axes.iter().map(|axis| (mesh.stride(axis), mesh.sizes()[axis])).collect_vec();
    let first_of_group =
        |rank: u64| rank - spans.iter().map(|(stride, size)| rank / stride % size * stride).sum::<u64>();
    let (mut members, mut groups) = (Members { fewest: u64::MAX, most: 0 }, Vec::new());
    for start in (0..period).step_by(unit as usize) {
        groups.clear();
        groups.extend((start..period.min(start + unit)).map(first_of_group));
        groups.sort_unstable();
        for count in groups.chunk_by(u64::eq).map(|group| group.len() as u64) {
            members = Members { fewest: members.fewest.min(count), most: members.most.max(count) };
        }
    }
    members
}
