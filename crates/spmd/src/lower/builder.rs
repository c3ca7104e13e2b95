//! Appends buffers and steps to a program.

use shardwise_graph::{Combine, DType, FactorId, OperatorId};
use shardwise_layout::{Collective, Hop, Layout, Move, Route, Strategy};
use smallvec::smallvec;

use super::Buffers;
use crate::{Action, Buffer, BufferId, Call, Content, Flow, Pass, Phase, Program, Sharding, Step, When};

pub(super) struct Builder<'a> {
    flow: &'a Flow<'a>,
    pub program: Program,
    /// What the next steps are marked with.
    pub phase: Phase,
    pub chunk: u32,
    pub when: When,
    pub serves: OperatorId,
}

impl<'a> Builder<'a> {
    pub fn new(flow: &'a Flow<'a>, Sharding { mesh, staging, .. }: &Sharding) -> Self {
        let program = Program {
            mesh: mesh.clone(),
            microbatches: staging.microbatches.as_ref().map_or(1, |&(count, _)| count),
            stages: staging.stages,
            chunks: staging.chunks(),
            buffers: Default::default(),
            steps: Vec::new(),
        };
        Self { flow, program, phase: Phase::Forward, chunk: 0, when: When::Each, serves: OperatorId::new(0) }
    }

    pub fn finish(mut self) -> Program {
        for buffer in self.program.buffers.indices() {
            self.program.buffers[buffer].home = self.home(buffer);
        }
        self.program
    }

    pub fn layout(&self, buffer: BufferId) -> &Layout {
        &self.program.buffers[buffer].layout
    }

    pub fn home(&self, mut buffer: BufferId) -> BufferId {
        while self.program.buffers[buffer].home != buffer {
            buffer = self.program.buffers[buffer].home;
        }
        buffer
    }

    /// Puts a buffer, and all that share its memory, in the memory of `other`.
    pub fn share(&mut self, buffer: BufferId, other: BufferId) {
        let home = self.home(buffer);
        self.program.buffers[home].home = self.home(other);
    }

    pub fn make_resident(&mut self, buffer: BufferId) {
        let home = self.home(buffer);
        self.program.buffers[home].resident = true;
    }

    fn push_buffer(&mut self, content: Content, layout: Layout, dtype: DType, elements: u64) -> BufferId {
        let (home, bytes) = (self.program.buffers.next_idx(), elements.saturating_mul(dtype.bytes()));
        self.program.buffers.push(Buffer { content, layout, dtype, bytes, home, resident: false, chunk: self.chunk })
    }

    /// A buffer for a tensor's value, gradient or moments, in the job's type unless another is given.
    pub fn buffer(&mut self, content: Content, layout: Layout, dtype: Option<DType>) -> BufferId {
        let (tensor, copies) = match content {
            Content::Value(tensor) | Content::Gradient(tensor) => (tensor, 1),
            Content::Moments(tensor) => (tensor, self.flow.job.optimizer.moments()),
            Content::Internal(_) => unreachable!("an internal buffer is sized by its factors"),
        };
        let elements = self.flow.shapes[tensor].largest_shard(&layout, &self.program.mesh).saturating_mul(copies);
        self.push_buffer(content, layout, dtype.unwrap_or(self.flow.elements[tensor].dtype), elements)
    }

    pub fn internal(
        &mut self,
        operator: OperatorId,
        strategy: &Strategy,
        factors: &[FactorId],
        dtype: DType,
    ) -> BufferId {
        let points = self.points(operator, strategy, factors);
        self.push_buffer(Content::Internal(operator), strategy.0.clone(), dtype, points)
    }

    fn points(&self, operator: OperatorId, strategy: &Strategy, factors: &[FactorId]) -> u64 {
        self.flow
            .node(operator)
            .refined
            .local_points(factors, strategy, &self.program.mesh)
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// A buffer for the first input or its gradient with a halo, if the strategy needs one.
    pub fn widened(&mut self, operator: OperatorId, strategy: &Strategy) -> Option<BufferId> {
        let node = self.flow.node(operator);
        let halo = node.refined.halo(strategy, &self.program.mesh)?;
        Some(self.push_buffer(Content::Internal(operator), strategy.0.clone(), node.inputs[0].dtype, halo.widened))
    }

    pub fn halo(&mut self, operator: OperatorId, strategy: &Strategy, pass: Pass, input: BufferId, output: BufferId) {
        let axes = self.flow.node(operator).refined.halo_axes(strategy);
        self.step(Action::Halo { operator, axes, pass }, smallvec![input], smallvec![output]);
    }

    pub fn step(&mut self, action: Action, inputs: Buffers, outputs: Buffers) {
        let &mut Self { phase, chunk, when, serves, .. } = self;
        self.program.steps.push(Step { phase, chunk, when, serves, action, inputs, outputs, background: false });
    }

    /// A step whose output is like `inputs[0]` but for its layout and type.
    pub fn derive(&mut self, action: Action, inputs: Buffers, layout: Layout, dtype: DType) -> BufferId {
        let output = self.buffer(self.program.buffers[inputs[0]].content, layout, Some(dtype));
        self.step(action, inputs, smallvec![output]);
        output
    }

    pub fn cast(&mut self, buffer: BufferId, dtype: DType) -> BufferId {
        if self.program.buffers[buffer].dtype == dtype {
            return buffer;
        }
        self.derive(Action::Cast, smallvec![buffer], self.layout(buffer).clone(), dtype)
    }

    pub fn follow(&mut self, buffer: BufferId, route: Route) -> BufferId {
        let dtype = self.program.buffers[buffer].dtype;
        route.into_iter().fold(buffer, |buffer, Hop { kind, axes, to }| match kind {
            Move::Exchange(Collective::AllReduce) if axes == self.program.microbatch_axis() => {
                self.accumulate(buffer, dtype)
            }
            _ => self.derive(Action::Move { kind, axes }, smallvec![buffer], to, dtype),
        })
    }

    /// Adds this microbatch's term to a total of this type.
    pub fn accumulate(&mut self, term: BufferId, dtype: DType) -> BufferId {
        let layout = self.layout(term).clone().repeat(self.program.microbatch_axis());
        let total = self.derive(Action::Accumulate, smallvec![term], layout, dtype);
        self.make_resident(total);
        total
    }

    /// Takes a value or a gradient to `to` by the direct route.
    pub fn go(&mut self, buffer: BufferId, to: &Layout) -> BufferId {
        let (Content::Value(tensor) | Content::Gradient(tensor)) = self.program.buffers[buffer].content else {
            unreachable!("only values and gradients change layout")
        };
        let route = Hop::direct(&self.flow.shapes[tensor], self.layout(buffer), to);
        self.follow(buffer, route)
    }

    /// Runs one pass of an operator, after the rounds of statistics that its strategy needs.
    pub fn call(
        &mut self,
        operator: OperatorId,
        strategy: &Strategy,
        pass: Pass,
        mut inputs: Buffers,
        outputs: Buffers,
    ) {
        let node = self.flow.node(operator);
        let call = |round| Action::Call(Call { operator, strategy: strategy.clone(), pass, round });
        let axes = node.refined.statistics_axes(strategy);
        if !axes.is_empty() {
            for (round, &combine) in node.rounds(pass).iter().enumerate() {
                let (dtype, share) = node.share(pass, combine, strategy, &self.program.mesh);
                let shares = if combine == Combine::Join { self.program.mesh.group_size(axes) } else { 1 };
                let [local, combined] = [share, share.saturating_mul(shares)]
                    .map(|words| self.push_buffer(Content::Internal(operator), strategy.0.clone(), dtype, words));
                self.step(call(Some(round)), inputs.clone(), smallvec![local]);
                self.step(Action::Combine { combine, axes }, smallvec![local], smallvec![combined]);
                inputs.push(combined);
            }
        }
        self.step(call(None), inputs, outputs);
    }
}
