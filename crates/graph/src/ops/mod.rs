//! The operators: a file for each family, with its shape rule and its sharding rule.
//!
//! Each operator is a struct of attributes that converts into an [`Op`]. Its documentation lists its inputs in order.
//! Optional inputs, marked `?`, come last and are simply left out. Dimensions are counted from the front.

mod attention;
mod check;
mod contraction;
mod convolution;
mod declared;
mod elementwise;
mod experts;
mod field_lookup;
mod lengths;
mod lookup;
mod loss;
mod normalisation;
mod random;
mod rearrange;
mod reduction;
mod region;
mod reshape;
mod scatter;
mod source;
mod unique;

use serde::Serialize;

pub use attention::{Attention, Rotary};
pub use check::broadcast_shapes;
pub use contraction::{Einsum, Gemm, MatMul, Subscripts};
pub use convolution::{Conv, ConvTranspose, Pool, Pooling, Window};
pub use declared::{Declared, Notation};
pub use elementwise::{Binary, Cast, Trilu, Unary, Where};
pub use experts::{Experts, GroupedMatMul};
pub use field_lookup::{Field, FieldLookup};
pub use lookup::{BagPooling, Bags, EmbeddingBag, Gather, GatherElements, GatherNd, OneHot};
pub use loss::{CrossEntropy, Nll};
pub use normalisation::{BatchNorm, GroupNorm, LayerNorm, LpNorm, RmsNorm, Softmax};
pub use random::{Distribution, Dropout, Random};
pub use rearrange::{Concat, Pad, PadMode, Roll, Slice, SliceRange, Split};
pub use reduction::{CumSum, Reduce, Reduction, TopK};
pub use region::{Coordinates, CropAndResize, GridPadding, GridSample, Interpolation, Resize, RoiAlign, Rounding};
pub use reshape::{Expand, Reshape, Tile, Transpose};
pub use scatter::{ScatterElements, ScatterNd, Segment, SegmentReduction, Update};
pub use source::{Fill, Range};
pub use unique::{NonZero, RangeBetween, Unique};

use crate::{FactorKind, Kept, Rule, TensorType};

/// Why an operator cannot take its inputs.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct ShapeError(pub String);

type Inferred = Result<Vec<TensorType>, ShapeError>;

/// What every operator with a rule provides.
trait Family {
    fn kind(&self) -> &str;
    fn infer(&self, inputs: &[&TensorType]) -> Inferred;
    /// Fills in an empty rule.
    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], outputs: &[&TensorType]);
}

macro_rules! operators {
    ($($name:ident),* $(,)?) => {
        /// What an operator computes. Its attributes are part of it; shapes and axes are never tensor inputs.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        pub enum Op {
            $($name($name),)*
            /// An operator with no rule. It runs repeated on whole inputs, which is always right.
            Opaque {
                kind: String,
                outputs: Vec<TensorType>,
                /// How the framework that it came from calls it, where that is known.
                call: Option<String>,
            },
        }

        $(impl From<$name> for Op {
            fn from(attributes: $name) -> Self {
                Self::$name(attributes)
            }
        })*

        impl Op {
            /// The name that plans show: ONNX's, where it has one.
            pub fn kind(&self) -> &str {
                match self {
                    $(Self::$name(op) => op.kind(),)*
                    Self::Opaque { kind, .. } => kind,
                }
            }

            fn output_types(&self, inputs: &[&TensorType]) -> Inferred {
                match self {
                    $(Self::$name(op) => op.infer(inputs),)*
                    Self::Opaque { outputs, .. } => Ok(outputs.clone()),
                }
            }

            fn fill_rule(&self, rule: &mut Rule, inputs: &[&TensorType], outputs: &[&TensorType]) {
                match self {
                    $(Self::$name(op) => op.rule(rule, inputs, outputs),)*
                    Self::Opaque { .. } => whole_rule(rule, inputs, outputs),
                }
            }
        }
    };
}

operators! {
    Unary, Binary, Cast, Where, Trilu,
    MatMul, Gemm, Einsum, GroupedMatMul, Experts,
    Attention, Rotary,
    Conv, ConvTranspose, Pool,
    Reduce, TopK, CumSum,
    Softmax, LayerNorm, RmsNorm, GroupNorm, BatchNorm, LpNorm,
    CrossEntropy, Nll,
    Reshape, Transpose, Expand, Tile,
    Concat, Split, Slice, Pad, Roll,
    Range, Fill,
    Gather, GatherElements, GatherNd, OneHot, EmbeddingBag, FieldLookup,
    ScatterElements, ScatterNd, Segment,
    Unique, NonZero, RangeBetween,
    Resize, RoiAlign, CropAndResize, GridSample,
    Dropout, Random,
    Declared,
}

impl Op {
    pub fn has_rule(&self) -> bool {
        !matches!(self, Self::Opaque { .. })
    }

    /// Its output is a loss, which is summed in fp32 whatever the job's precision.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::CrossEntropy(_))
    }

    /// Its inputs are one list of tensors, so its strategy nests one level deeper.
    pub fn takes_list(&self) -> bool {
        matches!(self, Self::Concat(_))
    }

    /// Checks the inputs and gives the types of the outputs.
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>, ShapeError> {
        inputs.iter().try_for_each(|input| check::countable(&input.shape))?;
        let outputs = self.output_types(inputs)?;
        outputs.iter().try_for_each(|output| check::countable(&output.shape))?;
        Ok(outputs)
    }

    /// The sharding rule, for inputs that [`Op::infer`] accepted and the outputs that it gave.
    pub fn rule(&self, inputs: &[&TensorType], outputs: &[&TensorType]) -> Rule {
        let mut rule = Rule::default();
        self.fill_rule(&mut rule, inputs, outputs);
        if !outputs.iter().any(|output| output.dtype.is_float()) {
            rule.inputs.iter_mut().for_each(|input| input.detached = true);
        }
        let has_gradient =
            |&input: &usize| inputs.get(input).is_some_and(|ty| ty.dtype.is_float()) && !rule.inputs[input].detached;
        rule.keeps.retain_mut(|keep| {
            keep.for_inputs.retain(has_gradient);
            !keep.for_inputs.is_empty() && !matches!(keep.what, Kept::Input(input) if input >= inputs.len())
        });
        rule
    }
}

/// Nothing is cut, and every input is kept.
fn whole_rule(rule: &mut Rule, inputs: &[&TensorType], outputs: &[&TensorType]) {
    let all = Vec::from_iter(0..inputs.len());
    for (index, input) in inputs.iter().enumerate() {
        let dimensions = rule.dimensions("", &input.shape, FactorKind::Whole);
        rule.input(&dimensions);
        rule.keep(Kept::Input(index), &all);
    }
    for output in outputs {
        let dimensions = rule.dimensions("", &output.shape, FactorKind::Whole);
        rule.output(&dimensions);
    }
}
