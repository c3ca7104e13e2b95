//! Joins parameters' collectives into buckets, and places them so that they run behind compute.

use std::collections::VecDeque;

use itertools::Itertools;
use smallvec::smallvec;

use crate::{Action, BufferId, Program, Step};

/// How much memory a program spends on hiding its parameters' collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overlap {
    /// Parameters that take the same route travel together until they fill this much.
    pub bucket_bytes: u64,
    /// Gathers start this far ahead of their use, and this much of the gradients may be on its way at once.
    pub window_bytes: u64,
}

/// Steps that carry parameters or their gradients, taken out of the program until they are placed.
pub(super) struct Chain {
    /// The program's step that they stood before.
    at: usize,
    steps: Vec<Step>,
    /// Of the largest buffer that they touch.
    bytes: u64,
}

impl Chain {
    /// Takes out the steps from `first` on, if any of them moves data.
    pub fn take(program: &mut Program, first: usize) -> Option<Self> {
        let is_move = |step: &Step| matches!(step.action, Action::Move { .. });
        let moves = program.steps[first..].iter().filter(|step| is_move(step));
        let bytes = moves
            .flat_map(|step| [step.inputs[0], step.outputs[0]])
            .map(|buffer| program.buffers[buffer].bytes)
            .max()?;
        let is_carried = |step: &Step| is_move(step) || step.action == Action::Accumulate;
        let steps = program.steps.drain(first..).map(|step| Step { background: is_carried(&step), ..step }).collect();
        Some(Self { at: first, steps, bytes })
    }

    fn travels_with(&self, other: &Self) -> bool {
        let alike = |(a, b): (&Step, &Step)| a.action == b.action && a.when == b.when;
        self.steps.len() == other.steps.len() && self.steps.iter().zip(&other.steps).all(alike)
    }

    fn join(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        for (step, other) in self.steps.iter_mut().zip(other.steps) {
            step.inputs.extend(other.inputs);
            step.outputs.extend(other.outputs);
        }
    }

    /// The buffers that its moves read, whose memory cannot be reused until the moves end, and those they write.
    fn in_flight(&self) -> impl Iterator<Item = BufferId> + '_ {
        self.steps
            .iter()
            .filter(|step| step.background && step.when == self.steps[0].when)
            .flat_map(|step| step.inputs.iter().chain(&step.outputs))
            .copied()
    }
}

impl Overlap {
    /// No buckets and nothing ahead of time: the least memory.
    pub const NONE: Self = Self { bucket_bytes: 0, window_bytes: 0 };

    pub(super) fn schedule(self, mut program: Program, fetches: Vec<Chain>, flushes: Vec<Chain>) -> Program {
        let mut placed = Vec::new();
        for buckets in self.buckets(flushes, usize::max) {
            placed.extend(self.place_flushes(&program, buckets));
        }
        for buckets in self.buckets(fetches, usize::min) {
            placed.extend(self.place_fetches(&program, buckets));
        }
        placed.sort_by_key(|&(at, _)| at);
        let own = std::mem::take(&mut program.steps).into_iter().enumerate();
        program.steps =
            placed.into_iter().merge_by(own, |placed, own| placed.0 <= own.0).map(|(_, step)| step).collect();
        program
    }

    /// The buckets of each pass. `place` gives a bucket's place from those of two members.
    fn buckets(self, chains: Vec<Chain>, place: fn(usize, usize) -> usize) -> Vec<Vec<Chain>> {
        let passes = chains.into_iter().chunk_by(|chain| chain.steps[0].pass_order());
        passes.into_iter().map(|(_, chains)| self.fill(chains, place)).collect()
    }

    fn fill(self, chains: impl Iterator<Item = Chain>, place: fn(usize, usize) -> usize) -> Vec<Chain> {
        let (mut full, mut open) = (Vec::new(), Vec::<Chain>::new());
        for chain in chains {
            match open.iter_mut().find(|bucket| bucket.travels_with(&chain)) {
                Some(bucket) if bucket.bytes.saturating_add(chain.bytes) <= self.bucket_bytes => {
                    bucket.at = place(bucket.at, chain.at);
                    bucket.join(chain);
                }
                Some(bucket) => full.push(std::mem::replace(bucket, chain)),
                None => open.push(chain),
            }
        }
        full.extend(open);
        full.sort_by_key(|bucket| bucket.at);
        full
    }

    /// Starts each gather as soon as less than a window of earlier ones is waiting to be used.
    fn place_fetches(self, program: &Program, buckets: Vec<Chain>) -> Vec<(usize, Step)> {
        let mut placed = Vec::new();
        let mut waiting = VecDeque::<(usize, u64)>::new();
        let mut at = program.steps.partition_point(|step| step.pass_order() < buckets[0].steps[0].pass_order());
        for bucket in buckets {
            waiting.retain(|&(needed, _)| needed >= at);
            while waiting.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add) >= self.window_bytes {
                let Some((needed, _)) = waiting.pop_front() else {
                    at = bucket.at;
                    break;
                };
                at = needed;
            }
            waiting.push_back((bucket.at, bucket.bytes));
            placed.extend(bucket.steps.into_iter().map(|step| (at, step)));
        }
        placed
    }

    /// Starts each sum as soon as its gradients are there, and waits for the oldest once over a window is under way.
    fn place_flushes(self, program: &Program, buckets: Vec<Chain>) -> Vec<(usize, Step)> {
        let mut placed = Vec::new();
        let mut under_way = VecDeque::<(u64, Step)>::new();
        let mut at = 0;
        for bucket in buckets {
            at = bucket.at;
            let is_transient = |buffer: BufferId| !program.buffers[program.buffers[buffer].home].resident;
            if bucket.in_flight().any(is_transient) {
                let inputs = bucket.in_flight().unique().collect();
                let wait =
                    Step { action: Action::Wait, inputs, outputs: smallvec![], background: false, ..bucket.steps[0] };
                under_way.push_back((bucket.bytes, wait));
            }
            placed.extend(bucket.steps.into_iter().map(|step| (at, step)));
            let spared = usize::from(self.window_bytes > 0);
            while under_way.len() > spared
                && under_way.iter().map(|&(bytes, _)| bytes).fold(0, u64::saturating_add) > self.window_bytes
            {
                placed.extend(under_way.pop_front().map(|(_, wait)| (at, wait)));
            }
        }
        placed.extend(under_way.into_iter().map(|(_, wait)| (at, wait)));
        placed
    }
}
