//! What a kernel is, and what it is given.

use std::cell::Cell;

use itertools::Itertools;
use ndarray::{ArrayD, Axis, Slice};
use shardwise_graph::{Combine, DType, Op, Values};

use crate::KernelError;
use crate::arrays::{Floats, converted, product, reshaped, to_floats};
use crate::number::Number;
use crate::shard::{Rounds, Shard, Span};

/// Why a kernel did not finish.
pub(crate) enum Stop {
    Error(KernelError),
    /// It needs a round of statistics that has not been combined yet.
    Combine(Combine, Box<Floats>),
}

impl Stop {
    pub fn error(message: impl Into<String>) -> Self {
        Self::Error(KernelError(message.into()))
    }
}

pub(crate) type Outcome<T> = Result<T, Stop>;

/// The gradients of the first few inputs. That of a broadcast input may still have the shape it was broadcast to.
pub(crate) type Gradients = Vec<Option<Floats>>;

pub(crate) trait Kernel {
    /// Outputs may be of either sort, since they are converted to their types afterwards.
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>>;

    fn backward(&self, _call: &Call, _backward: &Backward) -> Outcome<Gradients> {
        Ok(Vec::new())
    }
}

pub(crate) fn kernel(op: &Op) -> Result<&dyn Kernel, KernelError> {
    macro_rules! dispatch {
        ($($name:ident)*) => {
            match op {
                $(Op::$name(kernel) => Ok(kernel),)*
                Op::Opaque { kind, .. } => Err(KernelError(format!("{kind} has no kernel, so a model with it can be planned but not run"))),
            }
        };
    }
    dispatch! {
        Unary Binary Cast Where Trilu MatMul Gemm Einsum Attention Rotary Conv ConvTranspose Pool Reduce TopK CumSum
        Softmax LayerNorm RmsNorm GroupNorm BatchNorm LpNorm CrossEntropy Nll Reshape Transpose Expand Tile Concat
        Split Slice Pad Roll Range Fill Gather GatherElements GatherNd OneHot EmbeddingBag ScatterElements ScatterNd
        Segment Unique NonZero RangeBetween Resize RoiAlign CropAndResize GridSample Dropout Random FieldLookup Declared
        GroupedMatMul Experts
    }
}

/// The result of a kernel with one output.
pub(crate) fn one<T: Number>(output: ArrayD<T>) -> Outcome<Vec<Values>> {
    Ok(vec![T::values(output)])
}

pub(crate) struct Call<'a> {
    pub inputs: &'a [&'a Values],
    pub output_dtypes: &'a [DType],
    pub shard: &'a Shard,
    pub rounds: Option<&'a Rounds>,
    pub forward_round: Cell<usize>,
    pub backward_round: Cell<usize>,
}

impl Call<'_> {
    pub fn array<T: Number>(&self, input: usize) -> ArrayD<T> {
        converted(self.inputs[input])
    }

    pub fn floats(&self, input: usize) -> Floats {
        self.array(input)
    }

    pub fn ints(&self, input: usize) -> ArrayD<i64> {
        self.array(input)
    }

    pub fn optional(&self, input: usize) -> Option<Floats> {
        self.inputs.get(input).map(|values| to_floats(values))
    }

    pub fn shape(&self, input: usize) -> &[usize] {
        self.inputs[input].shape()
    }

    pub fn spans(&self, input: usize) -> &[Span] {
        &self.shard.inputs[input].0
    }

    /// Those of the first output.
    pub fn output_spans(&self) -> &[Span] {
        &self.shard.outputs[0].0
    }

    pub fn output_shape(&self) -> Vec<usize> {
        self.shard.outputs[0].shape()
    }

    /// How many elements the whole first input has along these dimensions.
    pub fn count(&self, dimensions: &[usize]) -> f64 {
        dimensions.iter().map(|&dimension| self.spans(0)[dimension].size as f64).product()
    }

    /// The next forward round, over all shards. A backward kernel may ask for the same rounds again.
    pub fn round<T: Number>(&self, how: Combine, share: ArrayD<T>) -> Outcome<ArrayD<T>> {
        next_round(self.rounds.map(|rounds| &rounds.forward[..]), &self.forward_round, how, share)
    }

    pub fn backward_round(&self, how: Combine, share: Floats) -> Outcome<Floats> {
        next_round(self.rounds.map(|rounds| &rounds.backward[..]), &self.backward_round, how, share)
    }
}

/// Gives every shard's records, in no set order, through one `round`. Each field has a record for each index of its
/// first dimension.
pub(crate) fn join<const N: usize>(
    fields: [Floats; N],
    round: impl FnOnce(Combine, Floats) -> Outcome<Floats>,
) -> Outcome<[Floats; N]> {
    let flat = fields.each_ref().map(|field| reshaped(field, &[field.shape()[0], product(&field.shape()[1..])]));
    let records = ndarray::concatenate(Axis(1), &flat.iter().map(|field| field.view()).collect_vec());
    let (all, mut end) = (round(Combine::Join, records.expect("every field has as many records"))?, 0);
    Ok(fields.map(|field| {
        let (start, shape) = (end, [&all.shape()[..1], &field.shape()[1..]].concat());
        end += product(&shape[1..]);
        reshaped(&all.slice_axis(Axis(1), Slice::from(start..end)).to_owned(), &shape)
    }))
}

fn next_round<T: Number>(
    combined: Option<&[Floats]>,
    next: &Cell<usize>,
    how: Combine,
    share: ArrayD<T>,
) -> Outcome<ArrayD<T>> {
    match combined.map(|combined| combined.get(next.replace(next.get() + 1))) {
        None => Ok(share),
        Some(None) => Err(Stop::Combine(how, Box::new(share.mapv(T::to_f64)))),
        Some(Some(all)) if matches!(how, Combine::Join | Combine::Route(_)) || all.shape() == share.shape() => {
            Ok(all.mapv(T::from_f64))
        }
        Some(Some(_)) => Err(Stop::error("a round of statistics does not have the shape of the shard's share")),
    }
}

pub(crate) struct Backward<'a> {
    pub outputs: &'a [&'a Values],
    /// One for each output.
    pub gradients: Vec<Floats>,
    pub wanted: &'a [bool],
}

impl Backward<'_> {
    /// The first output.
    pub fn y(&self) -> Floats {
        to_floats(self.outputs[0])
    }

    /// The gradient of the first output.
    pub fn dy(&self) -> &Floats {
        &self.gradients[0]
    }

    pub fn wants(&self, input: usize) -> bool {
        self.wanted.get(input) == Some(&true)
    }

    /// Computes an input's gradient only if it is there and wanted.
    pub fn of(&self, input: usize, gradient: impl FnOnce() -> Floats) -> Option<Floats> {
        self.wants(input).then(gradient)
    }
}
