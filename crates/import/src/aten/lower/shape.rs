//! Operators that join, repeat or move their input in a copy.

use itertools::Itertools;
use shardwise_graph::{
    DType, Op, TensorId,
    ops::{Binary, Concat, Fill, Pad, PadMode, Roll, Slice, SliceRange, Split, Tile, Unary},
};

use super::{Lowering, view};
use crate::{
    aten::{
        call::{Call, Outcome, Value, dimension, given, only_if},
        memory::replace_slice,
    },
    builder::Builder,
};

pub fn find(kind: &str) -> Option<Lowering> {
    Some(match kind {
        "cat" | "concat" | "concatenate" => |call| {
            let (dimension, mut pieces) = pieces(call)?;
            // An empty vector may stand beside tensors of any rank.
            pieces.retain(|&piece| call.builder.shape(piece) != [0]);
            call.op(Concat { dimension }, &pieces)
        },
        "stack" => |call| {
            let ((dimension, pieces), mut shape) = (pieces(call)?, call.output_shape());
            shape[dimension] = 1;
            let pieces: Vec<_> = pieces.into_iter().map(|piece| call.builder.reshape(piece, &*shape)).try_collect()?;
            call.op(Concat { dimension }, &pieces)
        },
        "copy" => |call| {
            let source = call.operand(1)?;
            let shape = call.builder.shape(source).iter().copied().skip_while(|&size| size == 1).collect_vec();
            let source = call.builder.reshape(source, shape)?;
            Ok(call.builder.expand(source, call.output_shape())?)
        },
        "slice_scatter" => |call| {
            let (x, at, range, part) = (call.x()?, call.dim(0)?, view::range(call)?, call.operand(1)?);
            Ok(replace_slice(call.builder, x, at, range, part)?)
        },
        "select_scatter" => |call| {
            let (x, at, mut shape) = (call.x()?, call.dim(0)?, call.shape()?);
            let start = dimension(call.int("index", 0), shape[at] as usize)? as u64;
            shape[at] = 1;
            let part = call.operand(1)?;
            let part = call.builder.reshape(part, shape)?;
            Ok(replace_slice(call.builder, x, at, SliceRange { start, step: 1, length: 1 }, part)?)
        },
        "repeat" | "tile" => |call| {
            let (from, to) = (call.shape()?, call.output_shape());
            let from = [vec![1; to.len().saturating_sub(from.len())], from].concat();
            let repeats = given(to.iter().zip(&from).map(|(to, &from)| to.checked_div(from)).collect())?;
            let x = call.builder.reshape(call.x()?, from)?;
            call.op(Tile { repeats }, &[x])
        },
        "repeat_interleave" => |call| {
            let (at, count, mut shape) = (call.dim(i64::MAX)?, given(call.at(1)?.int())?, call.shape()?);
            shape.insert(at + 1, 1);
            let single = call.builder.reshape(call.x()?, &*shape)?;
            shape[at + 1] = count as u64;
            let repeated = call.builder.expand(single, shape)?;
            Ok(call.builder.reshape(repeated, call.output_shape())?)
        },
        "pad" | "constant_pad_nd" => pad,
        "roll" => |call| {
            let (dimensions, mut shifts) = (call.dimensions("dims")?, vec![0; call.shape()?.len()]);
            only_if(!dimensions.is_empty())?;
            dimensions
                .into_iter()
                .zip(call.ints("shifts"))
                .for_each(|(at, shift)| shifts[at] = shift.wrapping_add(shifts[at]));
            call.on_x(Roll { shifts })
        },
        "flip" => |call| {
            let flipped = call.dimensions("dims")?;
            let range = |(at, length): (usize, u64)| match flipped.contains(&at) {
                true => SliceRange { start: length.saturating_sub(1), step: -1, length },
                false => SliceRange::all(length),
            };
            call.on_x(Slice { ranges: call.shape()?.into_iter().enumerate().map(range).collect() })
        },
        "glu" => |call| {
            let dimension = call.dim(-1)?;
            let split = Split { dimension, sizes: vec![call.output_size(dimension)?; 2] };
            let halves = call.builder.apply(split, &[call.x()?])?;
            let gate = call.op(Unary::Sigmoid, &halves[1..])?;
            call.op(Binary::Mul, &[halves[0], gate])
        },
        "diff" => difference,
        _ => return None,
    })
}

type Outputs = Outcome<Vec<TensorId>>;

/// Those that have an output for each input.
pub fn find_several(kind: &str) -> Option<fn(&mut Call) -> Outputs> {
    Some(match kind {
        "broadcast_tensors" => |call| spread(call, |_, _, tensor| Ok(tensor)),
        "meshgrid" => |call| {
            let (rank, swaps) = (call.types.len(), call.text("indexing") == Some("xy"));
            let dimension = |at| if swaps && at < 2 && rank > 1 { 1 - at } else { at };
            spread(call, |builder, at, vector| Ok(builder.along(vector, dimension(at), rank)?))
        },
        _ => return None,
    })
}

/// Each of the tensors, once `placed`, in the shape of the outputs.
fn spread(call: &mut Call, placed: impl Fn(&mut Builder, usize, TensorId) -> Outcome) -> Outcome<Vec<TensorId>> {
    let (tensors, shape) = (call.list("tensors").to_vec(), call.output_shape());
    let spread = |(at, tensor): (usize, &Value)| {
        let tensor = placed(call.builder, at, given(tensor.tensor())?)?;
        Ok(call.builder.expand(tensor, &*shape)?)
    };
    tensors.iter().enumerate().map(spread).collect()
}

/// The dimension of the output along which they are joined, and the pieces.
fn pieces(call: &mut Call) -> Outcome<(usize, Vec<TensorId>)> {
    let (pieces, dtype) = (call.list("tensors").to_vec(), call.dtype());
    let pieces = pieces.iter().map(|piece| call.typed(piece, dtype)).try_collect()?;
    Ok((dimension(call.int("dim", 0), call.output_shape().len())?, pieces))
}

fn pad(call: &mut Call) -> Outcome {
    let mode = match call.text("mode").unwrap_or("constant") {
        "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Edge,
        "circular" => PadMode::Wrap,
        _ => PadMode::Constant(call.number("value", 0.0)?),
    };
    let mut pads = vec![[0, 0]; call.shape()?.len()];
    pads.iter_mut().rev().zip(call.ints("pad").as_chunks().0).for_each(|(pads, given)| *pads = *given);
    call.on_x(Pad { pads, mode })
}

fn difference(call: &mut Call) -> Outcome {
    let (x, dimension, [before, after]) = (call.x()?, call.dim(-1)?, ["prepend", "append"].map(|it| call.optional(it)));
    only_if(call.int("n", 1) == 1 && call.dtype() != DType::Bool)?;
    let (shape, length) = (call.shape()?, call.output_size(dimension)?);
    // This is how Hugging Face looks for packed sequences, even in positions that it has just counted out.
    let is_count = dimension + 1 == shape.len() && call.builder.counts(x, shape[dimension]) && after.is_none();
    if is_count && before.is_none_or(|before| precedes(call.builder, before, x)) {
        return call.op(Fill { value: 1.0, ty: call.types[0].clone() }, &[]);
    }
    let all = call.op(Concat { dimension }, &[before, Some(x), after].into_iter().flatten().collect_vec())?;
    let ends = [call.builder.narrow(all, dimension, 1, length)?, call.builder.narrow(all, dimension, 0, length)?];
    call.op(Binary::Sub, &ends)
}

/// Whether `before` is a column that holds one less than the first of `positions`, which count from zero.
fn precedes(builder: &Builder, before: TensorId, positions: TensorId) -> bool {
    let first = builder.with_number(before, Binary::Sub).filter(|&(_, number)| number == 1.0);
    let is_first = |(first, _)| match builder.producer(first) {
        Some((Op::Slice(slice), inputs)) => {
            inputs == [positions] && slice.ranges.last().is_some_and(|it| it.start == 0)
        }
        _ => false,
    };
    builder.shape(before).ends_with(&[1]) && (builder.uniform(before) == Some(-1.0) || first.is_some_and(is_first))
}
