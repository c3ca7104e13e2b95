//! The order in which the stages of a pipeline run their passes: 1F1B, plain or interleaved, as PyTorch has them.

use shardwise_spmd::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub stages: usize,
    /// The chunks of each stage.
    pub interleave: usize,
    pub microbatches: usize,
}

/// One pass of one chunk over one microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub chunk: usize,
    pub microbatch: usize,
    pub is_backward: bool,
}

/// What a turn takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Lap {
    /// It starts no sooner.
    pub earliest: f64,
    pub seconds: f64,
    /// After that, until the neighbouring chunk has the result.
    pub send_seconds: f64,
}

impl Schedule {
    pub fn of(program: &Program) -> Self {
        let (stages, microbatches) = (program.stages as usize, program.microbatches as usize);
        Self { stages, interleave: program.chunks as usize / stages, microbatches }
    }

    /// Interleaved chunks take the microbatches in rounds of equal size, of at least one for each stage.
    pub fn is_valid(self) -> bool {
        self.interleave == 1 || (self.stages > 1 && self.microbatches.is_multiple_of(self.rounds()))
    }

    /// Whether the turn also does what is done once a step: it is the first forward or the last backward.
    pub fn is_special(self, turn: Turn) -> bool {
        turn.microbatch == if turn.is_backward { self.microbatches - 1 } else { 0 }
    }

    fn rounds(self) -> usize {
        if self.interleave == 1 { 1 } else { (self.microbatches / self.stages).max(1) }
    }

    /// The forward turns that a stage takes before it alternates with backward ones.
    fn warm_up(self, stage: usize) -> usize {
        let (later, round) = (self.stages - 1 - stage, self.microbatches / self.rounds());
        let turns = if self.interleave == 1 { later } else { (self.interleave - 1) * round + 2 * later };
        turns.min(self.interleave * self.microbatches)
    }

    fn turn(self, stage: usize, number: usize, is_backward: bool) -> Turn {
        let round = self.microbatches / self.rounds();
        let own = number / round % self.interleave;
        let own = if is_backward { self.interleave - 1 - own } else { own };
        let microbatch = number / (round * self.interleave) * round + number % round;
        Turn { chunk: own * self.stages + stage, microbatch, is_backward }
    }

    pub fn turns(self, stage: usize) -> impl Iterator<Item = Turn> {
        let (count, ahead) = (self.interleave * self.microbatches, self.warm_up(stage));
        (0..count + ahead).flat_map(move |at| {
            let forward = (at < count).then(|| self.turn(stage, at, false));
            forward.into_iter().chain(at.checked_sub(ahead).map(|behind| self.turn(stage, behind, true)))
        })
    }

    /// How many microbatches each chunk holds when its stage starts its first backward pass.
    pub fn in_flight(self) -> Vec<u64> {
        let mut counts = vec![0; self.stages * self.interleave];
        let ahead = (0..self.stages).flat_map(|stage| self.turns(stage).take_while(|turn| !turn.is_backward));
        ahead.for_each(|turn| counts[turn.chunk] += 1);
        counts
    }

    /// When each stage ends its last turn. `ended` hears of every turn, with its end.
    pub fn play(self, lap: impl Fn(Turn) -> Lap, mut ended: impl FnMut(Turn, f64)) -> Vec<f64> {
        let chunks = self.stages * self.interleave;
        // A microbatch's way is a row: forward through the chunks, then back. Each entry is when that turn may start.
        let mut ready = vec![f64::NAN; self.microbatches * (2 * chunks + 1)];
        ready.iter_mut().step_by(2 * chunks + 1).for_each(|start| *start = 0.0);
        let place = |turn: &Turn| {
            turn.microbatch * (2 * chunks + 1) + if turn.is_backward { 2 * chunks - 1 - turn.chunk } else { turn.chunk }
        };
        let mut stages: Vec<_> = (0..self.stages).map(|stage| (self.turns(stage).peekable(), 0.0f64)).collect();
        let mut is_moving = true;
        while std::mem::take(&mut is_moving) {
            for (turns, now) in &mut stages {
                while let Some(turn) = turns.next_if(|turn| !ready[place(turn)].is_nan()) {
                    let Lap { earliest, seconds, send_seconds } = lap(turn);
                    *now = now.max(ready[place(&turn)]).max(earliest) + seconds;
                    ready[place(&turn) + 1] = *now + send_seconds;
                    ended(turn, *now);
                    is_moving = true;
                }
            }
        }
        stages.into_iter().map(|(mut left, now)| if left.next().is_none() { now } else { f64::INFINITY }).collect()
    }
}
