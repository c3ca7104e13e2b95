//! What each step of a program takes when it runs alone.

use rustc_hash::FxHashMap;
use shardwise_layout::{Collective, Hop};
use shardwise_spmd::{Action, BufferId, Flow, Program, Step};

use crate::{Machine, Shard};

pub(crate) fn durations(program: &Program, flow: &Flow, machine: &Machine) -> Vec<f64> {
    let mut calls = FxHashMap::default();
    let mut sends = FxHashMap::default();
    let bytes = |buffer: &BufferId| program.buffers[*buffer].bytes;
    let stage = |buffer: &BufferId| program.stage_of(program.buffers[*buffer].chunk);
    let sum = |buffers: &[BufferId]| buffers.iter().map(|buffer| bytes(buffer) as f64).sum::<f64>();
    let mut durations = Vec::with_capacity(program.steps.len());
    for step @ Step { inputs, outputs, .. } in &program.steps {
        let input = |index: usize| bytes(&inputs[index]) as f64;
        durations.push(match step.action {
            Action::Call(ref call) => *calls
                .entry((flow.node_ids[call.operator], &call.strategy, call.pass, call.round))
                .or_insert_with(|| {
                    let shard = Shard::new(flow.node(call.operator), &call.strategy, &program.mesh);
                    let work = if call.round.is_some() { shard.round_work() } else { shard.work(call.pass) };
                    machine.call_seconds(&shard, call.pass, work)
                }),
            Action::Move { kind, axes } => {
                let group_size = program.mesh.group_size(axes);
                let volume = |(before, after)| Hop::volume(kind, group_size, bytes(before), bytes(after)) as f64;
                machine.move_seconds(kind, axes, inputs.iter().zip(outputs).map(volume).sum())
            }
            Action::Combine { combine, axes } => {
                machine.collective_seconds(Collective::combining(combine), axes, input(0))
            }
            Action::Halo { operator, .. } => {
                Shard::new(flow.node(operator), &step.halo_strategy(program), &program.mesh)
                    .halo()
                    .map_or(0.0, |halo| machine.halo_seconds(&halo))
            }
            Action::Send => *sends
                .entry((stage(&inputs[0]), stage(&outputs[0]), bytes(&inputs[0])))
                .or_insert_with_key(|&(from, to, bytes)| machine.send_seconds(from, to, bytes as f64)),
            Action::Pool => {
                let passes = 2.0 - 2.0 / inputs.len().max(2) as f64;
                machine.send_seconds(stage(&inputs[0]), stage(&inputs[inputs.len() - 1]), passes * input(0))
            }
            Action::Cast => machine.stream_seconds(sum(inputs) + sum(outputs)),
            Action::Accumulate => machine.accumulate_seconds(sum(inputs), sum(outputs)),
            Action::Tables(step) => machine.table_seconds(step, &flow.tables),
            Action::Add => machine.add_seconds(input(0)),
            Action::Update => machine.update_seconds(input(0), input(2)),
            Action::Load | Action::Emit | Action::Seed | Action::Wait => 0.0,
        });
    }
    durations
}
