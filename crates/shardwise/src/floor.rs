//! The time that a step's kernels need however it is cut: with no communication, bubble or recomputation.

use index_vec::IndexVec;
use shardwise_cost::{Cluster, Machine, Shard, Stages, Work};
use shardwise_layout::{Layout, Strategy};
use shardwise_spmd::{Flow, Node, NodeId, Pass};

use crate::search::meshes;

/// Both passes of each kind of operator, whole on one device. The lookups of placed tables are priced apart.
pub(crate) fn seconds_by_node(flow: &Flow, cluster: &Cluster) -> IndexVec<NodeId, f64> {
    let machine = Machine::new(cluster, &meshes::mesh(vec![1]), Stages::ONE, flow.job.software);
    let whole = Strategy(Layout::repeated(&machine.mesh));
    let seconds = |node: &Node| {
        let shard = Shard::new(node, &whole, &machine.mesh);
        let pass = |pass| machine.call_seconds(&shard, pass, Work { kernels: 0, ..shard.work(pass) });
        pass(Pass::Forward) + pass(Pass::Backward)
    };
    let mut seconds: IndexVec<NodeId, f64> = flow.nodes.iter().map(seconds).collect();
    flow.tables.lookups().for_each(|(_, lookup)| seconds[flow.node_ids[lookup.operator]] = 0.0);
    seconds
}

pub(crate) fn seconds(flow: &Flow, cluster: &Cluster) -> f64 {
    let seconds = seconds_by_node(flow, cluster);
    flow.planned().map(|operator| seconds[flow.node_ids[operator]]).sum::<f64>() / cluster.devices as f64
}
