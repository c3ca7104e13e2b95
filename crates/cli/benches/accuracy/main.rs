//! Prices published training runs, and prints the tables of `docs/accuracy.md`.
//!
//! `cargo bench --bench accuracy -- FOLDER [--plot FILE.svg] [--rows]`, where the folder has `training_runs.csv`.

mod plot;
mod runs;

use std::path::PathBuf;

use clap::Parser;
use itertools::Itertools;
use shardwise::plan_file::Prediction;
use shardwise::{Software, VALIDATED};

use crate::runs::Run;

/// Above this, the source of `ultrascale` measured layouts too erratically to rank them.
const MOST_ULTRASCALE_DEVICES: u64 = 64;
/// Two layouts are told apart when their measured times differ by more.
const CLEAR: f64 = 1.1;

#[derive(Parser)]
struct Args {
    folder: PathBuf,
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Print every run.
    #[arg(long)]
    rows: bool,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Point {
    run: Run,
    measured: f64,
    prediction: Prediction,
    software: Software,
    device: String,
}

impl Point {
    fn predicted(&self) -> f64 {
        self.prediction.step_seconds
    }

    fn error(&self) -> f64 {
        self.predicted() / self.measured - 1.0
    }
}

fn mean(numbers: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = numbers.fold((0.0, 0.0), |(sum, count), own| (sum + own, count + 1.0));
    sum / count
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, scratch) = (Args::parse(), tempfile::tempdir()?);
    let mut points = Vec::new();
    for run in csv::Reader::from_path(args.folder.join("training_runs.csv"))?.into_deserialize() {
        let run: Run = run?;
        let is_erratic = run.set == "ultrascale" && run.gpus > MOST_ULTRASCALE_DEVICES;
        let Some(measured) = run.seconds().filter(|_| !is_erratic) else { continue };
        let plan = run.price(scratch.path()).map_err(|cause| format!("{}: {cause}", run.id))?;
        points.push(Point {
            run,
            measured,
            prediction: plan.predicted,
            software: plan.job.software,
            device: plan.cluster.device.name,
        });
    }
    for point @ Point { run, measured, prediction, .. } in points.iter().filter(|_| args.rows) {
        println!(
            "{} {measured} {:.5} {:+.1}% {:.2} GiB",
            run.id,
            point.predicted(),
            100.0 * point.error(),
            prediction.peak_bytes as f64 / f64::from(1 << 30)
        );
    }
    errors(&points);
    rankings(&points);
    if let Some(path) = args.plot {
        std::fs::write(path, plot::svg(&points))?;
    }
    validated(&points)
}

fn errors(points: &[Point]) {
    println!(
        "| set | runs | mean error | largest | bias | allocated memory: mean, largest |\n| --- | --- | --- | --- | --- | --- |"
    );
    for (set, own) in points.iter().into_group_map_by(|point| &point.run.set).into_iter().sorted_by_key(|&(set, _)| set)
    {
        let errors = || own.iter().map(|point| 100.0 * point.error());
        let memory = |point: &&Point| {
            Some(100.0 * (point.prediction.peak_bytes as f64 / point.run.allocated_bytes()? - 1.0).abs())
        };
        let memory = own.iter().filter_map(memory);
        let memory =
            memory.clone().reduce(f64::max).map_or(String::new(), |most| format!("{:.1}%, {most:.1}%", mean(memory)));
        let (usual, most) = (mean(errors().map(f64::abs)), errors().map(f64::abs).fold(0.0, f64::max));
        println!("| `{set}` | {} | {usual:.1}% | {most:.0}% | {:+.1}% | {memory} |", own.len(), mean(errors()));
    }
}

fn rankings(points: &[Point]) {
    println!("\n| job | layouts | our first, over the best | pairs in the right order |\n| --- | --- | --- | --- |");
    let ranked = points.iter().filter(|point| ["vtrain_multi", "ultrascale"].contains(&point.run.set.as_str()));
    let jobs = ranked.into_group_map_by(|point| (&point.run.set, &point.run.model, point.run.gpus));
    for ((set, model, gpus), own) in jobs.into_iter().sorted_by_key(|&(job, _)| job) {
        let by_measure = own.iter().sorted_by(|a, b| a.measured.total_cmp(&b.measured)).collect_vec();
        let first = own.iter().min_by(|a, b| a.predicted().total_cmp(&b.predicted())).expect("a job has a run");
        let clear = by_measure.iter().tuple_combinations().filter(|(fast, slow)| slow.measured > CLEAR * fast.measured);
        let right = clear.map(|(fast, slow)| fast.predicted() < slow.predicted()).collect_vec();
        println!(
            "| `{set}`, {model} on {gpus} | {} | +{:.1}% | {:.1}% of {} |",
            own.len(),
            100.0 * (first.measured / by_measure[0].measured - 1.0),
            100.0 * mean(right.iter().map(|&own| f64::from(own))),
            right.len()
        );
    }
}

/// Plans quote these figures, so they must be what is found here.
fn validated(points: &[Point]) -> Result<(), Box<dyn std::error::Error>> {
    println!("\n| software | device | runs | mean error |\n| --- | --- | --- | --- |");
    let mut is_current = true;
    for (software, device, quoted) in VALIDATED {
        let own = points.iter().filter(|point| point.software == software && point.device.starts_with(device));
        let (runs, error) = (own.clone().count() as u64, mean(own.map(|point| point.error().abs())));
        println!("| `{}` | {device} | {runs} | {:.1}% |", software.name(), 100.0 * error);
        is_current &= runs == quoted.runs && (error - quoted.mean_error).abs() < 0.001;
    }
    if is_current {
        Ok(())
    } else {
        Err("plans quote other figures than these: the runs or the simulator have changed".into())
    }
}
