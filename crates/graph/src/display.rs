//! A rule in factor notation: `a b, b c -> a c | a=8 rows, b=4 in features (summed), c=2 out features`.

use std::fmt::{Display, Formatter, Result};

use itertools::Itertools;

use crate::{Dimension, FactorId, FactorKind, Operand, Rule};

fn letter(factor: FactorId) -> String {
    ('a'..='z').nth(factor).map_or_else(|| format!("f{factor}"), String::from)
}

fn dimension(factors: &Dimension) -> String {
    match factors[..] {
        [] => "1".to_owned(),
        [factor] => letter(factor),
        _ => format!("({})", factors.iter().copied().map(letter).join(" ")),
    }
}

fn operands(operands: &[Operand]) -> String {
    let operand = |operand: &Operand| match &operand.dimensions[..] {
        [] => "()".to_owned(),
        dimensions => dimensions.iter().map(dimension).join(" "),
    };
    operands.iter().map(operand).join(", ")
}

impl Display for FactorKind {
    fn fmt(&self, f: &mut Formatter) -> Result {
        f.write_str(match self {
            Self::Parallel => "parallel",
            Self::Summed => "summed",
            Self::LookedUp => "looked up",
            Self::Normalised => "normalised",
            Self::Windowed => "windowed",
            Self::Routed => "routed",
            Self::Whole => "whole",
        })
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter) -> Result {
        f.write_str(format!("{} -> {}", operands(&self.inputs), operands(&self.outputs)).trim_start())?;
        for (id, factor) in self.factors.iter().enumerate() {
            write!(f, "{} {}={}", if id == 0 { " |" } else { "," }, letter(id), factor.size)?;
            if !factor.name.is_empty() {
                write!(f, " {}", factor.name)?;
            }
            if factor.kind != FactorKind::Parallel {
                write!(f, " ({})", factor.kind)?;
            }
        }
        Ok(())
    }
}
