//! The values of SymPy expressions, written as calls: `Add(Symbol('s0', integer=True), Integer(1))`.

use std::{cell::RefCell, collections::BTreeMap};

use rustc_hash::FxHashMap;
use shardwise_graph::TensorType;

use super::schema::{Symbolic, TensorMeta, dtype};
use crate::{
    error::{Result, error},
    limits,
};

pub const DEPENDS_ON_DATA: &str = "depends on the values in a tensor, and a plan needs every size before the step \
                                   starts; compute with a mask or a fixed size instead";
/// Bounds the depth of recursion.
const DEEPEST: u32 = 64;

/// A value for each symbol. Truth is 1 and falsehood 0.
pub struct Symbols<'p> {
    values: BTreeMap<&'p str, u64>,
    known: RefCell<FxHashMap<&'p str, Option<f64>>>,
}

impl<'p> Symbols<'p> {
    pub fn new(values: BTreeMap<&'p str, u64>) -> Self {
        Self { values, known: RefCell::default() }
    }

    /// `None` if it has a symbol that is known only at run time, or a function that we do not know.
    pub fn expression(&self, text: &'p str) -> Option<f64> {
        *self.known.borrow_mut().entry(text).or_insert_with(|| self.term(&mut &*text, DEEPEST))
    }

    pub fn value(&self, symbolic: &'p Symbolic) -> Option<f64> {
        match symbolic {
            Symbolic::Number(value) => Some(*value),
            Symbolic::Bool(holds) => Some(truth(*holds)),
            Symbolic::Expression { expr_str, .. } => self.expression(expr_str),
        }
    }

    pub fn sizes(&self, sizes: &'p [Symbolic]) -> Option<Vec<u64>> {
        sizes.iter().map(|size| self.value(size).map(|size| size as u64)).collect()
    }

    pub fn tensor_type(&self, meta: &'p TensorMeta) -> Result<TensorType> {
        let mut shape = self.sizes(&meta.sizes).ok_or_else(|| error!("its shape {DEPENDS_ON_DATA}"))?;
        shape.extend(meta.is_complex().then_some(2));
        let ty = TensorType::new(dtype(meta.dtype)?, shape);
        limits::check_type(&ty).map(|()| ty)
    }

    fn term(&self, rest: &mut &str, depth: u32) -> Option<f64> {
        let word;
        (word, *rest) = rest.split_at(rest.find(['(', ',', ')']).unwrap_or(rest.len()));
        let Some(inside) = rest.strip_prefix('(') else {
            return match word {
                "true" | "True" => Some(1.0),
                "false" | "False" => Some(0.0),
                _ => word.parse().ok(),
            };
        };
        if let Some(quoted) = inside.strip_prefix('\'') {
            let (text, after) = quoted.split_once('\'')?;
            *rest = after.split_once(')')?.1;
            return if word == "Symbol" { self.values.get(text).map(|&value| value as f64) } else { text.parse().ok() };
        }
        *rest = inside;
        let mut operands = vec![self.term(rest, depth.checked_sub(1)?)?];
        while let Some(next) = rest.strip_prefix(", ") {
            *rest = next;
            operands.push(self.term(rest, depth - 1)?);
        }
        *rest = rest.strip_prefix(')')?;
        apply(word, &operands)
    }
}

/// The symbol that an expression consists of.
pub fn symbol(expression: &str) -> Option<&str> {
    Some(expression.strip_prefix("Symbol('")?.split_once('\'')?.0)
}

fn truth(holds: bool) -> f64 {
    u8::from(holds).into()
}

fn apply(function: &str, operands: &[f64]) -> Option<f64> {
    let mut all = operands.iter().copied();
    Some(match (function.trim_start_matches("OpaqueUnaryFn_"), operands) {
        ("Add", _) => all.sum(),
        ("Mul", _) => all.product(),
        ("Max", _) => all.reduce(f64::max)?,
        ("Min", _) => all.reduce(f64::min)?,
        ("And", _) => truth(all.all(|x| x != 0.0)),
        ("Or", _) => truth(all.any(|x| x != 0.0)),
        // A case that does not hold is not a number.
        ("ExprCondPair", &[value, holds]) => Some(value).filter(|_| holds != 0.0).unwrap_or(f64::NAN),
        ("Piecewise", _) => all.find(|x| !x.is_nan())?,
        ("Integer" | "ToFloat" | "Identity", &[x]) => x,
        ("Not", &[x]) => truth(x == 0.0),
        ("Abs", &[x]) => x.abs(),
        ("floor" | "FloorToInt", &[x]) => x.floor(),
        ("ceiling" | "CeilToInt", &[x]) => x.ceil(),
        ("TruncToInt" | "TruncToFloat", &[x]) => x.trunc(),
        ("RoundToInt", &[x]) => x.round_ties_even(),
        ("sqrt", &[x]) => x.sqrt(),
        ("exp", &[x]) => x.exp(),
        ("log", &[x]) => x.ln(),
        ("log2", &[x]) => x.log2(),
        ("Rational" | "IntTrueDiv" | "FloatTrueDiv", &[a, b]) => a / b,
        ("FloorDiv" | "CleanDiv", &[a, b]) => (a / b).floor(),
        ("CeilDiv", &[a, b]) => (a / b).ceil(),
        ("Mod" | "PythonMod", &[a, b]) => a - b * (a / b).floor(),
        ("Pow" | "PowByNatural" | "FloatPow", &[a, b]) => a.powf(b),
        ("Equality", &[a, b]) => truth(a == b),
        ("Unequality", &[a, b]) => truth(a != b),
        ("StrictLessThan", &[a, b]) => truth(a < b),
        ("LessThan", &[a, b]) => truth(a <= b),
        ("StrictGreaterThan", &[a, b]) => truth(a > b),
        ("GreaterThan", &[a, b]) => truth(a >= b),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_follow_their_symbols() {
        let symbols = Symbols::new([("s0", 7)].into());
        let half = "FloorDiv(Add(Symbol('s0', positive=True, integer=True), Integer(-1)), Integer(2))";
        assert_eq!(symbols.expression(half), Some(3.0));
        assert_eq!(symbols.expression("Mul(Float('0.5', precision=53), Symbol('s0'))"), Some(3.5));
        assert_eq!(symbols.expression("Equality(Mod(Symbol('s0'), Integer(2)), Integer(0))"), Some(0.0));
        assert_eq!(symbols.expression("Add(Symbol('u0', integer=True), Integer(1))"), None);
        assert_eq!(symbols.expression("Add(Integer(1)"), None);
    }
}
