//! What a segment keeps for the backward pass, and what it makes again.

use fixedbitset::FixedBitSet;
use shardwise_graph::{FactorKind, Kept, OperatorId, TensorId};
use shardwise_spmd::{Flow, Root};

use crate::segments::Segments;

/// How much is recomputed, as users say it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recompute {
    #[default]
    None,
    /// In a recipe, what the software calls so. In a search, norms and activations.
    Selective,
    Full,
}

impl Recompute {
    pub const ALL: [Self; 3] = [Self::None, Self::Selective, Self::Full];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Selective => "selective",
            Self::Full => "full",
        }
    }

    /// What a search may choose from, from the most kept to the least.
    pub(crate) fn choices(self) -> &'static [Keep] {
        let all = &[Keep::All, Keep::Costly, Keep::Ends, Keep::LayerEnds];
        &all[..[1, 2, 4][self as usize]]
    }

    /// The operators that a recipe recomputes.
    pub(crate) fn operators(self, flow: &Flow, segments: &Segments) -> FixedBitSet {
        let keep = |segment| match segments.layer_of(segment) {
            Some(_) if self == Self::Full => Keep::LayerEnds,
            _ => Keep::All,
        };
        let mut dropped = recomputed(flow, segments, keep);
        for layer in segments.layers.iter().filter(|_| self == Self::Selective) {
            let mut products = 0;
            for operator in layer.clone().flat_map(|segment| segments.inner(segment, layer.end)) {
                let rule = &flow.node(operator).refined.rule;
                products += usize::from(rule.products.len() == 1);
                // Megatron recomputes attention alone. PyTorch's usual policy keeps that and every other product.
                let is_dropped = match flow.job.software.is_megatron() {
                    true => !rule.scores.is_empty(),
                    false => rule.products.is_empty() || (rule.products.len() == 1 && products % 2 == 0),
                };
                dropped.extend((is_dropped && can_run_again(flow, operator)).then(|| operator.index()));
            }
        }
        dropped
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    /// All that the software does not fuse away.
    All,
    /// Not what follows cheaply from what is kept anyway.
    Costly,
    /// Only what later segments read.
    Ends,
    /// Only what later layers read.
    LayerEnds,
}

/// The operators that run again when each segment keeps so much.
pub(crate) fn recomputed(flow: &Flow, segments: &Segments, keep: impl Fn(usize) -> Keep) -> FixedBitSet {
    let mut dropped = FixedBitSet::with_capacity(flow.roles.len());
    for segment in 0..segments.len() {
        let keep = keep(segment);
        let layer = segments.layer_of(segment).filter(|_| keep == Keep::LayerEnds);
        let is_dropped = |&operator: &OperatorId| match keep {
            _ if !flow.node(operator).has_backward() || !can_run_again(flow, operator) => false,
            Keep::All => flow.job.software.fuses_elementwise() && is_fused(flow, operator),
            Keep::Costly => is_cheap(flow, operator),
            Keep::Ends | Keep::LayerEnds => true,
        };
        let inner = segments.inner(segment, layer.map_or(segment + 1, |layer| layer.end));
        dropped.extend(inner.filter(is_dropped).map(OperatorId::index));
    }
    dropped
}

/// Nothing is known of what an operator without a rule costs, or of what else it does.
pub(crate) fn can_run_again(flow: &Flow, operator: OperatorId) -> bool {
    flow.graph.operators[operator].op.has_rule() && !flow.tables.answers(operator)
}

fn is_kept(root: &Root) -> bool {
    root.kept_by_producer || root.kept_by_consumer
}

fn roots<'a>(flow: &'a Flow, tensors: &'a [TensorId]) -> impl Iterator<Item = &'a Root> {
    let roots = tensors.iter().filter_map(|&tensor| flow.root_of(tensor)).map(|(root, _)| root);
    roots.filter(|&root| !flow.is_parameter(root)).filter_map(|root| flow.roots[root].as_ref())
}

/// Unfused attention counts too, since its scores are far larger than its work.
fn is_cheap(flow: &Flow, operator: OperatorId) -> bool {
    let (own, rule) = (&flow.graph.operators[operator], &flow.node(operator).refined.rule);
    (rule.products.is_empty() || (!rule.scores.is_empty() && !flow.job.software.fuses_attention()))
        && roots(flow, &own.inputs).all(is_kept)
        && roots(flow, &own.outputs).any(|root| root.kept_by_consumer)
}

fn is_fused(flow: &Flow, operator: OperatorId) -> bool {
    let is_elementwise =
        |operator| flow.node(operator).refined.rule.factors.iter().all(|factor| factor.kind == FactorKind::Parallel);
    let mut uses = roots(flow, &flow.graph.operators[operator].outputs).flat_map(|root| &root.uses);
    is_elementwise(operator) && is_cheap(flow, operator) && uses.all(|used| is_elementwise(used.operator))
}

/// About what some recomputation comes to, as shares of the whole graph's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Relief {
    /// Of the activations, what is still kept.
    pub kept: f64,
    /// Of the forward pass's products and of its other operators, what is done twice.
    pub products: f64,
    pub others: f64,
}

impl Relief {
    pub const NONE: Self = Self { kept: 1.0, products: 0.0, others: 0.0 };

    pub fn of(flow: &Flow, dropped: &FixedBitSet) -> Self {
        if dropped.is_clear() {
            return Self::NONE;
        }
        // Each is a part and its whole.
        let [mut kept, mut products, mut others] = [[0.0; 2]; 3];
        let add = |sums: &mut [f64; 2], amount: f64, [in_part, in_whole]: [bool; 2]| {
            *sums = [sums[0] + amount * f64::from(in_part), sums[1] + amount * f64::from(in_whole)]
        };
        for operator in flow.planned() {
            let (node, is_dropped) = (flow.node(operator), dropped.contains(operator.index()));
            let (rule, mut is_needed) = (&node.refined.rule, flow.job.software.is_megatron());
            for &output in &flow.graph.operators[operator].outputs {
                let Some(root) = &flow.roots[output] else { continue };
                let bytes = flow.shapes[output].elements() as f64 * flow.elements[output].dtype.bytes() as f64;
                let is_read = is_kept(root) || root.uses.iter().any(|used| dropped.contains(used.operator.index()));
                is_needed |= is_read;
                add(&mut kept, bytes, [is_read && !is_dropped, is_kept(root)]);
                add(&mut others, bytes, [is_read && is_dropped, true].map(|own| own && rule.products.is_empty()));
            }
            for own in node.kept() {
                let Kept::Extra { factors, dtype } = own else { continue };
                let points: f64 = factors.iter().map(|&factor| rule.factors[factor].size as f64).product();
                add(&mut kept, points * dtype.bytes() as f64, [!is_dropped, true]);
            }
            add(&mut products, rule.forward_flops() as f64, [is_dropped && is_needed, true]);
        }
        let [kept, products, others] = [kept, products, others].map(|[part, whole]| part / whole.max(1.0));
        Self { kept: kept.min(1.0), products, others }
    }

    /// With this share of the layers as in `other`.
    pub fn towards(self, other: Self, share: f64) -> Self {
        let mix = |own: f64, other: f64| own + share * (other - own);
        Self {
            kept: mix(self.kept, other.kept),
            products: mix(self.products, other.products),
            others: mix(self.others, other.others),
        }
    }
}
