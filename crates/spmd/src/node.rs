//! An operator as a job sees it: its rule, its types, and which gradients it must give.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_graph::{Combine, DType, Keep, Kept, Leg};
use shardwise_layout::{Mesh, RefinedRule, Strategy};

use crate::Pass;

index_vec::define_index_type! {
    /// Operators that are alike have the same one.
    pub struct NodeId = u32;
}

/// The elements of a tensor as a job computes with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub dtype: DType,
    /// A gradient flows through it.
    pub gradient: bool,
}

impl Element {
    /// The type in which a parameter is stored and its gradient is summed: trained weights have an fp32 master.
    pub fn stored_dtype(self) -> DType {
        if self.gradient && self.dtype.bytes() < 4 { DType::F32 } else { self.dtype }
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub refined: Arc<RefinedRule>,
    pub inputs: Vec<Element>,
    pub outputs: Vec<Element>,
}

impl Node {
    pub fn has_backward(&self) -> bool {
        self.inputs.iter().any(|input| input.gradient)
    }

    /// Run as separate kernels, it computes all its scores, and keeps them twice, with a mask, in place of making them again.
    pub(crate) fn unfused(mut self) -> Self {
        if !self.refined.rule.scores.is_empty() {
            let rule = &mut Arc::make_mut(&mut self.refined).rule;
            for product in &mut rule.products {
                product.triangle = None;
                product.again_for.drain(..product.again_for.len().saturating_sub(2));
            }
            for dtype in [DType::F32, DType::Bool] {
                let what = Kept::Extra { factors: rule.scores.clone(), dtype };
                rule.keeps.push(Keep { what, for_inputs: Vec::from_iter(0..self.inputs.len()) });
            }
        }
        self
    }

    /// Whether any of these inputs needs a gradient.
    pub fn wants(&self, inputs: &[usize]) -> bool {
        inputs.iter().any(|&input| self.inputs[input].gradient)
    }

    /// The rounds of statistics that a pass takes when a normalised or routed factor is cut.
    pub fn rounds(&self, pass: Pass) -> &[Combine] {
        let statistics = &self.refined.rule.statistics;
        let is_needed = || statistics.backward_for.map_or(self.has_backward(), |input| self.wants(&[input]));
        match (pass, &self.refined.rule.routing) {
            (Pass::Forward, _) => &statistics.forward,
            // Gradients go to the experts for their weights' sake or the tokens', and return only for the tokens'.
            (_, Some(routing)) if !self.wants(&[0]) => {
                let weights = self.refined.rule.inputs.iter().positions(|own| own.factors().contains(&routing.experts));
                &statistics.backward[..usize::from(self.wants(&weights.collect_vec()))]
            }
            _ if is_needed() => &statistics.backward,
            _ => &[],
        }
    }

    /// The type and the number of the elements that the busiest device has of one of those rounds.
    pub fn share(&self, pass: Pass, round: Combine, strategy: &Strategy, mesh: &Mesh) -> (DType, u64) {
        let (refined, statistics) = (&self.refined, &self.refined.rule.statistics);
        let points = |factors| u64::try_from(refined.local_points(factors, strategy, mesh)).unwrap_or(u64::MAX);
        match (round, &refined.rule.routing) {
            (Combine::Route(Leg::Counts), Some(routing)) => {
                let senders = mesh.group_size(refined.statistics_axes(strategy));
                (DType::I64, senders * refined.local_experts(routing, strategy, mesh))
            }
            (Combine::Route(leg), Some(routing)) => {
                let is_like_the_result = (leg == Leg::Return) == (pass == Pass::Forward);
                let width = if is_like_the_result {
                    &routing.layers[routing.layers.len() - 1][1]
                } else {
                    &routing.layers[0][0]
                };
                (self.outputs[0].dtype, points(&routing.rows).saturating_mul(points(width)))
            }
            _ => (DType::F32, points(&statistics.factors).saturating_mul(statistics.words)),
        }
    }

    /// What the backward pass really reads. Two by-products of one size, as a mean and a variance are, are equal here.
    pub fn kept(&self) -> impl Iterator<Item = &Kept> {
        self.refined.rule.keeps.iter().filter(|keep| self.wants(&keep.for_inputs)).map(|keep| &keep.what)
    }
}
