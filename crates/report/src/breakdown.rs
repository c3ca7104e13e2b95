//! Where a plan's time and memory go.

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;
use shardwise::Plan;
use shardwise::plan_file::trace::{Activity, Kind, Lane};
use shardwise::plan_file::{OperatorPlan, Prediction};

use crate::View;
use crate::fold::pattern;
use crate::played::{NO_TIMELINE, Spent, counted_spans, spent};
use crate::summary::{peak, step, subject};
use crate::table::{row, table};
use crate::units::{bytes, count, memory_by_kind, percent, seconds};
use crate::words::{Weights, counted, places};

/// The modules that take the most time are shown, and then those of the rest that hold the most.
const BY_TIME: usize = 10;
const BY_MEMORY: usize = 3;
const MOST_COLLECTIVES: usize = 8;

#[derive(Serialize)]
struct Breakdown<'a> {
    predicted: &'a Prediction,
    /// The slowest first.
    modules: Vec<Module>,
    /// The longest first.
    collectives: Vec<Collective<'a>>,
}

/// The operators of one module, in all the layers that repeat it.
#[derive(Serialize)]
struct Module {
    name: String,
    operators: usize,
    forward_flops: u128,
    parameters: u64,
    /// Left out if the plan file has no timeline.
    #[serde(flatten)]
    spent: Option<Spent>,
}

/// For one device in a step. In a pipeline, the mean over the stages.
#[derive(Serialize)]
struct Collective<'a> {
    kind: &'a str,
    group_size: u64,
    in_background: bool,
    times: f64,
    seconds: f64,
}

pub fn breakdown(plan: &Plan) -> View {
    let own = Breakdown { predicted: &plan.predicted, modules: modules(plan), collectives: collectives(plan) };
    let head = table(&[
        row(["Model", &subject(plan)]),
        row(["Step", &step(&plan.predicted)]),
        row(["Peak", &format!("{}: {}", peak(&plan.predicted), memory_by_kind(&plan.predicted.memory))]),
    ]);
    let body = match plan.timeline {
        Some(_) => [spending(plan, &own.modules), exchanges(&own.collectives)].concat(),
        None => work(plan, &own.modules),
    };
    View::new(format!("{head}\n{body}"), &own)
}

fn modules(plan: &Plan) -> Vec<Module> {
    let mut groups = IndexMap::<_, Vec<usize>>::new();
    for (index, own) in plan.operators.iter().enumerate() {
        groups.entry((pattern(&own.scope), own.scope.is_empty().then_some(&own.kind))).or_default().push(index);
    }
    let (spent, weights) = (spent(plan), Weights::new(plan));
    let module = |((_, kind), members): ((_, Option<&String>), Vec<usize>)| {
        let operators = || members.iter().map(|&index| &plan.operators[index]);
        let read = operators().flat_map(|own: &OperatorPlan| weights.of(own)).unique_by(|own| &own.name);
        Module {
            name: match (kind, &members[..]) {
                (Some(kind), [_, _, ..]) => format!("{kind}, {} times in no module", members.len()),
                _ => places(operators(), 1),
            },
            operators: members.len(),
            forward_flops: operators().map(|own| own.forward_flops).sum(),
            parameters: read.map(|own| own.elements).fold(0, u64::saturating_add),
            spent: spent.as_ref().map(|spent| members.iter().map(|&index| spent[index]).sum()),
        }
    };
    let weight = |own: &Module| own.spent.map_or(own.forward_flops as f64 + own.parameters as f64, |own| own.seconds());
    groups.into_iter().map(module).sorted_by(|a, b| weight(b).total_cmp(&weight(a))).collect()
}

fn collectives(plan: &Plan) -> Vec<Collective<'_>> {
    // The casts among the gathers that open a step are none.
    let is_collective =
        |own: &Activity| own.kind == Kind::Communication && (own.lane != Lane::Opening || own.group_size > 1);
    let mut totals = IndexMap::<_, (f64, f64)>::new();
    let spans = plan.timeline.iter().flat_map(|own| counted_spans(&own.0, plan.schedule()));
    for (span, own, times) in spans.filter(|&(_, own, times)| is_collective(own) && times > 0.0) {
        let total = totals.entry((own.name.as_str(), own.group_size, own.lane != Lane::Device)).or_default();
        *total = (total.0 + times, total.1 + times * span.length as f64 * 1e-9);
    }
    let collective = |((kind, group_size, in_background), (times, seconds))| Collective {
        kind,
        group_size,
        in_background,
        times,
        seconds,
    };
    totals.into_iter().map(collective).sorted_by(|a, b| b.seconds.total_cmp(&a.seconds)).collect()
}

fn spending(plan: &Plan, modules: &[Module]) -> String {
    let mut all = modules.iter().filter_map(|own| Some((own.name.as_str(), own.spent?))).collect_vec();
    all.retain(|own| own.1.seconds() + own.1.bytes() > 0.0);
    let total: Spent = all.iter().map(|own| own.1).sum();
    let slowest = BY_TIME.min(all.len());
    all[slowest..].sort_by(|a, b| b.1.bytes().total_cmp(&a.1.bytes()));
    let large = all[slowest..].iter().take(BY_MEMORY).filter(|own| own.1.bytes() > total.bytes() / 50.0).count();
    all[slowest..slowest + large].sort_by(|a, b| b.1.seconds().total_cmp(&a.1.seconds()));
    let (shown, rest) = all.split_at(slowest + large);

    let step_seconds = plan.predicted.step_seconds;
    let time = |own: f64| if own > 0.0 { seconds(own) } else { "-".to_owned() };
    let size = |own: f64| if own > 0.0 { bytes(own as u64) } else { "-".to_owned() };
    let waits_for_host = total.launch_seconds > step_seconds / 200.0;
    let with_host = |mut cells: Vec<String>, host: String| {
        cells.splice(4..4, waits_for_host.then_some(host));
        cells
    };
    let line = |name: &str, own: Spent| {
        let [compute, exposed] = [own.compute_seconds, own.exposed_communication_seconds].map(time);
        let [weights, activations] = [own.weight_bytes, own.activation_bytes].map(size);
        let (name, share) = (format!("  {name}"), percent(own.seconds() / step_seconds));
        with_host(row([&name, &share, &compute, &exposed, &weights, &activations]), time(own.launch_seconds))
    };
    let head = row(["Where it goes", "of the step", "compute", "communication", "weights", "activations"]);
    let mut rows = vec![with_host(head, "host".to_owned())];
    rows.extend(shown.iter().map(|&(name, own)| line(name, own)));
    rows.extend((!rest.is_empty()).then(|| line(&counted(rest.len(), "other"), rest.iter().map(|own| own.1).sum())));
    let idle = (step_seconds - total.seconds()) / step_seconds;
    let waits = if plan.pipeline.stages > 1 {
        "  bubble and the last sums of gradients"
    } else {
        "  the last sums of gradients"
    };
    rows.extend((idle >= 5e-4).then(|| row([waits, &percent(idle)])));
    let mean = if plan.pipeline.stages > 1 { ", as means over the stages" } else { "" };
    format!(
        "{}  Simulated for one device{mean}. Communication is what is exposed; weights include gradients and optimizer state.\n",
        table(&rows)
    )
}

fn exchanges(collectives: &[Collective]) -> String {
    let line = |own: &Collective| {
        let among = if own.group_size > 1 { format!(" among {}", own.group_size) } else { String::new() };
        let how = if own.in_background { "in the background" } else { "while the device waits" };
        row([&format!("  {}{among}", own.kind.replace('_', "-")), &count(own.times), &seconds(own.seconds), how])
    };
    let rows = collectives.iter().take(MOST_COLLECTIVES).map(line);
    match collectives {
        [] => String::new(),
        _ => format!(
            "\n{}",
            table(&[row(["Collectives", "times", "in all", "runs"])].into_iter().chain(rows).collect_vec())
        ),
    }
}

/// All that a plan without a timeline tells.
fn work(plan: &Plan, modules: &[Module]) -> String {
    let line = |own: &Module| {
        let share = percent(own.forward_flops as f64 / plan.model.forward_flops as f64);
        row([&format!("  {}", own.name), &share, &count(own.parameters as f64)])
    };
    let rows = [row(["Where it goes", "of the FLOPs", "parameters"])]
        .into_iter()
        .chain(modules.iter().take(BY_TIME).map(line));
    format!("{}  {NO_TIMELINE}\n", table(&rows.collect_vec()))
}
