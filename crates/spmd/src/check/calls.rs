//! What an operator must read and write under a strategy, worked out from its factors.

use itertools::Itertools;
use shardwise_graph::{Combine, FactorKind, Kept, OperatorId, TensorId, Traffic};
use shardwise_layout::{Axes, Layout, PartId, Placement, Port, RefinedRule};
use smallvec::SmallVec;

use super::terms::Term;
use super::{Checked, Checker, Fact, ensure};
use crate::{BufferId, Call, Content, Pass, Role};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Statistic {
    pass: Pass,
    round: usize,
    /// It is that of all shards, not one shard's own.
    combined: bool,
}

/// An operator's factors as a strategy lays them on the mesh.
#[derive(Clone, Copy)]
pub(super) struct Cuts<'a> {
    pub refined: &'a RefinedRule,
    pub strategy: &'a Layout,
}

impl Cuts<'_> {
    pub fn axes_of(self, kinds: &[FactorKind]) -> Axes {
        let kind = |axis| self.strategy.part_on(axis).map(|factor| self.refined.rule.factors[usize::from(factor)].kind);
        self.strategy.cut_axes().iter().filter(|&axis| kind(axis).is_some_and(|own| kinds.contains(&own))).collect()
    }

    /// The axes along which each device computes a term of the result.
    fn summing_axes(self) -> Axes {
        self.axes_of(&[FactorKind::Summed, FactorKind::LookedUp])
    }

    /// The axes along which the rule's rounds take place.
    fn combining_axes(self) -> Axes {
        self.axes_of(&[FactorKind::Normalised, FactorKind::Routed])
    }

    /// An operand is cut where it has the factor, partial where it is not cut along `partial`, and otherwise repeated.
    fn layout(self, port: &Port, partial: Axes) -> Layout {
        let part_of = |factor: PartId| port.parts[usize::from(factor)];
        // Where several factors cut one part, as routed ones do, each cuts the pieces that the earlier ones leave.
        let earlier = |factor: PartId| {
            let others = (0..factor).filter(|&other| part_of(other) == part_of(factor));
            others.map(|other| self.strategy.axes_on(other).len() as u8).sum::<u8>()
        };
        let cut = self.strategy.map(|placement| match placement {
            Placement::Cut { part: factor, depth } => part_of(factor)
                .map_or(Placement::Repeated, |part| Placement::Cut { part, depth: earlier(factor) + depth }),
            Placement::Repeated | Placement::Partial => Placement::Repeated,
        });
        let partial = partial - cut.cut_axes();
        cut.partial(partial)
    }

    /// The axes along which only one device may add an input.
    fn added_once_along(self, input: usize) -> Axes {
        if self.refined.rule.inputs[input].added_once { self.summing_axes() } else { Axes::NONE }
    }

    pub fn input(self, input: usize) -> Layout {
        self.layout(&self.refined.inputs[input], self.strategy.partial_axes() | self.added_once_along(input))
    }

    fn output(self, output: usize) -> Layout {
        self.layout(&self.refined.outputs[output], self.strategy.partial_axes() | self.summing_axes())
    }

    /// Devices that share out the work each have a term of an input's gradient. Those that repeat it each have all of
    /// it, unless they were given only a term of the output's, along `passing`.
    pub fn input_gradient(self, input: usize, passing: Axes) -> Layout {
        self.layout(&self.refined.inputs[input], (self.strategy.cut_axes() - self.added_once_along(input)) | passing)
    }

    fn output_gradient(self, output: usize, passing: Axes) -> Layout {
        self.layout(&self.refined.outputs[output], passing)
    }

    fn has_halo(self, input: usize) -> bool {
        input == 0 && !self.axes_of(&[FactorKind::Windowed]).is_empty()
    }

    fn validate(self) -> Checked {
        let RefinedRule { rule, outputs, .. } = self.refined;
        ensure!(self.axes_of(&[FactorKind::Whole]).is_empty(), "it cuts a factor that must stay whole");
        let is_linear = rule.linear || rule.traffic == Traffic::View;
        ensure!(is_linear || self.strategy.partial_axes().is_empty(), "it is not linear, but is given partial sums");
        let parallel = self.axes_of(&[FactorKind::Parallel, FactorKind::Windowed, FactorKind::Routed]);
        let is_cut = |port| (parallel - self.layout(port, Axes::NONE).cut_axes()).is_empty();
        ensure!(outputs.iter().all(is_cut), "it cuts a parallel factor that one of its outputs lacks");
        Ok(())
    }
}

/// Checks the number of buffers that a call has for one purpose.
fn count(buffers: &[BufferId], due: usize, what: &str) -> Checked {
    ensure!(buffers.len() == due, "it has {} {what} in place of {due}", buffers.len());
    Ok(())
}

impl<'a> Checker<'a> {
    pub(super) fn call(&mut self, call: &'a Call, inputs: &[BufferId], outputs: &[BufferId]) -> Checked {
        let &Call { operator, ref strategy, pass, round } = call;
        let node = self.flow.node(operator);
        ensure!(self.is_well_formed(&strategy.0, node.refined.rule.factors.len()), "{strategy:?} does not fit it");
        let cuts = Cuts { refined: &node.refined, strategy: &strategy.0 };
        cuts.validate()?;

        let rounds = if cuts.combining_axes().is_empty() { 0 } else { node.rounds(pass).len() };
        ensure!(round.is_none_or(|round| round < rounds), "its strategy has only {rounds} rounds of statistics");
        let is_statistic = |&&input: &&BufferId| matches!(self.facts[input], Some(Fact::Statistic(_)));
        let (inputs, statistics) = inputs.split_at(inputs.len() - inputs.iter().rev().take_while(is_statistic).count());
        count(statistics, round.unwrap_or(rounds), "rounds of statistics")?;
        for (round, &statistic) in statistics.iter().enumerate() {
            self.expect(statistic, Content::Internal(operator), cuts.strategy)?;
            let due = Some(Fact::Statistic(Statistic { pass, round, combined: true }));
            ensure!(self.facts[statistic] == due, "it lacks the combined statistic of round {round}");
        }

        let arriving = match pass {
            Pass::Forward => self.read_inputs(operator, cuts, inputs).map(|()| &[][..])?,
            Pass::Backward => self.read_kept_and_gradients(call, cuts, inputs)?,
        };
        match (round, pass) {
            (Some(round), _) => {
                count(outputs, 1, "outputs")?;
                self.expect(outputs[0], Content::Internal(operator), cuts.strategy)?;
                self.write(outputs[0], Fact::Statistic(Statistic { pass, round, combined: false }))
            }
            (None, Pass::Forward) => {
                self.strategies[operator] = Some(strategy);
                self.write_outputs(operator, cuts, outputs)
            }
            (None, Pass::Backward) => self.write_gradients(operator, cuts, arriving, outputs),
        }
    }

    pub(super) fn combine(&mut self, combine: Combine, axes: Axes, input: BufferId, output: BufferId) -> Checked {
        let local = self.buffer(input);
        let (Content::Internal(operator), &Some(Fact::Statistic(own @ Statistic { combined: false, .. }))) =
            (local.content, &self.facts[input])
        else {
            return Err("only a shard's own statistic is combined".into());
        };
        let cuts = Cuts { refined: &self.flow.node(operator).refined, strategy: &local.layout };
        let (due, due_axes) = (self.flow.node(operator).rounds(own.pass)[own.round], cuts.combining_axes());
        ensure!(combine == due, "it combines round {} by {combine:?} in place of {due:?}", own.round);
        let list = |axes: Axes| axes.iter().collect_vec();
        ensure!(axes == due_axes, "it combines along axes {:?} in place of {:?}", list(axes), list(due_axes));
        self.expect(output, local.content, &local.layout)?;
        self.write(output, Fact::Statistic(Statistic { combined: true, ..own }))
    }

    /// Checks a value or a gradient that an operator computes with.
    pub(super) fn expect_operand(
        &self,
        id: BufferId,
        content: fn(TensorId) -> Content,
        of: TensorId,
        layout: Layout,
    ) -> Checked {
        self.expect(id, content(of), &layout)?;
        let (dtype, due) = (self.buffer(id).dtype, self.flow.elements[of].dtype);
        ensure!(dtype == due, "it has {} in {dtype:?} in place of {due:?}", self.name(content(of)));
        Ok(())
    }

    fn read_inputs(&self, operator: OperatorId, cuts: Cuts, inputs: &[BufferId]) -> Checked {
        let tensors = &self.flow.graph.operators[operator].inputs;
        count(inputs, tensors.len(), "inputs")?;
        (0..inputs.len()).try_for_each(|at| self.expect_input(inputs[at], operator, cuts, at))
    }

    fn expect_input(&self, id: BufferId, operator: OperatorId, cuts: Cuts, at: usize) -> Checked {
        if cuts.has_halo(at) {
            return self.expect_widened(id, operator, cuts, Pass::Forward);
        }
        self.expect_operand(id, Content::Value, self.flow.graph.operators[operator].inputs[at], cuts.input(at))
    }

    fn write_outputs(&mut self, operator: OperatorId, cuts: Cuts, outputs: &[BufferId]) -> Checked {
        let tensors = &self.flow.graph.operators[operator].outputs;
        let extras = self.flow.node(operator).kept().positions(|kept| matches!(kept, Kept::Extra { .. }));
        let extras: SmallVec<[_; 2]> = extras.collect();
        count(outputs, tensors.len() + extras.len(), "outputs")?;
        for (index, (&output, &tensor)) in outputs.iter().zip(tensors).enumerate() {
            self.expect_operand(output, Content::Value, tensor, cuts.output(index))?;
            self.write(output, Fact::Value)?;
        }
        outputs[tensors.len()..].iter().zip(extras).try_for_each(|(&output, place)| {
            self.expect(output, Content::Internal(operator), cuts.strategy)?;
            self.write(output, Fact::Extra(place))
        })
    }

    /// A backward pass is linear in the gradients that arrive, so where it repeats its work they may be partial.
    fn passing_axes(&self, cuts: Cuts, arriving: &[BufferId]) -> Axes {
        cuts.strategy.repeated_axes() & self.buffer(arriving[0]).layout.partial_axes()
    }

    /// Gives the gradients among the inputs.
    fn read_kept_and_gradients<'b>(&self, call: &Call, cuts: Cuts, inputs: &'b [BufferId]) -> Checked<&'b [BufferId]> {
        let (node, own) = (self.flow.node(call.operator), &self.flow.graph.operators[call.operator]);
        ensure!(node.has_backward(), "none of its inputs has a gradient");
        // A view computes nothing, so it is undone under any strategy, for one consumer's term at a time.
        let is_view = self.flow.roles[call.operator] == Role::View;
        let is_as_forward = self.strategies[call.operator] == Some(&call.strategy);
        ensure!(is_view || is_as_forward, "no forward call has its strategy");

        let with_gradient = || node.outputs.iter().positions(|output| output.gradient);
        let kept: SmallVec<[_; 8]> = node.kept().collect();
        count(inputs, kept.len() + with_gradient().count(), "inputs")?;
        for (place, (&input, kept)) in inputs.iter().zip(&kept).enumerate() {
            match **kept {
                Kept::Input(at) => self.expect_input(input, call.operator, cuts, at)?,
                Kept::Output(at) => self.expect_operand(input, Content::Value, own.outputs[at], cuts.output(at))?,
                Kept::Extra { .. } => {
                    self.expect(input, Content::Internal(call.operator), cuts.strategy)?;
                    ensure!(self.facts[input] == Some(Fact::Extra(place)), "input {place} is not what it kept");
                }
            }
        }
        let arriving = &inputs[kept.len()..];
        let passing = self.passing_axes(cuts, arriving);
        for (&gradient, at) in arriving.iter().zip(with_gradient()) {
            self.expect_operand(gradient, Content::Gradient, own.outputs[at], cuts.output_gradient(at, passing))?;
            if !is_view {
                self.is_complete(gradient, own.outputs[at])?;
            }
        }
        Ok(arriving)
    }

    fn write_gradients(&mut self, id: OperatorId, cuts: Cuts, arriving: &[BufferId], outputs: &[BufferId]) -> Checked {
        let (flow, passing) = (self.flow, self.passing_axes(cuts, arriving));
        let wanted = || flow.node(id).inputs.iter().positions(|input| input.gradient);
        count(outputs, wanted().count(), "outputs")?;
        outputs.iter().zip(wanted()).try_for_each(|(&output, at)| {
            if cuts.has_halo(at) {
                ensure!(passing.is_empty(), "it is given a partial gradient");
                self.expect(output, Content::Internal(id), cuts.strategy)?;
                return self.write(output, Fact::Widened(Pass::Backward));
            }
            let tensor = flow.graph.operators[id].inputs[at];
            self.expect_operand(output, Content::Gradient, tensor, cuts.input_gradient(at, passing))?;
            let is_view = flow.roles[id] == Role::View;
            let terms = if is_view { self.terms(arriving[0]).clone() } else { [Term::Use(id, at)].into() };
            self.write(output, Fact::Gradient(terms))
        })
    }
}
