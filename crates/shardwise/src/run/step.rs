//! The steps of one rank, with every shape, index range and peer worked out.

use std::collections::BTreeMap;

use serde::Serialize;
use shardwise_graph::{DType, Op};

use super::{Cargo, Placed, Region};

/// Inputs and outputs are the numbers of local tensors. Each is written once.
#[derive(Debug, Serialize)]
pub struct Step {
    pub work: Work,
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
    Emit {
        output: usize,
        name: String,
        placed: Placed,
        has_gradient: bool,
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

/// Some stretches, such as one of each dimension that a window slides over.
pub type Block = Vec<(u64, u64)>;

#[derive(Debug, Serialize)]
pub struct Call {
    pub name: String,
    pub op: Op,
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
