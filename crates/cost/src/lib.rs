//! Clusters, kernel and collective times, and the step simulator.

mod accounts;
mod bytes;
pub mod calibrate;
mod cluster;
mod cluster_file;
mod device;
mod durations;
mod machine;
mod memory;
mod network;
mod presets;
mod routed;
mod schedule;
mod software;
mod tables;
mod timeline;
pub mod trace;
mod units;
mod work;

pub use accounts::{Account, accounts};
pub use bytes::weighted_bytes;
pub use cluster::{Cluster, ClusterError, Level};
pub use device::{Device, Work};
pub use machine::{Machine, Stages};
pub use memory::{Memory, Peak};
pub use network::Network;
pub use presets::preset_names;
pub use routed::workspace_bytes;
pub use schedule::{Lap, Schedule, Turn};
pub use software::Profile;
pub use timeline::Timing;
pub use units::{UnitError, parse_bytes};
pub use work::{HaloExchange, Shard};
