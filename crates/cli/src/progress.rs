//! A bar on standard error while a search runs long, if that is a terminal.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use shardwise::Progress;

const QUIET: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

pub fn with_progress<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    let (working, ended) = channel::<()>();
    let is_running = move |wait| ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    let show = move || {
        let style = ProgressStyle::with_template("searching {wide_bar} {pos} of {len} trials so far, {elapsed}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        while is_running(if bar.length().is_none() { QUIET } else { TICK }) {
            let (done, due) = progress.read();
            bar.set_length(due);
            bar.set_position(done);
        }
        bar.finish_and_clear();
    };
    std::thread::scope(|scope| {
        scope.spawn(show);
        let _until_the_end = working;
        work()
    })
}
