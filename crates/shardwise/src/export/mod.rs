//! A plan in the terms of another system.

mod torchrec;

use std::path::Path;

use crate::{Error, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The placement of the embedding tables.
    TorchRec,
}

impl Target {
    /// As the command line and Python spell them.
    pub const NAMES: &[(&str, Self)] = &[("torchrec", Self::TorchRec)];
}

impl Plan {
    pub fn export(&self, target: Target) -> Result<String, Error> {
        let text = match target {
            Target::TorchRec => torchrec::export(self),
        };
        text.map_err(Error::Options)
    }

    /// Where the target will do something else than was priced. The export lists them too.
    pub fn differences(&self, target: Target) -> Vec<String> {
        match target {
            Target::TorchRec => torchrec::differences(self),
        }
    }

    /// Writes the whole file or leaves `path` as it was.
    pub fn export_to(&self, target: Target, path: impl AsRef<Path>) -> Result<(), Error> {
        let text = self.export(target)?;
        crate::output::write(path.as_ref(), || Ok(text.into_bytes()))
    }
}
