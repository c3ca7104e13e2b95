//! Scatters, as lookups run backwards.

use std::ops::Range;

use itertools::Itertools;
use ndarray::ArrayD;
use shardwise_graph::ops::{GatherElements, GatherNd, ScatterElements, ScatterNd, Segment, SegmentReduction, Update};
use shardwise_graph::{Combine, Values, map_values};

use crate::arrays::{Floats, array, product, zip, zip3};
use crate::call::{Backward, Call, Gradients, Kernel, Outcome};
use crate::number::{Number, indicator, ratio};
use crate::picks::{Picking, Picks, outer_sum, steps};
use crate::reduction::{nonzero, other_factors};

/// Where a shard's updates go. Shards of the updates merge what each would write in rounds of statistics.
struct Scatter<'a> {
    update: Update,
    targets: Picks,
    call: &'a Call<'a>,
    /// The dimensions of the indices that list the updates.
    listed: Range<usize>,
}

impl Scatter<'_> {
    /// How updates to one element merge, unless the last wins.
    fn how(&self) -> Option<Combine> {
        match self.update {
            Update::Replace => None,
            Update::Add => Some(Combine::Sum),
            Update::Mul => Some(Combine::Product),
            Update::Min => Some(Combine::Min),
            Update::Max => Some(Combine::Max),
        }
    }

    /// The shard's updates to each element of the data, merged.
    fn merged<T: Number>(&self, how: Combine, updates: &ArrayD<T>) -> ArrayD<T> {
        let none = ArrayD::from_elem(self.call.shape(0), T::identity(how, self.call.output_dtypes[0]));
        self.targets.scatter(&none, updates, |a, b| a.combined(how, b))
    }

    fn at_targets(&self, values: &Floats) -> Floats {
        self.targets.gather(values, 0.0)
    }

    /// One for each element that is replaced, and for each update that is the last to its element.
    fn replacements(&self, round: impl FnOnce(Combine, Floats) -> Outcome<Floats>) -> Outcome<(Floats, Floats)> {
        let numbers = self.call.shard.inputs[2].positions().into_iter().map(|position| position as f64 + 1.0);
        let numbers = array(self.call.shape(2), numbers.collect());
        let last = round(Combine::Max, self.targets.scatter(&Floats::zeros(self.call.shape(0)), &numbers, f64::max))?;
        Ok((last.mapv(|number| indicator(number > 0.0)), equal(&self.at_targets(&last), &numbers)))
    }

    fn updated<T: Number>(&self, data: &ArrayD<T>) -> Outcome<ArrayD<T>> {
        let (call, updates) = (self.call, self.call.array::<T>(2));
        let Some(how) = self.how() else {
            let (is_replaced, is_last) = self.replacements(|how, share| call.round(how, share))?;
            let winners = zip(&updates, &is_last, |update, is_last| if is_last == 0.0 { T::default() } else { update });
            let written = call.round(Combine::Sum, self.merged(Combine::Sum, &winners))?;
            return Ok(zip3(
                (data, &written, &is_replaced),
                |old, new, is_replaced| if is_replaced == 0.0 { old } else { new },
            ));
        };
        // A sum needs no round: its shards give partial results.
        let merged = self.merged(how, &updates);
        let merged = if how == Combine::Sum { merged } else { call.round(how, merged)? };
        Ok(zip(data, &merged, |old, new| old.combined(how, new)))
    }

    fn gradients(&self, dy: &Floats) -> Outcome<Gradients> {
        let (call, data, updates) = (self.call, self.call.floats(0), self.call.floats(2));
        let of_all = |how, updates: &Floats| call.backward_round(how, self.merged(how, updates));
        let (data_slopes, update_slopes) = match self.how() {
            Some(Combine::Sum) => return Ok(vec![Some(dy.clone()), None, Some(self.at_targets(dy))]),
            None => {
                let (is_replaced, is_last) = self.replacements(|how, share| call.backward_round(how, share))?;
                (1.0 - is_replaced, is_last)
            }
            Some(how @ Combine::Product) => {
                let is_zero = |x| indicator(x == 0.0);
                let product = of_all(how, &updates.mapv(nonzero))? * data.mapv(nonzero);
                let zeros = of_all(Combine::Sum, &updates.mapv(is_zero))? + data.mapv(is_zero);
                let of_updates = zip3((&updates, &self.at_targets(&product), &self.at_targets(&zeros)), other_factors);
                (zip3((&data, &product, &zeros), other_factors), of_updates)
            }
            Some(extreme) => {
                let y = zip(&data, &of_all(extreme, &updates)?, |old, new| old.combined(extreme, new));
                let (data_won, update_won) = (equal(&data, &y), equal(&updates, &self.at_targets(&y)));
                let ties = of_all(Combine::Sum, &update_won)? + &data_won;
                (zip(&data_won, &ties, ratio), zip(&update_won, &self.at_targets(&ties), ratio))
            }
        };
        // Every shard of the updates knows all of the data's gradient, so only the first gives it.
        let is_first = call.spans(1)[self.listed.clone()].iter().all(|span| span.size == 0 || span.local(0).is_some());
        let of_data = if is_first { data_slopes * dy } else { Floats::zeros(dy.shape()) };
        Ok(vec![Some(of_data), None, Some(update_slopes * self.at_targets(dy))])
    }
}

fn equal(a: &Floats, b: &Floats) -> Floats {
    zip(a, b, |a, b| indicator(a == b))
}

fn by_element<'a>(op: &ScatterElements, call: &'a Call) -> Outcome<Scatter<'a>> {
    let ScatterElements { dimension, update } = *op;
    Ok(Scatter { update, targets: GatherElements { dimension }.picks(call)?, call, listed: dimension..dimension + 1 })
}

fn by_index<'a>(op: &ScatterNd, call: &'a Call) -> Outcome<Scatter<'a>> {
    let targets = GatherNd { batch_dimensions: 0 }.picks(call)?;
    Ok(Scatter { update: op.update, targets, call, listed: 0..call.shape(1).len() - 1 })
}

macro_rules! scatter_kernels {
    ($($op:ty: $scatter:ident),*) => {$(
        impl Kernel for $op {
            fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
                Ok(vec![map_values!(call.inputs[0], |data| $scatter(self, call)?.updated(data)?)])
            }

            fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
                $scatter(self, call)?.gradients(backward.dy())
            }
        }
    )*};
}

scatter_kernels!(ScatterElements: by_element, ScatterNd: by_index);

/// Where each element of the data goes in the output.
fn segment_targets(call: &Call) -> Outcome<Picks> {
    let (segments, columns) = (&call.output_spans()[0], product(&call.output_shape()[1..]));
    let start = |&id: &i64| if id < 0 { Ok(None) } else { segments.locate(id).map(|row| Some(row? * columns)) };
    let starts = call.ints(1).iter().map(start).try_collect()?;
    Ok(Picks { shape: call.shape(0).to_vec(), sources: outer_sum([starts, steps(columns, 1)]) })
}

fn segments<T: Number>(how: Combine, call: &Call, data: &ArrayD<T>) -> Outcome<ArrayD<T>> {
    let empty = ArrayD::from_elem(call.output_shape(), T::identity(how, call.output_dtypes[0]));
    let share = segment_targets(call)?.scatter(&empty, data, |a, b| a.combined(how, b));
    if how == Combine::Sum { Ok(share) } else { call.round(how, share) }
}

impl Kernel for Segment {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let how = match self.reduction {
            SegmentReduction::Sum => Combine::Sum,
            SegmentReduction::Min => Combine::Min,
            SegmentReduction::Max => Combine::Max,
        };
        Ok(vec![map_values!(call.inputs[0], |data| segments(how, call, data)?)])
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let (targets, dy) = (segment_targets(call)?, backward.dy());
        if self.reduction == SegmentReduction::Sum {
            return Ok(vec![Some(targets.gather(dy, 0.0))]);
        }
        let won = equal(&call.floats(0), &targets.gather(&backward.y(), f64::NAN));
        let ties = call.backward_round(Combine::Sum, targets.sum_back(&won, dy.shape()))?;
        Ok(vec![Some(won * targets.gather(&zip(dy, &ties, ratio), 0.0))])
    }
}
