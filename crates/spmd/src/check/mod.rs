//! Proves that a program computes what its graph does, from the operators' rules alone.
//!
//! The checker plays the steps in order and accepts a buffer's content and layout only when they follow from those of
//! the buffers that its step reads. It shares no code with the search, the routes or the lowering, so that a fault in
//! them cannot hide itself.

mod calls;
mod halo;
mod moves;
mod tables;
mod terms;
mod turns;

use index_vec::{IndexVec, index_vec};
use rustc_hash::FxHashSet;
use shardwise_graph::{OperatorId, Source, TensorId};
use shardwise_layout::{Layout, Placement, Strategy};

use self::calls::Statistic;
pub use self::tables::check_blocks;
use self::terms::Terms;
use self::turns::Validity;
use crate::tables::TableStep;
use crate::{Action, Buffer, BufferId, Content, Flow, Pass, Program, Step};

/// Why a program does not compute what its graph does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the program is wrong at {place}: {cause}")]
pub struct CheckError {
    /// The step, with its operator or tensor.
    pub place: String,
    pub cause: String,
}

/// The error is the cause.
type Checked<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($condition:expr, $($cause:tt)+) => {
        if !$condition {
            return Err(format!($($cause)+));
        }
    };
}
use ensure;

/// Takes time in proportion to the number of steps.
pub fn check(program: &Program, flow: &Flow) -> Result<(), CheckError> {
    let at = |place: &str| {
        let place = place.to_owned();
        |cause| CheckError { place, cause }
    };
    let mut checker = Checker::new(program, flow);
    checker.start().map_err(at("its start"))?;
    for (index, step) in program.steps.iter().enumerate() {
        checker
            .step(step)
            .and_then(|()| checker.take_turn(step, index.checked_sub(1).map(|earlier| &program.steps[earlier])))
            .map_err(|cause| at(&format!("step {index} ({})", step.describe(program, flow.graph)))(cause))?;
    }
    checker.finish().map_err(at("its end"))
}

/// What is known of a written buffer beyond its content and layout.
#[derive(Clone, PartialEq)]
enum Fact {
    /// A parameter's value or moments, as they are kept between steps.
    Stored,
    Value,
    Gradient(Terms),
    /// This one of an operator's by-products.
    Extra(usize),
    Statistic(Statistic),
    /// An operator's first input, or that input's gradient, with its halo.
    Widened(Pass),
    /// What this step of the placed tables wrote.
    Parcels(TableStep),
    /// A placed table's gradient, or one device's term of it.
    TableGradient {
        is_term: bool,
    },
}

struct Checker<'a> {
    program: &'a Program,
    flow: &'a Flow<'a>,
    facts: IndexVec<BufferId, Option<Fact>>,
    /// How each operator ran forward.
    strategies: IndexVec<OperatorId, Option<&'a Strategy>>,
    /// How many terms each tensor's gradient is the sum of.
    term_counts: IndexVec<TensorId, usize>,
    validity: IndexVec<BufferId, Validity>,
    /// Parameters, each with a chunk that stores it.
    stored: FxHashSet<(TensorId, u32)>,
    updated: FxHashSet<(TensorId, u32)>,
    /// By graph output.
    emitted: Vec<bool>,
    seeded: Vec<bool>,
}

impl<'a> Checker<'a> {
    fn new(program: &'a Program, flow: &'a Flow<'a>) -> Self {
        let graph = flow.graph;
        Self {
            program,
            flow,
            facts: index_vec![None; program.buffers.len()],
            strategies: index_vec![None; graph.operators.len()],
            term_counts: terms::counts(flow),
            validity: index_vec![Validity::default(); program.buffers.len()],
            stored: FxHashSet::default(),
            updated: FxHashSet::default(),
            emitted: vec![false; graph.outputs.len()],
            seeded: vec![false; graph.outputs.len()],
        }
    }

    /// Checks every layout, and takes the parameters' state as given.
    fn start(&mut self) -> Checked {
        let Program { buffers, steps, .. } = self.program;
        let mut is_written = index_vec![false; buffers.len()];
        steps.iter().flat_map(|step| &step.outputs).for_each(|&output| is_written[output] = true);

        for (id, buffer) in buffers.iter_enumerated() {
            let (name, layout) = (|| buffer.content.describe(self.flow.graph), &buffer.layout);
            ensure!(self.is_well_formed(layout, self.parts(buffer.content)), "{} cannot lie as {layout:?}", name());
            let (Content::Value(tensor) | Content::Moments(tensor)) = buffer.content else { continue };
            if !is_written[id] && buffers[buffer.home].resident && self.flow.is_parameter(tensor) {
                ensure!(layout.partial_axes().is_empty(), "{} is stored as a partial sum", name());
                if buffer.content == Content::Value(tensor) {
                    ensure!(self.stored.insert((tensor, buffer.chunk)), "{} is stored twice", name());
                }
                self.facts[id] = Some(Fact::Stored);
            }
        }
        Ok(())
    }

    fn parts(&self, content: Content) -> usize {
        match content {
            Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor) => {
                self.flow.shapes[tensor].parts.len()
            }
            Content::Internal(operator) => self.flow.node(operator).refined.rule.factors.len(),
        }
    }

    /// It has a placement for each axis, and the cuts of each part follow one another from depth 0.
    fn is_well_formed(&self, layout: &Layout, parts: usize) -> bool {
        let placements = layout.placements();
        let count = |wanted| placements.iter().filter(|&&placement| placement == wanted).count();
        placements.len() == self.program.mesh.rank()
            && placements.iter().all(|&placement| match placement {
                Placement::Cut { part, depth } => {
                    let has_outer = depth == 0 || count(Placement::Cut { part, depth: depth - 1 }) == 1;
                    usize::from(part) < parts && count(placement) == 1 && has_outer
                }
                Placement::Repeated | Placement::Partial => true,
            })
    }

    fn step(&mut self, step: &'a Step) -> Checked {
        step.inputs.iter().try_for_each(|&input| self.read(input))?;
        match (&step.action, &step.inputs[..], &step.outputs[..]) {
            (Action::Load, [], &[output]) => self.load(output),
            (Action::Call(call), inputs, outputs) => self.call(call, inputs, outputs),
            (&Action::Halo { operator, axes, pass }, &[input], &[output]) => {
                self.halo(operator, axes, pass, [input, output])
            }
            (&Action::Combine { combine, axes }, &[input], &[output]) => self.combine(combine, axes, input, output),
            (&Action::Move { kind, axes }, inputs, outputs) if inputs.len() == outputs.len() => {
                inputs.iter().zip(outputs).try_for_each(|(&input, &output)| self.relocate(kind, axes, input, output))
            }
            (Action::Cast, inputs, outputs) if inputs.len() == outputs.len() => {
                inputs.iter().zip(outputs).try_for_each(|(&input, &output)| self.cast(input, output))
            }
            (Action::Accumulate, inputs, outputs) if inputs.len() == outputs.len() => {
                inputs.iter().zip(outputs).try_for_each(|(&term, &total)| self.accumulate(term, total))
            }
            (Action::Send, &[input], &[output]) => self.cast(input, output),
            (Action::Add, addends @ [_, _], &[sum]) | (Action::Pool, addends, &[sum]) => self.add(addends, sum),
            (Action::Emit, &[input], []) => self.emit(input),
            (Action::Seed, [], &[output]) => self.seed(output),
            (&Action::Tables(step), inputs, outputs) => self.table_step(step, inputs, outputs),
            (Action::Wait, _, []) => Ok(()),
            (Action::Update, &[value, gradient, moments], []) => self.update(value, gradient, moments),
            (_, inputs, outputs) => Err(format!("it cannot read {} buffers and write {}", inputs.len(), outputs.len())),
        }
    }

    fn buffer(&self, id: BufferId) -> &'a Buffer {
        &self.program.buffers[id]
    }

    fn read(&self, id: BufferId) -> Checked {
        let &Buffer { content, chunk, .. } = self.buffer(id);
        ensure!(self.facts[id].is_some(), "it reads {}, which no earlier step wrote", self.show(id));
        let is_updated = matches!(content, Content::Value(tensor) if self.updated.contains(&(tensor, chunk)));
        ensure!(!is_updated, "it reads {} after its update", self.name(content));
        Ok(())
    }

    fn write(&mut self, id: BufferId, fact: Fact) -> Checked {
        ensure!(self.facts[id].replace(fact).is_none(), "it writes {} a second time", self.show(id));
        Ok(())
    }

    /// Checks that a buffer holds this content in this layout.
    fn expect(&self, id: BufferId, content: Content, layout: &Layout) -> Checked {
        let buffer = self.buffer(id);
        let is_right = buffer.content == content && buffer.layout == *layout;
        ensure!(is_right, "it has {} in place of {}", self.show(id), self.show_as(content, layout));
        Ok(())
    }

    /// Writes the same value or gradient in another form.
    fn carry(&mut self, input: BufferId, output: BufferId) -> Checked {
        self.expect(output, self.buffer(input).content, &self.buffer(output).layout)?;
        match self.buffer(input).content {
            Content::Value(_) => self.write(output, Fact::Value),
            Content::Gradient(_) => self.write(output, Fact::Gradient(self.terms(input).clone())),
            other => Err(format!("{} is neither a value nor a gradient", self.name(other))),
        }
    }

    fn load(&mut self, output: BufferId) -> Checked {
        let Buffer { content, layout, .. } = self.buffer(output);
        let is_given = |tensor: TensorId| {
            matches!(self.flow.graph.tensors[tensor].source, Source::Input { .. } | Source::Constant)
        };
        ensure!(matches!(*content, Content::Value(tensor) if is_given(tensor)), "only inputs and constants are loaded");
        ensure!(layout.partial_axes().is_empty(), "it loads a partial sum, {}", self.show(output));
        self.write(output, Fact::Value)
    }

    fn cast(&mut self, input: BufferId, output: BufferId) -> Checked {
        self.expect(output, self.buffer(input).content, &self.buffer(input).layout)?;
        self.carry(input, output)
    }

    /// The first graph output that is not yet `done` and whose value or gradient a buffer holds.
    fn next_output(&self, id: BufferId, content: fn(TensorId) -> Content, done: &[bool]) -> Checked<usize> {
        let buffer = self.buffer(id);
        ensure!(buffer.layout.partial_axes().is_empty(), "{} is a partial sum", self.show(id));
        let mut outputs = self.flow.graph.outputs.iter().zip(done);
        let next = outputs.position(|(&output, &done)| !done && content(output) == buffer.content);
        next.ok_or_else(|| format!("no output of the graph is left for {}", self.name(buffer.content)))
    }

    fn emit(&mut self, input: BufferId) -> Checked {
        let output = self.next_output(input, Content::Value, &self.emitted)?;
        self.emitted[output] = true;
        Ok(())
    }

    fn update(&mut self, value: BufferId, gradient: BufferId, moments: BufferId) -> Checked {
        let is_stored = |id: BufferId| self.facts[id] == Some(Fact::Stored);
        let (Content::Value(parameter), true) = (self.buffer(value).content, is_stored(value)) else {
            return Err(format!("{} is not a parameter as it is stored", self.show(value)));
        };
        self.expect(gradient, Content::Gradient(parameter), &self.buffer(value).layout)?;
        self.expect(moments, Content::Moments(parameter), &self.buffer(value).layout)?;
        self.is_complete(gradient, parameter)?;
        self.updated.insert((parameter, self.buffer(value).chunk));
        Ok(())
    }

    fn finish(&self) -> Checked {
        let graph = self.flow.graph;
        for (&output, &emitted) in graph.outputs.iter().zip(&self.emitted) {
            ensure!(emitted, "the output {} is never emitted", self.name(Content::Value(output)));
        }
        let updated: FxHashSet<_> = self.updated.iter().map(|&(tensor, _)| tensor).collect();
        let stale: FxHashSet<_> = self.stored.difference(&self.updated).map(|&(tensor, _)| tensor).collect();
        for tensor in
            graph.tensors.indices().filter(|&it| self.flow.is_parameter(it) && self.flow.elements[it].gradient)
        {
            let is_updated = updated.contains(&tensor) && !stale.contains(&tensor);
            ensure!(is_updated, "the parameter {} is never updated", self.name(Content::Value(tensor)));
        }
        Ok(())
    }

    fn name(&self, content: Content) -> String {
        content.describe(self.flow.graph)
    }

    fn show(&self, id: BufferId) -> String {
        self.show_as(self.buffer(id).content, &self.buffer(id).layout)
    }

    fn show_as(&self, content: Content, layout: &Layout) -> String {
        match content {
            Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor) => {
                format!("{} as {}", self.name(content), self.flow.shapes[tensor].notation(layout))
            }
            Content::Internal(_) => format!("{} under {:?}", self.name(content), layout.placements()),
        }
    }
}
