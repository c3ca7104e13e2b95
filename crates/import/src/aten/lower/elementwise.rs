//! Operators that work on each element alone.

use shardwise_graph::{
    DType,
    ops::{Binary, Trilu, Unary, Where},
};

use super::Lowering;
use crate::aten::call::{Call, Outcome, Value, only_if};

/// The functions of one argument that have no settings.
pub fn unary(kind: &str) -> Option<Unary> {
    use Unary::*;
    Some(match kind {
        "clone" | "_to_copy" | "lift_fresh_copy" | "alias_copy" => Identity,
        "neg" | "negative" => Neg,
        "abs" | "absolute" => Abs,
        "sign" | "sgn" => Sign,
        "floor" => Floor,
        "ceil" => Ceil,
        "trunc" => Trunc,
        "reciprocal" => Reciprocal,
        "sqrt" => Sqrt,
        "rsqrt" => Rsqrt,
        "exp" => Exp,
        "expm1" => Expm1,
        "log" => Log,
        "log1p" => Log1p,
        "erf" => Erf,
        "sin" => Sin,
        "cos" => Cos,
        "tan" => Tan,
        "asin" => Asin,
        "acos" => Acos,
        "atan" => Atan,
        "sinh" => Sinh,
        "cosh" => Cosh,
        "tanh" => Tanh,
        "asinh" => Asinh,
        "acosh" => Acosh,
        "atanh" => Atanh,
        "sigmoid" => Sigmoid,
        "relu" => Relu,
        "relu6" => Relu6,
        "silu" => Silu,
        "mish" => Mish,
        "hardswish" => HardSwish,
        "hardsigmoid" => HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 },
        "selu" => Selu { alpha: 1.673_263_242_354_377_2, gamma: 1.050_700_987_355_480_5 },
        "logical_not" => Not,
        _ => return None,
    })
}

pub fn find(kind: &str) -> Option<Lowering> {
    use Binary::*;
    Some(match kind {
        "add" => |call| scaled(call, if call.dtype() == DType::Bool { Or } else { Add }, [0, 1]),
        "sub" | "subtract" => |call| scaled(call, Sub, [0, 1]),
        "rsub" => |call| scaled(call, Sub, [1, 0]),
        "mul" | "multiply" => |call| bitwise(call, And, Mul),
        "div" | "divide" | "true_divide" => divide,
        "floor_divide" => |call| promoted(call, FloorDiv),
        "remainder" => |call| promoted(call, Mod),
        "fmod" => |call| promoted(call, FMod),
        "pow" => |call| promoted(call, Pow),
        "atan2" => |call| promoted(call, Atan2),
        "maximum" => |call| promoted(call, Max),
        "minimum" => |call| promoted(call, Min),
        "bitwise_and" | "logical_and" => |call| bitwise(call, And, BitwiseAnd),
        "bitwise_or" | "logical_or" => |call| bitwise(call, Or, BitwiseOr),
        "bitwise_xor" | "logical_xor" => |call| bitwise(call, Xor, BitwiseXor),
        "bitwise_not" => |call| call.on_x(if call.dtype() == DType::Bool { Unary::Not } else { Unary::BitwiseNot }),
        "eq" => |call| compare(call, Equal),
        "ne" | "not_equal" => |call| compare(call, NotEqual),
        "lt" | "less" => |call| compare(call, Less),
        "le" | "less_equal" => |call| compare(call, LessOrEqual),
        "gt" | "greater" => |call| compare(call, Greater),
        "ge" | "greater_equal" => |call| compare(call, GreaterOrEqual),
        "isnan" => |call| call.op(Unary::IsNaN, &[call.x()?]),
        "isinf" => |call| call.op(Unary::IsInf { negative: true, positive: true }, &[call.x()?]),
        "isneginf" => |call| call.op(Unary::IsInf { negative: true, positive: false }, &[call.x()?]),
        "square" => |call| {
            let x = call.operand(0)?;
            call.with_number(Pow, x, 2.0)
        },
        "round" => |call| only_if(call.int("decimals", 0) == 0).and_then(|()| call.on_x(Unary::Round)),
        "gelu" => {
            |call| call.on_x(if call.text("approximate") == Some("tanh") { Unary::GeluTanh } else { Unary::Gelu })
        }
        "leaky_relu" => |call| call.on_x(Unary::LeakyRelu { alpha: call.number("negative_slope", 0.01)? }),
        "celu" => |call| call.on_x(Unary::Celu { alpha: call.number("alpha", 1.0)? }),
        "elu" => |call| {
            only_if(call.number("scale", 1.0)? == 1.0 && call.number("input_scale", 1.0)? == 1.0)?;
            call.on_x(Unary::Elu { alpha: call.number("alpha", 1.0)? })
        },
        "softplus" => |call| {
            only_if(call.number("beta", 1.0)? == 1.0 && call.number("threshold", 20.0)? >= 20.0)?;
            call.on_x(Unary::Softplus)
        },
        "log_sigmoid" => |call| {
            let negated = call.on_x(Unary::Neg)?;
            let softened = call.op(Unary::Softplus, &[negated])?;
            call.op(Unary::Neg, &[softened])
        },
        "prelu" => |call| {
            let rank = call.shape()?.len();
            let slope = call.builder.along(call.tensor("weight")?, usize::from(rank > 1), rank)?;
            call.op(PRelu, &[call.x()?, slope])
        },
        "hardtanh" => |call| match (call.number("min_val", -1.0)?, call.number("max_val", 1.0)?) {
            (0.0, 6.0) => call.on_x(Unary::Relu6),
            (min, max) => call.on_x(Unary::Clip { min, max }),
        },
        "clamp" | "clip" | "clamp_min" | "clamp_max" => clamp,
        "where" => |call| {
            let inputs = [call.x()?, call.operand(1)?, call.operand(2)?];
            call.op(Where, &inputs)
        },
        "masked_fill" => |call| {
            let inputs = [call.tensor("mask")?, call.operand(2)?, call.x()?];
            call.op(Where, &inputs)
        },
        "addcmul" => |call| add_result(call, Mul),
        "addcdiv" => |call| add_result(call, Div),
        "lerp" => |call| {
            let [start, end, weight] = [call.operand(0)?, call.operand(1)?, call.operand(2)?];
            let distance = call.op(Sub, &[end, start])?;
            let moved = call.op(Mul, &[distance, weight])?;
            call.op(Add, &[start, moved])
        },
        "tril" => |call| call.on_x(Trilu { upper: false, diagonal: call.int("diagonal", 0) }),
        "triu" => |call| call.on_x(Trilu { upper: true, diagonal: call.int("diagonal", 0) }),
        _ => return None,
    })
}

pub fn promoted(call: &mut Call, function: Binary) -> Outcome {
    let [a, b] = [call.operand(0)?, call.operand(1)?];
    call.binary(function, a, b)
}

fn bitwise(call: &mut Call, on_booleans: Binary, otherwise: Binary) -> Outcome {
    promoted(call, if call.dtype() == DType::Bool { on_booleans } else { otherwise })
}

/// The second of the operands at these positions is multiplied by `alpha`.
fn scaled(call: &mut Call, function: Binary, positions: [usize; 2]) -> Outcome {
    let [a, b] = [call.operand(positions[0])?, call.operand(positions[1])?];
    let b = call.with_number(Binary::Mul, b, call.number("alpha", 1.0)?)?;
    call.binary(function, a, b)
}

fn clamp(call: &mut Call) -> Outcome {
    if let (Ok(min), Ok(max)) = (call.number("min", f64::NEG_INFINITY), call.number("max", f64::INFINITY)) {
        return call.on_x(Unary::Clip { min, max });
    }
    let mut x = call.operand(0)?;
    for (name, limit) in [("min", Binary::Max), ("max", Binary::Min)] {
        let Some(bound) = call.optional(name) else { continue };
        let bound = call.builder.cast(bound, call.dtype())?;
        x = call.op(limit, &[x, bound])?;
    }
    Ok(x)
}

fn divide(call: &mut Call) -> Outcome {
    let mode = call.text("rounding_mode");
    let quotient = promoted(call, if mode == Some("floor") { Binary::FloorDiv } else { Binary::Div })?;
    if mode == Some("trunc") && call.dtype().is_float() { call.op(Unary::Trunc, &[quotient]) } else { Ok(quotient) }
}

fn compare(call: &mut Call, function: Binary) -> Outcome {
    let (x, other) = (call.x()?, call.at(1)?);
    let own = call.builder.dtype(x);
    let other = match other {
        Value::Tensor(other) => other,
        _ if own.is_float() => call.typed(&other, own)?,
        Value::Float(_) => call.typed(&other, DType::F32)?,
        _ => call.typed(&other, DType::I64)?,
    };
    call.binary(function, x, other)
}

/// `x + value * function(tensor1, tensor2)`.
fn add_result(call: &mut Call, function: Binary) -> Outcome {
    let [x, a, b] = [call.operand(0)?, call.operand(1)?, call.operand(2)?];
    let result = call.op(function, &[a, b])?;
    let result = call.with_number(Binary::Mul, result, call.number("value", 1.0)?)?;
    call.op(Binary::Add, &[x, result])
}
