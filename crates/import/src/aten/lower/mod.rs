//! ATen operators as ours. Each file finds the lowerings of one family by the operator's name.

mod complex;
mod elementwise;
mod image;
mod index;
mod linear;
mod loss;
mod norm;
mod reduce;
mod shape;
mod source;
mod view;

use std::borrow::Cow;

use shardwise_graph::{Op, TensorId};

pub use self::{complex::lower_pairs, index::indexes_from_zero};
use super::call::{Call, Failure, Outcome, only_if};
use crate::error::error;

type Lowering = fn(&mut Call) -> Outcome;

pub enum Lowered {
    New(Vec<TensorId>),
    /// They share the memory of the first argument, from which their steps lead to them.
    Views(Vec<(TensorId, Vec<Op>)>),
}

/// The name of an ATen operator's form that gives a new tensor, and whether this one writes to its first argument.
/// Other operators have no name.
pub fn kind(target: &str) -> (Cow<'_, str>, bool) {
    let name = target.strip_prefix("aten.").and_then(|rest| rest.split('.').next()).unwrap_or_default();
    match name.strip_prefix("__").and_then(|name| name.strip_suffix("__")) {
        Some(symbol) => (format!("bitwise_{}", symbol.trim_start_matches('i')).into(), symbol.starts_with('i')),
        None => (name.trim_end_matches('_').into(), name.ends_with('_')),
    }
}

/// Whether an operator that may have no rule gives a view.
pub fn is_view(kind: &str) -> bool {
    view::find(kind).is_some()
        || matches!(kind, "unfold" | "diagonal" | "linalg_diagonal" | "real" | "hsplit" | "vsplit")
}

pub fn lower(kind: &str, call: &mut Call) -> Outcome<Lowered> {
    if matches!(kind, "as_strided" | "as_strided_scatter" | "set" | "resize" | "resize_as") {
        return Err(Failure::Refused(error!("it depends on how tensors lie in memory; use views such as `unfold`")));
    }
    let families = [elementwise::find, linear::find, norm::find, shape::find, source::find, index::find, image::find];
    let mut lowered = if let Some(lowering) = view::find(kind) {
        lowering(call)?
    } else if let Some(lowering) = reduce::find(kind).or_else(|| shape::find_several(kind)) {
        Lowered::New(lowering(call)?)
    } else if let Some(function) = elementwise::unary(kind) {
        Lowered::New(vec![call.on_x(function)?])
    } else {
        let lowering = families.iter().find_map(|find| find(kind)).or_else(|| loss::find(kind));
        Lowered::New(vec![lowering.ok_or(Failure::NoRule)?(call)?])
    };
    match &mut lowered {
        Lowered::New(tensors) => {
            only_if(tensors.len() <= call.types.len())?;
            for (tensor, ty) in tensors.iter_mut().zip(&call.types) {
                only_if(call.builder.shape(*tensor) == ty.shape)?;
                *tensor = call.builder.cast(*tensor, ty.dtype)?;
            }
        }
        Lowered::Views(views) => only_if(views.iter().map(|(tensor, _)| call.builder.ty(*tensor)).eq(&call.types))?,
    }
    Ok(lowered)
}
