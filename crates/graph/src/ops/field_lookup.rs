//! A lookup in a table of several fields, in which every index is known to name a row of its own field.

use serde::Serialize;

use super::check::{self, ensure, exactly};
use super::lookup::look_up;
use super::{Family, Gather, Inferred};
use crate::FactorKind::{Parallel, Whole};
use crate::builder::nested;
use crate::{Rule, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Field {
    pub rows: u64,
    /// The index that names its first row.
    pub first_id: u64,
}

/// Inputs: `table`, `indices`. Along `dimension` the table has each field's rows in turn, padded to those of the
/// longest. The last dimension of the indices has an equal stretch for each field. So cutting by field needs no mask
/// and no sum.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FieldLookup {
    pub dimension: usize,
    pub fields: Vec<Field>,
}

impl FieldLookup {
    /// The rows that the table has for each field, padding included.
    pub fn padded_rows(&self) -> u64 {
        self.fields.iter().map(|field| field.rows).max().unwrap_or(0)
    }
}

impl Family for FieldLookup {
    fn kind(&self) -> &'static str {
        "FieldLookup"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let ([table, indices], count) = (exactly(inputs)?, self.fields.len() as u64);
        let (rows, padded) = (check::size_at(table, self.dimension)?, self.padded_rows());
        ensure!(padded > 0, "it needs a field with rows");
        ensure!(count.checked_mul(padded) == Some(rows), "{count} fields of {padded} rows are not the table's {rows}");
        let divides = indices.shape.last().is_some_and(|last| last.is_multiple_of(count));
        ensure!(divides, "the last dimension of the indices {:?} does not divide into {count} fields", indices.shape);
        Gather { dimension: self.dimension, batch_dimensions: 0 }.infer(inputs)
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (shape, at, count) = (&inputs[0].shape, self.dimension, self.fields.len() as u64);
        let (last, outer) = inputs[1].shape.split_last().expect("the indices have a dimension");
        let before = rule.dimensions("batch", &shape[..at], Parallel);
        let fields = rule.dimension("fields", count, Parallel);
        let rows = vec![nested(&fields, &rule.dimension("table rows", self.padded_rows(), Whole))];
        let columns = rule.dimensions("table columns", &shape[at + 1..], Parallel);
        let mut indices = rule.dimensions("indices", outer, Parallel);
        indices.push(nested(&fields, &rule.dimension("indices of a field", last / count, Whole)));
        let [table, output] = [&rows, &indices].map(|middle| [&before[..], middle, &columns].concat());
        look_up(rule, &table, &indices, &output);
    }
}
