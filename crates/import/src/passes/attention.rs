//! Attention from two products and a softmax, so that no scores of size `seq * seq` are kept.

use itertools::Itertools;
use shardwise_graph::{
    DType, Op, TensorId,
    ops::{Attention, Binary, Dropout, Unary, Where},
};

use super::{
    pattern::{earliest, same_matrices},
    rewrite::Fusion,
};
use crate::{builder::Builder, error::Result};

/// A score this low has no weight after a softmax, so filling it in and adding it come to the same.
pub const MASKED: f64 = -1e4;
/// The most operators between the first product and the softmax.
const DEPTH: u32 = 12;

/// A product of two stacks of matrices, whose leading dimensions broadcast to `batch`.
struct Product {
    left: TensorId,
    right: TensorId,
    transposes_right: bool,
    batch: Vec<u64>,
    output: TensorId,
}

/// What is added to the scores.
enum Term {
    Tensor(TensorId),
    /// `value` wherever `condition` equals `masks`.
    Fill {
        condition: TensorId,
        masks: bool,
        value: f64,
    },
}

struct Bias {
    term: Term,
    factor: f64,
    /// The leading dimensions of the scores at that point.
    batch: Vec<u64>,
}

/// `softcap * tanh(scale * product / softcap) + biases`.
struct Scores {
    product: Product,
    scale: f64,
    softcap: Option<f64>,
    biases: Vec<Bias>,
}

pub fn fuse(builder: &mut Builder, root: TensorId) -> Option<Fusion> {
    if let (&Op::Attention(attention), inputs) = builder.producer(root)? {
        let mut inputs = inputs.to_vec();
        [inputs[1], inputs[2]] = shared_heads(builder, [inputs[1], inputs[2]])?;
        return Some(Fusion { result: builder.op(attention, &inputs).ok()?, inner: Vec::new() });
    }
    let weighted = product(builder, root).filter(|product| !product.transposes_right)?;
    let (weights, dropout) = undropped(builder, weighted.left);
    let (logits, zero_masked_rows) = softmax(builder, weights)?;
    let scores = scores(builder, logits, DEPTH)?;
    if batch(builder, weighted.left) != weighted.batch {
        return None;
    }
    let result = emit(builder, &scores, &weighted, zero_masked_rows, dropout).ok()?;
    Some(Fusion { result, inner: vec![scores.product.output] })
}

fn batch(builder: &Builder, tensor: TensorId) -> &[u64] {
    builder.shape(tensor).split_last_chunk::<2>().map_or(&[], |(batch, _)| batch)
}

fn product(builder: &Builder, output: TensorId) -> Option<Product> {
    let (op, &[left, right]) = builder.producer(output)? else { return None };
    let ranks = [left, right].map(|operand| builder.rank(operand));
    let transposes_right = match op {
        Op::MatMul(product) if !product.transpose_a && ranks.iter().all(|&rank| rank >= 2) => product.transpose_b,
        Op::Einsum(einsum) => {
            let subscripts = einsum.subscripts(&ranks).ok()?;
            let (batch, &[row, column]) = subscripts.output.split_last_chunk()?;
            let [a, b] = [0, 1].map(|operand| subscripts.inputs[operand].strip_prefix(batch));
            match (a?, b?) {
                (&[m, k], matrix) if m == row && !subscripts.output.contains(&k) => {
                    [[k, column], [column, k]].iter().position(|labels| labels == matrix)? == 1
                }
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(Product { left, right, transposes_right, batch: batch(builder, output).to_vec(), output })
}

/// The tensor before a float cast, or before a reshape of its leading dimensions.
fn before_view(builder: &Builder, tensor: TensorId) -> Option<TensorId> {
    let x = builder.unreshaped(tensor);
    builder.float_cast(tensor).or((x != tensor && same_matrices(builder.shape(x), builder.shape(tensor))).then_some(x))
}

/// The weights before any dropout.
fn undropped(builder: &Builder, weights: TensorId) -> (TensorId, Option<Dropout>) {
    let viewed = earliest(weights, |&tensor| before_view(builder, tensor));
    match builder.producer(viewed) {
        Some((&Op::Dropout(dropout), &[x])) => (x, Some(dropout)),
        _ => (weights, None),
    }
}

/// The input of the softmax behind the weights, and whether its NaNs are replaced by zeros.
fn softmax(builder: &Builder, mut weights: TensorId) -> Option<(TensorId, bool)> {
    let mut is_guarded = false;
    loop {
        weights = match builder.producer(weights)? {
            (Op::Softmax(softmax), &[x]) => {
                return (!softmax.log && softmax.dimension + 1 == builder.rank(x)).then_some((x, is_guarded));
            }
            (Op::Where(_), &[is_nan, zero, x]) => {
                is_guarded = builder.unary(is_nan, Unary::IsNaN) == Some(x) && builder.uniform(zero) == Some(0.0);
                (is_guarded && builder.shape(x) == builder.shape(weights)).then_some(x)?
            }
            _ => before_view(builder, weights)?,
        };
    }
}

fn scores(builder: &Builder, tensor: TensorId, depth: u32) -> Option<Scores> {
    if let Some(product) = product(builder, tensor) {
        return Some(Scores { product, scale: 1.0, softcap: None, biases: Vec::new() });
    }
    let before = |x| scores(builder, x, depth.checked_sub(1)?);
    if let Some((x, factor)) = builder.scaled(tensor) {
        let mut scores = before(x).filter(|_| factor > 0.0)?;
        scores.scale *= factor;
        scores.softcap = scores.softcap.map(|softcap| softcap * factor);
        scores.biases.iter_mut().for_each(|bias| bias.factor *= factor);
        return Some(scores);
    }
    let biased = |x, term, factor| {
        let mut scores = Some(x).filter(|&x| builder.shape(x) == builder.shape(tensor)).and_then(before)?;
        scores.biases.push(Bias { term, factor, batch: batch(builder, tensor).to_vec() });
        Some(scores)
    };
    match builder.producer(tensor)? {
        (Op::Binary(Binary::Add), _) => {
            builder.either(tensor, Binary::Add, |x, bias| biased(x, Term::Tensor(bias), 1.0))
        }
        (Op::Binary(Binary::Sub), &[x, bias]) => biased(x, Term::Tensor(bias), -1.0),
        (Op::Where(_), &[condition, a, b]) => [(a, b, false), (b, a, true)].into_iter().find_map(|(x, fill, masks)| {
            // In a row that is masked throughout, filling in a finite value evens the scores out and adding it does not.
            let most = if builder.is_exact { f64::NEG_INFINITY } else { MASKED };
            let value = builder.uniform(fill).filter(|&value| value <= most)?;
            biased(x, Term::Fill { condition, masks, value }, 1.0)
        }),
        (Op::Unary(Unary::Tanh), &[x]) => {
            let scores = before(x).filter(|scores| scores.softcap.is_none() && scores.biases.is_empty())?;
            Some(Scores { softcap: Some(1.0), ..scores })
        }
        _ => before(before_view(builder, tensor)?),
    }
}

fn emit(
    builder: &mut Builder,
    scores: &Scores,
    weighted: &Product,
    zero_masked_rows: bool,
    dropout: Option<Dropout>,
) -> Result<TensorId> {
    let Scores { product, softcap, biases, .. } = scores;
    // Of the shapes that the scores pass through, the longest has the heads as a dimension of their own.
    let batches = [&[1][..], &product.batch, &weighted.batch].into_iter().chain(biases.iter().map(|bias| &*bias.batch));
    let target = batches.max_by_key(|batch| batch.len()).unwrap_or_default();

    let mut scale = scores.scale;
    let q = unscaled(builder, product.left, &mut scale);
    let mut k = unscaled(builder, product.right, &mut scale);
    if !product.transposes_right {
        builder.at_producer(k);
        k = builder.transpose_matrices(k)?;
        k = unscaled(builder, k, &mut scale);
        builder.at_producer(weighted.output);
    }
    let q = rebatch(builder, q, &product.batch, target)?;
    let k = rebatch(builder, k, &product.batch, target)?;
    let v = rebatch(builder, builder.unwidened(weighted.right), &weighted.batch, target)?;
    let mut inputs = vec![q];
    inputs.extend(shared_heads(builder, [k, v]).unwrap_or([k, v]));
    for bias in biases {
        let tensor = bias_tensor(builder, bias, builder.dtype(product.output))?;
        let is_shared = batch(builder, tensor).iter().all(|&size| size == 1);
        inputs.push(if is_shared || bias.batch == target {
            tensor
        } else {
            rebatch(builder, tensor, &bias.batch, target)?
        });
    }
    let attention = Attention {
        scale,
        causal: false,
        past: 0,
        softcap: *softcap,
        zero_masked_rows,
        masks_are_causal: false,
        dropout,
    };
    let result = builder.op(attention, &inputs)?;
    let ty = builder.ty(weighted.output).clone();
    let result = builder.reshape(result, ty.shape)?;
    builder.cast(result, ty.dtype)
}

/// The tensor before any scaling, which goes into `scale`, and before any cast to a wider float.
fn unscaled(builder: &Builder, mut tensor: TensorId, scale: &mut f64) -> TensorId {
    while let Some((x, factor)) = builder.scaled(builder.unwidened(tensor)) {
        *scale *= factor;
        tensor = x;
    }
    builder.unwidened(tensor)
}

/// Broadcasts a tensor's leading dimensions to `from`, and then reshapes them to `to`.
fn rebatch(builder: &mut Builder, tensor: TensorId, from: &[u64], to: &[u64]) -> Result<TensorId> {
    let matrix = builder.shape(tensor)[batch(builder, tensor).len()..].to_vec();
    let expanded = builder.expand(tensor, [from, &matrix].concat())?;
    builder.reshape(expanded, [to, &matrix].concat())
}

fn bias_tensor(builder: &mut Builder, bias: &Bias, dtype: DType) -> Result<TensorId> {
    match bias.term {
        Term::Tensor(tensor) => {
            let tensor = if builder.dtype(tensor).is_float() { tensor } else { builder.cast(tensor, dtype)? };
            builder.with_scalar(Binary::Mul, tensor, bias.factor)
        }
        Term::Fill { condition, masks, value: f64::NEG_INFINITY } => {
            let condition = builder.cast(condition, DType::Bool)?;
            if masks { builder.op(Unary::Not, &[condition]) } else { Ok(condition) }
        }
        Term::Fill { condition, masks, value } => {
            let [a, b] =
                [masks, !masks].map(|fills| builder.scalar(dtype, if fills { value * bias.factor } else { 0.0 }));
            builder.op(Where, &[condition, a, b])
        }
    }
}

/// The keys and values before each of their heads was repeated for a group of query heads.
fn shared_heads(builder: &mut Builder, keys_and_values: [TensorId; 2]) -> Option<[TensorId; 2]> {
    let [(k, group), (v, same)] = [repeated(builder, keys_and_values[0])?, repeated(builder, keys_and_values[1])?];
    let mut shared = |source, original| {
        let mut shape = builder.shape(original).to_vec();
        let heads = shape.iter_mut().nth_back(2).filter(|heads| group == same && heads.is_multiple_of(group))?;
        *heads /= group;
        builder.reshape(source, shape).ok()
    };
    // With rank 3, that dimension is the batch.
    Some([shared(k, keys_and_values[0])?, shared(v, keys_and_values[1])?]).filter(|&[k, _]| builder.rank(k) > 3)
}

/// `x` and a count, if the tensor has each matrix of `x` that many times in a row.
fn repeated(builder: &Builder, tensor: TensorId) -> Option<(TensorId, u64)> {
    let expanded = builder.unreshaped(tensor);
    let (Op::Expand(_), &[x]) = builder.producer(expanded)? else { return None };
    let (before, after) = (batch(builder, x), batch(builder, expanded));
    let grown = after.iter().rev().zip_longest(before.iter().rev()).map(|sizes| sizes.or(&1, &1));
    let (inner, outer): (Vec<_>, Vec<_>) =
        (grown.clone().take_while(|&(_, &size)| size == 1).collect(), grown.collect());
    let count: u64 = inner.iter().map(|(size, _)| *size).product();
    let only_inner = outer[inner.len()..].iter().all(|(after, before)| after == before);
    let keeps_matrices = [x, expanded].iter().all(|&other| same_matrices(builder.shape(other), builder.shape(tensor)));
    (count > 1 && only_inner && keeps_matrices).then_some((x, count))
}
