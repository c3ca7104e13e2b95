//! Mutations of JSON that leave it JSON, and mostly of the same schema.

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::Value;

use crate::{garbled, number};

/// The pointer to every value, with the nearest key above it and whether it is the item of a list.
fn places<'a>(value: &'a Value, pointer: String, kind: (&'a str, bool), found: &mut Vec<(String, (&'a str, bool))>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        places(inner, format!("{pointer}/{key}"), (key, false), found);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        places(inner, format!("{pointer}/{index}"), (kind.0, true), found);
    }
    found.push((pointer, kind));
}

fn all_places(value: &Value) -> Vec<(String, (&str, bool))> {
    let mut found = Vec::new();
    places(value, String::new(), ("", false), &mut found);
    found
}

pub fn mutated(text: &[u8], seed: u32) -> Option<Vec<u8>> {
    let random = &mut SmallRng::seed_from_u64(seed.into());
    if random.random_ratio(1, 3) {
        return crossed(text, text, seed);
    }
    let mut all: Value = serde_json::from_slice(text).ok()?;
    let pointers = all_places(&all).into_iter().map(|(pointer, _)| pointer);
    let pointers = Vec::from_iter(pointers.filter(|own| all.pointer(own).is_some_and(|value| !value.is_object())));
    match all.pointer_mut(pointers.choose(random)?)? {
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) => *text = String::from_utf8_lossy(&garbled(text.as_bytes())).into_owned(),
        Value::Array(items) if !items.is_empty() => match (random.random_range(0..items.len()), random.random()) {
            (at, true) => drop(items.remove(at)),
            (at, false) => items.insert(at, items[at].clone()),
        },
        other => *other = number(random).into(),
    }
    serde_json::to_vec(&all).ok()
}

/// Replaces a value by one that `donor` has under the same key.
pub fn crossed(text: &[u8], donor: &[u8], seed: u32) -> Option<Vec<u8>> {
    let random = &mut SmallRng::seed_from_u64(seed.into());
    let (old, donor): (Value, Value) = (serde_json::from_slice(text).ok()?, serde_json::from_slice(donor).ok()?);
    let (pointer, kind) = all_places(&old).choose(random)?.clone();
    let alike = Vec::from_iter(all_places(&donor).into_iter().filter(|(_, own)| *own == kind));
    let mut new = old.clone();
    *new.pointer_mut(&pointer)? = donor.pointer(&alike.choose(random)?.0)?.clone();
    serde_json::to_vec(&new).ok()
}
