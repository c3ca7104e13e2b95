//! The `shardwise` command, which both the binary and the Python package run.

mod args;
mod calibrate;
mod command;
mod export;
mod op;
mod progress;
mod solve;
mod verify;
mod views;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use clap::Parser;
use shardwise::{Error, Model, ModelOptions};

pub use crate::args::JobArgs;
use crate::args::PlanArgs;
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
        Command::Plan(args) => plan(&args, reader, start).map(|(text, fits)| {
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

/// What to print, and whether any number of devices has a plan.
fn plan(args: &PlanArgs, reader: ModelReader, start: Instant) -> Result<(String, bool), Error> {
    let (job, clusters) = (&args.job, args.job.clusters()?);
    let (model, options) = (reader(&job.model, &job.model_options()?)?, job.options(start)?);
    if let [cluster] = clusters.as_slice() {
        let plan = with_progress(&options.progress, || shardwise::plan(&model, cluster, &options))?;
        let text = if args.json { plan.to_json() } else { shardwise_report::summary(&plan) };
        if let Some(path) = &args.output {
            // A full disk or a bad path does not lose the search.
            plan.save(path).inspect_err(|_| _ = print(&text))?;
        }
        return Ok((text, true));
    }
    if args.output.is_some() || options.emit_problem.is_some() {
        return Err(Error::Options(
            "a file holds one plan or problem: give one device count, or print all the plans with --json".into(),
        ));
    }
    let sizings = with_progress(&options.progress, || shardwise::sweep(&model, &clusters, &options))?;
    let json = || serde_json::to_string_pretty(&sizings).expect("plans are plain data") + "\n";
    Ok((
        if args.json { json() } else { shardwise_report::sweep(&sizings) },
        sizings.iter().any(|own| own.plan.is_some()),
    ))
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
