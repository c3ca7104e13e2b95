//! Operators that read a table at given indices. A negative index counts from the end.

use serde::Serialize;

use super::check::{self, ensure, exactly, one, up_to};
use super::{Family, Inferred, ShapeError};
use crate::FactorKind::{LookedUp, Parallel, Whole};
use crate::builder::{replaced, without};
use crate::{DType, Dimension, Kept, Rule, TensorType};

/// Inputs: `table`, `indices`. The indices' dimensions take the place of `dimension`, except for the first
/// `batch_dimensions`, which both inputs share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gather {
    pub dimension: usize,
    pub batch_dimensions: usize,
}

/// Inputs: `table`, `indices` of the same rank. The output is shaped like the indices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GatherElements {
    pub dimension: usize,
}

/// Inputs: `table`, `indices`, whose last dimension holds an index into the table's dimensions after the shared ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GatherNd {
    pub batch_dimensions: usize,
}

/// Inputs: `indices`. The output has a new `dimension` of size `depth`. An index out of range is `off` everywhere.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OneHot {
    pub dimension: usize,
    pub depth: u64,
    pub off: f64,
    pub on: f64,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum BagPooling {
    Sum,
    Mean,
    Max,
}

/// How indices are put into bags.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Bags {
    /// The last dimension of the indices is a bag.
    Fixed,
    /// The indices are a vector, and an `offsets` input says where each bag starts. With `includes_end`, the last
    /// offset only ends the last bag.
    Offsets { includes_end: bool },
}

/// Inputs: `table [rows, columns]`, `indices`, `offsets` (only for [`Bags::Offsets`]), `weights?` (shaped like the
/// indices, only for a sum). Gives `[..bags, columns]`. An empty bag gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct EmbeddingBag {
    pub pooling: BagPooling,
    pub bags: Bags,
}

/// The operands of a lookup that keeps its indices.
pub(super) fn look_up(rule: &mut Rule, table: &[Dimension], indices: &[Dimension], output: &[Dimension]) {
    rule.input(table).sparse = true;
    rule.input(indices);
    rule.output(output);
    rule.keep(Kept::Input(1), &[0]);
}

fn share_batch(table: &TensorType, indices: &TensorType, count: usize) -> Result<(), ShapeError> {
    check::integers("the indices", indices)?;
    let shared = table.shape.get(..count).is_some_and(|batch| indices.shape.starts_with(batch));
    ensure!(shared, "the first {count} dimensions of {:?} and {:?} must agree", table.shape, indices.shape);
    Ok(())
}

/// Checks indices that each name one element of `table`, by its place along `dimension`.
pub(super) fn element_indices(table: &TensorType, indices: &TensorType, dimension: usize) -> Result<(), ShapeError> {
    check::integers("the indices", indices)?;
    check::size_at(table, dimension)?;
    let fits = |other: usize| other == dimension || indices.shape[other] <= table.shape[other];
    let all_fit = indices.shape.len() == table.shape.len() && (0..table.shape.len()).all(fits);
    ensure!(all_fit, "indices of shape {:?} do not fit a tensor of shape {:?}", indices.shape, table.shape);
    Ok(())
}

impl Family for Gather {
    fn kind(&self) -> &'static str {
        "Gather"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let ([table, indices], at, batch) = (exactly(inputs)?, self.dimension, self.batch_dimensions);
        check::size_at(table, at)?;
        ensure!(batch <= at, "dimension {at} is one of its {batch} batch dimensions");
        share_batch(table, indices, batch)?;
        one(table.dtype, [&table.shape[..at], &indices.shape[batch..], &table.shape[at + 1..]].concat())
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (shape, at, shared) = (&inputs[0].shape, self.dimension, self.batch_dimensions);
        let before = rule.dimensions("batch", &shape[..at], Parallel);
        let rows = rule.dimensions("table rows", &shape[at..=at], LookedUp);
        let columns = rule.dimensions("table columns", &shape[at + 1..], Parallel);
        let indices = rule.dimensions("indices", &inputs[1].shape[shared..], Parallel);
        let [table, output] = [&rows, &indices].map(|middle| [&before[..], middle, &columns].concat());
        look_up(rule, &table, &[&before[..shared], &indices].concat(), &output);
    }
}

impl Family for GatherElements {
    fn kind(&self) -> &'static str {
        "GatherElements"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [table, indices] = exactly(inputs)?;
        element_indices(table, indices, self.dimension)?;
        one(table.dtype, &*indices.shape)
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (at, [a, b]) = (self.dimension, [0, 1].map(|input| replaced(&inputs[input].shape, self.dimension, 1)));
        let (mut table, mut indices) = rule.parallel_where([&a, &b], |index| a[index] == b[index]);
        table[at] = rule.dimension("table rows", inputs[0].shape[at], LookedUp);
        indices[at] = rule.dimension("indices", inputs[1].shape[at], Parallel);
        look_up(rule, &table, &indices, &indices);
    }
}

impl GatherNd {
    /// The first of the table's dimensions that is not indexed.
    pub(super) fn indexed_end(&self, indices: &TensorType) -> usize {
        indices.shape.last().map_or(0, |&length| self.batch_dimensions.saturating_add(length as usize))
    }
}

impl Family for GatherNd {
    fn kind(&self) -> &'static str {
        "GatherND"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [table, indices] = exactly(inputs)?;
        share_batch(table, indices, self.batch_dimensions)?;
        check::rank("the index tensor", indices, self.batch_dimensions + 1..=usize::MAX)?;
        check::rank("the indexed tensor", table, self.indexed_end(indices)..=usize::MAX)?;
        one(
            table.dtype,
            [&indices.shape[..indices.shape.len() - 1], &table.shape[self.indexed_end(indices)..]].concat(),
        )
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (shape, shared, end) = (&inputs[0].shape, self.batch_dimensions, self.indexed_end(inputs[1]));
        let last = inputs[1].shape.len() - 1;
        let batch = rule.dimensions("batch", &shape[..shared], Parallel);
        let rows = rule.dimensions("table rows", &shape[shared..end], LookedUp);
        let columns = rule.dimensions("table columns", &shape[end..], Parallel);
        let picks = [&batch[..], &rule.dimensions("indices", &inputs[1].shape[shared..last], Parallel)].concat();
        let indices = [&picks[..], &rule.dimensions("", &inputs[1].shape[last..], Whole)].concat();
        look_up(rule, &[&batch[..], &rows, &columns].concat(), &indices, &[picks, columns].concat());
    }
}

impl Family for OneHot {
    fn kind(&self) -> &'static str {
        "OneHot"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [indices] = exactly(inputs)?;
        check::rank("the index tensor", indices, self.dimension..=usize::MAX)?;
        let (before, after) = indices.shape.split_at(self.dimension);
        one(self.dtype, [before, &[self.depth], after].concat())
    }

    fn rule(&self, rule: &mut Rule, _: &[&TensorType], outputs: &[&TensorType]) {
        let output = rule.parallel_except(&outputs[0].shape, &[self.dimension], "classes", Parallel);
        rule.input(&without(&output, self.dimension)).detached = true;
        rule.output(&output);
    }
}

impl EmbeddingBag {
    /// Which input the weights are, when there are any.
    pub fn weights_input(&self) -> usize {
        if self.bags == Bags::Fixed { 2 } else { 3 }
    }
}

impl Family for EmbeddingBag {
    fn kind(&self) -> &'static str {
        "EmbeddingBag"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [table, indices] = up_to(inputs, self.weights_input() + usize::from(self.pooling == BagPooling::Sum))?;
        check::floats(&[table])?;
        check::rank("the table", table, 2..=2)?;
        check::integers("the indices", indices)?;
        check::rank("the index tensor", indices, 1..=if self.bags == Bags::Fixed { usize::MAX } else { 1 })?;
        let bags = match self.bags {
            Bags::Fixed => indices.shape[..indices.shape.len() - 1].to_vec(),
            Bags::Offsets { includes_end } => {
                let [_, _, offsets] = up_to(inputs, 4)?;
                check::integers("the offsets", offsets)?;
                check::rank("the offset tensor", offsets, 1..=1)?;
                vec![check::size(i128::from(offsets.shape[0]) - i128::from(includes_end))?]
            }
        };
        let weights = &inputs[self.weights_input()..];
        weights.iter().try_for_each(|weights| check::shaped("the weights", weights, &indices.shape))?;
        one(table.dtype, [&bags, &table.shape[1..]].concat())
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], outputs: &[&TensorType]) {
        let (is_max, last) = (self.pooling == BagPooling::Max, inputs[1].shape.len() - 1);
        let rows = rule.dimension("table rows", inputs[0].shape[0], if is_max { Whole } else { LookedUp });
        let columns = rule.dimension("table columns", inputs[0].shape[1], Parallel);
        let bags = rule.dimensions("bags", &outputs[0].shape[..outputs[0].shape.len() - 1], Parallel);
        // With offsets a bag may lie anywhere, so a device reads all the indices and pools only its own bags.
        let indices = [&bags[..last], &rule.dimensions("bag entries", &inputs[1].shape[last..], Whole)].concat();
        let output = [bags, vec![columns.clone()]].concat();
        rule.input(&[rows, columns]).sparse = true;
        rule.input(&indices);
        rule.output(&output);
        let weights = self.weights_input();
        if self.bags != Bags::Fixed {
            let offsets = rule.dimensions("offsets", &inputs[2].shape, Whole);
            rule.input(&offsets);
        }
        (1..weights).for_each(|input| rule.keep(Kept::Input(input), &[0, weights]));
        if inputs.len() > weights {
            rule.input(&indices);
            rule.keep(Kept::Input(0), &[weights]);
            rule.keep(Kept::Input(weights), &[0]);
        }
        if is_max {
            rule.keep_extra(&output, DType::I64, &[0]);
        }
    }
}
