//! The `shardwise` command.

use std::process::ExitCode;

use shardwise::Model;

fn main() -> ExitCode {
    shardwise_cli::run(std::env::args_os(), &|path, options| Model::load(path, options), None).into()
}
