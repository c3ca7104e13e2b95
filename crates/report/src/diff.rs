//! What differs between two plans. Operators are matched by name.

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;
use shardwise::plan_file::{OperatorPlan, Pipeline, Prediction};
use shardwise::{Cuts, Memory, Plan};

use crate::View;
use crate::stages::schedule;
use crate::summary::{carried, job, subject};
use crate::table::{plain, row, table};
use crate::units::{bytes, percent, seconds, signed};
use crate::words::{Weights, counted, cutting, is_view, places, shares};

const MOST_CHANGES: usize = 12;

#[derive(Serialize)]
struct Diff<'a> {
    a: Facts<'a>,
    b: Facts<'a>,
    /// The most work first.
    changes: Vec<Change<'a>>,
    /// The operators that both have, and do alike.
    alike: usize,
    only_in_a: Vec<&'a str>,
    only_in_b: Vec<&'a str>,
}

#[derive(Serialize)]
struct Facts<'a> {
    model: &'a str,
    mesh: &'a [u64],
    pipeline: &'a Pipeline,
    predicted: &'a Prediction,
}

/// Operators that changed in the same way.
#[derive(Serialize)]
struct Change<'a> {
    a: Way<'a>,
    b: Way<'a>,
    operators: Vec<&'a str>,
    #[serde(skip)]
    members: Vec<&'a OperatorPlan>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Way<'a> {
    /// The cuts, how the largest weight is stored, and whether it is recomputed.
    words: String,
    strategy: &'a Cuts,
    /// Only if they differ while nothing else does.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    layouts: Vec<&'a str>,
    /// Only if it differs, in pipelines of as many stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    stage: Option<u32>,
}

pub fn diff(a: &Plan, b: &Plan) -> View {
    let diff = compare(a, b);
    let sections = [figures(a, b), changes(&diff), strays(&diff.only_in_a, "a") + &strays(&diff.only_in_b, "b")];
    View::new(sections.iter().filter(|own| !own.is_empty()).join("\n"), &diff)
}

fn by_name(plan: &Plan) -> HashMap<&str, &OperatorPlan> {
    plan.operators.iter().map(|own| (own.name.as_str(), own)).collect()
}

fn compare<'a>(a: &'a Plan, b: &'a Plan) -> Diff<'a> {
    let (plans, names) = ([a, b], [a, b].map(by_name));
    let weights = plans.map(Weights::new);
    // Axes and layouts mean the same only on one mesh.
    let (is_comparable, has_same_stages) = (a.mesh == b.mesh, a.pipeline.stages == b.pipeline.stages);
    let ways = |pair: [&'a OperatorPlan; 2]| {
        let mut ways = [0, 1].map(|side| {
            let (mesh, own) = (&plans[side].mesh, pair[side]);
            let cuts = if is_comparable { cutting(mesh, &own.cuts) } else { shares(mesh, &own.cuts) };
            Way {
                words: [cuts].into_iter().chain(weights[side].remarks(mesh, own)).join(" + "),
                strategy: &own.strategy,
                layouts: Vec::new(),
                stage: (has_same_stages && pair[0].stage != pair[1].stage).then_some(own.stage),
            }
        });
        let layouts = [0, 1].map(|side| {
            let stored = weights[side].of(pair[side]).flat_map(|own| [&own.rest, &own.state]);
            pair[side].inputs.iter().chain(&pair[side].outputs).chain(stored).map(String::as_str).collect_vec()
        });
        if is_comparable && a.model.sizes == b.model.sizes && ways[0] == ways[1] {
            let differing = layouts[0].iter().zip(&layouts[1]).filter(|(a, b)| a != b).map(|(a, b)| (*a, *b));
            (ways[0].layouts, ways[1].layouts) = differing.unique().unzip();
        }
        ways
    };

    let (mut groups, mut alike) = (IndexMap::<_, Vec<_>>::new(), 0);
    for (own, other) in a.operators.iter().filter_map(|own| Some((own, *names[1].get(own.name.as_str())?))) {
        match ways([own, other]) {
            [a, b] if a == b => alike += 1,
            pair => groups.entry(pair).or_default().push(own),
        }
    }
    let change = |([a, b], members): ([Way<'a>; 2], Vec<&'a OperatorPlan>)| Change {
        a,
        b,
        operators: members.iter().map(|own| own.name.as_str()).collect(),
        members,
    };
    let work = |change: &Change| {
        let elements =
            change.members.iter().filter_map(|own| weights[0].largest(own)).map(|own| u128::from(own.elements));
        Reverse((change.members.iter().map(|own| own.forward_flops).sum::<u128>(), elements.sum::<u128>()))
    };
    let [only_in_a, only_in_b] = [0, 1].map(|side| {
        plans[side]
            .operators
            .iter()
            .map(|own| own.name.as_str())
            .filter(|name| !names[1 - side].contains_key(name))
            .collect()
    });
    let [a, b] = plans.map(|own| Facts {
        model: &own.model.name,
        mesh: &own.mesh,
        pipeline: &own.pipeline,
        predicted: &own.predicted,
    });
    Diff {
        a,
        b,
        changes: groups.into_iter().map(change).sorted_by_cached_key(work).collect(),
        alike,
        only_in_a,
        only_in_b,
    }
}

fn figures(a: &Plan, b: &Plan) -> String {
    let setting = |plan: &Plan| {
        let recipe = plan.recipe.clone().unwrap_or("none".to_owned());
        [
            ("Model", subject(plan)),
            ("Job", format!("{}, {}", job(plan), plan.job.software.name())),
            ("Limit", bytes(plan.predicted.limit_bytes)),
            ("Mesh", plan.mesh.iter().join("x")),
            ("Step", schedule(plan).unwrap_or("one stage and one microbatch".to_owned())),
            ("Recipe", recipe),
            ("Pins", if plan.pins.is_empty() { "none".to_owned() } else { plan.pins.join(" ") }),
        ]
    };
    let settings = setting(a).into_iter().zip(setting(b)).flat_map(|((name, a), (_, b))| match name {
        _ if a != b => vec![row([name, &format!("a: {a}")]), row(["", &format!("b: {b}")])],
        "Model" | "Job" | "Mesh" => vec![row([name, &a])],
        _ => Vec::new(),
    });

    let line = |name: &str, [a, b]: [f64; 2], show: &dyn Fn(f64) -> String| {
        let ratio = if a > 0.0 && a != b { signed(b / a - 1.0, percent) } else { String::new() };
        (a > 0.0 || b > 0.0).then(|| row([name, &show(a), &show(b), &signed(b - a, show), &ratio]))
    };
    let size = &|own: f64| bytes(own as u64);
    let of = |figure: &dyn Fn(&Prediction) -> f64| [a, b].map(|own| figure(&own.predicted));
    let times = [
        line("  step time", of(&|own| own.step_seconds), &seconds),
        line("    compute", of(&|own| own.compute_seconds), &seconds),
        line("    exposed communication", of(&|own| own.exposed_communication_seconds), &seconds),
        line("    bubble", of(&|own| own.bubble_seconds), &seconds),
        line("    waiting for the host", of(&|own| own.launch_seconds), &seconds),
        line("  peak memory", of(&|own| own.peak_bytes as f64), size),
    ];
    let kinds = (Memory::KINDS.iter().enumerate())
        .map(|(at, kind)| line(&format!("    {kind}"), of(&|own| own.memory.by_kind()[at] as f64), size));
    let carried = [a, b].map(carried);
    let sent = carried[0].keys().merge(carried[1].keys()).dedup().map(|kind| {
        line(&format!("  {kind}"), [0, 1].map(|side| carried[side].get(kind).map_or(0.0, |&own| own as f64)), size)
    });
    let rows = [row(["Predicted", "a", "b", "change"])]
        .into_iter()
        .chain(times.into_iter().chain(kinds).chain(sent).flatten());
    table(&settings.collect_vec()) + "\n" + &table(&rows.collect_vec())
}

/// Changes that read alike are one entry, and views are left out if anything else changed.
fn changes(diff: &Diff) -> String {
    let changed: usize = diff.changes.iter().map(|own| own.operators.len()).sum();
    if changed == 0 {
        return match diff.alike {
            0 => String::new(),
            alike => format!("The {} that both have are cut alike.\n", counted(alike, "operator")),
        };
    }
    let has_more_than_views = diff.changes.iter().flat_map(|own| &own.members).any(|own| !is_view(own));
    let mut entries = IndexMap::<_, Vec<&OperatorPlan>>::new();
    for Change { a, b, members, .. } in &diff.changes {
        let words = [a, b].map(|own| {
            let counts = (a.words == b.words && a.strategy != b.strategy).then(|| own.strategy.to_string());
            let stage = own.stage.map(|stage| format!("in stage {stage}"));
            let layouts = own.layouts.iter().map(|&layout| layout.to_owned());
            [own.words.clone()].into_iter().chain(counts).chain(layouts).chain(stage).join(", ")
        });
        for &own in members.iter().filter(|own| !(has_more_than_views && is_view(own))) {
            entries.entry(words.clone()).or_default().push(own);
        }
    }
    let entry = |([a, b], members): (&[String; 2], &Vec<&OperatorPlan>)| {
        let title = format!("{} ({})", places(members.iter().copied(), 2), counted(members.len(), "operator"));
        format!("  {}\n    a: {}\n    b: {}\n", plain(&title), plain(a), plain(b))
    };
    let rest = match entries.len().saturating_sub(MOST_CHANGES) {
        0 => String::new(),
        more => format!("  and {}, which --json lists\n", counted(more, "lighter group")),
    };
    let listed = entries.iter().take(MOST_CHANGES).map(entry).join("");
    format!("{changed} of {} differ\n{listed}{rest}", counted(changed + diff.alike, "operator"))
}

fn strays(names: &[&str], side: &str) -> String {
    let Some(first) = names.first() else { return String::new() };
    format!("Only {side} has {}, from {}.\n", counted(names.len(), "operator"), plain(first))
}
