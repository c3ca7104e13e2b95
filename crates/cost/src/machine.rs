//! The seconds that each kind of step takes on one mesh of a cluster. The search and the simulator both ask here.

use shardwise_graph::DType;
use shardwise_layout::{Axes, Collective, Mesh, Move};
use shardwise_spmd::{Overlap, Pass, Software};

use crate::{Cluster, Device, Network, Profile, Shard, Work};

/// No attention kernel gets nearer to the rate of large matrix products.
const BEST_ATTENTION: f64 = 0.9;
/// What separate kernels read and write of each score in one pass: a product, a softmax, a dropout and a product.
const SCORE_BYTES: f64 = 16.0;

pub struct Machine<'a> {
    pub device: &'a Device,
    /// That of one stage.
    pub mesh: Mesh,
    pub profile: Profile,
    software: Software,
    cluster: &'a Cluster,
    pub stages: Stages,
    /// On all the devices.
    network: Network,
}

/// How the stages of a pipeline lie on a cluster: as one more axis, before this one of their own meshes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stages {
    pub count: u64,
    pub axis: usize,
}

impl Stages {
    pub const ONE: Self = Self { count: 1, axis: 0 };

    /// The mesh of all the devices, in the order of their ranks.
    pub fn around(self, mesh: &Mesh) -> Mesh {
        if self.count > 1 { mesh.with_axis(self.axis, self.count) } else { mesh.clone() }
    }

    /// Where some axes of a stage's mesh are in that one.
    fn axes(self, axes: Axes) -> Axes {
        if self.count > 1 { axes.iter().map(|axis| axis + usize::from(axis >= self.axis)).collect() } else { axes }
    }
}

impl<'a> Machine<'a> {
    pub fn new(cluster: &'a Cluster, mesh: &Mesh, stages: Stages, software: Software) -> Self {
        let (network, profile) = (Network::new(cluster, &stages.around(mesh)), Profile::of(software));
        Self { device: &cluster.device, mesh: mesh.clone(), profile, software, cluster, stages, network }
    }

    /// Each bucket pays a latency and the last one's transfer is not hidden, so the best size for `bytes` of gradients is
    /// the geometric mean of those and what the network moves in one latency. Past 256 MiB the gain is not worth the memory.
    pub fn overlap(&self, bytes: f64) -> Overlap {
        const LARGE: f64 = 1e12;
        let seconds = |bytes| self.collective_seconds(Collective::AllReduce, self.mesh.axes(), bytes);
        let bucket_bytes = ((bytes * seconds(0.0) * LARGE / seconds(LARGE)).sqrt().min(bytes) as u64).min(256 << 20);
        Overlap { bucket_bytes, window_bytes: 4 * bucket_bytes }
    }

    /// When a local tensor of `bytes` enters it.
    pub fn collective_seconds(&self, collective: Collective, axes: Axes, bytes: f64) -> f64 {
        self.network.seconds(collective, self.stages.axes(axes), bytes)
    }

    /// The outermost level of the cluster that a group along `axes` crosses.
    pub fn level(&self, axes: Axes) -> usize {
        self.network.level(self.stages.axes(axes))
    }

    /// The outermost level that lies between any device of one stage and its counterpart in another.
    pub fn level_between(&self, from: u32, to: u32) -> usize {
        let inner = self.mesh.sizes()[self.stages.axis..].iter().product::<u64>();
        let (first, last) = (u64::from(from.min(to)) * inner, (u64::from(from.max(to)) + 1) * inner - 1);
        let blocks = (0..self.mesh.devices() / inner).map(|block| block * inner * self.stages.count);
        let is_within = |unit: u64| blocks.clone().all(|start| (start + first) / unit == (start + last) / unit);
        (1..self.cluster.levels.len()).take_while(|&level| !is_within(self.unit(level))).count()
    }

    /// The devices in one of the units that a level joins.
    fn unit(&self, level: usize) -> u64 {
        self.cluster.levels[..level].iter().fold(1, |unit, level| unit.saturating_mul(level.size))
    }

    /// Each device of a stage sends `bytes` to its counterpart, all at once.
    pub fn send_seconds(&self, from: u32, to: u32, bytes: f64) -> f64 {
        let unit = self.unit(self.level_between(from, to));
        let pairs = Mesh::new([2, unit]).expect("a level has devices");
        Network::new(self.cluster, &pairs).seconds(Collective::Permute, Axes::of(0), bytes)
    }

    /// The axes whose links are nearer than those between the stages, so that it pays to send pieces and gather them.
    pub fn scattered(&self) -> Axes {
        let far = (1..self.stages.count as u32).map(|stage| self.level_between(stage - 1, stage)).max();
        self.mesh.live_axes().iter().filter(|&axis| Some(self.level(Axes::of(axis))) < far).collect()
    }

    /// One pass of an operator that does `work`.
    pub fn call_seconds(&self, shard: &Shard, pass: Pass, work: Work) -> f64 {
        let (device, profile) = (self.device, self.profile);
        if let Some(routed) = shard.routed().filter(|_| work.flops > 0.0) {
            let products = Work { flops: (work.flops + routed.wasted_flops(pass)) / profile.products, ..work };
            return device.seconds(&products) + self.stream_seconds(routed.streamed_bytes(pass) * profile.traffic);
        }
        let (flops, bytes) = match shard.scores() {
            _ if work.flops == 0.0 => (0.0, work.bytes * profile.traffic),
            None => ((work.flops + shard.wasted_flops(pass)) / profile.products, work.bytes),
            Some(_) if self.software.fuses_attention() => {
                let share = device.attention_efficiency.map_or(0.5, |own| own / device.compute_efficiency);
                (work.flops / (share * profile.attention).min(BEST_ATTENTION), work.bytes)
            }
            Some(scores) => {
                return device.seconds(&work) + self.stream_seconds(scores * SCORE_BYTES);
            }
        };
        device.seconds(&Work { flops, bytes, ..work })
    }

    /// One exchange of borders between neighbours.
    pub fn halo_seconds(&self, halo: &crate::HaloExchange) -> f64 {
        let sent = if halo.bytes > 0 {
            self.collective_seconds(Collective::Permute, halo.axes, halo.bytes as f64)
        } else {
            0.0
        };
        sent + self.stream_seconds(halo.copied_bytes as f64)
    }

    /// Reading and writing `bytes` in all, in a kernel that many tensors share.
    pub fn stream_seconds(&self, bytes: f64) -> f64 {
        self.device.seconds(&Work { flops: 0.0, dtype: DType::F32, bytes, kernels: 0 })
    }

    /// One hop of a route, given its [`volume`](shardwise_layout::Hop::volume) in bytes.
    pub fn move_seconds(&self, kind: Move, axes: Axes, bytes: f64) -> f64 {
        match kind {
            Move::Exchange(collective) => self.collective_seconds(collective, axes, bytes),
            Move::Slice | Move::Zero => self.stream_seconds(2.0 * bytes),
        }
    }

    /// Summing two terms of a gradient of `bytes`.
    pub fn add_seconds(&self, bytes: f64) -> f64 {
        self.stream_seconds(3.0 * bytes)
    }

    /// Adding one microbatch's term to a total. Megatron's products add to it themselves, which hides most of that.
    pub fn accumulate_seconds(&self, term_bytes: f64, total_bytes: f64) -> f64 {
        self.stream_seconds(if self.software.is_megatron() { total_bytes } else { term_bytes + 2.0 * total_bytes })
    }

    /// The optimizer reads a parameter's gradient, and reads and writes its value and moments.
    pub fn update_seconds(&self, value_bytes: f64, moment_bytes: f64) -> f64 {
        self.stream_seconds((3.0 * value_bytes + 2.0 * moment_bytes) * self.profile.traffic.max(1.0))
    }
}
