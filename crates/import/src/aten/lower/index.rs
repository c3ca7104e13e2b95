//! Reading and writing at indices.

use itertools::Itertools;
use shardwise_graph::{
    DType, TensorId,
    ops::{
        BagPooling, Binary, Concat, Gather, GatherElements, GatherNd, OneHot, ScatterElements, ScatterNd, Unary,
        Update, Where, broadcast_shapes,
    },
};

use super::Lowering;
use crate::aten::call::{Call, Failure, Outcome, Value, given, only_if};
use crate::bags::Bag;

pub fn find(kind: &str) -> Option<Lowering> {
    Some(match kind {
        "embedding" => embedding,
        "index" | "_unsafe_index" => index,
        "index_select" => |call| {
            let rows = call.op(gather(call.dim(0)?), &[call.x()?, call.tensor("index")?])?;
            Ok(call.builder.reshape(rows, call.output_shape())?)
        },
        "gather" => |call| call.op(GatherElements { dimension: call.dim(0)? }, &[call.x()?, call.tensor("index")?]),
        "one_hot" => |call| {
            let (dimension, depth) = (call.shape()?.len(), *given(call.output_shape().last())?);
            call.op(OneHot { dimension, depth, off: 0.0, on: 1.0, dtype: call.dtype() }, &[call.x()?])
        },
        "scatter" => |call| only_if(call.get("reduce").is_none()).and_then(|()| scatter(call, Update::Replace)),
        "scatter_add" => |call| scatter(call, Update::Add),
        "index_add" => |call| scatter_rows(call, Update::Add),
        "index_copy" => |call| scatter_rows(call, Update::Replace),
        "embedding_bag" | "_embedding_bag" => embedding_bag,
        "index_put" => index_put,
        _ => return None,
    })
}

/// Only subscripts count from the end. Elsewhere a negative index is an error, such as an ignored label among ids.
pub fn indexes_from_zero(kind: &str) -> bool {
    find(kind).is_some() && !matches!(kind, "index" | "_unsafe_index" | "index_put")
}

fn gather(dimension: usize) -> Gather {
    Gather { dimension, batch_dimensions: 0 }
}

fn embedding(call: &mut Call) -> Outcome {
    only_if(!call.flag("scale_grad_by_freq", false))?;
    let (ids, padding) = (call.tensor("indices")?, call.int("padding_idx", -1));
    let rows = call.builder.op(gather(0), &[call.x()?, ids]).map_err(Failure::Refused)?;
    if padding < 0 {
        return Ok(rows);
    }
    // The padding row is read like any other, but is not trained.
    let column = call.builder.reshape(ids, [call.builder.shape(ids), &[1]].concat())?;
    let is_padding = call.with_number(Binary::Equal, column, padding as f64)?;
    let untrained = call.op(Unary::Detach, &[rows])?;
    call.op(Where, &[is_padding, untrained, rows])
}

fn embedding_bag(call: &mut Call) -> Outcome {
    only_if(!call.flag("scale_grad_by_freq", false) && call.int("padding_idx", -1) < 0)?;
    let pooling = *given([BagPooling::Sum, BagPooling::Mean, BagPooling::Max].get(call.int("mode", 0) as usize))?;
    let includes_end = call.flag("include_last_offset", false);
    let bag = Bag {
        table: call.tensor("weight")?,
        indices: call.tensor("indices")?,
        weights: call.optional("per_sample_weights"),
        offsets: call.tensor("offsets")?,
    };
    bag.emit(call.builder, pooling, includes_end).map_err(Failure::Refused)
}

/// The dimensions that are indexed, their integer indices, and the shape that those broadcast to.
fn indices(call: &Call) -> Outcome<(Vec<usize>, Vec<TensorId>, Vec<u64>)> {
    let listed = call.list("indices").iter().enumerate();
    let (dimensions, indices): (Vec<_>, Vec<_>) = listed.filter_map(|(at, index)| Some((at, index.tensor()?))).unzip();
    only_if(call.list("indices").len() <= call.shape()?.len())?;
    only_if(!indices.is_empty() && indices.iter().all(|&index| call.builder.dtype(index).bytes() > 1))?;
    let shape = indices.iter().try_fold(Vec::new(), |shape, &it| broadcast_shapes(&shape, call.builder.shape(it)).ok());
    Ok((dimensions, indices, given(shape)?))
}

/// The indices side by side in a last dimension.
fn stacked(call: &mut Call, indices: &[TensorId], shape: &[u64]) -> Outcome {
    let column = |&index: &TensorId| {
        let index = call.builder.cast(index, DType::I64)?;
        let index = call.builder.expand(index, shape)?;
        call.builder.reshape(index, [shape, &[1]].concat())
    };
    let columns: Vec<_> = indices.iter().map(column).try_collect()?;
    call.op(Concat { dimension: shape.len() }, &columns)
}

fn index(call: &mut Call) -> Outcome {
    let (x, table, (dimensions, indices, shape)) = (call.x()?, call.shape()?, indices(call)?);
    let (count, is_leading) = (dimensions.len(), dimensions.iter().copied().eq(0..dimensions.len()));
    let builder = &*call.builder;
    let counts = |at: usize| builder.ty(indices[at]).elements() == table[at] && builder.counts(indices[at], table[at]);
    // Indices that list every entry in order, each along a dimension of its own, only give the table another shape.
    let place = |at: usize| builder.shape(indices[at]).iter().rev().position(|&size| size > 1);
    let is_nested = (0..count).filter_map(place).tuple_windows().all(|(outer, inner)| outer > inner);
    let is_vector = |&index: &TensorId| builder.shape(index).iter().filter(|&&size| size > 1).count() <= 1;
    if is_leading && (0..count).all(counts) && is_nested && indices.iter().all(is_vector) {
        return Ok(call.builder.reshape(x, call.output_shape())?);
    }
    if let [index] = indices[..] {
        return call.op(gather(dimensions[0]), &[x, index]);
    }
    if is_leading && count == 2 && counts(0) && shape.len() == 1 && builder.shape(indices[1]) == [table[0]] {
        return call.op(Gather { dimension: 1, batch_dimensions: 1 }, &[x, indices[1]]);
    }
    let others = (0..table.len()).filter(|at| !dimensions.contains(at));
    let x = call.builder.transpose(x, &dimensions.iter().copied().chain(others).collect_vec())?;
    let places = stacked(call, &indices, &shape)?;
    let picked = call.op(GatherNd { batch_dimensions: 0 }, &[x, places])?;
    // Neighbouring indices keep their place among the dimensions, and others come first.
    let before = if dimensions[count - 1] - dimensions[0] < count { dimensions[0] } else { 0 };
    let mut permutation = Vec::from_iter(0..call.builder.rank(picked));
    permutation[..shape.len() + before].rotate_left(shape.len());
    Ok(call.builder.transpose(picked, &permutation)?)
}

fn scatter(call: &mut Call, update: Update) -> Outcome {
    let (places, updates) = (call.tensor("index")?, call.operand(3)?);
    only_if(call.builder.rank(updates) == 0 || call.builder.shape(updates) == call.builder.shape(places))?;
    let updates = call.builder.expand(updates, call.builder.shape(places).to_vec())?;
    call.op(ScatterElements { dimension: call.dim(0)?, update }, &[call.x()?, places, updates])
}

fn scatter_rows(call: &mut Call, update: Update) -> Outcome {
    let (x, dimension, source) = (call.x()?, call.dim(0)?, call.tensor("source")?);
    let source = call.with_number(Binary::Mul, source, call.number("alpha", 1.0)?)?;
    let places = call.builder.along(call.tensor("index")?, dimension, call.builder.rank(x))?;
    let places = call.builder.expand(places, call.builder.shape(source).to_vec())?;
    call.op(ScatterElements { dimension, update }, &[x, places, source])
}

fn index_put(call: &mut Call) -> Outcome {
    let (x, table, values, adds) = (call.x()?, call.shape()?, call.operand(2)?, call.flag("accumulate", false));
    if let &[Value::Tensor(mask)] = call.list("indices")
        && call.builder.dtype(mask) == DType::Bool
    {
        only_if(!adds && call.builder.rank(values) == 0)?;
        let mut shape = call.builder.shape(mask).to_vec();
        shape.resize(table.len(), 1);
        let mask = call.builder.reshape(mask, shape)?;
        return call.op(Where, &[mask, values, x]);
    }
    let (dimensions, indices, shape) = indices(call)?;
    only_if(dimensions.iter().copied().eq(0..dimensions.len()))?;
    let places = stacked(call, &indices, &shape)?;
    let values = call.builder.expand(values, [&shape, given(table.get(dimensions.len()..))?].concat())?;
    call.op(ScatterNd { update: if adds { Update::Add } else { Update::Replace } }, &[x, places, values])
}
