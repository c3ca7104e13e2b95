//! Random valid placements, for trying the interpreter and the runtime on what no search would choose.

use itertools::Itertools;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use shardwise_spmd::tables::{Block, Placing, Spread, Table};

pub(super) fn placing(table: &Table, devices: u64, rng: &mut SmallRng) -> Placing {
    let (placement, length) = match rng.random_range(0..6) {
        0 => return Placing::default(),
        1 => (Spread::Whole, 1),
        2 | 3 => (Spread::Columns, table.columns),
        _ => (Spread::Rows, table.rows),
    };
    let mut holders = Vec::from_iter(0..devices);
    holders.shuffle(rng);
    let borders = (1..devices).map(|_| rng.random_range(0..=length)).chain([0, length]).sorted().dedup();
    let block = |(device, (start, end)): (u64, (u64, u64))| match placement {
        Spread::Rows => Block { rows: start..end, ..table.whole_on(device) },
        Spread::Columns => Block { columns: start..end, ..table.whole_on(device) },
        _ => table.whole_on(device),
    };
    Placing { placement, blocks: holders.into_iter().zip(borders.tuple_windows()).map(block).collect(), cache: None }
}
