//! Strategies that the user fixes, as typed and as read from a file.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use shardwise_layout::Cuts;

use crate::Error;

/// `GLOB=STRATEGY`, or `GLOB=STRATEGY->OUTPUT_STRATEGY`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin {
    /// Matches an operator's name or module, or a parameter's name.
    pub glob: String,
    pub strategy: Cuts,
    pub output: Option<Cuts>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct PinError(String);

impl FromStr for Pin {
    type Err = PinError;

    fn from_str(text: &str) -> Result<Self, PinError> {
        let malformed =
            || PinError(format!("'{text}' is not a pin: write GLOB=STRATEGY, as in *.up_proj=[[8,1,1],[1,1]]"));
        let (glob, strategies) = text.rsplit_once('=').ok_or_else(malformed)?;
        let glob = glob.trim().trim_matches(['"', '\'']);
        if glob.is_empty() {
            return Err(malformed());
        }
        let cuts = |text: &str| text.trim().parse::<Cuts>().map_err(|error| PinError(error.to_string()));
        let (strategy, output) =
            strategies.split_once("->").map_or((strategies, None), |(own, output)| (own, Some(output)));
        Ok(Self { glob: glob.to_owned(), strategy: cuts(strategy)?, output: output.map(cuts).transpose()? })
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.glob, self.strategy)?;
        self.output.iter().try_for_each(|output| write!(f, "->{output}"))
    }
}

impl Pin {
    /// Reads MindSpore's strategy file, or one pin a line. A `#` that starts a line or follows a space starts a comment.
    pub fn read_all(path: impl AsRef<Path>) -> Result<Vec<Self>, Error> {
        let path = path.as_ref();
        let text = shardwise_text::read(path)
            .map_err(|cause| Error::Options(format!("cannot read the pins in {}: {cause}", path.display())))?;
        if text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"')) {
            let pins = crate::mindspore::pins::read(&text);
            return pins.map_err(|cause| Error::Options(format!("{}: {cause}", path.display())));
        }
        let parse = |(number, line): (usize, &str)| {
            line.parse().map_err(|cause| Error::Options(format!("{}, line {number}: {cause}", path.display())))
        };
        shardwise_text::lines(&text, comment).map(parse).collect()
    }
}

fn comment(line: &str) -> Option<usize> {
    line.match_indices('#').map(|(at, _)| at).find(|&at| at == 0 || line[..at].ends_with(char::is_whitespace))
}
