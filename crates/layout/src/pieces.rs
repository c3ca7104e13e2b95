//! From the cut counts that users write for dimensions to the pieces of a rule's factors, or to why there are none.

use std::fmt;

use itertools::{Itertools, izip};
use num_integer::gcd;
use shardwise_graph::{FactorId, FactorKind, Operand};

use crate::RefinedRule;

/// Why an operator cannot be cut as a user asked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct StrategyError(pub String);

/// One count of a strategy.
struct Wish {
    side: &'static str,
    operand: usize,
    dimension: usize,
    count: u64,
    factors: Vec<FactorId>,
}

impl fmt::Display for Wish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, dimension {} ", self.side, self.operand, self.dimension)?;
        if self.count == 1 { f.write_str("is whole") } else { write!(f, "is cut {} ways", self.count) }
    }
}

/// The divisors of a positive number, ascending.
pub fn divisors(number: u64) -> Vec<u64> {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    small.flat_map(|divisor| [divisor, number / divisor]).sorted().dedup().collect()
}

fn fits(what: impl fmt::Display, counts: &[u64], devices: u64) -> Result<(), StrategyError> {
    let product = counts.iter().fold(1u64, |product, &count| product.saturating_mul(count));
    let reason = match product {
        _ if devices.is_multiple_of(product) => return Ok(()),
        _ if product > devices => "more than",
        _ => "which does not divide",
    };
    Err(StrategyError(format!("{what} {product} pieces, {reason} the {devices} devices")))
}

/// Checks each operand's counts by themselves.
fn wishes(
    side: &'static str,
    operands: &[Operand],
    counts: &[Vec<u64>],
    devices: u64,
) -> Result<Vec<Wish>, StrategyError> {
    if counts.len() != operands.len() {
        let (has, given) = (operands.len(), counts.len());
        return Err(StrategyError(format!("the operator has {has} {side}(s), but the strategy lists {given}")));
    }
    let mut wishes = Vec::new();
    for (operand, (own, counts)) in operands.iter().zip(counts).enumerate() {
        if counts.len() != own.dimensions.len() {
            let rank = own.dimensions.len();
            return Err(StrategyError(format!(
                "{side} {operand} has {rank} dimension(s) and needs a count for each, but the strategy gives {counts:?}"
            )));
        }
        for (dimension, factors, &count) in izip!(0.., &own.dimensions, counts) {
            let wish = Wish { side, operand, dimension, count, factors: factors.to_vec() };
            if count == 0 {
                return Err(StrategyError(format!("{wish}: write 1 to leave a dimension whole")));
            }
            wishes.push(wish);
        }
        fits(format_args!("{side} {operand}: {counts:?} makes"), counts, devices)?;
    }
    Ok(wishes)
}

impl RefinedRule {
    /// Whether some strategy on `devices` has these counts. A count on a dimension of size 1 only repeats the work.
    pub fn check_cuts(&self, input_counts: &[Vec<u64>], devices: u64) -> Result<(), StrategyError> {
        self.factor_pieces(input_counts, devices).map(drop)
    }

    /// Into how many pieces the counts cut each factor. Where a dimension has several, even pieces are preferred, and
    /// then the outermost factors.
    pub fn factor_pieces(&self, input_counts: &[Vec<u64>], devices: u64) -> Result<Vec<u64>, StrategyError> {
        let mut wishes = wishes("input", &self.rule.inputs, input_counts, devices)?;
        wishes.retain(|wish| !self.is_unit(wish));
        for wish in &mut wishes {
            let name = self.name(&wish.factors);
            wish.factors.iter_mut().for_each(|factor| *factor = self.cut_by(*factor));
            wish.factors.retain(|&factor| self.rule.factors[factor].kind != FactorKind::Whole);
            if wish.factors.is_empty() && wish.count > 1 {
                return Err(StrategyError(format!("{wish}, but the operator needs that dimension{name} whole")));
            }
        }
        // Dimensions of one factor leave no choice, so they go first.
        wishes.sort_by_key(|wish| wish.factors.len());
        let mut pieces = self.grant(&wishes, 0, vec![None; self.rule.factors.len()])?;
        // Where there are too few devices to cut tokens and experts apart, the same devices cut both.
        for [routed, tokens, experts] in self.routed() {
            let all = pieces.iter().copied().fold(1, u64::saturating_mul);
            pieces[routed] = gcd(all / gcd(all, devices), gcd(pieces[tokens], pieces[experts]));
            [tokens, experts].into_iter().for_each(|factor| pieces[factor] /= pieces[routed]);
        }
        let cut = wishes.iter().filter(|wish| wish.count > 1).unique_by(|wish| &wish.factors);
        fits(format_args!("{}: together that makes", cut.format(" and ")), &pieces, devices)?;
        Ok(pieces)
    }

    /// Whether the outputs can be cut so without undoing a cut of the inputs: partial sums may be scattered, and repeats
    /// sliced.
    pub fn check_output_cuts(
        &self,
        input_counts: &[Vec<u64>],
        output_counts: &[Vec<u64>],
        devices: u64,
    ) -> Result<(), StrategyError> {
        let pieces = self.factor_pieces(input_counts, devices)?;
        for wish in wishes("output", &self.rule.outputs, output_counts, devices)? {
            let given: u64 = wish.factors.iter().map(|&factor| self.all_pieces(factor, &pieces)).product();
            if !wish.count.is_multiple_of(given) {
                return Err(StrategyError(format!(
                    "{wish}, but the inputs' strategy cuts it {given} ways, so its count must be a multiple of {given}"
                )));
            }
        }
        Ok(())
    }

    /// Whether the counts fit the operands' ranks and the devices, whatever the rule says of them.
    pub fn check_counts(
        &self,
        input_counts: &[Vec<u64>],
        output_counts: &[Vec<u64>],
        devices: u64,
    ) -> Result<(), StrategyError> {
        wishes("input", &self.rule.inputs, input_counts, devices)?;
        wishes("output", &self.rule.outputs, output_counts, devices).map(drop)
    }

    /// Into how many pieces a factor is cut, by its own `pieces` and by those of the factors that cut it too.
    pub fn all_pieces(&self, factor: FactorId, pieces: &[u64]) -> u64 {
        let routed = self.routed().filter(|[_, cut @ ..]| cut.contains(&factor)).map(|[routed, ..]| pieces[routed]);
        pieces[self.cut_by(factor)] * routed.product::<u64>()
    }

    fn is_unit(&self, wish: &Wish) -> bool {
        wish.factors.iter().all(|&factor| self.rule.factors[factor].size == 1)
    }

    fn name(&self, factors: &[FactorId]) -> String {
        let name = factors.iter().map(|&factor| self.rule.factors[factor].name).find(|name| !name.is_empty());
        name.map_or_else(String::new, |name| format!(" ({name})"))
    }

    /// Gives pieces to the factors of the wishes from `next` on, by backtracking.
    fn grant(&self, wishes: &[Wish], next: usize, pieces: Vec<Option<u64>>) -> Result<Vec<u64>, StrategyError> {
        let Some(wish) = wishes.get(next) else { return Ok(pieces.into_iter().map(|own| own.unwrap_or(1)).collect()) };
        let given = wish.factors.iter().filter_map(|&factor| pieces[factor]).fold(1, u64::saturating_mul);
        let open = wish.factors.iter().copied().filter(|&factor| pieces[factor].is_none()).collect_vec();
        if !wish.count.is_multiple_of(given) || (open.is_empty() && given != wish.count) {
            let shares = |other: &&Wish| other.factors.iter().any(|factor| wish.factors.contains(factor));
            let others = wishes[..next].iter().filter(shares).collect_vec();
            let other = others.iter().find(|other| other.count != wish.count).unwrap_or(&others[0]);
            let name = self.name(&wish.factors);
            return Err(StrategyError(format!("{wish} and {other}, but they must be cut alike{name}")));
        }
        let Some(&factor) = open.first() else { return self.grant(wishes, next + 1, pieces) };
        let (left, size) = (wish.count / given, self.rule.factors[factor].size);
        let room: u64 = open[1..].iter().map(|&inner| self.rule.factors[inner].size).product();
        let mut choices = if open.len() == 1 { vec![left] } else { divisors(left) };
        choices.sort_by_key(|&own| (!(size.is_multiple_of(own) && room.is_multiple_of(left / own)), left / own));
        let attempt = |own| {
            let mut pieces = pieces.clone();
            pieces[factor] = Some(own);
            self.grant(wishes, next, pieces)
        };
        choices.into_iter().map(attempt).find_or_first(Result::is_ok).expect("a number has a divisor")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shardwise_graph::ops::{Concat, MatMul, Reshape, Roll};
    use shardwise_graph::{DType, Graph, Op, Source, TensorType};

    use crate::{Cuts, RefinedRule, Refinement};

    const MATMUL: MatMul = MatMul { transpose_a: false, transpose_b: false };

    fn refined(op: impl Into<Op>, shapes: &[&[u64]]) -> Arc<RefinedRule> {
        let mut graph = Graph::default();
        let add = |&shape| graph.add_tensor("x", TensorType::new(DType::F32, shape), Source::Constant);
        let inputs: Vec<_> = shapes.iter().map(add).collect();
        graph.add_operator("op", "", op.into(), &inputs).unwrap();
        Refinement::of(&graph).rules.pop().unwrap()
    }

    fn counts(text: &str) -> Vec<Vec<u64>> {
        text.parse::<Cuts>().unwrap().per_input()
    }

    #[test]
    fn refusals_name_the_place_and_the_reason() {
        let matmul = refined(MATMUL, &[&[64, 32], &[32, 128]]);
        for (text, reason) in [
            ("[[8,1]]", "has 2 input(s), but the strategy lists 1"),
            ("[[8,1],[1]]", "input 1 has 2 dimension(s)"),
            ("[[8,0],[1,1]]", "input 0, dimension 1 is cut 0 ways"),
            ("[[1,2],[4,1]]", "input 1, dimension 0 is cut 4 ways and input 0, dimension 1 is cut 2 ways"),
            ("[[4,2],[2,2]]", "16 pieces, more than the 8 devices"),
            ("[[3,1],[1,1]]", "3 pieces, which does not divide the 8 devices"),
        ] {
            let message = matmul.check_cuts(&counts(text), 8).unwrap_err().0;
            assert!(message.contains(reason), "{text}: {message}");
        }
        let roll = refined(Roll { shifts: vec![0, 1] }, &[&[8, 8]]);
        assert!(roll.check_cuts(&counts("[[1,2]]"), 8).unwrap_err().0.contains("needs that dimension whole"));
    }

    #[test]
    fn a_count_on_a_dimension_of_size_one_repeats_the_work() {
        let concat = refined(Concat { dimension: 1 }, &[&[1, 4], &[1, 4]]);
        assert_eq!(concat.factor_pieces(&counts("[[2,4],[2,4]]"), 8).unwrap().iter().product::<u64>(), 4);
        assert!(concat.check_cuts(&counts("[[4,4],[4,4]]"), 8).is_err());
    }

    #[test]
    fn a_count_is_shared_evenly_among_the_factors_of_its_dimension() {
        let reshape = refined(Reshape { shape: vec![2, 3, 8] }, &[&[48]]);
        assert_eq!(reshape.factor_pieces(&counts("[[8]]"), 8).unwrap(), [2, 1, 4]);
    }

    #[test]
    fn an_output_strategy_may_add_cuts_but_not_undo_them() {
        let matmul = refined(MATMUL, &[&[64, 32], &[32, 128]]);
        let check = |output| matmul.check_output_cuts(&counts("[[2,4],[4,1]]"), &counts(output), 8);
        assert_eq!([check("[[2,1]]"), check("[[8,1]]"), check("[[2,4]]")], [Ok(()), Ok(()), Ok(())]);
        assert!(check("[[1,8]]").unwrap_err().0.contains("output 0, dimension 0 is whole"));
        assert!(check("[[8,2]]").is_err());
    }
}
