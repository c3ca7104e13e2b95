//! A plan in the terms of another system.

mod mindspore;
mod torchrec;

use std::path::Path;

use crate::{Error, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The strategies of a MindIR model's operators.
    MindSpore,
    /// The placement of the embedding tables.
    TorchRec,
}

impl Target {
    /// As the command line and Python spell them.
    pub const NAMES: &[(&str, Self)] = &[("mindspore", Self::MindSpore), ("torchrec", Self::TorchRec)];
}

impl Plan {
    pub fn export(&self, target: Target) -> Result<String, Error> {
        let text = match target {
            Target::MindSpore => mindspore::export(self),
            Target::TorchRec => torchrec::export(self),
        };
        text.map_err(Error::Options)
    }

    /// Where the target will do something else than was priced. TorchRec's export lists them too.
    pub fn differences(&self, target: Target) -> Vec<String> {
        match target {
            Target::MindSpore => mindspore::differences(self),
            Target::TorchRec => torchrec::differences(self),
        }
    }

    /// The lines of Python without which the target will not run what was priced.
    pub fn settings(&self) -> Vec<String> {
        self.mindspore.iter().flat_map(|own| own.settings(self.cluster.devices)).collect()
    }

    /// The plan for its network inside MindSpore's training cells, which put `levels` into each operator's name.
    pub fn inside(mut self, levels: &str) -> Result<Self, Error> {
        let own =
            self.mindspore.as_mut().ok_or_else(|| Error::Options("only a MindIR model's plan has a wrapper".into()))?;
        // An operator that a function made may be in no cell at all, and then looks like one of the outermost.
        let outermost =
            own.strategies.iter().filter(|named| named.name.matches('/').count() == 1).cloned().collect::<Vec<_>>();
        for named in &mut own.strategies {
            named.name = named.name.replacen('/', &format!("/{}/", levels.trim_matches('/')), 1);
        }
        own.strategies.extend(outermost);
        Ok(self)
    }

    /// Writes the whole file or leaves `path` as it was.
    pub fn export_to(&self, target: Target, path: impl AsRef<Path>) -> Result<(), Error> {
        let text = self.export(target)?;
        crate::output::write(path.as_ref(), || Ok(text.into_bytes()))
    }
}
