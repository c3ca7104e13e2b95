//! A sharding into the program that each device runs.
//!
//! [`Flow`] works out how values and gradients move through a graph, whatever the mesh. A [`Sharding`] says how
//! everything is cut, and [`lower`] turns the two into a [`Program`] of forward, backward and optimizer steps.

mod batching;
mod check;
mod flow;
mod interpret;
mod job;
mod lower;
mod node;
mod precision;
mod program;
mod random;
mod sharding;
mod staging;
pub mod tables;

pub use batching::Batching;
pub use check::{CheckError, check, check_blocks};
pub use flow::{Flow, Role, Root, Use};
pub use interpret::{Difference, Reference, Run, RunError, interpret};
pub use job::{Job, Optimizer, Precision, Software};
pub use lower::{Overlap, lower, lower_transposed};
pub use node::{Element, Node, NodeId};
pub use program::{Action, Buffer, BufferId, Call, Content, Pass, Phase, Program, Step, When};
pub use random::random_sharding;
pub use sharding::{Holding, Sharding, Storage};
pub use staging::Staging;
