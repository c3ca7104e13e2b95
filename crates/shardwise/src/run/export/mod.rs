//! A program as one rank's steps.

mod calls;

use rustc_hash::FxHashMap;
use shardwise_graph::{DType, OperatorId, Source, TensorId, Values};
use shardwise_layout::{Hop, Layout, Shape};
use shardwise_spmd::{self as spmd, Action, BufferId, Content, Flow, Pass, Phase, Program};

use super::carry::{recut, same_part};
use super::placement::nearest;
use super::{Cargo, Placed, Rank, Step, Work};
use crate::Error;

struct Export<'a> {
    rank: &'a Rank<'a>,
    flow: &'a Flow<'a>,
    program: &'a Program,
    local: &'a [String],
    steps: Vec<Step>,
    /// Local tensors are numbered as the program's buffers, and those that it lacks come after them.
    count: usize,
    /// The local tensors that stand for buffers which no step of the program writes as they are.
    replaced: FxHashMap<BufferId, usize>,
    by_products: FxHashMap<OperatorId, usize>,
    is_backward: bool,
    background: bool,
}

pub(super) fn steps(rank: &Rank, flow: &Flow, program: &Program, local: &[String]) -> Result<Vec<Step>, Error> {
    let mut export = Export {
        rank,
        flow,
        program,
        local,
        steps: Vec::new(),
        count: program.buffers.len(),
        replaced: FxHashMap::default(),
        by_products: FxHashMap::default(),
        is_backward: false,
        background: false,
    };
    let (updates, passes): (Vec<_>, Vec<_>) = program.steps.iter().partition(|step| step.phase == Phase::Optimizer);
    let finished: FxHashMap<_, _> = updates.iter().map(|step| (step.inputs[1], step.inputs[0])).collect();
    let written: rustc_hash::FxHashSet<_> = passes.iter().flat_map(|step| &step.outputs).collect();
    for step in &passes {
        (export.is_backward, export.background) = (step.phase == Phase::Backward, false);
        for &stored in step.inputs.iter().filter(|input| !written.contains(input)) {
            export.parameter(stored)?;
        }
        export.background = step.background;
        export.step(step);
        for (&gradient, &stored) in step.outputs.iter().filter_map(|output| finished.get_key_value(output)) {
            export.deliver(gradient, stored)?;
        }
    }
    Ok(export.steps)
}

impl<'a> Export<'a> {
    fn id(&self, buffer: BufferId) -> usize {
        self.replaced.get(&buffer).copied().unwrap_or(buffer.index())
    }

    fn ids(&self, buffers: &[BufferId]) -> Vec<Option<usize>> {
        buffers.iter().map(|&buffer| Some(self.id(buffer))).collect()
    }

    fn fresh(&mut self) -> usize {
        self.count += 1;
        self.count - 1
    }

    fn push(&mut self, work: Work, inputs: Vec<Option<usize>>, outputs: Vec<Option<usize>>) {
        self.steps.push(Step { work, inputs, outputs, is_backward: self.is_backward, background: self.background });
    }

    fn derive(&mut self, work: Work, input: Option<usize>) -> usize {
        let output = self.fresh();
        self.push(work, Vec::from_iter(input.map(Some)), vec![Some(output)]);
        output
    }

    /// The tensor whose value or gradient a buffer holds.
    fn tensor(&self, buffer: BufferId) -> TensorId {
        match self.program.buffers[buffer].content {
            Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor) => tensor,
            Content::Internal(_) => unreachable!("only an operator's own calls touch its internal results"),
        }
    }

    /// Bridges the layout that the program has and one that users see. Mostly they are the same.
    fn go(&mut self, mut id: usize, dtype: DType, shape: &Shape, from: &Layout, to: &Layout) -> usize {
        let mut at = from.clone();
        for Hop { kind, axes, to } in Hop::direct(shape, from, to) {
            let cargo = vec![Cargo::new(kind, axes, shape, [&at, &to], &self.program.mesh, self.rank.rank)];
            let work = Work::Move { kind: kind.name(), axes: axes.iter().collect(), cargo, dtypes: vec![dtype] };
            (id, at) = (self.derive(work, Some(id)), to);
        }
        id
    }

    /// A parameter's name and planned shape, the layout in which it is stored, and the one that the program expects.
    fn storage(&self, buffer: BufferId) -> Result<(String, Shape, [Layout; 2]), Error> {
        let (tensor, mesh) = (self.tensor(buffer), &self.program.mesh);
        let (name, now) = (self.flow.graph.tensors[tensor].name.clone(), &self.flow.shapes[tensor]);
        let (shape, stored) = self.rank.stored(&name)?.unwrap_or_else(|| (now.clone(), Layout::repeated(mesh)));
        let state = &self.program.buffers[buffer].layout;
        let expected = recut(now, state, mesh, |part| same_part(now, part, state.pieces(part, mesh), &shape));
        Ok((name, shape, [stored, expected]))
    }

    fn parameter(&mut self, buffer: BufferId) -> Result<(), Error> {
        if !self.replaced.contains_key(&buffer) {
            let ((name, shape, [stored, expected]), dtype) =
                (self.storage(buffer)?, self.program.buffers[buffer].dtype);
            let id = self.derive(Work::Parameter { name }, None);
            let id = self.derive(Work::Cast { dtype }, Some(id));
            let id = self.go(id, dtype, &shape, &stored, &expected);
            self.replaced.insert(buffer, id);
        }
        Ok(())
    }

    fn deliver(&mut self, gradient: BufferId, value: BufferId) -> Result<(), Error> {
        let (name, shape, [stored, expected]) = self.storage(value)?;
        let id = self.go(self.id(gradient), self.program.buffers[gradient].dtype, &shape, &expected, &stored);
        self.push(Work::Deliver { name }, vec![Some(id)], Vec::new());
        Ok(())
    }

    fn step(&mut self, step: &spmd::Step) {
        let (program, flow) = (self.program, self.flow);
        let (inputs, outputs) = (self.ids(&step.inputs), self.ids(&step.outputs));
        let pairs = || step.inputs.iter().zip(&step.outputs).map(|(&from, &to)| (from, to));
        match &step.action {
            Action::Load => self.load(step.outputs[0]),
            // A kernel combines its own statistics, so that it need not start again for each round.
            Action::Call(spmd::Call { round: Some(_), .. }) | Action::Combine { .. } | Action::Update => {}
            Action::Call(call) if call.pass == Pass::Forward => self.forward(call, inputs, outputs),
            Action::Call(call) => self.backward(call, inputs, outputs),
            &Action::Move { kind, axes } => {
                let cargo = |(from, to): (BufferId, BufferId)| {
                    let layouts = [from, to].map(|buffer| &program.buffers[buffer].layout);
                    let shape = &flow.shapes[self.tensor(from)];
                    (Cargo::new(kind, axes, shape, layouts, &program.mesh, self.rank.rank), program.buffers[to].dtype)
                };
                let (cargo, dtypes) = pairs().map(cargo).unzip();
                self.push(
                    Work::Move { kind: kind.name(), axes: axes.iter().collect(), cargo, dtypes },
                    inputs,
                    outputs,
                );
            }
            Action::Cast => pairs().for_each(|(from, to)| {
                self.push(Work::Cast { dtype: program.buffers[to].dtype }, self.ids(&[from]), self.ids(&[to]));
            }),
            &Action::Halo { operator, axes, pass } => {
                self.push(self.halo(operator, &step.halo_strategy(program), axes, pass), inputs, outputs);
            }
            Action::Accumulate | Action::Send | Action::Pool => {
                unreachable!("a plan that is run has one stage and one microbatch")
            }
            Action::Add => self.push(Work::Add, inputs, outputs),
            Action::Wait => self.push(Work::Wait, inputs, outputs),
            Action::Emit => {
                let (tensor, output, shown) = self.output(step.inputs[0]);
                let (buffer, shape) = (&program.buffers[step.inputs[0]], &flow.shapes[tensor]);
                let id = self.go(self.id(step.inputs[0]), buffer.dtype, shape, &buffer.layout, &shown);
                let placed = Placed::new(shape, &shown, &program.mesh, self.rank.rank);
                let (name, has_gradient) = (flow.graph.tensors[tensor].name.clone(), flow.elements[tensor].gradient);
                self.push(Work::Emit { output, name, placed, has_gradient }, vec![Some(id)], Vec::new());
            }
            Action::Seed => {
                let ((tensor, output, shown), buffer) =
                    (self.output(step.outputs[0]), &program.buffers[step.outputs[0]]);
                let id = self.derive(Work::Seed { output, dtype: buffer.dtype }, None);
                let id = self.go(id, buffer.dtype, &flow.shapes[tensor], &shown, &buffer.layout);
                self.replaced.insert(step.outputs[0], id);
            }
        }
    }

    /// A graph output, its place among them, and the layout in which users see it.
    fn output(&self, buffer: BufferId) -> (TensorId, usize, Layout) {
        let (tensor, layout) = (self.tensor(buffer), self.program.buffers[buffer].layout.summed());
        let place = self.flow.graph.outputs.iter().position(|&own| own == tensor).expect("the program was checked");
        (tensor, place, nearest(&self.flow.shapes[tensor], &layout, &self.program.mesh))
    }

    fn load(&mut self, buffer: BufferId) {
        let (id, own) = (self.tensor(buffer), &self.program.buffers[buffer]);
        let (tensor, shape, whole) = (&self.flow.graph.tensors[id], &self.flow.shapes[id], &self.program.mesh);
        let (whole, dtype, is_input) = (Layout::repeated(whole), own.dtype, tensor.source != Source::Constant);
        let mut loaded = match tensor.values.as_deref().filter(|_| !is_input) {
            Some(values) => {
                let (floats, integers) = match values {
                    Values::Float(floats) => (floats.iter().copied().collect(), Vec::new()),
                    Values::Int(integers) => (Vec::new(), integers.iter().copied().collect()),
                };
                self.derive(Work::Constant { floats, integers, shape: tensor.ty.shape.clone(), dtype }, None)
            }
            None => {
                let given = self.derive(Work::Load { name: tensor.name.clone(), is_input }, None);
                self.derive(Work::Cast { dtype }, Some(given))
            }
        };
        let mut at = whole.clone();
        let mut local = self.rank.plan.inputs.iter().filter(|input| is_input && self.local.contains(&input.name));
        if let Some(input) = local.find(|input| input.name == tensor.name) {
            if shape.parts_of(input.batch_dimension).len() == 1 {
                at = self.rank.by_samples(input, shape, input.batch_dimension);
            } else {
                let plain = Shape::plain(shape.sizes());
                loaded =
                    self.go(loaded, dtype, &plain, &self.rank.by_samples(input, &plain, input.batch_dimension), &whole);
            }
        }
        let loaded = self.go(loaded, dtype, shape, &at, &own.layout);
        self.replaced.insert(buffer, loaded);
    }
}
