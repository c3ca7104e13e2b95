//! Quantities to three figures.

use itertools::Itertools;
use shardwise::Memory;

/// `value` in the largest of `units` that it reaches, each being `step` times the one before.
fn scaled(mut value: f64, step: f64, units: &[&str], round: fn(f64) -> f64) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = if value >= 100.0 || (unit == 0 && value.fract() == 0.0) {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    let shift = 10f64.powi(decimals);
    format!("{:.*}{}", decimals as usize, round(value * shift) / shift, units[unit])
}

const BYTE_UNITS: [&str; 6] = [" B", " KiB", " MiB", " GiB", " TiB", " PiB"];

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &BYTE_UNITS, f64::round)
}

/// Never less than `bytes`, so that it can be typed as a limit.
pub fn bytes_at_least(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &BYTE_UNITS, f64::ceil)
}

pub fn seconds(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, &[" us", " ms", " s"], f64::round)
}

pub fn count(count: f64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "B", "T"], f64::round)
}

pub fn days(days: f64) -> String {
    if days < 0.1 { format!("{days:.4}") } else { scaled(days, f64::INFINITY, &[""], f64::round) }
}

/// A share of nothing is none.
pub fn percent(share: f64) -> String {
    match if share.is_finite() { 100.0 * share } else { 0.0 } {
        0.0 => "0%".to_owned(),
        own @ ..0.995 => format!("{own:.2}%"),
        own @ ..99.95 => format!("{own:.1}%"),
        own => format!("{own:.0}%"),
    }
}

/// A change, with its sign.
pub fn signed(change: f64, show: impl Fn(f64) -> String) -> String {
    match change {
        0.0 => "0".to_owned(),
        _ => format!("{}{}", if change < 0.0 { "-" } else { "+" }, show(change.abs())),
    }
}

/// `parameters 15.0 GiB, gradients 479 MiB, ...`, without the kinds that take nothing.
pub fn memory_by_kind(memory: &Memory) -> String {
    let kinds = Memory::KINDS.into_iter().zip(memory.by_kind());
    kinds.filter(|&(_, own)| own > 0).map(|(kind, own)| format!("{kind} {}", bytes(own))).join(", ")
}
