//! One choice per variable, at the least cost within a memory limit.
//!
//! ```
//! use shardwise_solver::{Choice, Limits, Problem, Solver};
//!
//! let fast = Choice { row: 0, cost: 10, bytes: 8, scratch: 0 };
//! let small = Choice { row: 1, cost: 14, bytes: 1, scratch: 0 };
//! let mut problem = Problem::default();
//! let domain = problem.add_domain(2, vec![fast, small]);
//! let switch = problem.add_table(2, 2, vec![0, 1, 1, 0]);
//! let (a, b) = (problem.add_variable(domain), problem.add_variable(domain));
//! problem.connect(a, b, switch);
//!
//! let mut solver = Solver::new(&problem);
//! assert_eq!(solver.solve(Limits::NONE).unwrap().cost, 20);
//! assert_eq!(solver.solve(Limits { bytes: 9, ..Limits::NONE }).unwrap().cost, 25);
//! ```

mod fit;
mod forced;
mod instance;
mod min_plus;
mod price;
mod problem;
mod ragged;
mod reduction;
mod relaxation;
mod replay;
mod search;
mod solver;
mod stored;
mod tangle;

pub use instance::{Instance, Malformed, Peak};
pub use problem::{Choice, DomainId, Problem, TableId, Totals, VariableId};
pub use search::{Best, Overfull, Stop, Watch};
pub use solver::{Limits, Solution, Solver, Unsolved};
pub use stored::Stored;
