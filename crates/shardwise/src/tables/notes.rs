//! The file in which users say what they know of their tables, and where they want some.

use std::path::Path;

use globset::Glob;
use itertools::{Either, Itertools};
use serde::Deserialize;
use shardwise_graph::Graph;
use shardwise_import::nearest;
use shardwise_spmd::tables::{Spread, Table};

use crate::Error;

/// `docs/tables.md` describes each key. Where entries match the same table, a later key replaces an earlier.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableNotes {
    table: Vec<Note>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[table]] entry")]
struct Note {
    name: String,
    ids_per_sample: Option<Positive>,
    distinct: Option<Share>,
    hit_rate: Option<Share>,
    fields: Option<Vec<u64>>,
    placement: Option<Spread>,
    devices: Option<Vec<u64>>,
    host: Option<bool>,
    cache: Option<Share>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
struct Share(f64);

impl TryFrom<f64> for Share {
    type Error = &'static str;

    fn try_from(share: f64) -> Result<Self, Self::Error> {
        (share > 0.0 && share <= 1.0).then_some(Self(share)).ok_or("a share is above 0 and at most 1, such as 0.3")
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
struct Positive(f64);

impl TryFrom<f64> for Positive {
    type Error = &'static str;

    fn try_from(count: f64) -> Result<Self, Self::Error> {
        (count > 0.0 && count <= 1e9).then_some(Self(count)).ok_or("a mean count is above 0 and at most 1e9")
    }
}

/// What the user has fixed of a table's placement.
#[derive(Clone, Debug, Default)]
pub(super) struct Wish {
    pub placement: Option<Spread>,
    pub devices: Option<Vec<u64>>,
    pub host: Option<bool>,
    pub cache: Option<f64>,
}

impl Wish {
    pub fn is_on_host(&self) -> bool {
        self.host == Some(true) || self.cache.is_some()
    }
}

impl TableNotes {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path).map_err(|cause| format!("cannot read it: {cause}"));
        let notes = text.and_then(|text| Self::parse(&text));
        notes.map_err(|cause| Error::Options(format!("in the file of tables {}: {cause}", path.display())))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err("it is empty: give [[table]] entries, each with a name".into());
        }
        if text.parse::<toml::Table>().is_ok_and(|file| file.get("table").is_some_and(toml::Value::is_table)) {
            return Err("it has [table]: start each entry with [[table]], in two pairs of brackets".into());
        }
        toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())
    }

    /// Gives the tables their statistics.
    pub(super) fn apply(&self, tables: &mut [Table], graph: &Graph, devices: u64) -> Result<Vec<Wish>, Error> {
        let names = tables.iter().map(|table| graph.tensors[table.parameter].name.as_str()).collect_vec();
        let mut wishes = vec![Wish::default(); tables.len()];
        for note in &self.table {
            let matches = matches(note.name.trim(), &names).map_err(|part| {
                let whole = if part == note.name { String::new() } else { format!(", from '{}',", note.name) };
                Error::Options(format!(
                    "'{part}'{whole} in the file of tables matches no table that can be placed; the nearest names are {}",
                    nearest(&part.replace('*', ""), names.iter().copied()).iter().take(3).join(", ")
                ))
            })?;
            matches.into_iter().for_each(|at| note.apply(&mut tables[at], &mut wishes[at]));
        }
        for (table, wish, name) in itertools::izip!(&*tables, &wishes, names) {
            let refuse = |cause| Error::Options(format!("in the file of tables, {name} {cause}"));
            check(table, wish, devices).map_err(refuse)?;
        }
        Ok(wishes)
    }
}

/// A table goes by its parameter's name or by its module's. Braces list alternatives and ranges, as in `{0, 9-10}`, and the
/// error is the first that matches nothing.
fn matches(pattern: &str, names: &[&str]) -> Result<Vec<usize>, String> {
    let braces = pattern.split_once('}').and_then(|(start, after)| Some((start.rsplit_once('{')?, after)));
    if let Some(((before, listed), after)) = braces.filter(|_| !names.contains(&pattern)) {
        let alternatives = listed.split(',').flat_map(spelled_out);
        return alternatives.map(|own| matches(&format!("{before}{own}{after}"), names)).flatten_ok().collect();
    }
    let is_glob = pattern.contains(['*', '?', '[']);
    let glob = is_glob.then(|| Glob::new(pattern).ok()).flatten().map(|glob| glob.compile_matcher());
    let is_match = |name: &str| name == pattern || glob.as_ref().is_some_and(|glob| glob.is_match(name));
    let found = names.iter().positions(|name| is_match(name) || name.strip_suffix(".weight").is_some_and(is_match));
    Some(found.collect_vec()).filter(|found| !found.is_empty()).ok_or_else(|| pattern.to_owned())
}

/// The numbers of a range, each at least as wide as its first, or else the alternative itself.
fn spelled_out(alternative: &str) -> impl Iterator<Item = String> {
    let range = alternative.split_once('-').and_then(|(first, last)| {
        let (width, numbers) = (first.trim().len(), first.trim().parse::<u64>().ok()?..=last.trim().parse().ok()?);
        (!numbers.is_empty()).then(|| numbers.map(move |number| format!("{number:0width$}")))
    });
    range.map_or_else(|| Either::Left([alternative.trim().to_owned()].into_iter()), Either::Right)
}

impl Note {
    fn apply(&self, table: &mut Table, wish: &mut Wish) {
        let own = &mut table.statistics;
        own.ids_per_sample = self.ids_per_sample.map(|count| count.0).or(own.ids_per_sample);
        own.distinct = self.distinct.map(|share| share.0).or(own.distinct);
        own.hit_rate = self.hit_rate.map(|share| share.0).or(own.hit_rate);
        own.fields = self.fields.clone().unwrap_or(std::mem::take(&mut own.fields));
        wish.placement = self.placement.or(wish.placement);
        wish.devices = self.devices.clone().or(wish.devices.take());
        wish.host = self.host.or(wish.host);
        wish.cache = self.cache.map(|share| share.0).or(wish.cache);
    }
}

fn check(table: &Table, wish: &Wish, devices: u64) -> Result<(), String> {
    let (fields, listed) = (&table.statistics.fields, wish.devices.as_deref().unwrap_or_default());
    let total = fields.iter().fold(0u64, |sum, &rows| sum.saturating_add(rows));
    let most = match wish.placement {
        Some(Spread::Whole) => 1,
        Some(Spread::Rows) => table.rows,
        Some(Spread::Fields) => fields.len() as u64,
        Some(Spread::Columns) => table.columns,
        Some(Spread::Repeated) | None => 0,
    };
    Err(if fields.contains(&0) || (!fields.is_empty() && total != table.rows) {
        format!("has {} rows, so its fields must each have some, and as many in all; they have {total}", table.rows)
    } else if wish.placement == Some(Spread::Fields) && fields.is_empty() {
        "is placed by field: give the rows of each, as in fields = [1000, 20]".into()
    } else if table.statistics.ids_per_sample.is_some() && !table.lookups.iter().any(|own| own.answer.pools()) {
        "gives a row for each id, so the model fixes their number: leave out ids_per_sample".into()
    } else if wish.host == Some(false) && wish.cache.is_some() {
        "has a cache and host = false: keep one".into()
    } else if wish.is_on_host() && wish.placement == Some(Spread::Repeated) {
        "is repeated, and so cannot be in host memory".into()
    } else if wish.devices.is_some() && most == 0 {
        "has devices: also give a placement, one of whole, rows, fields and columns".into()
    } else if wish.devices.is_some() && !(1..=most).contains(&(listed.len() as u64)) {
        format!("has {} devices, and its placement takes from 1 to {most}", listed.len())
    } else if let Some(device) = listed.iter().find(|&&device| device >= devices) {
        format!("has the device {device}, but they are numbered from 0 to {}", devices - 1)
    } else {
        return Ok(());
    })
}
