//! How one operator is cut, and the layouts that follow for its operands.

use shardwise_graph::{FactorId, FactorKind, Rule};
use smallvec::SmallVec;

use crate::{Axes, Layout, Layouts, Mesh, PartId, Placement, Shape};

/// A layout of an operator's factors. On each axis the operator cuts a factor, repeats its work, or, if it is linear,
/// passes partial sums through.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strategy(pub Layout);

impl Strategy {
    /// The factor that `axis` cuts.
    pub fn factor_on(&self, axis: usize) -> Option<FactorId> {
        self.0.part_on(axis).map(FactorId::from)
    }

    /// Into how many pieces a factor is cut.
    pub fn pieces(&self, factor: FactorId, mesh: &Mesh) -> u64 {
        self.0.pieces(factor as PartId, mesh)
    }
}

/// An operand's shape, and which of its parts each factor is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub shape: Shape,
    /// By factor. `None` where the operand lacks the factor, or the factor cannot be cut. A windowed factor is
    /// also the outermost part of the first input's dimension under the window, whatever its size.
    pub parts: SmallVec<[Option<PartId>; 8]>,
}

impl Port {
    pub fn factor_of(&self, part: PartId) -> Option<FactorId> {
        self.parts.iter().position(|&own| own == Some(part))
    }

    /// The elements of the operand's largest shard under a strategy.
    pub fn largest_shard(&self, strategy: &Strategy, mesh: &Mesh) -> u64 {
        self.shape.shard_under(mesh, |axis| self.parts[strategy.factor_on(axis)?])
    }
}

/// A rule whose factors are split so that each one that can be cut is exactly one part of each operand that has it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RefinedRule {
    pub rule: Rule,
    /// The factor of the operator's own rule that each factor is a piece of.
    pub origins: Vec<FactorId>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

const BOTH_REPEATED: (Placement, Placement) = (Placement::Repeated, Placement::Repeated);
const PARTIAL_VALUE: (Placement, Placement) = (Placement::Partial, Placement::Repeated);
const PARTIAL_GRADIENT: (Placement, Placement) = (Placement::Repeated, Placement::Partial);

impl RefinedRule {
    pub fn cuttable(&self) -> impl Iterator<Item = FactorId> + '_ {
        (0..self.rule.factors.len()).filter(|&factor| self.rule.factors[factor].kind != FactorKind::Whole)
    }

    /// The layout in which the operator reads an input, and the one in which it gives that input's gradient.
    pub fn input(&self, index: usize, strategy: &Strategy) -> Layouts {
        let added_once = self.rule.inputs[index].added_once;
        self.layouts(&self.inputs[index], strategy, |kind| match kind {
            FactorKind::Summed | FactorKind::LookedUp if added_once => PARTIAL_VALUE,
            // Each shard uses the whole input for its own share of the work, so each has a term of the gradient.
            _ => PARTIAL_GRADIENT,
        })
    }

    /// The layout in which the operator gives an output, and the one in which it reads that output's gradient.
    pub fn output(&self, index: usize, strategy: &Strategy) -> Layouts {
        self.layouts(&self.outputs[index], strategy, |kind| match kind {
            FactorKind::Summed | FactorKind::LookedUp => PARTIAL_VALUE,
            _ => BOTH_REPEATED,
        })
    }

    fn layouts(
        &self,
        port: &Port,
        strategy: &Strategy,
        lacking: impl Fn(FactorKind) -> (Placement, Placement),
    ) -> Layouts {
        let strategy = self.as_seen_from(|factor| port.parts[factor].is_some(), strategy);
        let pair = |placement| match placement {
            Placement::Repeated => BOTH_REPEATED,
            Placement::Partial => PARTIAL_VALUE,
            Placement::Cut { part: factor, depth } => match port.parts[usize::from(factor)] {
                Some(part) => (Placement::Cut { part, depth }, Placement::Cut { part, depth }),
                None => lacking(self.rule.factors[usize::from(factor)].kind),
            },
        };
        Layouts { value: strategy.0.map(|on| pair(on).0), gradient: strategy.0.map(|on| pair(on).1) }
    }

    /// The strategy that reads an input as near to `layout` as it can without communication.
    pub fn strategy_for_input(&self, index: usize, layout: &Layout) -> Strategy {
        self.strategy_for(&self.inputs[index], layout)
    }

    /// The strategy that gives an output as near to `layout` as it can without communication. Slices finish the job.
    pub fn strategy_for_output(&self, index: usize, layout: &Layout) -> Strategy {
        self.strategy_for(&self.outputs[index], layout)
    }

    fn strategy_for(&self, port: &Port, layout: &Layout) -> Strategy {
        let parallel = |&factor: &FactorId| self.rule.factors[factor].kind == FactorKind::Parallel;
        Strategy(layout.map(|placement| match placement {
            Placement::Cut { part, depth } => match port.factor_of(part).filter(parallel) {
                Some(factor) => Placement::Cut { part: factor as PartId, depth },
                None => Placement::Repeated,
            },
            uncut => uncut,
        }))
    }

    /// The axes over which shards must combine the rule's statistics.
    pub fn statistics_axes(&self, strategy: &Strategy) -> Axes {
        let kind = if self.rule.routing.is_some() { FactorKind::Routed } else { FactorKind::Normalised };
        self.axes_cutting(kind, strategy)
    }

    /// The axes along which shards must exchange the borders of the first input.
    pub fn halo_axes(&self, strategy: &Strategy) -> Axes {
        if self.rule.reaches.is_empty() { Axes::NONE } else { self.axes_cutting(FactorKind::Windowed, strategy) }
    }

    fn axes_cutting(&self, kind: FactorKind, strategy: &Strategy) -> Axes {
        let has_kind = |factor: FactorId| self.rule.factors[factor].kind == kind;
        strategy.0.cut_axes().iter().filter(|&axis| strategy.factor_on(axis).is_some_and(has_kind)).collect()
    }

    /// The factor whose cuts are those of this one: for an input's dimension under a window, the windowed factor.
    pub fn cut_by(&self, factor: FactorId) -> FactorId {
        self.rule.reaches.iter().find(|reach| reach.input == factor).map_or(factor, |reach| reach.output)
    }

    /// The points of `factors` that the busiest device has.
    pub fn local_points(&self, factors: &[FactorId], strategy: &Strategy, mesh: &Mesh) -> u128 {
        let own = self.as_seen_from(|factor| factors.contains(&factor), strategy);
        let local = |&factor: &FactorId| self.rule.factors[factor].size.div_ceil(own.pieces(self.cut_by(factor), mesh));
        let points = factors.iter().map(local).map(u128::from).product();
        match &self.rule.routing {
            Some(routing) if factors.contains(&routing.load) => {
                (points as f64 * self.load(routing, strategy, mesh)).ceil() as u128
            }
            _ => points,
        }
    }

    /// For each input, into how many pieces each dimension is cut.
    pub fn cut_counts(&self, strategy: &Strategy, mesh: &Mesh) -> Vec<Vec<u64>> {
        let counts = |(index, port): (usize, &Port)| port.shape.cut_counts(&self.input(index, strategy).value, mesh);
        self.inputs.iter().enumerate().map(counts).collect()
    }
}
