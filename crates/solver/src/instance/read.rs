//! Reads a problem file as a stream, and keeps each distinct list once.

use std::collections::hash_map::Entry;
use std::io::{BufRead, BufReader, Read};

use index_vec::IndexVec;
use itertools::izip;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::scanner::{Malformed, Result, Scanner, number, numbers};
use super::unzipped::Unzipped;
use super::{Edge, Instance, List, ListId, Node};

const BUFFER: usize = 1 << 18;

impl Instance {
    /// Reads JSON, gzipped or not.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut source = BufReader::with_capacity(BUFFER, source);
        match source.fill_buf()? {
            [0x1f, 0x8b, ..] => read_text(BufReader::with_capacity(BUFFER, Unzipped::new(source))),
            _ => read_text(source),
        }
    }
}

fn read_text(mut source: impl BufRead) -> Result<Instance> {
    match source.fill_buf()? {
        [] => return Err(Malformed::new("the file is empty")),
        [0xef, 0xbb, 0xbf, ..] => source.consume(3),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err(Malformed::new("the file is UTF-16: save it as UTF-8")),
        _ => {}
    }
    let (mut scanner, mut instance) = (Scanner::new(source), None);
    let read = scanner.object(|scanner, key| match key {
        "problem" => Columns::read(scanner).and_then(Columns::join).map(|read| instance = Some(read)),
        "usage_limit" => Err(Malformed::new("it belongs inside \"problem\"")),
        _ => scanner.skip_note(),
    });
    read.map_err(|error| error.or_at("outside \"problem\""))?;
    if scanner.peek()?.is_some() {
        return Err(Malformed::new("more text follows the problem"));
    }
    instance.ok_or_else(|| Malformed::new("the key \"problem\" is missing"))
}

/// The file's arrays, which may come in any order.
#[derive(Default)]
struct Columns {
    lists: IndexVec<ListId, List>,
    /// By a hash of their text, long enough that two never meet by chance.
    known: FxHashMap<u128, ListId>,
    costs: Option<Vec<ListId>>,
    usages: Option<Vec<ListId>>,
    intervals: Option<Vec<[i64; 2]>>,
    ends: Vec<[usize; 2]>,
    matrices: Vec<ListId>,
    limit: Option<u64>,
}

impl Columns {
    fn read(scanner: &mut Scanner<impl BufRead>) -> Result<Self> {
        let mut own = Self::default();
        scanner.object(|scanner, part| match part {
            "nodes" | "edges" => scanner.object(|scanner, key| own.read_column(scanner, part, key)),
            "usage_limit" => {
                own.limit = scanner.word(|text| if text == b"null" { Ok(None) } else { number(text).map(Some) })?;
                Ok(())
            }
            _ => scanner.skip_note(),
        })?;
        Ok(own)
    }

    fn read_column(&mut self, scanner: &mut Scanner<impl BufRead>, part: &str, key: &str) -> Result<()> {
        match (part, key) {
            ("nodes", "costs") => self.costs = Some(self.read_lists(scanner)?),
            ("nodes", "usages") => self.usages = Some(self.read_lists(scanner)?),
            ("nodes", "intervals") => self.intervals = Some(read_pairs(scanner)?),
            ("edges", "nodes") => self.ends = read_pairs(scanner)?,
            ("edges", "costs") => self.matrices = self.read_lists(scanner)?,
            _ => scanner.skip_note()?,
        }
        Ok(())
    }

    fn read_lists(&mut self, scanner: &mut Scanner<impl BufRead>) -> Result<Vec<ListId>> {
        let mut list = Vec::new();
        scanner.array(|scanner| {
            scanner.flat_list(|text| match self.known.entry(xxh3_128(text)) {
                Entry::Occupied(known) => Ok(*known.get()),
                Entry::Vacant(new) => {
                    list.clear();
                    numbers(text, &mut list)?;
                    Ok(*new.insert(self.lists.push(List::new(&list))))
                }
            })
        })
    }

    /// Checks that the arrays agree with each other.
    fn join(mut self) -> Result<Instance> {
        let costs = self.costs.take().ok_or_else(|| missing("costs", ""))?;
        let (usages, intervals) = match (self.usages.take(), self.intervals.take(), self.limit) {
            (Some(usages), Some(intervals), _) => (usages, intervals),
            (usages, _, None) => (usages.unwrap_or_else(|| costs.clone()), vec![[0, 0]; costs.len()]),
            (None, ..) => return Err(missing("usages", ", which usage_limit needs")),
            (_, None, _) => return Err(missing("intervals", ", which usage_limit needs")),
        };
        same_length(".nodes", ("usages", usages.len()), ("costs", costs.len()))?;
        same_length(".nodes", ("intervals", intervals.len()), ("costs", costs.len()))?;
        same_length(".edges", ("costs", self.matrices.len()), ("nodes", self.ends.len()))?;

        let nodes = izip!(costs, usages, intervals);
        let nodes = nodes.map(|(costs, usages, [start, end])| Node { costs, usages, interval: start..end }).collect();
        let edges = izip!(self.ends, self.matrices).map(|(ends, costs)| Edge { ends, costs }).collect();
        let instance = Instance { lists: self.lists, nodes, edges, limit: self.limit };
        check_nodes(&instance)?;
        check_edges(&instance)?;
        Ok(instance)
    }
}

fn read_pairs<T: TryFrom<i128> + Copy>(scanner: &mut Scanner<impl BufRead>) -> Result<Vec<[T; 2]>> {
    let mut pair = Vec::new();
    scanner.array(|scanner| {
        pair.clear();
        scanner.flat_list(|text| numbers(text, &mut pair))?;
        pair[..].try_into().map_err(|_| Malformed::new(format!("expected 2 numbers but found {}", pair.len())))
    })
}

fn missing(key: &str, why: &str) -> Malformed {
    Malformed::new(format!("the key \"{key}\" is missing{why}")).at(".nodes")
}

fn same_length(place: &str, (name, length): (&str, usize), (other, wanted): (&str, usize)) -> Result<()> {
    let differs = || Malformed::new(format!("\"{name}\" has length {length} but \"{other}\" has length {wanted}"));
    if length == wanted { Ok(()) } else { Err(differs().at(place)) }
}

fn check_nodes(instance: &Instance) -> Result<()> {
    let mut most = 0u128;
    for (index, node) in instance.nodes.iter().enumerate() {
        let (strategies, usages) = (instance.strategies(index), &instance.lists[node.usages]);
        if strategies == 0 {
            return Err(Malformed::new("the node has no strategy").at(&format!(".nodes.costs[{index}]")));
        }
        if usages.len() != strategies {
            let cause = format!("the length is {} but the node's costs have length {strategies}", usages.len());
            return Err(Malformed::new(cause).at(&format!(".nodes.usages[{index}]")));
        }
        let allowed = usages.values().iter().copied().filter(|&usage| Some(usage) <= instance.limit);
        most += u128::from(allowed.max().unwrap_or(0));
    }
    if most > Instance::MOST_USAGE {
        return Err(Malformed::new("the usages add up to more than 2^60: use a larger unit").at(".nodes.usages"));
    }
    Ok(())
}

fn check_edges(instance: &Instance) -> Result<()> {
    let count = instance.nodes.len();
    for (index, Edge { ends, costs }) in instance.edges.iter().enumerate() {
        if let Some(end) = ends.iter().find(|&&end| end >= count) {
            let cause = format!("there is no node {end}: the problem has {count}, numbered from 0");
            return Err(Malformed::new(cause).at(&format!(".edges.nodes[{index}]")));
        }
        let ([a, b], length) = (ends, instance.lists[*costs].len());
        let [rows, columns] = ends.map(|end| instance.strategies(end));
        if length != rows * columns {
            let cause = format!("the length is {length} but nodes {a} and {b} have {rows} by {columns} strategies");
            return Err(Malformed::new(cause).at(&format!(".edges.costs[{index}]")));
        }
    }
    Ok(())
}
