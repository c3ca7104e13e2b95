//! Operators that only move elements.

use itertools::{Itertools, izip};
use ndarray::{ArrayD, Axis};
use shardwise_graph::ops::{Concat, Expand, Pad, PadMode, Reshape, Roll, Slice, Split, Tile, Transpose};
use shardwise_graph::{Values, map_values};

use crate::arrays::{reshaped, stretched, strides};
use crate::call::{Backward, Call, Gradients, Kernel, Outcome, one};
use crate::number::Number;
use crate::picks::{Picking, Picks};

/// The picks of an operator that says, for each index of each whole output dimension, which input index it comes from.
fn remapped(call: &Call, source: impl Fn(usize, i64) -> Option<i64>) -> Outcome<Picks> {
    let indices = izip!(call.spans(0), call.output_spans()).enumerate().map(|(dimension, (from, to))| {
        to.indices.iter().map(|&index| from.local(source(dimension, index as i64)? as usize)).collect()
    });
    Ok(Picks::separable(call.shape(0), indices.collect()))
}

/// An index folded into `0..size` by mirrors. They stand on the end elements, or half an element beyond them.
pub(crate) fn reflected(index: i64, size: i64, repeats_ends: bool) -> i64 {
    let beyond = i64::from(repeats_ends);
    let period = (2 * (size - 1 + beyond)).max(1);
    let index = index.rem_euclid(period);
    index.min(period - beyond - index)
}

impl Kernel for Reshape {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        Ok(vec![map_values!(call.inputs[0], |x| reshaped(x, &call.output_shape()))])
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        Ok(vec![Some(reshaped(backward.dy(), call.shape(0)))])
    }
}

impl Kernel for Expand {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        Ok(vec![map_values!(call.inputs[0], |x| stretched(x, &call.output_shape()).to_owned())])
    }

    fn backward(&self, _: &Call, backward: &Backward) -> Outcome<Gradients> {
        Ok(vec![Some(backward.dy().clone())])
    }
}

impl Picking for Transpose {
    fn picks(&self, call: &Call) -> Outcome<Picks> {
        let strides = strides(call.shape(0));
        Ok(Picks::strided(call.output_shape(), &self.permutation.iter().map(|&from| strides[from]).collect_vec()))
    }
}

impl Picking for Tile {
    fn picks(&self, call: &Call) -> Outcome<Picks> {
        remapped(call, |dimension, index| Some(index % call.spans(0)[dimension].size as i64))
    }
}

impl Picking for Slice {
    fn picks(&self, call: &Call) -> Outcome<Picks> {
        remapped(call, |dimension, index| {
            Some(self.ranges[dimension].start as i64 + index * self.ranges[dimension].step)
        })
    }
}

impl Picking for Roll {
    fn picks(&self, call: &Call) -> Outcome<Picks> {
        remapped(call, |dimension, index| {
            let size = call.spans(0)[dimension].size as i64;
            Some((index - self.shifts[dimension] % size).rem_euclid(size))
        })
    }
}

impl Picking for Pad {
    fn picks(&self, call: &Call) -> Outcome<Picks> {
        remapped(call, |dimension, index| {
            // Cropping comes first, so padding repeats only what is left.
            let [before, after] = self.pads[dimension];
            let size = call.spans(0)[dimension].size as i64 + before.min(0) + after.min(0);
            let index = index - before.max(0);
            let inside = match self.mode {
                PadMode::Constant(_) => (0..size).contains(&index).then_some(index)?,
                PadMode::Reflect => reflected(index, size, false),
                PadMode::Edge => index.clamp(0, size - 1),
                PadMode::Wrap => index.rem_euclid(size),
            };
            Some(inside - before.min(0))
        })
    }

    fn outside(&self) -> f64 {
        if let PadMode::Constant(value) = self.mode { value } else { 0.0 }
    }
}

fn joined<T: Clone>(pieces: &[ArrayD<T>], dimension: usize) -> ArrayD<T> {
    let views = pieces.iter().map(|piece| piece.view()).collect_vec();
    ndarray::concatenate(Axis(dimension), &views).expect("inference checked that the pieces fit")
}

/// The picks of consecutive pieces of a tensor of this shape.
fn pieces(shape: &[usize], dimension: usize, sizes: impl Iterator<Item = usize>) -> impl Iterator<Item = Picks> {
    sizes.scan(0, move |end, size| {
        *end += size;
        Some(Picks::along(shape, dimension, (*end - size..*end).map(Some).collect()))
    })
}

fn concat<T: Number>(call: &Call, dimension: usize) -> Outcome<Vec<Values>> {
    one(joined(&(0..call.inputs.len()).map(|input| call.array::<T>(input)).collect_vec(), dimension))
}

impl Kernel for Concat {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let concat = if call.output_dtypes[0].is_float() { concat::<f64> } else { concat::<i64> };
        concat(call, self.dimension)
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let (dy, sizes) = (backward.dy(), (0..call.inputs.len()).map(|input| call.shape(input)[self.dimension]));
        Ok(pieces(dy.shape(), self.dimension, sizes).map(|piece| Some(piece.gather(dy, 0.0))).collect())
    }
}

impl Kernel for Split {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let sizes = call.shard.outputs.iter().map(|piece| piece.shape()[self.dimension]);
        let pieces = pieces(call.shape(0), self.dimension, sizes);
        Ok(pieces.map(|piece| map_values!(call.inputs[0], |x| piece.gather(x, 0.0))).collect())
    }

    fn backward(&self, _: &Call, backward: &Backward) -> Outcome<Gradients> {
        Ok(vec![Some(joined(&backward.gradients, self.dimension))])
    }
}
