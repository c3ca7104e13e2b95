//! MindSpore's names for operators and attributes, in ONNX's terms or those of [`forms`](super::forms).

use itertools::{Itertools, izip};
use serde_json::{Value, json};

use super::{
    Attributes,
    attributes::{entries, integers},
};
use crate::error::{Result, ensure, error};

/// Our name, MindSpore's other names for it, and its attributes as `theirs=ours`.
#[rustfmt::skip]
const NAMES: &[(&str, &str, &str)] = &[
    ("Identity", "Redistribute", ""),
    ("Cast", "", "dtype=to dst_type=to"),
    ("Relu", "ReLU", ""), ("Relu6", "ReLU6", ""), ("Silu", "SiLU Swish", ""), ("Gelu", "GeLU GELU FastGeLU", ""),
    ("HardSwish", "HSwish", ""), ("HardSigmoid", "HSigmoid", ""),
    ("Selu", "SeLU", ""), ("Celu", "CeLU", ""), ("Acos", "ACos", ""), ("Not", "LogicalNot", ""),
    ("Add", "TensorAdd Assign AssignAdd", ""), ("Sub", "AssignSub", ""), ("Div", "RealDiv", ""), ("Mod", "FloorMod", ""),
    ("Max", "Maximum", ""), ("Min", "Minimum", ""), ("LessOrEqual", "LessEqual", ""),
    ("GreaterOrEqual", "GreaterEqual", ""), ("And", "LogicalAnd", ""), ("Or", "LogicalOr", ""), ("Where", "Select", ""),
    ("SigmoidCrossEntropy", "SigmoidCrossEntropyWithLogits", ""),
    ("MatMul", "MatMulExt BatchMatMul BatchMatMulExt GroupedMatmul GroupedMatMul", "transpose_a=transA transpose_b=transB"),
    ("Gemm", "Dense Linear", "transpose_a=transA transpose_b=transB"),
    ("Attention", "FlashAttentionScore ScaledDotProductAttention", "head_num=q_num_heads scale_value=scale"),
    ("Conv", "Conv1D Conv2D Conv3D DepthwiseConv2dNative", WINDOW),
    ("ConvTranspose", "Conv2DTranspose Conv3DTranspose", WINDOW),
    ("MaxPool", "MaxPool3D", WINDOW), ("AveragePool", "AvgPool AvgPool3D", WINDOW),
    ("ReduceSum", "", REDUCTION), ("ReduceMean", "", REDUCTION), ("ReduceMax", "ReduceAny", REDUCTION),
    ("ReduceMin", "ReduceAll", REDUCTION), ("ReduceProd", "", REDUCTION),
    ("ArgMax", "Argmax ArgMaxWithValue", "keep_dims=keepdims"), ("ArgMin", "Argmin ArgMinWithValue", "keep_dims=keepdims"),
    ("TopK", "", "dim=axis"),
    ("LayerNormalization", "LayerNorm", "begin_norm_axis=axis"), ("RMSNormalization", "RmsNorm RMSNorm", ""),
    ("GroupNormalization", "GroupNorm", "eps=epsilon"), ("InstanceNormalization", "InstanceNorm", ""),
    ("BatchNormalization", "BatchNorm", "is_training=training_mode"), ("LpNormalization", "L2Normalize", ""),
    ("SoftmaxCrossEntropyLoss", "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits CrossEntropyLoss", ""),
    ("NegativeLogLikelihoodLoss", "NLLLoss", ""),
    ("Reshape", "", "to=shape"), ("Squeeze", "", "axis=axes"), ("Unsqueeze", "ExpandDims", "axis=axes"),
    ("Transpose", "", "input_perm=perm"), ("Tile", "", "multiples=repeats dims=repeats"), ("Expand", "BroadcastTo", ""),
    ("Stack", "Pack", ""),
    ("Split", "SplitV", "output_num=num_outputs num_split=num_outputs size_splits=split split_dim=axis"),
    ("Slice", "StridedSlice", "begin=starts end=ends strides=steps"), ("Pad", "", "constant_value=value"),
    ("Roll", "", "axis=axes dims=axes shifts=shift"),
    ("Gather", "GatherV2 SparseGatherV2 IndexSelect Embedding EmbeddingLookup", "dim=axis"),
    ("GatherElements", "GatherD", "dim=axis"), ("GatherND", "GatherNd", ""),
    ("SegmentSum", "UnsortedSegmentSum", ""), ("SegmentMin", "UnsortedSegmentMin", ""),
    ("SegmentMax", "UnsortedSegmentMax", ""),
    ("ScatterRows", "ScatterUpdate ScatterAdd ScatterSub ScatterMul ScatterMin ScatterMax", ""),
    ("ScatterND", "ScatterNdUpdate ScatterNdAdd ScatterNdSub ScatterNdMul ScatterNdMin ScatterNdMax TensorScatterUpdate \
        TensorScatterAdd TensorScatterSub TensorScatterMul TensorScatterMin TensorScatterMax", ""),
    ("ScatterElements", "TensorScatterElements", ""),
    ("RoiAlign", "ROIAlign", "pooled_height=output_height pooled_width=output_width sample_num=sampling_ratio"),
    ("Resize", "ResizeBilinear ResizeBilinearV2 ResizeNearestNeighbor", ""),
    ("Dropout", "DropoutDoMask", "p=ratio"),
];

/// Names that need no translation, but are worth suggesting.
const SAME_IN_BOTH: &str = "Abs Atan2 BiasAdd Concat CropAndResize CumSum DivNoNan Einsum EmbeddingBag Equal Erf Exp Experts Flatten \
    Greater Less Log LogSoftmax Mul Neg OneHot PReLU PRelu Pow Rsqrt Sigmoid Softmax Sqrt Tanh UniformCandidateSampler Unique";

const WINDOW: &str = "kernel_size=kernel_shape stride=strides dilation=dilations groups=group";
const REDUCTION: &str = "axis=axes keep_dims=keepdims";

/// The names in the table, for suggestions.
pub fn names() -> impl Iterator<Item = &'static str> {
    NAMES.iter().flat_map(|&(name, others, _)| others.split_whitespace().chain([name])).chain(SAME_IN_BOTH.split(' '))
}

/// Our name for an operator, and the renames of its attributes.
pub fn in_onnx(kind: &str) -> (&str, &'static str) {
    let row = NAMES.iter().find(|(name, others, _)| *name == kind || others.split_whitespace().any(|own| own == kind));
    row.map_or((kind, ""), |&(name, _, renames)| (name, renames))
}

/// Rewrites the attributes of `kind`, which we call `name`. `shape` is that of its first input.
pub fn translate(kind: &str, name: &str, renames: &str, attributes: &mut Attributes, shape: &[u64]) -> Result<()> {
    let has_onnx_axes = attributes.contains_key("axes");
    for (theirs, ours) in renames.split(' ').filter_map(|pair| pair.split_once('=')) {
        let Some(value) = attributes.remove(theirs) else { continue };
        ensure!(
            attributes.insert(ours.to_owned(), value).is_none(),
            "`{theirs}` and `{ours}` are one attribute: keep one"
        );
    }
    if let Some(format) = attributes.remove("data_format") {
        ensure!(
            format.as_str().is_some_and(|format| format.starts_with("NC")),
            "channels must come second, not {format}"
        );
    }
    let heads = attributes.get("q_num_heads").cloned();
    let mut default = |name: &str, value: Value| _ = attributes.entry(name.to_owned()).or_insert(value);
    match (name, kind) {
        (_, "Dense" | "Linear") => default("transB", json!(true)),
        (_, "DepthwiseConv2dNative") => default("group", json!(shape.get(1))),
        (_, "LayerNorm") => default("axis", json!(1)),
        (_, "Argmax" | "Argmin") => {
            [("axis", -1), ("keepdims", 0)].into_iter().for_each(|(own, to)| default(own, json!(to)))
        }
        (_, "ArgMaxWithValue" | "ArgMinWithValue") => default("keepdims", json!(false)),
        _ if renames == REDUCTION && !has_onnx_axes => default("keepdims", json!(false)),
        ("Attention", _) => heads.into_iter().for_each(|heads| default("kv_num_heads", heads)),
        ("ScatterRows" | "ScatterND", _) => {
            let updates = [("Add", "add"), ("Sub", "add"), ("Mul", "mul"), ("Min", "min"), ("Max", "max")];
            let named = updates.into_iter().find(|(ending, _)| kind.ends_with(ending));
            default("reduction", json!(named.map_or("none", |(_, update)| update)));
        }
        _ => {}
    }
    match name {
        _ if renames == WINDOW => window(attributes, shape.len().saturating_sub(2))?,
        "Pad" if let Some(pairs) = attributes.remove("paddings") => {
            attributes.insert("pads".to_owned(), json!(befores_then_afters("paddings", &pairs)?));
        }
        "Resize" if let Some(size) = attributes.remove("size") => {
            attributes.extend([("sizes".to_owned(), size), ("axes".to_owned(), json!([-2, -1]))]);
        }
        "Slice" if let Some(size) = attributes.remove("size") => {
            let starts = integers("begin", attributes.get("starts").unwrap_or(&json!([])))?;
            let end = |(start, size): (i64, i64)| if size < 0 { i64::MAX } else { start.saturating_add(size) };
            attributes.insert("ends".to_owned(), izip!(starts, integers("size", &size)?).map(end).collect());
        }
        _ => {}
    }
    Ok(())
}

/// MindSpore lists both pads of each dimension together, and ONNX all those before first.
fn befores_then_afters(name: &str, pairs: &Value) -> Result<Vec<i64>> {
    let flat: Vec<_> = entries(pairs).iter().map(|pair| integers(name, pair)).flatten_ok().try_collect()?;
    ensure!(flat.len().is_multiple_of(2), "`{name}` needs two numbers for each dimension, not {pairs}");
    Ok(flat.iter().step_by(2).chain(flat.iter().skip(1).step_by(2)).copied().collect())
}

/// MindSpore gives one number for all `rank` spatial dimensions, or entries for the batch and channels too.
fn window(attributes: &mut Attributes, rank: usize) -> Result<()> {
    for name in ["kernel_shape", "strides", "dilations"] {
        let Some(value) = attributes.get_mut(name) else { continue };
        match &integers(name, value)?[..] {
            &[each] => *value = json!(vec![each; rank]),
            [1, 1, spatial @ ..] if spatial.len() == rank => *value = json!(spatial),
            _ => {}
        }
    }
    if let Some(pad) = attributes.remove("pad") {
        let pairs = if pad.is_array() { pad } else { json!(vec![pad; 2 * rank]) };
        attributes.insert("pads".to_owned(), json!(befores_then_afters("pad", &pairs)?));
    }
    if let Some(mode) = attributes.remove("pad_mode") {
        let mode = match mode.as_str().map(str::to_lowercase).as_deref() {
            Some("same") => "SAME_UPPER",
            Some("valid" | "pad") => "NOTSET",
            _ => return Err(error!("`pad_mode` is \"same\", \"valid\" or \"pad\", not {mode}")),
        };
        attributes.insert("auto_pad".to_owned(), json!(mode));
    }
    Ok(())
}
