//! Runs a program for all its devices in one process, in f64, and compares it with the uncut graph.
//!
//! A device has only its own shards, moves are the textbook collectives among its real groups, and a backward call gets
//! only what the program kept for it. So a collective that is missing or wrong gives wrong numbers, as it would on a
//! cluster.

mod calls;
mod collectives;
mod compare;
mod halo;
mod lengths;
mod reference;
mod routing;
mod shards;
mod tables;

use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_graph::{Combine, TensorId, Values};
use shardwise_layout::Layout;

use self::calls::Recollection;
pub use self::compare::Difference;
pub use self::reference::{Reference, RunError};
use self::shards::{Shards, per_rank};
use crate::{Action, BufferId, Call, Content, Flow, Pass, Program, Step};

/// What a program gave, and how far that is from the uncut graph.
pub struct Run {
    /// Each output that was emitted, put back together.
    pub outputs: Vec<(TensorId, Values)>,
    /// The largest error in an output or a gradient, relative to the size of its numbers.
    pub largest_error: f64,
    pub difference: Option<Difference>,
}

/// Compares the outputs, on every device that has them, and the gradients as the optimizer reads them.
pub fn interpret(program: &Program, flow: &Flow, reference: &Reference) -> Run {
    let mut run = Machine::new(program, flow, reference, false).run();
    if let Some(difference) = &mut run.difference {
        // Comparing every operator costs as much as running it, so it waits until something is known to be wrong.
        let first = Machine::new(program, flow, reference, true).run().difference;
        difference.origin = first.map(|first| Difference::describe(&first)).filter(|own| *own != difference.describe());
    }
    run
}

/// The error says what a step found wrong.
type Stepped<T = ()> = Result<T, String>;

struct Machine<'a> {
    program: &'a Program,
    flow: &'a Flow<'a>,
    reference: &'a Reference<'a>,
    compares_operators: bool,
    buffers: IndexVec<BufferId, Option<Shards>>,
    by_products: FxHashMap<BufferId, Arc<Recollection>>,
    parcels: FxHashMap<BufferId, tables::Parcels>,
    /// The outputs that were emitted and the parameters that were updated.
    delivered: IndexVec<TensorId, bool>,
    run: Run,
}

impl<'a> Machine<'a> {
    fn new(program: &'a Program, flow: &'a Flow<'a>, reference: &'a Reference<'a>, compares_operators: bool) -> Self {
        Self {
            program,
            flow,
            reference,
            compares_operators,
            buffers: index_vec![None; program.buffers.len()],
            by_products: FxHashMap::default(),
            parcels: FxHashMap::default(),
            delivered: index_vec![false; flow.graph.tensors.len()],
            run: Run { outputs: Vec::new(), largest_error: 0.0, difference: None },
        }
    }

    fn run(mut self) -> Run {
        let steps = &self.program.steps;
        let mut last_use = index_vec![0; self.buffers.len()];
        for (index, step) in steps.iter().enumerate() {
            step.inputs.iter().chain(&step.outputs).for_each(|&buffer| last_use[buffer] = index);
        }
        self.store_parameters();
        for (index, step) in steps.iter().enumerate() {
            if let Err(cause) = self.step(step) {
                self.differ(step.describe(self.program, self.flow.graph), cause);
                // A wrong result does not keep the other outputs from being made.
                if self.compares_operators || !matches!(step.action, Action::Emit) {
                    return self.run;
                }
            }
            for &buffer in step.inputs.iter().chain(&step.outputs).filter(|&&buffer| last_use[buffer] == index) {
                self.buffers[buffer] = None;
                self.by_products.remove(&buffer);
            }
        }
        if let Some(missing) = self.reference.results().find(|&tensor| !self.delivered[tensor]) {
            let name = &self.flow.graph.tensors[missing].name;
            self.differ("the end of the program".to_owned(), format!("'{name}' was never emitted or updated"));
        }
        self.run
    }

    fn differ(&mut self, place: String, cause: String) {
        self.run.difference.get_or_insert(Difference { place, cause, origin: None });
    }

    fn store_parameters(&mut self) {
        let mut is_written = index_vec![false; self.buffers.len()];
        self.program.steps.iter().flat_map(|step| &step.outputs).for_each(|&buffer| is_written[buffer] = true);
        for (id, buffer) in self.program.buffers.iter_enumerated().filter(|&(id, _)| !is_written[id]) {
            if let Content::Value(tensor) = buffer.content
                && self.flow.is_parameter(tensor)
                && self.program.buffers[buffer.home].resident
            {
                self.buffers[id] = Some(self.deal(tensor, self.reference.value(tensor), &buffer.layout));
            }
        }
    }

    fn step(&mut self, step: &Step) -> Stepped {
        let (program, mesh) = (self.program, &self.program.mesh);
        let written = match (&step.action, &step.inputs[..], &step.outputs[..]) {
            (Action::Load, [], &[output]) => {
                let tensor = self.tensor(output)?;
                vec![self.deal(tensor, self.reference.value(tensor), &program.buffers[output].layout)]
            }
            (Action::Seed, [], &[output]) => {
                let tensor = self.tensor(output)?;
                vec![self.deal(tensor, &self.reference.seed(tensor), &program.buffers[output].layout)]
            }
            (Action::Call(call), inputs, outputs) => self.call(call, inputs, outputs)?,
            (&Action::Halo { operator, axes, pass }, [_], [_]) => {
                vec![self.exchange_halo(step, operator, axes, pass)?]
            }
            (&Action::Combine { combine: Combine::Route(leg), axes }, &[input], [_]) => {
                vec![self.deliver(leg, axes, input)?]
            }
            (&Action::Combine { combine, axes }, &[input], [_]) => {
                vec![collectives::combine(self.read(input)?, combine, axes, mesh)?]
            }
            (&Action::Move { kind, axes }, inputs, outputs) => {
                inputs.iter().zip(outputs).map(|(&from, &to)| self.relocate(kind, axes, from, to)).try_collect()?
            }
            (Action::Accumulate, terms, totals) => {
                let total = |(&term, &total): (&BufferId, &BufferId)| {
                    collectives::all_reduce(
                        self.read(term)?,
                        program.microbatch_axis(),
                        mesh,
                        program.buffers[total].dtype,
                    )
                };
                terms.iter().zip(totals).map(total).try_collect()?
            }
            (Action::Cast | Action::Send, inputs, _) => {
                inputs.iter().map(|&input| self.read(input).cloned()).try_collect()?
            }
            (Action::Add, addends @ [_, _], &[sum]) | (Action::Pool, addends, &[sum]) => {
                let terms: Vec<_> = addends.iter().map(|&term| self.read(term)).try_collect()?;
                let key = |rank| terms.iter().map(|term| term.identity(rank)).collect_vec();
                let add = |rank: usize| shards::sum(terms.iter().map(|term| &term[rank]), program.buffers[sum].dtype);
                vec![per_rank(mesh, key, |rank| add(rank).map(Arc::new))?.into()]
            }
            (Action::Emit, &[input], []) => return self.emit(input),
            (Action::Update, &[value, gradient, _], []) => return self.update(value, gradient),
            (&Action::Tables(own), inputs, outputs) => self.table_step(own, inputs, outputs)?,
            (Action::Wait, ..) => Vec::new(),
            _ => return Err("it has the wrong number of buffers".to_owned()),
        };
        step.outputs.iter().zip(written).for_each(|(&buffer, shards)| self.buffers[buffer] = Some(shards));
        match step.action {
            _ if !self.compares_operators => Ok(()),
            Action::Call(Call { operator, pass, round: None, .. })
            | Action::Halo { operator, pass: pass @ Pass::Backward, .. } => {
                self.compare_call(operator, pass, &step.outputs)
            }
            _ => Ok(()),
        }
    }

    fn read(&self, buffer: BufferId) -> Stepped<&Shards> {
        self.buffers[buffer].as_ref().ok_or_else(|| "it reads a buffer that no earlier step wrote".to_owned())
    }

    /// The tensor whose value or gradient a buffer holds.
    fn tensor(&self, buffer: BufferId) -> Stepped<TensorId> {
        match self.program.buffers[buffer].content {
            Content::Value(tensor) | Content::Gradient(tensor) => Ok(tensor),
            _ => Err("it is given neither a value nor a gradient".to_owned()),
        }
    }

    /// Gives each device its shard of something that comes from outside the program.
    fn deal(&self, tensor: TensorId, whole: &Values, layout: &Layout) -> Shards {
        Shards::deal(whole, &self.flow.shapes[tensor], layout, &self.program.mesh)
    }

    fn emit(&mut self, buffer: BufferId) -> Stepped {
        let (tensor, layout) = (self.tensor(buffer)?, &self.program.buffers[buffer].layout);
        self.delivered[tensor] = true;
        let shards = self.read(buffer)?.clone();
        let compared = self.compare(&shards, layout, Content::Value(tensor), self.reference.value(tensor));
        if let Ok(whole) = shards.assemble(&self.flow.shapes[tensor], layout, &self.program.mesh) {
            self.run
                .outputs
                .push((tensor, lengths::resized(&Arc::new(whole), self.reference.shape(tensor)).as_ref().clone()));
        }
        compared
    }

    /// The optimizer pairs each stored number with the gradient's at the same place, whatever the gradient's layout says.
    fn update(&mut self, value: BufferId, gradient: BufferId) -> Stepped {
        let (parameter, layout) = (self.tensor(value)?, &self.program.buffers[value].layout);
        self.delivered[parameter] = true;
        let shards = self.read(gradient)?.clone();
        self.compare(&shards, layout, Content::Gradient(parameter), &self.reference.gradient(parameter))
    }
}
