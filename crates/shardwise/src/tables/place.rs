//! Where each table goes, given the bytes that tables may take on a device.
//!
//! Tables are dealt out, the heaviest first, each cut just finely enough. Then one at a time is taken off and given
//! its best form and devices, and pieces swap places. That is done from several grains. The fastest result is
//! then shaken: a few tables at a time are taken off and put back, and stay so if that gains.

use std::borrow::Cow;

use itertools::{Itertools, izip};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rayon::prelude::*;
use shardwise_spmd::tables::{Demand, Placing, Spread, Table};

use super::board::{Board, Seat};
use super::forms::{Cutter, Form, Pricer};
use super::notes::Wish;

/// The largest piece at the start, as a share of the mean device's time.
const GRAINS: [f64; 4] = [f64::INFINITY, 1.0, 0.5, 0.2];
/// Of the mean by which moves are judged, in each round.
const POWERS: [u32; 3] = [4, 12, LAST_POWER];
const LAST_POWER: u32 = 32;
const SWEEPS: usize = 3;
/// How many tables one shake takes off, and the most shakes times devices.
const SHAKEN: usize = 4;
const SHAKING: usize = 40_000;
/// The shares of all devices' memory that tables and caches are sized to, until they can be packed.
const FILLS: [f64; 6] = [1.0, 0.97, 0.9, 0.75, 0.5, 0.0];

pub(super) struct Placer<'a> {
    pricer: &'a Pricer<'a>,
    tables: &'a [Table],
    wishes: &'a [Wish],
    demands: Vec<Demand<'a>>,
}

impl<'a> Placer<'a> {
    pub fn new(pricer: &'a Pricer<'a>, tables: &'a [Table], wishes: &'a [Wish]) -> Self {
        Self {
            pricer,
            tables,
            wishes,
            demands: tables.iter().map(|table| Demand::new(table, pricer.setting)).collect(),
        }
    }

    fn devices(&self) -> usize {
        self.pricer.setting.devices as usize
    }

    /// Host memory is used only if the devices' does not suffice.
    pub fn within(&self, budget: f64) -> Option<Vec<Placing>> {
        let caches = FILLS.iter().map(|fill| self.caches(fill * budget * self.devices() as f64));
        caches.dedup().find_map(|caches| self.pack(&caches, budget))
    }

    /// With about the least memory on the fullest device.
    pub fn leanest(&self) -> Vec<Placing> {
        let caches = self.caches(0.0);
        let least = (0..self.tables.len()).map(|at| self.bytes(at, caches[at])).sum::<f64>() / self.devices() as f64;
        let mut budgets = std::iter::successors(Some(1.01 * least.max(1.0)), |budget| Some(1.1 * budget));
        budgets.find_map(|budget| self.pack(&caches, budget)).expect("some budget is enough")
    }

    /// Of a table in one piece.
    fn bytes(&self, at: usize, cache: Option<f64>) -> f64 {
        let placing = Placing { placement: Spread::Whole, blocks: Vec::new(), cache };
        self.demands[at].on(&self.tables[at].whole_on(0), &placing).state()
    }

    /// Moves tables to the host until the rest fit in `room`, first those of which a step reads the smallest share. A
    /// cache holds at least those rows, and what room is left is shared among the caches.
    fn caches(&self, room: f64) -> Vec<Option<f64>> {
        let least = |at: usize| (self.demands[at].touched / self.tables[at].rows as f64).min(1.0);
        let wished = |(at, wish): (usize, &Wish)| wish.is_on_host().then(|| wish.cache.unwrap_or(least(at)));
        let mut caches = self.wishes.iter().enumerate().map(wished).collect_vec();
        let mut needed: f64 = (0..caches.len()).map(|at| self.bytes(at, caches[at])).sum();
        let may_move = |wish: &Wish| {
            let is_open = wish.host.is_none() && wish.cache.is_none() && wish.placement != Some(Spread::Repeated);
            is_open && self.pricer.setting.optimizer.is_fused()
        };
        let movable = self.wishes.iter().positions(may_move).filter(|&at| least(at) < 0.5);
        for at in movable.sorted_by(|&a, &b| least(a).total_cmp(&least(b))) {
            if needed > room {
                caches[at] = Some(least(at));
                needed -= self.bytes(at, None) - self.bytes(at, caches[at]);
            }
        }
        let open =
            (0..caches.len()).filter(|&at| caches[at].is_some() && self.wishes[at].cache.is_none()).collect_vec();
        let uncached: f64 = open.iter().map(|&at| self.bytes(at, None) - self.bytes(at, caches[at])).sum();
        let growth = ((room - needed) / uncached.max(1.0)).clamp(0.0, 1.0);
        open.into_iter().for_each(|at| caches[at] = Some(least(at) + growth * (1.0 - least(at))));
        caches
    }

    fn pack(&self, caches: &[Option<f64>], budget: f64) -> Option<Vec<Placing>> {
        let least = (0..caches.len()).map(|at| self.bytes(at, caches[at])).collect_vec();
        if least.iter().sum::<f64>() > budget * self.devices() as f64 {
            return None;
        }
        let cutters = izip!(self.tables, &self.demands, self.wishes, caches);
        let cutters = cutters.map(|(table, demand, wish, &cache)| self.pricer.cutter(table, demand, wish, cache));
        let (cutters, devices) = (cutters.collect_vec(), self.devices());
        let by_time = |a: &Form, b: &Form| a.mean_seconds(devices).total_cmp(&b.mean_seconds(devices));
        let forms = cutters.iter().map(|cutter| cutter.forms().into_iter().sorted_by(by_time).collect()).collect();
        let packing = Packing { cutters, forms, least, budget, devices, node_size: self.pricer.node_size as usize };
        let results: Vec<_> = GRAINS.into_par_iter().filter_map(|grain| packing.run(grain)).collect();
        let (board, seats) = results.into_iter().min_by(|a, b| a.0.seconds().total_cmp(&b.0.seconds()))?;
        let seats = packing.shake(board, seats);
        Some(seats.iter().map(|seat| seat.form.placing(&seat.devices)).collect())
    }
}

/// By table.
struct Packing<'a> {
    cutters: Vec<Cutter<'a>>,
    /// The one with the least mean time first.
    forms: Vec<Vec<Form>>,
    /// The bytes of one copy.
    least: Vec<f64>,
    budget: f64,
    devices: usize,
    node_size: usize,
}

impl Packing<'_> {
    fn run(&self, grain: f64) -> Option<(Board, Vec<Seat<'_>>)> {
        let mean: f64 = self.forms.iter().map(|forms| forms[0].mean_seconds(self.devices)).sum();
        let mut board = Board::new(self.devices, self.node_size, self.budget, mean.max(1e-12), POWERS[0]);
        let mut seats = self.deal(&mut board, grain * mean, mean)?;
        let mut best = (board.clone(), seats.clone());
        for power in POWERS {
            board.set_power(power);
            for _ in 0..SWEEPS {
                let has_changed = self.sweep(&mut board, &mut seats) | board.swap(&mut seats);
                if board.seconds() < best.0.seconds() {
                    best = (board.clone(), seats.clone());
                }
                if !has_changed {
                    break;
                }
            }
        }
        Some(best)
    }

    fn shake<'s>(&'s self, mut board: Board, mut seats: Vec<Seat<'s>>) -> Vec<Seat<'s>> {
        board.set_power(LAST_POWER);
        let (count, mut rng, mut best) = (seats.len(), SmallRng::seed_from_u64(0), (board.seconds(), seats.clone()));
        let mut is_best = true;
        for _ in 0..(count * count / 2).min(SHAKING / self.devices) {
            let (mut trial, tables) = (board.clone(), rand::seq::index::sample(&mut rng, count, SHAKEN.min(count)));
            tables.iter().for_each(|at| trial.add(&seats[at], -1.0));
            let put_back = |at| {
                let (_, seat) = self.best_seat(&trial, at, f64::INFINITY)?;
                trial.add(&seat, 1.0);
                Some((at, seat))
            };
            let moved: Option<Vec<_>> = tables.iter().map(put_back).collect();
            let Some(moved) = moved.filter(|_| trial.smooth_seconds() < board.smooth_seconds()) else { continue };
            if is_best && trial.seconds() > board.seconds() {
                (best, is_best) = ((board.seconds(), seats.clone()), false);
            }
            moved.into_iter().for_each(|(at, seat)| seats[at] = seat);
            (is_best, board) = (is_best || trial.seconds() < best.0, trial);
        }
        if is_best { seats } else { best.1 }
    }

    fn deal(&self, board: &mut Board, most_seconds: f64, mean: f64) -> Option<Vec<Seat<'_>>> {
        let largest = |form: &Form| form.pieces.iter().map(|piece| piece.seconds.iter().sum()).fold(0.0, f64::max);
        let weight = |at: usize| {
            let is_fixed = self.forms[at].len() == 1;
            (is_fixed, (largest(&self.forms[at][0]) / mean).max(self.least[at] / self.budget))
        };
        let heaviest_first = (0..self.forms.len()).map(|at| (weight(at), at));
        let heaviest_first = heaviest_first.sorted_by(|(a, _), (b, _)| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
        let (mut seats, mut to_come) = (vec![None; self.forms.len()], self.least.iter().sum::<f64>());
        for (_, at) in heaviest_first {
            to_come -= self.least[at];
            let (spare, sums) = (board.free.iter().sum::<f64>() - to_come, board.sums());
            let mut fine = self.forms[at].iter().filter(|form| largest(form) <= most_seconds && form.bytes() <= spare);
            let first =
                fine.find_map(|form| Some(Seat { devices: board.devices_for(sums, form)?, form: Cow::Borrowed(form) }));
            let seat = first.or_else(|| Some(self.best_seat(board, at, spare)?.1))?;
            board.add(&seat, 1.0);
            seats[at] = Some(seat);
        }
        seats.into_iter().collect()
    }

    /// For a table that is off the board, and may take `spare` bytes in all.
    fn best_seat(&self, board: &Board, at: usize, spare: f64) -> Option<(f64, Seat<'_>)> {
        let sums = board.sums();
        let is_cramped = board.free.iter().any(|&free| free * (self.devices as f64) < 1.01 * self.least[at]);
        let filling = is_cramped.then(|| self.cutters[at].filling(board.free.iter().copied())).flatten();
        let forms = self.forms[at].iter().map(Cow::Borrowed).chain(filling.map(Cow::Owned));
        let seats = forms.filter(|form| form.bytes() <= spare).filter_map(|form| {
            let devices = board.devices_for(sums, &form)?;
            Some((board.judge(sums, &form, &devices), Seat { form, devices }))
        });
        seats.min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Gives each table in turn its best seat, and tells whether any moved.
    fn sweep<'s>(&'s self, board: &mut Board, seats: &mut [Seat<'s>]) -> bool {
        let mut has_moved = false;
        for (at, seat) in seats.iter_mut().enumerate() {
            board.add(seat, -1.0);
            let now = board.judge(board.sums(), &seat.form, &seat.devices);
            if let Some((_, better)) = self.best_seat(board, at, f64::INFINITY).filter(|own| own.0 < now * (1.0 - 1e-7))
            {
                (*seat, has_moved) = (better, true);
            }
            board.add(seat, 1.0);
        }
        has_moved
    }
}
