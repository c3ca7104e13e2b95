//! One job on several numbers of devices.

use serde::Serialize;

use crate::{Cluster, Error, Model, Options, Plan, plan};

/// What one number of devices gives.
#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    pub devices: u64,
    pub limit_bytes: u64,
    /// The plan's peak or, where nothing fits, the least that any plan was found to need.
    pub peak_bytes: u64,
    pub plan: Option<Plan>,
}

/// The global batch is the same on all the clusters.
pub fn sweep(model: &Model, clusters: &[Cluster], options: &Options) -> Result<Vec<Sizing>, Error> {
    let sizing = |cluster: &Cluster| {
        let (peak_bytes, plan) = match plan(model, cluster, options) {
            Ok(plan) => (plan.predicted.peak_bytes, Some(plan)),
            Err(Error::NothingFits(shortfall)) => (shortfall.least_bytes, None),
            Err(other) => return Err(other),
        };
        Ok(Sizing { devices: cluster.devices, limit_bytes: options.limit_bytes(cluster), peak_bytes, plan })
    };
    clusters.iter().map(sizing).collect()
}
