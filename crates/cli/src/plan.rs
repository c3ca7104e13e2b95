//! `shardwise plan`.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use shardwise::Error;

use crate::{JobArgs, ModelReader, print, with_progress};

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    job: JobArgs,
    /// Also write the plan file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print the plan file in place of the summary
    #[arg(long)]
    json: bool,
}

/// What to print, and whether any number of devices has a plan.
pub fn run(args: &PlanArgs, reader: ModelReader, start: Instant) -> Result<(String, bool), Error> {
    let (job, clusters) = (&args.job, args.job.clusters()?);
    let (model, options) = (reader(&job.model, &job.model_options()?)?, job.options(start)?);
    if let [cluster] = clusters.as_slice() {
        let plan = with_progress(&options.progress, || shardwise::plan(&model, cluster, &options))?;
        let text = if args.json { plan.to_json() } else { shardwise_report::summary(&plan) };
        if let Some(path) = &args.output {
            // A full disk or a bad path does not lose the search.
            let saved = if args.json { shardwise::save(path, &text) } else { plan.save(path) };
            saved.inspect_err(|_| _ = print(&text))?;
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
