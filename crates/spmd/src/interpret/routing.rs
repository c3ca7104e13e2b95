//! The all-to-alls of a routed operator.

use std::sync::Arc;

use itertools::Itertools;
use ndarray::{Axis, concatenate};
use shardwise_graph::{Leg, Values};
use shardwise_layout::Axes;

use super::collectives::group;
use super::shards::Shards;
use super::{Machine, Stepped};
use crate::{BufferId, Content};

impl Machine<'_> {
    /// Each device gets those of its group's records that name one of its experts or, on the way back, of its tokens.
    pub(super) fn deliver(&self, leg: Leg, axes: Axes, input: BufferId) -> Stepped<Shards> {
        let (buffer, mesh, shares) = (&self.program.buffers[input], &self.program.mesh, self.read(input)?);
        let Content::Internal(operator) = buffer.content else { return Err("it is given no records".to_owned()) };
        let routing = self.reference.calls[operator].rule.routing.as_ref().ok_or("its operator routes nothing")?;
        let (field, factor) = if leg == Leg::Return { (1, routing.tokens[0]) } else { (0, routing.experts) };
        let received = |rank: usize| {
            let held = &self.held(operator, &buffer.layout, rank)[factor];
            let from = |member: usize| {
                let records = shares[member].floats().ok_or("it is given no records")?;
                let own = records.outer_iter().positions(|record| held.contains(&(record[field] as usize)));
                Ok(records.select(Axis(0), &own.collect_vec()))
            };
            let parts: Vec<_> = group(mesh, axes, rank).into_iter().map(from).collect::<Stepped<_>>()?;
            let all = concatenate(Axis(0), &parts.iter().map(|part| part.view()).collect_vec());
            Ok(Arc::new(Values::Float(all.map_err(|_| "the devices' records differ in length")?)))
        };
        (0..mesh.devices() as usize).map(received).collect::<Stepped<Vec<_>>>().map(Shards::from)
    }
}
