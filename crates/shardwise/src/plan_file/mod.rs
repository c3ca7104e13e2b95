//! A plan as users keep it. `docs/plan-file.md` describes each field.

mod check;
mod packed;
mod text;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use shardwise_cost::trace;

pub use self::packed::Packed;
pub use crate::alternatives::Alternatives;
pub use crate::mindspore::record::{MindSporePlan, NamedStrategy};
pub use crate::tables::record::{TablePlan, TablesPlan};
use crate::{Cluster, Cuts, Job, Memory, Method, Objective};

/// The version of the format that this release writes.
pub const FORMAT: u32 = 1;

/// How a model is cut over a cluster. Times are in seconds and sizes in bytes, for one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    #[schemars(extend("const" = FORMAT))]
    pub format: u32,
    pub model: ModelFacts,
    pub cluster: Cluster,
    pub job: Job,
    /// The recipe that was asked for, or a baseline that simulated faster than all that the search found.
    pub recipe: Option<String>,
    pub pins: Vec<String>,
    /// That of one stage.
    pub mesh: Vec<u64>,
    #[serde(default)]
    pub pipeline: Pipeline,
    /// For each axis, the outermost level of the cluster that it crosses.
    pub axis_levels: Vec<String>,
    pub predicted: Prediction,
    pub search: SearchFacts,
    pub baselines: Vec<Baseline>,
    /// The operators that run repeated because they have no rule.
    pub without_rule: Vec<String>,
    pub operators: Vec<OperatorPlan>,
    pub parameters: Vec<ParameterPlan>,
    /// The embedding tables that are placed, and so are not among the parameters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<TablesPlan>,
    /// The best placement, if cutting the tables along the mesh was faster. Only `export` reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unchosen_tables: Option<TablesPlan>,
    /// Only for a MindIR model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mindspore: Option<MindSporePlan>,
    /// Every change of layout, in the order in which they start.
    pub routes: Vec<Transfer>,
    pub inputs: Vec<InputPlan>,
    /// By parameter, or by `operator:output`.
    pub holdings: BTreeMap<String, HoldingPlan>,
    /// Parameters that take the same route travel together until they fill this much.
    pub bucket_bytes: u64,
    /// Gathers start this far ahead of their use.
    pub window_bytes: u64,
    /// The step as it was simulated, for `report` and `explain`. It is packed: JSON, compressed by zlib, in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub timeline: Option<Packed<trace::Trace>>,
    /// The problem that the plan was chosen from, which they solve again. It is packed in the same way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub alternatives: Option<Packed<Alternatives>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pipeline {
    pub stages: u64,
    /// The chunks of each stage. With 1 the schedule is 1F1B, and with more it is interleaved 1F1B.
    pub interleave: u64,
    pub microbatches: u64,
    /// In the order of the ranks, the stages are an axis that comes before this one of the mesh.
    pub stage_axis: usize,
    /// The outermost level of the cluster between two neighbouring stages, if there are two.
    pub level: Option<String>,
    /// Devices that hold the same along these axes each send a piece to the next stage, which gathers the pieces.
    pub scattered_axes: Vec<usize>,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self { stages: 1, interleave: 1, microbatches: 1, stage_axis: 0, level: None, scattered_axes: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelFacts {
    pub name: String,
    pub sizes: BTreeMap<String, u64>,
    /// The global batch.
    pub samples: Option<u64>,
    pub parameters: u64,
    pub trainable_parameters: u64,
    pub forward_flops: u128,
    /// Only with routed experts: how many times its even share of the tokens the busiest device is taken to get.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imbalance: Option<f64>,
    /// Only for a module: its example batch, its modes and the options that shaped its graph.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capture: Option<serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Prediction {
    pub step_seconds: f64,
    pub compute_seconds: f64,
    pub exposed_communication_seconds: f64,
    #[serde(default)]
    pub launch_seconds: f64,
    #[serde(default)]
    pub bubble_seconds: f64,
    pub communication_seconds: f64,
    /// The step if all kernels were shared evenly, and nothing else took time.
    #[serde(default)]
    pub floor_seconds: f64,
    pub peak_bytes: u64,
    pub limit_bytes: u64,
    pub memory: Memory,
    pub samples_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    /// The model's own FLOPs as a share of what the cluster could do in the step.
    pub mfu: f64,
    #[serde(default)]
    pub stages: Vec<StageFigures>,
    /// `None` where no published run is like this job.
    #[serde(default)]
    pub validation: Option<Validation>,
    /// Only if the run's tokens were given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<WholeRun>,
}

/// Steps alone, with no time for checkpoints, evaluation or failures.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WholeRun {
    pub tokens: f64,
    pub days: f64,
    pub device_hours: f64,
    /// In the currency of the price.
    pub cost: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StageFigures {
    /// The step less this stage's bubble.
    pub busy_seconds: f64,
    pub peak_bytes: u64,
}

/// How well the step times of published runs of this kind are predicted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Validation {
    pub runs: u64,
    pub mean_error: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SearchFacts {
    #[serde(default)]
    pub method: Method,
    pub minimised: Objective,
    /// In nanoseconds, or in weighted bytes. Propagation counts exchanges of activations many times over.
    pub objective: u64,
    /// No plan on this mesh that fits, and follows the recipe if there is one, has a lower objective. After propagation,
    /// none that also cuts weights along the pins' tensor-parallel axes.
    pub lower_bound: u64,
    /// How many were searched: none when a recipe was asked for.
    pub meshes: usize,
    /// Wall time after the model was read.
    pub seconds: f64,
    /// The recipe that was asked for as it is with memory to spare, if it had to give up speed to fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsqueezed: Option<Baseline>,
    /// Only the propagate search looks for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<Conflict>,
}

/// Two pins that contradict each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Conflict {
    pub kind: ConflictKind,
    /// In the order in which they were given.
    pub pins: [String; 2],
    pub operators: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ConflictKind {
    /// Both match the operators, and the second holds.
    Overruled,
    /// The operators' outputs are cut as one wants, and are redistributed for the other.
    Redistributed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Baseline {
    pub recipe: String,
    pub fits: bool,
    pub step_seconds: f64,
    pub peak_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OperatorPlan {
    pub name: String,
    pub kind: String,
    pub scope: String,
    pub stage: u32,
    /// The stages take the chunks in turn.
    #[serde(default)]
    pub chunk: u32,
    /// Its results are not kept, and it runs again if the backward pass needs one.
    #[serde(default)]
    pub recomputed: bool,
    /// For each input, into how many pieces each dimension is cut.
    pub strategy: Cuts,
    /// What each mesh axis cuts, in words. `None` where the work is repeated.
    pub cuts: Vec<Option<String>>,
    /// Layouts, in the notation of `docs/plan-file.md`.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The parameters that it reads.
    pub parameters: Vec<String>,
    pub forward_flops: u128,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ParameterPlan {
    pub name: String,
    pub elements: u64,
    pub trainable: bool,
    /// Each of them stores it.
    #[serde(default = "first_stage")]
    pub stages: Vec<u32>,
    /// Its layout in use, between the forward and the backward pass, and between steps.
    pub used: String,
    pub rest: String,
    pub state: String,
    /// The axes along which it is stored cut and gathered for use.
    pub gathered_axes: Vec<usize>,
    /// Those of them along which it is also let go after the forward pass.
    pub released_axes: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InputPlan {
    pub name: String,
    pub shape: Vec<u64>,
    pub batch_dimension: usize,
    /// A device reads only its own samples along these axes, outermost cut first.
    pub batch_axes: Vec<usize>,
}

/// The layouts of the one copy of a tensor that its consumers read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldingPlan {
    pub used: String,
    pub gradient: String,
    pub rest: String,
    pub state: String,
    /// The gradient also has a buffer of its own before it is cut.
    pub whole_gradient: bool,
}

/// One hop of a route, a send to another stage, or an operator's exchange of statistics or of a halo, which has no layouts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub tensor: String,
    pub gradient: bool,
    pub backward: bool,
    pub kind: String,
    pub axes: Vec<usize>,
    pub group_size: u64,
    /// Of the largest local tensor that enters it.
    pub bytes: u64,
    pub from: String,
    pub to: String,
    #[serde(default)]
    pub stage: u32,
    /// In each step: once, or for each microbatch.
    #[serde(default = "once")]
    pub times: u64,
}

fn first_stage() -> Vec<u32> {
    vec![0]
}

fn once() -> u64 {
    1
}
