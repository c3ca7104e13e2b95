//! Data movement as a list of where each element comes from. Its transpose is its gradient.

use itertools::izip;
use ndarray::ArrayD;
use shardwise_graph::{Values, map_values};

use crate::arrays::{Floats, array, flat, product, strides};
use crate::call::{Backward, Call, Gradients, Kernel, Outcome};
use crate::number::Number;

/// Places in a flattened tensor. `None` is outside it.
pub(crate) type Places = Vec<Option<usize>>;

pub(crate) struct Picks {
    pub shape: Vec<usize>,
    /// Where each element of `shape` is in the source.
    pub sources: Places,
}

/// Every sum of one place from each list, with the first list outermost.
pub(crate) fn outer_sum(lists: impl IntoIterator<Item = Places>) -> Places {
    lists.into_iter().fold(vec![Some(0)], |outer, inner| {
        let mut sums = Vec::with_capacity(outer.len() * inner.len());
        for outer in outer {
            sums.extend(inner.iter().map(|&inner| Some(outer? + inner?)));
        }
        sums
    })
}

/// `count` places, `stride` apart.
pub(crate) fn steps(count: usize, stride: usize) -> Places {
    (0..count).map(|index| Some(index * stride)).collect()
}

impl Picks {
    /// Walks the source with a stride for each dimension.
    pub fn strided(shape: Vec<usize>, strides: &[usize]) -> Self {
        Self { sources: outer_sum(izip!(&shape, strides).map(|(&size, &stride)| steps(size, stride))), shape }
    }

    /// Picks indices along each dimension of the source independently.
    pub fn separable(source: &[usize], indices: Vec<Places>) -> Self {
        let shape = indices.iter().map(Vec::len).collect();
        let scaled = |(indices, stride): (Places, usize)| indices.iter().map(|&index| Some(index? * stride)).collect();
        Self { shape, sources: outer_sum(izip!(indices, strides(source)).map(scaled)) }
    }

    /// Picks indices along one dimension, and all of the others.
    pub fn along(source: &[usize], dimension: usize, indices: Places) -> Self {
        let mut all: Vec<_> = source.iter().map(|&size| steps(size, 1)).collect();
        all[dimension] = indices;
        Self::separable(source, all)
    }

    /// Picks, for each element of `shape`, the source's element at the same place except along one dimension.
    pub fn elements(source: &[usize], dimension: usize, shape: &[usize], indices: Places) -> Self {
        let mut strides = strides(source);
        let stride = std::mem::take(&mut strides[dimension]);
        let Self { shape, sources } = Self::strided(shape.to_vec(), &strides);
        Self { shape, sources: izip!(sources, indices).map(|(start, index)| Some(start? + index? * stride)).collect() }
    }

    pub fn gather<T: Number>(&self, source: &ArrayD<T>, outside: f64) -> ArrayD<T> {
        let (source, outside) = (flat(source), T::from_f64(outside));
        array(&self.shape, self.sources.iter().map(|place| place.map_or(outside, |place| source[place])).collect())
    }

    /// Merges each update, in order, into the element that it would be picked from.
    pub fn scatter<T: Number>(&self, into: &ArrayD<T>, updates: &ArrayD<T>, merge: impl Fn(T, T) -> T) -> ArrayD<T> {
        let mut elements = flat(into).into_owned();
        for (place, &update) in izip!(&self.sources, flat(updates).iter()) {
            if let &Some(place) = place {
                elements[place] = merge(elements[place], update);
            }
        }
        array(into.shape(), elements)
    }

    /// The transpose of [`Picks::gather`] from a source of this shape.
    pub fn sum_back(&self, gradient: &Floats, source: &[usize]) -> Floats {
        self.scatter(&array(source, vec![0.0; product(source)]), gradient, |a, b| a + b)
    }
}

/// An operator whose one output is picked from its first input.
pub(crate) trait Picking {
    fn picks(&self, call: &Call) -> Outcome<Picks>;

    /// The value of elements that have no source.
    fn outside(&self) -> f64 {
        0.0
    }
}

impl<P: Picking> Kernel for P {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let picks = self.picks(call)?;
        Ok(vec![map_values!(call.inputs[0], |source| picks.gather(source, self.outside()))])
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        Ok(vec![Some(self.picks(call)?.sum_back(backward.dy(), call.shape(0)))])
    }
}
