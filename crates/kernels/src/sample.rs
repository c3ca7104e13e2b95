//! Seeded values for a graph's inputs and for the weights and constants that its file lacks.
//!
//! What an operator needs of an input, such as ids within its table, is carried back to the tensors that it comes from.

use std::sync::Arc;

use itertools::{Itertools, izip};
use ndarray::{ArrayD, Dimension};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardwise_graph::ops::{Bags, Binary, CrossEntropy, Nll, Unary};
use shardwise_graph::{DType, Graph, Op, Operator, Source, Tensor, TensorId, Values};

use crate::number::conform;

/// The share of a mask that is ones.
const UNMASKED: f64 = 0.85;

/// What a tensor's numbers must be.
#[derive(Clone, Copy)]
struct Domain {
    /// Integers from zero up to but not including this.
    below: Option<u64>,
    /// A label that some positions have in place of a class.
    ignored: Option<i64>,
    /// Integers that ascend from zero.
    ascending: bool,
    positive: bool,
}

impl Domain {
    const ANY: Self = Self { below: None, ignored: None, ascending: false, positive: false };
    const POSITIVE: Self = Self { positive: true, ..Self::ANY };

    fn below(size: u64) -> Self {
        Self { below: Some(size), ..Self::ANY }
    }

    /// Ids that are also labels are never ignored, since a table has no such row.
    fn and(self, other: Self) -> Self {
        let bounded = || [self, other].into_iter().filter(|own| own.below.is_some());
        Self {
            below: bounded().filter_map(|own| own.below).min(),
            ignored: bounded().map(|own| own.ignored).all_equal_value().ok().flatten(),
            ascending: self.ascending || other.ascending,
            positive: self.positive || other.positive,
        }
    }
}

/// The value of every tensor that is not computed, in the graph's order: its own if it has one, and otherwise drawn.
pub fn sample(graph: &Graph, seed: u64) -> Vec<Option<Arc<Values>>> {
    let mut domains = vec![Domain::ANY; graph.tensors.len()];
    for operator in graph.operators.iter().rev() {
        let result = operator.outputs.iter().map(|output| domains[output.index()]).collect_vec();
        for (at, input) in operator.inputs.iter().enumerate() {
            domains[input.index()] = domains[input.index()].and(needs(graph, operator, at, &result));
        }
    }
    let mut rng = SmallRng::seed_from_u64(seed);
    let value = |(tensor, domain): (&Tensor, Domain)| match tensor.source {
        Source::Computed => None,
        _ => Some(tensor.values.clone().unwrap_or_else(|| Arc::new(draw(tensor, domain, &mut rng)))),
    };
    izip!(&graph.tensors, domains).map(value).collect()
}

/// What an operator needs of one input, for its outputs to lie in `results`.
fn needs(graph: &Graph, operator: &Operator, at: usize, results: &[Domain]) -> Domain {
    let (types, result) = (graph.types(&operator.inputs), results.first().copied().unwrap_or(Domain::ANY));
    let size = |dimension: usize| Domain::below(types[0].shape[dimension]);
    let indexed = |first: usize| (first..first + types[1].shape[types[1].shape.len() - 1] as usize).map(size);
    match (&operator.op, at) {
        (Op::Gather(op), 1) => size(op.dimension),
        (Op::GatherElements(op), 1) => size(op.dimension),
        (Op::ScatterElements(op), 1) => size(op.dimension),
        (Op::GatherNd(op), 1) => indexed(op.batch_dimensions).fold(Domain::ANY, Domain::and),
        (Op::ScatterNd(_), 1) => indexed(0).fold(Domain::ANY, Domain::and),
        (Op::EmbeddingBag(_), 1) | (Op::RoiAlign(_) | Op::CropAndResize(_), 2) => size(0),
        (Op::EmbeddingBag(op), 2) if op.bags != Bags::Fixed => {
            Domain { ascending: true, ..Domain::below(types[1].elements() + 1) }
        }
        (Op::GroupedMatMul(_) | Op::Experts(_), 1) => Domain::below(types[types.len() - 1].shape[0]),
        (Op::Segment(op), 1) => Domain::below(op.segments),
        (Op::OneHot(op), 0) => Domain::below(op.depth),
        (&Op::CrossEntropy(CrossEntropy { class_dimension, ignore_index }), 1)
        | (&Op::Nll(Nll { class_dimension, ignore_index }), 1) => {
            Domain { ignored: ignore_index, positive: types[1].dtype.is_float(), ..size(class_dimension) }
        }
        (Op::Unary(Unary::Log | Unary::Sqrt | Unary::Rsqrt), _)
        | (Op::BatchNorm(_), 4)
        | (Op::RoiAlign(_) | Op::CropAndResize(_), 1) => Domain::POSITIVE,
        (Op::Binary(Binary::Div | Binary::FloorDiv | Binary::Mod | Binary::FMod), 1) => Domain::POSITIVE,
        // Ids that are hashed into a table.
        (Op::Binary(Binary::Mod | Binary::FMod), _) => {
            result.below.map_or(Domain::ANY, |rows| Domain::below(rows.saturating_mul(4)))
        }
        (Op::Binary(function @ (Binary::Add | Binary::Mul)), _) => {
            let other = largest(graph, operator.inputs[1 - at]);
            let below = result.below.map(|below| match (function, other) {
                (Binary::Add, Some(offset)) => below.saturating_sub(offset),
                (Binary::Add, None) => below / 2,
                (_, factor) => below / factor.unwrap_or(1).max(1),
            });
            Domain { below, positive: result.positive, ..Domain::ANY }
        }
        (Op::Where(_), 1 | 2)
        | (Op::Concat(_) | Op::Binary(Binary::Min | Binary::Max), _)
        | (Op::Unary(Unary::Identity | Unary::Detach | Unary::Clip { .. }) | Op::Cast(_) | Op::Unique(_), 0)
        | (
            Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Tile(_) | Op::Slice(_) | Op::Pad(_) | Op::Roll(_),
            0,
        )
        | (Op::Gather(_) | Op::GatherElements(_) | Op::GatherNd(_), 0) => result,
        (Op::Split(_), _) => results.iter().copied().fold(Domain::ANY, Domain::and),
        _ => Domain::ANY,
    }
}

/// Of integers that the file holds.
fn largest(graph: &Graph, tensor: TensorId) -> Option<u64> {
    Some(graph.tensors[tensor].values.as_ref()?.ints()?.iter().copied().max()?.max(0) as u64)
}

fn draw(tensor: &Tensor, domain: Domain, rng: &mut SmallRng) -> Values {
    let (dtype, shape) = (tensor.ty.dtype, tensor.ty.shape.iter().map(|&size| size as usize).collect_vec());
    // Floats that are cast to ids are drawn as ids.
    if dtype.is_float() && (domain.below.is_none() || domain.positive) {
        // A weight keeps the size of what it multiplies, taking the longer of its ends for its outputs.
        let ends = shape.first().max(shape.last()).filter(|_| matches!(tensor.source, Source::Parameter { .. }));
        let scale = ends.map_or(1.0, |&outputs| (3.0 * outputs as f64 / tensor.ty.elements().max(1) as f64).sqrt());
        let number = || if domain.positive { rng.random_range(0.25..1.0) } else { scale * rng.random_range(-1.0..1.0) };
        return Values::Float(ArrayD::from_shape_simple_fn(shape, number));
    }
    let is_mask = dtype == DType::Bool || (domain.below.is_none() && tensor.name.to_lowercase().contains("mask"));
    let fits = 1 << (8 * dtype.bytes() - 1).min(24);
    let (low, high) = (i64::from(domain.positive), domain.below.unwrap_or(10).min(fits) as i64);
    let rows = shape.first().copied().unwrap_or(1) as f64;
    let mut numbers = ArrayD::from_shape_fn(shape, |index| match (index.slice(), domain.ignored) {
        // A row that is all masked has no softmax.
        (index, _) if is_mask => i64::from(index.last().is_none_or(|&column| column == 0) || rng.random_bool(UNMASKED)),
        // Later rows lose more labels, so that devices count differently.
        (&[row, ..], Some(ignored)) if rng.random_bool(0.7 * row as f64 / rows) => ignored,
        _ => rng.random_range(low..high.max(low + 1)),
    });
    if domain.ascending {
        let offsets = numbers.as_slice_mut().expect("a new array is contiguous");
        offsets.sort_unstable();
        offsets.iter_mut().take(1).for_each(|first| *first = 0);
    }
    conform(Values::Int(numbers), dtype)
}
