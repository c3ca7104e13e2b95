//! Operators that ONNX lacks, and those that it would make several of where one has the same cuts.

use itertools::Itertools;
use shardwise_graph::{
    DType, Op, TensorType,
    ops::{
        Attention, BagPooling, Bags, Binary, Cast, Concat, CropAndResize, CrossEntropy, Distribution, Dropout,
        EmbeddingBag, Experts, Gather, Interpolation, Nll, OneHot, Random, Roll, ScatterNd, Segment, SegmentReduction,
        Unary,
    },
};

use crate::{
    error::{ensure, error},
    onnx::{
        call::{Call, Outputs, dimension, dimensions, size, sizes},
        data,
        lower::{self, Lowering},
    },
};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "Rsqrt" => |call| call.on_all(Unary::Rsqrt),
        "Relu6" => |call| call.on_all(Unary::Relu6),
        "Silu" => |call| call.on_all(Unary::Silu),
        "StopGradient" => |call| call.on_all(Unary::Detach),
        "DivNoNan" => |call| call.on_all(Binary::DivNoNan),
        "FloorDiv" => |call| call.on_all(Binary::FloorDiv),
        "Atan2" => |call| call.on_all(Binary::Atan2),
        "NotEqual" => |call| call.on_all(Binary::NotEqual),
        "SigmoidCrossEntropy" => |call| call.on_all(Binary::SigmoidCrossEntropy),
        "BiasAdd" => |call| per_channel(call, Binary::Add),
        "PReLU" => |call| per_channel(call, Binary::PRelu),
        "Cast" => cast,
        "Attention" => attention,
        "SoftmaxCrossEntropyLoss" => {
            |call| loss(call, |class_dimension, ignore_index| CrossEntropy { class_dimension, ignore_index }.into())
        }
        "NegativeLogLikelihoodLoss" => {
            |call| loss(call, |class_dimension, ignore_index| Nll { class_dimension, ignore_index }.into())
        }
        "Stack" => stack,
        "Roll" => roll,
        "Gather" => |call| {
            let are_floats = call.inputs_from(0).into_iter().map(|own| call.builder.dtype(own).is_float());
            ensure!(!are_floats.eq([false, true]), "give the table first, and then the indices");
            let batch = call.int("batch_dims", 0);
            let batch = if batch < 0 { batch + call.builder.rank(call.input(1)?) as i64 } else { batch };
            call.on_all(Gather { dimension: call.axis(0)?, batch_dimensions: size(batch)? as usize })
        },
        "OneHot" => |call| {
            let (dimension, depth) = (dimension(call.int("axis", -1), call.shape()?.len() + 1)?, call.count("depth")?);
            let (off, on) = (call.float("off_value", 0.0), call.float("on_value", 1.0));
            call.on_all(OneHot { dimension, depth, off, on, dtype: DType::F32 })
        },
        "EmbeddingBag" => embedding_bag,
        "Experts" => experts,
        "SegmentSum" => |call| segment(call, SegmentReduction::Sum),
        "SegmentMin" => |call| segment(call, SegmentReduction::Min),
        "SegmentMax" => |call| segment(call, SegmentReduction::Max),
        "ScatterRows" => scatter_rows,
        "CropAndResize" => |call| {
            let size = sizes(call.list("crop_size").unwrap_or_default())?.try_into();
            let size = size.map_err(|_| error!("its `crop_size` must be a height and a width"))?;
            let outside = call.float("extrapolation_value", 0.0);
            call.on_all(CropAndResize { size, interpolation: Interpolation::Linear, outside })
        },
        "Dropout" => |call| {
            let ratio = call.float("ratio", 1.0 - call.float("keep_prob", 0.5));
            call.on_all(Dropout { ratio, seed: 0 })
        },
        "UniformCandidateSampler" => |call| {
            let distribution = Distribution::Uniform { low: 0.0, high: call.count("range_max")? as f64 };
            let ty = TensorType::new(DType::I64, [call.count("num_sampled")?]);
            call.builder.apply(Random { distribution, seed: 0, ty }, &[])
        },
        _ => return None,
    })
}

/// The second input is a vector along the first one's channels.
fn per_channel(call: &mut Call, function: Binary) -> Outputs {
    let mut inputs = call.inputs_from(0);
    let [channels] = call.builder.sizes(call.input(1)?)?;
    let shape = [vec![channels], vec![1; call.shape()?.len().saturating_sub(2)]].concat();
    inputs[1] = call.builder.reshape(inputs[1], shape)?;
    call.builder.apply(function, &inputs)
}

fn cast(call: &mut Call) -> Outputs {
    let to = match call.text("to", "") {
        "" => data::dtype(call.count("to")? as i64)?,
        name => name.parse()?,
    };
    call.on_all(Cast { to })
}

/// Without a number of heads, the inputs are taken as they are, whatever their rank.
fn attention(call: &mut Call) -> Outputs {
    if call.attribute("q_num_heads").is_some() {
        return lower::find("", "Attention").expect("ONNX has attention")(call);
    }
    let scale = call.float("scale", (call.shape()?.last().copied().unwrap_or(1) as f64).sqrt().recip());
    let softcap = Some(call.float("softcap", 0.0)).filter(|&softcap| softcap != 0.0);
    call.on_all(Attention {
        scale,
        causal: call.flag("is_causal"),
        past: 0,
        softcap,
        zero_masked_rows: true,
        masks_are_causal: false,
        dropout: None,
    })
}

/// The loss of each position. Their mean or sum is a reduction of its own.
fn loss(call: &mut Call, op: fn(usize, Option<i64>) -> Op) -> Outputs {
    let reduction = call.text("reduction", "none");
    ensure!(["none", "mean", "sum"].contains(&reduction), "its `reduction` is none, mean or sum, not {reduction}");
    call.on_all(op(call.axis(1)?, call.attribute("ignore_index").map(|index| index.int)))
}

fn stack(call: &mut Call) -> Outputs {
    let mut shape = call.shape()?;
    let pieces = call.inputs_from(0);
    ensure!(pieces.iter().all(|&piece| call.builder.shape(piece) == shape), "its inputs must all have one shape");
    let dimension = dimension(call.int("axis", 0), shape.len() + 1)?;
    shape.insert(dimension, 1);
    let pieces: Vec<_> = pieces.into_iter().map(|piece| call.builder.reshape(piece, &*shape)).try_collect()?;
    call.builder.apply(Concat { dimension }, &pieces)
}

fn roll(call: &mut Call) -> Outputs {
    let (given, mut shifts) = (call.ints(1, "shift")?, vec![0i64; call.shape()?.len()]);
    let rolled = dimensions(&call.ints(2, "axes")?, shifts.len())?;
    ensure!(rolled.len() == given.len(), "it has {} shifts for {} dimensions", given.len(), rolled.len());
    rolled.into_iter().zip(given).for_each(|(at, shift)| shifts[at] = shifts[at].wrapping_add(shift));
    call.on_all(Roll { shifts })
}

fn embedding_bag(call: &mut Call) -> Outputs {
    let pooling = match call.text("mode", "sum") {
        "sum" => BagPooling::Sum,
        "mean" => BagPooling::Mean,
        "max" => BagPooling::Max,
        mode => return Err(error!("its `mode` is sum, mean or max, not {mode}")),
    };
    let includes_end = call.flag("include_last_offset");
    let has_offsets = call.optional(2).is_some_and(|third| !call.builder.dtype(third).is_float());
    call.on_all(EmbeddingBag { pooling, bags: if has_offsets { Bags::Offsets { includes_end } } else { Bags::Fixed } })
}

/// Matrices lie as PyTorch's do, and a first layer of twice the width has its gate first.
fn experts(call: &mut Call) -> Outputs {
    let ([_, _, width], [_, first, _]) = (call.builder.sizes(call.input(3)?)?, call.builder.sizes(call.input(4)?)?);
    let gate = (first != width || call.optional(5).is_some()).then_some(0);
    let imbalance = call.float("imbalance", call.builder.imbalance.factor()).to_string().parse();
    let imbalance = imbalance.map_err(|cure| error!("its `imbalance` is wrong: {cure}"))?;
    call.on_all(Experts { activation: Unary::Silu, gate, transposed: [true; 2], imbalance })
}

fn segment(call: &mut Call, reduction: SegmentReduction) -> Outputs {
    call.on_all(Segment { reduction, segments: call.count("num_segments")? })
}

/// Each index names a row, so it is an index of length 1 into the destination.
fn scatter_rows(call: &mut Call) -> Outputs {
    let mut inputs = call.inputs_from(0);
    let shape = [call.builder.shape(call.input(1)?), &[1]].concat();
    inputs[1] = call.builder.reshape(inputs[1], shape)?;
    call.builder.apply(ScatterNd { update: lower::update(call)? }, &inputs)
}
