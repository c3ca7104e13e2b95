//! Cut counts as layouts on a mesh, which has an axis for each cut factor and one for the repeats.

use itertools::{Itertools, izip};
use num_integer::Integer;
use shardwise_graph::{FactorId, FactorKind};
use shardwise_layout::{Axes, Hop, Layout, Layouts, Mesh, Move, PartId, Shape, Strategy};

use super::{Operator, Refusal};

/// One move of a tensor, with the elements of its largest shard before and after.
#[derive(Clone, Copy)]
pub(super) struct Leg {
    pub kind: Move,
    pub axes: Axes,
    pub before: u64,
    pub after: u64,
}

/// An output as its consumer gets it, and the moves that take it there.
pub(super) struct Finished {
    pub shape: Shape,
    pub layout: Layout,
    pub legs: Vec<Leg>,
}

pub(super) struct Placed {
    pub mesh: Mesh,
    pub strategy: Strategy,
    pub inputs: Vec<(Shape, Layouts)>,
    pub outputs: Vec<Finished>,
    /// A reduction across the batch leaves each device its own result.
    pub keeps_own: bool,
}

/// The axes of a mesh in the making, outermost first, each with its size and what it is for.
pub(super) struct Draft<Role>(pub Vec<(u64, Role)>);

impl<Role: Clone> Draft<Role> {
    /// Offers axes to `take`, splitting off the outer part of one where need be, until those that it took have `count`
    /// devices. Gives the factor of `count` that is still missing.
    pub fn claim(&mut self, mut count: u64, take: impl Fn(&Role) -> Option<Role>) -> u64 {
        let mut axes = Vec::new();
        for (size, role) in self.0.drain(..) {
            let taken = take(&role).map(|taken| (size.gcd(&count), taken));
            let share = taken.as_ref().map_or(1, |&(share, _)| share);
            axes.extend(taken.into_iter().chain([(size / share, role)]).filter(|&(size, _)| size > 1));
            count /= share;
        }
        self.0 = axes;
        count
    }

    pub fn mesh(&self) -> Mesh {
        let sizes = self.0.iter().map(|&(size, _)| size).pad_using(1, |_| 1).collect_vec();
        Mesh::new(sizes).expect("a cluster's devices have fewer prime factors than a mesh may have axes")
    }

    pub fn roles(&self) -> impl Iterator<Item = (usize, &Role)> + Clone {
        self.0.iter().map(|(_, role)| role).enumerate()
    }
}

#[derive(Clone)]
struct Role {
    factor: Option<FactorId>,
    /// The outputs that it cuts after the operator has run, and along which dimension.
    afterwards: Vec<(usize, usize)>,
}

pub(super) fn legs(shape: &Shape, from: &Layout, to: &Layout, mesh: &Mesh) -> Vec<Leg> {
    let leg = |before: &mut u64, hop: Hop| {
        let after = shape.largest_shard(&hop.to, mesh);
        Some(Leg { kind: hop.kind, axes: hop.axes, before: std::mem::replace(before, after), after })
    };
    Hop::direct(shape, from, to).into_iter().scan(shape.largest_shard(from, mesh), leg).collect()
}

impl Operator {
    pub(super) fn by_rule(
        &self,
        counts: &[Vec<u64>],
        out_counts: Option<&[Vec<u64>]>,
        devices: u64,
    ) -> Result<Placed, Refusal> {
        let refined = &*self.node.refined;
        self.table.iter().try_for_each(|table| table.check_fields(counts))?;
        let pieces = refined.factor_pieces(counts, devices)?;
        let mut draft = self.draft(&pieces, devices);
        if let Some(out_counts) = out_counts {
            refined.check_output_cuts(counts, out_counts, devices)?;
            out_counts.iter().enumerate().for_each(|(output, counts)| self.cut_further(&mut draft, output, counts));
        } else if let Some(counts) = self.scattered_lookup(&pieces) {
            let is_partial = |role: &Role| role.factor.is_some_and(|own| self.kind_of(own) == FactorKind::LookedUp);
            draft.claim(counts, |role| is_partial(role).then(|| Role { afterwards: vec![(0, 0)], ..*role }));
        }

        let mesh = draft.mesh();
        let cutting = draft.roles().filter_map(|(axis, role)| Some((axis, role.factor? as PartId)));
        let strategy =
            Strategy(cutting.fold(Layout::repeated(&mesh), |layout, (axis, factor)| layout.cut(factor, [axis])));
        let keeps_own = self.cross_batch
            && counts[0].iter().skip(1).all(|&count| count == 1)
            && draft.roles().all(|(_, role)| role.afterwards.is_empty());
        let outputs =
            (0..refined.outputs.len()).map(|output| self.finish(output, &draft, &strategy, keeps_own)).collect();
        let inputs =
            refined.inputs.iter().enumerate().map(|(at, port)| (port.shape.clone(), refined.input(at, &strategy)));
        Ok(Placed { inputs: inputs.collect(), outputs, mesh, strategy, keeps_own })
    }

    pub(super) fn kind_of(&self, factor: FactorId) -> FactorKind {
        self.node.refined.rule.factors[factor].kind
    }

    pub(super) fn is_in_inputs(&self, factor: FactorId) -> bool {
        self.node.refined.inputs.iter().any(|port| port.parts[factor].is_some())
    }

    /// The repeats come first, and the factors that communicate last, where they join the nearest devices.
    fn draft(&self, pieces: &[u64], devices: u64) -> Draft<Role> {
        let refined = &self.node.refined;
        let in_order =
            refined.rule.inputs.iter().flat_map(|input| input.factors()).map(|own| refined.cut_by(own)).unique();
        let cut = in_order
            .chain(refined.routed().map(|[routed, ..]| routed))
            .sorted_by_key(|&factor| self.kind_of(factor) != FactorKind::Parallel);
        let axes = [(devices / pieces.iter().product::<u64>(), None)]
            .into_iter()
            .chain(cut.map(|own| (pieces[own], Some(own))));
        Draft(
            axes.filter(|&(size, _)| size > 1)
                .map(|(size, factor)| (size, Role { factor, afterwards: Vec::new() }))
                .collect(),
        )
    }

    /// Finds axes for the cuts of an output that the inputs' strategy does not make. Scattering a sum halves its
    /// traffic, and failing that, cutting a factor that only outputs have saves work.
    fn cut_further(&self, draft: &mut Draft<Role>, output: usize, counts: &[u64]) {
        let refined = &*self.node.refined;
        let is_free = |role: &Role| {
            role.factor.is_none_or(|factor| refined.outputs[output].parts[factor].is_none())
                && role.afterwards.iter().all(|&(own, _)| own != output)
        };
        for (dimension, factors, &count) in izip!(0.., &refined.rule.outputs[output].dimensions, counts) {
            if factors.iter().all(|&factor| refined.rule.factors[factor].size == 1) {
                continue;
            }
            let cutting = draft.0.iter().filter(|(_, role)| role.factor.is_some_and(|own| factors.contains(&own)));
            let mut left = count.div_ceil(cutting.map(|(size, _)| size).product());
            let afterwards =
                |role: &Role| Role { afterwards: [&role.afterwards[..], &[(output, dimension)]].concat(), ..*role };
            let is_summed = |factor| matches!(self.kind_of(factor), FactorKind::Summed | FactorKind::LookedUp);
            left = draft
                .claim(left, |role| (is_free(role) && role.factor.is_some_and(is_summed)).then(|| afterwards(role)));
            let is_own =
                |&factor: &FactorId| self.kind_of(factor) == FactorKind::Parallel && !self.is_in_inputs(factor);
            if let Some(factor) = factors.iter().copied().find(is_own).filter(|_| refined.outputs.len() == 1) {
                let cuts = Role { factor: Some(factor), afterwards: Vec::new() };
                left = draft.claim(left, |role| (is_free(role) && role.factor.is_none()).then(|| cuts.clone()));
            }
            draft.claim(left, |role| is_free(role).then(|| afterwards(role)));
        }
    }

    /// When every device looks up all the indices, the sum is scattered along its first dimension, so long as that
    /// makes equal pieces. Gives how many.
    fn scattered_lookup(&self, pieces: &[u64]) -> Option<u64> {
        let rule = &self.node.refined.rule;
        let looked_up = (0..pieces.len()).filter(|&factor| self.kind_of(factor) == FactorKind::LookedUp);
        let further: u64 = looked_up.map(|factor| pieces[factor]).product();
        let (first, others) = rule.outputs[0].dimensions.split_first()?;
        let size = first.iter().map(|&factor| rule.factors[factor].size).product();
        let count = further * first.iter().map(|&factor| pieces[factor]).product::<u64>();
        let scatters = rule.inputs.iter().skip(1).flat_map(|input| input.factors()).all(|factor| pieces[factor] == 1)
            && self.run_time_divisor(first).unwrap_or(size).is_multiple_of(count)
            && others.iter().all(|factors| self.run_time_divisor(factors).is_none());
        scatters.then_some(further)
    }

    /// If a dimension of these factors has its size only at run time, a number that always divides it.
    pub(super) fn run_time_divisor(&self, factors: &[FactorId]) -> Option<u64> {
        if factors.iter().any(|factor| self.node.refined.rule.varying.contains(factor)) {
            return Some(1);
        }
        let inputs = self.node.refined.rule.inputs.iter().zip(&self.inputs);
        let dimensions = inputs.flat_map(|(operand, input)| operand.dimensions.iter().zip(&input.run_time_divisors));
        let related = dimensions.filter(|(own, _)| own.iter().any(|factor| factors.contains(factor)));
        related.filter_map(|(own, &divisor)| Some(if own[..] == *factors { divisor? } else { divisor?.min(1) })).max()
    }

    fn finish(&self, output: usize, draft: &Draft<Role>, strategy: &Strategy, keeps_own: bool) -> Finished {
        let (refined, mesh) = (&*self.node.refined, &draft.mesh());
        let (shape, made) = (refined.outputs[output].shape.clone(), refined.output(output, strategy).value);
        if keeps_own {
            return Finished { shape, layout: made, legs: Vec::new() };
        }
        let mut layout = made.summed();
        for (axis, role) in draft.roles() {
            let Some(&(_, dimension)) = role.afterwards.iter().find(|&&(own, _)| own == output) else { continue };
            let cuts = shape.parts_of(dimension).map(|part| layout.clone().cut(part, [axis]));
            layout = cuts.min_by_key(|cut| shape.largest_shard(cut, mesh)).expect("the dimension is larger than 1");
        }
        // A reduce-scatter needs equal pieces, so a size that may not divide is summed whole and then sliced.
        let is_even = izip!(
            &refined.rule.outputs[output].dimensions,
            shape.cut_counts(&made, mesh),
            shape.cut_counts(&layout, mesh)
        )
        .all(|(factors, before, after)| {
            before == after || self.run_time_divisor(factors).is_none_or(|own| own.is_multiple_of(after))
        });
        let via = if is_even { made.clone() } else { made.summed() };
        let legs = [legs(&shape, &made, &via, mesh), legs(&shape, &via, &layout, mesh)].concat();
        Finished { shape, layout, legs }
    }
}
