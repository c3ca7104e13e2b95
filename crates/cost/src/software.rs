//! What each kind of software makes of a device. The constants are fitted to the runs in `docs/accuracy.md`.

use shardwise_spmd::Software;

use crate::Device;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The rate of its matrix products, as a multiple of the device's `compute_efficiency`.
    pub products: f64,
    /// The rate of its fused attention, as a multiple of the device's `attention_efficiency`.
    pub attention: f64,
    /// The memory traffic of its other kernels, as a multiple of one pass over each operator's operands.
    pub traffic: f64,
    /// What the host takes to issue an operator or a collective.
    pub launch_seconds: f64,
    /// How long the device stands still for a collective that it needs, as a multiple of that collective's time alone.
    pub exchange: f64,
    /// The share of a background collective's time that the kernels beside it lose. At 1, nothing overlaps.
    pub interference: f64,
}

impl Profile {
    pub fn of(software: Software) -> Self {
        let [products, attention, traffic, launch_seconds, exchange, interference] = match software {
            Software::TorchEager => [0.95, 0.6, 1.85, 115e-6, 1.18, 0.2],
            Software::TorchCompile => [1.0, 1.0, 1.15, 20e-6, 0.85, 0.17],
            Software::Megatron | Software::MegatronCore => [1.05, 2.25, 1.1, 70e-6, 1.2, 0.14],
            Software::Megatron2022 => [1.03, 1.0, 1.15, 140e-6, 0.95, 1.0],
        };
        Self { products, attention, traffic, launch_seconds, exchange, interference }
    }

    pub(crate) fn overlaps(&self) -> bool {
        self.interference < 1.0
    }
}

impl Device {
    /// The published Megatron runs on A100s are all older than flash attention, and those on later devices all newer.
    pub fn version_of(&self, software: Software) -> Software {
        match software {
            Software::Megatron if self.name.starts_with("A100") => Software::Megatron2022,
            Software::Megatron => Software::MegatronCore,
            other => other,
        }
    }
}
