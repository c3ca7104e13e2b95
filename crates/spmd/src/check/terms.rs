//! A gradient is the sum of one term from each of its tensor's consumers. This follows which terms a buffer holds.

use std::rc::Rc;

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use shardwise_graph::{OperatorId, TensorId};

use super::{Checked, Checker, Fact, ensure};
use crate::{BufferId, Content, Flow, Role};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Term {
    /// From this input of an operator. A view has none of its own: it hands on those of its consumers.
    Use(OperatorId, usize),
    /// From this output of the graph.
    Seed(usize),
}

/// In order, and each once.
pub(super) type Terms = Rc<[Term]>;

/// Every term, with the tensor whose gradient it is first part of.
fn all<'a>(flow: &'a Flow) -> impl Iterator<Item = (Term, TensorId)> + 'a {
    let operators = flow.graph.operators.iter_enumerated().filter(|&(id, _)| flow.roles[id] != Role::View);
    let uses = operators.flat_map(|(id, operator)| {
        let inputs = operator.inputs.iter().zip(&flow.node(id).inputs).enumerate();
        inputs.filter(|(_, (_, element))| element.gradient).map(move |(input, (&own, _))| (Term::Use(id, input), own))
    });
    let seeds = flow.graph.outputs.iter().enumerate().filter(|&(_, &output)| flow.elements[output].gradient);
    uses.chain(seeds.map(|(index, &output)| (Term::Seed(index), output)))
}

/// A tensor, then the tensor that it is a view of, and so on.
fn viewed<'a>(flow: &'a Flow, tensor: TensorId) -> impl Iterator<Item = TensorId> + 'a {
    std::iter::successors(Some(tensor), |&tensor| {
        let (producer, _) = flow.producers[tensor]?;
        (flow.roles[producer] == Role::View).then(|| flow.graph.operators[producer].inputs[0])
    })
}

pub(super) fn counts(flow: &Flow) -> IndexVec<TensorId, usize> {
    let mut counts = index_vec![0; flow.graph.tensors.len()];
    all(flow).flat_map(|(_, tensor)| viewed(flow, tensor)).for_each(|tensor| counts[tensor] += 1);
    counts
}

impl Checker<'_> {
    /// Those of a gradient that has been written.
    pub(super) fn terms(&self, gradient: BufferId) -> &Terms {
        match &self.facts[gradient] {
            Some(Fact::Gradient(terms)) => terms,
            _ => unreachable!("every step that writes a gradient records its terms"),
        }
    }

    pub(super) fn seed(&mut self, gradient: BufferId) -> Checked {
        let output = self.next_output(gradient, Content::Gradient, &self.seeded)?;
        ensure!(self.flow.elements[self.flow.graph.outputs[output]].gradient, "that output has no gradient");
        self.seeded[output] = true;
        self.write(gradient, Fact::Gradient([Term::Seed(output)].into()))
    }

    pub(super) fn add(&mut self, addends: &[BufferId], sum: BufferId) -> Checked {
        let own = self.buffer(sum);
        ensure!(matches!(own.content, Content::Gradient(_)), "only gradients are added");
        for &term in addends {
            self.expect(term, own.content, &own.layout)?;
            ensure!(self.buffer(term).dtype == own.dtype, "it adds {:?} to {:?}", self.buffer(term).dtype, own.dtype);
        }
        let terms: Terms = addends.iter().flat_map(|&term| self.terms(term).iter()).copied().sorted().collect();
        if let Some((&twice, _)) = terms.iter().tuple_windows().find(|(term, next)| term == next) {
            return Err(format!("it counts the term from {} twice", self.origin(twice)));
        }
        self.write(sum, Fact::Gradient(terms))
    }

    /// A buffer can hold only its own tensor's terms, and none twice, so counting them is enough.
    pub(super) fn is_complete(&self, gradient: BufferId, tensor: TensorId) -> Checked {
        let terms = self.terms(gradient);
        let missing = || {
            let due = all(self.flow).filter(|&(_, first)| viewed(self.flow, first).contains(&tensor));
            due.filter(|(term, _)| !terms.contains(term)).map(|(term, _)| self.origin(term)).join(" and ")
        };
        let name = || self.name(Content::Gradient(tensor));
        ensure!(terms.len() == self.term_counts[tensor], "{} lacks the term from {}", name(), missing());
        Ok(())
    }

    fn origin(&self, term: Term) -> String {
        let graph = self.flow.graph;
        match term {
            Term::Use(operator, input) => format!("input {input} of '{}'", graph.operators[operator].name),
            Term::Seed(output) => format!("the output '{}'", graph.tensors[graph.outputs[output]].name),
        }
    }
}
