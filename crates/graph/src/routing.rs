//! Work that is done for each token by the few experts that an input's values name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::FactorId;

/// The first input has the tokens. The experts are looked up, so a shard that sees all tokens can do its own experts'
/// terms. Or one axis cuts both the tokens and the experts, and tokens travel: see [`Routing::pairs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    pub tokens: Vec<FactorId>,
    pub experts: FactorId,
    /// A factor of size 1 that marks what is done or kept where the experts are. On a shard it stands for the rows
    /// that reach the busiest device, for each row of its own tokens.
    pub load: FactorId,
    pub imbalance: Imbalance,
    /// Each [routed](crate::FactorKind::Routed) factor, with the factor of the tokens that it cuts. Only a refined rule
    /// has them, since tokens may be split into several factors.
    pub pairs: Vec<[FactorId; 2]>,
    /// The factors that count the rows where the experts are: the tokens, each token's slots, and the load.
    pub rows: Vec<FactorId>,
    /// For each of the rule's products, the factors of a row before it and after it. Its `again_for` lists the rows'
    /// gradient and then the matrices'.
    pub layers: Vec<[Vec<FactorId>; 2]>,
}

/// One all-to-all of a routed operator. In the reference kernels, a share is a list of records that start with an
/// expert and a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Leg {
    /// Tells each expert's device how many rows are coming.
    Counts,
    /// Takes each row to its expert's device.
    Dispatch,
    /// Takes each result to its token's device.
    Return,
}

/// How many times its even share of the rows the busiest device is taken to get, in thousandths. It shapes predictions
/// only: a run sends every row, however they fall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Imbalance(u32);

impl Imbalance {
    pub fn factor(self) -> f64 {
        f64::from(self.0) / 1000.0
    }
}

impl Default for Imbalance {
    fn default() -> Self {
        Self(1250)
    }
}

impl FromStr for Imbalance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let factor = text.trim().parse().ok().filter(|factor: &f64| *factor >= 1.0);
        let cure = "give the busiest device's tokens over the average, such as 1.25; it is at least 1";
        factor.map(|factor| Self((factor * 1000.0).round() as u32)).ok_or(cure)
    }
}

impl fmt::Display for Imbalance {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.factor().fmt(f)
    }
}
