//! How large a model may be. `docs/limits.md` states these.

use shardwise_graph::{Graph, Op, TensorType, ops::Unary};

use crate::error::{Result, ensure};

pub const MOST_OPERATORS: usize = 1_000_000;
/// The most inputs of one operator, and the most outputs.
pub const MOST_OPERANDS: u64 = 1 << 14;
/// As in NumPy and PyTorch.
const MOST_DIMENSIONS: usize = 64;
/// Of all the constants that are worked out while a model is read.
pub const MOST_FOLDED_ELEMENTS: u64 = 1 << 26;
/// With gradients and an optimizer's state, a model's bytes then still fit in 64 bits.
const MOST_ELEMENTS: u128 = 1 << 58;
const MOST_PARAMETERS: u64 = 1 << 50;

pub fn check_type(ty: &TensorType) -> Result<()> {
    let rank = ty.shape.len();
    ensure!(rank <= MOST_DIMENSIONS, "a tensor has {rank} dimensions, and the limit is {MOST_DIMENSIONS}");
    Op::from(Unary::Identity).infer(&[ty])?;
    Ok(())
}

pub fn check_operands(count: usize) -> Result<()> {
    ensure!(count as u64 <= MOST_OPERANDS, "it has {count} inputs or outputs, and the limit is {MOST_OPERANDS}");
    Ok(())
}

pub fn check_operators(count: usize) -> Result<()> {
    ensure!(count <= MOST_OPERATORS, "the model has more than the limit of {MOST_OPERATORS} operators");
    Ok(())
}

pub fn check_total(graph: &Graph) -> Result<()> {
    let total: u128 = graph.tensors.iter().map(|tensor| u128::from(tensor.ty.elements())).sum();
    ensure!(
        total <= MOST_ELEMENTS,
        "the model is too large: its tensors have {total:.1e} elements, and the limit is 2^58"
    );
    let count = graph.parameters();
    ensure!(count <= MOST_PARAMETERS, "the model is too large: it has {count:.1e} parameters, and the limit is 2^50");
    Ok(())
}
