//! A problem in the file format of the ASPLOS/EuroSys 2025 contest on intra-operator parallelism.

mod list;
mod read;
mod scanner;
mod unzipped;
mod write;

use std::ops::Range;

use index_vec::IndexVec;
use itertools::{Itertools, izip};

pub(crate) use self::list::List;
pub use self::scanner::Malformed;

index_vec::define_index_type! {
    pub(crate) struct ListId = u32;
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub costs: ListId,
    pub usages: ListId,
    pub interval: Range<i64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Edge {
    pub ends: [usize; 2],
    /// Row-major, with a row for each strategy of the first end.
    pub costs: ListId,
}

/// Nodes that each take one strategy, with costs on nodes and edges, and a limit on the usage of the nodes that are
/// live at any one time.
#[derive(Clone, Debug)]
pub struct Instance {
    pub(crate) lists: IndexVec<ListId, List>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) edges: Vec<Edge>,
    pub(crate) limit: Option<u64>,
}

/// The most that is in use at once, and the first time at which it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peak {
    pub usage: u128,
    pub time: i64,
}

impl Instance {
    /// This cost marks a choice as forbidden. It is summed like any other, so it is taken only if nothing else fits.
    pub const FORBIDDEN: u64 = 1_000_000_000_000_000_000;
    /// The usages within the limit add up to no more, so that 64 bits hold any sum or difference of them.
    pub(crate) const MOST_USAGE: u128 = 1 << 60;

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn edges(&self) -> usize {
        self.edges.len()
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub(crate) fn strategies(&self, node: usize) -> usize {
        self.lists[self.nodes[node].costs].len()
    }

    /// # Panics
    /// If `choices` does not hold a strategy for each node.
    pub fn cost(&self, choices: &[usize]) -> u128 {
        let nodes = self.nodes.iter().zip_eq(choices).map(|(node, &choice)| self.lists[node.costs].get(choice));
        let edges = self
            .edges
            .iter()
            .map(|&Edge { ends: [a, b], costs }| self.lists[costs].get(choices[a] * self.strategies(b) + choices[b]));
        nodes.chain(edges).map(u128::from).sum()
    }

    pub fn peak(&self, choices: &[usize]) -> Peak {
        let live = izip!(&self.nodes, choices).filter(|(node, _)| !node.interval.is_empty());
        let changes = live.flat_map(|(node, &choice)| {
            let usage = i128::from(self.lists[node.usages].get(choice));
            [(node.interval.start, usage), (node.interval.end, -usage)]
        });
        // At any one time, what ends is sorted before what starts.
        let (mut usage, mut peak) = (0, Peak::default());
        for (time, change) in changes.sorted_unstable() {
            usage += change;
            if usage as u128 > peak.usage {
                peak = Peak { usage: usage as u128, time };
            }
        }
        peak
    }

    /// The choices that use the least at every time: if these do not fit, none do.
    pub(crate) fn leanest(&self) -> Vec<usize> {
        let leanest = |node: &Node| izip!(self.lists[node.usages].iter(), self.lists[node.costs].iter()).position_min();
        self.nodes.iter().map(|node| leanest(node).expect("every node has a strategy")).collect()
    }
}
