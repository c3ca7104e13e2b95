//! Where the chunks of a pipeline end and what each segment keeps, so that the slowest stage that fits is the fastest.

use itertools::Itertools;
use shardwise_cost::{Account, Lap, Schedule};

/// The slowest stage's time is found to this share.
const PRECISION: f64 = 1e-3;

pub(super) struct Chain {
    /// For each segment, its account under each choice of what to keep, from the most.
    accounts: Vec<Vec<Account>>,
    /// Every worthwhile move from one choice to a leaner one, from the one that frees a byte the fastest.
    economies: Vec<Economy>,
}

struct Economy {
    segment: usize,
    choice: usize,
    seconds: f64,
    bytes: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Partition {
    /// For each segment.
    pub chunks: Vec<usize>,
    pub choices: Vec<usize>,
    /// What each stage holds, by the accounts.
    pub bytes: Vec<f64>,
}

/// A schedule with the bytes that each of its stages may hold.
struct Pipeline<'a> {
    schedule: Schedule,
    in_flight: Vec<u64>,
    budgets: &'a [f64],
}

fn seconds(account: &Account) -> f64 {
    account.seconds.iter().sum()
}

impl Chain {
    pub fn new(accounts: Vec<Vec<Account>>) -> Self {
        let mut economies = Vec::new();
        for (segment, own) in accounts.iter().enumerate() {
            let step = |from: usize, choice: usize| Economy {
                segment,
                choice,
                seconds: (seconds(&own[choice]) - seconds(&own[from])).max(0.0),
                bytes: own[from].kept_bytes - own[choice].kept_bytes,
            };
            let next = |from: usize| {
                let leaner = (0..own.len()).map(|choice| step(from, choice)).filter(|economy| economy.bytes > 0.0);
                leaner.min_by(|a, b| a.price().total_cmp(&b.price()))
            };
            economies.extend(std::iter::successors(next(0), |last| next(last.choice)));
        }
        economies.sort_by(|a, b| a.price().total_cmp(&b.price()));
        Self { accounts, economies }
    }

    /// `None` if no partition is within the budgets.
    pub fn partition(&self, schedule: Schedule, budgets: &[f64]) -> Option<Partition> {
        let pipeline = Pipeline { schedule, in_flight: schedule.in_flight(), budgets };
        let total = |pick: fn(f64, f64) -> f64| {
            self.accounts.iter().filter_map(|own| own.iter().map(seconds).reduce(pick)).sum::<f64>()
        };
        let early = self.early_rounds(schedule);
        let (mut low, mut high) = (total(f64::min) / schedule.stages as f64, 2.0 * total(f64::max));
        let mut chunks = self.last_round(&pipeline, &early, f64::INFINITY)?;
        while schedule.stages > 1 && high > low * (1.0 + PRECISION) {
            let middle = (low * high).sqrt().max(low.midpoint(high) / 4.0);
            match self.last_round(&pipeline, &early, middle) {
                Some(faster) => (chunks, high) = (faster, middle),
                None => low = middle,
            }
        }
        let mut choices = vec![0; chunks.len()];
        let bytes = (0..schedule.stages)
            .map(|stage| Some(self.stage(&pipeline, &chunks, stage, |own| choices[own.segment] = own.choice)?.1));
        Some(Partition { bytes: bytes.collect::<Option<_>>()?, chunks, choices })
    }

    /// The step of a partition, by the accounts.
    pub fn step_seconds(&self, schedule: Schedule, partition: &Partition) -> f64 {
        let mut passes = vec![Account::default(); schedule.stages * schedule.interleave];
        for (own, (&chunk, &choice)) in self.accounts.iter().zip(partition.chunks.iter().zip(&partition.choices)) {
            passes[chunk] += own[choice];
        }
        let seconds = |turn: shardwise_cost::Turn| passes[turn.chunk].seconds[usize::from(turn.is_backward)];
        schedule
            .play(|turn| Lap { seconds: seconds(turn), ..Lap::default() }, |_, _| ())
            .into_iter()
            .fold(0.0, f64::max)
    }

    /// The chunks of the segments before each stage's last chunk. Each stage keeps up with its share of the work, so what
    /// one of its chunks gets too much, the next gets less.
    fn early_rounds(&self, Schedule { stages, interleave, .. }: Schedule) -> Vec<usize> {
        let work = self.accounts.iter().map(|own| seconds(&own[0])).collect_vec();
        let share = work.iter().sum::<f64>() / (stages * interleave) as f64;
        let (mut chunks, mut done) = (Vec::new(), vec![0.0; stages]);
        for chunk in 0..stages * (interleave - 1) {
            let (done, due) = (&mut done[chunk % stages], share * (chunk / stages + 1) as f64);
            loop {
                *done += work[chunks.len()];
                chunks.push(chunk);
                if work.len() - chunks.len() < stages * interleave - chunk || *done + work[chunks.len()] / 2.0 > due {
                    break;
                }
            }
        }
        chunks
    }

    /// Gives each stage's last chunk all that it can take within `most` seconds. Without interleaving, that finds a
    /// partition whenever there is one.
    fn last_round(&self, pipeline: &Pipeline, early: &[usize], most: f64) -> Option<Vec<usize>> {
        let (Schedule { stages, interleave, .. }, mut chunks) = (pipeline.schedule, early.to_vec());
        for stage in 0..stages {
            let (start, chunk) = (chunks.len(), stages * (interleave - 1) + stage);
            let ends = (start + 1..=self.accounts.len() - (stages - 1 - stage)).collect_vec();
            let count = ends.partition_point(|&end| {
                chunks.resize(end, chunk);
                self.stage(pipeline, &chunks, stage, |_| ()).is_some_and(|(seconds, _)| seconds <= most)
            });
            chunks.resize(ends[count.checked_sub(1)?], chunk);
        }
        (chunks.len() == self.accounts.len()).then_some(chunks)
    }

    /// A stage's time and bytes with the least recomputation that fits, which `take` hears of.
    fn stage(
        &self,
        pipeline: &Pipeline,
        chunks: &[usize],
        stage: usize,
        mut take: impl FnMut(&Economy),
    ) -> Option<(f64, f64)> {
        let copies = |segment: usize| {
            let chunk = chunks.get(segment).filter(|&chunk| chunk % pipeline.schedule.stages == stage)?;
            Some(pipeline.in_flight[*chunk] as f64)
        };
        let (mut time, mut bytes) = (0.0, 0.0);
        for (own, copies) in self.accounts.iter().enumerate().filter_map(|(at, own)| Some((&own[0], copies(at)?))) {
            (time, bytes) = (time + seconds(own), bytes + own.lasting_bytes + copies * own.kept_bytes);
        }
        let mut economies = self.economies.iter().filter_map(|own| Some((own, copies(own.segment)?)));
        while bytes > pipeline.budgets[stage] {
            let (economy, copies) = economies.next()?;
            (time, bytes) = (time + economy.seconds, bytes - copies * economy.bytes);
            take(economy);
        }
        Some((time, bytes))
    }
}

impl Economy {
    fn price(&self) -> f64 {
        self.seconds / self.bytes
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn without_interleaving_no_boundaries_are_better() {
        let (mut uneven, mut none) = (0, 0);
        for seed in 0..200 {
            let rng = &mut SmallRng::seed_from_u64(seed);
            let mut draw = |most| f64::from(rng.random_range(1..=most));
            let accounts =
                [(); 9].map(|()| Account { seconds: [draw(9), draw(9)], lasting_bytes: draw(9), kept_bytes: draw(5) });
            let (schedule, budget) = (Schedule { stages: 3, interleave: 1, microbatches: 8 }, 25.0 + draw(30));
            let slowest = |ends: [usize; 4]| {
                let stage = |stage: usize| {
                    let own = &accounts[ends[stage]..ends[stage + 1]];
                    let bytes: f64 = own.iter().map(|it| it.lasting_bytes + (3 - stage) as f64 * it.kept_bytes).sum();
                    if bytes <= budget { own.iter().map(seconds).sum() } else { f64::INFINITY }
                };
                (0..3).map(stage).fold(0.0, f64::max)
            };
            let best = (1..9).tuple_combinations().map(|(a, b)| slowest([0, a, b, 9])).fold(f64::INFINITY, f64::min);
            let found = Chain::new(accounts.iter().map(|&own| vec![own]).collect()).partition(schedule, &[budget; 3]);
            let ends = found.map(|own| [0, 1, 2, 3].map(|stage| own.chunks.partition_point(|&chunk| chunk < stage)));
            assert_eq!(ends.map_or(f64::INFINITY, slowest), best, "seed {seed}");
            (uneven, none) = (
                uneven + usize::from(ends.is_some_and(|ends| ends != [0, 3, 6, 9])),
                none + usize::from(ends.is_none()),
            );
        }
        assert!(uneven > 20 && none > 5, "{uneven} uneven, {none} without a partition");
    }
}
