//! A graph as a chain of segments, with few tensors between them. Stages end, and recomputation changes, only there.

use std::ops::Range;

use itertools::Itertools;
use shardwise_graph::OperatorId;
use shardwise_spmd::Flow;

/// A stretch of more operators is cut again, without regard to the tensors that outlast half of it.
const LONG: usize = 40;
/// Segments are joined until there are no more.
const MOST: usize = 512;

pub(crate) struct Segments {
    planned: Vec<OperatorId>,
    /// For each planned operator, the place of the last that reads its results.
    last_uses: Vec<usize>,
    /// Places in `planned`, from 0 to its length.
    bounds: Vec<usize>,
    /// The runs of segments that are one numbered module, such as a layer. Without such names, each segment is one.
    pub layers: Vec<Range<usize>>,
}

impl Segments {
    pub fn new(flow: &Flow) -> Self {
        let planned = flow.planned().collect_vec();
        let last_use = |(place, &operator): (usize, &OperatorId)| {
            let roots = flow.graph.operators[operator].outputs.iter().filter_map(|&output| flow.roots[output].as_ref());
            let last = roots.filter_map(|root| root.uses.last()).map(|used| used.operator).max();
            last.map_or(place, |last| planned.partition_point(|&own| own < last))
        };
        let last_uses = planned.iter().enumerate().map(last_use).collect_vec();
        let mut bounds = vec![0];
        cut(&last_uses, 0..planned.len(), planned.len(), &mut bounds);
        let step = bounds.len().div_ceil(MOST);
        let bounds = bounds.into_iter().step_by(step).chain([planned.len()]).collect();
        let mut segments = Self { planned, last_uses, bounds, layers: Vec::new() };
        let name = |&segment: &usize| {
            segments.operators(segment).iter().find_map(|&own| layer(&flow.graph.operators[own].scope))
        };
        let runs = (0..segments.len()).chunk_by(name);
        let runs = runs.into_iter().filter_map(|(name, run)| name.and(run.minmax().into_option()));
        let layers = runs.map(|(first, last)| first..last + 1).collect_vec();
        segments.layers = if layers.is_empty() { (0..segments.len()).map(|at| at..at + 1).collect() } else { layers };
        segments
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// How many operators they have.
    pub fn planned(&self) -> usize {
        self.planned.len()
    }

    pub fn operators(&self, segment: usize) -> &[OperatorId] {
        &self.planned[self.bounds[segment]..self.bounds[segment + 1]]
    }

    /// Those of a segment's operators whose results no segment from `end` on reads.
    pub fn inner(&self, segment: usize, end: usize) -> impl Iterator<Item = OperatorId> + '_ {
        let places = self.bounds[segment]..self.bounds[segment + 1];
        places.filter(move |&place| self.last_uses[place] < self.bounds[end]).map(|place| self.planned[place])
    }

    /// The segments of the layer that this one is in.
    pub fn layer_of(&self, segment: usize) -> Option<Range<usize>> {
        let after = self.layers.partition_point(|layer| layer.end <= segment);
        self.layers.get(after).filter(|layer| layer.contains(&segment)).cloned()
    }

    /// The first operators of chunks that begin at these segments.
    pub fn starts(&self, firsts: impl IntoIterator<Item = usize>) -> Vec<OperatorId> {
        firsts.into_iter().map(|segment| self.operators(segment)[0]).collect()
    }

    /// Chunks of as many layers each, as people write them. Those at the ends have the lookup and the loss, so they are
    /// the first to go short. With fewer layers than chunks, segments are dealt.
    pub fn even(&self, chunks: usize) -> Vec<OperatorId> {
        let units = match self.layers.len() >= chunks {
            true => self.layers.iter().map(|layer| layer.start).collect_vec(),
            false => (0..self.len()).collect(),
        };
        let (each, spare) = (units.len() / chunks, units.len() % chunks);
        let longer = (chunks - spare) / 2..(chunks + spare) / 2;
        let before = |chunk: usize| chunk * each + chunk.clamp(longer.start, longer.end) - longer.start;
        self.starts((1..chunks).map(|chunk| units[before(chunk)]))
    }
}

/// Adds the places inside `range` that at most one operator's results cross, of those that last less than `longest`.
fn cut(last_uses: &[usize], range: Range<usize>, longest: usize, bounds: &mut Vec<usize>) {
    let mut changes = vec![0isize; range.len() + 1];
    for place in range.start.saturating_sub(1)..range.end {
        let end = last_uses[place].min(range.end - 1);
        if place < end && end - place < longest {
            changes[place + 1 - range.start] += 1;
            changes[end + 1 - range.start] -= 1;
        }
    }
    let crossing = changes[..range.len()].iter().scan(0, |sum, change| {
        *sum += change;
        Some(*sum)
    });
    let narrow = range.clone().zip(crossing).skip(1).filter(|&(_, count)| count <= 1).map(|(place, _)| place);
    for (start, end) in [range.start].into_iter().chain(narrow).chain([range.end]).tuple_windows() {
        if end - start > LONG && longest > LONG / 2 {
            cut(last_uses, start..end, longest.min(end - start) / 2, bounds);
        }
        bounds.extend((end < range.end).then_some(end));
    }
}

/// A module's path up to its first number.
pub(crate) fn layer(scope: &str) -> Option<&str> {
    let ends = scope.match_indices('.').map(|(end, _)| end).chain([scope.len()]);
    ends.map(|end| &scope[..end]).find(|path| path.rsplit('.').next().is_some_and(|word| word.parse::<u64>().is_ok()))
}
