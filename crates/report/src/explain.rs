//! Why some operators are cut as they are: what they take now, and what the other strategies would cost.

use std::collections::HashMap;

use itertools::Itertools;
use shardwise::alternatives::{Alternative, Explanation, Group};
use shardwise::plan_file::OperatorPlan;
use shardwise::{Error, Objective, Plan};

use crate::View;
use crate::breakdown::breakdown;
use crate::played::{Spent, spent};
use crate::table::{plain, row, table};
use crate::units::{bytes, count, percent, seconds, signed};
use crate::words::{Weights, axes, counted, cutting, is_view, place, placed_table, places, short, storage};

/// The solver's doubt is worth telling from this share of the objective.
const DOUBT: f64 = 1e-3;

/// Of the operators that match `pattern`, with their `top` next-best strategies, or else of the whole plan.
pub fn explain(plan: &Plan, pattern: Option<&str>, top: usize) -> Result<View, Error> {
    let Some(pattern) = pattern else { return Ok(breakdown(plan)) };
    let explanation = plan.explain(pattern, top)?;
    let by_name = plan.operators.iter().map(|own| (own.name.as_str(), own)).collect();
    let writer = Writer { plan, by_name, spent: spent(plan), explanation: &explanation };
    let groups = explanation.groups.iter().map(|group| writer.facts(group) + "\n" + &writer.alternatives(group));
    Ok(View::new(groups.chain(writer.notes()).join("\n"), &explanation))
}

struct Writer<'a> {
    plan: &'a Plan,
    by_name: HashMap<&'a str, &'a OperatorPlan>,
    spent: Option<Vec<Spent>>,
    explanation: &'a Explanation,
}

impl Writer<'_> {
    fn named(&self, names: &[String], most: usize) -> String {
        places(names.iter().map(|name| self.by_name[name.as_str()]), most)
    }

    fn objective(&self, amount: f64) -> String {
        if self.explanation.minimised == Objective::Time { seconds(amount * 1e-9) } else { count(amount) }
    }

    fn facts(&self, group: &Group) -> String {
        let (plan, first) = (self.plan, &self.plan.operators[group.indices[0]]);
        let title = match group.operators.len() {
            1 if first.scope.is_empty() => format!("{}: {}", first.name, first.kind),
            1 => format!("{}: {} in {}", first.name, first.kind, place(first)),
            all => format!(
                "{}: {all} operators of the kind {}, changed together",
                self.named(&group.operators, 2),
                first.kind
            ),
        };
        let mut rows = vec![
            row(["  cut", &format!("{}, which is {}", cutting(&plan.mesh, &first.cuts), first.strategy)]),
            row(["  layouts", &format!("{} -> {}", first.inputs.join(", "), first.outputs.join(", "))]),
        ];
        for weight in Weights::new(plan).of(first) {
            let how = storage(&plan.mesh, weight).iter().map(|way| format!(", {way}")).join("");
            rows.push(row(["  weight", &format!("{} is stored as {}{how}", weight.name, weight.state)]));
        }
        if let Some(spent) = &self.spent {
            let own: Spent = group.indices.iter().map(|&index| spent[index]).sum();
            let [compute, exposed] = [own.compute_seconds, own.exposed_communication_seconds].map(seconds);
            let [weights, kept] = [own.weight_bytes, own.activation_bytes].map(|own| bytes(own as u64));
            let share = percent(own.seconds() / plan.predicted.step_seconds);
            let host = (own.launch_seconds > own.seconds() / 200.0).then(|| seconds(own.launch_seconds));
            let host = host.map_or(String::new(), |own| format!(" + {own} waiting for the host"));
            let mean = if plan.pipeline.stages > 1 { " (means over the stages)" } else { "" };
            rows.push(row([
                "  time",
                &format!("{compute} compute + {exposed} exposed communication{host}, {share} of the step{mean}"),
            ]));
            rows.push(row(["  memory", &format!("{weights} of weights with their state, {kept} of activations")]));
        }
        format!("{}\n{}", plain(&title), table(&rows))
    }

    fn alternatives(&self, group: &Group) -> String {
        let first = &self.plan.operators[group.indices[0]];
        let why_none = match group.objective {
            _ if group.strategies > 1 => return self.ranking(group),
            _ if placed_table(self.plan, first).is_some() => {
                "Its table is placed, not cut along the mesh. The time of all placed tables goes to the first lookup."
            }
            _ if self.explanation.scope.is_none() => "The plan file has no alternatives. Plan again to get them.",
            None if is_view(first) => "It is a view, so it follows the operators that read it.",
            None => "It reads no weight, so each operator that reads it computes the piece that it needs.",
            Some(_) if self.plan.without_rule.contains(&first.name) => "It has no rule, so it can only be repeated.",
            Some(_) => "The mesh, the pins and the recipe leave it no other strategy.",
        };
        format!("{why_none}\n")
    }

    fn ranking(&self, group: &Group) -> String {
        let whole = group.objective.unwrap_or_default() as f64;
        let line = |own: &Alternative| {
            let extra = own.extra_objective as f64;
            let changes = match own.changes.len() {
                _ if !own.fits => "does not fit".to_owned(),
                0 => "-".to_owned(),
                1..=3 => own.changes.iter().map(|name| short(self.by_name[name.as_str()])).join(", "),
                all => counted(all, "operator"),
            };
            row([
                &format!("  {}", cutting(&self.plan.mesh, &own.cutting.cuts)),
                &own.cutting.strategy.to_string().replace(' ', ""),
                &signed(extra, |own| self.objective(own)),
                &signed(extra / whole, percent),
                &signed(own.extra_bytes as f64, |own| bytes(own as u64)),
                &changes,
            ])
        };
        let shown = &group.alternatives;
        let head = row(["Next best", "strategy", "objective", "", "memory", "also changes"]);
        let mut text = table(&[head].into_iter().chain(shown.iter().map(line)).collect_vec());
        if group.strategies > shown.len() + 1 {
            text += &format!("  and {} more, which --top lists\n", group.strategies - shown.len() - 1);
        }
        let doubts = shown.iter().map(|own| own.extra_objective as f64 - own.least_extra_objective as f64);
        let doubt = doubts.fold(0.0, f64::max);
        if doubt > DOUBT * whole {
            text +=
                &format!("  The solver's bound leaves room for these to be up to {} lower.\n", self.objective(doubt));
        }
        text
    }

    fn notes(&self) -> Option<String> {
        let Explanation { minimised, scope, groups, left_out } = self.explanation;
        let mut notes = Vec::new();
        if groups.iter().any(|group| !group.alternatives.is_empty()) {
            notes.push("Each line is the whole plan solved again on this mesh, within the memory limit.".to_owned());
            let unit = match minimised {
                Objective::Time => "stands in for the step time and is not simulated",
                Objective::Bytes => "is in weighted bytes",
            };
            notes.push(format!("The objective {unit}: to simulate a line, plan with it as a --pin."));
        }
        let mut next_best = groups.iter().filter_map(|group| group.alternatives.first());
        if next_best.any(|own| own.fits && own.extra_objective < 0) {
            notes.push(
                "A line can be below zero: the solver stops near its bound, and the simulator chose the plan."
                    .to_owned(),
            );
        }
        if let Some(scope) = scope {
            let mesh = self.plan.mesh.iter().join("x");
            notes.extend(scope.follows_recipe.then(|| {
                format!("Only strategies that follow the recipe are compared. A plan with --mesh {mesh} compares all.")
            }));
            let near = "Only strategies that differ from the plan's by one halving are compared.";
            notes.extend(scope.is_near.then(|| near.to_owned()));
            notes.extend((!scope.fixed_axes.is_empty()).then(|| {
                format!("Along {}, operators keep to what their like do in the plan.", axes(&scope.fixed_axes))
            }));
        }
        notes.extend((!left_out.is_empty()).then(|| plain(&format!("It also matches {}.", self.named(left_out, 3)))));
        (!notes.is_empty()).then(|| notes.join("\n") + "\n")
    }
}
