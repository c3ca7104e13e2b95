//! Routed factors, each of which cuts some operands' tokens and the others' experts along the same axis.

use std::borrow::Cow;
use std::sync::Arc;

use shardwise_graph::{DType, Factor, FactorId, FactorKind, Kept, Routing};

use crate::{Mesh, PartId, RefinedRule, Strategy};

impl RefinedRule {
    /// Adds a routed factor for each factor of the tokens that can be cut.
    pub(crate) fn with_routed_factors(mut self) -> Self {
        let Some(routing) = &mut self.rule.routing else { return self };
        let (factors, experts) = (&mut self.rule.factors, routing.experts);
        for &tokens in &routing.tokens {
            if [tokens, experts].iter().all(|&own| factors[own].kind != FactorKind::Whole) {
                routing.pairs.push([factors.len(), tokens]);
                factors.push(Factor { name: "experts", kind: FactorKind::Routed, ..factors[tokens] });
                self.origins.push(self.origins[tokens]);
                for port in self.inputs.iter_mut().chain(&mut self.outputs) {
                    port.parts.push(port.parts[tokens].or(port.parts[experts]));
                }
            }
        }
        self
    }

    /// Each routed factor, with the factors of the tokens and of the experts that it cuts.
    pub fn routed(&self) -> impl Iterator<Item = [FactorId; 3]> {
        let routing = self.rule.routing.iter();
        routing.flat_map(|own| own.pairs.iter().map(|&[routed, tokens]| [routed, tokens, own.experts]))
    }

    /// What a routed operator keeps of its rows has the type in which a job gives it the tokens.
    pub fn keeping_rows_in(self: &Arc<Self>, rows: DType) -> Arc<Self> {
        let mut own = Arc::clone(self);
        if self.rule.routing.is_some() {
            for keep in &mut Arc::make_mut(&mut own).rule.keeps {
                match &mut keep.what {
                    Kept::Extra { dtype, .. } if dtype.is_float() => *dtype = rows,
                    _ => {}
                }
            }
        }
        own
    }

    /// The same cuts without routed factors, for something that `has` either the experts or else the tokens. Routed
    /// factors cut the pieces that the others leave.
    pub fn as_seen_from<'s>(&self, has: impl Fn(FactorId) -> bool, strategy: &'s Strategy) -> Cow<'s, Strategy> {
        self.routed().fold(Cow::Borrowed(strategy), |seen, [routed, tokens, experts]| {
            let axes = strategy.0.axes_on(routed as PartId);
            if axes.is_empty() {
                return seen;
            }
            let (uncut, factor) = (axes.iter().copied().collect(), if has(experts) { experts } else { tokens });
            Cow::Owned(Strategy(seen.0.clone().repeat(uncut).cut(factor as PartId, axes)))
        })
    }

    /// The most experts that a device has.
    pub fn local_experts(&self, routing: &Routing, strategy: &Strategy, mesh: &Mesh) -> u64 {
        self.local_points(&[routing.experts], strategy, mesh) as u64
    }

    /// The rows that reach the busiest device, for each row of one device's tokens.
    pub(crate) fn load(&self, routing: &Routing, strategy: &Strategy, mesh: &Mesh) -> f64 {
        let share = self.local_experts(routing, strategy, mesh) as f64 / self.rule.factors[routing.experts].size as f64;
        // Cuts may be uneven, and some may leave a device no tokens.
        let senders = routing.pairs.iter().map(|&[routed, tokens]| {
            let in_group = self.rule.factors[tokens].size.div_ceil(strategy.pieces(tokens, mesh));
            in_group as f64 / in_group.div_ceil(strategy.pieces(routed, mesh)) as f64
        });
        senders.product::<f64>() * (share * routing.imbalance.factor()).min(1.0)
    }
}
