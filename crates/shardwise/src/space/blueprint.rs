//! The variables of the search and the links between them, whatever the sizes of the mesh.
//!
//! Each planned operator is a variable, and so is each tensor that several consumers share. Everything that a price
//! depends on is in a *kind*, and repeated layers have the same kinds, so each table is built once.

use index_vec::{IndexVec, index_vec};
use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;
use shardwise_graph::{FactorKind, Kept, OperatorId, TensorId};
use shardwise_layout::{PartId, RefinedRule, Shape};
use shardwise_spmd::{Element, Flow, NodeId, Root};
use smallvec::SmallVec;

use crate::classes::{Classes, Meaning, weight};
use crate::pinned::{Counts, Pinned, TensorPin};

index_vec::define_index_type! { pub(super) struct KindId = u32; }
index_vec::define_index_type! { pub(super) struct RouterId = u32; }

type Parts = SmallVec<[PartId; 8]>;

pub(crate) struct Blueprint {
    pub(super) variables: Vec<Variable>,
    pub(super) kinds: IndexVec<KindId, Kind>,
    pub(super) links: Vec<Link>,
    pub(super) link_kinds: Vec<LinkKind>,
    /// How many variables and links there are of each kind.
    pub(super) kind_counts: IndexVec<KindId, u64>,
    pub(super) link_counts: Vec<u64>,
    pub(super) routers: IndexVec<RouterId, RouterKind>,
    /// Each root's router, and which of the router's parts each of its own is.
    pub(super) routed: IndexVec<TensorId, Option<(RouterId, Parts)>>,
}

pub(super) struct Variable {
    pub subject: Subject,
    pub kind: KindId,
}

#[derive(Clone, Copy)]
pub(super) enum Subject {
    Operator(OperatorId),
    Tensor(TensorId),
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Operator(OperatorKind),
    Tensor(TensorKind),
}

/// A factor or part that the search may cut.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Cuttable {
    pub id: PartId,
    pub meaning: Meaning,
    /// It belongs to the weight that a contraction or a lookup reads, and is not the list of its experts.
    pub in_weight: bool,
    /// Tokens travel to their experts when it is cut.
    pub is_routed: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct OperatorKind {
    pub node: NodeId,
    pub factors: Vec<Cuttable>,
    /// The inputs that no one else reads, which the operator therefore holds itself.
    pub held: Vec<(usize, Held)>,
    pub passes_sums: bool,
    /// Its output comes from a placed table, which is priced apart.
    pub is_lookup: bool,
    pub pin: Option<Vec<Counts>>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct TensorKind {
    pub shape: Shape,
    pub parts: Vec<Cuttable>,
    pub held: Held,
    /// The terms of its gradient.
    pub terms: usize,
    pub is_output: bool,
    pub pin: Option<TensorPin>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Held {
    pub element: Element,
    pub is_parameter: bool,
    /// This copy must last until the backward pass.
    pub is_kept: bool,
}

/// Indices into the variables and the link kinds.
pub(super) struct Link {
    pub from: usize,
    pub to: usize,
    pub kind: usize,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct LinkKind {
    pub from: End,
    pub to: End,
    pub router: RouterId,
    pub gradient: bool,
    /// The backward pass takes the value along the same route again.
    pub again: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub kind: KindId,
    pub side: Side,
    /// Which of the router's parts each part at this end is.
    pub parts: Parts,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Side {
    Input(NodeId, usize),
    Output(NodeId, usize),
    Tensor,
}

/// Tensors whose open parts have the same sizes, in any order, share a router.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct RouterKind {
    pub shape: Shape,
    /// The bytes at one point of that shape.
    pub unit_bytes: u64,
}

impl Blueprint {
    pub fn new(flow: &Flow, classes: &Classes, pinned: &Pinned, open: Vec<bool>) -> Self {
        let mut draft = Draft {
            flow,
            classes,
            pinned,
            open,
            variables: Vec::new(),
            kinds: IndexSet::default(),
            links: Vec::new(),
            link_kinds: IndexSet::default(),
            routers: IndexSet::default(),
            routed: index_vec![None; flow.roots.len()],
            sources: index_vec![None; flow.roots.len()],
        };
        flow.planned().for_each(|operator| draft.add_operator(operator));
        // A parameter may be an output and nothing else.
        flow.graph
            .outputs
            .iter()
            .filter_map(|&output| flow.root_of(output))
            .for_each(|(root, _)| draft.add_parameter(root));
        let (mut kind_counts, mut link_counts) = (index_vec![0; draft.kinds.len()], vec![0; draft.link_kinds.len()]);
        draft.variables.iter().for_each(|variable| kind_counts[variable.kind] += 1);
        draft.links.iter().for_each(|link| link_counts[link.kind] += 1);
        Self {
            kind_counts,
            link_counts,
            variables: draft.variables,
            kinds: draft.kinds.into_iter().collect(),
            links: draft.links,
            link_kinds: draft.link_kinds.into_iter().collect(),
            routers: draft.routers.into_iter().collect(),
            routed: draft.routed,
        }
    }
}

/// The first input that every strategy reads as it does this one. A concatenation may have thousands.
fn first_alike(refined: &RefinedRule, input: usize) -> usize {
    let reading = |input: usize| (&refined.inputs[input], refined.rule.inputs[input].added_once);
    (0..input).find(|&earlier| reading(earlier) == reading(input)).unwrap_or(input)
}

struct Draft<'a> {
    flow: &'a Flow<'a>,
    classes: &'a Classes,
    pinned: &'a Pinned,
    open: Vec<bool>,
    variables: Vec<Variable>,
    kinds: IndexSet<Kind, FxBuildHasher>,
    links: Vec<Link>,
    link_kinds: IndexSet<LinkKind, FxBuildHasher>,
    routers: IndexSet<RouterKind, FxBuildHasher>,
    routed: IndexVec<TensorId, Option<(RouterId, Parts)>>,
    /// The variable from which each root's consumers take it.
    sources: IndexVec<TensorId, Option<(usize, Side)>>,
}

impl<'a> Draft<'a> {
    fn root(&self, root: TensorId) -> &'a Root {
        self.flow.roots[root].as_ref().expect("the tensor is a root")
    }

    /// Whether the root has a variable of its own.
    fn is_shared(&self, root: TensorId) -> bool {
        let own = self.root(root);
        own.is_output || own.uses.len() + usize::from(self.pinned.tensors[root].is_some()) > 1
    }

    fn held(&self, root: TensorId) -> Held {
        let is_kept = self.root(root).kept_by_consumer && !self.root(root).kept_by_producer;
        Held { element: self.flow.elements[root], is_parameter: self.flow.is_parameter(root), is_kept }
    }

    fn cuttable(&self, id: PartId, class: usize, in_weight: bool) -> Option<Cuttable> {
        self.open[class].then(|| Cuttable {
            id,
            meaning: self.classes.classes[class].meaning,
            in_weight,
            is_routed: false,
        })
    }

    fn add_variable(&mut self, subject: Subject, kind: Kind) -> usize {
        self.variables.push(Variable { subject, kind: self.kinds.insert_full(kind).0.into() });
        self.variables.len() - 1
    }

    fn add_operator(&mut self, operator: OperatorId) {
        let flow = self.flow;
        let (own, node, id) = (&flow.graph.operators[operator], flow.node(operator), flow.node_ids[operator]);
        let roots =
            || own.inputs.iter().enumerate().filter_map(|(input, &tensor)| Some((input, flow.root_of(tensor)?)));
        roots().for_each(|(_, (root, _))| self.add_parameter(root));
        let variable = self.add_variable(Subject::Operator(operator), Kind::Operator(self.operator_kind(operator)));
        for (input, (root, parts)) in roots() {
            let again = match self.is_shared(root) {
                true => node.kept().contains(&Kept::Input(input)),
                false => self.is_routed_again(root),
            };
            self.link(
                root,
                (variable, Side::Input(id, first_alike(&node.refined, input))),
                parts,
                node.inputs[input].gradient,
                again,
            );
        }
        for (index, &output) in own.outputs.iter().enumerate() {
            self.sources[output] = Some((variable, Side::Output(id, index)));
            if self.is_shared(output) {
                self.add_tensor(output);
            }
        }
    }

    fn is_routed_again(&self, root: TensorId) -> bool {
        self.root(root).kept_by_producer && self.root(root).kept_by_consumer
    }

    fn operator_kind(&self, operator: OperatorId) -> OperatorKind {
        let flow = self.flow;
        let refined = &flow.node(operator).refined;
        let looks_up = refined.rule.factors.iter().any(|factor| factor.kind == FactorKind::LookedUp);
        let weight = weight(flow, operator).filter(|_| looks_up || !refined.rule.products.is_empty());
        let factor = |factor: usize| {
            let (class, experts) = (
                |factor| self.classes.of_factor(flow, operator, factor),
                refined.rule.routing.as_ref().map(|own| own.experts),
            );
            if refined.rule.factors[factor].kind == FactorKind::Routed {
                let tokens = self
                    .cuttable(factor as PartId, class(factor), false)
                    .filter(|_| experts.is_some_and(|own| self.open[class(own)]));
                return tokens.map(|own| Cuttable { is_routed: true, ..own });
            }
            let in_weight = weight.is_some_and(|weight| weight.parts[factor].is_some()) && Some(factor) != experts;
            self.cuttable(factor as PartId, class(factor), in_weight)
        };
        let inputs = flow.graph.operators[operator].inputs.iter().enumerate();
        let own = inputs
            .filter_map(|(input, &tensor)| Some((input, flow.root_of(tensor)?.0)))
            .filter(|&(_, root)| !self.is_shared(root));
        // Passing sums on only pays where two can then be finished as one.
        let can_be_partial = |&(_, root): &(usize, TensorId)| {
            flow.producers[root].is_some_and(|(producer, _)| self.gives_sums(producer))
        };
        OperatorKind {
            node: flow.node_ids[operator],
            is_lookup: flow.tables.answers(operator),
            pin: self.pinned.operators[operator].clone(),
            factors: refined.cuttable().filter_map(factor).collect(),
            passes_sums: refined.rule.linear && own.clone().filter(can_be_partial).count() > 1,
            held: own.map(|(input, root)| (input, self.held(root))).collect(),
        }
    }

    fn gives_sums(&self, operator: OperatorId) -> bool {
        let factors = &self.flow.node(operator).refined.rule.factors;
        factors.iter().any(|factor| matches!(factor.kind, FactorKind::Summed | FactorKind::LookedUp))
    }

    /// Gives a shared parameter its variable, at its first use.
    fn add_parameter(&mut self, root: TensorId) {
        if self.sources[root].is_none() && self.is_shared(root) {
            self.add_tensor(root);
        }
    }

    fn add_tensor(&mut self, root: TensorId) {
        let (flow, own) = (self.flow, self.root(root));
        let shape = flow.shapes[root].clone();
        let parts =
            shape.part_ids().filter_map(|part| self.cuttable(part, self.classes.of_part(root, part), false)).collect();
        let terms = own.uses.iter().filter(|used| flow.node(used.operator).inputs[used.input].gradient).count();
        let itself: Parts = shape.part_ids().collect();
        let kind = TensorKind {
            shape,
            parts,
            held: self.held(root),
            terms,
            is_output: own.is_output,
            pin: self.pinned.tensors[root].clone(),
        };
        let variable = self.add_variable(Subject::Tensor(root), Kind::Tensor(kind));
        self.link(root, (variable, Side::Tensor), &itself, flow.elements[root].gradient, self.is_routed_again(root));
        self.sources[root] = Some((variable, Side::Tensor));
    }

    /// Links a root's source, if it has one, to a consumer whose parts are the root's `root_parts`.
    fn link(
        &mut self,
        root: TensorId,
        (to, to_side): (usize, Side),
        root_parts: &[PartId],
        gradient: bool,
        again: bool,
    ) {
        let (router, parts) = self.router(root);
        let Some((from, from_side)) = self.sources[root] else { return };
        let to_parts = root_parts.iter().map(|&part| parts[usize::from(part)]).collect();
        let to_end = End { kind: self.variables[to].kind, side: to_side, parts: to_parts };
        let from_end = End { kind: self.variables[from].kind, side: from_side, parts };
        let kind = self.link_kinds.insert_full(LinkKind { from: from_end, to: to_end, router, gradient, again }).0;
        self.links.push(Link { from, to, kind });
    }

    fn router(&mut self, root: TensorId) -> (RouterId, Parts) {
        if let Some(known) = &self.routed[root] {
            return known.clone();
        }
        let shape = &self.flow.shapes[root];
        let (mut open, closed): (Parts, Parts) =
            shape.part_ids().partition(|&part| self.open[self.classes.of_part(root, part)]);
        open.sort_by_key(|&part| shape.part(part).size);
        let whole: u64 = closed.iter().map(|&part| shape.part(part).size).product();
        let unit_bytes = whole.saturating_mul(self.flow.elements[root].dtype.bytes());
        let kind = RouterKind { shape: Shape::plain(open.iter().map(|&part| shape.part(part).size)), unit_bytes };
        let parts = shape
            .part_ids()
            .map(|part| open.iter().position(|&own| own == part).map_or(PartId::MAX, |at| at as PartId));
        self.routed[root].insert((self.routers.insert_full(kind).0.into(), parts.collect())).clone()
    }
}
