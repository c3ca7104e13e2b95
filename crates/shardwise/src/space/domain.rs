//! The choices of one kind of variable: a row for each strategy or layout, and in it the worthwhile ways to hold things.

use std::ops::Range;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_cost::{Shard, workspace_bytes};
use shardwise_graph::Kept;
use shardwise_layout::{Layout, Layouts, Mesh, Placement, Strategy};
use shardwise_solver::Choice;
use shardwise_spmd::{Element, Flow, Holding, Node, tables};
use smallvec::SmallVec;

use super::Prices;
use super::blueprint::{Cuttable, Held, Kind, OperatorKind, Side, TensorKind};
use super::narrowing::{Allowed, narrow};
use super::storage::{Holder, Way};
use crate::pinned::TensorPin;
use crate::recipe::AxisUse;

#[derive(Default)]
pub(super) struct Domain {
    /// An operator's strategies, or the layouts of a tensor's gradient, which imply its value's.
    rows: Vec<Layout>,
    pub choices: Vec<Choice>,
    /// Indices into `ways`, and each choice's run of them. A row's choices share a run, each with one more pick, which
    /// takes the place of an earlier one.
    picks: Vec<u32>,
    runs: Vec<Range<usize>>,
    /// With the input that each is for.
    ways: Vec<(usize, Way)>,
    /// For each row, the least of its bytes that are activations.
    kept: Vec<u64>,
}

/// A row with some of its tensors held, each in its fastest way.
#[derive(Default)]
struct Offer {
    cost: u64,
    bytes: u128,
    /// The least of its bytes that are activations.
    kept: u64,
    picks: SmallVec<[u32; 4]>,
    /// What each change to a leaner way costs, and the bytes that it frees.
    economies: SmallVec<[Pick; 8]>,
}

#[derive(Clone, Copy)]
struct Pick {
    way: u32,
    cost: u64,
    bytes: u64,
}

impl Domain {
    pub fn new(kind: &Kind, flow: &Flow, prices: &Prices, recipe: Option<&[AxisUse]>, allowed: &Allowed) -> Self {
        let mut domain = Self::default();
        match kind {
            Kind::Operator(kind) if kind.is_lookup => {
                let Strategy(row) = tables::strategy(&flow.nodes[kind.node], prices.mesh());
                domain.add_row(row, Offer::default(), 0);
            }
            Kind::Operator(kind) => domain.add_strategies(kind, flow, prices, recipe, allowed),
            Kind::Tensor(kind) => domain.add_layouts(kind, flow, prices, recipe, allowed),
        }
        domain
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn least(&self, measure: impl Fn(&Choice) -> u64) -> u64 {
        self.choices.iter().map(measure).min().unwrap_or(u64::MAX)
    }

    pub fn least_kept(&self) -> u64 {
        self.kept.iter().copied().min().unwrap_or(0)
    }

    /// Each row's layouts at one end of a link.
    pub fn layouts(&self, flow: &Flow, side: Side) -> impl Iterator<Item = Layouts> {
        let of_row = move |row: &Layout| match side {
            Side::Input(node, input) => flow.nodes[node].refined.input(input, &Strategy(row.clone())),
            Side::Output(node, output) => flow.nodes[node].refined.output(output, &Strategy(row.clone())),
            Side::Tensor => Layouts { value: row.summed(), gradient: row.clone() },
        };
        self.rows.iter().map(of_row)
    }

    pub fn strategy(&self, choice: usize) -> Strategy {
        Strategy(self.rows[self.choices[choice].row as usize].clone())
    }

    /// What a choice holds, with the input that each is.
    pub fn holdings(&self, choice: usize) -> impl Iterator<Item = (usize, &Holding)> {
        let mut held = SmallVec::<[(usize, &Holding); 4]>::new();
        for (input, way) in self.picks[self.runs[choice].clone()].iter().map(|&way| &self.ways[way as usize]) {
            match held.binary_search_by_key(input, |own| own.0) {
                Ok(earlier) => held[earlier].1 = &way.holding,
                Err(_) => held.push((*input, &way.holding)),
            }
        }
        held.into_iter()
    }

    fn add_strategies(
        &mut self,
        kind: &OperatorKind,
        flow: &Flow,
        prices: &Prices,
        recipe: Option<&[AxisUse]>,
        allowed: &Allowed,
    ) {
        let node = &flow.nodes[kind.node];
        let refined = &node.refined;
        let weights = |input: usize, held: Held| {
            if held.is_parameter { refined.inputs[input].shape.elements() as f64 } else { 0.0 }
        };
        let all_weights: f64 = kind.held.iter().map(|&(input, held)| weights(input, held)).sum();
        let parameters = kind.held.iter().filter(|(_, held)| held.is_parameter).map(|&(input, _)| input).collect_vec();
        let mut known = FxHashMap::<(usize, Layouts), Range<usize>>::default();

        let options = |axis: usize| match recipe {
            _ if kind.pin.is_some() => placements(&kind.factors, kind.passes_sums),
            Some(uses) => uses[axis].for_operator(&kind.factors, !refined.rule.scores.is_empty()),
            None => narrow(placements(&kind.factors, kind.passes_sums), &allowed[axis]),
        };
        for row in Layout::combinations(prices.mesh(), options) {
            let strategy = Strategy(row);
            if kind.pin.as_ref().is_some_and(|counts| refined.cut_counts(&strategy, prices.mesh()) != *counts) {
                continue;
            }
            let shard = Shard::new(node, &strategy, prices.mesh());
            let (cost, compute) = prices.operator(node, &strategy, &shard);
            let own = node.kept().filter(|kept| !matches!(kept, Kept::Input(_)));
            let kept = prices.kept_bytes(own.map(|kept| shard.kept_bytes(kept)).fold(0, u64::saturating_add));
            let mut offer = Offer { cost, bytes: kept.into(), kept, ..Offer::default() };
            for &(input, held) in &kind.held {
                let holder = Holder { shape: &refined.inputs[input].shape, held, job: flow.job, prices, recipe };
                let ways = known.entry((input, refined.input(input, &strategy)));
                let ways = ways.or_insert_with_key(|(_, used)| self.add_ways(input, holder.ways(used))).clone();
                let share = weights(input, held) / all_weights.max(1.0);
                self.hold(&mut offer, held, ways, prices, compute.map(|own| (own as f64 * share) as u64));
            }
            let is_parameter = |input| parameters.binary_search(&input).is_ok();
            self.add_row(strategy.0.clone(), offer, scratch(node, &strategy, &shard, prices.mesh(), is_parameter));
        }
    }

    fn add_layouts(
        &mut self,
        kind: &TensorKind,
        flow: &Flow,
        prices: &Prices,
        recipe: Option<&[AxisUse]>,
        allowed: &Allowed,
    ) {
        let holder = Holder { shape: &kind.shape, held: kind.held, job: flow.job, prices, recipe };
        let element = kind.held.element;
        let options = |axis: usize| {
            let parts = match recipe.filter(|_| kind.pin.is_none()) {
                Some(uses) => uses[axis].for_tensor(&kind.parts, kind.held.is_parameter),
                None => kind.parts.clone(),
            };
            let options = placements(&parts, element.gradient && kind.terms > 0);
            if kind.pin.is_some() { options } else { narrow(options, &allowed[axis]) }
        };
        for row in Layout::combinations(prices.mesh(), options) {
            let size = kind.shape.largest_shard(&row, prices.mesh()).saturating_mul(element.dtype.bytes());
            let sums = (kind.terms + usize::from(kind.is_output)).saturating_sub(1) as u64;
            let mut offer = Offer {
                cost: if element.gradient {
                    sums * prices.local(|machine| machine.add_seconds(size as f64))
                } else {
                    0
                },
                bytes: if kind.is_output && flow.job.inference { size.into() } else { 0 },
                ..Offer::default()
            };
            let used = Layouts { value: row.summed(), gradient: row.clone() };
            let ways = match &kind.pin {
                Some(TensorPin::Used(counts)) if kind.shape.cut_counts(&row, prices.mesh()) != *counts => continue,
                Some(TensorPin::Stored(counts)) => holder.pinned_ways(&used, counts),
                _ => holder.ways(&used),
            };
            if ways.is_empty() {
                continue;
            }
            let ways = self.add_ways(0, ways);
            // A shared parameter is needed early and its gradient is finished late, so nothing hides its collectives.
            self.hold(&mut offer, kind.held, ways, prices, [0, 0]);
            self.add_row(row, offer, in_use(size, element, kind.held.is_parameter));
        }
    }

    fn add_ways(&mut self, input: usize, ways: Vec<Way>) -> Range<usize> {
        let first = self.ways.len();
        self.ways.extend(ways.into_iter().map(|way| (input, way)));
        first..self.ways.len()
    }

    /// Adds one more tensor, whose collectives hide behind `compute`.
    fn hold(&self, offer: &mut Offer, held: Held, ways: Range<usize>, prices: &Prices, compute: [u64; 2]) {
        let pick = |index: usize| {
            let way = &self.ways[index].1;
            Pick { way: index as u32, cost: way.price(prices, compute), bytes: way.bytes }
        };
        let hull = worthwhile(ways.map(pick));
        let (fastest, leanest) = (hull[0], hull[hull.len() - 1]);
        offer.cost += fastest.cost;
        offer.bytes += u128::from(fastest.bytes);
        offer.kept = offer.kept.saturating_add(if held.is_parameter { 0 } else { leanest.bytes });
        offer.picks.push(fastest.way);
        offer.economies.extend(hull.iter().tuple_windows().map(|(faster, leaner)| leaner.after(faster)));
    }

    /// Its choices make the economies one by one, from the one that frees a byte most cheaply.
    fn add_row(&mut self, layout: Layout, offer: Offer, scratch: u64) {
        let Offer { mut cost, mut bytes, kept, picks, mut economies } = offer;
        let (row, first) = (self.rows.len() as u32, self.picks.len());
        economies.sort_by(|a, b| a.price().total_cmp(&b.price()));
        self.picks.extend(picks);
        for economy in [None].into_iter().chain(economies.into_iter().map(Some)) {
            if let Some(economy) = economy {
                (cost, bytes) = (cost + economy.cost, bytes - u128::from(economy.bytes));
                self.picks.push(economy.way);
            }
            self.choices.push(Choice { row, cost, bytes: bytes.try_into().unwrap_or(u64::MAX), scratch });
            self.runs.push(first..self.picks.len());
        }
        self.kept.push(kept);
        self.rows.push(layout);
    }
}

impl Pick {
    /// The economy of changing to this from a faster one.
    fn after(&self, faster: &Self) -> Self {
        Self { way: self.way, cost: self.cost - faster.cost, bytes: faster.bytes - self.bytes }
    }

    fn price(&self) -> f64 {
        self.cost as f64 / self.bytes as f64
    }
}

fn placements(cuttable: &[Cuttable], partial: bool) -> Vec<Placement> {
    let cuts = cuttable.iter().map(|own| Placement::cut(own.id));
    [Placement::Repeated].into_iter().chain(cuts).chain(partial.then_some(Placement::Partial)).collect()
}

/// What an operator works on at once.
pub(crate) fn scratch(
    node: &Node,
    strategy: &Strategy,
    shard: &Shard,
    mesh: &Mesh,
    is_parameter: impl Fn(usize) -> bool,
) -> u64 {
    let inputs = node.inputs.iter().enumerate().map(|(at, &own)| in_use(shard.input_bytes[at], own, is_parameter(at)));
    let outputs = node.outputs.iter().zip(&shard.output_bytes).map(|(&element, &bytes)| in_use(bytes, element, false));
    inputs.chain(outputs).fold(workspace_bytes(node, strategy, mesh), u64::saturating_add)
}

/// A tensor in use and its gradient, which for a parameter is then widened to the stored type.
fn in_use(bytes: u64, element: Element, is_parameter: bool) -> u64 {
    let widening = if is_parameter { element.stored_dtype().bytes() / element.dtype.bytes() } else { 1 };
    bytes.saturating_mul(1 + u64::from(element.gradient) * widening)
}

/// The picks that are the best at some price of memory: their lower convex hull, fastest first.
fn worthwhile(picks: impl Iterator<Item = Pick>) -> SmallVec<[Pick; 8]> {
    let mut picks: SmallVec<[Pick; 32]> = picks.collect();
    picks.sort_unstable_by_key(|pick| (pick.cost, pick.bytes, pick.way));
    let mut hull = SmallVec::<[Pick; 8]>::new();
    for pick in picks {
        if hull.last().is_some_and(|last| last.bytes <= pick.bytes) {
            continue;
        }
        while let [.., a, b] = hull.as_slice()
            && b.after(a).price() > pick.after(b).price()
        {
            hull.pop();
        }
        hull.push(pick);
    }
    hull
}
