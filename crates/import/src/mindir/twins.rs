//! Gives back the operators that the export merged.
//!
//! Cells that do the same to one input, as the projections to queries and keys do, have one such operator in the file.
//! MindSpore reads the strategies before it merges them, so it wants one for each.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Primitive;
use crate::{error::Result, limits};

/// `inputs` has for each primitive those whose outputs it reads.
pub fn restore(primitives: Vec<Primitive>, inputs: &[Vec<usize>]) -> Result<Vec<Primitive>> {
    let name = |at: usize| Name::of(&primitives[at].name);
    let pairs = inputs.iter().enumerate().flat_map(|(reader, read)| read.iter().map(move |&source| (source, reader)));
    let read_at_home: FxHashSet<_> = pairs
        .filter(|&(source, reader)| name(source).cell == name(reader).cell)
        .map(|(source, reader)| (source, name(reader).kind))
        .collect();
    let (mut all, mut restored, mut changed) = (Vec::new(), FxHashSet::default(), FxHashSet::default());
    for (reader, read) in inputs.iter().enumerate() {
        let own = name(reader);
        let is_merged = |&&source: &&usize| {
            let other = name(source);
            other.cell != own.cell && other.class() == own.class() && read_at_home.contains(&(source, own.kind))
        };
        for &source in read.iter().filter(is_merged) {
            let (home, mut pending, mut twins) = (name(source).cell, vec![source], Vec::new());
            while let Some(at) = pending.pop() {
                let rest = primitives[at].name.strip_prefix(home).filter(|rest| rest.starts_with('/'));
                if let Some(rest) = rest.filter(|_| restored.insert((at, own.cell))) {
                    twins.push((at, Primitive { name: format!("{}{rest}", own.cell), ..primitives[at].clone() }));
                    pending.extend(&inputs[at]);
                }
            }
            changed.extend(twins.iter().map(|(_, twin)| Name::of(&twin.name).stem.to_owned()));
            all.extend(twins.into_iter().sorted_by_key(|&(at, _)| at).map(|(_, twin)| twin));
            limits::check_operators(all.len())?;
        }
        all.push(primitives[reader].clone());
    }
    let mut counters: FxHashMap<_, _> = changed.into_iter().map(|stem| (stem, 0..)).collect();
    for primitive in &mut all {
        let stem = Name::of(&primitive.name).stem;
        if let Some(counter) = counters.get_mut(stem).and_then(Iterator::next) {
            primitive.name = format!("{stem}-op{counter}");
        }
    }
    Ok(all)
}

/// `Default/q-Dense/Reshape-op1` has the cell `Default/q-Dense` and the kind `Reshape`.
#[derive(Clone, Copy)]
pub struct Name<'a> {
    cell: &'a str,
    kind: &'a str,
    /// All but the counter, which numbers the operators of one kind in one cell in running order.
    stem: &'a str,
}

impl<'a> Name<'a> {
    pub fn of(name: &'a str) -> Self {
        let stem = name.rsplit_once("-op").map_or(name, |(stem, _)| stem);
        let (cell, kind) = stem.rsplit_once('/').unwrap_or(("", stem));
        Self { cell, kind, stem }
    }

    fn class(self) -> &'a str {
        self.cell.rsplit('-').next().unwrap_or_default()
    }

    /// That of `Default/blocks-CellList/0-Block/Add-op1` is `blocks.0`.
    pub fn path(self) -> String {
        self.cell.split('/').skip(1).map(|cell| cell.split_once('-').map_or(cell, |(attribute, _)| attribute)).join(".")
    }
}
