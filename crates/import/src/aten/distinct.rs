//! `torch.unique`, whose length is known only at run time.
//!
//! Its values are given their bound as their length, which is right only as long as nothing can tell. So they may only
//! be looked up in a table, and the rows only be expanded again by the inverse.

use itertools::Itertools;
use shardwise_graph::ops::{Gather, Unique};
use shardwise_graph::{Op, TensorId};

use super::call::{Call, Value};
use crate::error::{Result, ensure, error};

pub const ONLY_LOOKUPS: &str = "the length of torch.unique's result is known only at run time, so it can only be used \
                                as in `table(distinct)[inverse]`";

const ROWS: Gather = Gather { dimension: 0, batch_dimensions: 0 };

/// A call's outputs, if it makes or reads distinct values. `varies` says of each tensor argument whether its length does.
pub fn lower(kind: &str, call: &mut Call, varies: &[bool]) -> Result<Option<Vec<TensorId>>> {
    let tensors = call.arguments.iter().flat_map(|(_, value)| match value {
        Value::List(values) => values.iter().map(Value::tensor).collect(),
        Value::Tensor(tensor) => vec![Some(*tensor)],
        _ => Vec::new(),
    });
    let tensors = tensors.collect_vec();
    let is_plain =
        call.int("padding_idx", -1) < 0 && !call.flag("scale_grad_by_freq", false) && call.int("dim", 0) == 0;
    let has_inverse = call.flag("return_inverse", false) && !call.flag("return_counts", false);
    let builder = &mut *call.builder;
    Ok(Some(match (kind, &tensors[..], varies) {
        ("_unique2", &[Some(ids)], [false]) => {
            ensure!(has_inverse && !builder.dtype(ids).is_float(), "{ONLY_LOOKUPS}");
            let outputs = builder.apply(Unique { dimension: None, sorted: true }, &[ids])?;
            vec![outputs[0], builder.reshape(outputs[2], builder.shape(ids).to_vec())?, outputs[3]]
        }
        (_, _, varies) if !varies.contains(&true) => return Ok(None),
        ("embedding" | "index" | "index_select", &[Some(table), Some(picks)], &[is_expansion, is_lookup]) => {
            let unique = |tensor| builder.producer_id(tensor).map(|id| &builder.graph.operators[id]);
            let is_output = |tensor, of, at: usize| {
                unique(of).is_some_and(|own| matches!(own.op, Op::Unique(_)) && own.outputs[at] == tensor)
            };
            let is_sound = match builder.producer(table) {
                _ if !is_expansion => is_output(picks, picks, 0),
                Some((Op::Gather(_), &[_, distinct])) => {
                    !is_lookup && is_output(builder.unreshaped(picks), distinct, 2)
                }
                _ => false,
            };
            ensure!(is_plain && is_sound, "{ONLY_LOOKUPS}");
            vec![builder.op(ROWS, &[table, picks])?]
        }
        _ => return Err(error!("{ONLY_LOOKUPS}")),
    }))
}
