//! Walks a stream of JSON. Nearly all of a problem file is flat lists that it has met before, so those are handed over
//! as text, which is many times faster than a parser that visits each number.

use std::io::{self, BufRead};

use rustc_hash::FxHashSet;
use serde::Deserialize;

/// The most nodes, and the most edges.
const MOST_ITEMS: usize = 1 << 24;

/// What is wrong with a problem file, and where in it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}{cause}", place.trim_start_matches('.'), if place.is_empty() { "" } else { ": " })]
pub struct Malformed {
    place: String,
    cause: String,
}

impl Malformed {
    pub(super) fn new(cause: impl ToString) -> Self {
        Self { place: String::new(), cause: cause.to_string() }
    }

    pub(super) fn at(mut self, outer: &str) -> Self {
        self.place.insert_str(0, outer);
        self
    }

    /// For a fault that has no place yet.
    pub(super) fn or_at(self, place: &str) -> Self {
        if self.place.is_empty() { self.at(place) } else { self }
    }
}

impl From<io::Error> for Malformed {
    fn from(error: io::Error) -> Self {
        Self::new(error)
    }
}

pub type Result<T> = std::result::Result<T, Malformed>;

pub struct Scanner<R> {
    source: R,
    /// Holds text that spans more than one of the source's buffers.
    spill: Vec<u8>,
}

impl<R: BufRead> Scanner<R> {
    pub fn new(source: R) -> Self {
        Self { source, spill: Vec::new() }
    }

    /// The next byte that is not white space.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.source.fill_buf()?;
            let rest = buffer.trim_ascii_start();
            let (skipped, next) = (buffer.len() - rest.len(), rest.first().copied());
            self.source.consume(skipped);
            if next.is_some() || skipped == 0 {
                return Ok(next);
            }
        }
    }

    /// The next byte, which must be one of `wanted`.
    fn check(&mut self, wanted: &[u8]) -> Result<u8> {
        let next = self.peek()?.ok_or_else(ends_early)?;
        if !wanted.contains(&next) {
            let wanted: Vec<_> = wanted.iter().map(|&byte| format!("`{}`", char::from(byte))).collect();
            return Err(Malformed::new(format!("expected {} but found `{}`", wanted.join(" or "), shown(next))));
        }
        Ok(next)
    }

    /// Takes that byte.
    fn expect(&mut self, wanted: &[u8]) -> Result<u8> {
        self.check(wanted).inspect(|_| self.source.consume(1))
    }

    fn each(&mut self, [open, close]: [u8; 2], mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(&[open])?;
        let is_empty = self.peek()? == Some(close);
        loop {
            if !is_empty {
                item(self)?;
            }
            if self.expect(&[b',', close])? == close {
                return Ok(());
            }
            if self.peek()? == Some(close) {
                return Err(Malformed::new(format!("a comma stands before the closing `{}`", char::from(close))));
            }
        }
    }

    pub fn array<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.each(*b"[]", |scanner| {
            if items.len() == MOST_ITEMS {
                return Err(Malformed::new(format!("it has more than the limit of {MOST_ITEMS} entries")));
            }
            items.push(item(scanner).map_err(|error| error.at(&format!("[{}]", items.len())))?);
            Ok(())
        })?;
        Ok(items)
    }

    /// `member` reads the value of each key.
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        let mut keys = FxHashSet::default();
        self.each(*b"{}", |scanner| {
            let key = scanner.text()?;
            if keys.contains(&key) {
                return Err(Malformed::new(format!("the key \"{key}\" stands twice")));
            }
            scanner.expect(b":")?;
            member(scanner, &key).map_err(|error| error.at(&format!(".{key}")))?;
            keys.insert(key);
            Ok(())
        })
    }

    /// Reads what stands between the brackets of a list that holds no other list.
    pub fn flat_list<T>(&mut self, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.expect(b"[")?;
        let value = self.until(|text| memchr::memchr(b']', text), read)?;
        self.source.consume(1);
        Ok(value)
    }

    /// Reads a number, or a word such as `null`.
    pub fn word<T>(&mut self, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.until(|text| memchr::memchr3(b',', b']', b'}', text), |text| read(text.trim_ascii()))
    }

    /// Text under an unknown key, such as a name, says nothing of the problem. Anything else may be a misspelt part of it.
    pub fn skip_note(&mut self) -> Result<()> {
        match self.peek()? {
            Some(b'"') => self.text().map(drop),
            _ => Err(Malformed::new("a problem has no such key")),
        }
    }

    fn text(&mut self) -> Result<String> {
        self.check(b"\"")?;
        String::deserialize(&mut serde_json::Deserializer::from_reader(&mut self.source)).map_err(not_json)
    }

    fn until<T>(&mut self, end: impl Fn(&[u8]) -> Option<usize>, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.spill.clear();
        loop {
            let buffer = self.source.fill_buf()?;
            let Some(length) = end(buffer) else {
                let length = std::num::NonZero::new(buffer.len()).ok_or_else(ends_early)?;
                self.spill.extend(buffer);
                self.source.consume(length.get());
                continue;
            };
            let value = if self.spill.is_empty() {
                read(&buffer[..length])
            } else {
                self.spill.extend(&buffer[..length]);
                read(&self.spill)
            };
            self.source.consume(length);
            return value;
        }
    }
}

fn shown(byte: u8) -> String {
    if byte.is_ascii_graphic() { char::from(byte).into() } else { byte.escape_ascii().to_string() }
}

fn ends_early() -> Malformed {
    Malformed::new("the file ends too soon")
}

/// The parser's line and column count from the start of the value, so they would mislead.
fn not_json(error: serde_json::Error) -> Malformed {
    let message = error.to_string();
    if error.is_eof() { ends_early() } else { Malformed::new(message.split(" at line ").next().unwrap_or_default()) }
}

/// Appends the numbers in the text of a flat list.
pub fn numbers<T: TryFrom<i128>>(mut text: &[u8], out: &mut Vec<T>) -> Result<()> {
    if text.trim_ascii().is_empty() {
        return Ok(());
    }
    loop {
        let length = text.iter().position(|&byte| byte == b',').unwrap_or(text.len());
        out.push(number(text[..length].trim_ascii()).map_err(|error| error.at(&format!("[{}]", out.len())))?);
        let Some(rest) = text.get(length + 1..) else { return Ok(()) };
        text = rest;
    }
}

/// A whole number, which other programs may have written as `3.0` or `1e+18`.
#[inline]
pub fn number<T: TryFrom<i128>>(text: &[u8]) -> Result<T> {
    let digit = |value: u64, byte: &u8| byte.is_ascii_digit().then(|| value * 10 + u64::from(byte - b'0'));
    let plain = (1..=19).contains(&text.len()).then(|| text.iter().try_fold(0, digit)).flatten();
    let value = plain.map(i128::from).or_else(|| unusual_number(text));
    value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| {
        let text = String::from_utf8_lossy(&text[..text.len().min(40)]);
        Malformed::new(match value {
            None if text.is_empty() => "a number is missing".to_owned(),
            None => format!("`{text}` is not a whole number"),
            Some(..0) => format!("{text} is negative"),
            Some(_) => format!("{text} is too large"),
        })
    })
}

#[cold]
fn unusual_number(text: &[u8]) -> Option<i128> {
    let text = str::from_utf8(text).ok()?;
    let float = || text.parse::<f64>().ok().filter(|value| value.fract() == 0.0).map(|value| value as i128);
    // A float would round what is above 2^53.
    let digits = text.split_once('.').filter(|(_, zeros)| zeros.bytes().all(|it| it == b'0'));
    digits.map_or(text, |(digits, _)| digits).parse().ok().or_else(float)
}
