//! Meshes, layouts, strategies and the routes between layouts.
//!
//! A [`Layout`] cuts *parts* of a tensor's dimensions, which [`Refinement`] finds, so reshapes move no data. A
//! [`Strategy`] cuts an operator's factors and so gives each operand its layout. A [`Router`] finds the cheapest
//! [`Route`] from one layout to another.

mod collective;
mod cuts;
mod halo;
mod layout;
mod mesh;
mod moves;
mod pieces;
mod refine;
mod route;
mod router;
mod routing;
mod shape;
mod strategy;
mod varying;

pub use collective::Collective;
pub use cuts::{Cuts, CutsError};
pub use halo::{Halo, Stretches};
pub use layout::{Layout, Layouts, PartId, Placement};
pub use mesh::{Axes, Mesh, MeshError};
pub use pieces::{StrategyError, divisors};
pub use refine::Refinement;
pub use route::{Hop, Move, Route};
pub use router::Router;
pub use shape::{Part, Shape};
pub use strategy::{Port, RefinedRule, Strategy};
