//! The backward pass, derived from the forward graph.

use shardwise_graph::{Kept, OperatorId, TensorId, Traffic};
use shardwise_layout::{Axes, Layout};
use smallvec::smallvec;

use super::stages::Chunk;
use super::{Buffers, Lowering};
use crate::{Action, BufferId, Content, Pass};

impl Lowering<'_> {
    pub(super) fn backward(&mut self, chunk: &Chunk) {
        let flow = self.flow;
        self.forget(chunk);
        let seeded = chunk.outputs.iter().copied().filter(|&output| flow.elements[output].gradient);
        let read = chunk.operators.iter().flat_map(|&operator| {
            let inputs = flow.graph.operators[operator].inputs.iter().zip(&flow.node(operator).inputs);
            inputs.filter(|(_, element)| element.gradient).map(|(&tensor, _)| tensor)
        });
        let roots = read.chain(seeded.clone()).filter_map(|tensor| flow.root_of(tensor));
        roots.filter(|&(root, _)| flow.is_parameter(root)).for_each(|(root, _)| self.copies(root).missing_terms += 1);
        for output in seeded {
            let layout = self.output_layout(output);
            let layout = if self.transposed.is_some() { layout.dual(&self.sharding.mesh) } else { layout };
            let seed = self.out.buffer(Content::Gradient(output), layout, None);
            self.out.step(Action::Seed, smallvec![], smallvec![seed]);
            self.add_term(output, seed);
        }
        let operators = chunk.operators.iter().rev().filter(|&&operator| flow.node(operator).has_backward());
        operators.for_each(|&operator| self.differentiate(operator));
    }

    fn differentiate(&mut self, operator: OperatorId) {
        if self.flow.tables.answers(operator) {
            return self.return_gradients();
        }
        self.recall(operator);
        self.out.serves = operator;
        let (node, own, strategy) =
            (self.flow.node(operator), &self.flow.graph.operators[operator], self.strategy(operator));
        let passing = match &self.sharding.staging.microbatches {
            Some((_, batching)) if batching.passes_terms(operator) => self.out.program.microbatch_axis(),
            _ if self.transposed.is_some() => strategy.0.repeated_axes() & self.sharding.mesh.live_axes(),
            _ => Axes::NONE,
        };
        let mut arriving = Buffers::new();
        for (index, &output) in own.outputs.iter().enumerate() {
            self.settle_terms(output);
            if let Some(gradient) = self.copies(output).gradient {
                let layout = node.refined.output(index, strategy).gradient.partial(passing);
                arriving.push(self.route(output, gradient, &layout));
            }
        }
        let mut extras = self.extras[operator].clone().into_iter();
        let mut inputs: Buffers = (node.kept())
            .filter_map(|kept| match *kept {
                Kept::Input(input) => Some(self.input(operator, input)),
                Kept::Output(output) => self.copies(own.outputs[output]).source,
                Kept::Extra { .. } => extras.next(),
            })
            .collect();
        inputs.extend(arriving);

        let wanted = || own.inputs.iter().enumerate().filter(|&(index, _)| node.inputs[index].gradient);
        let terms: Buffers = wanted()
            .map(|(index, &tensor)| {
                let layout = node.refined.input(index, strategy).gradient.partial(passing);
                self.out.buffer(Content::Gradient(tensor), layout, None)
            })
            .collect();
        if node.refined.rule.traffic == Traffic::View {
            self.out.share(terms[0], inputs[0]);
        }
        let widened = node.inputs[0].gradient.then(|| self.out.widened(operator, strategy)).flatten();
        let written = widened.into_iter().chain(terms[widened.iter().count()..].iter().copied()).collect();
        self.out.call(operator, strategy, Pass::Backward, inputs, written);
        if let Some(widened) = widened {
            self.out.halo(operator, strategy, Pass::Backward, widened, terms[0]);
        }
        wanted().zip(terms).for_each(|((_, &tensor), term)| self.add_term(tensor, term));
    }

    /// Adds one consumer's term to the gradient of a tensor's root.
    fn add_term(&mut self, tensor: TensorId, term: BufferId) {
        let (root, _) = self.flow.root_of(tensor).expect("a tensor with a gradient depends on a parameter");
        let term = self.views(tensor, root).into_iter().fold(term, |term, view| self.undo_view(view, term));
        if !self.defer_term(root, term) {
            self.add_to_gradient(root, term);
        }
    }

    pub(super) fn add_to_gradient(&mut self, root: TensorId, term: BufferId) {
        let layout: &Layout = &self.holding(root).used.gradient;
        let mut sum = self.route(root, term, layout);
        if let Some(earlier) = self.copies(root).gradient {
            sum = self.out.derive(Action::Add, smallvec![earlier, sum], layout.clone(), self.flow.elements[root].dtype);
        }
        let copies = self.copies(root);
        copies.gradient = Some(sum);
        if let Some(missing) = copies.missing_terms.checked_sub(1) {
            copies.missing_terms = missing;
            if missing == 0 {
                self.flush(root, sum);
            }
        }
    }

    /// A backward pass is linear in its gradient, so a partial gradient passes through work that is repeated.
    fn undo_view(&mut self, view: OperatorId, gradient: BufferId) -> BufferId {
        let (refined, arriving) = (&self.flow.node(view).refined, self.out.layout(gradient));
        let strategy = refined.strategy_for_output(0, &arriving.summed());
        let layout = refined.input(0, &strategy).gradient.partial(arriving.partial_axes());
        let output = self.out.buffer(Content::Gradient(self.flow.graph.operators[view].inputs[0]), layout, None);
        self.out.share(output, gradient);
        self.out.call(view, &strategy, Pass::Backward, smallvec![gradient], smallvec![output]);
        output
    }
}
