//! One job on several numbers of devices.

use serde::Serialize;

use crate::{Cluster, Error, Model, Options, Plan, plan};

/// What one number of devices gives.
#[derive(Clone, Debug, Serialize)]
pub struct Sizing {
    pub devices: u64,
    pub limit_bytes: u64,
    /// The plan's peak or, where nothing fits, the least that any plan was found to need.
    pub peak_bytes: Option<u64>,
    pub plan: Option<Plan>,
    /// Why the options cannot be laid on this many devices. It then has no peak.
    pub refusal: Option<String>,
}

/// The global batch is the same on all the clusters. Options that none of them can take are an error.
pub fn sweep(model: &Model, clusters: &[Cluster], options: &Options) -> Result<Vec<Sizing>, Error> {
    let sizing = |cluster: &Cluster| {
        let (peak_bytes, plan, refusal) = match plan(model, cluster, options) {
            Ok(plan) => (Some(plan.predicted.peak_bytes), Some(plan), None),
            Err(Error::NothingFits(shortfall)) => (Some(shortfall.least_bytes), None, None),
            Err(Error::Options(refusal)) => (None, None, Some(refusal)),
            Err(other) => return Err(other),
        };
        Ok(Sizing { devices: cluster.devices, limit_bytes: options.limit_bytes(cluster), peak_bytes, plan, refusal })
    };
    let sizings: Vec<_> = clusters.iter().map(sizing).collect::<Result<_, _>>()?;
    match sizings.first().and_then(|first| first.refusal.clone()) {
        Some(refusal) if sizings.iter().all(|own| own.refusal.is_some()) => Err(Error::Options(refusal)),
        _ => Ok(sizings),
    }
}
