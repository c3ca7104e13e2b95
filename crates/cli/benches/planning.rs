//! Times `shardwise plan` as users run it, reading the file included: `cargo bench --bench planning -- MODELS`, where
//! `MODELS` is a folder of exported graphs. A job whose file is not there is skipped.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use wait4::Wait4;

const RUNS: usize = 9;
const JOBS: [(&str, &str); 14] = [
    ("llama-3-8b", "h100:64 --dim batch=64 --dim seq=4096 --loss cross-entropy --mesh 8x8"),
    ("llama-3-8b", "h100:64 --dim batch=64 --dim seq=4096 --loss cross-entropy"),
    ("llama-3-70b", "h100:64 --dim batch=64 --dim seq=2048 --loss cross-entropy --mesh 8x8"),
    ("llama-3-70b", "h100:64 --dim batch=64 --dim seq=2048 --loss cross-entropy"),
    ("llama-3-8b", "h100:1024 --dim batch=256 --dim seq=4096 --loss cross-entropy"),
    ("llama-3-70b", "h100:1024 --dim batch=256 --dim seq=4096 --loss cross-entropy"),
    ("llama-3-70b", "h100:1024 --dim batch=2048 --dim seq=8192 --loss cross-entropy"),
    ("mixtral-8x7b", "h100:64 --dim batch=64 --dim seq=4096 --loss cross-entropy"),
    ("llama-3-70b", "h100:16 --dim batch=1 --dim seq=4096 --inference"),
    ("gpt2", "h100:64 --dim batch=256 --dim seq=1024 --loss cross-entropy"),
    ("bert-base", "h100:64 --dim batch=1024 --dim seq=512"),
    ("t5-small", "h100:64 --dim batch=1024 --dim seq=512 --dim dec_seq=128 --loss cross-entropy"),
    ("vit-base", "h100:64 --dim batch=4096 --loss cross-entropy"),
    ("resnet-50", "h100:64 --dim batch=8192 --loss cross-entropy"),
];

fn main() {
    let folder = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or("examples".into());
    // Cargo runs a benchmark in its crate's folder.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let jobs = JOBS.map(|(model, options)| (folder.join(model).with_extension("onnx"), options));
    let jobs: Vec<_> = jobs.into_iter().filter(|(model, _)| model.exists()).collect();

    // The jobs take turns, so that a noisy moment falls on all of them alike.
    let rounds: Vec<Vec<_>> = (0..RUNS).map(|_| jobs.iter().map(run).collect()).collect();
    println!("| model | cluster and options | median seconds | peak MB |\n| --- | --- | --- | --- |");
    for (index, (model, options)) in jobs.iter().enumerate() {
        let mut runs: Vec<(f64, u64)> = rounds.iter().map(|round| round[index]).collect();
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let peak = runs.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0) / 1_000_000;
        println!("| {} | `{options}` | {:.3} | {peak} |", model.file_stem().unwrap().display(), runs[RUNS / 2].0);
    }
}

/// Wall seconds and peak resident bytes.
fn run((model, options): &(PathBuf, &str)) -> (f64, u64) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwise"));
    command.arg("plan").arg(model).arg("--cluster").args(options.split(' ')).stdout(Stdio::null());
    let start = Instant::now();
    let used = command.spawn().and_then(|mut child| child.wait4()).expect("the command runs");
    assert!(used.status.success(), "{command:?} failed");
    (start.elapsed().as_secs_f64(), used.rusage.maxrss)
}
