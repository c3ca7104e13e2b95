//! `shardwise solve`.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use clap::Args;
use shardwise::Error;
use shardwise::problem_file::{self, Best, Stop, Watch};
use signal_hook::consts::{SIGINT, SIGTERM};

/// A line of progress is shown when cost or bound has moved by this share, or else after [`QUIET`].
const NEWS: f64 = 1e-3;
const QUIET: Duration = Duration::from_secs(1);
/// The search ends this much early, or a twentieth, so that the answer is out within the time limit.
const LONGEST_WIND_UP: Duration = Duration::from_millis(400);

#[derive(Args)]
pub struct SolveArgs {
    /// A problem in the format of the ASPLOS/EuroSys 2025 contest, as `plan --emit-problem` writes: JSON, gzipped or not
    problem: PathBuf,
    /// Search for this long, reading included, unless the optimum is proven sooner [default: until progress stalls]
    #[arg(long, value_name = "SECONDS", value_parser = crate::values::duration)]
    time_limit: Option<Duration>,
    /// [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Print the cost and the lower bound as well as the choices
    #[arg(long)]
    json: bool,
}

pub fn run(args: &SolveArgs, start: Instant) -> Result<String, Error> {
    let instance = problem_file::read(&args.problem)?;
    let limit = instance.limit().map_or("no usage limit".into(), |limit| format!("usage limit {limit}"));
    tell(start, &format!("read {} nodes and {} edges, {limit}", instance.nodes(), instance.edges()));

    let interrupt = catch_interrupts().map_err(|error| Error::Options(format!("cannot catch Ctrl-C: {error}")))?;
    let mut shown: Option<(Instant, [u128; 2])> = None;
    let mut progress = |best: &Best| {
        let now = [best.cost, best.lower_bound];
        let has_moved = |old: [u128; 2]| (0..2).any(|at| old[at].abs_diff(now[at]) as f64 >= NEWS * best.cost as f64);
        if shown.is_none_or(|(when, old)| when.elapsed() >= QUIET || has_moved(old)) {
            shown = Some((Instant::now(), now));
            tell(start, &standing(best));
        }
    };
    let deadline = args.time_limit.and_then(|limit| start.checked_add(limit - LONGEST_WIND_UP.min(limit / 20)));
    let watch = Watch { deadline, interrupt: Some(&interrupt), progress: Some(&mut progress) };
    let (best, stop) = problem_file::solve(&instance, args.threads, watch)?;

    let (stop, why) = match stop {
        Stop::Optimal => ("optimal", "the answer is proven optimal"),
        Stop::Deadline => ("time_limit", "the time limit is reached"),
        Stop::Interrupt => ("interrupt", "interrupted"),
        Stop::Stall => ("stall", "progress has stalled (--time-limit searches on)"),
        Stop::Precision => ("precision", "the search is complete, but totals above 2^53 are compared only to 8 digits"),
    };
    tell(start, &format!("{}  stopped: {why}", standing(&best)));
    let Best { choices, cost, lower_bound } = best;
    Ok(match args.json {
        true => format!(
            "{{\"choices\": {choices:?}, \"cost\": {cost}, \"lower_bound\": {lower_bound}, \"stop\": \"{stop}\"}}\n"
        ),
        false => format!("{choices:?}\n"),
    })
}

/// A second signal does no more than the first, since wrappers such as `timeout` deliver each one twice.
fn catch_interrupts() -> io::Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

/// The gap is rounded up, so that only an optimum shows none.
fn standing(best: &Best) -> String {
    format!("cost {}  lower bound {}  gap {:.3}%", best.cost, best.lower_bound, (best.gap() * 1e5).ceil() / 1e3)
}

fn tell(start: Instant, news: &str) {
    let _ = io::stderr().write_all(format!("{:7.2} s  {news}\n", start.elapsed().as_secs_f64()).as_bytes());
}
