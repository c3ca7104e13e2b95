//! Views of a plan for people.

mod breakdown;
mod cuts;
mod diff;
mod explain;
mod fold;
mod op;
mod page;
mod perfetto;
mod played;
mod shortfall;
mod stages;
mod summary;
mod sweep;
mod table;
mod tables;
mod units;
mod verdict;
mod words;

pub use diff::diff;
pub use explain::explain;
pub use op::{operator, ranking};
pub use page::{notebook_cell, page};
pub use perfetto::trace;
pub use shortfall::shortfall;
pub use summary::summary;
pub use sweep::sweep;
pub use verdict::verdict;

/// One answer in both the forms that commands print.
pub struct View {
    pub text: String,
    pub json: String,
}

impl View {
    fn new(text: String, facts: &impl serde::Serialize) -> Self {
        Self { text, json: serde_json::to_string_pretty(facts).expect("it is plain data") + "\n" }
    }
}
