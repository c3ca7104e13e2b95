//! Names as users give them: in full, as a glob, or misspelt.

use globset::{Glob, GlobSet};
use itertools::Itertools;

/// A name may hold brackets, so text always matches itself, whether or not it is also a glob.
pub struct NamePattern<'a> {
    text: &'a str,
    glob: Option<GlobSet>,
}

impl<'a> NamePattern<'a> {
    pub fn new(text: &'a str) -> Self {
        let is_glob = text.contains(['*', '?', '[', '{', '\\']);
        Self { text, glob: is_glob.then(|| GlobSet::new([Glob::new(text).ok()?]).ok()).flatten() }
    }

    /// No glob matches what has no name.
    pub fn matches(&self, name: &str) -> bool {
        name == self.text || self.glob.as_ref().is_some_and(|glob| !name.is_empty() && glob.is_match(name))
    }

    /// A few names that may have been meant, for a message.
    pub fn nearest<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> String {
        let names = names.into_iter().filter(|name| !name.is_empty()).unique();
        nearest(&self.text.replace('*', ""), names).iter().take(3).join(", ")
    }
}

/// The candidates, most like `name` first.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let likeness = |candidate: &str| strsim::jaro_winkler(name, candidate) + strsim::sorensen_dice(name, candidate);
    let mut scored: Vec<_> = candidates.into_iter().map(|candidate| (likeness(candidate), candidate)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().map(|(_, candidate)| candidate).collect()
}
