//! The solver's objective: a sum of whole nanoseconds that stands in for the simulated step, or of weighted bytes.

use shardwise_cost::{Machine, Shard, weighted_bytes};
use shardwise_layout::{Axes, Collective, Hop, Layout, Mesh, Move, Shape, Strategy};
use shardwise_spmd::{Node, Overlap, Pass};

use super::Pacing;
use crate::Objective;

/// Prices are capped, at three days, so that no sum of them overflows.
const MOST: u64 = 1 << 48;

pub(crate) struct Prices<'a> {
    pub objective: Objective,
    pub machine: Machine<'a>,
    pub overlap: Overlap,
    pub pacing: Pacing,
    /// How many times over an exchange of activations counts.
    pub exchange_weight: u64,
}

/// What travels along a direct route.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cargo {
    Activation,
    Weight,
    WeightGradient,
}

impl Prices<'_> {
    pub fn mesh(&self) -> &Mesh {
        &self.machine.mesh
    }

    /// Of something that is done for each microbatch.
    fn price(&self, seconds: impl FnOnce() -> f64, bytes: impl FnOnce() -> f64) -> u64 {
        let price = match self.objective {
            Objective::Time => seconds() * 1e9,
            Objective::Bytes => bytes(),
        };
        ((price * self.pacing.each() + 0.5) as u64).min(MOST)
    }

    /// What is left of a price if the work is done only once a step.
    pub(super) fn once(&self, price: u64) -> u64 {
        (price as f64 * (self.pacing.once() / self.pacing.each())) as u64
    }

    pub fn kept_bytes(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.pacing.kept()) as u64
    }

    /// What recomputation adds to an operator whose forward pass has this price.
    fn again(&self, node: &Node, forward: u64) -> u64 {
        let relief = self.pacing.relief;
        (forward as f64 * if node.refined.rule.products.is_empty() { relief.others } else { relief.products }) as u64
    }

    pub(super) fn exchange(&self, price: u64) -> u64 {
        price.saturating_mul(self.exchange_weight).min(MOST)
    }

    /// All that an operator costs by itself, and the kernels of each pass alone.
    pub fn operator(&self, node: &Node, strategy: &Strategy, shard: &Shard) -> (u64, [u64; 2]) {
        let [forward, backward] = [Pass::Forward, Pass::Backward].map(|pass| self.compute(shard, pass));
        let exchanges = self.statistics(node, strategy, shard) + self.halos(shard);
        (forward + backward + self.again(node, forward) + exchanges, [forward, backward])
    }

    fn compute(&self, shard: &Shard, pass: Pass) -> u64 {
        let read = || shard.input_bytes.iter().filter(|_| pass == Pass::Forward).map(|&bytes| bytes as f64).sum();
        self.price(|| self.machine.call_seconds(shard, pass, shard.work(pass)), || weighted_bytes(read(), 0.0, 0.0))
    }

    /// The rounds of statistics in both passes, when a normalised or routed factor is cut.
    fn statistics(&self, node: &Node, strategy: &Strategy, shard: &Shard) -> u64 {
        let axes = node.refined.statistics_axes(strategy);
        if axes.is_empty() {
            return 0;
        }
        let share = self
            .local(|machine| machine.call_seconds(shard, Pass::Forward, shard.round_work()) + self.launch_seconds());
        let round = |pass, how| {
            let (dtype, elements) = node.share(pass, how, strategy, self.mesh());
            share + self.hop(Move::Exchange(Collective::combining(how)), axes, elements as f64 * dtype.bytes() as f64)
        };
        let of_pass = |pass| node.rounds(pass).iter().map(|&how| round(pass, how)).sum();
        let [forward, backward] = [Pass::Forward, Pass::Backward].map(of_pass);
        forward + backward + self.again(node, forward)
    }

    /// The exchanges of borders in both passes, when a windowed factor is cut.
    fn halos(&self, shard: &Shard) -> u64 {
        shard.halo().map_or(0, |halo| {
            let one = self.price(|| self.machine.halo_seconds(&halo), || weighted_bytes(0.0, halo.bytes as f64, 0.0));
            (1 + halo.backward_exchanges) * self.exchange(one)
        })
    }

    pub fn hop(&self, kind: Move, axes: Axes, bytes: f64) -> u64 {
        let price = self.price(
            || self.machine.move_seconds(kind, axes, bytes) * self.share(kind) + self.launch_seconds(),
            || weighted_bytes(0.0, self.sent(kind, axes, bytes), 0.0),
        );
        if matches!(kind, Move::Exchange(_)) { self.exchange(price) } else { price }
    }

    fn share(&self, kind: Move) -> f64 {
        if matches!(kind, Move::Exchange(_)) { self.machine.profile.exchange } else { 1.0 }
    }

    fn launch_seconds(&self) -> f64 {
        if self.pacing.is_host_bound { self.machine.profile.launch_seconds } else { 0.0 }
    }

    /// An all-gather sends what it gathers, not just what enters it.
    fn sent(&self, kind: Move, axes: Axes, bytes: f64) -> f64 {
        match kind {
            Move::Exchange(Collective::AllGather) => bytes * self.mesh().group_size(axes) as f64,
            Move::Exchange(_) => bytes,
            Move::Slice | Move::Zero => 0.0,
        }
    }

    /// The direct route, for elements of `width` bytes. A parameter pays only its share of a bucket's latency.
    pub(super) fn direct(&self, shape: &Shape, from: &Layout, to: &Layout, width: u64, cargo: Cargo) -> u64 {
        if from == to {
            return 0;
        }
        let (route, mesh) = (Hop::direct(shape, from, to), self.mesh());
        let hops = || {
            Hop::volumes(&route, shape, from, mesh)
                .map(|(kind, axes, volume)| (kind, axes, volume as f64 * width as f64))
        };
        let seconds = || {
            let largest =
                shape.largest_shard(from, mesh).max(shape.largest_shard(to, mesh)).max(1) as f64 * width as f64;
            let is_awaited = cargo == Cargo::Activation;
            let together = if is_awaited { 1.0 } else { (self.overlap.bucket_bytes as f64 / largest).max(1.0) };
            let hop = |(kind, axes, bytes): (Move, Axes, f64)| {
                let share = if is_awaited { self.share(kind) } else { 1.0 };
                self.machine.move_seconds(kind, axes, bytes * together) * share + self.launch_seconds()
            };
            hops().map(hop).sum::<f64>() / together
        };
        self.price(seconds, || {
            let sent = hops().map(|(kind, axes, bytes)| self.sent(kind, axes, bytes)).sum();
            if cargo == Cargo::WeightGradient { weighted_bytes(0.0, 0.0, sent) } else { weighted_bytes(0.0, sent, 0.0) }
        })
    }

    /// A parameter's collectives run behind its consumer's compute. They slow it, and cost what does not fit there.
    pub(super) fn behind(&self, collectives: u64, compute: u64) -> u64 {
        match self.objective {
            Objective::Time => collectives
                .saturating_sub(compute)
                .max((collectives as f64 * self.machine.profile.interference).ceil() as u64),
            Objective::Bytes => collectives,
        }
    }

    /// Work on one device that is no operator's, which the bytes objective does not count.
    pub(super) fn local(&self, seconds: impl FnOnce(&Machine) -> f64) -> u64 {
        self.price(|| seconds(&self.machine), || 0.0)
    }
}
