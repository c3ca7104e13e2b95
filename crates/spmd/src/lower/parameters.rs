//! A parameter's life: stored, cast and gathered for use, its gradient summed, and updated.
//!
//! Each chunk that reads a parameter stores it.

use itertools::Itertools;
use shardwise_graph::TensorId;
use smallvec::smallvec;

use super::overlap::Chain;
use super::{Buffers, Lowering};
use crate::{Action, BufferId, Content, When};

impl Lowering<'_> {
    /// A buffer that lies with a parameter's state for the whole step.
    fn state(&mut self, parameter: TensorId, content: Content) -> BufferId {
        let layout = self.holding(parameter).storage.state.clone();
        let buffer = self.out.buffer(content, layout, Some(self.flow.elements[parameter].stored_dtype()));
        self.out.make_resident(buffer);
        buffer
    }

    /// Brings a parameter into the type and layout in which it is used. A copy at rest serves all microbatches.
    pub(super) fn fetch(&mut self, parameter: TensorId) -> BufferId {
        let (holding, element) = (self.holding(parameter), self.flow.elements[parameter]);
        let first = self.out.program.steps.len();
        if self.copies(parameter).source.is_none() {
            self.copies(parameter).source = Some(self.state(parameter, Content::Value(parameter)));
        }
        let copies = self.copies(parameter);
        let mut buffer = copies.rest.or(copies.source).expect("it is stored by now");
        let is_lasting = holding.has_copy_at_rest(element) && self.out.program.microbatches > 1;
        self.out.when = if is_lasting { When::First } else { When::Each };
        buffer = self.out.cast(buffer, element.dtype);
        buffer = self.out.go(buffer, &holding.storage.rest);
        self.out.when = When::Each;
        if is_lasting {
            self.out.make_resident(buffer);
        }
        if holding.has_copy_at_rest(element) {
            self.copies(parameter).rest = Some(buffer);
        }
        buffer = self.out.go(buffer, &holding.used.value.summed());
        self.fetches.extend(Chain::take(&mut self.out.program, first));
        self.out.go(buffer, &holding.used.value)
    }

    /// Sums a parameter's finished gradient over the microbatches and the devices, and leaves it with the parameter's state.
    pub(super) fn flush(&mut self, parameter: TensorId, gradient: BufferId) {
        let (storage, dtype) = (&self.holding(parameter).storage, self.flow.elements[parameter].stored_dtype());
        let lasting = self.state(parameter, Content::Gradient(parameter));
        let (term, mut first) = (self.out.layout(gradient).clone(), self.out.program.steps.len());
        let wide = if self.out.program.microbatches == 1 {
            self.out.cast(gradient, dtype)
        } else if storage.whole_gradient || term.cut_axes() == storage.state.cut_axes() {
            first += 1;
            self.out.accumulate(gradient, dtype)
        } else {
            let wide = self.out.cast(gradient, dtype);
            let piece =
                self.out.go(wide, &storage.state.clone().partial(term.partial_axes() - storage.state.cut_axes()));
            self.out.accumulate(piece, dtype)
        };
        if storage.whole_gradient {
            self.out.make_resident(wide);
        }
        let summing = self.out.program.steps.len();
        self.out.when = if self.out.program.microbatches > 1 { When::Last } else { When::Each };
        self.copies(parameter).gradient = Some(self.out.go(wide, &storage.state));
        self.out.when = When::Each;
        // Once it is cut as the state is, the gradient is summed in place.
        let written = self.out.program.steps[summing..].iter().map(|step| step.outputs[0]);
        for buffer in written.chain([wide]).collect_vec() {
            if self.out.layout(buffer).cut_axes() == storage.state.cut_axes() {
                self.out.share(buffer, lasting);
            }
        }
        if storage.whole_gradient && self.flow.job.software.is_megatron() {
            self.out.share(lasting, wide);
        }
        self.flushes.extend(Chain::take(&mut self.out.program, first));
    }

    pub(super) fn update_parameters(&mut self) {
        let stored = self.copies.iter().filter(|&(&(_, root), _)| self.flow.is_parameter(root));
        let stored = stored.filter_map(|(&(chunk, root), own)| Some((root, chunk, own.source?, own.gradient)));
        for copies in stored.sorted_unstable().collect_vec().chunk_by(|a, b| a.0 == b.0) {
            let (parameter, terms): (_, Buffers) = (copies[0].0, copies.iter().filter_map(|copy| copy.3).collect());
            let Some(&(mut gradient)) = terms.first() else { continue };
            let first_use = self.flow.roots[parameter].as_ref().and_then(|root| root.uses.first());
            self.out.serves = first_use.map_or(self.out.serves, |used| used.operator);
            if copies.len() > 1 {
                let own = self.out.program.buffers[gradient].clone();
                self.out.chunk = own.chunk;
                gradient = self.out.derive(Action::Pool, terms, own.layout, own.dtype);
                self.out.share(gradient, own.home);
            }
            for &(_, chunk, value, _) in copies {
                self.out.chunk = chunk;
                let moments = self.state(parameter, Content::Moments(parameter));
                self.out.step(Action::Update, smallvec![value, gradient, moments], smallvec![]);
            }
        }
    }
}
