//! The `shardwise` command.

use std::process::ExitCode;

use shardwise::Model;

fn main() -> ExitCode {
    // Caught, a limit on the size of files fails a write as a full disk does, and does not kill the process.
    #[cfg(unix)]
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default());
    shardwise_cli::run(std::env::args_os(), &|path, options| Model::load(path, options), None).into()
}
