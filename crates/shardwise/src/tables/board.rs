//! The devices' loads as tables are put on them and taken off.
//!
//! The time is the sum, over the kinds of [`Seconds`], of the slowest device's. A maximum ignores every move but the
//! one that lowers it, so moves are judged by a power mean, which nears the maximum as the power grows.

use std::array::from_fn;
use std::borrow::Cow;

use itertools::Itertools;

use super::forms::{Form, KINDS, Piece, Seconds, Site};

/// How many pairs of pieces one pass of swaps looks at.
const PAIRS: usize = 40_000;

/// A form with a device for each of its pieces.
#[derive(Clone)]
pub(super) struct Seat<'a> {
    pub form: Cow<'a, Form>,
    pub devices: Vec<usize>,
}

#[derive(Clone)]
pub(super) struct Board {
    seconds: Vec<Seconds>,
    /// The same, raised to the power.
    powers: Vec<Seconds>,
    pub free: Vec<f64>,
    shared: f64,
    node_size: usize,
    /// Seconds are measured in this unit, so that their powers stay in range.
    unit: f64,
    power: u32,
}

impl Board {
    pub fn new(devices: usize, node_size: usize, budget: f64, unit: f64, power: u32) -> Self {
        let (seconds, free) = (vec![[0.0; KINDS]; devices], vec![budget; devices]);
        Self { powers: seconds.clone(), seconds, free, shared: 0.0, node_size, unit, power }
    }

    pub fn set_power(&mut self, power: u32) {
        self.power = power;
        self.powers = self.seconds.iter().map(|&own| self.raised(own)).collect();
    }

    pub fn seconds(&self) -> f64 {
        self.shared + (0..KINDS).map(|kind| self.seconds.iter().map(|own| own[kind]).fold(0.0, f64::max)).sum::<f64>()
    }

    /// Puts a table on with a `sign` of 1, and takes it off with -1.
    pub fn add(&mut self, seat: &Seat, sign: f64) {
        self.shared += sign * seat.form.shared;
        seat.form.pieces.iter().zip(&seat.devices).for_each(|(piece, &device)| self.add_piece(piece, device, sign));
    }

    fn add_piece(&mut self, piece: &Piece, device: usize, sign: f64) {
        self.free[device] -= sign * piece.bytes;
        self.seconds[device] = from_fn(|kind| (self.seconds[device][kind] + sign * piece.seconds[kind]).max(0.0));
        self.powers[device] = self.raised(self.seconds[device]);
    }

    /// As `powi` does it, but for all kinds at once. Placing spends most of its time here.
    fn raised(&self, seconds: Seconds) -> Seconds {
        let (mut square, mut product) = (seconds.map(|own| own / self.unit), [1.0; KINDS]);
        for bit in 0..=self.power.ilog2() {
            if self.power >> bit & 1 == 1 {
                product = from_fn(|kind| product[kind] * square[kind]);
            }
            square = square.map(|own| own * own);
        }
        product
    }

    /// Of the devices' powers.
    pub fn sums(&self) -> Seconds {
        self.powers.iter().copied().fold([0.0; KINDS], plus)
    }

    /// What more seconds on a device add to the sums.
    fn rise(&self, device: usize, more: Seconds) -> Seconds {
        let raised = self.raised(plus(self.seconds[device], more));
        from_fn(|kind| raised[kind] - self.powers[device][kind])
    }

    /// What the means gain for each unit of the sums, but for a common factor.
    fn slopes(&self, sums: Seconds) -> Seconds {
        sums.map(|sum| sum.max(1e-200).powf(1.0 / f64::from(self.power) - 1.0))
    }

    /// The time as moves are judged.
    pub fn smooth_seconds(&self) -> f64 {
        self.shared + self.means(self.sums())
    }

    fn means(&self, sums: Seconds) -> f64 {
        let mean = |sum: f64| (sum / self.free.len() as f64).powf(1.0 / f64::from(self.power));
        self.unit * sums.map(mean).iter().sum::<f64>()
    }

    /// The same less what the board shares, if a table that is off the board took this seat.
    pub fn judge(&self, mut sums: Seconds, form: &Form, devices: &[usize]) -> f64 {
        for (piece, &device) in form.pieces.iter().zip(devices) {
            sums = plus(sums, self.rise(device, piece.seconds));
        }
        form.shared + self.means(sums)
    }

    /// The best devices that have room for a form.
    pub fn devices_for(&self, sums: Seconds, form: &Form) -> Option<Vec<usize>> {
        let fits = |devices: &Vec<usize>| {
            devices.len() == form.pieces.len()
                && form.pieces.iter().zip(devices).all(|(piece, &device)| piece.bytes <= self.free[device])
        };
        match form.site {
            Site::Given => Some(form.pieces.iter().map(|piece| piece.block.device as usize).collect()).filter(fits),
            Site::Node => {
                let nodes = (0..self.free.len()).step_by(self.node_size);
                let seats = nodes.map(|first| (first..).take(form.pieces.len()).collect()).filter(fits);
                let judged = seats.map(|devices| (self.judge(sums, form, &devices), devices));
                judged.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, devices)| devices)
            }
            Site::Any => {
                let seconds = form.pieces[0].seconds;
                let least = form.pieces.iter().map(|piece| piece.bytes).fold(0.0, f64::max);
                let slopes = self.slopes(plus(sums, self.raised(seconds)));
                let roomy = (0..self.free.len()).filter(|&device| least <= self.free[device]);
                let judged = roomy.map(|device| (dot(slopes, self.rise(device, seconds)), device));
                let best = judged.k_smallest_relaxed_by(form.pieces.len(), |a, b| {
                    a.0.total_cmp(&b.0).then(self.free[b.1].total_cmp(&self.free[a.1])).then(a.1.cmp(&b.1))
                });
                Some(best.map(|(_, device)| device).sorted().collect()).filter(fits)
            }
        }
    }

    /// Lets pieces of similar size change places wherever that gains, and tells whether any did.
    pub fn swap(&mut self, seats: &mut [Seat]) -> bool {
        let loose = seats.iter().enumerate().filter(|(_, seat)| seat.form.site == Site::Any);
        let pieces = loose.flat_map(|(table, seat)| seat.form.pieces.iter().enumerate().map(move |own| (table, own)));
        let size = |piece: &Piece| piece.seconds.iter().sum::<f64>();
        let pieces = pieces.map(|(table, (at, piece))| (table, at, piece.clone()));
        let pieces = pieces.sorted_by(|a, b| size(&b.2).total_cmp(&size(&a.2))).collect_vec();
        let (mut sums, mut has_swapped) = (self.sums(), false);
        let mut slopes = self.slopes(sums);
        for (first, (table, at, piece)) in pieces.iter().enumerate() {
            for (other_table, other_at, other) in pieces[first + 1..].iter().take(PAIRS.div_ceil(pieces.len())) {
                let (here, there) = (seats[*table].devices[*at], seats[*other_table].devices[*other_at]);
                let change: Seconds = from_fn(|kind| other.seconds[kind] - piece.seconds[kind]);
                let gain =
                    -dot(slopes, self.rise(here, change)) - dot(slopes, self.rise(there, change.map(|own| -own)));
                let fits = (-self.free[there]..=self.free[here]).contains(&(other.bytes - piece.bytes));
                let is_apart =
                    || !seats[*table].devices.contains(&there) && !seats[*other_table].devices.contains(&here);
                if gain > 1e-9 * dot(slopes, sums) && fits && is_apart() {
                    for (piece, from, to) in [(piece, here, there), (other, there, here)] {
                        self.add_piece(piece, from, -1.0);
                        self.add_piece(piece, to, 1.0);
                    }
                    (seats[*table].devices[*at], seats[*other_table].devices[*other_at]) = (there, here);
                    (sums, has_swapped) = (self.sums(), true);
                    slopes = self.slopes(sums);
                }
            }
        }
        has_swapped
    }
}

fn plus(a: Seconds, b: Seconds) -> Seconds {
    from_fn(|kind| a[kind] + b[kind])
}

fn dot(a: Seconds, b: Seconds) -> f64 {
    (0..KINDS).map(|kind| a[kind] * b[kind]).sum()
}
