//! What `all_reduce_perf` and its siblings print, in every version since 2019, with whatever a launcher and NCCL add.

use std::path::PathBuf;

use itertools::Itertools;
use shardwise_layout::Collective::{self, AllGather, AllReduce, AllToAll, Permute, ReduceScatter};

use super::{CalibrationError, CollectiveTime, Timings};

/// The programs' names, without their underscores.
const PROGRAMS: [(&str, Collective); 5] = [
    ("allreduce", AllReduce),
    ("allgather", AllGather),
    ("reducescatter", ReduceScatter),
    ("alltoall", AllToAll),
    ("sendrecv", Permute),
];
const REDUCTIONS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "mulsum"];
/// Time, two bandwidths and errors: out of place, then in place.
const FIGURES: usize = 8;
/// With `NCCL_DEBUG=INFO`, each of thousands of ranks adds its lines.
const MOST_MEBIBYTES: u64 = 512;

/// One run of one program.
#[derive(Default)]
struct Run {
    /// As its own heading gives it, which versions before 2025 do not.
    program: Option<String>,
    /// The last command that the log showed before it.
    command: String,
    ranks: Vec<Rank>,
    has_root: bool,
    has_cpu_times: bool,
    rows: Vec<Row>,
}

struct Rank {
    group: String,
    host: String,
    /// Its index, bus and name.
    device: String,
}

struct Row {
    bytes: u64,
    /// The bytes of the call's `count` argument.
    counted_bytes: u64,
    reduces: bool,
    /// The root, where there is one, and the figures, with N/A as NaN.
    numbers: Vec<f64>,
}

pub fn read_nccl_tests(paths: &[PathBuf]) -> Result<Timings, CalibrationError> {
    let mut timings = Timings::default();
    for path in paths {
        let fail = |cause: String| CalibrationError(format!("{}: {cause}", path.display()));
        let bytes = shardwise_text::read_bytes(path, MOST_MEBIBYTES)
            .map_err(|cause| fail(format!("cannot read it: {cause}")))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let runs = runs(&String::from_utf8_lossy(&bytes));
        if runs.is_empty() {
            return Err(fail("it has no timings: give the text that a program such as all_reduce_perf prints".into()));
        }
        for run in runs {
            let times = run.times(&name).map_err(fail)?;
            let what =
                times.first().map_or("left out, as it has one rank or is of another collective".into(), |time| {
                    let device = run.ranks[0].device.split_once("] ").map_or("", |parts| parts.1);
                    format!("{} on {} x {} {device}", time.collective.name(), time.nodes, time.per_node)
                });
            timings.sources.push(format!("{name}: {what}"));
            timings.collectives.extend(times);
            let most = run.ranks.iter().counts_by(|rank| &rank.host).into_values().max();
            timings.node_size = timings.node_size.max(most.unwrap_or(0) as u64);
        }
    }
    if timings.collectives.is_empty() {
        let wanted = "all_reduce, all_gather, reduce_scatter, alltoall or sendrecv on two or more ranks";
        return Err(CalibrationError(format!("the logs have no run of {wanted}")));
    }
    Ok(timings)
}

fn runs(text: &str) -> Vec<Run> {
    let (mut runs, mut run, mut next) = (Vec::new(), Run::default(), Run::default());
    for line in text.lines() {
        let line = run.without_noise(line);
        let words = line.split_whitespace().collect_vec();
        if let Some((number, rank)) = rank(&words) {
            if number == 0 {
                runs.push(std::mem::replace(&mut run, std::mem::take(&mut next)));
            }
            run.ranks.push(rank);
        } else if let Some((_, program)) = line.split_once("Collective test starting:") {
            next.program = Some(program.to_owned());
        } else if line.contains("_perf") && !line.contains("Collective test concluded") {
            next.command = line.to_owned();
        } else if words.contains(&"busbw") {
            (run.has_root, run.has_cpu_times) = (words.contains(&"root"), words.contains(&"cputime"));
        } else if let Some(row) = row(&words) {
            run.rows.push(row);
        } else if let Some(row) = run.rows.last_mut().filter(|row| row.numbers.len() < FIGURES && !line.contains('#')) {
            // A line of NCCL's broke this row in two.
            row.numbers.extend(numbers(&words));
        }
    }
    runs.push(run);
    runs.retain(|run| !run.rows.is_empty());
    runs
}

/// `#  Rank  3 Group  0 Pid 71 on node-1 device  3 [0000:61:00] NVIDIA H100`, in which `Group` is newer than the rest.
fn rank(words: &[&str]) -> Option<(u64, Rank)> {
    let place = |word: &str| words.iter().position(|&own| own == word);
    let after = |word| words.get(place(word)? + 1).copied();
    let device = words[place("Pid").and(place("device"))? + 1..].join(" ");
    let rank = Rank { group: after("Group").unwrap_or("").into(), host: after("on")?.into(), device };
    Some((after("Rank")?.parse().ok()?, rank))
}

/// A row begins with its size, count and type.
fn row(words: &[&str]) -> Option<Row> {
    words.iter().tuple_windows().enumerate().find_map(|(place, (size, count, dtype))| {
        let width = match *dtype {
            "int8" | "uint8" | "f8e4m3" | "f8e5m2" => 1,
            "half" | "bfloat16" => 2,
            "int32" | "uint32" | "float" => 4,
            "int64" | "uint64" | "double" => 8,
            _ => return None,
        };
        let rest = &words[place + 3..];
        Some(Row {
            // A launcher's tag may touch a size that fills its column.
            bytes: size.rsplit(':').next()?.parse().ok()?,
            counted_bytes: count.parse::<u64>().ok()?.checked_mul(width)?,
            reduces: rest.first().is_some_and(|word| REDUCTIONS.contains(word)),
            numbers: numbers(rest).collect(),
        })
    })
}

fn numbers<'a>(words: &'a [&str]) -> impl Iterator<Item = f64> + 'a {
    words.iter().filter_map(|&word| if word == "N/A" { Some(f64::NAN) } else { word.parse().ok() })
}

/// The collectives whose programs `text` names, followed by `suffix`.
fn named(text: &str, suffix: &str) -> Vec<Collective> {
    let letters = text.to_lowercase().replace(['_', '-'], "");
    PROGRAMS.iter().filter(|(name, _)| letters.contains(&format!("{name}{suffix}"))).map(|known| known.1).collect()
}

impl Run {
    /// NCCL's own lines begin with `host:pid`, at any point of a row that is half printed.
    fn without_noise<'a>(&self, line: &'a str) -> &'a str {
        if !["NCCL INFO", "NCCL WARN", "NCCL TRACE"].iter().any(|level| line.contains(level)) {
            return line;
        }
        let hosts = self.ranks.iter().map(|rank| &rank.host).dedup();
        let starts = hosts.flat_map(|host| {
            let is_pid = |rest: &str| rest.starts_with(':') && rest[1..].starts_with(|c: char| c.is_ascii_digit());
            line.match_indices(host.as_str()).map(|found| found.0).filter(move |at| is_pid(&line[at + host.len()..]))
        });
        &line[..starts.min().unwrap_or(0)]
    }

    /// The out-of-place times, or none if the run is of no use.
    fn times(&self, file_name: &str) -> Result<Vec<CollectiveTime>, String> {
        let (nodes, per_node) = self.group()?;
        if self.has_cpu_times {
            return Err("its times are the CPU's: run the test again without -C".into());
        }
        let is_whole = |row: &&Row| row.numbers.len() >= FIGURES + usize::from(self.has_root) && row.bytes > 0;
        let rows = self.rows.iter().filter(is_whole).filter(|row| (1e-3..1e12).contains(&self.figures(row)[0]));
        let rows = rows.collect_vec();
        let largest = *rows.iter().max_by_key(|row| row.bytes).ok_or("a run ends before its first timing")?;
        let is_other = self.program.as_ref().is_some_and(|program| named(program, "perf").is_empty());
        if nodes * per_node == 1 || is_other || self.has_root && largest.numbers[0] >= 0.0 {
            return Ok(Vec::new());
        }
        let collective = self.collective(largest, nodes * per_node, file_name)?;
        let time = |row: &Row| CollectiveTime {
            collective,
            nodes,
            per_node,
            bytes: row.bytes,
            seconds: self.figures(row)[0] / 1e6,
        };
        Ok(rows.into_iter().map(time).collect())
    }

    fn figures<'a>(&self, row: &'a Row) -> &'a [f64] {
        &row.numbers[usize::from(self.has_root)..]
    }

    /// The nodes of rank 0's group, whose times are the ones printed, and its members in each.
    fn group(&self) -> Result<(u64, u64), String> {
        let first = self.ranks.first().ok_or("it does not say which devices ran: keep the lines that begin with #")?;
        if let Some((host, _)) = self.ranks.iter().map(|rank| (&rank.host, &rank.device)).duplicates().next() {
            return Err(format!("two ranks have the same device on '{host}': give each node its own host name"));
        }
        let hosts = self.ranks.iter().filter(|rank| rank.group == first.group).counts_by(|rank| &rank.host);
        let per_node = hosts.values().all_equal_value().map_err(|_| "its hosts have different numbers of ranks")?;
        Ok((hosts.len() as u64, *per_node as u64))
    }

    /// By what the columns allow, and if that leaves a choice, by the names that the run goes under.
    fn collective(&self, row: &Row, ranks: u64, file_name: &str) -> Result<Collective, String> {
        let figures = self.figures(row);
        let (others, rate) = (1.0 - 1.0 / ranks as f64, row.bytes as f64 / figures[0] / 1e3);
        let unchecked = figures.iter().filter(|figure| figure.is_nan()).count();
        let fits = |&collective: &Collective| {
            let is_whole = row.counted_bytes == row.bytes;
            let (bus, has_columns) = match collective {
                AllReduce => (2.0 * others, is_whole && row.reduces && unchecked != 1),
                AllGather => (others, !is_whole && !row.reduces && unchecked != 1),
                ReduceScatter => (others, !is_whole && row.reduces && unchecked != 1),
                // These two never check their result in place.
                AllToAll => (others, !is_whole && !row.reduces && unchecked != 0),
                Permute => (1.0, is_whole && unchecked != 0),
            };
            has_columns && (figures[2] - bus * rate).abs() <= 0.01 + 0.05 * bus * rate
        };
        let allowed = PROGRAMS.iter().map(|known| known.1).filter(fits).collect_vec();
        if allowed.is_empty() {
            return Err(format!("a run's columns are those of no collective on the {ranks} ranks that it lists"));
        }
        let program = self.program.as_deref().unwrap_or_default();
        let choices = [allowed.clone(), named(program, "perf"), named(&self.command, "perf"), named(file_name, "")];
        let only = |names: Vec<Collective>| names.into_iter().filter(|own| allowed.contains(own)).exactly_one().ok();
        choices.into_iter().find_map(only).ok_or_else(|| {
            let names = PROGRAMS.iter().filter(|known| allowed.contains(&known.1)).map(|known| known.0).join(" or ");
            format!("a run could be of {names}: give it a file of its own, with one of those in its name")
        })
    }
}
