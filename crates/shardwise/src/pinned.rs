//! Which operators and tensors of a graph the pins fix.

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use shardwise_graph::{Graph, OperatorId, Source, TensorId};
use shardwise_import::NamePattern;
use shardwise_layout::{Cuts, Layout, Mesh, Placement, RefinedRule, Shape, Strategy};
use shardwise_spmd::Flow;

use crate::{Error, Pin};

/// Into how many pieces each dimension is cut.
pub(crate) type Counts = Vec<u64>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TensorPin {
    /// An output strategy: the layout in which consumers find the tensor.
    Used(Counts),
    /// A parameter's layout between steps.
    Stored(Counts),
}

pub(crate) struct Pinned {
    pub operators: IndexVec<OperatorId, Option<Vec<Counts>>>,
    pub tensors: IndexVec<TensorId, Option<TensorPin>>,
    /// Each pin with each operator that it matched, for checking once the rules are known.
    pub matches: Vec<(Pin, OperatorId)>,
}

impl Pinned {
    pub fn none(graph: &Graph) -> Self {
        Self {
            operators: index_vec![None; graph.operators.len()],
            tensors: index_vec![None; graph.tensors.len()],
            matches: Vec::new(),
        }
    }

    /// Where two pins match the same thing, the later one holds.
    pub fn new(graph: &Graph, pins: &[Pin], devices: u64) -> Result<Self, Error> {
        let mut pinned = Self::none(graph);
        for pin in pins {
            pinned.add(graph, pin, devices).map_err(|cause| refusal(pin, &cause))?;
        }
        Ok(pinned)
    }

    /// A pin fixes the operators that it names. A module has several operators and parameters, so of those it fixes the
    /// ones whose inputs its strategy is shaped like.
    fn add(&mut self, graph: &Graph, pin: &Pin, devices: u64) -> Result<(), String> {
        let pattern = NamePattern::new(&pin.glob);
        let counts = pin.strategy.per_input();
        let fits =
            |tensors: &[TensorId]| counts.iter().map(Vec::len).eq(graph.types(tensors).iter().map(|ty| ty.shape.len()));
        let all_parameters =
            graph.tensors.indices().filter(|&id| matches!(graph.tensors[id].source, Source::Parameter { .. }));

        let named = graph.operators.indices().filter(|&id| pattern.matches(&graph.operators[id].name)).collect_vec();
        let in_module =
            graph.operators.indices().filter(|&id| pattern.matches(&graph.operators[id].scope)).collect_vec();
        let parameters = all_parameters.clone().filter(|&id| pattern.matches(&graph.tensors[id].name)).collect_vec();
        let stored = parameters.iter().copied().filter(|&id| pin.output.is_none() && fits(&[id])).collect_vec();
        // Legacy files name an operator after its module, so a glob for a module names all that is in it.
        let mut operators = named
            .iter()
            .chain(&in_module)
            .copied()
            .filter(|&id| fits(&graph.operators[id].inputs))
            .unique()
            .collect_vec();
        if !stored.is_empty() {
            operators.retain(|id| named.contains(id));
        }
        if operators.is_empty() && stored.is_empty() {
            match (named.first().or(in_module.first()), parameters.first()) {
                (Some(&operator), None) => operators.push(operator),
                (_, Some(&id)) if named.is_empty() => {
                    let (name, shape) = (&graph.tensors[id].name, &graph.tensors[id].ty.shape);
                    return Err(format!(
                        "the parameter {name} has shape {shape:?}, so its pin is one count for each dimension, such as [{:?}]",
                        vec![1; shape.len()]
                    ));
                }
                (Some(&operator), _) => operators.push(operator),
                (None, _) => {
                    let names = graph
                        .operators
                        .iter()
                        .flat_map(|own| [&own.name, &own.scope])
                        .chain(all_parameters.map(|id| &graph.tensors[id].name));
                    let near = pattern.nearest(names.map(String::as_str));
                    return Err(format!("it matches no operator, module or parameter; the nearest names are {near}"));
                }
            }
        }

        for parameter in stored {
            let (pieces, name) = (
                counts[0].iter().fold(1u64, |product, &count| product.saturating_mul(count)),
                &graph.tensors[parameter].name,
            );
            if !devices.is_multiple_of(pieces) {
                return Err(format!(
                    "it cuts the parameter {name} into {pieces} pieces, which do not divide among {devices} devices"
                ));
            }
            self.tensors[parameter] = Some(TensorPin::Stored(effective(graph, parameter, &counts[0])));
        }
        for id in operators {
            let operator = &graph.operators[id];
            self.operators[id] =
                Some(operator.inputs.iter().zip(&counts).map(|(&input, own)| effective(graph, input, own)).collect());
            let outputs = pin.output.as_ref().map(Cuts::per_input).unwrap_or_default();
            for (index, &output) in operator.outputs.iter().enumerate() {
                self.tensors[output] = outputs.get(index).map(|own| TensorPin::Used(effective(graph, output, own)));
            }
            self.matches.push((pin.clone(), id));
        }
        Ok(())
    }

    /// Refuses a strategy that its operator's rule does not allow.
    pub fn check(&self, flow: &Flow, devices: u64) -> Result<(), Error> {
        for (pin, id) in &self.matches {
            let (operator, refined, counts) =
                (&flow.graph.operators[*id], &flow.node(*id).refined, pin.strategy.per_input());
            let checked = match &pin.output {
                Some(output) => refined.check_output_cuts(&counts, &output.per_input(), devices),
                None => refined.check_cuts(&counts, devices),
            };
            let shapes = flow.graph.types(&operator.inputs).into_iter().map(|ty| format!("{:?}", ty.shape)).join(", ");
            checked.map_err(|cause| {
                refusal(pin, &format!("{} ({} of {shapes}): {cause}", operator.name, operator.op.kind()))
            })?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.matches.is_empty() && self.tensors.iter().all(Option::is_none)
    }

    /// Whether every pin's counts can be made of this mesh's axes.
    pub fn lie_on(&self, flow: &Flow, mesh: &Mesh) -> bool {
        let operators =
            self.operators.iter_enumerated().filter_map(|(id, counts)| Some((flow.node_ids[id], counts.as_ref()?)));
        let tensors =
            self.tensors.iter().zip(&flow.shapes).filter_map(|(pin, shape)| Some((shape, pin.as_ref()?.counts())));
        operators.unique().all(|(node, counts)| !strategies(&flow.nodes[node].refined, counts, mesh).is_empty())
            && tensors
                .unique()
                .all(|(shape, counts)| !extensions(shape, &Layout::repeated(mesh), counts, mesh).is_empty())
    }
}

impl TensorPin {
    pub fn counts(&self) -> &Counts {
        let (Self::Used(counts) | Self::Stored(counts)) = self;
        counts
    }
}

fn refusal(pin: &Pin, cause: &str) -> Error {
    Error::Options(format!("the pin {pin} cannot hold: {cause}"))
}

/// To cut a dimension of size 1 is to repeat the work.
fn effective(graph: &Graph, tensor: TensorId, counts: &[u64]) -> Counts {
    graph.tensors[tensor].ty.shape.iter().zip(counts).map(|(&size, &count)| if size == 1 { 1 } else { count }).collect()
}

/// Every strategy on `mesh` that has these counts.
fn strategies(refined: &RefinedRule, counts: &[Counts], mesh: &Mesh) -> Vec<Strategy> {
    let is_cut = |&factor: &usize| {
        let cut_in = |(port, counts): (&shardwise_layout::Port, &Counts)| {
            port.parts[factor].is_some_and(|part| counts[port.shape.part(part).dimension] > 1)
        };
        refined.inputs.iter().zip(counts).any(cut_in)
    };
    let options = [Placement::Repeated]
        .into_iter()
        .chain(refined.cuttable().filter(is_cut).map(|factor| Placement::cut(factor as u8)))
        .collect_vec();
    let all = Layout::combinations(mesh, |_| options.clone()).into_iter().map(Strategy);
    all.filter(|strategy| refined.cut_counts(strategy, mesh) == counts).collect()
}

/// Every layout that only adds cuts to `layout` and has these counts.
pub(crate) fn extensions(shape: &Shape, layout: &Layout, counts: &[u64], mesh: &Mesh) -> Vec<Layout> {
    let parts = shape.part_ids().filter(|&part| counts[shape.part(part).dimension] > 1).collect_vec();
    let extended = (layout.repeated_axes() & mesh.live_axes()).iter().fold(vec![layout.clone()], |layouts, axis| {
        let further = layouts.iter().cartesian_product(&parts).map(|(layout, &part)| layout.clone().cut(part, [axis]));
        layouts.iter().cloned().chain(further).collect()
    });
    extended.into_iter().filter(|layout| shape.cut_counts(layout, mesh) == counts).collect()
}
