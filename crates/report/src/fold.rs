//! Folds the names of repeated layers into one: `layers.{0-31}.mlp.{gate_proj,up_proj}`.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use itertools::Itertools;

/// A name with the numbers of its layers taken out: the pieces between the dots, with `None` for each number.
pub fn pattern(name: &str) -> Vec<Option<&str>> {
    name.split('.').map(|piece| piece.parse::<u32>().is_err().then_some(piece)).collect()
}

/// Each pattern among `names` once, with the numbers that occur in each of its places.
fn numbered<'a>(names: &[&'a str]) -> Vec<Vec<String>> {
    let mut patterns = IndexMap::<Vec<Option<&'a str>>, Vec<BTreeSet<u32>>>::new();
    for name in names {
        let numbers = patterns.entry(pattern(name)).or_insert_with_key(|pattern| vec![BTreeSet::new(); pattern.len()]);
        numbers.iter_mut().zip(name.split('.')).for_each(|(seen, piece)| seen.extend(piece.parse::<u32>()));
    }
    let piece = |(word, numbers): (Option<&str>, BTreeSet<u32>)| word.map_or_else(|| ranges(&numbers), str::to_owned);
    patterns.into_iter().map(|(pattern, numbers)| pattern.into_iter().zip(numbers).map(piece).collect()).collect()
}

/// `0-3` for each run of numbers.
pub fn runs(numbers: &BTreeSet<u32>) -> Vec<String> {
    let runs = numbers
        .iter()
        .map(|&number| (number, number))
        .coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
    runs.map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") }).collect()
}

fn ranges(numbers: &BTreeSet<u32>) -> String {
    let runs = runs(numbers);
    match (numbers.len(), runs.len()) {
        (1, _) => runs.concat(),
        (_, ..=3) => format!("{{{}}}", runs.join(",")),
        (count, _) => format!("{{{count} of them}}"),
    }
}

/// As few lines as stand for all of `names`: those that differ only in their numbers or their last piece share one.
pub fn fold(names: &[&str]) -> Vec<String> {
    let mut siblings = IndexMap::<Vec<String>, Vec<String>>::new();
    for mut pieces in numbered(names) {
        let last = pieces.pop().unwrap_or_default();
        siblings.entry(pieces).or_default().push(last);
    }
    let line = |(mut parent, children): (Vec<String>, Vec<String>)| {
        parent.push(match children.as_slice() {
            [only] => only.clone(),
            [first, second, _, _, _, ..] => format!("{{{first},{second},...}}"),
            _ => format!("{{{}}}", children.join(",")),
        });
        parent.join(".")
    };
    siblings.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::fold;

    #[test]
    fn layers_and_siblings_fold_into_one_line() {
        let names = ["h.0.mlp.up", "h.0.mlp.gate", "h.1.mlp.up", "h.1.mlp.gate", "h.5.mlp.up", "h.5.mlp.gate", "head"];
        assert_eq!(fold(&names), ["h.{0-1,5}.mlp.{up,gate}", "head"]);
    }

    #[test]
    fn siblings_in_different_layers_stay_apart() {
        assert_eq!(fold(&["h.0.up", "h.1.up", "h.1.gate"]), ["h.{0-1}.up", "h.1.gate"]);
    }
}
