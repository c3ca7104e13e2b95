//! The strategies that MindSpore accepts for an operator, and the devices on which it lays them.
//!
//! It orders an operator's dimensions in a device matrix, with the repeats last. On a mesh whose axes all have size 2,
//! each dimension of that matrix is a run of axes.

use std::cmp::Reverse;
use std::sync::OnceLock;

use itertools::Itertools;
use shardwise_graph::{Dimension, FactorId, FactorKind, Rule};
use shardwise_import::mindir::Family;
use shardwise_layout::{Layout, Mesh, PartId, RefinedRule, Shape, Strategy};
use smallvec::SmallVec;

/// MindSpore's tensors have no more dimensions.
const MOST_SLOTS: usize = 8;

/// A strategy: how often each dimension of the device matrix is halved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Row {
    halvings: [u8; MOST_SLOTS],
    /// Partial sums are scattered along the output's first dimension, and not all-reduced.
    pub scatters: bool,
}

/// A dimension of the device matrix.
struct Slot {
    factors: Dimension,
    /// How often it can be halved evenly.
    room: u8,
    is_summed: bool,
}

pub(super) struct Grid {
    family: Family,
    slots: SmallVec<[Slot; 5]>,
    axes: u8,
    /// How often the output's first dimension can be halved by scattering, and the slot that cuts it too.
    scatter_room: u8,
    scattered_slot: Option<usize>,
    /// A lookup may cut its table's rows together with the first dimension of its ids only if they have two.
    has_matrix_of_ids: bool,
    /// One dimension takes all the devices, or none is cut.
    is_all_or_nothing: bool,
    is_scalar: bool,
    all: OnceLock<Vec<Row>>,
}

impl Grid {
    /// Only a pin cuts an image, since that needs halos or changes what a batch norm computes.
    pub fn new(refined: &RefinedRule, family: Family, mesh: &Mesh, is_pinned: bool) -> Self {
        let rule = &refined.rule;
        let first = |operand: &shardwise_graph::Operand| operand.dimensions.first().cloned().unwrap_or_default();
        let may_cut = |factor: FactorId| match (rule.factors[factor].kind, family) {
            (FactorKind::Parallel, _) | (FactorKind::Normalised, Family::Reduction) => true,
            (FactorKind::Summed, Family::Reduction | Family::Product { .. } | Family::Convolution) => true,
            (FactorKind::LookedUp, Family::Lookup) => {
                rule.inputs[0].dimensions.len() <= 2 && first(&rule.inputs[0]).contains(&factor)
            }
            (FactorKind::Normalised, Family::BatchNorm) => is_pinned || first(&rule.inputs[0]).contains(&factor),
            (FactorKind::Windowed, _) => is_pinned,
            _ => false,
        };
        let all = || rule.inputs.iter().chain(&rule.outputs).flat_map(|operand| &operand.dimensions);
        let slot = |factors: Dimension| {
            // MindSpore cuts whole dimensions, so it cannot cut one that is only a piece of another operand's.
            let is_whole = all().all(|other| *other == factors || !other.iter().any(|own| factors.contains(own)));
            let sizes = factors.iter().take_while(|&&factor| may_cut(factor)).map(|&factor| rule.factors[factor].size);
            let (room, kind) = (twos(sizes), rule.factors[*factors.first()?].kind);
            let is_summed = matches!(kind, FactorKind::Summed | FactorKind::LookedUp);
            (is_whole && room > 0).then_some(Slot { factors, room, is_summed })
        };
        let slots: SmallVec<[Slot; 5]> = order(refined, family).into_iter().filter_map(slot).take(MOST_SLOTS).collect();
        let rows = rule.outputs.first().map(first).unwrap_or_default();
        let picks_rows = || first(&rule.inputs[0]).iter().all(|&own| rule.factors[own].kind != FactorKind::Parallel);
        let may_scatter = matches!(family, Family::Product { scatters: true } | Family::Lookup);
        Self {
            family,
            axes: mesh.live_axes().len() as u8,
            scatter_room: if may_scatter { twos(rows.iter().map(|&factor| rule.factors[factor].size)) } else { 0 },
            scattered_slot: slots.iter().position(|slot| slot.factors == rows),
            has_matrix_of_ids: rule.inputs.get(1).is_some_and(|ids| ids.dimensions.len() == 2),
            is_all_or_nothing: family == Family::Lookup && !picks_rows(),
            is_scalar: rule.inputs.iter().chain(&rule.outputs).all(|own| own.dimensions.is_empty()),
            all: OnceLock::new(),
            slots,
        }
    }

    pub fn all(&self) -> &[Row] {
        self.all.get_or_init(|| {
            let rows = (0..self.slots.len()).fold(vec![Row::default()], |rows, slot| {
                let further = |row: Row| (0..=self.free(row, slot)).map(move |count| row.with(slot, count));
                rows.into_iter().flat_map(further).collect()
            });
            self.accepted(rows)
        })
    }

    /// All the devices on one dimension, and what it has no room for on the next ones. And no cut at all.
    pub fn extremes(&self) -> Vec<Row> {
        let slots = self.slots.len();
        let from = |first| {
            (first..slots).chain(0..first).fold(Row::default(), |row, slot| row.with(slot, self.free(row, slot)))
        };
        self.accepted((0..slots).map(from).chain([Row::default()]))
    }

    /// The row itself, and those in which up to `count` halvings have moved between two dimensions or the repeats.
    pub fn around(&self, row: Row, count: u8) -> Vec<Row> {
        let places = || (0..self.slots.len()).map(Some).chain([None]);
        let moved = places().cartesian_product(places()).map(|(from, to)| {
            let rest = from.map_or(row, |slot| row.with(slot, row.halvings[slot].saturating_sub(count)));
            to.map_or(rest, |slot| rest.with(slot, rest.halvings[slot] + count.min(self.free(rest, slot))))
        });
        self.accepted([row].into_iter().chain(moved))
    }

    /// Those in which each group of devices cuts one of its factors as far as there is room, or repeats the work.
    pub fn following(&self, groups: &[(u64, Vec<Option<PartId>>)]) -> Vec<Row> {
        let rows = groups.iter().fold(vec![Row::default()], |rows, (devices, factors)| {
            let cut = |(row, factor): (Row, &Option<PartId>)| {
                let slot = factor.and_then(|own| self.slots.iter().position(|slot| slot.factors.contains(&own.into())));
                slot.map_or(row, |slot| row.with(slot, row.halvings[slot] + twos([*devices]).min(self.free(row, slot))))
            };
            rows.into_iter().cartesian_product(factors).map(cut).collect()
        });
        Some(self.accepted(rows)).filter(|rows| !rows.is_empty()).unwrap_or_else(|| self.extremes())
    }

    /// The row with these counts for the inputs and, if they are given, for the first output.
    pub fn row_of(
        &self,
        refined: &RefinedRule,
        counts: &[Vec<u64>],
        output: Option<&[u64]>,
        mesh: &Mesh,
    ) -> Option<Row> {
        let pieces = refined.factor_pieces(counts, mesh.devices()).ok()?;
        let mut plain = Row::default();
        for (at, slot) in self.slots.iter().enumerate() {
            plain = plain.with(at, twos(slot.factors.iter().map(|&factor| pieces[factor])).min(self.free(plain, at)));
        }
        let strategy = self.strategy(plain, refined, mesh);
        let is_wanted = |row: &Row| match output {
            Some(output) => refined.outputs[0].shape.cut_counts(&row.finished(refined, 0, &strategy), mesh) == output,
            None => row.scatters == self.scatters_unasked(plain),
        };
        self.accepted([plain]).into_iter().find(is_wanted).filter(|_| refined.cut_counts(&strategy, mesh) == counts)
    }

    /// Whether its strategy needs one for the output too.
    pub fn needs_output_strategy(&self, row: Row) -> bool {
        row.scatters != self.scatters_unasked(row)
    }

    pub fn strategy(&self, row: Row, refined: &RefinedRule, mesh: &Mesh) -> Strategy {
        let repeats_first = self.family == Family::Lookup && self.summed(row) > 0;
        let mut axes = usize::from(if repeats_first { self.axes - row.total() } else { 0 })..;
        let cut = |layout, (slot, count): (&Slot, u8)| {
            let parts = slot.factors.iter().map(|&factor| (factor as PartId, refined.rule.factors[factor].size));
            halve(layout, parts, axes.by_ref().take(count.into()))
        };
        Strategy(self.slots.iter().zip(row.halvings).fold(Layout::repeated(mesh), cut))
    }

    fn free(&self, row: Row, slot: usize) -> u8 {
        (self.slots[slot].room - row.halvings[slot]).min(self.axes - row.total())
    }

    fn summed(&self, row: Row) -> u8 {
        self.slots.iter().zip(row.halvings).filter(|(slot, _)| slot.is_summed).map(|(_, count)| count).sum()
    }

    /// How often the ids of a lookup are halved.
    fn ids(&self, row: Row) -> u8 {
        self.slots.iter().zip(row.halvings).take_while(|(slot, _)| !slot.is_summed).map(|(_, count)| count).sum()
    }

    /// MindSpore cannot compile a lookup that scatters while its ids are cut.
    fn can_scatter(&self, row: Row) -> bool {
        let (summed, cut) = (self.summed(row), self.scattered_slot.map_or(0, |slot| row.halvings[slot]));
        summed > 0 && summed + cut <= self.scatter_room && (self.family != Family::Lookup || self.ids(row) == 0)
    }

    fn scatters_unasked(&self, row: Row) -> bool {
        self.family == Family::Lookup && self.can_scatter(row)
    }

    /// Each once, with each way to finish its sums. Those that cut the first dimensions most come first, and win ties.
    fn accepted(&self, rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
        let is_accepted = |&row: &Row| match (self.family, self.summed(row), self.ids(row)) {
            (Family::Lookup, summed @ 1.., 0) => row.total() == summed || row.total() == self.axes,
            (Family::Lookup, summed @ 1.., ids) => {
                self.has_matrix_of_ids
                    && self.scattered_slot.is_some_and(|slot| row.halvings[slot] == ids)
                    && summed + ids == self.axes
            }
            (Family::Batch, ..) => row.total() == self.axes || self.is_scalar,
            _ if self.is_all_or_nothing => row.total() == 0 || row.halvings.contains(&self.axes),
            _ => true,
        };
        let mut distinct = rows.into_iter().map(|row| Row { scatters: false, ..row }).filter(is_accepted).collect_vec();
        distinct.sort_unstable_by_key(|row| Reverse(u64::from_be_bytes(row.halvings)));
        distinct.dedup();
        let scattering =
            distinct.iter().filter(|&&row| self.can_scatter(row)).map(|&row| Row { scatters: true, ..row });
        distinct.iter().copied().chain(scattering).collect()
    }
}

impl Row {
    fn with(mut self, slot: usize, halvings: u8) -> Self {
        self.halvings[slot] = halvings;
        self
    }

    fn total(self) -> u8 {
        self.halvings.iter().sum()
    }

    /// An output's layout once its sums are finished, which MindSpore does at once.
    pub fn finished(self, refined: &RefinedRule, output: usize, strategy: &Strategy) -> Layout {
        self.finish(&refined.outputs[output].shape, &refined.output(output, strategy).value)
    }

    pub fn finish(self, shape: &Shape, given: &Layout) -> Layout {
        if self.scatters { halve_first(shape, given.summed(), given.partial_axes().iter()) } else { given.summed() }
    }
}

/// The dimensions of an operator in the order of its device matrix.
fn order(refined: &RefinedRule, family: Family) -> Vec<Dimension> {
    let Rule { inputs, outputs, factors, .. } = &refined.rule;
    let (Some(input), Some(output)) = (inputs.first(), outputs.first()) else { return Vec::new() };
    let with_sum_at = |place: usize| {
        let is_summed = |&factor: &FactorId| matches!(factors[factor].kind, FactorKind::Summed | FactorKind::LookedUp);
        let summed = input.dimensions.iter().filter(|own| own.iter().any(is_summed));
        let (before, after) = output.dimensions.split_at(place);
        before.iter().chain(summed).chain(after).cloned().collect()
    };
    match family {
        Family::Broadcast | Family::Bias => output.dimensions.clone(),
        Family::Plain | Family::Reduction | Family::BatchNorm => {
            input.dimensions.iter().map(|own| own.iter().map(|&factor| refined.cut_by(factor)).collect()).collect()
        }
        Family::Product { .. } if inputs.iter().all(|own| own.dimensions.len() > 1) => {
            with_sum_at(output.dimensions.len() - 1)
        }
        Family::Batch => input.dimensions.iter().take(1).cloned().collect(),
        Family::Lookup => with_sum_at(inputs[1].dimensions.len()),
        Family::Convolution => [order(refined, Family::Plain), inputs[1].dimensions[..1].to_vec()].concat(),
        _ => Vec::new(),
    }
}

/// How often the product of these sizes can be halved.
pub(super) fn twos(sizes: impl IntoIterator<Item = u64>) -> u8 {
    sizes.into_iter().map(|size| size.max(1).trailing_zeros() as u8).sum()
}

/// Halves a dimension along each axis in turn. Each cuts the first of its parts that is still even.
fn halve(
    mut layout: Layout,
    parts: impl Iterator<Item = (PartId, u64)>,
    mut axes: impl Iterator<Item = usize>,
) -> Layout {
    for (part, size) in parts {
        let room = usize::from(twos([size])) - layout.axes_on(part).len();
        layout = layout.cut(part, axes.by_ref().take(room));
    }
    layout
}

pub(super) fn halve_first(shape: &Shape, layout: Layout, axes: impl Iterator<Item = usize>) -> Layout {
    halve(layout, shape.parts_of(0).map(|part| (part, shape.part(part).size)), axes)
}
