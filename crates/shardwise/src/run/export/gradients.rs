//! How parameters' gradients get from the program's buffers to `.grad`.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwise_layout::{Collective, Move};
use shardwise_spmd::{Action, BufferId, Phase, When};

use super::Export;
use crate::Error;
use crate::run::{Home, Work};

impl Export<'_> {
    /// Finds each chunk's finished gradients, and those of them that can be summed in `.grad` itself.
    pub(super) fn find_gradients(&mut self) -> Result<(), Error> {
        let program = self.program;
        let doing = |wanted: fn(&Action) -> bool| program.steps.iter().filter(move |step| wanted(&step.action));
        let pools: FxHashMap<_, _> =
            doing(|it| *it == Action::Pool).map(|step| (step.outputs[0], &step.inputs[..])).collect();
        let totals: FxHashSet<_> = doing(|it| *it == Action::Accumulate).flat_map(|step| &step.outputs).collect();
        let sums = doing(|it| matches!(it, Action::Move { kind: Move::Exchange(Collective::AllReduce), .. }));
        let summed: FxHashMap<_, _> = sums.flat_map(|step| step.outputs.iter().zip(&step.inputs)).collect();
        let updates = program.steps.iter().filter(|step| step.phase == Phase::Optimizer && step.action != Action::Pool);
        for updated in updates.flat_map(|step| step.inputs.chunks(3)).unique_by(|own| own[1]) {
            let (value, terms) = (updated[0], pools.get(&updated[1]).copied().unwrap_or(&updated[1..2]));
            let (name, _, [stored, expected]) = self.storage(value)?;
            let stage = |&term: &BufferId| program.stage_of(program.buffers[term].chunk);
            for term in terms {
                let total = summed.get(term).copied().unwrap_or(term);
                let is_alone = terms.iter().filter(|other| stage(other) == stage(term)).count() == 1;
                if totals.contains(total) && is_alone && stored == expected {
                    let is_first = self.is_first(program.buffers[*total].layout.partial_axes());
                    self.homes.insert(*total, Home { name: name.clone(), is_first });
                } else {
                    self.finished.insert(*term, value);
                }
            }
            self.out.trained.push(name);
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self, gradient: BufferId) -> Result<(), Error> {
        let Some(&value) = self.finished.get(&gradient) else { return Ok(()) };
        let (name, shape, [stored, expected]) = self.storage(value)?;
        self.when = When::Last;
        let id = self.go(self.id(gradient), self.program.buffers[gradient].dtype, &shape, &expected, &stored);
        self.push(Work::Deliver { name }, vec![Some(id)], Vec::new());
        Ok(())
    }
}
