//! The subcommands, each with an example.

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::{calibrate, export, op, plan, solve, verify, views};

/// Finds the fastest way to cut a model over a cluster that fits in memory.
#[derive(Parser)]
#[command(name = "shardwise", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Plan a training step or an inference pass, and predict its time and memory
    #[command(after_help = examples(&[
        "shardwise plan llama-3-8b.onnx --cluster h100:64 --dim batch=64 --dim seq=4096 --loss cross-entropy -o plan.json",
    ]))]
    Plan(plan::PlanArgs),
    /// Write a saved plan as one HTML page, or as a trace for Perfetto
    #[command(after_help = examples(&["shardwise report plan.json -o plan.html --trace trace.json"]))]
    Report(views::ReportArgs),
    /// Show where a saved plan's time and memory go, or what an operator's other strategies would cost it
    #[command(after_help = examples(&["shardwise explain plan.json", "shardwise explain plan.json '*.mlp.up_proj'"]))]
    Explain(views::ExplainArgs),
    /// Compare two saved plans: their predictions, and the operators that are cut otherwise
    #[command(after_help = examples(&["shardwise diff searched.json recipe.json"]))]
    Diff(views::DiffArgs),
    /// Show what a strategy does to one operator, or rank its strategies
    #[command(after_help = examples(&[
        "shardwise op Gather --input 64x128:param --input 16x8:i32 --attr axis=0 --devices 8 --strategy '[[8,1],[1,1]]'",
    ]))]
    Op(op::OpArgs),
    /// Run a small model's plan for all devices in this process, and compare outputs and gradients with the uncut model
    #[command(after_help = examples(&["shardwise verify model.onnx --cluster h100:8 --random 20"]))]
    Verify(verify::VerifyArgs),
    /// Choose a strategy for each node of a problem file, at the least cost within its memory limit
    #[command(after_help = examples(&["shardwise solve problem.json.gz --time-limit 30"]))]
    Solve(solve::SolveArgs),
    /// Write a cluster file from timings of your own devices, or from the output of nccl-tests
    #[command(after_help = examples(&[
        "torchrun --nproc-per-node 8 -m shardwise calibrate -o cluster.toml",
        "shardwise calibrate all_reduce.log all_gather.log --preset h100 -o cluster.toml",
    ]))]
    Calibrate(calibrate::CalibrateArgs),
    /// Write a saved plan in the terms of another system
    #[command(after_help = examples(&["shardwise export plan.json --to torchrec -o placement.json", "shardwise export plan.json --to mindspore --wrapper network-GPT -o strategies.json"]))]
    Export(export::ExportArgs),
    /// Print a script that completes commands and options in a shell
    #[command(after_help = examples(&["shardwise completions bash > ~/.local/share/bash-completion/completions/shardwise"]))]
    Completions {
        /// The shell that is to read it
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn examples(lines: &[&str]) -> String {
    format!("Example{}:\n  {}", if lines.len() > 1 { "s" } else { "" }, lines.join("\n  "))
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "shardwise", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_examples_that_parse() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.lines().count() > 1, "{} has no example", command.get_name());
            for example in help.lines().skip(1) {
                let words = example.split_whitespace().skip_while(|&word| word != "shardwise");
                let words: Vec<_> = words.take_while(|&word| word != ">").map(|word| word.trim_matches('\'')).collect();
                assert_eq!(words[1], command.get_name());
                assert_eq!(Cli::try_parse_from(words).err().map(|error| error.to_string()), None, "{example}");
            }
        }
    }
}
