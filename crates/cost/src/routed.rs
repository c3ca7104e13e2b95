//! What a routed operator does beyond its FLOPs: a product for each expert, and the copies and activation around them.

use itertools::{Itertools, izip};
use shardwise_layout::{Mesh, Strategy};
use shardwise_spmd::{Node, Pass};

use crate::work::wasted_by_shape;

/// What an operator holds only while it runs, beyond its operands. A routed one has all rows as they come and go, and
/// one expert's rows between the layers.
pub fn workspace_bytes(node: &Node, strategy: &Strategy, mesh: &Mesh) -> u64 {
    Routed::new(node, strategy, mesh).map_or(0, |routed| {
        let between: f64 = routed.between().map(|[given, taken]| given + 3.0 * taken).sum();
        routed.bytes(routed.ends() + between / routed.experts) as u64
    })
}

/// The busiest device's share.
pub(crate) struct Routed<'a> {
    node: &'a Node,
    experts: f64,
    rows: f64,
    /// Each layer's inputs and outputs.
    layers: Vec<[f64; 2]>,
}

impl<'a> Routed<'a> {
    pub fn new(node: &'a Node, strategy: &Strategy, mesh: &Mesh) -> Option<Self> {
        let routing = node.refined.rule.routing.as_ref()?;
        let points = |factors: &[usize]| node.refined.local_points(factors, strategy, mesh) as f64;
        let layers = routing.layers.iter().map(|layer| layer.each_ref().map(|width| points(width))).collect();
        Some(Self { node, experts: points(&[routing.experts]), rows: points(&routing.rows), layers })
    }

    /// The experts take turns, and each has its products and what lies between them.
    pub fn kernels(&self, pass: Pass) -> u32 {
        let each = (2 * self.layers.len() - 1) * if pass == Pass::Forward { 1 } else { 2 };
        self.experts.min(self.rows) as u32 * each as u32
    }

    pub fn wasted_flops(&self, pass: Pass) -> f64 {
        let busy = self.experts.min(self.rows).max(1.0);
        let rows = self.rows / busy;
        let of_layer = |(&[inputs, outputs], product): (&[f64; 2], &shardwise_graph::Product)| match pass {
            Pass::Forward => wasted_by_shape(rows * outputs, inputs),
            Pass::Backward => {
                let wastes = [wasted_by_shape(rows * inputs, outputs), wasted_by_shape(inputs * outputs, rows)];
                izip!(wastes, &product.again_for).filter(|(_, inputs)| self.node.wants(inputs)).map(|own| own.0).sum()
            }
        };
        busy * izip!(&self.layers, &self.node.refined.rule.products).map(of_layer).sum::<f64>()
    }

    /// What is read and written to put rows in order, to activate them and to put them back.
    pub fn streamed_bytes(&self, pass: Pass) -> f64 {
        let between: f64 = self.between().map(|[given, taken]| given + taken).sum();
        self.bytes(2.0 * self.ends() + between * if pass == Pass::Forward { 1.0 } else { 2.0 })
    }

    /// The widths of a row before the first layer and after the last, together.
    fn ends(&self) -> f64 {
        self.layers[0][0] + self.layers[self.layers.len() - 1][1]
    }

    /// What one layer gives, and what the next takes.
    fn between(&self) -> impl Iterator<Item = [f64; 2]> {
        self.layers.iter().tuple_windows().map(|(first, next)| [first[1], next[0]])
    }

    fn bytes(&self, per_row: f64) -> f64 {
        self.rows * per_row * self.node.outputs[0].dtype.bytes() as f64
    }
}
