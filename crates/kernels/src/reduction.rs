//! Reductions, top-k and running sums.

use itertools::{Itertools, izip};
use ndarray::{ArrayD, Axis, Slice};
use shardwise_graph::Combine::{self, Max, Min, Product, Sum};
use shardwise_graph::ops::{CumSum, Reduce, Reduction, TopK};
use shardwise_graph::{DType, Values, map_values};

use crate::arrays::{Floats, along, array, converted, fold, fold_as, reshaped, stretched, sum, swapped, zip, zip3};
use crate::call::{Backward, Call, Gradients, Kernel, Outcome, join};
use crate::number::{Number, indicator, ratio, sign};
use crate::picks::Picks;

/// The logarithm of the sum of exponentials as a shift and what is left, in two rounds. Keeping them apart keeps the
/// precision of a row that a large mask has moved.
pub(crate) fn log_sum_exp(call: &Call, x: &Floats, dimensions: &[usize]) -> Outcome<(Floats, Floats)> {
    let shift = call.round(Max, fold(x, dimensions, Max))?.mapv_into(|max| if max.is_finite() { max } else { 0.0 });
    let rest = call.round(Sum, sum(&(x - &shift).exp(), dimensions))?.ln();
    Ok((shift, rest))
}

/// The derivative of a product by one of its factors, given the product of those that aren't zero and how many are.
pub(crate) fn other_factors(factor: f64, nonzero_product: f64, zeros: f64) -> f64 {
    if zeros == indicator(factor == 0.0) { nonzero_product / nonzero(factor) } else { 0.0 }
}

pub(crate) fn nonzero(factor: f64) -> f64 {
    if factor == 0.0 { 1.0 } else { factor }
}

/// The reduced dimensions stay, with size 1.
fn reduce<T: Number>(op: &Reduce, call: &Call, x: &ArrayD<T>) -> Outcome<Values> {
    let dimensions = &op.dimensions[..];
    let fold = |x: &ArrayD<T>, how| fold_as(x, dimensions, how, call.output_dtypes[0]);
    let floats = || x.mapv(T::to_f64);
    Ok(match op.reduction {
        Reduction::Sum => T::values(fold(x, Sum)),
        Reduction::L1 => T::values(fold(&x.mapv(|x| x.times(T::from_f64(sign(x.to_f64())))), Sum)),
        Reduction::SumSquare => T::values(fold(&x.mapv(|x| x.times(x)), Sum)),
        Reduction::Max => T::values(call.round(Max, fold(x, Max))?),
        Reduction::Min => T::values(call.round(Min, fold(x, Min))?),
        Reduction::Prod => T::values(call.round(Product, fold(x, Product))?),
        Reduction::Mean => Values::Float(sum(&floats(), dimensions) / call.count(dimensions)),
        Reduction::L2 => Values::Float(call.round(Sum, sum(&floats().pow2(), dimensions))?.sqrt()),
        Reduction::LogSum => Values::Float(call.round(Sum, sum(&floats(), dimensions))?.ln()),
        Reduction::LogSumExp => Values::Float(log_sum_exp(call, &floats(), dimensions).map(|(a, b)| a + b)?),
        Reduction::ArgMax { last } => Values::Float(extreme_index(call, x, dimensions[0], Max, last)?),
        Reduction::ArgMin { last } => Values::Float(extreme_index(call, x, dimensions[0], Min, last)?),
    })
}

fn extreme_index<T: Number>(call: &Call, x: &ArrayD<T>, dimension: usize, how: Combine, last: bool) -> Outcome<Floats> {
    let extreme = call.round(how, fold_as(x, &[dimension], how, DType::F64))?;
    let (indices, tie) = (&call.spans(0)[dimension].indices, if last { Max } else { Min });
    let indices = array(&along(x.ndim(), dimension, indices.len()), indices.clone());
    let candidate = |x: T, extreme: T, index| match x.order(&extreme).is_eq() {
        true => index as f64,
        false => f64::identity(tie, DType::F64),
    };
    call.round(tie, fold(&zip3((x, &extreme, &indices), candidate), &[dimension], tie))
}

impl Kernel for Reduce {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let reduced = match call.inputs[0] {
            Values::Float(x) => reduce(self, call, x),
            Values::Int(x) => reduce(self, call, x),
        };
        Ok(vec![map_values!(reduced?, |y| reshaped(&y, &call.output_shape()))])
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let (x, dimensions) = (call.floats(0), &self.dimensions[..]);
        let kept = x.shape().iter().enumerate().map(|(at, &size)| if dimensions.contains(&at) { 1 } else { size });
        let kept = kept.collect_vec();
        let y = reshaped(&backward.y(), &kept);
        let slopes = match self.reduction {
            Reduction::Sum => Floats::ones(x.shape()),
            Reduction::Mean => Floats::ones(x.shape()) / call.count(dimensions),
            Reduction::L1 => x.mapv(sign),
            Reduction::SumSquare => x * 2.0,
            Reduction::Max | Reduction::Min => {
                let is_extreme = zip(&x, &y, |x, y| indicator(x == y));
                &is_extreme / call.backward_round(Sum, sum(&is_extreme, dimensions))?
            }
            Reduction::Prod => {
                let product = call.backward_round(Product, fold(&x.mapv(nonzero), dimensions, Product))?;
                let zeros = call.backward_round(Sum, sum(&x.mapv(|x| indicator(x == 0.0)), dimensions))?;
                zip3((&x, &product, &zeros), other_factors)
            }
            Reduction::L2 => zip(&x, &y, ratio),
            Reduction::LogSum => stretched(&(-y).exp(), x.shape()).to_owned(),
            Reduction::LogSumExp => (x - y).exp(),
            Reduction::ArgMax { .. } | Reduction::ArgMin { .. } => return Ok(Vec::new()),
        };
        Ok(vec![Some(slopes * reshaped(backward.dy(), &kept))])
    }
}

/// The best `k` of each lane along the first dimension, with their indices.
fn best<T: Number>(top: &TopK, values: &ArrayD<T>, indices: &Floats) -> (ArrayD<T>, Floats) {
    let shape = [&[values.shape()[0].min(top.k as usize)], &values.shape()[1..]].concat();
    let (mut best, mut places) = (ArrayD::default(&*shape), Floats::zeros(shape));
    let order = |a: &(&T, &f64), b: &(&T, &f64)| {
        if top.largest { b.0.order(a.0) } else { a.0.order(b.0) }.then(a.1.total_cmp(b.1))
    };
    for (values, indices, best, places) in
        izip!(values.lanes(Axis(0)), indices.lanes(Axis(0)), best.lanes_mut(Axis(0)), places.lanes_mut(Axis(0)))
    {
        for (best, place, (&value, &index)) in izip!(best, places, izip!(values, indices).sorted_by(order)) {
            (*best, *place) = (value, index);
        }
    }
    (best, places)
}

fn top<T: Number>(top: &TopK, call: &Call, x: &ArrayD<T>) -> Outcome<Vec<Values>> {
    let (x, held) = (swapped(x, top.dimension), &call.spans(0)[top.dimension].indices);
    let indices = array(&along(x.ndim(), 0, held.len()), held.iter().map(|&index| index as f64).collect());
    let (values, indices) = best(top, &x, &stretched(&indices, x.shape()).to_owned());
    let [values, indices] = join([values.mapv(T::packed), indices], |how, share| call.round(how, share))?;
    let (values, indices) = best(top, &values.mapv(T::unpacked), &indices);
    Ok(vec![T::values(swapped(&values, top.dimension)), Values::Float(swapped(&indices, top.dimension))])
}

impl Kernel for TopK {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        match call.inputs[0] {
            Values::Float(x) => top(self, call, x),
            Values::Int(x) => top(self, call, x),
        }
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let indices = converted::<i64>(backward.outputs[1]);
        let places = indices.iter().map(|&index| call.spans(0)[self.dimension].local(index as usize)).collect();
        let picks = Picks::elements(call.shape(0), self.dimension, indices.shape(), places);
        Ok(vec![Some(picks.sum_back(backward.dy(), call.shape(0)))])
    }
}

/// Each stretch of the shard starts from the totals of all stretches before it, which shards join in one `round`.
fn running_sums<T: Number>(
    op: CumSum,
    call: &Call,
    x: &ArrayD<T>,
    round: impl FnOnce(Combine, Floats) -> Outcome<Floats>,
) -> Outcome<ArrayD<T>> {
    let (mut sums, held) = (swapped(x, op.dimension), &call.spans(0)[op.dimension].indices);
    let stretches = held.chunk_by(|a, b| a + 1 == *b).scan(0, |end, stretch| {
        *end += stretch.len();
        Some((stretch[0] as f64, Slice::from(*end - stretch.len()..*end)))
    });
    let (starts, stretches): (Vec<_>, Vec<_>) = stretches.unzip();
    let mut totals = Floats::zeros([&[starts.len()], &sums.shape()[1..]].concat());
    for (mut total, &stretch) in izip!(totals.outer_iter_mut(), &stretches) {
        total.assign(
            &sums.slice_axis(Axis(0), stretch).fold_axis(Axis(0), T::default(), |a, &b| a.plus(b)).mapv(T::packed),
        );
    }
    let [all_starts, totals] = join([array(&[starts.len()], starts.clone()), totals], round)?;
    for (start, stretch) in izip!(starts, stretches) {
        let mut own = sums.slice_axis_mut(Axis(0), stretch);
        if op.reverse {
            own.invert_axis(Axis(0));
        }
        for (lane, totals) in izip!(own.lanes_mut(Axis(0)), totals.lanes(Axis(0))) {
            let earlier = izip!(&all_starts, totals)
                .filter(|&(&other, _)| if op.reverse { other > start } else { other < start });
            let carried = earlier.fold(T::default(), |sum, (_, &total)| sum.plus(T::unpacked(total)));
            lane.into_iter().fold(carried, |before, element| {
                let after = before.plus(*element);
                *element = if op.exclusive { before } else { after };
                after
            });
        }
    }
    Ok(swapped(&sums, op.dimension))
}

impl Kernel for CumSum {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        Ok(vec![map_values!(call.inputs[0], |x| running_sums(*self, call, x, |how, share| call.round(how, share))?)])
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let reversed = Self { reverse: !self.reverse, ..*self };
        Ok(vec![Some(running_sums(reversed, call, backward.dy(), |how, share| call.backward_round(how, share))?)])
    }
}
