//! The ways in which a group of devices exchanges data.

use shardwise_graph::Combine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Collective {
    AllGather,
    ReduceScatter,
    AllReduce,
    AllToAll,
    /// Each device sends its whole shard to one other.
    Permute,
}

impl Collective {
    /// The one that makes a round of statistics.
    pub fn combining(how: Combine) -> Self {
        match how {
            Combine::Join => Self::AllGather,
            Combine::Route(_) => Self::AllToAll,
            _ => Self::AllReduce,
        }
    }

    /// The name in plan files.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllReduce => "all_reduce",
            Self::AllToAll => "all_to_all",
            Self::Permute => "permute",
        }
    }
}
