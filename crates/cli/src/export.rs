//! `shardwise export`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use shardwise::{Error, Plan, Target};

use crate::values::one_of;

#[derive(Args)]
pub struct ExportArgs {
    /// A plan file, as `plan -o` writes it
    plan: PathBuf,
    /// The system that is to read it
    #[arg(long, ignore_case = true, value_parser = one_of(Target::NAMES))]
    to: Target,
    /// [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &ExportArgs) -> Result<String, Error> {
    let plan = Plan::load(&args.plan)?;
    let text = match &args.output {
        Some(path) => plan.export_to(args.to, path).map(|()| String::new()),
        None => plan.export(args.to),
    }?;
    for difference in plan.differences(args.to) {
        let _ = writeln!(io::stderr(), "warning: {difference}");
    }
    Ok(text)
}
