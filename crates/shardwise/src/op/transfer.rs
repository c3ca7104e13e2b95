//! A tensor on its way from a producer to a consumer, perhaps reshaped in between.
//!
//! Counts do not say which device has which shard, so the consumer's shards are placed where the least must move. Cuts
//! that both make stay. Then the tensor is sliced along repeats, one all-to-all turns old cuts into new ones, and one
//! all-gather undoes the rest.

use itertools::{Itertools, izip};
use num_integer::Integer;
use shardwise_graph::{Dimension, FactorId, FactorKind, Operand, Rule};
use shardwise_layout::{Axes, Collective, Layout, Layouts, Move, PartId, Shape, Strategy};

use super::placed::{Draft, Finished, Leg, Placed};
use super::{Operator, Refusal};

/// Some of the cut of one dimension.
#[derive(Clone, Copy, PartialEq)]
struct Seat {
    dimension: usize,
    /// `None` when its pieces straddle the factors that both shapes have.
    factor: Option<FactorId>,
}

/// When an axis takes up its place in the consumer's layout.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Stays,
    Early,
    /// After the all-gather.
    Late,
}

#[derive(Clone, Copy)]
struct Role {
    from: Option<Seat>,
    /// With the seat's place among the consumer's.
    to: Option<(usize, Turn)>,
}

/// Spreads each dimension's count over its factors from the outermost on, so that the pieces are unbroken stretches.
fn seats(rule: &Rule, operand: &Operand, other: &Operand, counts: &[u64]) -> Vec<(u64, Seat)> {
    let mut seats = Vec::new();
    for (dimension, factors, mut left) in izip!(0.., &operand.dimensions, counts.iter().copied()) {
        let is_intact = factors.len() == 1 && other.dimensions.contains(factors);
        for &factor in factors.iter().take_while(|&&factor| rule.factors[factor].kind == FactorKind::Parallel) {
            let size = rule.factors[factor].size;
            let share = if is_intact { left } else { left.gcd(&size) };
            seats.push((share, Seat { dimension, factor: Some(factor) }));
            left /= share;
            if share < size {
                break;
            }
        }
        seats.extend(factors.first().map(|_| (left, Seat { dimension, factor: None })));
    }
    seats.retain(|&(count, _)| count > 1);
    seats
}

impl Operator {
    /// The output's counts when the cuts that a reshape cannot keep are undone.
    pub(super) fn surviving_counts(&self, counts: &[Vec<u64>]) -> Vec<Vec<u64>> {
        let rule = &self.node.refined.rule;
        let seats = seats(rule, &rule.inputs[0], &rule.outputs[0], counts.first().map_or(&[], Vec::as_slice));
        let count = |factors: &Dimension| {
            let within = seats.iter().filter(|(_, seat)| seat.factor.is_some_and(|factor| factors.contains(&factor)));
            within.fold(1, |product: u64, &(count, _)| product.saturating_mul(count))
        };
        vec![rule.outputs[0].dimensions.iter().map(count).collect()]
    }

    pub(super) fn transfer(
        &self,
        counts: &[Vec<u64>],
        out_counts: &[Vec<u64>],
        devices: u64,
    ) -> Result<Placed, Refusal> {
        let rule = &self.node.refined.rule;
        self.node.refined.check_counts(counts, out_counts, devices)?;
        let (input, output) = (&rule.inputs[0], &rule.outputs[0]);
        let (from, mut to) = (seats(rule, input, output, &counts[0]), seats(rule, output, input, &out_counts[0]));
        let repeats = (devices / from.iter().map(|(count, _)| count).product::<u64>(), None);
        let axes = [repeats].into_iter().chain(from.iter().map(|&(count, seat)| (count, Some(seat))));
        let mut draft =
            Draft(axes.filter(|&(size, _)| size > 1).map(|(size, from)| (size, Role { from, to: None })).collect());

        let mut seat = |draft: &mut Draft<Role>, turn, fits: &dyn Fn(Option<Seat>, Option<FactorId>) -> bool| {
            for (place, (left, seat)) in to.iter_mut().enumerate() {
                let take = |role: &Role| role.to.is_none() && fits(role.from, seat.factor);
                *left = draft.claim(*left, |role| take(role).then_some(Role { to: Some((place, turn)), ..*role }));
            }
        };
        seat(&mut draft, Turn::Stays, &|from, factor| {
            factor.is_some() && from.is_some_and(|from| from.factor == factor)
        });
        // A cut can move early only between dimensions whose pieces are made of whole factors.
        let leaving =
            draft.roles().filter(|(_, role)| role.to.is_none()).filter_map(|(_, role)| role.from).collect_vec();
        let is_clean = |dimension| !leaving.contains(&Seat { dimension, factor: None });
        let dimension_of =
            |factor| input.dimensions.iter().position(|own| own.contains(&factor)).expect("it is shared");
        let is_open = |factor: Option<FactorId>| {
            factor.is_some_and(|own| is_clean(dimension_of(own))) && leaving.iter().all(|seat| seat.factor != factor)
        };
        seat(&mut draft, Turn::Early, &|from, factor| {
            is_open(factor) && from.is_some_and(|from| is_clean(from.dimension))
        });
        seat(&mut draft, Turn::Early, &|from, factor| is_open(factor) && from.is_none());
        seat(&mut draft, Turn::Late, &|_, _| true);

        let mesh = draft.mesh();
        let shapes = [&self.inputs[0].ty, &self.outputs[0]].map(|ty| Shape::plain(ty.shape.iter().copied()));
        // Cuts along each axis, in order, the dimension that goes with it.
        let layout = |shape: &Shape, cuts: Vec<(usize, usize)>| {
            let part = |dimension| shape.parts_of(dimension).start;
            cuts.into_iter()
                .fold(Layout::repeated(&mesh), |layout, (axis, dimension)| layout.cut(part(dimension), [axis]))
        };
        let on_input = |dimension: &dyn Fn(&Role) -> Option<usize>| {
            layout(&shapes[0], draft.roles().filter_map(|(axis, role)| Some((axis, dimension(role)?))).collect())
        };
        let old = |role: &Role| role.from.map(|seat| seat.dimension);
        let new = |role: &Role| {
            role.to.filter(|&(_, turn)| turn != Turn::Late).and_then(|(at, _)| to[at].1.factor).map(dimension_of)
        };
        let ordered = draft.roles().filter_map(|(axis, role)| Some((role.to?, axis))).sorted();
        let last = layout(&shapes[1], ordered.map(|((place, _), axis)| (axis, to[place].1.dimension)).collect());

        let first = on_input(&old);
        let steps =
            [on_input(&|role| old(role).or(new(role))), on_input(&|role| new(role).or(old(role))), on_input(&new)];
        let sizes = [&first].into_iter().chain(&steps).map(|own| shapes[0].largest_shard(own, &mesh));
        let sizes = sizes.chain([shapes[1].largest_shard(&last, &mesh)]).tuple_windows();
        let axes = |wanted: fn(bool, Option<Turn>) -> bool| -> Axes {
            draft.0.iter().positions(|(_, role)| wanted(role.from.is_some(), role.to.map(|(_, turn)| turn))).collect()
        };
        let moves = [
            (Move::Slice, axes(|cuts, turn| !cuts && turn == Some(Turn::Early))),
            (Move::Exchange(Collective::AllToAll), axes(|cuts, turn| cuts && turn == Some(Turn::Early))),
            (Move::Exchange(Collective::AllGather), axes(|cuts, turn| cuts && matches!(turn, None | Some(Turn::Late)))),
            (Move::Slice, axes(|_, turn| turn == Some(Turn::Late))),
        ];
        let legs = izip!(moves, sizes).map(|((kind, axes), (before, after))| Leg { kind, axes, before, after });
        let legs = legs.filter(|leg| !leg.axes.is_empty()).collect();

        let staying = draft.roles().filter(|(_, role)| matches!(role.to, Some((_, Turn::Stays))));
        let cuts = staying.filter_map(|(axis, role)| Some((axis, role.from?.factor? as PartId)));
        let strategy =
            Strategy(cuts.fold(Layout::repeated(&mesh), |layout, (axis, factor)| layout.cut(factor, [axis])));
        let [input, shape] = shapes;
        let inputs = vec![(input, Layouts { value: first.clone(), gradient: first })];
        Ok(Placed { mesh, strategy, inputs, outputs: vec![Finished { shape, layout: last, legs }], keeps_own: false })
    }
}
