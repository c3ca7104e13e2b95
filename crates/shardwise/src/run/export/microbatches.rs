//! Folds the microbatches into one list of steps, with variants of the few that differ between them.

use std::collections::BTreeSet;

use shardwise_graph::Op;
use shardwise_layout::Layout;
use shardwise_spmd::{self as spmd, Content, Flow, Program};

use super::Export;
use crate::run::Work;

/// What a step's work depends on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Varies {
    WithSize,
    WithPlace,
}

/// The microbatches that are smaller than the one before them. Only the last ones can be.
pub(super) fn smaller(flow: &Flow, program: &Program) -> Vec<u64> {
    let (count, mut starts) = (program.microbatches, BTreeSet::new());
    for buffer in &program.buffers {
        if let Content::Value(tensor) = buffer.content
            && let Some(part) = program.microbatch_axis().iter().find_map(|axis| buffer.layout.part_on(axis))
        {
            let size = flow.shapes[tensor].part(part).size;
            let full = size.div_ceil(count).max(1);
            starts.extend([size / full, size.div_ceil(full)]);
        }
    }
    starts.into_iter().filter(|start| (1..count).contains(start)).collect()
}

impl Export<'_> {
    pub(super) fn push_varying(
        &mut self,
        varies: Varies,
        work: impl Fn(&Self) -> Work,
        inputs: Vec<Option<usize>>,
        outputs: Vec<Option<usize>>,
    ) {
        let starts = match varies {
            _ if !self.is_own() => Vec::new(),
            Varies::WithSize => self.out.smaller.clone(),
            Varies::WithPlace => (1..self.program.microbatches).collect(),
        };
        let (first, mut variants) = (self.rank, Vec::new());
        for start in starts {
            self.rank = first + start;
            variants.push((start, work(self)));
        }
        self.rank = first;
        self.push(work(self), inputs, outputs);
        if !variants.is_empty() {
            self.out.steps.last_mut().expect("it was just pushed").variants = variants;
        }
    }

    /// Kernels that are not known to read only their shards' shapes are told each microbatch's place.
    pub(super) fn variation(&self, call: &spmd::Call) -> Varies {
        let refined = &self.flow.node(call.operator).refined;
        let Some(axis) = self.program.microbatch_axis().iter().find(|&axis| call.strategy.0.part_on(axis).is_some())
        else {
            return Varies::WithSize;
        };
        let cuts_first_dimension = || {
            let part = refined.input(0, &call.strategy).value.part_on(axis);
            part.is_some_and(|part| refined.inputs[0].shape.part(part).dimension == 0)
        };
        let is_blind = match &self.flow.graph.operators[call.operator].op {
            Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Where(_) | Op::Fill(_) | Op::Rotary(_) => true,
            Op::MatMul(_) | Op::Gemm(_) | Op::Einsum(_) | Op::Reduce(_) | Op::CrossEntropy(_) => true,
            Op::Softmax(_) | Op::LayerNorm(_) | Op::RmsNorm(_) | Op::GroupNorm(_) | Op::LpNorm(_) => true,
            Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Concat(_) | Op::Split(_) | Op::Slice(_) => true,
            Op::GroupedMatMul(_) | Op::Experts(_) => true,
            Op::Attention(attention) => attention.dropout.is_none() && cuts_first_dimension(),
            Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) => cuts_first_dimension(),
            _ => false,
        };
        if is_blind { Varies::WithSize } else { Varies::WithPlace }
    }

    /// A layout on the stage's mesh, as all microbatches share it.
    pub(super) fn lifted(&self, layout: Layout) -> Layout {
        if self.program.microbatches > 1 {
            layout.with_last_axis(shardwise_layout::Placement::Repeated)
        } else {
            layout
        }
    }

    pub(super) fn differs_by_microbatch(&self, layout: &Layout) -> bool {
        !(layout.cut_axes() & self.program.microbatch_axis()).is_empty()
    }
}
