//! Reading and writing the plan file.

use std::path::Path;

use serde::Deserialize;

use super::{FORMAT, Plan};
use crate::Error;

const MOST_MEBIBYTES: u64 = 1024;

impl Plan {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let bytes =
            shardwise_text::read_bytes(path, MOST_MEBIBYTES).map_err(|cause| format!("cannot read the plan: {cause}"));
        let not_text = "it is not UTF-8 text. If a shell's `>` saved it in another encoding, save it with `plan -o`";
        let text = bytes.and_then(|bytes| String::from_utf8(bytes).map_err(|_| not_text.to_owned()));
        text.and_then(|text| Self::from_json(&text)).map_err(|cause| Error::PlanFile { path: path.to_owned(), cause })
    }

    pub fn from_json(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(expecting = "one plan, as `plan -o` writes it")]
        struct Header {
            format: u64,
        }
        let text = text.trim_start_matches('\u{feff}');
        let Header { format } =
            serde_json::from_str(text).map_err(|cause| format!("this is not a plan file: {cause}"))?;
        if format != u64::from(FORMAT) {
            return Err(format!(
                "the plan has format {format}, and this release reads format {FORMAT}: upgrade Shardwise, or plan again"
            ));
        }
        let plan = serde_json::from_str(text).map_err(|cause| cause.to_string());
        let plan = plan.and_then(|plan: Self| plan.check().map(|()| plan));
        plan.map_err(|cause| format!("the plan is not valid: {cause}"))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a plan is plain data") + "\n"
    }

    /// Writes the whole file or leaves `path` as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        crate::save(path.as_ref(), &self.to_json())
    }

    /// The JSON Schema of the file, which is published as `docs/plan.schema.json`.
    pub fn schema() -> String {
        serde_json::to_string_pretty(&schemars::schema_for!(Self)).expect("a schema is plain data") + "\n"
    }
}
