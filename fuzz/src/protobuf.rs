//! Mutations of any protobuf message that keep its lengths right, so that they get past the decoder.

use prost::encoding::{decode_varint, encode_varint};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::{garbled, number};

const VARINT: u64 = 0;
const DELIMITED: u64 = 2;

/// A field's number and wire type, and its bytes.
type Field = (u64, Vec<u8>);

fn fields(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok().filter(|key| (1..32).contains(&(key >> 3)))?;
        let length = match key & 7 {
            VARINT => bytes.iter().position(|byte| byte & 0x80 == 0)? + 1,
            DELIMITED => decode_varint(&mut bytes).ok()? as usize,
            1 => 8,
            5 => 4,
            _ => return None,
        };
        fields.push((key, bytes.split_off(..length)?.to_vec()));
    }
    Some(fields)
}

fn encoded(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (key, payload) in fields {
        encode_varint(*key, &mut bytes);
        if key & 7 == DELIMITED {
            encode_varint(payload.len() as u64, &mut bytes);
        }
        bytes.extend(payload);
    }
    bytes
}

fn is_message((key, payload): &Field) -> bool {
    key & 7 == DELIMITED && !payload.iter().all(u8::is_ascii_graphic) && fields(payload).is_some()
}

/// Larger fields hold more to change, up to a point: the largest are weights.
fn pick(fields: &[Field], random: &mut SmallRng) -> Option<usize> {
    let places = Vec::from_iter(0..fields.len());
    let weight = |&at: &usize| if is_message(&fields[at]) { 8 + fields[at].1.len() } else { 8 };
    places.choose_weighted(random, weight).ok().copied()
}

pub fn mutated(message: &[u8], seed: u32) -> Option<Vec<u8>> {
    let random = &mut SmallRng::seed_from_u64(seed.into());
    match random.random_range(0..20) {
        0 => Some(garbled(message)),
        1..7 => graft(message, message, random),
        _ => edit(message, random),
    }
}

pub fn crossed(message: &[u8], donor: &[u8], seed: u32) -> Option<Vec<u8>> {
    graft(message, donor, &mut SmallRng::seed_from_u64(seed.into()))
}

fn edit(message: &[u8], random: &mut SmallRng) -> Option<Vec<u8>> {
    let mut own = fields(message)?;
    let at = pick(&own, random)?;
    let (is_message, (key, payload)) = (is_message(&own[at]), &mut own[at]);
    match *key & 7 {
        _ if random.random_ratio(1, if is_message { 20 } else { 5 }) => drop(own.remove(at)),
        _ if is_message => *payload = edit(payload, random)?,
        VARINT => {
            payload.clear();
            encode_varint(number(random) as u64, payload);
        }
        DELIMITED if payload.is_empty() || payload.len() % 8 != 0 => *payload = garbled(payload),
        DELIMITED => {
            let lane = 8 * random.random_range(0..payload.len() / 8);
            payload[lane..][..8].copy_from_slice(&number(random).to_le_bytes());
        }
        1 => *payload = (number(random) as f64).to_le_bytes().into(),
        _ => *payload = (number(random) as f32).to_le_bytes().into(),
    }
    Some(encoded(&own))
}

/// Adds a field of `donor` where it lay there, or puts it in the place of one of its kind.
fn graft(message: &[u8], donor: &[u8], random: &mut SmallRng) -> Option<Vec<u8>> {
    let (mut own, mut given) = (fields(message)?, fields(donor)?);
    let given = given.swap_remove(pick(&given, random)?);
    let alike = Vec::from_iter((0..own.len()).filter(|&at| own[at].0 == given.0));
    match alike.choose(random).copied() {
        Some(at) if is_message(&given) && random.random_ratio(5, 6) => own[at].1 = graft(&own[at].1, &given.1, random)?,
        Some(at) if random.random() => own[at] = given,
        _ => own.push(given),
    }
    Some(encoded(&own))
}
