//! Complex tensors, as rotary embeddings use them. Each is a real tensor with a last dimension of 2.

use shardwise_graph::{
    TensorId,
    ops::{Binary, Concat, Unary},
};

use super::{Lowered, lower};
use crate::aten::call::{Call, Outcome, Value, given, only_if};

/// `is_complex` has an entry for each tensor among the arguments, and then one for each output.
pub fn lower_pairs(kind: &str, call: &mut Call, is_complex: &[bool]) -> Outcome<Lowered> {
    let parts = match (kind, is_complex) {
        ("view_as_complex" | "view_as_real", _) => return Ok(Lowered::Views(vec![call.viewed(Vec::new())?])),
        ("polar", _) => {
            let (length, angle) = (column(call, 0)?, column(call, 1)?);
            let [cos, sin] = [call.op(Unary::Cos, &[angle])?, call.op(Unary::Sin, &[angle])?];
            [call.op(Binary::Mul, &[length, cos])?, call.op(Binary::Mul, &[length, sin])?]
        }
        ("mul", [true, true, true]) => {
            let ([a, b], [c, d]) = (halves(call, 0)?, halves(call, 1)?);
            let mut product = |x, y| call.op(Binary::Mul, &[x, y]);
            let (real, imaginary) = ([product(a, c)?, product(b, d)?], [product(b, c)?, product(a, d)?]);
            [call.op(Binary::Sub, &real)?, call.op(Binary::Add, &imaginary)?]
        }
        _ => {
            let moves = ["view", "reshape", "unsqueeze", "squeeze", "expand", "slice", "select", "index", "transpose"];
            let copies = ["alias", "to", "detach", "clone", "contiguous"];
            only_if(
                (moves.contains(&kind) || copies.contains(&kind)) && is_complex[0] && is_complex.ends_with(&[true]),
            )?;
            for (_, value) in call.arguments.iter_mut().filter(|(name, _)| name.starts_with("dim")) {
                if let Value::Int(dimension @ ..0) = value {
                    *dimension = dimension.saturating_sub(1);
                }
            }
            return lower(kind, call);
        }
    };
    Ok(Lowered::New(vec![call.op(Concat { dimension: given(call.output_shape().len().checked_sub(1))? }, &parts)?]))
}

fn column(call: &mut Call, position: usize) -> Outcome {
    let tensor = call.operand(position)?;
    Ok(call.builder.reshape(tensor, [call.builder.shape(tensor), &[1]].concat())?)
}

/// The real and the imaginary part of an argument.
fn halves(call: &mut Call, position: usize) -> Outcome<[TensorId; 2]> {
    let pairs = call.operand(position)?;
    let last = given(call.builder.rank(pairs).checked_sub(1))?;
    Ok([call.builder.narrow(pairs, last, 0, 1)?, call.builder.narrow(pairs, last, 1, 1)?])
}
