//! When and where a sharding's work is done: in which stage, in how many microbatches, and what of it twice.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use shardwise_graph::OperatorId;
use shardwise_layout::Axes;

use crate::Batching;

/// The default is one stage and one microbatch, with nothing recomputed.
#[derive(Clone, Debug)]
pub struct Staging {
    /// Each has a mesh of its own, of the same sizes. They take the chunks in turn.
    pub stages: u32,
    /// The first operator of each chunk but the first, in order.
    pub starts: Vec<OperatorId>,
    /// How many there are, if there are several.
    pub microbatches: Option<(u64, Arc<Batching>)>,
    /// The operators whose results are not kept. Each runs again if the backward pass needs one.
    pub recomputed: FixedBitSet,
    /// Devices that hold the same along these axes each send a piece to the next stage, which gathers the pieces.
    pub scattered: Axes,
}

impl Default for Staging {
    fn default() -> Self {
        let recomputed = FixedBitSet::new();
        Self { stages: 1, starts: Vec::new(), microbatches: None, recomputed, scattered: Axes::NONE }
    }
}

impl Staging {
    pub fn chunks(&self) -> u32 {
        self.starts.len() as u32 + 1
    }

    pub fn chunk_of(&self, operator: OperatorId) -> u32 {
        self.starts.partition_point(|&start| start <= operator) as u32
    }

    /// A total over the batch is never made again, since one microbatch has only a term of it.
    pub fn recomputes(&self, operator: OperatorId) -> bool {
        self.recomputed.contains(operator.index())
            && self.microbatches.as_ref().is_none_or(|(_, batching)| !batching.gives_total(operator))
    }
}
