//! Compares `--search recursive` with `--search exact`: `cargo bench --bench searches -- MODELS`, where `MODELS` is a
//! folder of exported graphs. A job whose file is not there is skipped.

use std::path::Path;
use std::process::Command;

use itertools::{Itertools, iproduct};
use shardwise::Plan;

const DEVICES: [u64; 3] = [8, 64, 512];
/// Each model's samples for each device, a global batch that stays the same on any cluster, and its other options.
const JOBS: [(&str, u64, u64, &str); 10] = [
    ("llama-3-8b", 1, 8, "--dim seq=4096 --loss cross-entropy"),
    ("llama-3-70b", 1, 128, "--dim seq=2048 --loss cross-entropy"),
    ("mixtral-8x7b", 1, 8, "--dim seq=1 --inference"),
    ("gpt2", 4, 64, "--dim seq=1024 --loss cross-entropy"),
    ("bert-base", 16, 64, "--dim seq=512"),
    ("t5-small", 16, 64, "--dim seq=512 --dim dec_seq=128 --loss cross-entropy"),
    ("vit-base", 64, 256, "--loss cross-entropy"),
    ("resnet-50", 128, 256, "--loss cross-entropy"),
    ("dlrm", 1024, 4096, "--optimizer sgd"),
    ("wide-deep", 1024, 4096, ""),
];

fn main() {
    let folder = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or("examples".into());
    // Cargo runs a benchmark in its crate's folder.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let model = |name: &str| Some(folder.join(name).with_extension("onnx")).filter(|path| path.exists());

    println!("Step time and (objective) of recursive over exact, in percent.\n");
    println!("| model | batch | {} |\n{}|", DEVICES.iter().join(" | "), "| --- ".repeat(2 + DEVICES.len()));
    for ((name, each, global, options), grows) in iproduct!(JOBS, [true, false]) {
        let Some(model) = model(name) else { continue };
        let cell = |devices| {
            let job = format!("h100:{devices} --dim batch={} {options}", if grows { each * devices } else { global });
            // What is too large to train on so few devices is compared in inference.
            compare(&model, &job).or_else(|| Some(compare(&model, &format!("{job} --inference"))? + " inference"))
        };
        let batch = if grows { format!("{each} a device") } else { global.to_string() };
        let cells = DEVICES.map(|devices| cell(devices).unwrap_or("nothing fits".into()));
        println!("| {name} | {batch} | {} |", cells.join(" | "));
    }
}

/// `None` if the exact search has no plan.
fn compare(model: &Path, job: &str) -> Option<String> {
    let plan = |search| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardwise"));
        command.arg("plan").arg(model).arg("--cluster").args(job.split_whitespace());
        let output = command.args(["--json", "--search", search]).output().expect("the command runs");
        Plan::from_json(&String::from_utf8_lossy(&output.stdout))
    };
    let (exact, recursive) = (plan("exact").ok()?, plan("recursive").expect("a plan fits"));
    let over = |measure: fn(&Plan) -> f64| 100.0 * (measure(&recursive) / measure(&exact) - 1.0);
    Some(format!("{:+.1} ({:+.1})", over(|own| own.predicted.step_seconds), over(|own| own.search.objective as f64)))
}
