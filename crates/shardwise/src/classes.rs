//! Parts of different tensors that are the same thing, such as the batch or one layer's heads.

use index_vec::IndexVec;
use itertools::Itertools;
use petgraph::unionfind::UnionFind;
use shardwise_graph::{FactorId, FactorKind, OperatorId, Source, TensorId};
use shardwise_layout::{PartId, Port};
use shardwise_spmd::{Batching, Flow};

pub(crate) type ClassId = usize;

/// What a class is to someone who writes a recipe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Meaning {
    Batch,
    /// Tokens or pixels: weights are applied to each, and it is not the batch.
    Position,
    /// The width of the residual stream: it is normalised over, and weights contract it.
    Residual,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Class {
    pub size: u64,
    pub meaning: Meaning,
    /// The symbolic size that it is a part of.
    pub size_name: Option<String>,
    /// Its name in a contraction of activations, such as attention's heads, which says more than a weight's features.
    pub name: &'static str,
    /// Some planned operator has it and cannot cut it, as attention cannot cut a head.
    pub is_blocked: bool,
    /// A window slides along it.
    pub is_windowed: bool,
    /// It is a window's kernel.
    pub is_kernel: bool,
    is_normalised: bool,
    is_contracted: bool,
}

pub(crate) struct Classes {
    first_slot: IndexVec<TensorId, usize>,
    of_slot: Vec<ClassId>,
    pub classes: Vec<Class>,
    samples: Option<u64>,
}

impl Classes {
    pub fn new(flow: &Flow) -> Self {
        let (mut first_slot, mut slots) = (IndexVec::<TensorId, _>::new(), 0);
        for shape in &flow.shapes {
            first_slot.push(slots);
            slots += shape.parts.len();
        }
        let mut same = UnionFind::<usize>::new(slots);
        for operator in flow.graph.operators.indices() {
            let refined = &flow.node(operator).refined;
            for factor in refined.cuttable().filter(|&factor| refined.rule.factors[factor].kind != FactorKind::Routed) {
                for (a, b) in parts(flow, operator, factor)
                    .map(|(tensor, part)| first_slot[tensor] + usize::from(part))
                    .tuple_windows()
                {
                    same.union(a, b);
                }
            }
        }
        let mut this =
            Self { first_slot, of_slot: same.into_labeling(), classes: vec![Class::default(); slots], samples: None };
        for (tensor, shape) in flow.shapes.iter_enumerated() {
            shape.part_ids().for_each(|part| this.class_mut(tensor, part).size = shape.part(part).size);
        }
        flow.planned().for_each(|operator| this.observe(flow, operator));
        for class in this.classes.iter_mut().filter(|class| class.is_normalised && class.is_contracted) {
            class.meaning = class.meaning.min(Meaning::Residual);
        }
        this.name_inputs(flow);
        this.samples =
            this.classes.iter().filter(|class| class.meaning == Meaning::Batch).map(|class| class.size).max();
        this
    }

    pub fn of_part(&self, tensor: TensorId, part: PartId) -> ClassId {
        self.of_slot[self.first_slot[tensor] + usize::from(part)]
    }

    /// The class of a factor that can be cut. That of a routed one is its tokens'.
    pub fn of_factor(&self, flow: &Flow, operator: OperatorId, factor: FactorId) -> ClassId {
        let (tensor, part) = parts(flow, operator, factor).next().expect("a factor that can be cut is in some operand");
        self.of_part(tensor, part)
    }

    /// The size of the global batch.
    pub fn samples(&self) -> Option<u64> {
        self.samples
    }

    /// How the batch can be taken in microbatches, or an operator that needs all of it at once.
    pub fn batching(&self, flow: &Flow) -> Result<Batching, OperatorId> {
        Batching::new(flow, |operator| {
            let is_batch =
                |&factor: &FactorId| self.classes[self.of_factor(flow, operator, factor)].meaning == Meaning::Batch;
            flow.node(operator).refined.cuttable().find(is_batch)
        })
    }

    /// What a summary calls a factor.
    pub fn label(&self, flow: &Flow, operator: OperatorId, factor: FactorId) -> String {
        if let Some([_, tokens, _]) = flow.node(operator).refined.routed().find(|[routed, ..]| *routed == factor) {
            return format!("{} to experts", self.label(flow, operator, tokens));
        }
        let class = &self.classes[self.of_factor(flow, operator, factor)];
        match (&class.size_name, class.meaning, flow.node(operator).refined.rule.factors[factor].name, class.name) {
            (_, Meaning::Batch, ..) => "batch".into(),
            (Some(name), ..) => name.clone(),
            (_, Meaning::Position, ..) => "positions".into(),
            (.., "", "") => "features".into(),
            (.., name, "") | (.., "", name) => name.into(),
            (.., own, shared) if own == shared => own.into(),
            (.., own, shared) => format!("{own} ({shared})"),
        }
    }

    fn class_mut(&mut self, tensor: TensorId, part: PartId) -> &mut Class {
        let class = self.of_part(tensor, part);
        &mut self.classes[class]
    }

    fn observe(&mut self, flow: &Flow, operator: OperatorId) {
        let rule = &flow.node(operator).refined.rule;
        let weight = weight(flow, operator).filter(|_| !rule.products.is_empty());
        for factor in flow.node(operator).refined.cuttable() {
            let class = self.of_factor(flow, operator, factor);
            let (class, own) = (&mut self.classes[class], rule.factors[factor]);
            if weight.is_none() && !rule.products.is_empty() {
                class.name = own.name;
            }
            class.is_windowed |= own.kind == FactorKind::Windowed;
            class.is_kernel |= !rule.reaches.is_empty()
                && own.kind == FactorKind::Summed
                && !rule.inputs[0].factors().contains(&factor);
            class.is_normalised |= own.kind == FactorKind::Normalised;
            class.is_contracted |= weight.is_some() && own.kind == FactorKind::Summed;
            if weight.is_some_and(|weight| weight.parts[factor].is_none()) {
                class.meaning = Meaning::Position;
            }
        }
        for (tensor, port) in operands(flow, operator) {
            for part in port.shape.part_ids().filter(|&part| port.factor_of(part).is_none()) {
                self.class_mut(tensor, part).is_blocked = true;
            }
        }
    }

    fn name_inputs(&mut self, flow: &Flow) {
        for (id, tensor) in flow.graph.tensors.iter_enumerated() {
            let Source::Input { size_names } = &tensor.source else { continue };
            let batch = crate::model::batch_dimension(size_names);
            for part in flow.shapes[id].part_ids() {
                let dimension = flow.shapes[id].part(part).dimension;
                let class = self.class_mut(id, part);
                class.size_name = class.size_name.take().or_else(|| size_names.get(dimension)?.clone());
                if dimension == batch {
                    class.meaning = Meaning::Batch;
                }
            }
        }
    }
}

/// The largest input of an operator that is a parameter or a view of one.
pub(crate) fn weight<'a>(flow: &'a Flow, operator: OperatorId) -> Option<&'a Port> {
    let inputs = operands(flow, operator).take(flow.graph.operators[operator].inputs.len());
    let weights = inputs.filter(|&(tensor, _)| flow.root_of(tensor).is_some_and(|(root, _)| flow.is_parameter(root)));
    weights.map(|(_, port)| port).max_by_key(|port| port.shape.elements())
}

fn operands<'a>(flow: &'a Flow, operator: OperatorId) -> impl Iterator<Item = (TensorId, &'a Port)> {
    let (own, refined) = (&flow.graph.operators[operator], &flow.node(operator).refined);
    own.inputs.iter().chain(&own.outputs).copied().zip(refined.inputs.iter().chain(&refined.outputs))
}

fn parts<'a>(flow: &'a Flow, operator: OperatorId, factor: FactorId) -> impl Iterator<Item = (TensorId, PartId)> + 'a {
    operands(flow, operator).filter_map(move |(tensor, port)| Some((tensor, port.parts[factor]?)))
}
