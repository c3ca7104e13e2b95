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
    /// For MindSpore: what training cells put after Default/ in each name. TrainOneStepCell around a cell of class GPT puts network-GPT
    #[arg(long, value_name = "LEVELS")]
    wrapper: Option<String>,
    /// [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &ExportArgs) -> Result<String, Error> {
    let plan = Plan::load(&args.plan)?;
    let plan = if let Some(levels) = &args.wrapper { plan.inside(levels)? } else { plan };
    let text = match &args.output {
        Some(path) => plan.export_to(args.to, path).map(|()| String::new()),
        None => plan.export(args.to),
    }?;
    for line in plan.settings() {
        let _ = writeln!(io::stderr(), "needs: {line}");
    }
    for difference in plan.differences(args.to) {
        let _ = writeln!(io::stderr(), "warning: {difference}");
    }
    Ok(text)
}
