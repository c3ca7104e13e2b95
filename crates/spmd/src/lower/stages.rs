//! The chunks of a pipeline, and what passes between them.

use itertools::Itertools;
use shardwise_graph::{OperatorId, TensorId};
use smallvec::smallvec;

use super::{Copies, Lowering};
use crate::{Action, BufferId, Flow, Staging};

#[derive(Clone, Default)]
pub(super) struct Chunk {
    pub operators: Vec<OperatorId>,
    /// The graph's outputs that it hands to the user.
    pub outputs: Vec<TensorId>,
    /// The roots that it gets from the chunk before, for itself or for a later one.
    received: Vec<TensorId>,
}

pub(super) fn chunks(flow: &Flow, staging: &Staging) -> Vec<Chunk> {
    let mut chunks = vec![Chunk::default(); staging.chunks() as usize];
    let chunk_of = |operator| staging.chunk_of(operator) as usize;
    for operator in flow.planned() {
        let own = chunk_of(operator);
        chunks[own].operators.push(operator);
        for &root in &flow.graph.operators[operator].outputs {
            let last_use = flow.roots[root].as_ref().and_then(|root| root.uses.last());
            let last = last_use.map_or(own, |used| chunk_of(used.operator));
            chunks[own + 1..=last].iter_mut().for_each(|chunk| chunk.received.push(root));
        }
    }
    for &output in &flow.graph.outputs {
        let producer = flow.root_of(output).and_then(|(root, _)| flow.producers[root]);
        chunks[producer.map_or(staging.starts.len(), |(operator, _)| chunk_of(operator))].outputs.push(output);
    }
    chunks
}

impl Lowering<'_> {
    /// Leaves the present chunk for the next.
    pub(super) fn send_values(&mut self, next: &Chunk) {
        let values = next.received.iter().map(|&root| (root, self.held(root))).collect();
        self.set_aside.push(std::mem::take(&mut self.on_demand));
        self.out.serves = next.operators.first().copied().unwrap_or(self.out.serves);
        self.send(values, self.out.chunk + 1, |copies| &mut copies.source);
    }

    /// Leaves `own` for the chunk before, if there is one.
    pub(super) fn send_gradients(&mut self, own: &Chunk) {
        let Some(on_demand) = self.set_aside.pop() else { return };
        self.on_demand = on_demand;
        let gradients = own.received.iter().filter_map(|&root| Some((root, self.copies(root).gradient?))).collect();
        self.send(gradients, self.out.chunk - 1, |copies| &mut copies.gradient);
    }

    fn send(&mut self, cargo: Vec<(TensorId, BufferId)>, to: u32, place: fn(&mut Copies) -> &mut Option<BufferId>) {
        let send = |(root, buffer): (TensorId, BufferId)| {
            let (whole, dtype) = (self.out.layout(buffer).clone(), self.out.program.buffers[buffer].dtype);
            let spare = whole.repeated_axes() & self.sharding.staging.scattered;
            let scattered = self.flow.shapes[root].spread_freely(&whole, spare, &self.sharding.mesh);
            let piece = self.out.go(buffer, &scattered);
            let received = self.out.derive(Action::Send, smallvec![piece], scattered, dtype);
            self.out.program.buffers[received].chunk = to;
            (root, received, whole)
        };
        let sent = cargo.into_iter().map(send).collect_vec();
        self.out.chunk = to;
        for (root, received, whole) in sent {
            *place(self.copies(root)) = Some(self.out.go(received, &whole));
        }
    }
}
