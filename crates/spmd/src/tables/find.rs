//! The tables of a graph: matrices that are only ever looked up, by ids that come straight from the inputs.

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwise_graph::ops::{BagPooling, Bags, Gather, GatherNd, Reduce, Reduction, Unique};
use shardwise_graph::{Op, OperatorId, Source, TensorId};

use super::{Answer, Lookup, Table};
use crate::Flow;

const ROWS: Gather = Gather { dimension: 0, batch_dimensions: 0 };

struct Finder<'a> {
    flow: &'a Flow<'a>,
    readers: IndexVec<TensorId, Vec<OperatorId>>,
    is_fed: IndexVec<TensorId, bool>,
}

/// `flow` has no placed tables. A table is left out unless it and all its operators are `free`.
pub fn find(flow: &Flow, free: impl Fn(&Table) -> bool) -> Vec<Table> {
    let graph = flow.graph;
    let mut finder = Finder {
        flow,
        readers: index_vec![Vec::new(); graph.tensors.len()],
        is_fed: graph.tensors.iter().map(|tensor| matches!(tensor.source, Source::Input { .. })).collect(),
    };
    for (id, operator) in graph.operators.iter_enumerated() {
        operator.inputs.iter().for_each(|&input| finder.readers[input].push(id));
        let is_fed = operator.inputs.iter().any(|&input| finder.is_fed[input]);
        operator.outputs.iter().for_each(|&output| finder.is_fed[output] = is_fed);
    }
    let mut tables = graph.tensors.indices().filter_map(|tensor| finder.table(tensor)).filter(free).collect_vec();
    // What a lookup absorbs is never computed, so nothing else may read it. Tables that share a Unique go together.
    loop {
        let lookups = tables.iter().flat_map(|table| &table.lookups);
        let gone: FxHashSet<_> = lookups.flat_map(|own| own.absorbed.iter().copied().chain([own.operator])).collect();
        let is_unread = |&operator: &OperatorId| {
            let is_unread = |output: &TensorId| {
                !graph.outputs.contains(output) && finder.readers[*output].iter().all(|reader| gone.contains(reader))
            };
            graph.operators[operator].outputs.iter().all(is_unread)
        };
        let (count, mut known) = (tables.len(), FxHashMap::default());
        tables.retain(|table| {
            let mut absorbed = table.lookups.iter().flat_map(|lookup| &lookup.absorbed);
            absorbed.all(|own| *known.entry(*own).or_insert_with(|| is_unread(own)))
        });
        if tables.len() == count {
            return tables;
        }
    }
}

impl Finder<'_> {
    fn table(&self, parameter: TensorId) -> Option<Table> {
        let (graph, readers) = (self.flow.graph, &self.readers[parameter]);
        let ty = &graph.tensors[parameter].ty;
        let &[rows @ 1..=u64::MAX, columns @ 1..=u64::MAX] = &ty.shape[..] else { return None };
        let is_table = self.flow.is_parameter(parameter) && ty.dtype.is_float() && !readers.is_empty();
        if !is_table || graph.outputs.contains(&parameter) {
            return None;
        }
        let lookups: Vec<_> = readers.iter().map(|&reader| self.lookups(reader, parameter)).collect::<Option<_>>()?;
        Some(Table {
            parameter,
            element: self.flow.elements[parameter],
            rows,
            columns,
            lookups: lookups.concat(),
            statistics: Default::default(),
            placing: Default::default(),
        })
    }

    fn lookups(&self, id: OperatorId, table: TensorId) -> Option<Vec<Lookup>> {
        let graph = self.flow.graph;
        let operator = &graph.operators[id];
        let (&first, rest) = operator.inputs.split_first()?;
        let (&ids, rows) = (rest.first().filter(|_| first == table && !rest.contains(&table))?, operator.outputs[0]);
        let lookups = match operator.op {
            Op::EmbeddingBag(bag) if bag.pooling != BagPooling::Max => {
                let answer = if bag.pooling == BagPooling::Mean { Answer::Means } else { Answer::Sums };
                let offsets = (bag.bags != Bags::Fixed).then(|| operator.inputs[2]);
                let weights = operator.inputs.get(bag.weights_input()).copied();
                vec![Lookup { offsets, weights, ..self.lookup(id, ids, answer) }]
            }
            Op::Gather(ROWS) => match self.flow.producers[ids] {
                Some((unique, 0))
                    if matches!(graph.operators[unique].op, Op::Unique(Unique { dimension: None, .. })) =>
                {
                    self.readers[rows].iter().map(|&reader| self.expanded(unique, id, reader)).collect::<Option<_>>()?
                }
                _ => vec![self.pooled(id, ids).unwrap_or_else(|| {
                    let is_one_each = graph.tensors[ids].ty.shape.iter().skip(1).all(|&size| size == 1);
                    self.lookup(id, ids, if is_one_each { Answer::Sums } else { Answer::Rows })
                })],
            },
            _ => return None,
        };
        let is_sound = |lookup: &Lookup| {
            // An id and its bag travel as one number.
            let fits = lookup.bags.checked_mul(graph.tensors[table].ty.shape[0]).is_some_and(|keys| keys < 1 << 62);
            fits && (lookup.id_count > 0 || lookup.offsets.is_some())
                && lookup.bags > 0
                && self.is_fed[lookup.ids]
                && lookup.sources().all(|source| self.flow.root_of(source).is_none())
        };
        (!lookups.is_empty() && lookups.iter().all(is_sound)).then_some(lookups)
    }

    fn lookup(&self, operator: OperatorId, ids: TensorId, answer: Answer) -> Lookup {
        let graph = self.flow.graph;
        let output = graph.operators[operator].outputs[0];
        let (shape, id_type) = (&graph.tensors[output].ty.shape, &graph.tensors[ids].ty);
        let outer = &shape[..shape.len().saturating_sub(1)];
        Lookup {
            operator,
            absorbed: Vec::new(),
            output,
            answer,
            ids,
            offsets: None,
            weights: None,
            samples: outer.first().copied().unwrap_or(1),
            bags: outer.iter().product(),
            id_count: id_type.elements(),
        }
    }

    /// `table[ids].sum(-2)`, or its mean.
    fn pooled(&self, gather: OperatorId, ids: TensorId) -> Option<Lookup> {
        let graph = self.flow.graph;
        let (rows, rank) = (graph.operators[gather].outputs[0], graph.tensors[ids].ty.shape.len());
        let &[reader] = &self.readers[rows][..] else { return None };
        let Op::Reduce(Reduce { reduction, dimensions, .. }) = &graph.operators[reader].op else { return None };
        let answer = match reduction {
            _ if rank < 2 || dimensions[..] != [rank - 1] || graph.outputs.contains(&rows) => return None,
            Reduction::Sum => Answer::Sums,
            Reduction::Mean => Answer::Means,
            _ => return None,
        };
        Some(Lookup { absorbed: vec![gather], ..self.lookup(reader, ids, answer) })
    }

    /// `table[distinct][inverse]`, which is `table[ids]`.
    fn expanded(&self, unique: OperatorId, gather: OperatorId, reader: OperatorId) -> Option<Lookup> {
        let graph = self.flow.graph;
        let &[rows, mut inverse] = &graph.operators[reader].inputs[..] else { return None };
        let picks_rows = match graph.operators[reader].op {
            Op::Gather(ROWS) => true,
            Op::GatherNd(GatherNd { batch_dimensions: 0 }) => graph.tensors[inverse].ty.shape.ends_with(&[1]),
            _ => false,
        };
        let mut absorbed = vec![unique, gather];
        while let Some((view, _)) = self.flow.producers[inverse]
            && matches!(graph.operators[view].op, Op::Reshape(_))
        {
            absorbed.push(view);
            inverse = graph.operators[view].inputs[0];
        }
        let is_expansion = picks_rows && rows == graph.operators[gather].outputs[0];
        (is_expansion && self.flow.producers[inverse] == Some((unique, 2)))
            .then(|| Lookup { absorbed, ..self.lookup(reader, graph.operators[unique].inputs[0], Answer::Distinct) })
    }
}
