//! Grouped matrix products from matrices that are gathered for each row, and routed experts from those products.

use itertools::Itertools;
use shardwise_graph::{
    Op, TensorId,
    ops::{Binary, Experts, Gather, GatherNd, GroupedMatMul, Reduction, Subscripts, Unary},
};

use super::{pattern::earliest, rewrite::Fusion};
use crate::builder::{Builder, FOLD_LIMIT};

/// Experts take turns at run time, so a table of very many matrices is better gathered.
const MOST_EXPERTS: u64 = FOLD_LIMIT;

/// `[table, ids]`, if the tensor is `table[ids]`.
pub(super) fn lookup(builder: &Builder, tensor: TensorId) -> Option<[TensorId; 2]> {
    match builder.producer(tensor)? {
        (Op::Gather(Gather { dimension: 0, batch_dimensions: 0 }), &[table, ids]) => Some([table, ids]),
        (Op::GatherNd(GatherNd { batch_dimensions: 0 }), &[table, ids]) if builder.shape(ids).ends_with(&[1]) => {
            Some([table, ids])
        }
        _ => None,
    }
}

/// The tensor before any reshapes and casts that keep its numbers: between floats, or between wide integers.
pub(super) fn plain(builder: &Builder, tensor: TensorId) -> TensorId {
    let is_wide_integer = |own| !builder.dtype(own).is_float() && builder.dtype(own).bytes() >= 4;
    let before = |&own: &TensorId| match builder.producer(own) {
        Some((Op::Reshape(_), &[x])) => Some(x),
        Some((Op::Cast(_), &[x])) if is_wide_integer(x) && is_wide_integer(own) => Some(x),
        _ => builder.float_cast(own),
    };
    earliest(tensor, before)
}

/// Each row of `x` times the matrix that its id picks. A transpose of the matrices becomes an attribute.
pub(super) fn grouped(builder: &mut Builder, [x, ids, matrices]: [TensorId; 3], transposed: bool) -> Option<TensorId> {
    if let Some((Op::Transpose(transpose), &[stored])) = builder.producer(matrices)
        && transpose.permutation == [0, 2, 1]
    {
        return grouped(builder, [x, ids, stored], !transposed);
    }
    let ([experts, first, second], rows) = (builder.sizes(matrices).ok()?, builder.ty(ids).elements());
    let x = builder.reshape(x, [rows, if transposed { second } else { first }]).ok()?;
    let ids = builder.reshape(ids, [rows]).ok().filter(|_| experts <= MOST_EXPERTS)?;
    builder.op(GroupedMatMul { transposed, imbalance: builder.imbalance }, &[x, ids, matrices]).ok()
}

/// A product of two operands, each with the label and the size of every dimension that is longer than 1.
struct Contraction {
    operands: [(TensorId, Vec<(usize, u64)>); 2],
    output: Vec<(usize, u64)>,
}

impl Contraction {
    /// With its operands in both orders.
    fn of(builder: &Builder, tensor: TensorId) -> Option<[Self; 2]> {
        let (op, &[a, b]) = builder.producer(tensor)? else { return None };
        let ranks = [a, b].map(|own| builder.rank(own));
        let Subscripts { inputs, output } = match op {
            Op::MatMul(product) => product.subscripts(ranks),
            Op::Einsum(einsum) => einsum.subscripts(&ranks).ok()?,
            _ => return None,
        };
        let long = |labels: &[usize], own: TensorId| {
            labels.iter().copied().zip(builder.shape(own).iter().copied()).filter(|&(_, size)| size != 1).collect_vec()
        };
        let operand = |at: usize| ([a, b][at], long(&inputs[at], [a, b][at]));
        Some([[0, 1], [1, 0]].map(|order| Self { operands: order.map(operand), output: long(&output, tensor) }))
    }
}

/// A product of `matrices[ids]` with a vector for each id, or for each run of ids.
pub fn fuse_gathered(builder: &mut Builder, root: TensorId) -> Option<Fusion> {
    Contraction::of(builder, root)?.into_iter().find_map(|Contraction { operands, output }| {
        let [(gathered, labels), (x, x_labels)] = operands;
        let [matrices, ids] = lookup(builder, gathered).filter(|_| labels.iter().map(|own| own.0).all_unique())?;
        let ([_, height, width], (rows, &[first, second])) =
            (builder.sizes(matrices).ok()?, labels.split_last_chunk()?);
        let (&inner, x_rows) = x_labels.split_last()?;
        let outer = if inner == second { first } else { second };
        let is_grouped = [first.1, second.1] == [height, width]
            && [first, second].contains(&inner)
            && rows.starts_with(x_rows)
            && output == [rows, &[outer]].concat();
        let [tokens, slots] = [x_rows, rows.get(x_rows.len()..)?].map(|own| own.iter().map(|own| own.1).product());
        let x = builder.reshape(x, [tokens, 1, inner.1]).ok().filter(|_| is_grouped)?;
        let x = builder.expand(x, [tokens, slots, inner.1]).ok()?;
        let result = grouped(builder, [x, ids, matrices], inner == second)?;
        Some(Fusion { result: builder.reshape(result, builder.shape(root).to_vec()).ok()?, inner: vec![gathered] })
    })
}

/// A grouped product, its inputs and its output.
#[derive(Clone, Copy)]
struct Layer {
    transposed: bool,
    x: TensorId,
    ids: TensorId,
    matrices: TensorId,
    output: TensorId,
}

/// The tensor before reshapes and casts, if they keep its rows.
fn rows_of(builder: &Builder, tensor: TensorId) -> Option<TensorId> {
    Some(plain(builder, tensor)).filter(|&own| builder.shape(own).last() == builder.shape(tensor).last())
}

impl Layer {
    fn of(builder: &Builder, tensor: TensorId) -> Option<Self> {
        let output = rows_of(builder, tensor)?;
        let (Op::GroupedMatMul(op), &[x, ids, matrices]) = builder.producer(output)? else { return None };
        Some(Self { transposed: op.transposed, x, ids: plain(builder, ids), matrices, output })
    }
}

/// The tensor of whose columns this one is half, and which half it is.
fn half(builder: &Builder, tensor: TensorId) -> Option<(TensorId, usize)> {
    let tensor = rows_of(builder, tensor)?;
    let operator = &builder.graph.operators[builder.producer_id(tensor)?];
    let ((&width, rows), &whole) = (builder.shape(tensor).split_last()?, operator.inputs.first()?);
    let index = match &operator.op {
        Op::Split(split) if split.sizes.len() == 2 => operator.outputs.iter().position(|&own| own == tensor)?,
        Op::Slice(slice) if slice.ranges.iter().all(|range| range.step == 1) => {
            [0, width].iter().position(|&start| slice.ranges[rows.len()].start == start)?
        }
        _ => return None,
    };
    (builder.shape(whole) == [rows, &[2 * width]].concat()).then_some((whole, index))
}

/// The first layer's products, the activation and the gate, if the tensor is a feed-forward network's hidden rows.
fn hidden(builder: &Builder, tensor: TensorId) -> Option<(Vec<Layer>, Unary, Option<usize>)> {
    let activated = |own: TensorId| match builder.producer(rows_of(builder, own)?)? {
        (&Op::Unary(function), &[x]) if function != Unary::Detach && builder.dtype(own).is_float() => {
            Some((function, x))
        }
        _ => None,
    };
    if let Some((function, x)) = activated(tensor) {
        return Some((vec![Layer::of(builder, x)?], function, None));
    }
    let product = rows_of(builder, tensor)?;
    builder.either(product, Binary::Mul, |gate, other| {
        let (function, gate) = activated(gate).filter(|_| builder.shape(gate) == builder.shape(other))?;
        match [gate, other].map(|own| half(builder, own)) {
            [Some((whole, gate)), Some(other)] if other == (whole, 1 - gate) => {
                Some((vec![Layer::of(builder, whole)?], function, Some(gate)))
            }
            _ => Some((vec![Layer::of(builder, gate)?, Layer::of(builder, other)?], function, Some(0))),
        }
    })
}

/// The rows, their scores and how many a token has, if the tensor has the weighted sum of each token's rows.
fn weighted_sum(builder: &Builder, tensor: TensorId) -> Option<(Layer, TensorId, u64)> {
    if let Some(orders) = Contraction::of(builder, tensor) {
        return orders.into_iter().find_map(|Contraction { operands: [(rows, labels), (scores, others)], output }| {
            let (tokens, &[slots, features]) = labels.split_last_chunk()?;
            let is_sum = others == [tokens, &[slots]].concat() && output == [tokens, &[features]].concat();
            let is_row = builder.shape(rows).last() == Some(&features.1) && labels.iter().all_unique();
            Some((Layer::of(builder, rows).filter(|_| is_sum && is_row)?, scores, slots.1))
        });
    }
    let (Op::Reduce(reduce), &[terms]) = builder.producer(tensor)? else { return None };
    let (tokens, &[slots, _]) = builder.shape(terms).split_last_chunk()?;
    let is_sum = reduce.reduction == Reduction::Sum && reduce.dimensions == [tokens.len()];
    let product = rows_of(builder, terms).filter(|_| is_sum)?;
    builder.either(product, Binary::Mul, |rows, scores| {
        let (_, leading) = builder.shape(product).split_last()?;
        let is_one_for_each = builder.shape(rows) == builder.shape(product)
            && builder.shape(scores).ends_with(&[1])
            && builder.ty(scores).elements() == leading.iter().product::<u64>();
        Some((Layer::of(builder, rows).filter(|_| is_one_for_each)?, scores, slots))
    })
}

/// The tokens, if the rows are each of them `slots` times in turn.
fn repeated(builder: &Builder, rows: TensorId, slots: u64) -> Option<TensorId> {
    let &features = builder.shape(rows).last()?;
    match builder.producer(plain(builder, rows)) {
        _ if slots == 1 => Some(rows),
        Some((Op::Expand(expand), &[tokens])) => {
            let is_repeat = expand.shape.ends_with(&[slots, features])
                && builder.shape(tokens).ends_with(&[1, features])
                && builder.ty(tokens).elements() * slots == builder.ty(rows).elements();
            is_repeat.then_some(tokens)
        }
        _ => None,
    }
}

/// Two layers of grouped products with an activation between them, and a weighted sum after.
pub fn fuse(builder: &mut Builder, root: TensorId) -> Option<Fusion> {
    let (down, scores, slots) = weighted_sum(builder, root)?;
    let (ups, activation, gate) = hidden(builder, down.x)?;
    let tokens_of = |up: &Layer| {
        let is_alike = up.ids == down.ids && up.transposed == ups[0].transposed;
        repeated(builder, up.x, slots).filter(|_| is_alike).map(|tokens| plain(builder, tokens))
    };
    let x = ups.iter().map(tokens_of).all_equal_value().ok()??;
    let [rows, features] = builder.sizes(down.output).ok()?;
    let tokens = rows.checked_div(slots)?;
    let x = builder.cast(x, builder.dtype(ups[0].x)).ok()?;
    let mut inputs = Vec::new();
    for (input, width) in [(x, features), (down.ids, slots), (scores, slots)] {
        inputs.push(builder.reshape(input, [tokens, width]).ok()?);
    }
    let layers = || [&down].into_iter().chain(&ups);
    inputs.extend(layers().map(|layer| layer.matrices));
    let transposed = [ups[0].transposed, down.transposed];
    let result = builder.op(Experts { activation, gate, transposed, imbalance: builder.imbalance }, &inputs).ok()?;
    let result = builder.reshape(result, builder.shape(root).to_vec()).ok()?;
    let result = builder.cast(result, builder.dtype(root)).ok()?;
    Some(Fusion { result, inner: layers().map(|layer| layer.output).collect() })
}
