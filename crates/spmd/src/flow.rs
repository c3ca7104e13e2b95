//! How values and gradients move through a graph, whatever the mesh.

use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_graph::{DType, FactorKind, Graph, Kept, Operator, OperatorId, Source, TensorId, Traffic};
use shardwise_layout::{PartId, RefinedRule, Refinement, Shape};
use smallvec::SmallVec;

use crate::precision::dtypes;
use crate::tables::Tables;
use crate::{Element, Job, Node, NodeId};

/// Who decides how an operator is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The plan gives it a strategy.
    Planned,
    /// It only renames the parts of its input, so it follows its consumers.
    View,
    /// It depends on no parameter, as masks and positions do, so each consumer computes just the slice it needs.
    OnDemand,
}

/// A planned operator's input.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub operator: OperatorId,
    pub input: usize,
}

/// A parameter or a planned operator's output, together with all its views.
#[derive(Clone, Debug, Default)]
pub struct Root {
    pub uses: SmallVec<[Use; 2]>,
    pub is_output: bool,
    pub kept_by_producer: bool,
    pub kept_by_consumer: bool,
}

impl Root {
    pub fn is_used(&self) -> bool {
        self.is_output || !self.uses.is_empty()
    }
}

/// A tensor's root, and which of the root's parts each of its own is.
type View = (TensorId, SmallVec<[PartId; 8]>);

#[derive(Clone)]
pub struct Flow<'a> {
    pub graph: &'a Graph,
    pub job: Job,
    pub tables: Tables,
    pub shapes: IndexVec<TensorId, Shape>,
    pub elements: IndexVec<TensorId, Element>,
    /// The operator that gives each tensor, and as which output.
    pub producers: IndexVec<TensorId, Option<(OperatorId, usize)>>,
    pub roots: IndexVec<TensorId, Option<Root>>,
    pub roles: IndexVec<OperatorId, Role>,
    pub node_ids: IndexVec<OperatorId, NodeId>,
    pub nodes: IndexVec<NodeId, Node>,
    /// `None` for what is made on demand.
    views: IndexVec<TensorId, Option<View>>,
}

impl<'a> Flow<'a> {
    /// Operators for which `is_pinned` holds are planned, whatever role they would have had.
    pub fn new(graph: &'a Graph, job: Job, is_pinned: impl Fn(OperatorId) -> bool) -> Self {
        Self::with_tables(graph, job, is_pinned, Tables::default())
    }

    /// A placed table is no root, and its lookups are planned.
    pub fn with_tables(graph: &'a Graph, job: Job, is_pinned: impl Fn(OperatorId) -> bool, tables: Tables) -> Self {
        let refinement = Refinement::of(graph);
        let dtypes = dtypes(graph, &refinement.rules, job);
        Self::typed(graph, job, refinement, dtypes, is_pinned, tables)
    }

    /// Every operator is planned, and every tensor has the graph's own type.
    pub fn as_written(graph: &'a Graph, job: Job) -> Self {
        let dtypes = graph.tensors.iter().map(|tensor| tensor.ty.dtype).collect();
        Self::typed(graph, job, Refinement::of(graph), dtypes, |_| true, Tables::default())
    }

    fn typed(
        graph: &'a Graph,
        job: Job,
        Refinement { shapes, rules }: Refinement,
        dtypes: Vec<DType>,
        is_pinned: impl Fn(OperatorId) -> bool,
        tables: Tables,
    ) -> Self {
        let elements: IndexVec<TensorId, _> = (dtypes.into_iter().zip(gradients(graph, &rules, job)))
            .map(|(dtype, gradient)| Element { dtype, gradient })
            .collect();
        let mut flow = Self {
            graph,
            job,
            tables,
            shapes,
            elements,
            producers: index_vec![None; graph.tensors.len()],
            roots: index_vec![None; graph.tensors.len()],
            roles: IndexVec::new(),
            node_ids: IndexVec::new(),
            nodes: IndexVec::new(),
            views: index_vec![None; graph.tensors.len()],
        };
        flow.intern_nodes(&rules);
        flow.trace(is_pinned);
        flow
    }

    pub fn node(&self, operator: OperatorId) -> &Node {
        &self.nodes[self.node_ids[operator]]
    }

    /// The root that a tensor is or views, and which of the root's parts each of the tensor's is.
    pub fn root_of(&self, tensor: TensorId) -> Option<(TensorId, &[PartId])> {
        self.views[tensor].as_ref().map(|(root, parts)| (*root, parts.as_slice()))
    }

    /// Which of a tensor's parts one of its root's is.
    pub fn part_in_view(&self, tensor: TensorId, root_part: PartId) -> PartId {
        let mut parts = self.root_of(tensor).into_iter().flat_map(|(_, parts)| parts);
        parts.position(|&own| own == root_part).expect("a view has all its root's parts") as PartId
    }

    pub fn is_parameter(&self, tensor: TensorId) -> bool {
        matches!(self.graph.tensors[tensor].source, Source::Parameter { .. })
    }

    pub fn planned(&self) -> impl DoubleEndedIterator<Item = OperatorId> + '_ {
        self.roles.indices().filter(|&operator| self.roles[operator] == Role::Planned)
    }

    fn intern_nodes(&mut self, rules: &IndexVec<OperatorId, Arc<RefinedRule>>) {
        let mut known = FxHashMap::default();
        for (operator, refined) in self.graph.operators.iter().zip(rules) {
            let outputs: Vec<_> = operator.outputs.iter().map(|&tensor| self.elements[tensor]).collect();
            let flows_back = outputs.iter().any(|output| output.gradient);
            let input = |(&tensor, operand): (&TensorId, &shardwise_graph::Operand)| {
                let Element { dtype, gradient } = self.elements[tensor];
                Element { dtype, gradient: gradient && flows_back && !operand.detached }
            };
            let inputs: Vec<_> = operator.inputs.iter().zip(&refined.rule.inputs).map(input).collect();
            let id = known.entry((Arc::as_ptr(refined), inputs, outputs)).or_insert_with_key(|(_, inputs, outputs)| {
                let refined = refined.keeping_rows_in(inputs.first().map_or(DType::F32, |first| first.dtype));
                let node = Node { refined, inputs: inputs.clone(), outputs: outputs.clone() };
                self.nodes.push(if self.job.software.fuses_attention() { node } else { node.unfused() })
            });
            self.node_ids.push(*id);
        }
    }

    /// Gives each operator its role and each tensor its root.
    fn trace(&mut self, is_pinned: impl Fn(OperatorId) -> bool) {
        let graph = self.graph;
        let mut is_output = index_vec![false; graph.tensors.len()];
        graph.outputs.iter().for_each(|&output| is_output[output] = true);
        // Float inputs are data, unlike ids and masks: only element-wise work on them is cheap enough to leave unplanned.
        let mut is_data: IndexVec<TensorId, _> = graph
            .tensors
            .iter()
            .map(|tensor| matches!(tensor.source, Source::Input { .. }) && tensor.ty.dtype.is_float())
            .collect();
        graph
            .tensors
            .indices()
            .filter(|&tensor| self.is_parameter(tensor) && !self.tables.holds(tensor))
            .collect_vec()
            .into_iter()
            .for_each(|tensor| self.add_root(tensor));

        for (id, operator) in graph.operators.iter_enumerated() {
            let refined = Arc::clone(&self.node(id).refined);
            let reads_data = operator.inputs.iter().any(|&input| is_data[input]);
            let mixes = refined.rule.traffic == Traffic::Streams
                && refined.rule.factors.iter().any(|factor| factor.size > 1 && factor.kind != FactorKind::Parallel);
            for (index, &output) in operator.outputs.iter().enumerate() {
                self.producers[output] = Some((id, index));
                is_data[output] = reads_data;
            }
            let role = if let Some(role) = self.tables.role(id) {
                role
            } else if is_pinned(id) {
                Role::Planned
            } else if operator.inputs.iter().all(|&input| self.views[input].is_none()) {
                // What finds a run-time length reads all its input, so it is worth cutting too.
                let searches = !refined.rule.varying.is_empty() && refined.cuttable().next().is_some();
                let matters =
                    (reads_data && mixes) || searches || operator.outputs.iter().any(|&output| is_output[output]);
                if matters { Role::Planned } else { Role::OnDemand }
            } else if let Some(view) = self.view(operator, &refined) {
                self.views[operator.outputs[0]] = Some(view);
                Role::View
            } else {
                Role::Planned
            };
            self.roles.push(role);
            if role == Role::Planned {
                self.add_planned(id, operator);
            }
        }
        for &output in &graph.outputs {
            if let Some(root) = self.root_mut(output) {
                root.is_output = true;
            }
        }
    }

    fn view(&self, operator: &Operator, refined: &RefinedRule) -> Option<View> {
        if refined.rule.traffic != Traffic::View {
            return None;
        }
        let (root, root_parts) = self.root_of(operator.inputs[0])?;
        let (input, output) = (&refined.inputs[0], &refined.outputs[0]);
        let root_part = |part| Some(root_parts[usize::from(input.parts[output.factor_of(part)?]?)]);
        Some((root, output.shape.part_ids().map(root_part).collect::<Option<_>>()?))
    }

    fn add_planned(&mut self, id: OperatorId, operator: &Operator) {
        operator.outputs.iter().for_each(|&output| self.add_root(output));
        for (input, &tensor) in operator.inputs.iter().enumerate() {
            if let Some(root) = self.root_mut(tensor) {
                root.uses.push(Use { operator: id, input });
            }
        }
        for kept in self.node(id).kept().cloned().collect_vec() {
            match kept {
                Kept::Input(input) => {
                    self.root_mut(operator.inputs[input]).into_iter().for_each(|root| root.kept_by_consumer = true)
                }
                Kept::Output(output) => {
                    self.root_mut(operator.outputs[output]).into_iter().for_each(|root| root.kept_by_producer = true)
                }
                Kept::Extra { .. } => {}
            }
        }
    }

    fn add_root(&mut self, tensor: TensorId) {
        self.roots[tensor] = Some(Root::default());
        self.views[tensor] = Some((tensor, self.shapes[tensor].part_ids().collect()));
    }

    fn root_mut(&mut self, tensor: TensorId) -> Option<&mut Root> {
        let (root, _) = self.root_of(tensor)?;
        self.roots[root].as_mut()
    }
}

/// A tensor has a gradient when it lies on a differentiable path from a trainable parameter to an output.
fn gradients(graph: &Graph, rules: &IndexVec<OperatorId, Arc<RefinedRule>>, job: Job) -> IndexVec<TensorId, bool> {
    let is_float = |tensor: TensorId| graph.tensors[tensor].ty.dtype.is_float();
    let attached = |id: OperatorId| {
        let inputs = graph.operators[id].inputs.iter().zip(&rules[id].rule.inputs);
        inputs.filter(|(_, operand)| !operand.detached).map(|(&tensor, _)| tensor)
    };
    let mut trained: IndexVec<TensorId, _> = (graph.tensors.iter_enumerated())
        .map(|(id, tensor)| !job.inference && tensor.source == Source::Parameter { trainable: true } && is_float(id))
        .collect();
    for (id, operator) in graph.operators.iter_enumerated() {
        let depends = attached(id).any(|input| trained[input]);
        for (&output, operand) in operator.outputs.iter().zip(&rules[id].rule.outputs) {
            trained[output] = depends && is_float(output) && !operand.detached;
        }
    }
    let mut gradient = index_vec![false; graph.tensors.len()];
    graph.outputs.iter().for_each(|&output| gradient[output] = trained[output]);
    for (id, operator) in graph.operators.iter_enumerated().rev() {
        if operator.outputs.iter().any(|&output| gradient[output]) {
            attached(id).for_each(|input| gradient[input] = trained[input]);
        }
    }
    gradient
}
