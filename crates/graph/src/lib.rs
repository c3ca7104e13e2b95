//! Tensors, operators and their sharding rules.
//!
//! A [`Graph`] is a model's forward pass with every size known. Each operator has one [`Rule`], from which its
//! strategies, collectives, FLOPs and backward pass all follow, so no search, cost or layout code names an
//! operator.

mod builder;
mod display;
mod dtype_names;
mod graph;
pub mod ops;
mod routing;
mod rule;
mod tensor;

pub use graph::{Graph, Operator, OperatorId};
pub use ops::{Op, ShapeError};
pub use routing::{Imbalance, Leg, Routing};
pub use rule::{
    Combine, Dimension, Factor, FactorId, FactorKind, Keep, Kept, Operand, Product, Reach, Rule, Statistics, Traffic,
};
pub use tensor::{DType, Source, Tensor, TensorId, TensorType, Values};
