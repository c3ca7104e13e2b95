//! The file in which users say what they know of their tables, and where they want some.

use std::path::Path;

use fixedbitset::FixedBitSet;
use itertools::{Either, Itertools};
use serde::de::{Error as _, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use shardwise_graph::Graph;
use shardwise_import::NamePattern;
use shardwise_spmd::tables::{Spread, Table};
use shardwise_text::{from_toml, share};

use crate::Error;

/// Of one name: how many lists in braces it may have, and how many names they may spell.
const MOST_LISTS: usize = 8;
const MOST_SPELLINGS: usize = 1 << 16;

/// `docs/tables.md` describes each key. Where entries match the same table, a later key replaces an earlier.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableNotes {
    table: Vec<Wish>,
}

/// An entry of the file: the statistics of some tables, and what the user has fixed of their placement.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[table]] entry")]
pub(super) struct Wish {
    name: String,
    #[serde(default, deserialize_with = "mean_count")]
    ids_per_sample: Option<f64>,
    #[serde(default, deserialize_with = "share")]
    distinct: Option<f64>,
    #[serde(default, deserialize_with = "share")]
    hit_rate: Option<f64>,
    fields: Option<Vec<u64>>,
    #[serde(default, deserialize_with = "in_any_case")]
    pub placement: Option<Spread>,
    pub devices: Option<Vec<u64>>,
    pub host: Option<bool>,
    #[serde(default, deserialize_with = "share")]
    pub cache: Option<f64>,
}

fn mean_count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let count = f64::deserialize(deserializer)?;
    let holds = count > 0.0 && count <= 1e9;
    holds.then_some(Some(count)).ok_or_else(|| D::Error::custom("a mean count is above 0 and at most 1e9"))
}

fn in_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Spread>, D::Error> {
    Spread::deserialize(String::deserialize(deserializer)?.trim().to_lowercase().into_deserializer()).map(Some)
}

impl Wish {
    pub fn is_on_host(&self) -> bool {
        self.host == Some(true) || self.cache.is_some()
    }

    /// Gives the table its statistics, and adds the rest to the wishes of earlier entries.
    fn apply(&self, table: &mut Table, wish: &mut Self) {
        let own = &mut table.statistics;
        own.ids_per_sample = self.ids_per_sample.or(own.ids_per_sample);
        own.distinct = self.distinct.or(own.distinct);
        own.hit_rate = self.hit_rate.or(own.hit_rate);
        own.fields = self.fields.clone().unwrap_or(std::mem::take(&mut own.fields));
        wish.placement = self.placement.or(wish.placement);
        wish.devices = self.devices.clone().or(wish.devices.take());
        wish.host = self.host.or(wish.host);
        wish.cache = self.cache.or(wish.cache);
    }

    /// The places of the tables that it names. A table goes by its parameter's name or by its module's.
    fn tables(&self, names: &[&str]) -> Result<Vec<usize>, String> {
        let (name, mut found) = (self.name.trim(), FixedBitSet::with_capacity(names.len()));
        let too_many = || format!("'{name}' in the file of tables lists too many names: split it, or use a glob");
        if name.matches('}').count() > MOST_LISTS {
            return Err(too_many());
        }
        let mut spellings = spellings(name.to_owned(), names);
        for spelling in spellings.by_ref().take(MOST_SPELLINGS) {
            let pattern = NamePattern::new(&spelling);
            let is_named = |name: &&str| {
                pattern.matches(name) || name.strip_suffix(".weight").is_some_and(|module| pattern.matches(module))
            };
            let own = names.iter().positions(is_named).collect_vec();
            if own.is_empty() {
                let whole = if spelling == name { String::new() } else { format!(", from '{name}',") };
                return Err(format!(
                    "'{spelling}'{whole} in the file of tables matches no table that can be placed; the nearest names are {}",
                    pattern.nearest(names.iter().copied())
                ));
            }
            found.extend(own);
        }
        spellings.next().map_or_else(|| Ok(found.ones().collect()), |_| Err(too_many()))
    }
}

impl TableNotes {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = shardwise_text::read(path).map_err(|cause| format!("cannot read it: {cause}"));
        let notes = text.and_then(|text| Self::parse(&text));
        notes.map_err(|cause| Error::Options(format!("in the file of tables {}: {cause}", path.display())))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        if text.lines().any(|line| line.trim_start().starts_with("[table]")) {
            return Err("it has [table]: start each entry with [[table]], in two pairs of brackets".into());
        }
        from_toml(text)
    }

    /// Gives the tables their statistics.
    pub(super) fn apply(&self, tables: &mut [Table], graph: &Graph, devices: u64) -> Result<Vec<Wish>, Error> {
        let names = tables.iter().map(|table| graph.tensors[table.parameter].name.as_str()).collect_vec();
        let mut wishes = vec![Wish::default(); tables.len()];
        for entry in &self.table {
            for at in entry.tables(&names).map_err(Error::Options)? {
                entry.apply(&mut tables[at], &mut wishes[at]);
            }
        }
        for (table, wish, name) in itertools::izip!(&*tables, &wishes, names) {
            let refuse = |cause| Error::Options(format!("in the file of tables, {name} {cause}"));
            check(table, wish, devices).map_err(refuse)?;
        }
        Ok(wishes)
    }
}

/// Braces list alternatives and ranges, as in `{0, 9-10}`, unless they are part of one of the `names`.
fn spellings<'a>(pattern: String, names: &'a [&str]) -> Box<dyn Iterator<Item = String> + 'a> {
    let braces = pattern.split_once('}').and_then(|(start, after)| Some((start.rsplit_once('{')?, after)));
    let Some(((before, listed), after)) = braces.filter(|_| !names.contains(&&*pattern)) else {
        return Box::new([pattern].into_iter());
    };
    let (before, after) = (before.to_owned(), after.to_owned());
    let alternatives = listed.split(',').map(spelled_out).collect_vec().into_iter().flatten();
    Box::new(alternatives.flat_map(move |own| spellings(format!("{before}{own}{after}"), names)))
}

/// The numbers of a range, each at least as wide as its first, or else the alternative itself.
fn spelled_out(alternative: &str) -> impl Iterator<Item = String> + use<> {
    let range = alternative.split_once('-').and_then(|(first, last)| {
        let (width, numbers) =
            (first.trim().len().min(64), first.trim().parse::<u64>().ok()?..=last.trim().parse().ok()?);
        (!numbers.is_empty()).then(|| numbers.map(move |number| format!("{number:0width$}")))
    });
    range.map_or_else(|| Either::Left([alternative.trim().to_owned()].into_iter()), Either::Right)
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
