//! Gives one sharding its chunks, its recomputation and the places of its stages, with the simulator as the judge.

use itertools::Itertools;
use shardwise_cost::{Account, Machine, Schedule, Stages, accounts};
use shardwise_spmd::{Overlap, Sharding, Staging, lower};

use super::chain::{Chain, Partition};
use super::outlines::room;
use super::{Candidate, Fit, Search, WORTH_AN_AXIS};
use crate::Recompute;
use crate::recompute::{Keep, recomputed};
use crate::space::Space;

/// The numbers of chunks that a stage may have.
pub(super) const INTERLEAVES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 10, 12, 16];
/// How often each stage's budget is put right by what the simulator finds.
const ROUNDS: usize = 4;

/// Each further chunk has sends and first gathers of its own, which sums over operators do not show.
pub(super) fn per_chunk(interleave: usize) -> f64 {
    1.0 + interleave as f64 * 1e-3
}

pub(super) struct Stager<'a> {
    search: &'a Search<'a>,
    space: &'a Space<'a>,
    sharding: Sharding,
    objective: u64,
    keeps: &'static [Keep],
    chain: Chain,
}

impl<'a> Stager<'a> {
    /// Takes each segment's account from a program of one stage, for each choice of what to keep.
    pub fn new(search: &'a Search<'a>, space: &'a Space<'a>, mut sharding: Sharding, objective: u64) -> Self {
        let (flow, segments) = (search.flow, &search.segments);
        let keeps = search.options.recompute.unwrap_or(Recompute::Full).choices();
        let mut by_segment = vec![Vec::new(); segments.len()];
        for &keep in keeps {
            sharding.staging =
                Staging { stages: 1, recomputed: recomputed(flow, segments, |_| keep), ..space.staging.clone() };
            let program = lower(flow, &sharding, space.prices.overlap, &|root, from, to| space.route(root, from, to));
            let accounts = accounts(&program, flow, &space.prices.machine);
            for (segment, own) in by_segment.iter_mut().enumerate() {
                let sum = own.push_mut(Account::default());
                segments.operators(segment).iter().for_each(|&operator| *sum += accounts[operator]);
            }
        }
        Self { search, space, sharding, objective, keeps, chain: Chain::new(by_segment) }
    }

    /// Simulates the two most promising numbers of chunks, and the better of them with its stages elsewhere on the cluster.
    pub fn offer_to(&self, fit: &mut Fit) {
        let (plain, segments) = (self.space.prices.pacing.schedule(), &self.search.segments);
        let first_guess = room(self.space, self.search.limit).unwrap_or(0) as f64;
        let budgets = vec![first_guess; plain.stages];
        let schedules = INTERLEAVES.map(|interleave| Schedule { interleave, ..plain }).into_iter();
        let schedules = schedules.filter(|own| {
            own.is_valid() && (own.interleave == 1 || own.stages * own.interleave <= segments.layers.len())
        });

        let promise = |own: Schedule| {
            let seconds = self.chain.step_seconds(own, &self.chain.partition(own, &budgets)?);
            Some((seconds * per_chunk(own.interleave), own))
        };
        for (_, schedule) in schedules.filter_map(promise).sorted_by(|a, b| a.0.total_cmp(&b.0)).take(2) {
            self.settle(schedule, budgets.clone(), self.space.prices.overlap, fit);
        }
        if fit.best.is_none() {
            self.settle(
                Schedule { interleave: 1, ..plain },
                vec![self.search.limit as f64; plain.stages],
                Overlap::NONE,
                fit,
            );
        }
        let (cluster, mesh) = (self.search.cluster, &self.sharding.mesh);
        let machine = |axis| {
            Machine::new(
                cluster,
                mesh,
                Stages { axis, ..self.space.prices.pacing.stages },
                self.search.flow.job.software,
            )
        };
        let farthest = |machine: &Machine| machine.level_between(0, plain.stages as u32 - 1);
        let nearer = (1..=mesh.rank()).map(machine).find(|own| farthest(own) < farthest(&self.space.prices.machine));
        if let (Some(machine), Some(best)) = (nearer, &fit.best) {
            let moved = self.play(&machine, best.sharding.staging.clone(), best.overlap);
            if moved.peak.bytes <= self.search.limit
                && moved.timing.step_seconds < best.timing.step_seconds * (1.0 - WORTH_AN_AXIS)
            {
                fit.offer(moved);
            }
        }
    }

    /// Moves each stage's budget by what the simulator finds beyond the accounts, until the partition stays.
    fn settle(&self, schedule: Schedule, mut budgets: Vec<f64>, overlap: Overlap, fit: &mut Fit) {
        let (limit, mut tried) = (self.search.limit as f64, Vec::new());
        for round in 0..ROUNDS {
            let Some(partition) = self.chain.partition(schedule, &budgets).filter(|own| !tried.contains(own)) else {
                return;
            };
            let candidate = self.play(&self.space.prices.machine, self.staging(&partition), overlap);
            for ((budget, &peak), counted) in budgets.iter_mut().zip(&candidate.peak.stage_bytes).zip(&partition.bytes)
            {
                let room = counted + limit - peak as f64 - limit * 1e-3 * (round * round) as f64;
                // After the first round budgets only shrink, so that the rounds end on something that fits.
                *budget = if round == 0 { room } else { budget.min(room) };
            }
            if candidate.peak.bytes <= self.search.limit {
                fit.offer(candidate);
                if round > 0 {
                    return;
                }
            }
            tried.push(partition);
        }
    }

    /// A plan with the boundaries that leave the least on the fullest stage, whatever the limit.
    pub fn balance(&self, mut best: Candidate) -> Candidate {
        let schedule = Schedule::of(&best.program);
        let mut unseen = vec![0.0; schedule.stages];
        for _ in 0..ROUNDS {
            let within =
                |bytes: f64| self.chain.partition(schedule, &unseen.iter().map(|own| bytes - own).collect_vec());
            // Each is a hundredth under the one before.
            let limits = (0..400).map(|step| best.peak.bytes as f64 * 0.99f64.powi(step)).collect_vec();
            let least = limits.partition_point(|&bytes| within(bytes).is_some()).checked_sub(1);
            let Some(partition) = least.and_then(|least| within(limits[least])) else { break };
            let own = self.play(&self.space.prices.machine, self.staging(&partition), Overlap::NONE);
            unseen = own
                .peak
                .stage_bytes
                .iter()
                .zip(&partition.bytes)
                .map(|(&peak, counted)| peak as f64 - counted)
                .collect();
            best = std::cmp::min_by_key(best, own, |own| own.peak.bytes);
        }
        best
    }

    fn staging(&self, Partition { chunks, choices, .. }: &Partition) -> Staging {
        let segments = &self.search.segments;
        let starts = segments.starts((1..chunks.len()).filter(|&segment| chunks[segment - 1] != chunks[segment]));
        let recomputed = recomputed(self.search.flow, segments, |segment| self.keeps[choices[segment]]);
        Staging { starts, recomputed, ..self.space.staging.clone() }
    }

    fn play(&self, machine: &Machine, staging: Staging, overlap: Overlap) -> Candidate {
        let sharding =
            Sharding { staging: Staging { scattered: machine.scattered(), ..staging }, ..self.sharding.clone() };
        Candidate::play_on(machine, self.space, sharding, self.objective, overlap)
    }
}
