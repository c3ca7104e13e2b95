//! The arithmetic and memory traffic of one operator under one strategy, all derived from its rule.

use shardwise_graph::{DType, FactorKind, Kept, Product, Traffic};
use shardwise_layout::{Axes, Mesh, Strategy};
use shardwise_spmd::{Node, Pass};
use smallvec::SmallVec;

use crate::Work;
use crate::routed::Routed;

/// Device memory is read in pieces of this size.
const SECTOR_BYTES: f64 = 32.0;

/// A matrix product starts and ends each tile of its result in the time of this many more terms.
const TILE_TERMS: f64 = 175.0;
/// Its last wave of tiles leaves cores idle, on average for this many elements of the result.
const IDLE_ELEMENTS: f64 = 8.5e5;
/// Longer sums are split among idle cores.
const LONGEST_SUM: f64 = 8192.0;

/// The FLOPs that a product could have done in the time that it wastes, when each of its results is a sum of `terms`.
pub(crate) fn wasted_by_shape(results: f64, terms: f64) -> f64 {
    2.0 * (results * TILE_TERMS + IDLE_ELEMENTS.min(2.0 * results) * terms.min(LONGEST_SUM))
}

/// An operator's share of the busiest device.
pub struct Shard<'a> {
    node: &'a Node,
    strategy: &'a Strategy,
    mesh: &'a Mesh,
    pub input_bytes: SmallVec<[u64; 4]>,
    pub output_bytes: SmallVec<[u64; 4]>,
}

/// What a device exchanges with its neighbours when a windowed factor is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HaloExchange {
    pub axes: Axes,
    /// The most that a device receives of the first input, or returns of its gradient.
    pub bytes: u64,
    /// What it reads and writes to put the halo around its own shard.
    pub copied_bytes: u64,
    /// The forward pass has one exchange. The backward pass has one if it reads the input, and one for its gradient.
    pub backward_exchanges: u64,
}

impl<'a> Shard<'a> {
    pub fn new(node: &'a Node, strategy: &'a Strategy, mesh: &'a Mesh) -> Self {
        let refined = &node.refined;
        let inputs = refined.inputs.iter().zip(&node.inputs);
        let outputs = refined.outputs.iter().zip(&node.outputs);
        let bytes = |(port, element): (&shardwise_layout::Port, &shardwise_spmd::Element)| {
            port.largest_shard(strategy, mesh).saturating_mul(element.dtype.bytes())
        };
        Self {
            node,
            strategy,
            mesh,
            input_bytes: inputs.map(bytes).collect(),
            output_bytes: outputs.map(bytes).collect(),
        }
    }

    /// The bytes of something that the backward pass reads.
    pub fn kept_bytes(&self, kept: &Kept) -> u64 {
        match kept {
            Kept::Input(input) => self.input_bytes[*input],
            Kept::Output(output) => self.output_bytes[*output],
            Kept::Extra { factors, dtype } => self.bytes_of(factors, *dtype),
        }
    }

    pub(crate) fn routed(&self) -> Option<Routed<'a>> {
        Routed::new(self.node, self.strategy, self.mesh)
    }

    /// `None` unless a windowed factor is cut.
    pub fn halo(&self) -> Option<HaloExchange> {
        let (node, halo) = (self.node, self.node.refined.halo(self.strategy, self.mesh)?);
        let [bytes, widened] =
            [halo.received, halo.widened].map(|own| own.saturating_mul(node.inputs[0].dtype.bytes()));
        Some(HaloExchange {
            axes: node.refined.halo_axes(self.strategy),
            bytes,
            copied_bytes: widened.saturating_mul(2),
            backward_exchanges: u64::from(node.kept().any(|kept| *kept == Kept::Input(0)))
                + u64::from(node.inputs[0].gradient),
        })
    }

    fn bytes_of(&self, factors: &[usize], dtype: DType) -> u64 {
        let points = self.node.refined.local_points(factors, self.strategy, self.mesh);
        u64::try_from(points).unwrap_or(u64::MAX).saturating_mul(dtype.bytes())
    }

    pub fn work(&self, pass: Pass) -> Work {
        let products = self.node.refined.rule.products.iter();
        let (flops, bytes) = match pass {
            Pass::Forward => (products.map(|product| self.flops(product)).sum(), self.forward_bytes()),
            Pass::Backward => {
                let repeats =
                    |product: &Product| product.again_for.iter().filter(|inputs| self.node.wants(inputs)).count();
                (products.map(|product| self.flops(product) * repeats(product) as f64).sum(), self.backward_bytes())
            }
        };
        let dtype = self.node.inputs.first().map_or(DType::F32, |input| input.dtype);
        Work { flops, dtype, bytes, kernels: self.routed().map_or(u32::from(bytes > 0.0), |own| own.kernels(pass)) }
    }

    /// The FLOPs that a plain product's kernels could have done in the time that its shape wastes.
    pub(crate) fn wasted_flops(&self, pass: Pass) -> f64 {
        let (node, rule) = (self.node, &self.node.refined.rule);
        let [product] = rule.products.as_slice() else { return 0.0 };
        let points = node.refined.local_points(&product.factors, self.strategy, self.mesh) as f64;
        let waste = |bytes: u64, dtype: DType| {
            let results = (bytes / dtype.bytes()).max(1) as f64;
            wasted_by_shape(results, points / results)
        };
        match pass {
            Pass::Forward => waste(self.output_bytes[0], node.outputs[0].dtype),
            Pass::Backward => {
                let wanted = product.again_for.iter().filter(|inputs| node.wants(inputs));
                wanted.map(|inputs| waste(self.input_bytes[inputs[0]], node.inputs[inputs[0]].dtype)).sum()
            }
        }
    }

    /// The elements that lie between two products, if the operator has such.
    pub(crate) fn scores(&self) -> Option<f64> {
        let scores = &self.node.refined.rule.scores;
        (!scores.is_empty()).then(|| self.node.refined.local_points(scores, self.strategy, self.mesh) as f64)
    }

    /// A round of statistics reads the first input once more.
    pub fn round_work(&self) -> Work {
        Work { flops: 0.0, dtype: DType::F32, bytes: self.input_bytes[0] as f64, kernels: 1 }
    }

    fn flops(&self, product: &Product) -> f64 {
        // The last shard of a triangle is the busiest: all of its rectangle but half of one square.
        let share = product.triangle.map_or(1.0, |factor| 1.0 - 0.5 / self.strategy.pieces(factor, self.mesh) as f64);
        2.0 * share * self.node.refined.local_points(&product.factors, self.strategy, self.mesh) as f64
    }

    fn forward_bytes(&self) -> f64 {
        let rule = &self.node.refined.rule;
        if rule.traffic != Traffic::Streams {
            return 0.0;
        }
        let written: f64 = self.output_bytes.iter().map(|&bytes| bytes as f64).sum();
        let read = |(input, &bytes): (usize, &u64)| {
            if !rule.inputs[input].sparse {
                return bytes as f64;
            }
            let row = self.row_bytes(input).max(1) as f64;
            written.min(bytes as f64) * (row / SECTOR_BYTES).ceil() * SECTOR_BYTES / row
        };
        written + self.input_bytes.iter().enumerate().map(read).sum::<f64>()
    }

    /// What one index reads of a table: its dimensions after the last that indices pick from or share.
    pub fn row_bytes(&self, table: usize) -> u64 {
        let rule = &self.node.refined.rule;
        let is_picked = |&factor: &usize| {
            rule.factors[factor].kind == FactorKind::LookedUp
                || rule.inputs.iter().filter(|input| input.factors().any(|own| own == factor)).count() > 1
        };
        let row = rule.inputs[table].dimensions.iter().rev().take_while(|factors| !factors.iter().any(is_picked));
        self.bytes_of(&row.flatten().copied().collect::<SmallVec<[_; 8]>>(), self.node.inputs[table].dtype)
    }

    fn backward_bytes(&self) -> f64 {
        let node = self.node;
        if node.refined.rule.traffic == Traffic::View {
            return 0.0;
        }
        let gradients = |bytes: &[u64], elements: &[shardwise_spmd::Element]| -> SmallVec<[u64; 4]> {
            bytes.iter().zip(elements).filter(|(_, element)| element.gradient).map(|(&bytes, _)| bytes).collect()
        };
        let (mut written, arriving) =
            (gradients(&self.input_bytes, &node.inputs), gradients(&self.output_bytes, &node.outputs));
        if node.refined.rule.linear {
            // The terms of a sum take its gradient as it is.
            written.retain(|bytes| arriving.as_slice() != [*bytes]);
        }
        if written.is_empty() {
            return 0.0;
        }
        written
            .into_iter()
            .chain(arriving)
            .chain(node.kept().map(|kept| self.kept_bytes(kept)))
            .map(|bytes| bytes as f64)
            .sum()
    }
}
