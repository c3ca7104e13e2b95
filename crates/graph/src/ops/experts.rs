//! Matrix products in which an id picks each row's matrix. A negative id counts from the end.

use serde::Serialize;

use super::check::{self, common_dtype, ensure, exactly, one, up_to};
use super::{Family, Inferred, ShapeError, Unary};
use crate::FactorKind::{LookedUp, Parallel, Summed, Whole};
use crate::builder::{factors_of, nested};
use crate::{Combine, DType, Dimension, Factor, Imbalance, Kept, Leg, Product, Routing, Rule, TensorType};

/// Inputs: `x [rows, in]`, `ids [rows]`, `matrices [experts, in, out]`. Gives `[rows, out]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct GroupedMatMul {
    /// The matrices are `[experts, out, in]`.
    pub transposed: bool,
    pub imbalance: Imbalance,
}

/// Inputs: `x [tokens, features]`, `ids [tokens, slots]`, `scores [tokens, slots]`, `down [experts, width, features]`,
/// `up [experts, features, width]`, `up2?` (like `up`, only with a gate). Each token goes through the feed-forward
/// networks of its experts, and gets their sum, weighted by its scores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Experts {
    pub activation: Unary,
    /// The first layer gives two halves, from `up` and `up2` or from an `up` of twice the width. This one goes through
    /// the activation and multiplies the other.
    pub gate: Option<usize>,
    /// For the first layer and for the second: its matrices have their outputs before their inputs.
    pub transposed: [bool; 2],
    pub imbalance: Imbalance,
}

/// `[experts, in, out]` as it is stored.
fn stored<T>([experts, inputs, outputs]: [T; 3], transposed: bool) -> [T; 3] {
    if transposed { [experts, outputs, inputs] } else { [experts, inputs, outputs] }
}

/// The experts, inputs and outputs of a stack of matrices.
fn sizes(matrices: &TensorType, transposed: bool) -> Result<[u64; 3], ShapeError> {
    check::rank("a stack of matrices", matrices, 3..=3)?;
    ensure!(matrices.shape[0] > 1, "it needs at least 2 experts");
    Ok(stored([0, 1, 2].map(|dimension| matrices.shape[dimension]), transposed))
}

/// Adds the factors of the experts and of the load, and gives the experts and the rows that arrive at them. `rows` has
/// the tokens, and then what else tells rows apart.
fn route(rule: &mut Rule, count: u64, imbalance: Imbalance, rows: &[Dimension]) -> (Dimension, Dimension) {
    let experts = rule.dimension("experts", count, LookedUp);
    let load = rule.factors.len();
    rule.factors.push(Factor { name: "load", size: 1, kind: Whole });
    let arrived: Dimension = factors_of(rows).into_iter().chain([load]).collect();
    let (tokens, rows) = (rows[0].to_vec(), arrived.to_vec());
    rule.routing =
        Some(Routing { tokens, experts: experts[0], load, imbalance, pairs: Vec::new(), rows, layers: Vec::new() });
    rule.unbroken.extend(&experts);
    let legs = [Leg::Counts, Leg::Dispatch, Leg::Return].map(Combine::Route);
    rule.rounds_over(Vec::new(), &legs, &legs[1..]);
    (experts, arrived)
}

/// Adds a product that takes rows of one width to another.
fn layer(rule: &mut Rule, widths: [&Dimension; 2], again_for: [&[usize]; 2]) {
    let (routing, widths) = (rule.routing.as_mut().expect("rows are routed first"), widths.map(|own| own.to_vec()));
    let factors = [&routing.rows[..], &widths[0], &widths[1]].concat();
    rule.products.push(Product { factors, again_for: again_for.map(<[_]>::to_vec).to_vec(), triangle: None });
    routing.layers.push(widths);
}

impl Family for GroupedMatMul {
    fn kind(&self) -> &'static str {
        "GroupedMatMul"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [x, ids, matrices] = exactly(inputs)?;
        let [_, features, outputs] = sizes(matrices, self.transposed)?;
        check::floats(&[x, matrices])?;
        check::integers("the ids", ids)?;
        check::rank("the tensor of ids", ids, 1..=1)?;
        check::shaped("the rows", x, &[ids.shape[0], features])?;
        one(common_dtype(&[x, matrices]), [ids.shape[0], outputs])
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], outputs: &[&TensorType]) {
        let rows = [rule.dimension("tokens", inputs[0].shape[0], Parallel)];
        let from = rule.dimension("in features", inputs[0].shape[1], Summed);
        let to = rule.dimension("out features", outputs[0].shape[1], Parallel);
        let (experts, arrived) = route(rule, inputs[2].shape[0], self.imbalance, &rows);
        rule.input(&[rows[0].clone(), from.clone()]);
        rule.input(&rows);
        rule.input(&stored([experts, from.clone(), to.clone()], self.transposed));
        rule.output(&[rows[0].clone(), to.clone()]);
        layer(rule, [&from, &to], [&[0], &[2]]);
        rule.keep(Kept::Input(2), &[0]);
        rule.keep_extra(&rows, DType::I64, &[0, 2]);
        rule.keep_extra(&[arrived, from], inputs[0].dtype, &[2]);
    }
}

impl Experts {
    /// How many times the width the first layer gives.
    fn halves(&self) -> u64 {
        if self.gate.is_some() { 2 } else { 1 }
    }
}

impl Family for Experts {
    fn kind(&self) -> &'static str {
        "Experts"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [x, ids, scores, down, _] = up_to(inputs, 4 + self.halves() as usize)?;
        let ([experts, width, features], ups) = (sizes(down, self.transposed[1])?, &inputs[4..]);
        ensure!(self.gate.is_none_or(|half| half < 2), "its gate is half 0 or half 1");
        check::floats(&[&[x], &inputs[2..]].concat())?;
        check::integers("the ids", ids)?;
        check::rank("the tensor of ids", ids, 2..=2)?;
        check::shaped("the tokens", x, &[ids.shape[0], features])?;
        check::shaped("the scores", scores, &ids.shape)?;
        let shape = stored([experts, features, width * self.halves() / ups.len() as u64], self.transposed[0]);
        ups.iter().try_for_each(|up| check::shaped("the first layer", up, &shape))?;
        one(common_dtype(&[x, down]), &*x.shape)
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let [count, width, features] = sizes(inputs[3], self.transposed[1]).expect("inference accepted it");
        let tokens = rule.dimension("tokens", inputs[1].shape[0], Parallel);
        let rows = [tokens.clone(), rule.dimension("slots", inputs[1].shape[1], Whole)];
        let features = rule.dimension("features", features, Whole);
        let width = rule.dimension("expert width", width, Summed);
        let first_layer = nested(&rule.dimension("halves", self.halves(), Whole), &width);
        let (experts, arrived) = route(rule, count, self.imbalance, &rows);

        let x = [tokens, features.clone()];
        rule.input(&x);
        rule.input(&rows);
        rule.input(&rows);
        rule.input(&stored([experts.clone(), width.clone(), features.clone()], self.transposed[1]));
        let ups = Vec::from_iter(4..inputs.len());
        for &up in &ups {
            let own = if ups.len() == 1 { &first_layer } else { &width };
            rule.input(&stored([experts.clone(), features.clone(), own.clone()], self.transposed[0]));
            rule.keep(Kept::Input(up), &[0]);
        }
        rule.output(&x);

        let (before_down, at_experts) = ([&[0], &ups[..]].concat(), [&[0, 3], &ups[..]].concat());
        layer(rule, [&features, &first_layer], [&[0], &ups]);
        layer(rule, [&width, &features], [&before_down, &[3]]);
        rule.keep(Kept::Input(2), &at_experts);
        rule.keep(Kept::Input(3), &before_down);
        rule.keep_extra(&rows, DType::I64, &at_experts);
        rule.keep_extra(&[arrived.clone(), features.clone()], inputs[0].dtype, &ups);
        rule.keep_extra(&[arrived, first_layer], inputs[0].dtype, &at_experts);
        rule.keep_extra(&[&rows[..], &[features]].concat(), inputs[0].dtype, &[2]);
    }
}
