//! Makes again, in the backward pass, what the forward pass did not keep.

use std::collections::BTreeSet;

use shardwise_graph::{Kept, OperatorId, TensorId};

use super::Lowering;
use super::stages::Chunk;

impl Lowering<'_> {
    /// The operator of this chunk that gives the root, if its results are not kept.
    pub(super) fn recomputer(&self, root: TensorId) -> Option<OperatorId> {
        let ((operator, _), staging) = (self.flow.producers[root]?, &self.sharding.staging);
        (staging.recomputes(operator) && staging.chunk_of(operator) == self.out.chunk).then_some(operator)
    }

    /// Where Megatron recomputes attention alone, the product after it still keeps its input.
    pub(super) fn is_kept_all_the_same(&self, root: TensorId, producer: OperatorId) -> bool {
        let mut uses = self.flow.roots[root].iter().flat_map(|own| &own.uses);
        self.flow.job.software.is_megatron()
            && !self.flow.node(producer).refined.rule.scores.is_empty()
            && uses.any(|used| !self.sharding.staging.recomputes(used.operator))
    }

    pub(super) fn forget(&mut self, chunk: &Chunk) {
        for &operator in chunk.operators.iter().filter(|&&operator| self.sharding.staging.recomputes(operator)) {
            self.flow.graph.operators[operator].outputs.iter().for_each(|&output| self.copies(output).source = None);
        }
    }

    /// Recomputes all that an operator's backward pass reads and that is not there.
    pub(super) fn recall(&mut self, operator: OperatorId) {
        let (flow, staging) = (self.flow, &self.sharding.staging);
        if staging.recomputed.is_clear() {
            return;
        }
        let own = &flow.graph.operators[operator];
        let tensor = |kept: &Kept| match *kept {
            Kept::Input(at) => own.inputs[at],
            Kept::Output(_) | Kept::Extra { .. } => own.outputs[0],
        };
        let mut wanted: Vec<_> = flow.node(operator).kept().map(tensor).collect();
        if flow.job.software.is_megatron() && !staging.recomputes(operator) {
            wanted.extend(&own.inputs);
        }
        let mut missing = BTreeSet::new();
        while let Some(tensor) = wanted.pop() {
            let Some((root, _)) = flow.root_of(tensor) else { continue };
            if let Some(producer) = self.recomputer(root)
                && self.copies(root).source.is_none()
                && missing.insert(producer)
            {
                wanted.extend(&flow.graph.operators[producer].inputs);
            }
        }
        missing.into_iter().for_each(|producer| self.compute(producer));
    }
}
