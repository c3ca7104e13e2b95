//! The bytes that a block of a table holds, moves and sends in a step, on average.

use std::ops::AddAssign;

use super::{Answer, Block, Placing, Setting, Spread, Table, TableOptimizer};

const ID_BYTES: f64 = 8.0;
/// Device memory is read in pieces of this size.
const SECTOR_BYTES: f64 = 32.0;
/// A warp serves one id at a time, so narrow rows leave it idle. These are what TorchRec's estimator has for FBGEMM's
/// kernels: the least width that is read, and from which width on a kernel is how much slower than its bytes.
const LEAST_WIDTH: f64 = 32.0;
const SLOWDOWNS: [(f64, f64); 3] = [(128.0, 1.0), (64.0, 1.15), (0.0, 1.75)];
/// By the same source, TorchRec's repeated tables are this much slower than its fused ones, and pass over their
/// gradients so often.
const UNFUSED_SLOWDOWN: f64 = 2.0;
const UNFUSED_PASSES: f64 = 9.22;

macro_rules! load {
    ($($(#[$doc:meta])* $field:ident),* $(,)?) => {
        /// In bytes.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct Load {
            $($(#[$doc])* pub $field: f64,)*
        }

        impl AddAssign for Load {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

load! {
    /// Held on the device between steps, and in its host's memory.
    values,
    gradients,
    moments,
    on_host,
    /// The ids that it is asked for, and its answers.
    ids,
    rows,
    /// What of those enters the all-to-alls, and the all-reduce of repeated tables.
    sent_ids,
    sent_rows,
    sent_gradients,
    summed,
    /// Device memory traffic in each step.
    read,
    accumulated,
    updated,
    /// Over the host link, before the rows are read and after they are updated.
    fetched,
    written_back,
}

impl Load {
    pub fn state(&self) -> f64 {
        self.values + self.gradients + self.moments
    }
}

/// What a global batch asks of a table, wherever it lies.
pub struct Demand<'a> {
    table: &'a Table,
    setting: Setting,
    /// The ids that devices send, and their bytes.
    ids: f64,
    id_bytes: f64,
    /// The rows that every block gives back, and those that only the id's own block does.
    pooled: f64,
    unpooled: f64,
    /// The distinct rows that are read.
    pub touched: f64,
}

/// How many of `draws` even draws from `population` are distinct.
fn distinct(draws: f64, population: f64) -> f64 {
    -population * (-draws / population).exp_m1()
}

/// The population of at most `rows` for which this share of the draws is distinct.
fn population(draws: f64, share: f64, rows: f64) -> f64 {
    let halve = |(low, high): (f64, f64), _| {
        let middle = (low * high).sqrt();
        if distinct(draws, middle) < share * draws { (middle, high) } else { (low, middle) }
    };
    (0..40).fold((1.0, rows), halve).1
}

impl<'a> Demand<'a> {
    pub fn new(table: &'a Table, setting: Setting) -> Self {
        let counts = table.lookups.iter().map(|lookup| (lookup, table.ids_of(lookup)));
        let (all, rows, devices) = (counts.clone().map(|own| own.1).sum(), table.rows as f64, setting.devices as f64);
        let population = table.statistics.distinct.map_or(rows, |share| population(all, share, rows));
        let touched = distinct(all, population);
        let mut demand = Self { table, setting, ids: 0.0, id_bytes: 0.0, pooled: 0.0, unpooled: 0.0, touched };
        for (lookup, count) in counts {
            let sent =
                if lookup.answer == Answer::Distinct { devices * distinct(count / devices, population) } else { count };
            demand.ids += sent;
            demand.id_bytes += sent * ID_BYTES * if lookup.weights.is_some() { 2.0 } else { 1.0 };
            match lookup.answer.pools() {
                true => demand.pooled += lookup.bags as f64,
                false => demand.unpooled += sent,
            }
        }
        demand
    }

    /// The share of the ids that lie in a block's rows.
    fn share(&self, block: &Block) -> f64 {
        let (fields, mut start) = (&self.table.statistics.fields, 0);
        if fields.is_empty() {
            return block.height() as f64 / self.table.rows as f64;
        }
        let held = |&rows: &u64| {
            start += rows;
            start.min(block.rows.end).saturating_sub((start - rows).max(block.rows.start)) as f64 / rows as f64
        };
        fields.iter().map(held).sum::<f64>() / fields.len() as f64
    }

    /// Only the placement and the cache of `placing` count.
    pub fn on(&self, block: &Block, placing: &Placing) -> Load {
        let (Setting { job, optimizer, devices }, element) = (self.setting, self.table.element);
        let (height, width) = (block.height() as f64, block.width() as f64);
        let is_repeated = placing.placement == Spread::Repeated;
        // A copy serves only its own device, which needs no message.
        let (own, remote) = if is_repeated { (1.0 / devices as f64, 0.0) } else { (1.0, 1.0) };
        let share = self.share(block);
        let (ids, id_bytes) = (own * share * self.ids, own * share * self.id_bytes);
        let (row, sent_row) = (width * element.stored_dtype().bytes() as f64, width * element.dtype.bytes() as f64);
        let rows = own * (self.pooled + share * self.unpooled) * sent_row;
        let touched = (share * self.touched).min(height).min(ids);

        let moment_row = match optimizer {
            _ if !element.gradient => 0.0,
            TableOptimizer::RowwiseAdagrad => 4.0,
            _ => row * job.optimizer.moments() as f64,
        };
        let cache = placing.cache.unwrap_or(1.0);
        let misses =
            placing.cache.map_or(0.0, |cache| touched * (1.0 - self.table.statistics.hit_rate.unwrap_or(cache)));
        let unfused = if is_repeated && optimizer.is_fused() { UNFUSED_SLOWDOWN } else { 1.0 };
        let slowdown = unfused * SLOWDOWNS.iter().find(|own| width >= own.0).map_or(1.0, |own| own.1);
        // One row at a random place.
        let access = |bytes: f64| (bytes * (LEAST_WIDTH / width).max(1.0) / SECTOR_BYTES).ceil() * SECTOR_BYTES;
        let mut load = Load {
            values: cache * height * row,
            moments: cache * height * moment_row,
            on_host: placing.cache.map_or(0.0, |_| height * (row + moment_row)),
            ids: id_bytes,
            rows,
            sent_ids: remote * id_bytes,
            sent_rows: remote * rows,
            read: slowdown * (id_bytes + ids * access(row) + rows),
            fetched: misses * (row + moment_row),
            ..Load::default()
        };
        if element.gradient {
            load.sent_gradients = load.sent_rows;
            load.written_back = load.fetched;
            load.accumulated = slowdown * (2.0 * id_bytes + ids * access(sent_row) + rows);
            // What is all-reduced is dense, whatever the optimizer.
            if is_repeated || optimizer == TableOptimizer::Dense {
                load.gradients = height * row;
                load.accumulated += load.gradients + slowdown * 2.0 * touched * access(row);
                load.updated = match optimizer.is_fused() {
                    true => unfused * UNFUSED_PASSES * load.gradients,
                    false => height * (3.0 * row + 2.0 * moment_row),
                };
                load.summed = (1.0 - remote) * load.gradients;
            } else {
                // PyTorch's sparse gradients have whole rows.
                let whole_row = row / width * self.table.columns as f64;
                load.gradients = if optimizer.is_fused() { 0.0 } else { touched * (whole_row + ID_BYTES) };
                load.accumulated += load.gradients;
                load.updated = load.gradients + slowdown * 2.0 * touched * (access(row) + moment_row);
            }
        }
        load
    }
}
