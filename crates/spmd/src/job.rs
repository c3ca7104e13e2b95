//! What one step does with a model.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_graph::DType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    #[default]
    Adam,
    /// Without momentum.
    Sgd,
    Adagrad,
}

impl Optimizer {
    /// The numbers that it keeps for each weight.
    pub fn moments(self) -> u64 {
        match self {
            Self::Adam => 2,
            Self::Adagrad => 1,
            Self::Sgd => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Compute in bf16. Trained weights, their gradients and the optimizer's state stay in fp32.
    #[default]
    Bf16,
    Fp32,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::Bf16,
            Self::Fp32 => DType::F32,
        }
    }
}

/// Whose kernels and overheads a prediction assumes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Software {
    #[default]
    TorchEager,
    TorchCompile,
    /// Whichever of the next two was measured on the device.
    Megatron,
    /// With Transformer Engine.
    MegatronCore,
    /// Before flash attention and overlapped gradient sums.
    #[serde(rename = "megatron-2022")]
    Megatron2022,
}

impl Software {
    pub const ALL: [Self; 5] =
        [Self::TorchEager, Self::TorchCompile, Self::Megatron, Self::MegatronCore, Self::Megatron2022];

    pub fn name(self) -> &'static str {
        match self {
            Self::TorchEager => "torch-eager",
            Self::TorchCompile => "torch-compile",
            Self::Megatron => "megatron",
            Self::MegatronCore => "megatron-core",
            Self::Megatron2022 => "megatron-2022",
        }
    }

    /// Megatron sums gradients within their own buffer, and runs all of a recomputed stretch again, needed or not.
    pub fn is_megatron(self) -> bool {
        !matches!(self, Self::TorchEager | Self::TorchCompile)
    }

    pub fn fuses_attention(self) -> bool {
        self != Self::Megatron2022
    }

    /// What lies between two element-wise operators is not kept.
    pub fn fuses_elementwise(self) -> bool {
        self != Self::TorchEager
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// The forward pass alone, in place of a training step.
    pub inference: bool,
    pub optimizer: Optimizer,
    pub precision: Precision,
    #[serde(default)]
    pub software: Software,
}
