//! The ways to cut one table, with what each piece adds to the device that gets it.

use std::ops::Range;

use itertools::Itertools;
use shardwise_cost::{Cluster, Machine, Stages};
use shardwise_layout::{Collective, divisors};
use shardwise_spmd::tables::{Block, Demand, Placing, Setting, Spread, Table};

use super::notes::Wish;
use crate::search::meshes;

/// Kernels read rows in vectors of this many numbers.
const COLUMN_STEP: u64 = 4;
/// The message size at which a further byte is priced.
const MESSAGE_BYTES: f64 = 16e6;

/// The times for which all devices wait for the slowest: sending ids, reading, sending rows and their gradients, and
/// the backward pass with the update.
pub(super) type Seconds = [f64; KINDS];
pub(super) const KINDS: usize = 4;

#[derive(Clone)]
pub(super) struct Piece {
    /// Its device counts only for [`Site::Given`].
    pub block: Block,
    pub seconds: Seconds,
    pub bytes: f64,
}

/// Which devices may have the pieces.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Site {
    Given,
    /// Those of any one node, in order.
    Node,
    Any,
}

#[derive(Clone)]
pub(super) struct Form {
    pub placement: Spread,
    pub cache: Option<f64>,
    pub site: Site,
    pub pieces: Vec<Piece>,
    /// What it adds to every device.
    pub shared: f64,
}

impl Form {
    /// The mean over all devices.
    pub fn mean_seconds(&self, devices: usize) -> f64 {
        self.shared + self.pieces.iter().flat_map(|piece| piece.seconds).sum::<f64>() / devices as f64
    }

    pub fn bytes(&self) -> f64 {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }

    pub fn placing(&self, devices: &[usize]) -> Placing {
        let block = |(piece, &device): (&Piece, &usize)| Block { device: device as u64, ..piece.block.clone() };
        let blocks = self.pieces.iter().zip(devices).filter(|_| self.placement != Spread::Repeated);
        Placing { placement: self.placement, blocks: blocks.map(block).collect(), cache: self.cache }
    }
}

pub(super) struct Pricer<'a> {
    pub machine: Machine<'a>,
    pub setting: Setting,
    pub node_size: u64,
    /// Seconds for each byte.
    all_to_all: f64,
    all_reduce: f64,
}

/// One table, in device memory or behind a cache.
pub(super) struct Cutter<'a> {
    pricer: &'a Pricer<'a>,
    table: &'a Table,
    demand: &'a Demand<'a>,
    wish: &'a Wish,
    cache: Option<f64>,
}

impl<'a> Pricer<'a> {
    pub fn new(cluster: &'a Cluster, setting: Setting) -> Self {
        let machine = Machine::new(cluster, &meshes::mesh(vec![cluster.devices]), Stages::ONE, setting.job.software);
        let slope = |collective| {
            let seconds = |bytes| machine.collective_seconds(collective, machine.mesh.axes(), bytes);
            (seconds(2.0 * MESSAGE_BYTES) - seconds(MESSAGE_BYTES)) / MESSAGE_BYTES
        };
        let (all_to_all, all_reduce) = (slope(Collective::AllToAll), slope(Collective::AllReduce));
        Self { machine, setting, node_size: cluster.node_size(), all_to_all, all_reduce }
    }

    pub fn cutter(&'a self, table: &'a Table, demand: &'a Demand, wish: &'a Wish, cache: Option<f64>) -> Cutter<'a> {
        Cutter { pricer: self, table, demand, wish, cache }
    }
}

/// Stretches of `0..total` in proportion to the weights.
fn stretches(total: u64, weights: impl Iterator<Item = f64> + Clone) -> impl Iterator<Item = Range<u64>> {
    let all: f64 = weights.clone().sum();
    let sums = weights.scan(0.0, |sum, weight| {
        *sum += weight;
        Some(*sum)
    });
    [0].into_iter()
        .chain(sums.map(move |sum| (sum / all * total as f64).round() as u64))
        .tuple_windows()
        .map(|(a, b)| a..b)
}

/// As PyTorch cuts: the last may be short or empty.
pub(crate) fn chunks(total: u64, count: u64) -> impl Iterator<Item = Range<u64>> {
    let length = total.div_ceil(count);
    (0..count).map(move |at| total.min(at * length)..total.min((at + 1) * length))
}

impl Cutter<'_> {
    /// All that the user allows.
    pub fn forms(&self) -> Vec<Form> {
        let (table, Pricer { setting, node_size, .. }) = (self.table, self.pricer);
        if let (Some(placement), Some(devices)) = (self.wish.placement, &self.wish.devices) {
            // A device that is listed several times gets as many shares.
            let (counts, distinct) = (devices.iter().counts(), devices.iter().unique().collect_vec());
            let shares = distinct.iter().map(|own| (**own, counts[own] as f64)).collect_vec();
            return vec![self.shared_out(placement, Site::Given, &shares)];
        }
        let evenly = |placement, count: u64| {
            self.shared_out(placement, Site::Any, &(0..count).map(|device| (device, 1.0)).collect_vec())
        };
        let is_wished = |placement| self.wish.placement == Some(placement);
        let allows = |placement| self.wish.placement.is_none() || is_wished(placement);
        let (devices, mut forms) = (setting.devices, Vec::new());
        if allows(Spread::Repeated) && self.cache.is_none() {
            forms.push(self.repeated());
        }
        if allows(Spread::Whole) {
            forms.push(evenly(Spread::Whole, 1));
        }
        if allows(Spread::Columns) {
            let is_even =
                |&count: &u64| (2..=devices).contains(&count) && table.columns.is_multiple_of(count * COLUMN_STEP);
            let mut counts = divisors(table.columns).into_iter().filter(is_even).collect_vec();
            if counts.is_empty() && is_wished(Spread::Columns) {
                counts.push(devices.min(table.columns));
            }
            forms.extend(counts.into_iter().map(|count| evenly(Spread::Columns, count)));
        }
        if is_wished(Spread::Rows) || (allows(Spread::Rows) && devices > 1) {
            forms.push(self.by_rows(Spread::Rows, Site::Given, (0..).zip(chunks(table.rows, devices))));
            let pools = table.lookups.iter().all(|lookup| lookup.answer.pools());
            if pools && (2..devices).contains(node_size) && devices.is_multiple_of(*node_size) {
                forms.push(self.by_rows(Spread::Rows, Site::Node, (0..).zip(chunks(table.rows, *node_size))));
            }
        }
        let fields = table.statistics.fields.len() as u64;
        if is_wished(Spread::Fields) || (allows(Spread::Fields) && fields > 1 && self.may_be_uneven()) {
            forms.push(evenly(Spread::Fields, fields.min(devices)));
        }
        forms
    }

    /// TorchRec trains only even cuts of rows.
    fn may_be_uneven(&self) -> bool {
        !self.pricer.setting.optimizer.is_fused()
    }

    /// By rows, in proportion to the memory that each device has left.
    pub fn filling(&self, free: impl Iterator<Item = f64>) -> Option<Form> {
        let shares = (0..).zip(free.map(|bytes| bytes.max(0.0))).collect_vec();
        let is_allowed = self.wish.devices.is_none() && self.wish.placement.is_none_or(|own| own == Spread::Rows);
        (is_allowed && self.may_be_uneven() && shares.iter().any(|share| share.1 > 0.0))
            .then(|| self.shared_out(Spread::Rows, Site::Given, &shares))
    }

    fn shared_out(&self, placement: Spread, site: Site, shares: &[(u64, f64)]) -> Form {
        let (table, fields) = (self.table, &self.table.statistics.fields);
        let cut = |total| shares.iter().map(|share| share.0).zip(stretches(total, shares.iter().map(|share| share.1)));
        match placement {
            Spread::Columns => {
                let block = |(device, columns)| Block { columns, ..table.whole_on(device) };
                self.form(placement, site, cut(table.columns).map(block))
            }
            Spread::Fields => {
                let start = |field: u64| fields[..field as usize].iter().sum::<u64>();
                let rows = cut(fields.len() as u64).map(|(device, own)| (device, start(own.start)..start(own.end)));
                self.by_rows(placement, site, rows)
            }
            // Equal shares are cut as PyTorch does, so that they can be exported.
            _ if shares.iter().map(|share| share.1).all_equal() => self.by_rows(
                placement,
                site,
                shares.iter().map(|own| own.0).zip(chunks(table.rows, shares.len() as u64)),
            ),
            _ => self.by_rows(placement, site, cut(table.rows)),
        }
    }

    fn by_rows(&self, placement: Spread, site: Site, rows: impl Iterator<Item = (u64, Range<u64>)>) -> Form {
        self.form(placement, site, rows.map(|(device, rows)| Block { rows, ..self.table.whole_on(device) }))
    }

    fn repeated(&self) -> Form {
        let mut form = self.form(Spread::Repeated, Site::Given, [self.table.whole_on(0)].into_iter());
        let (piece, devices) = (form.pieces.remove(0), self.pricer.setting.devices);
        form.shared = form.shared * devices as f64 + piece.seconds.iter().sum::<f64>();
        let copy = |device| Piece { block: self.table.whole_on(device), seconds: [0.0; KINDS], bytes: piece.bytes };
        Form { pieces: (0..devices).map(copy).collect(), ..form }
    }

    fn form(&self, placement: Spread, site: Site, blocks: impl Iterator<Item = Block>) -> Form {
        let Pricer { machine, setting, all_to_all, all_reduce, .. } = self.pricer;
        let (placing, mut shared) = (Placing { placement, blocks: Vec::new(), cache: self.cache }, 0.0);
        let piece = |block: Block| {
            let load = self.demand.on(&block, &placing);
            let [read, accumulate, update] = machine.block_seconds(&load, *setting);
            let sent = all_to_all * (load.sent_rows + load.sent_gradients) + all_reduce * load.summed;
            // The devices that ask share the work of sorting ids, and of assembling and scattering rows.
            let passes = if self.table.element.gradient { 2.0 } else { 1.0 };
            shared += machine.stream_seconds(2.0 * (load.ids + passes * load.rows)) / setting.devices as f64;
            Piece { block, seconds: [all_to_all * load.sent_ids, read, sent, accumulate + update], bytes: load.state() }
        };
        let pieces = blocks.filter(|block| block.height() > 0 && block.width() > 0).map(piece).collect();
        Form { placement, cache: self.cache, site, pieces, shared }
    }
}
