//! What to tell a user when nothing fits.

use itertools::Itertools;
use shardwise::{Optimizer, Precision, Shortfall};

use crate::table::plain;
use crate::units::{bytes, bytes_at_least, memory_by_kind};

pub fn shortfall(shortfall: &Shortfall) -> String {
    let Shortfall { least_bytes, limit_bytes, memory, largest, recipe, .. } = shortfall;
    let mut plans = recipe.map_or("any plan".to_owned(), |recipe| format!("the recipe {recipe}"));
    if !shortfall.pins.is_empty() {
        plans += " with these pins";
    }
    let largest = largest.iter().map(|(name, own)| format!("{} ({})", plain(name), bytes(*own))).join(", ");
    format!(
        "nothing fits: the least memory found for {plans} is {} on each device, which is {} over the limit of {}\n\
         What takes it: {}\nThe largest: {largest}\nWhat would help:\n{}",
        bytes_at_least(*least_bytes),
        bytes_at_least(least_bytes - limit_bytes),
        bytes(*limit_bytes),
        memory_by_kind(memory),
        cures(shortfall).iter().map(|cure| format!("  - {}", plain(cure))).join("\n"),
    )
}

/// Only what shrinks something large enough to matter.
fn cures(shortfall: &Shortfall) -> Vec<String> {
    let Shortfall { least_bytes, limit_bytes, memory, job, devices, sizes, .. } = shortfall;
    let excess = least_bytes - limit_bytes;
    let matters = |own: u64| own >= excess.min(least_bytes / 4);
    let per_step = memory.activation_bytes.saturating_add(memory.transient_bytes);
    let at_least = (*least_bytes as f64 / (*limit_bytes).max(1) as f64 * *devices as f64).ceil();
    let dims = sizes.iter().map(|name| format!("--dim {name}=N")).join(", ");
    let halving = if shortfall.has_fixed_types { "an export in 16 bits" } else { "--precision bf16" };
    let cures = [
        (!shortfall.pins.is_empty(), format!("cut more in, or leave out, the pins {}", shortfall.pins.iter().join(" and "))),
        (shortfall.recipe.is_some(), "leave out --recipe, so that other layouts are searched".to_owned()),
        (!shortfall.fixed.is_empty(), format!("leave out {}, so that more is searched", shortfall.fixed.join(" or "))),
        (shortfall.recipe.is_none() && at_least <= 1e6, format!("more devices: about {at_least} or more, if all of it can be cut further")),
        (matters(per_step) && !sizes.is_empty(), format!("a smaller step ({dims}): activations and transients take {}", bytes(per_step))),
        (job.precision == Precision::Fp32, format!("{halving}, which halves the activations")),
        (
            matters(memory.optimizer_bytes + memory.gradient_bytes) && memory.gradient_bytes > 0,
            "fewer trained weights (--freeze, --trainable): a frozen one has no gradient, master copy or optimizer state".to_owned(),
        ),
        (
            matters(memory.optimizer_bytes) && memory.optimizer_bytes > 0 && job.optimizer != Optimizer::Sgd,
            format!("--optimizer sgd, which saves the optimizer's {}", bytes(memory.optimizer_bytes)),
        ),
        (true, format!("devices with more memory (--cluster), or --memory {}", bytes_at_least(*least_bytes).replace(' ', ""))),
    ];
    cures.into_iter().filter(|&(helps, _)| helps).map(|(_, cure)| cure).collect()
}
