//! Reference arithmetic for every operator family, in f64 and i64.
//!
//! [`forward`] and [`backward`] run an operator on whole tensors. A [`Shard`] runs the same kernels on a part of them.
//!
//! Integer results wrap to their type. Floats stay in f64, except that a cast rounds to the type of its output; ask for
//! an f64 output to see a cast as the identity that its gradient takes it for.

mod arrays;
mod attention;
mod call;
mod contraction;
mod convolution;
mod declared;
mod elementwise;
mod experts;
mod lookup;
mod loss;
mod normalisation;
mod number;
mod picks;
mod rearrange;
mod reduction;
mod region;
mod sample;
mod scatter;
mod shard;
mod source;
mod taps;
mod unique;

use itertools::Itertools;
use shardwise_graph::{DType, Op, TensorType, Values};

pub use number::{combine, wrapped};
pub use sample::sample;
pub use shard::{Progress, Region, Rounds, Shard};

/// Why an operator has no result for its inputs.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct KernelError(pub String);

/// Runs an operator, given the types that [`Op::infer`] gave its outputs.
///
/// An output whose type has only an upper bound (unique, non-zero) comes at its true size, and so do the outputs that
/// are computed from it.
pub fn forward(op: &Op, inputs: &[&Values], output_types: &[&TensorType]) -> Result<Vec<Values>, KernelError> {
    let dtypes = output_types.iter().map(|ty| ty.dtype).collect_vec();
    whole(op, inputs)?.forward(op, inputs, &dtypes, None).map(finished)
}

/// The gradient of each input that is `wanted` and has one. An output gradient of `None` is zero.
pub fn backward(
    op: &Op,
    inputs: &[&Values],
    outputs: &[&Values],
    output_gradients: &[Option<&Values>],
    wanted: &[bool],
) -> Result<Vec<Option<Values>>, KernelError> {
    whole(op, inputs)?.backward(op, inputs, outputs, output_gradients, wanted, None).map(finished)
}

/// Checks the shapes of the inputs, and gives the shard that is all of the operator.
fn whole(op: &Op, inputs: &[&Values]) -> Result<Shard, KernelError> {
    // Values don't say how wide they are, and booleans pass every check that is made of integers.
    let type_of = |values: &&Values| {
        let dtype = if matches!(values, Values::Float(_)) { DType::F64 } else { DType::Bool };
        TensorType::new(dtype, values.shape().iter().map(|&size| size as u64).collect_vec())
    };
    let inputs = inputs.iter().map(type_of).collect_vec();
    let outputs = op.infer(&inputs.iter().collect_vec()).map_err(|error| KernelError(error.0))?;
    Ok(Shard::whole(&inputs, &outputs))
}

fn finished<T>(progress: Progress<T>) -> T {
    match progress {
        Progress::Done(result) => result,
        Progress::Combine(..) => unreachable!("a kernel asks for statistics only when it is given rounds"),
    }
}
