//! Running a kernel on a part of its operands.

use std::cell::Cell;

use itertools::{Itertools, izip};
use ndarray::{ArrayD, Axis};
use shardwise_graph::{Combine, DType, Op, Operand, Rule, TensorType, Values, map_values};

use crate::KernelError;
use crate::arrays::{Floats, sum_to, to_floats};
use crate::call::{Backward, Call, Outcome, Stop, kernel};
use crate::number::conform;

/// The indices that a shard holds of one dimension, in ascending order.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    /// The size of the whole dimension.
    pub size: usize,
    pub indices: Vec<usize>,
    /// How many indices of the dimension's outermost factor it holds, unless it is all of an uncut operator.
    pub outermost: Option<usize>,
}

/// The part of one operand that a shard holds.
#[derive(Clone, Debug)]
pub struct Region(pub(crate) Vec<Span>);

/// A part of an operator's work, with the part of each operand that it reads or writes.
///
/// Outputs are as the rule's factor kinds say: partial sums when a summed or looked-up factor is cut. The gradient of
/// an input that lacks a cut factor is a partial sum. An `added_once` input is simply added, so the caller gives it as
/// zeros to all shards of a summed factor but one. When a windowed factor is cut, the first input is all that the
/// shard's windows cover, so neighbours' regions overlap and their gradients add up.
#[derive(Clone, Debug)]
pub struct Shard {
    pub inputs: Vec<Region>,
    pub outputs: Vec<Region>,
}

/// The rounds of the rule's statistics that the shards of a normalised factor have combined so far. The backward pass
/// needs all the forward rounds too.
#[derive(Clone, Debug, Default)]
pub struct Rounds {
    pub forward: Vec<ArrayD<f64>>,
    pub backward: Vec<ArrayD<f64>>,
}

/// How far a kernel came.
#[derive(Clone, Debug)]
pub enum Progress<T> {
    Done(T),
    /// This is the shard's share of the next round. [Combine](crate::combine) it with the other shards' shares, append
    /// the result to this pass's [`Rounds`], and run the kernel again.
    Combine(Combine, ArrayD<f64>),
}

impl Span {
    /// Where an index of the whole dimension is in the shard, if it is there.
    pub fn local(&self, index: usize) -> Option<usize> {
        if self.indices.len() == self.size { Some(index) } else { self.indices.binary_search(&index).ok() }
    }

    /// The same for an index that an input gave, which counts from the end when it is negative.
    pub fn locate(&self, index: i64) -> Outcome<Option<usize>> {
        let size = self.size as i64;
        if !(-size..size).contains(&index) {
            return Err(Stop::error(format!("index {index} is out of range for a dimension of size {size}")));
        }
        Ok(self.local(index.rem_euclid(size) as usize))
    }
}

impl Region {
    fn whole(ty: &TensorType) -> Self {
        let span = |size| Span { size, indices: (0..size).collect(), outermost: None };
        Self(ty.shape.iter().map(|&size| span(size as usize)).collect())
    }

    fn new(rule: &Rule, operand: &Operand, held: &[Vec<usize>]) -> Self {
        let span = |factors: &[usize]| {
            let spans = factors.iter().map(|&factor| (rule.factors[factor].size as usize, &held[factor][..]));
            let (size, indices) = flattened(spans);
            Span { size, indices, outermost: factors.first().map(|&factor| held[factor].len()) }
        };
        Self(operand.dimensions.iter().map(|factors| span(factors)).collect())
    }

    /// The shape of the shard's tensor.
    pub fn shape(&self) -> Vec<usize> {
        self.0.iter().map(|span| span.indices.len()).collect()
    }

    /// Narrows it to a tensor that turned out to have this shape, which is within the bounds of its type.
    pub fn shorten(&mut self, shape: &[usize]) {
        for (span, &size) in izip!(&mut self.0, shape).filter(|(span, size)| span.size != **size) {
            span.indices.retain(|&index| index < size);
            (span.size, span.outermost) = (size, None);
        }
    }

    /// Where each of its elements is in the flattened whole tensor.
    pub fn positions(&self) -> Vec<usize> {
        flattened(self.0.iter().map(|span| (span.size, &span.indices[..]))).1
    }

    /// Its part of the whole tensor.
    pub fn cut(&self, whole: &Values) -> Values {
        let cuts = self.0.iter().enumerate().filter(|(_, span)| span.indices.len() < span.size);
        map_values!(whole, |array| cuts.fold(array.clone(), |array, (at, span)| array.select(Axis(at), &span.indices)))
    }
}

/// The size and the held indices of nested dimensions, seen as one.
fn flattened<'a>(nested: impl Iterator<Item = (usize, &'a [usize])>) -> (usize, Vec<usize>) {
    nested.fold((1, vec![0]), |(total, outer), (size, inner)| {
        (total * size, outer.iter().flat_map(|outer| inner.iter().map(move |inner| outer * size + inner)).collect())
    })
}

impl Shard {
    /// `held` lists the shard's indices of each of the rule's factors, in ascending order.
    pub fn new(rule: &Rule, held: &[Vec<usize>]) -> Self {
        let regions = |operands: &[Operand]| operands.iter().map(|operand| Region::new(rule, operand, held)).collect();
        let mut shard = Self { inputs: regions(&rule.inputs), outputs: regions(&rule.outputs) };
        for reach in &rule.reaches {
            let (input, output) = (&mut shard.inputs[0].0[reach.dimension], &shard.outputs[0].0[reach.dimension]);
            if output.indices.len() < output.size {
                let ends = output.indices.first().zip(output.indices.last());
                let covered = reach
                    .covered(ends.map_or(0..0, |(&first, &last)| first as u64..last as u64 + 1), input.size as u64);
                input.indices = (covered.start as usize..covered.end as usize).collect();
            }
        }
        shard
    }

    pub(crate) fn whole(inputs: &[TensorType], outputs: &[TensorType]) -> Self {
        Self {
            inputs: inputs.iter().map(Region::whole).collect(),
            outputs: outputs.iter().map(Region::whole).collect(),
        }
    }

    /// Like [`forward`](crate::forward), on the shard's tensors. Give `rounds` when a normalised factor is cut.
    pub fn forward(
        &self,
        op: &Op,
        inputs: &[&Values],
        output_dtypes: &[DType],
        rounds: Option<&Rounds>,
    ) -> Result<Progress<Vec<Values>>, KernelError> {
        let call = self.call(inputs, output_dtypes, rounds)?;
        let outputs = kernel(op)?.forward(&call);
        progress(outputs.map(|outputs| izip!(outputs, output_dtypes).map(|(y, &dtype)| conform(y, dtype)).collect()))
    }

    /// Like [`backward`](crate::backward), on the shard's tensors. An output that lacks a cut factor needs its full
    /// gradient on every shard.
    pub fn backward(
        &self,
        op: &Op,
        inputs: &[&Values],
        outputs: &[&Values],
        output_gradients: &[Option<&Values>],
        wanted: &[bool],
        rounds: Option<&Rounds>,
    ) -> Result<Progress<Vec<Option<Values>>>, KernelError> {
        if [outputs.len(), output_gradients.len()] != [self.outputs.len(); 2] || wanted.len() != inputs.len() {
            return Err(KernelError("the backward pass needs an entry for every input and output".to_owned()));
        }
        let wanted = izip!(inputs, wanted).map(|(x, &wanted)| wanted && matches!(x, Values::Float(_))).collect_vec();
        if !wanted.contains(&true) || matches!(outputs.first(), Some(Values::Int(_))) {
            return Ok(Progress::Done(vec![None; inputs.len()]));
        }
        let gradient = |(output, gradient): (&&Values, &Option<&Values>)| match gradient {
            Some(gradient) => fits("an output's gradient", gradient, output.shape()).map(|()| to_floats(gradient)),
            None => Ok(Floats::zeros(output.shape())),
        };
        let gradients = izip!(outputs, output_gradients).map(gradient).try_collect()?;
        let dtypes = vec![DType::F64; outputs.len()];
        let (call, backward) = (self.call(inputs, &dtypes, rounds)?, Backward { outputs, gradients, wanted: &wanted });
        progress(kernel(op)?.backward(&call, &backward).map(|mut gradients| {
            gradients.resize(inputs.len(), None);
            let finish = |(gradient, input, &wanted): (Option<Floats>, &&Values, &bool)| {
                gradient.filter(|_| wanted).map(|gradient| Values::Float(sum_to(gradient, input.shape())))
            };
            izip!(gradients, inputs, &wanted).map(finish).collect()
        }))
    }

    pub(crate) fn call<'a>(
        &'a self,
        inputs: &'a [&'a Values],
        output_dtypes: &'a [DType],
        rounds: Option<&'a Rounds>,
    ) -> Result<Call<'a>, KernelError> {
        let (expected, given) = ((self.inputs.len(), self.outputs.len()), (inputs.len(), output_dtypes.len()));
        if given != expected {
            return Err(KernelError(format!("it has {expected:?} inputs and outputs, but was given {given:?}")));
        }
        izip!(inputs, &self.inputs).try_for_each(|(input, region)| fits("an input", input, &region.shape()))?;
        Ok(Call {
            inputs,
            output_dtypes,
            shard: self,
            rounds,
            forward_round: Cell::new(0),
            backward_round: Cell::new(0),
        })
    }
}

fn fits(what: &str, values: &Values, shape: &[usize]) -> Result<(), KernelError> {
    match values.shape() {
        given if given == shape => Ok(()),
        given => Err(KernelError(format!("{what} has shape {given:?}, but must have {shape:?}"))),
    }
}

fn progress<T>(outcome: Outcome<T>) -> Result<Progress<T>, KernelError> {
    match outcome {
        Ok(result) => Ok(Progress::Done(result)),
        Err(Stop::Combine(how, share)) => Ok(Progress::Combine(how, *share)),
        Err(Stop::Error(error)) => Err(error),
    }
}
