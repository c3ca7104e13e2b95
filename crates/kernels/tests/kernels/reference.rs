//! Writes `docs/operators.md` from the rules of the example operators.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;
use shardwise_graph::{Combine, FactorKind, Keep, Kept, Rule};

use crate::example::Example;
use crate::table::families;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
const UPDATE: &str = "UPDATE_DOCS=1 cargo test -p shardwise-kernels reference";

const INTRODUCTION: &str = "\
A rule lists each input's dimensions, then `->` and each output's, as einsum does. A letter is a factor that operands
share, `(a b)` is one dimension made of two, `1` is a dimension of size 1, and `()` is a scalar. To cut an operator is to
cut one of its factors over an axis of the mesh. Each row shows one example; [`shardwise op`](op.md) prints the rule for
your own shapes and attributes, and [rules.md](rules.md) says how to declare one.

| a factor that is | when it is cut |
| --- | --- |
| unmarked | shards are independent, and inputs that lack it are repeated |
| summed | the outputs are partial sums, and a bias is added by one shard |
| looked up | a shard gives zeros for indices that lie in another, so the outputs are partial sums |
| normalised | shards combine statistics in the rounds that the row lists: a join is an all-gather, and the others are all-reduces |
| windowed | the first input's dimension under the window is cut too, and neighbours exchange halos |
| routed | one axis cuts both the tokens and the [experts](experts.md), and each round that the row lists is an all-to-all |

Factors that a row does not list are never cut. `linear` means that partial sums may pass through the operator. Something
is kept only when one of the inputs in brackets after it needs a gradient; inputs and outputs are counted from 0. In what
experts keep, a letter that no operand has is the load: how many rows reach a device for each row of its own.
";

/// The rule as it prints, without its sizes: the operands, and each factor's letter.
fn notation(rule: &Rule) -> (String, Vec<String>) {
    let text = rule.to_string();
    let (operands, factors) = text.split_once(" | ").unwrap_or((&text, ""));
    let letters = factors.split(", ").filter_map(|factor| Some(factor.split_once('=')?.0.to_owned()));
    (operands.to_owned(), letters.collect())
}

fn cuts(rule: &Rule, letters: &[String]) -> String {
    let mut alike = IndexMap::<_, Vec<_>>::new();
    for (factor, letter) in rule.factors.iter().zip(letters).filter(|(factor, _)| factor.kind != FactorKind::Whole) {
        alike.entry((factor.name, factor.kind)).or_default().push(letter);
    }
    let factors = alike.iter().map(|(&(name, kind), letters)| {
        let kind = if kind == FactorKind::Parallel { String::new() } else { format!("({kind})") };
        [&format!("`{}`", letters.iter().join(" ")), name, &kind].iter().filter(|word| !word.is_empty()).join(" ")
    });
    let rounds = [("forward", &rule.statistics.forward), ("backward", &rule.statistics.backward)];
    let rounds =
        rounds.into_iter().filter(|(_, rounds)| !rounds.is_empty()).map(|(pass, rounds): (_, &Vec<Combine>)| {
            let name =
                |how: &Combine| if let Combine::Route(leg) = how { format!("{leg:?}") } else { format!("{how:?}") };
            format!("{pass} rounds: {}", rounds.iter().map(name).format(", ")).to_lowercase()
        });
    let factors = if alike.is_empty() { "nothing".to_owned() } else { factors.format(", ").to_string() };
    [factors].into_iter().chain(rounds).chain(rule.linear.then(|| "linear".to_owned())).join("; ")
}

fn kept(rule: &Rule, letters: &[String]) -> String {
    let describe = |Keep { what, for_inputs }: &Keep| match what {
        Kept::Input(input) => format!("input {input} {for_inputs:?}"),
        Kept::Output(output) => format!("output {output} {for_inputs:?}"),
        Kept::Extra { factors, dtype } => {
            format!("{dtype} `{}` {for_inputs:?}", factors.iter().map(|&factor| &letters[factor]).join(" "))
        }
    };
    if rule.keeps.is_empty() { "nothing".to_owned() } else { rule.keeps.iter().map(describe).join(", ") }
}

/// A row for each kind's first example, and for later ones that can be cut in a new way.
fn table(examples: &[Example]) -> String {
    let (mut seen, mut rows) = (HashSet::new(), IndexMap::<_, Vec<_>>::new());
    for Example { op, rule, .. } in examples {
        let cuttable = rule.factors.iter().filter(|factor| factor.kind != FactorKind::Whole);
        let ways = cuttable.map(|factor| (factor.name, factor.kind)).chain([("", FactorKind::Whole)]);
        let is_plain = |cut| cut == ("", FactorKind::Parallel);
        if ways.filter(|&cut| !is_plain(cut) && seen.insert((op.kind(), cut))).count() > 0 {
            let (operands, letters) = notation(rule);
            let row = format!("`{operands}` | {} | {}", cuts(rule, &letters), kept(rule, &letters));
            rows.entry(row).or_default().push(op.kind());
        }
    }
    let rows = rows.iter().map(|(row, kinds)| format!("| {} | {row} |\n", kinds.join(", "))).join("");
    format!("| operator | rule | can be cut | kept for the backward pass |\n| --- | --- | --- | --- |\n{rows}")
}

#[test]
fn the_reference_is_up_to_date() {
    let sections =
        families().into_iter().map(|(title, examples)| format!("\n## {title}\n\n{}", table(&examples))).join("");
    let page = format!("# Operators\n\nThis page is written from the rules by `{UPDATE}`.\n\n{INTRODUCTION}{sections}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PATH, &page).unwrap();
    }
    let is_current = std::fs::read_to_string(PATH).unwrap().lines().eq(page.lines());
    assert!(is_current, "docs/operators.md no longer matches the rules: run `{UPDATE}`");
}
