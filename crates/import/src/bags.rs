//! Embedding bags. PyTorch gives every bag offsets, but bags of one size need none, and can then be cut by batch.

use shardwise_graph::{
    Op, TensorId,
    ops::{BagPooling, Bags, EmbeddingBag, Range},
};

use crate::{builder::Builder, error::Result};

pub(crate) struct Bag {
    pub table: TensorId,
    pub indices: TensorId,
    pub weights: Option<TensorId>,
    /// Where each bag starts.
    pub offsets: TensorId,
}

impl Bag {
    /// With `includes_end`, the last offset is where the last bag ends.
    pub fn emit(&self, builder: &mut Builder, pooling: BagPooling, includes_end: bool) -> Result<TensorId> {
        let total = builder.ty(self.indices).elements();
        let count = builder.ty(self.offsets).elements().saturating_sub(includes_end.into());
        let is_fixed =
            count > 0 && total.is_multiple_of(count) && has_even_offsets(builder, self.offsets, total, total / count);
        let shape = if is_fixed { vec![count, total / count] } else { vec![total] };
        let mut inputs = vec![self.table, builder.reshape(self.indices, &*shape)?];
        inputs.extend((!is_fixed).then_some(self.offsets));
        inputs.extend(self.weights.map(|weights| builder.reshape(weights, shape)).transpose()?);
        let bags = if is_fixed { Bags::Fixed } else { Bags::Offsets { includes_end } };
        builder.op(EmbeddingBag { pooling, bags }, &inputs)
    }
}

/// Whether the offsets are known to be the multiples of `size`. The last may lie past the end.
fn has_even_offsets(builder: &Builder, offsets: TensorId, total: u64, size: u64) -> bool {
    let (total, size) = (total as f64, size as f64);
    let are_multiples =
        |numbers: Vec<f64>| numbers.iter().zip(0..).all(|(&it, bag)| it.min(total) == f64::from(bag) * size);
    match builder.producer(offsets) {
        Some((Op::Concat(_), &[starts, end])) => {
            let is_last = builder.ty(end).elements() == 1 && builder.uniform(end).is_some_and(|end| end >= total);
            is_last && has_even_offsets(builder, starts, total as u64, size as u64)
        }
        Some((&Op::Range(Range { start, step, .. }), _)) => start == 0.0 && step == size,
        _ => builder.numbers(offsets).is_some_and(are_multiples),
    }
}
