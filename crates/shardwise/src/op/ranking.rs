//! Every strategy of an operator, by cost.

use itertools::Itertools;
use shardwise_layout::{Cuts, divisors};

use super::{Operator, Ranked, Ranking, Refusal};
use crate::{Cluster, Objective};

const MOST_STRATEGIES: usize = 100_000;

impl Operator {
    pub(super) fn ranking(&self, cluster: &Cluster, objective: Objective) -> Result<Ranking, Refusal> {
        let rule = &self.node.refined.rule;
        let counts = |operands: &[shardwise_graph::Operand], pieces: &[u64]| {
            let count = |factors: &shardwise_graph::Dimension| {
                factors.iter().map(|&factor| self.node.refined.all_pieces(factor, pieces)).product()
            };
            operands.iter().map(|operand| operand.dimensions.iter().map(count).collect()).collect()
        };
        let as_written = |pieces: Vec<u64>| {
            let cuts_outputs_alone = (0..pieces.len()).any(|factor| pieces[factor] > 1 && !self.is_in_inputs(factor));
            let out_strategy = cuts_outputs_alone.then(|| Cuts::new(counts(&rule.outputs, &pieces), false));
            (Cuts::new(counts(&rule.inputs, &pieces), self.op.takes_list()), out_strategy)
        };
        let price = |(strategy, out_strategy): (Cuts, Option<Cuts>)| {
            let placed = self.place(&strategy, out_strategy.as_ref(), cluster.devices).ok()?;
            let answer = self.answer(cluster, &strategy, &placed, 0);
            let cost = match objective {
                Objective::Time => answer.figures.seconds,
                Objective::Bytes => answer.figures.weighted_bytes,
            };
            Some(Ranked {
                strategy,
                out_strategy: answer.out_strategy,
                cost,
                collectives: answer.collectives,
                figures: answer.figures,
            })
        };
        let mut strategies =
            self.all_pieces(cluster.devices)?.into_iter().map(as_written).unique().filter_map(price).collect_vec();
        // Only fields force a cut.
        if strategies.is_empty() {
            return Err(format!("the number of fields must divide the {} devices", cluster.devices).into());
        }
        strategies.sort_by(|a, b| {
            a.cost.total_cmp(&b.cost).then_with(|| (&a.strategy, &a.out_strategy).cmp(&(&b.strategy, &b.out_strategy)))
        });
        strategies.dedup();
        let (kind, rule) = (self.kind.clone(), rule.to_string());
        Ok(Ranking { kind, rule, cluster: cluster.name.clone(), devices: cluster.devices, objective, strategies })
    }

    /// Every way to give pieces to the factors so that their product divides the devices.
    fn all_pieces(&self, devices: u64) -> Result<Vec<Vec<u64>>, Refusal> {
        let (refined, divisors) = (&self.node.refined, divisors(devices));
        let mut all = vec![vec![1; refined.rule.factors.len()]];
        for factor in refined.cuttable() {
            let counts = divisors.iter().skip(1).take_while(|&&count| count <= refined.rule.factors[factor].size);
            for (index, &count) in (0..all.len()).cartesian_product(counts) {
                if devices.is_multiple_of(count * all[index].iter().product::<u64>()) {
                    let mut pieces = all[index].clone();
                    pieces[factor] = count;
                    all.push(pieces);
                }
                if all.len() > MOST_STRATEGIES {
                    return Err(format!(
                        "it has over {MOST_STRATEGIES} strategies on {devices} devices: ask about one"
                    )
                    .into());
                }
            }
        }
        Ok(all)
    }
}
