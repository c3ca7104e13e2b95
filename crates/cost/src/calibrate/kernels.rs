//! Timed kernels, and the constants of a device that predict them.

use itertools::Itertools;
use serde::Deserialize;
use shardwise_graph::DType;

use super::{mean, simplex};
use crate::{Device, Work};

#[derive(Clone, Debug, Deserialize)]
pub struct DeviceTimes {
    pub name: String,
    pub is_cpu: bool,
    pub memory_bytes: u64,
    /// Bytes per second in a large copy from the host.
    pub host_bandwidth: f64,
    /// Large products in both types, large sums, and a kernel that does next to nothing.
    pub kernels: Vec<KernelTime>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct KernelTime {
    pub is_bf16: bool,
    pub flops: f64,
    /// Read and written.
    pub bytes: f64,
    pub seconds: f64,
}

impl KernelTime {
    pub fn work(&self) -> Work {
        let dtype = if self.is_bf16 { DType::Bf16 } else { DType::F32 };
        Work { flops: self.flops, dtype, bytes: self.bytes, kernels: 1 }
    }
}

/// `base` with the rates that were reached as its peaks, and its mean error on `times`.
pub fn fit_device(base: &Device, times: &[KernelTime]) -> (Device, f64) {
    let device = |constants: &[f64]| Device {
        bf16_flops: constants[0],
        fp32_flops: constants[1],
        memory_bandwidth: constants[2],
        kernel_seconds: constants[3],
        compute_efficiency: 1.0,
        memory_efficiency: 1.0,
        ..base.clone()
    };
    let error = |constants: &[f64]| {
        let device = device(constants);
        mean(&times.iter().map(|time| (device.seconds(&time.work()) / time.seconds - 1.0).abs()).collect_vec())
    };
    let best =
        |amount: fn(&KernelTime) -> f64| times.iter().map(|time| amount(time) / time.seconds).fold(1.0, f64::max);
    let guess = [
        best(|time| if time.is_bf16 { time.flops } else { 0.0 }),
        best(|time| if time.is_bf16 { 0.0 } else { time.flops }),
        best(|time| time.bytes),
        1.0 / best(|_| 1.0),
    ];
    let (constants, _) = simplex::fit(&guess, &guess, error);
    (device(&constants), error(&constants))
}
