//! The steps of one microbatch. Every device runs those of its stage's chunks, on its own shards.

use index_vec::IndexVec;
use shardwise_graph::{Combine, DType, Graph, OperatorId, TensorId};
use shardwise_layout::{Axes, Layout, Mesh, Move, Strategy};
use smallvec::SmallVec;

use crate::tables::TableStep;

index_vec::define_index_type! {
    pub struct BufferId = u32;
}

#[derive(Clone, Debug)]
pub struct Program {
    /// That of one stage. With several microbatches, they are one more axis at its end.
    pub mesh: Mesh,
    pub microbatches: u64,
    /// They take the chunks in turn.
    pub stages: u32,
    pub chunks: u32,
    pub buffers: IndexVec<BufferId, Buffer>,
    /// Each chunk's forward pass, then their backward passes from the last, then the optimizer.
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Value(TensorId),
    Gradient(TensorId),
    /// The optimizer's state for a parameter.
    Moments(TensorId),
    /// An operator's statistics, a by-product that its backward pass reads, or its first input or that input's gradient
    /// with a halo. The layout is the operator's strategy.
    Internal(OperatorId),
}

/// A local tensor. At most one step writes it; those that none writes are there when the step begins.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub content: Content,
    pub layout: Layout,
    pub dtype: DType,
    /// Of the largest shard.
    pub bytes: u64,
    /// The buffer whose memory it shares, as a view shares its input's; otherwise itself.
    pub home: BufferId,
    /// Its memory is held for the whole step.
    pub resident: bool,
    pub chunk: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Forward,
    Backward,
    Optimizer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Reads the operator's inputs. Writes its outputs, then the extras among [`Node::kept`](crate::Node::kept).
    Forward,
    /// Reads [`Node::kept`](crate::Node::kept), then the gradients of the outputs that have one. Writes the gradients of
    /// the inputs that need one.
    Backward,
}

/// An operator run on local shards. When a normalised factor is cut, it also reads the combined statistics of all
/// earlier rounds of its pass, after its other inputs. When a windowed factor is cut, its first input and that
/// input's gradient have their halos.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub operator: OperatorId,
    pub strategy: Strategy,
    pub pass: Pass,
    /// When set, the call writes only this shard's statistic for that round.
    pub round: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Takes this device's shard of a graph input or a constant.
    Load,
    Call(Call),
    /// Forward, widens the operator's first input to all that the device's windows cover. Backward, returns the borders
    /// of that input's gradient to their owners, which add them.
    Halo {
        operator: OperatorId,
        axes: Axes,
        pass: Pass,
    },
    /// All-reduces a statistic, all-gathers one that is joined, or sends rows to their experts or back.
    Combine {
        combine: Combine,
        axes: Axes,
    },
    /// Takes each input to the layout of the output at the same place. Several are one bucket, sent as one message.
    Move {
        kind: Move,
        axes: Axes,
    },
    /// Converts each input to the type of the output at the same place.
    Cast,
    /// Sums two terms of a gradient.
    Add,
    /// Adds each input to the running total at the same place, in that total's type: an all-reduce along the microbatches.
    Accumulate,
    /// Hands a value to the next chunk or a gradient to the one before, each device to its counterpart.
    Send,
    /// Sums the gradients that several chunks have of one parameter, for all of them.
    Pool,
    /// Hands a graph output to the user.
    Emit,
    /// Takes the gradient that arrives at a graph output.
    Seed,
    /// Holds its inputs' memory until they are all written.
    Wait,
    /// Applies the optimizer to a parameter's stored value, gradient and moments.
    Update,
    Tables(TableStep),
}

/// In which microbatches a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum When {
    Each,
    First,
    Last,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub phase: Phase,
    pub chunk: u32,
    pub when: When,
    /// The planned operator for which it is done.
    pub serves: OperatorId,
    pub action: Action,
    pub inputs: SmallVec<[BufferId; 4]>,
    pub outputs: SmallVec<[BufferId; 4]>,
    /// Later steps go on while it runs, until one needs its outputs.
    pub background: bool,
}

impl Program {
    /// The axis along which the microbatches lie, or none.
    pub fn microbatch_axis(&self) -> Axes {
        if self.microbatches > 1 { Axes::of(self.mesh.rank() - 1) } else { Axes::NONE }
    }

    /// A layout within one microbatch.
    pub fn on_devices(&self, layout: &Layout) -> Layout {
        if self.microbatches > 1 { layout.without_last_axis().0 } else { layout.clone() }
    }

    pub fn stage_of(&self, chunk: u32) -> u32 {
        chunk % self.stages
    }
}

impl Content {
    pub(crate) fn describe(self, graph: &Graph) -> String {
        match self {
            Self::Value(tensor) => format!("'{}'", graph.tensors[tensor].name),
            Self::Gradient(tensor) => format!("the gradient of '{}'", graph.tensors[tensor].name),
            Self::Moments(tensor) => format!("the moments of '{}'", graph.tensors[tensor].name),
            Self::Internal(operator) => format!("an internal result of '{}'", graph.operators[operator].name),
        }
    }
}

impl Step {
    /// The steps of one chunk's pass share it, and it rises through the program.
    pub fn pass_order(&self) -> (Phase, u32) {
        match self.phase {
            Phase::Forward => (self.phase, self.chunk),
            Phase::Backward => (self.phase, u32::MAX - self.chunk),
            Phase::Optimizer => (self.phase, 0),
        }
    }

    /// The strategy of the operator whose halo this step exchanges.
    pub fn halo_strategy(&self, program: &Program) -> Strategy {
        let is_forward = matches!(self.action, Action::Halo { pass: Pass::Forward, .. });
        Strategy(program.buffers[if is_forward { self.outputs[0] } else { self.inputs[0] }].layout.clone())
    }

    pub(crate) fn describe(&self, program: &Program, graph: &Graph) -> String {
        let action = match &self.action {
            Action::Call(call) => {
                let (pass, operator) = (format!("{:?}", call.pass), &graph.operators[call.operator]);
                return format!("{} {} '{}'", pass.to_lowercase(), operator.op.kind(), operator.name);
            }
            Action::Halo { operator, .. } => return format!("halo exchange of '{}'", graph.operators[*operator].name),
            Action::Move { kind, .. } => kind.name().to_owned(),
            Action::Tables(step) => return format!("the tables' step {step:?}"),
            Action::Combine { .. } => "combine".to_owned(),
            other => format!("{other:?}").to_lowercase(),
        };
        match self.inputs.iter().chain(&self.outputs).next() {
            Some(&first) => format!("{action} of {}", program.buffers[first].content.describe(graph)),
            None => action,
        }
    }
}
