//! An operator's kernel on each device's shards.

use std::sync::Arc;

use itertools::{Itertools, chain, izip};
use ndarray::ArrayD;
use shardwise_graph::{DType, FactorKind, Kept, OperatorId, Values};
use shardwise_kernels::{Progress, Region, Rounds, Shard};
use shardwise_layout::{Layout, PartId, Shape, Strategy};

use super::lengths::resized;
use super::reference::{refs, widened};
use super::shards::{Shards, per_rank};
use super::{Machine, Stepped};
use crate::{BufferId, Call, Pass};

/// What a call is given. In the backward pass, what the program did not keep is absent.
///
/// It also stands for a by-product, such as a mask or a row's statistics, which kernels work out again from what the
/// forward call had.
#[derive(Clone, Default)]
pub(super) struct Recollection {
    inputs: Vec<Option<Shards>>,
    outputs: Vec<Option<Shards>>,
    forward_rounds: Vec<Shards>,
    backward_rounds: Vec<Shards>,
    output_gradients: Vec<Option<Shards>>,
}

impl Recollection {
    fn identities(&self, rank: usize) -> Vec<*const Values> {
        let operands = chain!(&self.inputs, &self.outputs, &self.output_gradients).flatten();
        chain!(operands, &self.forward_rounds, &self.backward_rounds).map(|shards| shards.identity(rank)).collect()
    }

    fn rounds(&self, rank: usize) -> Rounds {
        let own = |rounds: &[Shards]| rounds.iter().filter_map(|round| round[rank].floats().cloned()).collect();
        Rounds { forward: own(&self.forward_rounds), backward: own(&self.backward_rounds) }
    }
}

/// The part of a buffer that an operator works on. What was not kept is NaN, so that a kernel cannot read it unseen.
fn operand(shards: Option<&Shards>, rank: usize, [room, used]: [&Region; 2], dtype: DType) -> Stepped<Arc<Values>> {
    match shards.map(|shards| &shards[rank]) {
        Some(own) if own.shape() == room.shape() => Ok(resized(own, &used.shape())),
        Some(own) => {
            Err(format!("device {rank} gives it a shard of shape {:?} in place of {:?}", own.shape(), room.shape()))
        }
        None if dtype.is_float() => Ok(Arc::new(Values::Float(ArrayD::from_elem(used.shape(), f64::NAN)))),
        None => Ok(Arc::new(Values::Int(ArrayD::zeros(used.shape())))),
    }
}

/// A kernel's result in its buffer.
fn stored(result: Values, [room, used]: [&Region; 2]) -> Stepped<Arc<Values>> {
    match result.shape() {
        shape if shape == used.shape() => Ok(resized(&Arc::new(result), &room.shape())),
        shape => Err(format!("it gives a shard of shape {shape:?} in place of {:?}", used.shape())),
    }
}

impl Machine<'_> {
    /// Gives what the call writes, but for its by-products.
    pub(super) fn call(&mut self, call: &Call, inputs: &[BufferId], outputs: &[BufferId]) -> Stepped<Vec<Shards>> {
        let mesh = &self.program.mesh;
        let mut given = if call.pass == Pass::Forward { self.operands(call, inputs) } else { self.kept(call, inputs) }?;
        let held = |rank| self.held(call.operator, &call.strategy.0, rank);
        let key = |rank| (held(rank), given.identities(rank));
        let results = per_rank(mesh, key, |rank| self.run_kernel(call, &given, rank))?;
        let written =
            (0..results[0].len()).map(|at| results.iter().map(|own| Arc::clone(&own[at])).collect_vec().into());
        let written: Vec<Shards> = written.collect();
        if outputs.len() > written.len() {
            given.outputs = written.iter().cloned().map(Some).collect();
            let recollection = Arc::new(given);
            self.by_products.extend(outputs[written.len()..].iter().map(|&buffer| (buffer, Arc::clone(&recollection))));
        }
        Ok(written)
    }

    fn read_all(&self, buffers: &[BufferId]) -> Stepped<Vec<Shards>> {
        buffers.iter().map(|&buffer| self.read(buffer).cloned()).collect()
    }

    fn operands(&self, call: &Call, buffers: &[BufferId]) -> Stepped<Recollection> {
        let count = self.flow.node(call.operator).inputs.len();
        let (inputs, rounds) = buffers.split_at_checked(count).ok_or("it lacks an input")?;
        let inputs = self.read_all(inputs)?.into_iter().map(Some).collect();
        Ok(Recollection { inputs, forward_rounds: self.read_all(rounds)?, ..Recollection::default() })
    }

    fn kept(&self, call: &Call, buffers: &[BufferId]) -> Stepped<Recollection> {
        let node = self.flow.node(call.operator);
        let mut given = match buffers.iter().find_map(|buffer| self.by_products.get(buffer)) {
            Some(recollection) => Recollection::clone(recollection),
            None => Recollection {
                inputs: vec![None; node.inputs.len()],
                outputs: vec![None; node.outputs.len()],
                ..Recollection::default()
            },
        };
        let mut buffers = buffers.iter().copied();
        let mut next = || buffers.next().ok_or("it lacks an input");
        for kept in node.kept() {
            match (kept, next()?) {
                (&Kept::Input(at), buffer) => given.inputs[at] = Some(self.read(buffer)?.clone()),
                (&Kept::Output(at), buffer) => given.outputs[at] = Some(self.read(buffer)?.clone()),
                (Kept::Extra { .. }, _) => {}
            }
        }
        for output in &node.outputs {
            given.output_gradients.push(if output.gradient { Some(self.read(next()?)?.clone()) } else { None });
        }
        given.backward_rounds = self.read_all(&buffers.collect_vec())?;
        Ok(given)
    }

    /// A device's indices of each factor of the operator's own rule.
    pub(super) fn held(&self, operator: OperatorId, strategy: &Layout, rank: usize) -> Vec<Vec<usize>> {
        let (refined, strategy) = (&self.flow.node(operator).refined, Strategy(strategy.clone()));
        let mut held = vec![vec![0]; self.reference.calls[operator].rule.factors.len()];
        for (id, factor, &origin) in izip!(0.., &refined.rule.factors, &refined.origins) {
            if factor.kind == FactorKind::Routed {
                continue;
            }
            let strategy = &refined.as_seen_from(|own| own == id, &strategy).0;
            let mut own = 0..factor.size;
            if let Some(id) = PartId::try_from(id).ok().filter(|&id| !strategy.axes_on(id).is_empty()) {
                let alone = Layout::repeated(&self.program.mesh).cut(0, strategy.axes_on(id));
                own = Shape::plain([factor.size]).ranges(&alone, &self.program.mesh, rank as u64).remove(0);
            }
            let nested = |&outer: &usize| own.clone().map(move |inner| outer * factor.size as usize + inner as usize);
            held[origin] = held[origin].iter().flat_map(nested).collect();
        }
        held
    }

    /// A device's share of an operator whose lengths are at their bounds.
    fn shard(&self, operator: OperatorId, strategy: &Layout, rank: usize) -> Shard {
        Shard::new(&self.reference.calls[operator].rule, &self.held(operator, strategy, rank))
    }

    fn run_kernel(&self, call: &Call, given: &Recollection, rank: usize) -> Stepped<Vec<Arc<Values>>> {
        let (operator, node) = (&self.flow.graph.operators[call.operator], self.flow.node(call.operator));
        let room = self.shard(call.operator, &call.strategy.0, rank);
        let (op, mut shard) = (&self.reference.calls[call.operator].op, room.clone());
        izip!(&mut shard.inputs, &self.reference.calls[call.operator].input_shapes)
            .for_each(|(own, shape)| own.shorten(shape));
        izip!(&mut shard.outputs, &operator.outputs)
            .for_each(|(own, &tensor)| own.shorten(self.reference.shape(tensor)));
        let input = |at: usize| [&room.inputs[at], &shard.inputs[at]];
        let output = |at: usize| [&room.outputs[at], &shard.outputs[at]];

        let inputs = given.inputs.iter().enumerate();
        let inputs: Vec<_> =
            inputs.map(|(at, own)| operand(own.as_ref(), rank, input(at), node.inputs[at].dtype)).try_collect()?;
        let rounds = (!node.refined.statistics_axes(&call.strategy).is_empty()).then(|| given.rounds(rank));
        if call.pass == Pass::Forward {
            let dtypes = node.outputs.iter().map(|output| widened(output.dtype)).collect_vec();
            let progress = shard.forward(op, &refs(&inputs), &dtypes, rounds.as_ref());
            return finish(call, progress.map_err(|error| error.0)?, |results| {
                results.into_iter().enumerate().map(|(at, result)| stored(result, output(at))).collect()
            });
        }

        let of_output = |at: usize, own: Option<&Shards>| operand(own, rank, output(at), node.outputs[at].dtype);
        let outputs: Vec<_> =
            given.outputs.iter().enumerate().map(|(at, own)| of_output(at, own.as_ref())).try_collect()?;
        let arriving = given.output_gradients.iter().enumerate();
        let arriving: Vec<_> =
            arriving.map(|(at, own)| own.as_ref().map(|own| of_output(at, Some(own))).transpose()).try_collect()?;
        let arriving = arriving.iter().map(Option::as_deref).collect_vec();
        let wanted = node.inputs.iter().map(|input| input.gradient).collect_vec();
        let progress = shard.backward(op, &refs(&inputs), &refs(&outputs), &arriving, &wanted, rounds.as_ref());
        finish(call, progress.map_err(|error| error.0)?, |gradients| {
            let wanted = gradients.into_iter().enumerate().filter(|&(at, _)| wanted[at]);
            wanted.map(|(at, own)| stored(own.ok_or("its kernel gives no gradient")?, input(at))).collect()
        })
    }
}

/// The share of a round, or the results, whichever the call is for.
fn finish<T>(
    call: &Call,
    progress: Progress<T>,
    store: impl FnOnce(T) -> Stepped<Vec<Arc<Values>>>,
) -> Stepped<Vec<Arc<Values>>> {
    match (progress, call.round) {
        (Progress::Done(results), None) => store(results),
        (Progress::Combine(_, share), Some(_)) => Ok(vec![Arc::new(Values::Float(share))]),
        (Progress::Done(_), Some(round)) => Err(format!("its kernel has no round {round} of statistics")),
        (Progress::Combine(how, _), None) => Err(format!("it lacks a round of statistics, a {how:?}")),
    }
}
