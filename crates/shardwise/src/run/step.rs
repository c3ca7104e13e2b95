//! The steps of one rank, with every shape, index range and peer worked out.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardwise_graph::{DType, Op};
use shardwise_spmd::When;
use shardwise_spmd::tables::TableStep;

use super::tables::Exchange;
use super::{Cargo, Placed, Region};

/// What one rank does in a step, and what it must know of the other stages.
#[derive(Debug, Default, Serialize)]
pub struct Steps {
    /// Those of its stage's chunks, for one microbatch.
    pub steps: Vec<Step>,
    pub microbatches: u64,
    /// The microbatches that are smaller than the one before them.
    pub smaller: Vec<u64>,
    /// The bytes of the message between each chunk and the next, the same in both directions.
    pub messages: Vec<u64>,
    /// These are of all stages: the graph's outputs, the parameters that get a gradient, and the buffers that are read.
    pub outputs: Vec<Output>,
    pub trained: Vec<String>,
    pub buffers: BTreeSet<String>,
    /// The axes of every collective, and whether it runs in the background. All ranks must make all these groups.
    pub groups: BTreeSet<(Vec<usize>, bool)>,
}

#[derive(Debug, Serialize)]
pub struct Output {
    pub placed: Placed,
    pub dtype: DType,
    pub has_gradient: bool,
    pub stage: u32,
}

/// Inputs and outputs are the numbers of local tensors. Each is written once.
#[derive(Debug, Serialize)]
pub struct Step {
    pub work: Work,
    /// Each takes its place from that microbatch on.
    pub variants: Vec<(u64, Work)>,
    pub chunk: u32,
    /// What is made in the first microbatch alone lasts for all.
    pub when: When,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
    pub is_backward: bool,
    /// Later steps go on while it runs.
    pub background: bool,
}

#[derive(Debug, Serialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Work {
    /// Takes a parameter as it is stored.
    Parameter {
        name: String,
    },
    /// Takes an input or one of the module's buffers as the runtime has it.
    Load {
        name: String,
        is_input: bool,
    },
    /// Takes this rank's shard for each microbatch, so that the whole tensor need not be kept.
    Deal {
        regions: Vec<Region>,
    },
    /// Takes this microbatch's shard of those.
    Pick,
    /// Makes a constant that the graph holds. Either list has its elements, and the other is empty.
    Constant {
        floats: Vec<f64>,
        integers: Vec<i64>,
        shape: Vec<u64>,
        dtype: DType,
    },
    /// Reads the operator's inputs. Writes its outputs, and then whatever else the backward pass needs, if it has one.
    Forward {
        call: Box<Call>,
    },
    /// Reads the inputs and outputs that were kept, the outputs' gradients, and what else the forward pass left.
    /// Writes the gradient of each input that needs one.
    Backward {
        call: Box<Call>,
    },
    /// The cargo travels as one message.
    Move {
        kind: &'static str,
        axes: Vec<usize>,
        cargo: Vec<Cargo>,
        dtypes: Vec<DType>,
        /// This rank comes first along the axes.
        is_first: bool,
    },
    /// All-reduces totals that lie in `.grad`, in place.
    Sum {
        axes: Vec<usize>,
    },
    /// Adds its input to a total that lasts for all microbatches.
    Accumulate {
        dtype: DType,
        home: Option<Home>,
    },
    /// Writes its input into the message that leaves the chunk in this pass, from this byte on.
    Send {
        offset: u64,
    },
    Receive {
        offset: u64,
        shape: Vec<u64>,
        dtype: DType,
    },
    /// Each member sends the others what it has of what they want, and they add up what they receive.
    Halo {
        axes: Vec<usize>,
        member: usize,
        had: Vec<Block>,
        wanted: Vec<Block>,
    },
    Cast {
        dtype: DType,
    },
    Add,
    Tables {
        step: TableStep,
        /// For the steps that no earlier one hands it to.
        exchange: Option<Exchange>,
    },
    Emit {
        output: usize,
    },
    Seed {
        output: usize,
        dtype: DType,
    },
    /// Its inputs must be written before the next step starts.
    Wait,
    /// Hands over a parameter's gradient, laid out as the parameter is stored.
    Deliver {
        name: String,
    },
}

/// The parameter in whose `.grad` a total is kept. Of the ranks that will sum it, only the first keeps what is there.
#[derive(Clone, Debug, Serialize)]
pub struct Home {
    pub name: String,
    pub is_first: bool,
}

/// Some stretches, such as one of each dimension that a window slides over.
pub type Block = Vec<(u64, u64)>;

#[derive(Debug, Serialize)]
pub struct Call {
    pub name: String,
    pub op: Op,
    pub indexes_from_zero: bool,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// This rank's number of indices of the rule's factors, by their names.
    pub factors: BTreeMap<&'static str, u64>,
    /// The kernel combines the rule's rounds of statistics along these axes.
    pub statistics_axes: Vec<usize>,
    /// If the operator is routed, the experts that each member of the group along those axes holds.
    pub experts: Block,
    /// What the first input holds under the window, its halo included.
    pub covered: Block,
    /// It may run again under another strategy, and must then give the same numbers.
    pub on_demand: bool,
}

#[derive(Debug, Serialize)]
pub struct Operand {
    pub region: Region,
    pub dtype: DType,
    pub gradient: bool,
    /// The backward pass is given it.
    pub kept: bool,
}
