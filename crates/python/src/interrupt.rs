//! Ctrl-C in the middle of a search. Python acts on a signal only when its own thread asks.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;
use shardwise::{Error, Options};
use shardwise_cli::with_progress;

use crate::error::exception;

const TICK: Duration = Duration::from_millis(50);

/// Searches on another thread. When a signal's handler raises, so does this, and the search winds down by itself.
pub fn interruptibly<T: Send + 'static>(
    options: Options,
    search: impl FnOnce(&Options) -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    let (progress, (working, ended)) = (Arc::clone(&options.progress), channel::<()>());
    let worker = std::thread::spawn(move || {
        let _until_the_end = working;
        search(&options)
    });
    with_progress(&progress, || {
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            Python::attach(|py| py.check_signals()).inspect_err(|_| progress.stop())?;
        }
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(exception)
    })
}
