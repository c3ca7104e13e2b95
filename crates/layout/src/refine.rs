//! Splits every dimension into the parts that the reshapes and splits around it need.
//!
//! A dimension is described by its boundaries: the products of its outermost parts, each dividing the next. Boundaries
//! spread through the factors that operands share until nothing changes.

use std::ops::Range;
use std::sync::Arc;

use index_vec::IndexVec;
use itertools::Itertools;
use num_integer::Integer;
use rustc_hash::{FxBuildHasher, FxHashMap};
use shardwise_graph::{Factor, FactorId, FactorKind, Graph, Kept, Operator, OperatorId, Rule, TensorId};
use smallvec::{SmallVec, smallvec};

use crate::varying::Varying;
use crate::{PartId, Port, RefinedRule, Shape};

/// The shapes and rules of a whole graph, split to match each other.
pub struct Refinement {
    pub shapes: IndexVec<TensorId, Shape>,
    /// Operators that are alike share one.
    pub rules: IndexVec<OperatorId, Arc<RefinedRule>>,
}

impl Refinement {
    pub fn of(graph: &Graph) -> Self {
        let mut distinct = indexmap::IndexSet::<Rule, FxBuildHasher>::default();
        let mut varying = Varying::default();
        let rules = graph.operators.iter().map(|operator| varying.hold_whole(operator, graph.rule(operator)));
        let rule_ids: IndexVec<OperatorId, usize> = rules.map(|rule| distinct.insert_full(rule).0).collect();
        let sites: Vec<_> = distinct.iter().map(sites).collect();

        let whole = |shape: &[u64]| shape.iter().map(|&size| Boundaries::whole(size)).collect();
        let mut tensors = Tensors(graph.tensors.iter().map(|tensor| whole(&tensor.ty.shape)).collect());
        let there_and_back = graph.operators.iter_enumerated().chain(graph.operators.iter_enumerated().rev());
        while (there_and_back.clone())
            .fold(false, |changed, (id, operator)| tensors.spread(operator, &sites[rule_ids[id]]) | changed)
        {}

        let shapes: IndexVec<TensorId, Shape> =
            tensors.0.iter().map(|dimensions| Shape::split(dimensions.iter().map(Boundaries::sizes))).collect();
        let mut refined = FxHashMap::default();
        let refine = |(operator, &rule): (&Operator, &usize)| {
            let operands: Vec<_> = operands(operator).map(|tensor| &shapes[tensor]).collect();
            let entry = refined.entry((rule, operands)).or_insert_with_key(|(_, operands)| {
                Arc::new(tensors.refine(operator, &distinct[rule], &sites[rule], operands))
            });
            Arc::clone(entry)
        };
        let rules = graph.operators.iter().zip(&rule_ids).map(refine).collect();
        Self { shapes, rules }
    }
}

fn operands(operator: &Operator) -> impl Iterator<Item = TensorId> + '_ {
    operator.inputs.iter().chain(&operator.outputs).copied()
}

/// Ascending, from 1 to the size.
#[derive(Clone)]
struct Boundaries(SmallVec<[u64; 4]>);

impl Boundaries {
    fn whole(size: u64) -> Self {
        Self(if size == 1 { smallvec![1] } else { smallvec![1, size] })
    }

    fn sizes(&self) -> impl Iterator<Item = u64> + '_ {
        self.0.iter().tuple_windows().map(|(outer, inner)| inner / outer)
    }

    /// Adds a boundary or, where it conflicts with another, the outer part that they have in common.
    fn insert(&mut self, mut boundary: u64) -> bool {
        while !self.0.contains(&boundary) {
            match self.0.iter().find(|&&other| !boundary.is_multiple_of(other) && !other.is_multiple_of(boundary)) {
                Some(other) => boundary = boundary.gcd(other),
                None => {
                    self.0.insert(self.0.partition_point(|&other| other < boundary), boundary);
                    return true;
                }
            }
        }
        false
    }
}

/// A place where a factor occurs.
struct Site {
    /// Inputs first, then outputs.
    operand: usize,
    dimension: usize,
    /// The product of the factors before it in the dimension.
    outer: u64,
}

/// A factor that can be cut, with every place where it occurs.
struct Sites {
    factor: FactorId,
    size: u64,
    sites: Vec<Site>,
}

fn sites(rule: &Rule) -> Vec<Sites> {
    // An empty tensor has nothing to cut.
    if rule.factors.iter().any(|factor| factor.size == 0) {
        return Vec::new();
    }
    let mut all: Vec<_> = rule
        .factors
        .iter()
        .enumerate()
        .map(|(factor, own)| Sites { factor, size: own.size, sites: Vec::new() })
        .collect();
    for (operand, own) in rule.inputs.iter().chain(&rule.outputs).enumerate() {
        for (dimension, factors) in own.dimensions.iter().enumerate() {
            let mut outer = 1;
            for &factor in factors {
                all[factor].sites.push(Site { operand, dimension, outer });
                outer *= rule.factors[factor].size;
            }
        }
    }
    all.retain(|own| own.size > 1 && !own.sites.is_empty() && rule.factors[own.factor].kind != FactorKind::Whole);
    all
}

/// The boundaries of every dimension of every tensor.
struct Tensors(IndexVec<TensorId, SmallVec<[Boundaries; 4]>>);

impl Tensors {
    fn tensor(operator: &Operator, site: &Site) -> TensorId {
        *operator.inputs.get(site.operand).unwrap_or_else(|| &operator.outputs[site.operand - operator.inputs.len()])
    }

    fn at(&self, operator: &Operator, site: &Site) -> &Boundaries {
        &self.0[Self::tensor(operator, site)][site.dimension]
    }

    /// The boundaries that a factor has in any of its operands.
    fn of_factor(&self, operator: &Operator, factor: &Sites) -> Boundaries {
        let mut own = Boundaries::whole(factor.size);
        for site in &factor.sites {
            let inside = |&&boundary: &&u64| site.outer < boundary && boundary < site.outer * factor.size;
            for &boundary in self.at(operator, site).0.iter().filter(inside) {
                if boundary.is_multiple_of(site.outer) {
                    own.insert(boundary / site.outer);
                }
            }
        }
        own
    }

    /// Gives each operand the boundaries of the others, and tells whether any was new.
    fn spread(&mut self, operator: &Operator, factors: &[Sites]) -> bool {
        let mut changed = false;
        for factor in factors {
            let own = self.of_factor(operator, factor);
            for site in &factor.sites {
                let dimension = &mut self.0[Self::tensor(operator, site)][site.dimension];
                own.0.iter().for_each(|boundary| changed |= dimension.insert(site.outer * boundary));
            }
        }
        changed
    }

    /// The part that lies exactly between two boundaries of a factor, if there is one.
    fn part(&self, operator: &Operator, site: &Site, shape: &Shape, (start, end): (u64, u64)) -> Option<PartId> {
        let wanted = [site.outer * start, site.outer * end];
        let within = self.at(operator, site).0.windows(2).position(|pair| pair == wanted)?;
        Some(shape.parts_of(site.dimension).start + within as PartId)
    }

    fn refine(&self, operator: &Operator, rule: &Rule, cuttable: &[Sites], shapes: &[&Shape]) -> RefinedRule {
        let mut ports: Vec<_> =
            shapes.iter().map(|&shape| Port { shape: shape.clone(), parts: SmallVec::new() }).collect();
        let (mut factors, mut origins) = (Vec::new(), Vec::new());
        let mut pieces = vec![0..0; rule.factors.len()];
        // Those that can be cut come first, so that a strategy can name each in a byte.
        for own in cuttable {
            let first = factors.len();
            for (&start, &end) in self.of_factor(operator, own).0.iter().tuple_windows() {
                let part =
                    |site: &Site| Some((site.operand, self.part(operator, site, shapes[site.operand], (start, end))?));
                let under_window = rule
                    .reaches
                    .iter()
                    .filter(|reach| reach.output == own.factor)
                    .map(|reach| Some((0, shapes[0].parts_of(reach.dimension).next()?)));
                let parts: Option<Vec<_>> = own.sites.iter().map(part).chain(under_window).collect();
                let may_cut = start == 1 || !rule.unbroken.contains(&own.factor);
                let parts = parts.filter(|_| may_cut && PartId::try_from(factors.len()).is_ok());
                let kind = if parts.is_some() { rule.factors[own.factor].kind } else { FactorKind::Whole };
                ports.iter_mut().for_each(|port| port.parts.push(None));
                for (operand, part) in parts.into_iter().flatten() {
                    ports[operand].parts[factors.len()] = Some(part);
                }
                factors.push(Factor { size: end / start, kind, ..rule.factors[own.factor] });
                origins.push(own.factor);
            }
            pieces[own.factor] = first..factors.len();
        }
        for (origin, own) in pieces.iter_mut().enumerate().filter(|(_, own)| own.start == own.end) {
            *own = factors.len()..factors.len() + 1;
            factors.push(Factor { kind: FactorKind::Whole, ..rule.factors[origin] });
            origins.push(origin);
        }
        ports.iter_mut().for_each(|port| port.parts.resize(factors.len(), None));
        let outputs = ports.split_off(rule.inputs.len());
        RefinedRule { rule: substitute(rule, factors, &pieces), origins, inputs: ports, outputs }.with_routed_factors()
    }
}

/// Writes each factor's pieces wherever the factor stood.
fn substitute(rule: &Rule, factors: Vec<Factor>, pieces: &[Range<FactorId>]) -> Rule {
    fn split<C: FromIterator<FactorId>>(old: &[FactorId], pieces: &[Range<FactorId>]) -> C {
        old.iter().flat_map(|&factor| pieces[factor].clone()).collect()
    }
    let mut rule = Rule { factors, ..rule.clone() };
    for dimension in rule.inputs.iter_mut().chain(&mut rule.outputs).flat_map(|operand| &mut operand.dimensions) {
        *dimension = split(dimension, pieces);
    }
    for product in &mut rule.products {
        product.factors = split(&product.factors, pieces);
        product.triangle = product.triangle.map(|factor| pieces[factor].start);
    }
    for keep in &mut rule.keeps {
        if let Kept::Extra { factors, .. } = &mut keep.what {
            *factors = split(factors, pieces);
        }
    }
    for reach in &mut rule.reaches {
        (reach.input, reach.output) = (pieces[reach.input].start, pieces[reach.output].start);
    }
    if let Some(routing) = &mut rule.routing {
        (routing.experts, routing.load) = (pieces[routing.experts].start, pieces[routing.load].start);
        for factors in routing.layers.iter_mut().flatten().chain([&mut routing.tokens, &mut routing.rows]) {
            *factors = split(factors, pieces);
        }
    }
    for factors in [&mut rule.statistics.factors, &mut rule.unbroken, &mut rule.varying, &mut rule.scores] {
        *factors = split(factors, pieces);
    }
    rule
}
