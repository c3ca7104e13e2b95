//! Does what a command line does through the Rust API, and prints the CPU seconds of the reading and of the call.
//! `python/benchmarks/speed` runs it.

use std::hint::black_box;
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use cpu_time::ProcessTime;
use shardwise::op::{Attributes, Input, Operator};
use shardwise::problem_file::{self, Watch};
use shardwise::{Cluster, Error, Model, Objective, Plan, Target, Trials};
use shardwise_cli::JobArgs;

#[derive(Parser)]
enum Call {
    Plan(JobArgs),
    Verify {
        #[command(flatten)]
        job: JobArgs,
        #[arg(long, default_value_t = 0)]
        random: u64,
    },
    Op {
        kind: String,
        #[arg(long)]
        input: Vec<Input>,
        #[arg(long)]
        cluster: String,
    },
    Solve {
        problem: PathBuf,
    },
    Explain {
        plan: PathBuf,
        operator: Option<String>,
    },
    Diff {
        a: PathBuf,
        b: PathBuf,
    },
    Report {
        plan: PathBuf,
    },
    Export {
        plan: PathBuf,
        #[arg(long)]
        to: String,
    },
}

fn time<I, O>(read: impl FnOnce() -> Result<I, Error>, call: impl FnOnce(&I) -> Result<O, Error>) -> Result<(), Error> {
    let start = ProcessTime::now();
    let input = read()?;
    let read = start.elapsed();
    let output = call(&input);
    println!("{} {}", read.as_secs_f64(), (start.elapsed() - read).as_secs_f64());
    match black_box(output) {
        Ok(_) | Err(Error::NothingFits(_)) => Ok(()),
        Err(other) => Err(other),
    }
}

fn main() -> Result<(), Error> {
    // A plain `cargo bench` has nothing for it to do.
    if std::env::args().any(|word| word == "--bench") {
        return Ok(());
    }
    match Call::parse() {
        Call::Plan(job) => time(
            || Model::load(&job.model, &job.model_options()?),
            |model| shardwise::plan(model, &job.cluster()?, &job.options(Instant::now())?),
        ),
        Call::Verify { job, random } => time(
            || job.options(Instant::now()),
            |options| {
                let trials = Trials { random, seed: 0, inputs: Default::default() };
                shardwise::verify(&job.model, &job.model_options()?, &job.cluster()?, options, &trials)
            },
        ),
        Call::Op { kind, input, cluster } => time(
            || Operator::new(&kind, &input, &Attributes::new(), None),
            |operator| operator.strategies(&Cluster::load(&cluster)?, Objective::Time),
        ),
        Call::Solve { problem } => time(
            || problem_file::read(&problem),
            |instance| problem_file::solve(instance, None, Watch { deadline: None, interrupt: None, progress: None }),
        ),
        Call::Explain { plan, operator } => {
            time(|| Plan::load(plan), |plan| shardwise_report::explain(plan, operator.as_deref(), 6))
        }
        Call::Diff { a, b } => time(|| Ok((Plan::load(a)?, Plan::load(b)?)), |(a, b)| Ok(shardwise_report::diff(a, b))),
        Call::Report { plan } => time(|| Plan::load(plan), |plan| Ok(shardwise_report::page(plan))),
        Call::Export { plan, to } => {
            let (_, target) = Target::NAMES.iter().find(|(name, _)| *name == to).expect("the target exists");
            time(|| Plan::load(plan), |plan| plan.export(*target))
        }
    }
}
