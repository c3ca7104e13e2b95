//! The simulated step in the Trace Event Format, which Perfetto opens.
//!
//! A stage is a process. Its threads are its passes, its device and its links, and memory is a counter.

use itertools::Itertools;
use serde_json::{Map, Value, json};
use shardwise::plan_file::trace::Taken;
use shardwise::{Error, Memory, Plan};

use crate::played::{Event, NO_TIMELINE, Played, direction, kind_name};

/// Past about this many events, the microbatches in the middle are shown as whole passes, and at last not at all.
const MOST_EVENTS: usize = 200_000;

/// The first and the last microbatches.
struct Sample {
    count: usize,
    all: usize,
}

impl Sample {
    /// As many as keep within the limit, if all together have `events`.
    fn new(all: usize, events: usize) -> Self {
        Self { count: (MOST_EVENTS.saturating_mul(all) / events.max(1)).max(2).min(all), all }
    }

    fn has(&self, taken: &Taken) -> bool {
        !(self.count / 2..self.all - self.count.div_ceil(2)).contains(&taken.turn.microbatch)
    }
}

pub fn trace(plan: &Plan) -> Result<String, Error> {
    let played = Played::new(plan).ok_or_else(|| Error::Options(NO_TIMELINE.to_owned()))?;
    let passes = played.turns.iter().map(Vec::len).sum();
    let [shown, detailed] =
        [passes, played.event_count()].map(|events| Sample::new(played.schedule.microbatches, events));

    let (lanes, mut events) = (played.lanes(), Vec::new());
    for (stage, turns) in played.turns.iter().enumerate() {
        let process = stage + 1;
        let title = if played.turns.len() > 1 { format!("stage {stage}") } else { "each device".to_owned() };
        events.push(json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}).to_string());
        // Perfetto takes a thread's number to be unique among all processes.
        let mut threads =
            (played.turns.len() + 1 + stage * (lanes.len() + 1)..).map(|id| Thread { process, id, free: 0 });

        let mut passes = threads.next().expect("numbers do not run out");
        events.push(passes.name("passes"));
        for taken in turns.iter().filter(|taken| shown.has(taken) && taken.end > taken.start) {
            let (kind, turn) = (kind_name(direction(taken)), taken.turn);
            let facts = json!({"microbatch": turn.microbatch, "chunk": turn.chunk});
            events.push(passes.slice(&format!("{kind} {}", turn.microbatch), "pass", [taken.start, taken.end], facts));
        }
        let inside = turns.iter().filter(|taken| detailed.has(taken)).flat_map(|taken| played.in_turn(taken));
        let own = inside.chain(played.outside_turns(stage)).sorted_by(|a, b| a.start.total_cmp(&b.start)).collect_vec();
        for (&lane, mut thread) in lanes.iter().zip(threads) {
            events.push(thread.name(&played.lane_name(lane)));
            events.extend(
                own.iter().filter(|event| event.activity.lane == lane).map(|own| slice(&played, &mut thread, own)),
            );
        }
        let levels = || played.trace.memory(stage, turns);
        let stretches = levels().chunks(levels().count().div_ceil(MOST_EVENTS.div_ceil(10 * played.turns.len())));
        let fullest = stretches.into_iter().filter_map(|own| own.max_by_key(|(_, memory)| memory.total()));
        events.extend(fullest.map(|(seconds, memory)| counter(process, seconds, &memory)));
    }
    let about = json!({"model": plan.model.name, "times": "predicted", "microbatches_in_detail": detailed.count});
    Ok(format!("{{\"traceEvents\": [\n{}\n], \"otherData\": {about}}}\n", events.join(",\n")))
}

fn slice(played: &Played, thread: &mut Thread, event: &Event) -> String {
    let facts = json!({"operator": played.plan.operators[event.operator].name, "what": played.detail(event)});
    thread.slice(&played.name(event), kind_name(event.activity.kind), [event.start, event.end], facts)
}

fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn counter(process: usize, seconds: f64, memory: &Memory) -> String {
    let kinds: Map<_, _> = Memory::KINDS.into_iter().map(String::from).zip(memory.by_kind().map(Value::from)).collect();
    json!({"ph": "C", "name": "bytes", "pid": process, "ts": microseconds(nanoseconds(seconds)), "args": kinds})
        .to_string()
}

struct Thread {
    process: usize,
    id: usize,
    /// When its last slice ends, in nanoseconds.
    free: u64,
}

impl Thread {
    fn name(&self, name: &str) -> String {
        json!({"ph": "M", "name": "thread_name", "pid": self.process, "tid": self.id, "args": {"name": name}})
            .to_string()
    }

    /// Slices of one thread may not overlap. So one that is due before the last has ended follows it, and each ends a
    /// nanosecond early, which leaves room for a reader's rounding.
    fn slice(&mut self, name: &str, category: &str, times: [f64; 2], facts: Value) -> String {
        let [due, end] = times.map(nanoseconds);
        let start = due.max(self.free);
        let is_rounding = start - due <= 2;
        self.free = if is_rounding { end.max(start) } else { start.saturating_add(end.saturating_sub(due)) };
        let (ts, dur) = (microseconds(start), microseconds((self.free - start).saturating_sub(1)));
        let (pid, tid) = (self.process, self.id);
        json!({"ph": "X", "name": name, "cat": category, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": facts})
            .to_string()
    }
}
