//! `shardwise calibrate`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use shardwise::Error;
use shardwise::calibrate::{self, Timings};

/// Times the devices of this job. All its ranks call it, and all but the first get nothing.
pub type Timer<'a> = &'a dyn Fn() -> Result<Option<Timings>, Error>;

#[derive(Args)]
pub struct CalibrateArgs {
    /// Output of nccl-tests to fit the network to. Without any, the devices of this job are timed, which needs the Python package
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// The preset that gives what is not timed, such as h100; logs need one
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// The devices in a node [default: the most that were timed in one]
    #[arg(long, value_name = "N")]
    node_size: Option<NonZeroU64>,
    /// Write the cluster file, as well as printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &CalibrateArgs, timer: Option<Timer>) -> Result<String, Error> {
    let preset = args.preset.as_deref().map(calibrate::check_preset).transpose()?;
    let timings = if args.logs.is_empty() { timer.ok_or_else(no_timer)?()? } else { Some(read_logs(args)?) };
    let Some(timings) = timings else { return Ok(String::new()) };
    let text = calibrate::cluster_file(&timings, preset, args.node_size.map(NonZeroU64::get))?;
    // Printed first, so that a bad path does not lose a job's timings.
    crate::print(&text)?;
    args.output.iter().try_for_each(|path| shardwise::save(path, &text))?;
    Ok(String::new())
}

fn read_logs(args: &CalibrateArgs) -> Result<Timings, Error> {
    let timings = calibrate::read_nccl_tests(&args.logs)?;
    if timings.node_size == 1 && args.node_size.is_none() {
        return Err(Error::Options(
            "the logs have one rank on each host: say how many it holds with --node-size".into(),
        ));
    }
    Ok(timings)
}

fn no_timer() -> Error {
    Error::Options(
        "timing devices needs the Python package: install it with its `torch` extra, and run `torchrun \
         --nproc-per-node N -m shardwise calibrate -o cluster.toml`. This binary reads the output of nccl-tests: \
         `shardwise calibrate all_reduce.log --preset h100 -o cluster.toml`"
            .into(),
    )
}
