//! Broadcasting, folding and reshaping on arrays of any rank.

use std::borrow::Cow;

use itertools::{EitherOrBoth, Itertools};
use ndarray::{ArrayD, ArrayViewD, Axis, Zip};
use shardwise_graph::{Combine, DType, Values};

use crate::number::Number;

pub(crate) type Floats = ArrayD<f64>;

pub(crate) fn array<T>(shape: &[usize], elements: Vec<T>) -> ArrayD<T> {
    ArrayD::from_shape_vec(shape, elements).expect("a kernel makes one element for each place")
}

/// The elements in row-major order.
pub(crate) fn flat<T: Clone>(array: &ArrayD<T>) -> Cow<'_, [T]> {
    /// ndarray's own walk over an array of any rank takes several times as long.
    fn copy<T: Clone>(memory: &[T], walk: &[(usize, usize)], elements: &mut Vec<T>) {
        match *walk {
            [] => elements.push(memory[0].clone()),
            [(size, 1)] => elements.extend_from_slice(&memory[..size]),
            [(size, stride)] => elements.extend((0..size).map(|index| memory[index * stride].clone())),
            [(size, stride), ref inner @ ..] => {
                (0..size).for_each(|index| copy(&memory[index * stride..], inner, elements))
            }
        }
    }
    if let Some(elements) = array.as_slice() {
        return elements.into();
    }
    let step = |(&size, &stride): (&usize, &isize)| Some((size, usize::try_from(stride).ok()?));
    let walk: Option<Vec<_>> = array.shape().iter().zip(array.strides()).map(step).collect();
    let Some((memory, walk)) = array.as_slice_memory_order().zip(walk) else { return array.iter().cloned().collect() };
    let mut elements = Vec::with_capacity(memory.len());
    copy(memory, &walk, &mut elements);
    elements.into()
}

/// A copy of either sort, in standard layout.
pub(crate) fn converted<T: Number>(values: &Values) -> ArrayD<T> {
    match values {
        Values::Float(from) => array(from.shape(), flat(from).iter().map(|&value| T::from_f64(value)).collect()),
        Values::Int(from) => array(from.shape(), flat(from).iter().map(|&value| T::from_i64(value)).collect()),
    }
}

pub(crate) fn to_floats(values: &Values) -> Floats {
    converted(values)
}

pub(crate) fn reshaped<T: Clone>(from: &ArrayD<T>, shape: &[usize]) -> ArrayD<T> {
    array(shape, flat(from).into_owned())
}

/// A copy in which a dimension has changed places with the first.
pub(crate) fn swapped<T: Clone>(array: &ArrayD<T>, dimension: usize) -> ArrayD<T> {
    let mut view = array.view();
    view.swap_axes(0, dimension);
    view.as_standard_layout().into_owned()
}

pub(crate) fn product(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// How far apart neighbours along each dimension are, in row-major order.
pub(crate) fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dimension| product(&shape[dimension + 1..])).collect()
}

/// A shape of this rank that has `size` along one dimension and 1 along the others.
pub(crate) fn along(rank: usize, dimension: usize, size: usize) -> Vec<usize> {
    (0..rank).map(|other| if other == dimension { size } else { 1 }).collect()
}

pub(crate) fn stretched<'a, T>(array: &'a ArrayD<T>, shape: &[usize]) -> ArrayViewD<'a, T> {
    array.broadcast(shape).expect("inference checked that the shapes broadcast")
}

fn common_shape(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |pair: EitherOrBoth<&usize>| *pair.reduce(|a, b| if *a == 1 { b } else { a });
    a.iter().rev().zip_longest(b.iter().rev()).rev().map(size).collect()
}

/// Maps two arrays that broadcast together.
pub(crate) fn zip<A: Copy, B: Copy, T>(a: &ArrayD<A>, b: &ArrayD<B>, mut f: impl FnMut(A, B) -> T) -> ArrayD<T> {
    let shape = common_shape(a.shape(), b.shape());
    Zip::from(stretched(a, &shape)).and(stretched(b, &shape)).map_collect(|&a, &b| f(a, b))
}

pub(crate) fn zip3<A: Copy, B: Copy, C: Copy, T>(
    (a, b, c): (&ArrayD<A>, &ArrayD<B>, &ArrayD<C>),
    f: impl Fn(A, B, C) -> T,
) -> ArrayD<T> {
    let shape = common_shape(a.shape(), &common_shape(b.shape(), c.shape()));
    let all = Zip::from(stretched(a, &shape)).and(stretched(b, &shape)).and(stretched(c, &shape));
    all.map_collect(|&a, &b, &c| f(a, b, c))
}

/// Folds dimensions down to size 1, for elements of type `dtype`.
pub(crate) fn fold_as<T: Number>(x: &ArrayD<T>, dimensions: &[usize], how: Combine, dtype: DType) -> ArrayD<T> {
    let identity = T::identity(how, dtype);
    let fold_one = |x: Cow<ArrayD<T>>, &dimension: &usize| {
        let folded = x.map_axis(Axis(dimension), |lane| lane.fold(identity, |so_far, &x| so_far.combined(how, x)));
        Cow::Owned(folded.insert_axis(Axis(dimension)))
    };
    dimensions.iter().fold(Cow::Borrowed(x), fold_one).into_owned()
}

pub(crate) fn fold(x: &Floats, dimensions: &[usize], how: Combine) -> Floats {
    fold_as(x, dimensions, how, DType::F64)
}

pub(crate) fn sum(x: &Floats, dimensions: &[usize]) -> Floats {
    fold(x, dimensions, Combine::Sum)
}

/// The transpose of broadcasting from `shape`.
pub(crate) fn sum_to(gradient: Floats, shape: &[usize]) -> Floats {
    if gradient.shape() == shape && gradient.is_standard_layout() {
        return gradient;
    }
    let added = gradient.ndim() - shape.len();
    let is_broadcast = |&at: &usize| at < added || shape[at - added] != gradient.shape()[at];
    reshaped(&sum(&gradient, &(0..gradient.ndim()).filter(is_broadcast).collect_vec()), shape)
}
