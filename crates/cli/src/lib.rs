//! The `shardwise` command, which both the binary and the Python package run.

mod args;
mod calibrate;
mod command;
mod export;
mod op;
mod plan;
mod progress;
mod solve;
mod values;
mod verify;
mod views;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use clap::Parser;
use shardwise::{Error, Model, ModelOptions};

pub use crate::args::JobArgs;
pub use crate::calibrate::Timer;
use crate::command::{Cli, Command};
pub use crate::progress::with_progress;

/// Planning makes many small tables on many threads, which this serves faster than the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DONE: u8 = 0;
const WRONG: u8 = 1;
const BAD_INPUT: u8 = 2;
const NOTHING_FITS: u8 = 3;

/// Reads `MODEL`. The Python package has a reader that also captures Hugging Face models.
pub type ModelReader<'a> = &'a dyn Fn(&Path, &ModelOptions) -> Result<Model, Error>;

/// Runs a command line, which starts with the command's own name, and returns its exit status.
pub fn run(words: impl IntoIterator<Item = OsString>, reader: ModelReader, timer: Option<Timer>) -> u8 {
    let start = Instant::now();
    let command = match Cli::try_parse_from(words) {
        Ok(cli) => cli.command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { BAD_INPUT } else { DONE };
        }
    };
    let mut done = DONE;
    let outcome = match command {
        Command::Plan(args) => plan::run(&args, reader, start).map(|(text, fits)| {
            done = if fits { DONE } else { NOTHING_FITS };
            text
        }),
        Command::Report(args) => views::report(&args),
        Command::Explain(args) => views::explain(&args),
        Command::Diff(args) => views::diff(&args),
        Command::Completions { shell } => Ok(command::completions(shell)),
        Command::Calibrate(args) => calibrate::run(&args, timer),
        Command::Op(args) => op::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Solve(args) => solve::run(&args, start),
        Command::Verify(args) => verify::run(&args, start).map(|verdict| {
            done = if verdict.holds() { DONE } else { WRONG };
            shardwise_report::verdict(&verdict)
        }),
    };
    let Err(error) = outcome.and_then(|text| print(&text)) else { return done };
    let _ = writeln!(io::stderr(), "error: {}", message(&error));
    match error {
        Error::NothingFits(_) | Error::Overfull(_) => NOTHING_FITS,
        Error::Unsound(_) => WRONG,
        _ => BAD_INPUT,
    }
}

/// An error as people read it.
pub fn message(error: &Error) -> String {
    match error {
        Error::NothingFits(shortfall) => shardwise_report::shortfall(shortfall),
        other => other.to_string(),
    }
}

/// A reader that stops early, as `head` does, is no error.
fn print(text: &str) -> Result<(), Error> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(source) if source.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Write { path: "standard output".into(), source })
        }
        _ => Ok(()),
    }
}
