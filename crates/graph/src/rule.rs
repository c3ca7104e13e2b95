//! What the planner knows of an operator: its dimensions as named factors, as in einsum.
//!
//! A matmul is `m k, k n -> m n`. To cut an operator is to cut one of its factors over a mesh axis. Operands that have
//! the factor are cut, inputs that lack it are repeated, and [`FactorKind`] says what becomes of outputs that lack it.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Leg, Routing};

/// An index into [`Rule::factors`].
pub type FactorId = usize;

/// The factors whose sizes multiply to one dimension, outermost first. A dimension of size 1 may have none.
pub type Dimension = SmallVec<[FactorId; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FactorKind {
    /// Shards are independent. Every output has the factor.
    Parallel,
    /// Summed over: when it is cut, the outputs are partial sums.
    Summed,
    /// Indexed by an input's values: when it is cut, each shard gives zeros for indices that lie in another, so the
    /// outputs are partial sums.
    LookedUp,
    /// When it is cut, shards combine [`Rule::statistics`]. Outputs that lack the factor are then repeated.
    Normalised,
    /// The places of a sliding window. Every output has the factor. When it is cut, so is the first input's dimension
    /// under the window, and shards exchange the borders that [`Rule::reaches`] says they need.
    Windowed,
    /// It cuts the tokens of operands that have them and the experts of the others, as [`Rule::routing`] says. Shards
    /// send each row to its expert and get the result back, in the rounds of [`Rule::statistics`].
    Routed,
    /// Never cut.
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    /// What users call it: `heads`, `rows`, `out features`. Empty when the operator gives it no meaning.
    pub name: &'static str,
    pub size: u64,
    pub kind: FactorKind,
}

/// One input or output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dimensions: Vec<Dimension>,
    /// A bias: it is added after the sum, so only one shard of a summed factor may add it.
    pub added_once: bool,
    /// Only as many elements are read as the output has: a lookup's table, a slice's source.
    pub sparse: bool,
    /// No gradient flows through it even when it is a float.
    pub detached: bool,
}

impl Operand {
    pub fn factors(&self) -> impl Iterator<Item = FactorId> + '_ {
        self.dimensions.iter().flatten().copied()
    }
}

/// A run of multiply-adds, one for each point of `factors`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub factors: Vec<FactorId>,
    /// The backward pass does as much work again for each entry that lists an input needing a gradient.
    pub again_for: Vec<Vec<usize>>,
    /// Work grows linearly along this factor from none to all, as it does along the queries of causal attention.
    pub triangle: Option<FactorId>,
}

/// Something that the backward pass reads from the forward pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kept {
    Input(usize),
    Output(usize),
    /// A by-product with one element for each point of the factors: statistics, a mask, where the maximum was.
    Extra {
        factors: Vec<FactorId>,
        dtype: DType,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Keep {
    pub what: Kept,
    /// It is kept only when one of these inputs needs a gradient.
    pub for_inputs: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    Sum,
    Max,
    Min,
    Product,
    /// An all-gather: each shard gives a list of records, and gets them all.
    Join,
    /// An all-to-all.
    Route(Leg),
}

/// What the shards of a normalised factor combine, one round after another. Softmax has a maximum and a sum forward,
/// and a sum backward.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Statistics {
    /// A shard's share of a round has [`Statistics::words`] for each of its points of these factors.
    pub factors: Vec<FactorId>,
    /// Of four bytes: one f32, or the fields of a record that is joined.
    pub words: u64,
    pub forward: Vec<Combine>,
    pub backward: Vec<Combine>,
    /// The one input whose gradient needs the backward rounds, if the others do without.
    pub backward_for: Option<usize>,
}

impl Default for Statistics {
    fn default() -> Self {
        Self { factors: Vec::new(), words: 1, forward: Vec::new(), backward: Vec::new(), backward_for: None }
    }
}

/// How a window ties one dimension of the first input to the same dimension of the outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reach {
    pub dimension: usize,
    /// The input's factor, which is whole, and the outputs', which is windowed.
    pub input: FactorId,
    pub output: FactorId,
    pub stride: u64,
    /// From the window's first element to its last.
    pub span: u64,
    /// The padding before the first element.
    pub before: u64,
    /// The window slides over the output and has a place for each element of the input.
    pub transposed: bool,
}

impl Reach {
    /// The stretch of an input of this size on which a stretch of the output depends.
    pub fn covered(&self, output: Range<u64>, size: u64) -> Range<u64> {
        if output.is_empty() {
            return 0..0;
        }
        let (first, last) = (output.start, output.end - 1);
        let (start, end) = match self.transposed {
            false => (
                (first * self.stride).saturating_sub(self.before),
                (last * self.stride + self.span).saturating_sub(self.before),
            ),
            true => (
                (first + self.before + 1).saturating_sub(self.span).div_ceil(self.stride),
                (last + self.before) / self.stride + 1,
            ),
        };
        start.min(end).min(size)..end.min(size)
    }
}

/// How an operator uses device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Traffic {
    /// It reads its inputs and writes its outputs.
    #[default]
    Streams,
    /// Its outputs are pieces or repeats of its one input, so the forward pass moves nothing: split, slice, broadcast.
    Selects,
    /// Its one output is its one input, with every element once: reshape, transpose.
    View,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    pub factors: Vec<Factor>,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    pub products: Vec<Product>,
    /// No input or output is listed twice.
    pub keeps: Vec<Keep>,
    pub statistics: Statistics,
    /// One for each windowed factor.
    pub reaches: Vec<Reach>,
    pub routing: Option<Routing>,
    /// Factors of which a shard must be one stretch, so that only their outermost parts are cut.
    pub unbroken: Vec<FactorId>,
    /// Factors of the outputs whose sizes are only bounds on lengths that are known at run time.
    pub varying: Vec<FactorId>,
    /// The factors of what lies between two products, which a fused kernel never writes to memory.
    pub scores: Vec<FactorId>,
    pub traffic: Traffic,
    /// It is linear in all its inputs together, so partial sums may pass through it.
    pub linear: bool,
}

impl Rule {
    /// Two per multiply-add, with no discount for a triangle.
    pub fn forward_flops(&self) -> u128 {
        let points =
            |product: &Product| product.factors.iter().map(|&f| u128::from(self.factors[f].size)).product::<u128>();
        2 * self.products.iter().map(points).sum::<u128>()
    }
}
