//! The `shardwise` command, run as users run it.

mod calibrate;
mod cases;
#[cfg(target_os = "linux")]
mod endings;
mod mindspore;
mod op;
mod op_families;
mod oracle;
mod pipelines;
mod plan;
mod plan_file;
mod searches;
mod solve;
mod tables;
mod verify;
mod views;

use std::path::Path;
use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

struct Outcome {
    status: i32,
    out: String,
    error: String,
}

/// Runs the command in the repository's root.
fn shardwise(words: &str) -> Outcome {
    shardwise_in(ROOT, words.split_whitespace())
}

fn shardwise_in<'a>(folder: impl AsRef<Path>, words: impl IntoIterator<Item = &'a str>) -> Outcome {
    let output = Command::new(env!("CARGO_BIN_EXE_shardwise")).args(words).current_dir(folder).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code().expect("no signal ends it"), out, error }
}
