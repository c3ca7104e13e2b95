//! The ways to hold a tensor between its uses, and what each costs. FSDP and ZeRO are among them.

use itertools::Itertools;
use shardwise_layout::{Axes, Layout, Layouts, Shape};
use shardwise_spmd::{Holding, Job, Storage};

use super::Prices;
use super::blueprint::Held;
use super::prices::Cargo;
use crate::pinned::{Counts, extensions};
use crate::recipe::{AxisUse, Zero};

pub(crate) struct Way {
    pub holding: Holding,
    /// What the device waits for.
    pub cost: u64,
    /// The collectives that can run behind the forward and the backward pass: of each microbatch, and of one.
    pub each: [u64; 2],
    pub once: [u64; 2],
    /// Held through the step.
    pub bytes: u64,
}

impl Way {
    /// Its collectives hide behind the two passes' `compute`.
    pub fn price(&self, prices: &Prices, compute: [u64; 2]) -> u64 {
        let waiting = |pass: usize| {
            let usual = prices.behind(self.each[pass], compute[pass]);
            usual + prices.once(prices.behind(self.each[pass] + self.once[pass], compute[pass]) - usual)
        };
        self.cost + waiting(0) + waiting(1)
    }
}

pub(crate) struct Holder<'a> {
    pub shape: &'a Shape,
    pub held: Held,
    pub job: Job,
    pub prices: &'a Prices<'a>,
    pub recipe: Option<&'a [AxisUse]>,
}

impl Holder<'_> {
    /// A tensor can be cut further, while it waits, on any axis along which it is used repeated.
    pub fn ways(&self, used: &Layouts) -> Vec<Way> {
        let spare = used.value.summed().repeated_axes() & self.prices.mesh().live_axes();
        let recipe_axes = |wanted: &dyn Fn(AxisUse) -> bool| {
            self.recipe.map(|uses| spare.iter().filter(|&axis| wanted(uses[axis])).collect::<Axes>())
        };
        if !self.held.is_parameter {
            let spare =
                recipe_axes(&|axis| matches!(axis, AxisUse::Tensor { sequence: true } | AxisUse::Context { .. }))
                    .unwrap_or(spare)
                    - used.value.partial_axes();
            let spare = if self.held.is_kept { spare } else { Axes::NONE };
            // Megatron's sequence parallel always gathers again.
            let always = recipe_axes(&|axis| axis.zero().is_none() && self.job.software.is_megatron())
                .unwrap_or_default()
                & spare;
            let way = |again: Axes| self.activation(self.holding(used, again | always, again | always, false));
            return (spare - always).subsets().map(way).collect();
        }
        let accumulates = self.prices.pacing.microbatches > 1;
        let releasable = |axes: Axes| if self.held.is_kept || accumulates { axes } else { Axes::NONE };
        let at_least = |stage: u8| recipe_axes(&|axis| axis.zero() >= Some(Zero::Stage(stage))).unwrap_or_default();
        let free = recipe_axes(&|axis| axis.zero() == Some(Zero::Free)).unwrap_or(spare);
        let is_whole = at_least(1) != at_least(2);
        let mut ways = Vec::new();
        for state in free.subsets() {
            for again in releasable(state).subsets() {
                let may_be_whole = accumulates && self.held.element.gradient && !state.is_empty();
                let (again, state) = (again | releasable(at_least(3)), state | at_least(1));
                for whole_gradient in [is_whole, is_whole || may_be_whole].into_iter().dedup() {
                    ways.push(self.parameter(self.holding(used, again, state, whole_gradient)));
                }
            }
        }
        ways
    }

    /// The ways to store a parameter with these counts.
    pub fn pinned_ways(&self, used: &Layouts, counts: &Counts) -> Vec<Way> {
        let rests = |state: Layout| {
            [used.value.clone(), state.clone()].into_iter().dedup().map(move |rest| (rest, state.clone()))
        };
        let way = |(rest, state)| {
            self.parameter(Holding { used: used.clone(), storage: Storage { rest, state, whole_gradient: false } })
        };
        extensions(self.shape, &used.value, counts, self.prices.mesh()).into_iter().flat_map(rests).map(way).collect()
    }

    /// Cut along `state` between steps, and along `again`, which are some of those, between the two passes.
    fn holding(&self, used: &Layouts, again: Axes, state: Axes, whole_gradient: bool) -> Holding {
        let spread = if self.held.is_parameter { Shape::spread } else { Shape::spread_freely };
        let rest = spread(self.shape, &used.value.summed(), again, self.prices.mesh());
        let state = spread(self.shape, &rest, state - again, self.prices.mesh());
        Holding { used: used.clone(), storage: Storage { rest, state, whole_gradient } }
    }

    fn activation(&self, holding: Holding) -> Way {
        let (used, rest, width) = (&holding.used.value, &holding.storage.rest, self.held.element.dtype.bytes());
        let there_and_back = || {
            [(used, rest), (rest, used)]
                .map(|(from, to)| self.prices.direct(self.shape, from, to, width, Cargo::Activation))
        };
        let cost = if holding.is_gathered_again() { self.prices.exchange(there_and_back().iter().sum()) } else { 0 };
        let bytes = if self.held.is_kept {
            self.shape.largest_shard(rest, self.prices.mesh()).saturating_mul(width)
        } else {
            0
        };
        Way { holding, cost, each: [0; 2], once: [0; 2], bytes: self.prices.kept_bytes(bytes) }
    }

    pub fn parameter(&self, holding: Holding) -> Way {
        let (Self { shape, prices, .. }, element) = (self, self.held.element);
        let (Storage { rest, state, whole_gradient }, used) = (&holding.storage, holding.used.value.summed());
        let (width, stored_width) = (element.dtype.bytes(), element.stored_dtype().bytes());
        let [used_size, rest_size, state_size] =
            [&used, rest, state].map(|layout| shape.largest_shard(layout, prices.mesh()) as f64);
        let cast = |elements: f64| {
            if width == stored_width {
                0
            } else {
                prices.local(|machine| machine.stream_seconds(elements * (width + stored_width) as f64))
            }
        };
        let stored = state_size * stored_width as f64;
        let gather = prices.direct(shape, rest, &used, width, Cargo::Weight);
        let zero = prices.direct(shape, &used, &holding.used.value, width, Cargo::Activation);

        let accumulates = prices.pacing.microbatches > 1;
        let has_copy = (self.held.is_kept || accumulates) && holding.has_copy_at_rest(element);
        let fetch = prices.direct(shape, state, rest, width, Cargo::Weight);
        let (mut each, mut once) = ([gather, if self.held.is_kept { gather } else { 0 }], [fetch, 0]);
        let mut bytes = stored + if has_copy { rest_size * width as f64 } else { 0.0 };
        let casts = cast(state_size) * (1 + u64::from(self.held.is_kept));
        let mut cost = zero + if has_copy { prices.once(cast(state_size)) } else { casts };
        if element.gradient {
            let (gradient, whole) = (&holding.used.gradient, used_size * stored_width as f64);
            let sum = |from, to| prices.direct(shape, from, to, stored_width, Cargo::WeightGradient);
            let accumulate = |term: f64, total: f64| prices.local(|machine| machine.accumulate_seconds(term, total));
            if !accumulates {
                (cost, each[1]) = (cost + cast(used_size), each[1] + sum(gradient, state));
            } else if *whole_gradient || gradient.cut_axes() == state.cut_axes() {
                (cost, once[1]) = (cost + accumulate(used_size * width as f64, whole), sum(gradient, state));
            } else {
                let piece = state.clone().partial(gradient.partial_axes() - state.cut_axes());
                cost += cast(used_size) + accumulate(stored, stored);
                (each[1], once[1]) = (each[1] + sum(gradient, &piece), sum(&piece, state));
            }
            let moments = stored * self.job.optimizer.moments() as f64;
            cost += prices.once(prices.local(|machine| machine.update_seconds(stored, moments)));
            let is_in_place = gradient.cut_axes() == state.cut_axes() || self.job.software.is_megatron();
            bytes += moments + if *whole_gradient { whole + if is_in_place { 0.0 } else { stored } } else { stored };
        }
        Way { holding, cost, each, once, bytes: (bytes * prices.pacing.once()) as u64 }
    }
}
