//! One accelerator, and the time that kernels take on it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwise_graph::DType;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Device {
    pub name: String,
    /// What the device reports, which is not always what its name says.
    pub memory_bytes: u64,
    /// What a plan leaves for the runtime, communication buffers and fragmentation. Less than `memory_bytes`.
    pub reserve_bytes: u64,
    /// Peak bytes per second.
    pub memory_bandwidth: f64,
    /// The share of `memory_bandwidth` that large kernels reach.
    pub memory_efficiency: f64,
    /// Peak bytes per second between the device and its host's memory, in each direction.
    pub host_bandwidth: f64,
    /// Peak FLOP/s of dense matrix products on 16-bit floats.
    pub bf16_flops: f64,
    /// Peak FLOP/s on 32-bit floats.
    pub fp32_flops: f64,
    /// The share of peak FLOP/s that large kernels sustain.
    pub compute_efficiency: f64,
    /// The share of peak FLOP/s that PyTorch's own flash attention sustains. The default is half of `compute_efficiency`.
    #[serde(default)]
    pub attention_efficiency: Option<f64>,
    /// What a kernel takes however little it does.
    pub kernel_seconds: f64,
}

/// What some kernels do on one device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub flops: f64,
    pub dtype: DType,
    /// Read and written.
    pub bytes: f64,
    pub kernels: u32,
}

impl Device {
    /// Integers are taken to run at the 32-bit rate, and 64-bit floats at half of it.
    pub fn peak_flops(&self, dtype: DType) -> f64 {
        match dtype {
            DType::F16 | DType::Bf16 => self.bf16_flops,
            DType::F64 => self.fp32_flops / 2.0,
            _ => self.fp32_flops,
        }
    }

    /// A roofline with a rounded corner: arithmetic and memory traffic overlap least when they are balanced, and less
    /// of either is always faster.
    pub fn seconds(&self, work: &Work) -> f64 {
        let compute = work.flops / (self.peak_flops(work.dtype) * self.compute_efficiency);
        let memory = work.bytes / (self.memory_bandwidth * self.memory_efficiency);
        let busy = (compute * compute + memory * memory).sqrt();
        if busy > 0.0 { busy + f64::from(work.kernels) * self.kernel_seconds } else { 0.0 }
    }
}
