//! The operators that have a strategy, and the tensors between them. Casts and reshapes have none, and are looked through.

use index_vec::{IndexVec, index_vec};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashSet};
use shardwise_graph::{FactorKind, Kept, OperatorId, TensorId};
use shardwise_import::mindir::{Family, Primitive};
use shardwise_layout::{Layout, Mesh, Shape};
use shardwise_spmd::{Element, Flow, NodeId};
use smallvec::SmallVec;

use super::grid::{Grid, halve_first};
use super::routes::{misaligned, reshaped};
use crate::pinned::{Counts, Pinned, TensorPin};

pub(super) struct Wiring {
    pub families: IndexVec<OperatorId, Family>,
    /// Each with its kind.
    pub variables: Vec<(OperatorId, usize)>,
    pub kinds: IndexSet<Kind, FxBuildHasher>,
    /// For each kind, its strategies and its first operator.
    pub grids: Vec<(Grid, OperatorId)>,
    /// The variable and output that each tensor comes from, and its readers.
    pub activations: Vec<(End, Readers)>,
    /// Those of each parameter that has several. MindSpore wants them all to cut it alike.
    pub ties: Vec<Readers>,
}

/// A variable, with one of its inputs or outputs.
pub(super) type End = (usize, usize);
pub(super) type Readers = SmallVec<[End; 2]>;

/// All that an operator's choices and prices depend on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub node: NodeId,
    family: Family,
    pub feeds: SmallVec<[Feed; 3]>,
    pub pin: Option<(Vec<Counts>, Option<Counts>)>,
}

/// The way of one input from its source.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Feed {
    /// The casts and reshapes on it, from the last.
    followers: SmallVec<[NodeId; 2]>,
    pub reshapes: bool,
    /// The source is a parameter, and this is its first reader.
    pub stores: bool,
    pub is_parameter: bool,
    /// This reader is charged for keeping it until the backward pass.
    pub keeps: bool,
    pub pin: Option<Counts>,
}

impl Feed {
    /// The shape and the elements of the source, for this input of an operator.
    pub fn source<'a>(&self, flow: &'a Flow, node: NodeId, input: usize) -> (&'a Shape, Element) {
        let (node, input) = self.followers.last().map_or((node, input), |&first| (first, 0));
        (&flow.nodes[node].refined.inputs[input].shape, flow.nodes[node].inputs[input])
    }

    /// The layout that the source must be brought to.
    pub fn carry_back(&self, flow: &Flow, layout: Layout) -> Layout {
        self.followers.iter().fold(layout, |layout, &node| carry_back(flow, node, &layout))
    }
}

/// The layout of a cast's or a reshape's input that gives this one of its output. A reshape that cannot keep the
/// cuts, or whose two shapes have no common parts, is given the whole tensor.
pub(super) fn carry_back(flow: &Flow, node: NodeId, layout: &Layout) -> Layout {
    let refined = &flow.nodes[node].refined;
    let (strategy, output) = (refined.strategy_for_output(0, layout), &refined.outputs[0].shape);
    let is_view = refined.rule.factors.iter().all(|factor| factor.size == 1 || factor.kind != FactorKind::Whole);
    let is_kept = is_view && keeps_cuts(output, layout, &refined.inputs[0].shape);
    if is_kept { refined.input(0, &strategy).value } else { uncut(layout) }
}

/// Whether a reshape between the two shapes can keep the cuts of the first.
pub(super) fn keeps_cuts(shape: &Shape, layout: &Layout, other: &Shape) -> bool {
    let misaligned = misaligned(shape, layout);
    misaligned == 0 || misaligned & reshaped(shape, other) == 0
}

/// MindSpore stores a parameter that is reshaped as it would a batch, whatever its readers want.
pub(super) fn stored_for_reshape(shape: &Shape, mesh: &Mesh) -> Layout {
    let is_even = shape.sizes().first().is_some_and(|rows| rows.is_multiple_of(mesh.devices()));
    halve_first(shape, Layout::repeated(mesh), mesh.live_axes().iter().filter(|_| is_even))
}

pub(super) fn uncut(layout: &Layout) -> Layout {
    layout.clone().repeat(layout.cut_axes())
}

impl Wiring {
    pub fn new(flow: &Flow, primitives: &[Primitive], pinned: &Pinned, mesh: &Mesh) -> Self {
        let graph = flow.graph;
        // What the importer added has no primitive.
        let mut families = index_vec![Family::Follower; graph.operators.len()];
        primitives.iter().filter_map(|own| Some((own.operator?, own.family))).for_each(|(id, own)| families[id] = own);
        let (variables, kinds, grids) = Default::default();
        let mut wiring = Self { families, variables, kinds, grids, activations: Vec::new(), ties: Vec::new() };
        let mut variable_of = index_vec![None; graph.operators.len()];
        let mut activations = IndexMap::<TensorId, (End, Readers), FxBuildHasher>::default();
        let mut parameters = IndexMap::<TensorId, Readers, FxBuildHasher>::default();
        let mut kept = FxHashSet::default();
        for (id, operator) in graph.operators.iter_enumerated() {
            if wiring.follows(id) {
                continue;
            }
            let (variable, node) = (wiring.variables.len(), flow.node(id));
            let mut feeds = SmallVec::new();
            for (input, &tensor) in operator.inputs.iter().enumerate() {
                let (source, followers) = wiring.trace(flow, tensor);
                let is_parameter = flow.is_parameter(source);
                if is_parameter {
                    parameters.entry(source).or_default().push((variable, input));
                } else if let Some((producer, output)) = flow.producers[source] {
                    let from = (variable_of[producer].expect("operators are in order"), output);
                    activations.entry(tensor).or_insert((from, Readers::new())).1.push((variable, input));
                }
                let is_held =
                    flow.is_parameter(tensor) || flow.roots[source].as_ref().is_some_and(|root| root.kept_by_producer);
                feeds.push(Feed {
                    reshapes: followers.iter().any(|&own| wiring.families[own] == Family::Reshape),
                    followers: followers.iter().map(|&own| flow.node_ids[own]).collect(),
                    stores: is_parameter && parameters[&source].len() == 1,
                    is_parameter,
                    keeps: !is_held && node.kept().any(|own| *own == Kept::Input(input)) && kept.insert(tensor),
                    pin: pinned.tensors[source].as_ref().filter(|_| is_parameter).map(|pin| pin.counts().clone()),
                });
            }
            let output_pin =
                operator.outputs.first().and_then(|&own| pinned.tensors[own].as_ref()).map(TensorPin::counts);
            let pin = pinned.operators[id].clone().map(|counts| (counts, output_pin.cloned()));
            let (family, is_pinned) = (wiring.families[id], pin.is_some());
            let (kind, is_new) = wiring.kinds.insert_full(Kind { node: flow.node_ids[id], family, feeds, pin });
            wiring.grids.extend(is_new.then(|| (Grid::new(&node.refined, family, mesh, is_pinned), id)));
            wiring.variables.push((id, kind));
            variable_of[id] = Some(variable);
        }
        wiring.activations = activations.into_values().collect();
        wiring.ties = parameters.into_values().filter(|readers| readers.len() > 1).collect();
        wiring
    }

    /// How many pairs of neighbours' strategies there are, given each variable's menu and each menu's length.
    pub fn cells(&self, menu: impl Fn(usize) -> usize, rows: impl Fn(usize) -> usize) -> usize {
        let pairs = self.activations.iter().flat_map(|(from, readers)| readers.iter().map(move |to| [from, to]));
        let distinct: FxHashSet<_> =
            pairs.map(|ends| ends.map(|&(variable, operand)| (menu(variable), operand))).collect();
        distinct.into_iter().map(|[(from, _), (to, _)]| rows(from) * rows(to)).sum()
    }

    pub fn follows(&self, operator: OperatorId) -> bool {
        matches!(self.families[operator], Family::Follower | Family::Reshape)
    }

    /// What a tensor is a cast or a reshape of, and the operators between, from the last.
    pub fn trace(&self, flow: &Flow, mut tensor: TensorId) -> (TensorId, SmallVec<[OperatorId; 2]>) {
        let mut followers = SmallVec::new();
        while let Some((producer, _)) = flow.producers[tensor].filter(|&(producer, _)| self.follows(producer)) {
            followers.push(producer);
            tensor = flow.graph.operators[producer].inputs[0];
        }
        (tensor, followers)
    }
}
