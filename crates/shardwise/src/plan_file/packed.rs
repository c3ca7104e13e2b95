//! Bulky parts of a plan that nobody reads by eye.

use std::io::{BufWriter, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Several times what the planner ever packs.
const MOST_BYTES: u64 = 256 << 20;

/// In the file it is a string: its JSON, compressed by zlib, in base64.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed<T>(pub T);

impl<T: Serialize> Serialize for Packed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut writer = BufWriter::with_capacity(1 << 16, ZlibEncoder::new(Vec::new(), Compression::new(2)));
        serde_json::to_writer(&mut writer, &self.0).map_err(S::Error::custom)?;
        let bytes = writer.into_inner().map_err(S::Error::custom)?.finish().map_err(S::Error::custom)?;
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Packed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let unpack = |text: String| {
            let (bytes, mut json) = (BASE64_STANDARD.decode(text).ok()?, Vec::new());
            ZlibDecoder::new(bytes.as_slice()).take(MOST_BYTES).read_to_end(&mut json).ok()?;
            serde_json::from_slice(&json).ok()
        };
        let damaged =
            || D::Error::custom("a packed field is damaged (the plan opens without it, so it can be deleted)");
        unpack(String::deserialize(deserializer)?).map(Self).ok_or_else(damaged)
    }
}
