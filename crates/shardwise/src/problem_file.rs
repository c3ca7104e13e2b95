//! Problem files: the one that a plan was chosen from, and the answer to any.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
pub use shardwise_solver::{Best, Instance, Overfull, Stop, Watch};

use crate::search::{Found, Search};
use crate::{Error, Options, output};

pub fn read(path: &Path) -> Result<Instance, Error> {
    let instance = File::open(path).map_err(Into::into).and_then(Instance::read);
    instance.map_err(|cause| Error::ProblemFile { path: path.to_owned(), cause })
}

/// The default is a thread for each core.
pub fn solve(instance: &Instance, threads: Option<NonZeroUsize>, watch: Watch) -> Result<(Best, Stop), Error> {
    Ok(Options { threads, ..Options::default() }.install(|| instance.solve(watch))??)
}

/// Writes the problem that the plan's objective and lower bound are about, if the options ask for it.
pub(crate) fn emit(search: &Search, found: &Found) -> Result<(), Error> {
    let Some(path) = &search.options.emit_problem else { return Ok(()) };
    write(path, &search.problem_of(&found.chosen), search.limit)
}

pub(crate) fn write(path: &Path, problem: &shardwise_solver::Problem, limit: u64) -> Result<(), Error> {
    output::stream(path, |file| {
        let mut file = BufWriter::new(file);
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
            let mut zipped = GzEncoder::new(&mut file, Compression::fast());
            problem.write(limit, &mut zipped)?;
            zipped.finish()?;
        } else {
            problem.write(limit, &mut file)?;
        }
        file.flush()
    })
}
