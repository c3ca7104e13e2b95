//! One operator under a strategy, and its strategies by cost.

use itertools::Itertools;
use shardwise::Objective;
use shardwise::op::{Answer, Exchange, Figures, Lookup, LookupMode, Ranked, Ranking, TensorShard};

use crate::table::{row, table};
use crate::units::{bytes, count, seconds};

const MOST_ROWS: usize = 40;

/// `64x128`, with `?` before a size that is only a bound.
fn shape(sizes: &[u64], run_time: &[usize]) -> String {
    let size = |(dimension, size)| format!("{}{size}", if run_time.contains(&dimension) { "?" } else { "" });
    if sizes.is_empty() { "scalar".to_owned() } else { sizes.iter().enumerate().map(size).join("x") }
}

fn tensors(answer: &Answer) -> String {
    let line = |side: &str, index: usize, own: &TensorShard| {
        let [whole, local] = [&own.shape, &own.local_shape].map(|sizes| shape(sizes, &own.run_time_dimensions));
        row([
            &format!("{side} {index}"),
            &format!("{whole} {}", own.dtype),
            &own.layout,
            &local,
            &format!("{:?}", own.offsets),
        ])
    };
    let head = row(["", "whole", "layout", &format!("on rank {}", answer.rank), "from"]);
    let inputs = answer.inputs.iter().enumerate().map(|(index, own)| line("input", index, own));
    let outputs = answer.outputs.iter().enumerate().map(|(index, own)| line("output", index, own));
    table(&[head].into_iter().chain(inputs).chain(outputs).collect_vec())
}

fn collectives(answer: &Answer) -> String {
    let line = |pass, own: &Exchange| {
        let group = format!("among {} (axis {})", own.group_size, own.axes.iter().join(", "));
        row([pass, own.kind, &group, &bytes(own.bytes), &seconds(own.seconds), &own.carries])
    };
    let forward = answer.collectives.iter().map(|own| line("forward", own));
    let rows = forward.chain(answer.backward_collectives.iter().map(|own| line("backward", own))).collect_vec();
    if rows.is_empty() { "No collectives.\n".to_owned() } else { table(&rows) }
}

fn lookup(lookup: &Lookup, figures: &Figures) -> String {
    let mode = match lookup.mode {
        LookupMode::Normal => "normal",
        LookupMode::Batch => "batch",
        LookupMode::AxisCut => "axis cut",
        LookupMode::BatchAndAxis => "batch and axis",
        LookupMode::ByField => "by field",
    };
    let reads =
        format!("{} rows of {} read, index offset {}", lookup.rows_read, bytes(lookup.row_bytes), lookup.index_offset);
    let host = lookup.host.then(|| format!("table in host memory, {} over the link", bytes(figures.host_link_bytes)));
    let sparse = lookup.sparse_gradient.then(|| format!("sparse gradient of up to {} rows", lookup.rows_touched));
    [mode.to_owned(), reads].into_iter().chain(host).chain(sparse).join("; ")
}

fn figures(answer: &Answer) -> String {
    let own = &answer.figures;
    let work = |flops: u128, moved| format!("{} FLOPs, {} read and written", count(flops as f64), bytes(moved));
    let backward = format!(
        "{}, of which {} for parameters",
        bytes(own.backward_communication_bytes),
        bytes(own.parameter_gradient_bytes)
    );
    let kept = answer.kept.iter().map(|kept| format!("{} {}", kept.what, bytes(kept.bytes))).join(", ");
    let kept = if kept.is_empty() {
        "nothing kept".to_owned()
    } else {
        format!("{} kept: {kept}", bytes(own.training_memory_bytes))
    };
    let rows = [
        row(["forward communication", &bytes(own.forward_communication_bytes)]),
        row(["backward communication", &backward]),
        row(["forward work", &work(own.forward_flops, own.forward_bytes)]),
        row(["backward work", &work(own.backward_flops, own.backward_bytes)]),
        row(["memory, training", &kept]),
        row(["memory, inference", &bytes(own.inference_memory_bytes)]),
        row(["cost", &format!("{}, or {:.0} weighted bytes", seconds(own.seconds), own.weighted_bytes)]),
    ];
    table(&answer.lookup.iter().map(|own| row(["lookup", &lookup(own, &answer.figures)])).chain(rows).collect_vec())
}

pub fn operator(answer: &Answer) -> String {
    let Answer { kind, strategy, out_strategy, cluster, devices, rule, .. } = answer;
    let mesh = answer.mesh.iter().join("x");
    let title = format!("{kind} {strategy} -> {out_strategy} on {cluster}:{devices}, mesh {mesh}\nRule: {rule}\n");
    [title, tensors(answer), collectives(answer), figures(answer)].join("\n")
}

pub fn ranking(ranking: &Ranking) -> String {
    let Ranking { kind, rule, cluster, devices, objective, strategies } = ranking;
    let line = |own: &Ranked| {
        let cost = if *objective == Objective::Time { seconds(own.cost) } else { format!("{:.0}", own.cost) };
        let Figures { forward_communication_bytes: forward, backward_communication_bytes: backward, .. } = own.figures;
        let collectives = own.collectives.iter().map(|own| own.kind).dedup().join(", ");
        let [forward, backward, kept] = [forward, backward, own.figures.training_memory_bytes].map(bytes);
        row([&own.strategy.to_string(), &own.out_strategy.to_string(), &cost, &forward, &backward, &kept, &collectives])
    };
    let cost = if *objective == Objective::Time { "time" } else { "weighted bytes" };
    let head = row(["strategy", "outputs", cost, "sent forward", "sent backward", "kept", "forward collectives"]);
    let rows = table(&[head].into_iter().chain(strategies.iter().take(MOST_ROWS).map(line)).collect_vec());
    let rest = match strategies.len().saturating_sub(MOST_ROWS) {
        0 => String::new(),
        more => format!("and {more} more, which --json lists\n"),
    };
    format!("{kind} on {cluster}:{devices}, cheapest strategy first\nRule: {rule}\n\n{rows}{rest}")
}
