//! What a step may read, given that stages have memories of their own and that microbatches take turns.

use shardwise_layout::{Collective, Move};

use super::{Checked, Checker, ensure};
use crate::{Action, BufferId, Call, Pass, Phase, Step, When};

/// In which microbatches a buffer is right.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Validity {
    /// It is made once, or is stored.
    #[default]
    Lasting,
    Own,
    /// It follows from a running total, which lacks terms before the last microbatch.
    Running,
    /// It is made in the last microbatch alone.
    Final,
    /// The gradient of a parameter that several chunks store.
    Pooled,
}

impl Checker<'_> {
    pub(super) fn take_turn(&mut self, step: &Step, earlier: Option<&Step>) -> Checked {
        ensure!(earlier.is_none_or(|earlier| earlier.pass_order() <= step.pass_order()), "its pass is over");
        self.place(step)?;
        let axis = self.program.microbatch_axis();
        if let Action::Move { kind: Move::Exchange(_), axes }
        | Action::Combine { axes, .. }
        | Action::Halo { axes, .. } = step.action
        {
            ensure!((axes & axis).is_empty(), "it exchanges between microbatches");
        }
        let reads = |validity| step.inputs.iter().any(|&input| self.validity[input] == validity);
        let is_common = |&output: &BufferId| (axis - self.buffer(output).layout.repeated_axes()).is_empty();
        let validity = match (step.when, &step.action) {
            (_, Action::Pool) => Validity::Pooled,
            _ if step.phase == Phase::Optimizer => Validity::Final,
            (When::First, _) => {
                ensure!(step.inputs.iter().all(|&it| self.validity[it] == Validity::Lasting), "its inputs change");
                Validity::Lasting
            }
            (When::Last, _) => {
                ensure!(!reads(Validity::Own), "it leaves out all microbatches but the last");
                Validity::Final
            }
            _ if reads(Validity::Final) => return Err("it reads what only the last microbatch makes".into()),
            (_, Action::Call(Call { pass: Pass::Backward, .. }) | Action::Accumulate) if reads(Validity::Running) => {
                return Err("it reads a total that is not yet complete".into());
            }
            (_, Action::Accumulate) => Validity::Running,
            _ if reads(Validity::Running) => Validity::Running,
            _ => Validity::Own,
        };
        ensure!(validity == Validity::Own || step.outputs.iter().all(is_common), "its result differs by microbatch");
        step.outputs.iter().for_each(|&output| self.validity[output] = validity);
        Ok(())
    }

    fn place(&self, step: &Step) -> Checked {
        let is_at_hand = |&input: &BufferId| {
            self.buffer(input).chunk == step.chunk
                || step.action == Action::Pool
                || self.validity[input] == Validity::Pooled
        };
        ensure!(step.inputs.iter().all(is_at_hand), "it reads from another chunk");
        let due = match (&step.action, step.phase) {
            (Action::Send, Phase::Forward) => step.chunk + 1,
            (Action::Send, _) => step.chunk.wrapping_sub(1),
            _ => step.chunk,
        };
        let is_in_place = due < self.program.chunks && step.outputs.iter().all(|&it| self.buffer(it).chunk == due);
        ensure!(is_in_place, "it writes to another chunk");
        Ok(())
    }

    pub(super) fn accumulate(&mut self, term: BufferId, total: BufferId) -> Checked {
        ensure!(self.program.microbatches > 1, "there is only one microbatch");
        self.change_layout(Move::Exchange(Collective::AllReduce), self.program.microbatch_axis(), term, total)
    }
}
