//! Tells rounding from a wrong result.

use std::fmt;

use itertools::{Itertools, izip};
use ndarray::{Dimension, IxDyn};
use shardwise_graph::{OperatorId, Values};
use shardwise_layout::Layout;

use super::collectives::all_reduce;
use super::shards::{MIXED, Shards, cut, per_rank};
use super::{Machine, Stepped};
use crate::{BufferId, Content, Pass, Role};

/// Summing in another order in f64 moves a number by far less than this share of its tensor's typical size.
const TOLERANCE: f64 = 1e-8;
/// A tensor that is zero in exact arithmetic holds only the rounding errors of others. So its size counts as at least
/// this share of the largest gradient's or, for a value, of one.
const LEAST_SIZE: f64 = 1e-4;

/// How a program departs from its graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The step at which a result came out wrong, or which could not run.
    pub place: String,
    pub cause: String,
    /// The first operator, forward or backward, whose result differs, when that is an earlier step.
    pub origin: Option<String>,
}

impl Difference {
    pub(super) fn describe(&self) -> String {
        format!("{}: {}", self.place, self.cause)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.origin {
            Some(origin) => write!(f, "it first differs at {origin}\nand then at {}", self.describe()),
            None => write!(f, "it first differs at {}", self.describe()),
        }
    }
}

/// The median size of the numbers that are finite and not zero, which a few huge ones, as in a mask, do not move.
pub(super) fn typical(values: &Values) -> f64 {
    let Values::Float(array) = values else { return 0.0 };
    let mut sizes = array.iter().filter(|x| x.is_normal()).map(|x| x.abs()).collect_vec();
    let middle = sizes.len().saturating_sub(1) / 2;
    if sizes.is_empty() { 0.0 } else { *sizes.select_nth_unstable_by(middle, f64::total_cmp).1 }
}

fn error(got: f64, due: f64, size: f64) -> f64 {
    match (got - due).abs() / (size + due.abs()) {
        _ if got == due || (got.is_nan() && due.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// The largest error, or the first element whose error is no rounding.
fn largest_error(got: &Values, due: &Values, size: f64) -> Stepped<f64> {
    let wrong = |at: usize, got: &dyn fmt::Debug, number: &dyn fmt::Debug| {
        let index = ndarray::indices(due.shape()).into_iter().nth(at).unwrap_or_else(|| IxDyn(&[]));
        format!("{got:?} in place of {number:?} at {:?} of its shard", index.slice())
    };
    match (got, due) {
        _ if got.shape() != due.shape() => Err(format!("the shape {:?} in place of {:?}", got.shape(), due.shape())),
        (Values::Float(got), Values::Float(due)) => izip!(0.., got, due).try_fold(0.0, |largest, (at, got, due)| {
            let error = error(*got, *due, size);
            if error <= TOLERANCE { Ok(error.max(largest)) } else { Err(wrong(at, got, due)) }
        }),
        (Values::Int(got), Values::Int(due)) => izip!(0.., got, due)
            .find(|(_, got, due)| got != due)
            .map_or(Ok(0.0), |(at, got, due)| Err(wrong(at, got, due))),
        _ => Err(MIXED.to_owned()),
    }
}

impl Machine<'_> {
    /// Every device must have its own shard of `whole`, and no mere term of it.
    pub(super) fn compare(&mut self, shards: &Shards, layout: &Layout, content: Content, whole: &Values) -> Stepped {
        let (tensor, scale) = match content {
            Content::Value(tensor) => (tensor, 1.0),
            Content::Gradient(tensor) => (tensor, self.reference.gradient_scale),
            _ => return Ok(()),
        };
        let (shape, mesh) = (&self.flow.shapes[tensor], &self.program.mesh);
        let size = typical(whole).max(LEAST_SIZE * scale);
        let ranges = |rank: usize| shape.ranges(layout, mesh, rank as u64);
        let error = |rank| {
            let blame = |cause| format!("in {}, device {rank} has {cause}", content.describe(self.flow.graph));
            largest_error(&shards[rank], &cut(whole, shape, &ranges(rank)), size).map_err(blame)
        };
        let errors = per_rank(mesh, |rank| (shards.identity(rank), ranges(rank)), error)?;
        self.run.largest_error = errors.into_iter().fold(self.run.largest_error, f64::max);
        Ok(())
    }

    /// Compares a device's gradient of its block of a placed table.
    pub(super) fn compare_block(&mut self, device: usize, got: &Values, due: &Values, content: Content) -> Stepped {
        let blame = |cause| format!("in {}, device {device} has {cause}", content.describe(self.flow.graph));
        let size = typical(due).max(LEAST_SIZE * self.reference.gradient_scale);
        self.run.largest_error = self.run.largest_error.max(largest_error(got, due, size).map_err(blame)?);
        Ok(())
    }

    /// Compares what a call wrote, once its partial sums are finished.
    pub(super) fn compare_call(&mut self, operator: OperatorId, pass: Pass, written: &[BufferId]) -> Stepped {
        let reference = self.reference;
        let due = match pass {
            Pass::Forward => self.flow.graph.operators[operator]
                .outputs
                .iter()
                .map(|&it| Some(reference.value(it).clone()))
                .collect(),
            // A view is undone for one consumer's term at a time.
            Pass::Backward if self.flow.roles[operator] == Role::View => Vec::new(),
            Pass::Backward => {
                let terms =
                    izip!(reference.terms(operator).map_err(|error| error.0)?, &self.flow.node(operator).inputs);
                terms.filter(|(_, input)| input.gradient).map(|(term, _)| term).collect()
            }
        };
        for (&id, due) in izip!(written, due).filter_map(|(id, due)| Some((id, due?))) {
            let (buffer, mesh) = (&self.program.buffers[id], &self.program.mesh);
            if matches!(buffer.content, Content::Internal(_)) {
                continue;
            }
            let summed = all_reduce(self.read(id)?, buffer.layout.partial_axes(), mesh, buffer.dtype)?;
            self.compare(&summed, &buffer.layout, buffer.content, &due)?;
        }
        Ok(())
    }
}
