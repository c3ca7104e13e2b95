//! A program as one rank's steps.

mod calls;
mod gradients;
mod microbatches;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwise_graph::{DType, OperatorId, Source, TensorId, Values};
use shardwise_layout::{Axes, Hop, Layout, Move, Shape};
use shardwise_spmd::{self as spmd, Action, BufferId, Content, Flow, Pass, Phase, Program, When};

use self::microbatches::Varies;
use super::carry::{recut, same_part};
use super::placement::nearest;
use super::{Cargo, Home, Output, Placed, Rank, Region, Step, Steps, Work, tables};
use crate::Error;

/// Tensors in a message start at a multiple of this many bytes, as an allocator would place them.
const ALIGNMENT: u64 = 256;

struct Export<'a> {
    owner: &'a Rank<'a>,
    /// On the program's mesh, where each microbatch of a device is a rank.
    rank: u64,
    flow: &'a Flow<'a>,
    program: &'a Program,
    local: &'a [String],
    out: Steps,
    /// Local tensors are numbered as the program's buffers, and those that it lacks come after them.
    count: usize,
    /// The local tensors that stand for buffers which no step of the program writes as they are.
    replaced: FxHashMap<BufferId, usize>,
    by_products: FxHashMap<OperatorId, usize>,
    /// The operators that run forward in the backward pass.
    run_again: FxHashSet<OperatorId>,
    /// The totals that are kept in `.grad`. All other finished gradients, each with its parameter's stored value.
    homes: FxHashMap<BufferId, Home>,
    finished: FxHashMap<BufferId, BufferId>,
    /// The bytes so far of the message that leaves each chunk in each pass.
    packed: FxHashMap<(u32, bool), u64>,
    emitted: Vec<(usize, Output)>,
    /// What the next steps are marked with.
    chunk: u32,
    when: When,
    is_backward: bool,
    background: bool,
}

pub(super) fn steps(rank: &Rank, flow: &Flow, program: &Program, local: &[String]) -> Result<Steps, Error> {
    let passes = || program.steps.iter().filter(|step| step.phase != Phase::Optimizer);
    let run_again = passes().filter_map(|step| match &step.action {
        Action::Call(call) if call.pass == Pass::Forward && step.phase == Phase::Backward => Some(call.operator),
        _ => None,
    });
    let mut export = Export {
        owner: rank,
        rank: rank.device * program.microbatches,
        flow,
        program,
        local,
        out: Steps {
            microbatches: program.microbatches,
            smaller: microbatches::smaller(flow, program),
            messages: vec![ALIGNMENT; program.chunks as usize - 1],
            ..Steps::default()
        },
        count: program.buffers.len(),
        replaced: FxHashMap::default(),
        by_products: FxHashMap::default(),
        run_again: run_again.collect(),
        homes: FxHashMap::default(),
        finished: FxHashMap::default(),
        packed: FxHashMap::default(),
        emitted: Vec::new(),
        chunk: 0,
        when: When::Each,
        is_backward: false,
        background: false,
    };
    export.find_gradients()?;
    let written: FxHashSet<_> = passes().flat_map(|step| &step.outputs).collect();
    for step in passes() {
        (export.chunk, export.is_backward) = (step.chunk, step.phase == Phase::Backward);
        (export.when, export.background) = (When::First, false);
        for &stored in step.inputs.iter().filter(|input| !written.contains(input)) {
            export.parameter(stored)?;
        }
        (export.when, export.background) = (step.when, step.background);
        export.step(step)?;
        step.outputs.iter().try_for_each(|&output| export.deliver(output))?;
    }
    let outputs = export.emitted.into_iter().sorted_by_key(|&(at, _)| at).dedup_by(|a, b| a.0 == b.0);
    Ok(Steps { outputs: outputs.map(|(_, output)| output).collect(), ..export.out })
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

    fn is_own(&self) -> bool {
        self.program.stage_of(self.chunk) == self.owner.stage
    }

    fn is_first(&self, axes: Axes) -> bool {
        axes.iter().all(|axis| self.program.mesh.coordinate(self.rank, axis) == 0)
    }

    /// Of another stage's step, only the group is noted.
    fn push(&mut self, work: Work, inputs: Vec<Option<usize>>, outputs: Vec<Option<usize>>) {
        let &mut Self { chunk, is_backward, background, .. } = self;
        let axes = match &work {
            Work::Move { kind, .. } if [Move::Slice.name(), Move::Zero.name()].contains(kind) => None,
            Work::Move { axes, .. } | Work::Sum { axes } | Work::Halo { axes, .. } => Some(axes),
            Work::Forward { call } | Work::Backward { call } => Some(&call.statistics_axes),
            _ => None,
        };
        self.out.groups.extend(axes.filter(|axes| !axes.is_empty()).map(|axes| (axes.clone(), background)));
        if self.is_own() {
            let when = if self.program.microbatches > 1 { self.when } else { When::Each };
            let variants = Vec::new();
            self.out.steps.push(Step { work, variants, chunk, when, inputs, outputs, is_backward, background });
        }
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
            let output = self.fresh();
            self.carry(kind, axes, &[(shape, [&at, &to], dtype)], vec![Some(id)], vec![Some(output)]);
            (id, at) = (output, to);
        }
        id
    }

    fn carry(
        &mut self,
        kind: Move,
        axes: Axes,
        tensors: &[(&Shape, [&Layout; 2], DType)],
        inputs: Vec<Option<usize>>,
        outputs: Vec<Option<usize>>,
    ) {
        let work = |own: &Self| {
            let cargo = |&(shape, layouts, dtype): &(&Shape, [&Layout; 2], DType)| {
                (Cargo::new(kind, axes, shape, layouts, &own.program.mesh, own.rank), dtype)
            };
            let (cargo, dtypes) = tensors.iter().map(cargo).unzip();
            Work::Move { kind: kind.name(), axes: axes.iter().collect(), cargo, dtypes, is_first: own.is_first(axes) }
        };
        let is_within = (axes & self.program.microbatch_axis()).is_empty();
        self.push_varying(if is_within { Varies::WithSize } else { Varies::WithPlace }, work, inputs, outputs);
    }

    /// A parameter's name and planned shape, the layout in which it is stored, and the one that the program expects.
    fn storage(&self, buffer: BufferId) -> Result<(String, Shape, [Layout; 2]), Error> {
        let (tensor, mesh) = (self.tensor(buffer), &self.program.mesh);
        let (name, now) = (self.flow.graph.tensors[tensor].name.clone(), &self.flow.shapes[tensor]);
        let unplanned = || (now.clone(), Layout::repeated(&self.owner.mesh));
        let (shape, stored) = self.owner.stored(&name)?.unwrap_or_else(unplanned);
        let state = &self.program.buffers[buffer].layout;
        let expected = recut(now, state, mesh, |part| same_part(now, part, state.pieces(part, mesh), &shape));
        Ok((name, shape, [self.lifted(stored), expected]))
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

    fn step(&mut self, step: &spmd::Step) -> Result<(), Error> {
        let (program, flow) = (self.program, self.flow);
        let (inputs, outputs) = (self.ids(&step.inputs), self.ids(&step.outputs));
        let pairs = || step.inputs.iter().zip(&step.outputs).map(|(&from, &to)| (from, to));
        match &step.action {
            Action::Load => self.load(step.outputs[0]),
            // A kernel combines its own statistics, so that it need not start again for each round.
            Action::Call(spmd::Call { round: Some(_), .. }) | Action::Combine { .. } => {}
            // The optimizer is the user's, and the runtime pools what several stages store.
            Action::Update | Action::Pool => {}
            Action::Call(call) if call.pass == Pass::Forward => self.forward(call, inputs, outputs),
            Action::Call(call) => self.backward(call, inputs, outputs),
            &Action::Move { kind, axes } => {
                let (in_place, moved): (Vec<_>, Vec<_>) = pairs().partition(|(from, _)| self.homes.contains_key(from));
                let cargo = |&(from, to): &(BufferId, BufferId)| {
                    let layouts = [from, to].map(|buffer| &program.buffers[buffer].layout);
                    (&flow.shapes[self.tensor(from)], layouts, program.buffers[to].dtype)
                };
                let cargo = moved.iter().map(cargo).collect_vec();
                let sides =
                    |pairs: &[_]| pairs.iter().map(|&(from, to)| (Some(self.id(from)), Some(self.id(to)))).unzip();
                let [(totals, sums), (inputs, outputs)] = [&in_place[..], &moved[..]].map(sides);
                if !in_place.is_empty() {
                    self.push(Work::Sum { axes: axes.iter().collect() }, totals, sums);
                }
                if !moved.is_empty() {
                    self.carry(kind, axes, &cargo, inputs, outputs);
                }
            }
            Action::Cast => pairs().for_each(|(from, to)| {
                self.push(Work::Cast { dtype: program.buffers[to].dtype }, self.ids(&[from]), self.ids(&[to]));
            }),
            &Action::Halo { operator, axes, pass } => {
                self.push(self.halo(operator, &step.halo_strategy(program), axes, pass), inputs, outputs);
            }
            Action::Accumulate => pairs().for_each(|(term, total)| {
                let work =
                    Work::Accumulate { dtype: program.buffers[total].dtype, home: self.homes.get(&total).cloned() };
                self.push(work, self.ids(&[term]), self.ids(&[total]));
            }),
            Action::Send => self.send(step.inputs[0], step.outputs[0]),
            &Action::Tables(own) => self.push(tables::work(own, flow, &program.mesh, self.rank), inputs, outputs),
            Action::Add => self.push(Work::Add, inputs, outputs),
            Action::Wait => self.push(Work::Wait, inputs, outputs),
            Action::Emit => {
                let (tensor, output, shown) = self.output(step.inputs[0]);
                let (buffer, shape) = (&program.buffers[step.inputs[0]], &flow.shapes[tensor]);
                if self.differs_by_microbatch(&buffer.layout) {
                    return Err(Error::Options(format!(
                        "the model keeps '{}' for each sample, which microbatches cannot do: plan with microbatches=1",
                        flow.graph.tensors[tensor].name
                    )));
                }
                let id =
                    self.go(self.id(step.inputs[0]), buffer.dtype, shape, &buffer.layout, &self.lifted(shown.clone()));
                self.push(Work::Emit { output }, vec![Some(id)], Vec::new());
                let placed = Placed::new(shape, &shown, &self.owner.mesh, self.owner.device);
                let (has_gradient, stage) = (flow.elements[tensor].gradient, program.stage_of(step.chunk));
                self.emitted.push((output, Output { placed, dtype: buffer.dtype, has_gradient, stage }));
            }
            Action::Seed => {
                let ((tensor, output, shown), buffer) =
                    (self.output(step.outputs[0]), &program.buffers[step.outputs[0]]);
                let id = self.derive(Work::Seed { output, dtype: buffer.dtype }, None);
                let id = self.go(id, buffer.dtype, &flow.shapes[tensor], &self.lifted(shown), &buffer.layout);
                self.replaced.insert(step.outputs[0], id);
            }
        }
        Ok(())
    }

    /// All that crosses between two chunks is one message, with room for the largest shards.
    fn send(&mut self, sent: BufferId, received: BufferId) {
        let own = &self.program.buffers[received];
        let packed = self.packed.entry((self.chunk, self.is_backward)).or_default();
        let offset = std::mem::replace(packed, *packed + own.bytes.next_multiple_of(ALIGNMENT));
        let message = &mut self.out.messages[self.chunk.min(own.chunk) as usize];
        *message = (*message).max(*packed);
        self.push(Work::Send { offset }, self.ids(&[sent]), Vec::new());
        self.chunk = own.chunk;
        let shape = &self.flow.shapes[self.tensor(received)];
        let local = |it: &Self| shape.local(&own.layout, &it.program.mesh, it.rank);
        let work = |it: &Self| Work::Receive { offset, shape: local(it), dtype: own.dtype };
        self.push_varying(Varies::WithSize, work, Vec::new(), self.ids(&[received]));
    }

    /// A graph output, its place among them, and the layout in which users see it.
    fn output(&self, buffer: BufferId) -> (TensorId, usize, Layout) {
        let (tensor, layout) = (self.tensor(buffer), self.program.buffers[buffer].layout.summed());
        let place = self.flow.graph.outputs.iter().position(|&own| own == tensor).expect("the program was checked");
        (tensor, place, nearest(&self.flow.shapes[tensor], &self.program.on_devices(&layout), &self.owner.mesh))
    }

    fn load(&mut self, buffer: BufferId) {
        let (id, own) = (self.tensor(buffer), &self.program.buffers[buffer]);
        let (tensor, shape, whole) = (&self.flow.graph.tensors[id], &self.flow.shapes[id], &self.program.mesh);
        let (whole, dtype, is_input) = (Layout::repeated(whole), own.dtype, tensor.source != Source::Constant);
        self.when = When::First;
        let mut loaded = match tensor.values.as_deref().filter(|_| !is_input) {
            Some(values) => {
                let (floats, integers) = match values {
                    Values::Float(floats) => (floats.iter().copied().collect(), Vec::new()),
                    Values::Int(integers) => (Vec::new(), integers.iter().copied().collect()),
                };
                self.derive(Work::Constant { floats, integers, shape: tensor.ty.shape.clone(), dtype }, None)
            }
            None => {
                self.out.buffers.extend((!is_input).then(|| tensor.name.clone()));
                let given = self.derive(Work::Load { name: tensor.name.clone(), is_input }, None);
                self.derive(Work::Cast { dtype }, Some(given))
            }
        };
        let mut at = whole.clone();
        let mut local = self.owner.plan.inputs.iter().filter(|input| is_input && self.local.contains(&input.name));
        if let Some(input) = local.find(|input| input.name == tensor.name) {
            if shape.parts_of(input.batch_dimension).len() == 1 {
                at = self.owner.by_samples(input, shape, input.batch_dimension);
            } else {
                let plain = Shape::plain(shape.sizes());
                loaded = self.go(
                    loaded,
                    dtype,
                    &plain,
                    &self.owner.by_samples(input, &plain, input.batch_dimension),
                    &whole,
                );
            }
        }
        let loaded = if self.differs_by_microbatch(&own.layout) {
            let ranks = self.rank..self.rank + self.program.microbatches;
            let regions = ranks.map(|rank| Region::new(shape, &own.layout, &self.program.mesh, rank)).collect();
            let shards = self.derive(Work::Deal { regions }, Some(loaded));
            self.when = When::Each;
            self.derive(Work::Pick, Some(shards))
        } else {
            self.go(loaded, dtype, shape, &at, &own.layout)
        };
        self.replaced.insert(buffer, loaded);
    }
}
