//! Views of a plan for people.

mod cuts;
mod fold;
mod op;
mod shortfall;
mod stages;
mod summary;
mod sweep;
mod table;
mod tables;
mod units;
mod verdict;

pub use op::{operator, ranking};
pub use shortfall::shortfall;
pub use summary::summary;
pub use sweep::sweep;
pub use verdict::verdict;
