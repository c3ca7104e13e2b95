//! What `verify` ran and found.

use itertools::Itertools;
use shardwise::{Outcome, Verdict};

use crate::units;
use crate::words::counted;

/// One fault tends to show in many plans.
const SHOWN: usize = 3;

pub fn verdict(verdict: &Verdict) -> String {
    let Verdict { model, chosen, random, .. } = verdict;
    let mut lines =
        vec![format!("{model} on {}", counted(chosen.mesh.devices() as usize * chosen.stages as usize, "device"))];
    let mut line = |label: &str, text: String| lines.extend((!text.is_empty()).then(|| format!("  {label:<14}{text}")));

    let sizes = verdict.sizes.iter().map(|(name, size)| format!("{name}={size}")).join(", ");
    let assumed = verdict.assumed_sizes.join(", ");
    line("sizes", if assumed.is_empty() { sizes } else { format!("{sizes} (assumed {assumed}; set with --dim)") });
    let weights = (verdict.generated_weights > 0).then(|| counted(verdict.generated_weights, "missing weight"));
    line("random data", verdict.generated_inputs.iter().chain(&weights).join(", "));
    let gradients = (verdict.gradients > 0).then(|| format!(" and {}", counted(verdict.gradients, "gradient")));
    let (outputs, numbers) = (counted(verdict.outputs.0.len(), "output"), units::count(verdict.numbers as f64));
    line("compared", format!("{outputs}{} ({numbers} numbers, in f64)", gradients.unwrap_or_default()));
    if verdict.not_numbers > 0 {
        line("warning", format!("{} of them are NaN in the uncut model too, and prove nothing", verdict.not_numbers));
    }
    line("chosen plan", result(std::slice::from_ref(chosen)) + &pace(chosen));
    if !random.is_empty() {
        line("random plans", result(random));
    }

    let numbered = random.iter().zip(1..).map(|(outcome, number)| (format!("Random plan {number}"), outcome));
    let all = [("The chosen plan".to_owned(), chosen)].into_iter().chain(numbered);
    for (name, outcome) in all.filter(|(_, outcome)| !outcome.faults.is_empty()).take(SHOWN) {
        lines.push(format!("\n{name}, on the mesh {}{}, is wrong:", outcome.mesh, pace(outcome)));
        lines.extend(outcome.faults.iter().flat_map(|fault| fault.lines()).map(|fault| format!("  {fault}")));
    }
    lines.push(match verdict.holds() {
        true => "\nOK: the cut model computes what the uncut one does.\n".to_owned(),
        false => "\nFAILED: the cut model does not compute what the uncut one does.\n".to_owned(),
    });
    lines.join("\n")
}

fn result(outcomes: &[Outcome]) -> String {
    let meshes =
        outcomes.iter().map(|outcome| &outcome.mesh).sorted_by_key(|mesh| (mesh.rank(), *mesh)).dedup().join(", ");
    let error = outcomes.iter().map(|outcome| outcome.largest_error).fold(0.0, f64::max);
    match (outcomes.len(), outcomes.iter().filter(|outcome| !outcome.faults.is_empty()).count()) {
        (1, 0) => format!("agrees on the mesh {meshes}, largest error {error:.0e}"),
        (1, _) => format!("differs on the mesh {meshes}"),
        (all, 0) => format!("all {all} agree on {meshes}, largest error {error:.0e}"),
        (all, wrong) => format!("{wrong} of {all} differ"),
    }
}

fn pace(outcome: &Outcome) -> String {
    let counts = [(outcome.stages.into(), "stages"), (outcome.microbatches, "microbatches")];
    counts.iter().filter(|&&(count, _)| count > 1).map(|(count, what)| format!(", in {count} {what}")).join("")
}
