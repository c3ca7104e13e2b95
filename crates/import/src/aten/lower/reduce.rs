//! Reductions, running sums and sorting.

use shardwise_graph::{
    DType, TensorId,
    ops::{Binary, CumSum, Fill, GatherElements, Reduction, TopK},
};

use super::elementwise::promoted;
use crate::aten::call::{Call, Failure, Outcome, only_if};

type Outputs = Outcome<Vec<TensorId>>;

pub fn find(kind: &str) -> Option<fn(&mut Call) -> Outputs> {
    use Reduction::*;
    Some(match kind {
        "sum" => |call| reduce(call, Sum),
        "mean" => |call| reduce(call, Mean),
        "prod" => |call| reduce(call, Prod),
        "amax" => |call| reduce(call, Max),
        "amin" => |call| reduce(call, Min),
        "logsumexp" => |call| reduce(call, LogSumExp),
        "any" => |call| logical(call, Max),
        "all" => |call| logical(call, Min),
        "max" => |call| extreme(call, Binary::Max, Max, ArgMax { last: false }),
        "min" => |call| extreme(call, Binary::Min, Min, ArgMin { last: false }),
        "argmax" => |call| Ok(vec![over_dimensions(call, ArgMax { last: false }, call.x()?)?]),
        "argmin" => |call| Ok(vec![over_dimensions(call, ArgMin { last: false }, call.x()?)?]),
        "var" => |call| Ok(vec![variance(call)?]),
        "std" => |call| Ok(vec![deviation(call)?]),
        "linalg_vector_norm" | "norm" => |call| match call.number("ord", call.number("p", 2.0)?)? {
            1.0 => reduce(call, L1),
            2.0 => reduce(call, L2),
            _ => Err(Failure::NoRule),
        },
        "cumsum" => |call| {
            Ok(vec![match call.builder.uniform(call.x()?) {
                Some(0.0) => call.op(Fill { value: 0.0, ty: call.types[0].clone() }, &[])?,
                _ => call.on_x(CumSum { dimension: call.dim(0)?, exclusive: false, reverse: false })?,
            }])
        },
        "topk" => |call| top(call, call.flag("largest", true)),
        "sort" => |call| top(call, call.flag("descending", false)),
        "argsort" => |call| Ok(top(call, call.flag("descending", false))?.split_off(1)),
        _ => return None,
    })
}

/// No dimensions means all of them.
fn dimensions(call: &Call) -> Outcome<Vec<usize>> {
    let listed = call.dimensions("dim")?;
    Ok(if listed.is_empty() { (0..call.shape()?.len()).collect() } else { listed })
}

fn over_dimensions(call: &mut Call, reduction: Reduction, x: TensorId) -> Outcome {
    call.reduce(reduction, x, &dimensions(call)?, call.flag("keepdim", false))
}

fn reduce(call: &mut Call, reduction: Reduction) -> Outputs {
    let x = call.operand(0)?;
    Ok(vec![over_dimensions(call, reduction, x)?])
}

fn logical(call: &mut Call, reduction: Reduction) -> Outputs {
    let truths = call.builder.cast(call.x()?, DType::Bool)?;
    let bytes = call.builder.cast(truths, DType::U8)?;
    Ok(vec![over_dimensions(call, reduction, bytes)?])
}

/// Of two tensors, of all elements, or along a dimension, where the gradient goes to the one element that is named.
fn extreme(call: &mut Call, of_two: Binary, of_all: Reduction, place: Reduction) -> Outputs {
    if call.get("other").is_some() {
        return Ok(vec![promoted(call, of_two)?]);
    }
    if call.get("dim").is_none() {
        return reduce(call, of_all);
    }
    let (x, dimension, shape) = (call.x()?, call.dim(0)?, call.output_shape());
    let places = call.reduce(place, x, &[dimension], true)?;
    let values = call.op(GatherElements { dimension }, &[x, places])?;
    Ok(vec![call.builder.reshape(values, &*shape)?, call.builder.reshape(places, shape)?])
}

/// The input less its mean, how many values that is of, and the degrees of freedom that are left.
fn centred(call: &mut Call) -> Outcome<(TensorId, f64, f64)> {
    let (x, dimensions, shape) = (call.x()?, dimensions(call)?, call.shape()?);
    let correction = call.number("correction", call.int("unbiased", 1) as f64)?;
    let count = dimensions.iter().map(|&at| shape[at] as f64).product::<f64>();
    only_if(count >= correction)?;
    let mean = call.reduce(Reduction::Mean, x, &dimensions, true)?;
    Ok((call.op(Binary::Sub, &[x, mean])?, count, count - correction))
}

fn variance(call: &mut Call) -> Outcome {
    let (centred, count, freedom) = centred(call)?;
    let squares = call.with_number(Binary::Pow, centred, 2.0)?;
    let biased = over_dimensions(call, Reduction::Mean, squares)?;
    call.with_number(Binary::Mul, biased, count / freedom)
}

/// Of equal values its gradient is 0, as a norm's is. That of the variance's root would be NaN.
fn deviation(call: &mut Call) -> Outcome {
    let (centred, _, freedom) = centred(call)?;
    let norm = over_dimensions(call, Reduction::L2, centred)?;
    call.with_number(Binary::Div, norm, freedom.sqrt())
}

fn top(call: &mut Call, largest: bool) -> Outputs {
    let dimension = call.dim(-1)?;
    Ok(call.builder.apply(TopK { dimension, k: call.output_size(dimension)?, largest }, &[call.x()?])?)
}
