//! The time of the steps of placed tables. Every device waits at each all-to-all, so a step takes its slowest.

use shardwise_layout::Collective;
use shardwise_spmd::tables::{Load, Setting, TableStep, Tables};

use crate::Machine;

impl Machine<'_> {
    /// What a device takes for its blocks in the steps `Read`, `Accumulate` and `Update`.
    pub fn block_seconds(&self, load: &Load, setting: Setting) -> [f64; 3] {
        let passes = if setting.optimizer.is_fused() { 1.0 } else { self.profile.traffic.max(1.0) };
        let seconds = |bytes, on_host: f64| self.stream_seconds(bytes) + on_host / self.device.host_bandwidth;
        [
            seconds(load.read, load.fetched),
            seconds(load.accumulated, 0.0),
            seconds(passes * load.updated, load.written_back),
        ]
    }

    pub fn table_seconds(&self, step: TableStep, tables: &Tables) -> f64 {
        let send = |collective, bytes| self.collective_seconds(collective, self.mesh.axes(), bytes);
        // Fused kernels serve all lookups at once. Otherwise the host launches each one's work.
        let launches = if tables.setting.optimizer.is_fused() { 1.0 } else { tables.lookups().count() as f64 };
        let launched = |seconds: f64| {
            (seconds + launches * self.device.kernel_seconds).max((launches - 1.0) * self.profile.launch_seconds)
        };
        let on_blocks = |at: usize| tables.most(|load| self.block_seconds(load, tables.setting)[at]);
        let on_samples = |bytes: f64| launched(self.stream_seconds(2.0 * bytes));
        match step {
            TableStep::Sort => on_samples(tables.mean(|load| load.ids)),
            // The counts go first.
            TableStep::SendIds => send(Collective::AllToAll, 0.0) + send(Collective::AllToAll, tables.sent(step)),
            TableStep::Read => launched(on_blocks(0)),
            TableStep::SendRows | TableStep::SendGradients => send(Collective::AllToAll, tables.sent(step)),
            TableStep::Assemble | TableStep::Scatter => on_samples(tables.mean(|load| load.rows)),
            TableStep::Accumulate => launched(on_blocks(1)),
            TableStep::Sum => send(Collective::AllReduce, tables.sent(step)),
            TableStep::Update => on_blocks(2),
        }
    }

    /// All the steps, with nothing overlapped.
    pub fn tables_seconds(&self, tables: &Tables) -> f64 {
        use TableStep::*;
        let is_trained = tables.trained().next().is_some();
        let backward = [Scatter, SendGradients, Accumulate, Update].into_iter().filter(|_| is_trained);
        let sum = (tables.sent(Sum) > 0.0).then_some(Sum);
        let steps = [Sort, SendIds, Read, SendRows, Assemble].into_iter().chain(backward).chain(sum);
        steps.map(|step| self.table_seconds(step, tables)).sum()
    }
}
