//! Text files as people save them. Each error is a cause, which the caller puts after the file's name.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error};

/// Far more than anyone types. A larger file was named by mistake.
const MOST_MEBIBYTES: u64 = 64;

pub fn read_bytes(path: &Path, most_mebibytes: u64) -> io::Result<Vec<u8>> {
    let (file, most, mut bytes) = (File::open(path)?, most_mebibytes << 20, Vec::new());
    // A pipe does not tell its size.
    if file.metadata()?.len() > most || file.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is larger than the limit of {most_mebibytes} MiB")));
    }
    Ok(bytes)
}

/// An empty file is refused: it is what a failed export leaves, and would silently drop all that it was to say.
pub fn read(path: &Path) -> io::Result<String> {
    let text = String::from_utf8(read_bytes(path, MOST_MEBIBYTES)?);
    let text = text.map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    match text.trim_start_matches('\u{feff}') {
        text if text.trim().is_empty() => Err(io::Error::other("it is empty")),
        text => Ok(text.to_owned()),
    }
}

/// The lines that say something, each with its number. `comment` finds where a line's comment starts.
pub fn lines(text: &str, comment: fn(&str) -> Option<usize>) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let lines = lines.map(move |line| line[..comment(line).unwrap_or(line.len())].trim());
    (1..).zip(lines).filter(|(_, line)| !line.is_empty())
}

/// An error shows its line, with invisible characters spelt out, since a pasted no-break space looks like a space.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let cause = error.message();
        let Some(before) = error.span().filter(|span| span.end > 0).and_then(|span| text.get(..span.start)) else {
            return cause.to_owned();
        };
        let index = before.matches('\n').count();
        let line = text.lines().nth(index).unwrap_or_default().trim_ascii().chars().take(80);
        let shown = |own: char| if own.is_ascii_graphic() { own.to_string() } else { own.escape_debug().to_string() };
        format!("line {} (`{}`): {cause}", index + 1, line.map(shown).collect::<String>())
    })
}

/// For an optional key whose value is a share of some whole.
pub fn share<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let share = f64::deserialize(deserializer)?;
    let holds = share > 0.0 && share <= 1.0;
    holds.then_some(Some(share)).ok_or_else(|| Error::custom("give a share above 0 and at most 1, such as 0.8"))
}
