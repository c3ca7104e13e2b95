//! `shardwise explain`, `diff` and `report`, which need only plan files.

use std::path::PathBuf;

use clap::Args;
use shardwise::{Error, Plan};
use shardwise_report::View;

#[derive(Args)]
pub struct ExplainArgs {
    /// A plan file, as `plan -o` writes it
    plan: PathBuf,
    /// An operator's name, a module's or a parameter's, the end of one, or a glob [default: the whole plan]
    operator: Option<String>,
    /// How many of the next-best strategies to give
    #[arg(long, value_name = "N", default_value = "6", requires = "operator")]
    top: usize,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct DiffArgs {
    /// A plan file
    a: PathBuf,
    /// The plan file to compare with it
    b: PathBuf,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct ReportArgs {
    /// A plan file, as `plan -o` writes it
    plan: PathBuf,
    /// Write the page [default: standard output, unless --trace is given]
    #[arg(short, long, value_name = "FILE.html")]
    output: Option<PathBuf>,
    /// Write the simulated step as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
}

fn printed(view: View, json: bool) -> String {
    if json { view.json } else { view.text }
}

pub fn explain(args: &ExplainArgs) -> Result<String, Error> {
    Ok(printed(shardwise_report::explain(&Plan::load(&args.plan)?, args.operator.as_deref(), args.top)?, args.json))
}

pub fn diff(args: &DiffArgs) -> Result<String, Error> {
    Ok(printed(shardwise_report::diff(&Plan::load(&args.a)?, &Plan::load(&args.b)?), args.json))
}

pub fn report(ReportArgs { plan: path, output, trace }: &ReportArgs) -> Result<String, Error> {
    let plan = Plan::load(path)?;
    let is_plan = |own: &&PathBuf| own.is_file() && own.canonicalize().ok() == path.canonicalize().ok();
    if let Some(own) = output.iter().chain(trace).find(is_plan) {
        return Err(Error::Options(format!("{} is the plan itself: give another file to write", own.display())));
    }
    output.iter().try_for_each(|path| shardwise::save(path, &shardwise_report::page(&plan)))?;
    trace.iter().try_for_each(|path| shardwise::save(path, &shardwise_report::trace(&plan)?))?;
    Ok(if output.is_none() && trace.is_none() { shardwise_report::page(&plan) } else { String::new() })
}
