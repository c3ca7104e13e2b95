//! MindSpore's primitives: what each input of their nodes is, and which of our operators they are.

use serde_json::{Value, json};

use super::Family::{self, *};
use crate::onnx::single::Attributes;

pub struct Signature {
    /// The operator, as [`single`](crate::single) names it.
    pub kind: &'static str,
    pub family: Family,
    /// A word for each input of the node, and then `@name` for each attribute of the primitive that matters:
    ///
    /// - `0`, `1`: that input of our operator. With `#`, MindSpore's strategies leave it out; `*` is a list of inputs.
    /// - `name`: an attribute. `name=JSON` must have that value, and `_` may have any.
    pub arguments: &'static str,
    /// The first of the node's outputs that the operator gives.
    pub first_output: usize,
}

const ONE: &str = "0";
const TWO: &str = "0 1";
const SCALED: &str = "0 1 alpha=1";
const PRODUCT: &str = "0 1 transpose_a transpose_b";
const REDUCTION: &str = "0 axis keep_dims";
const TYPED_REDUCTION: &str = "0 axis keep_dims dtype=null";

/// The primitives, then our operator if it has another name, the family and the arguments.
#[rustfmt::skip]
const PRIMITIVES: &[(&str, &str, Family, &str)] = &[
    ("Abs ACos Asin Atan Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p LogicalNot Mish Neg Reciprocal ReLU ReLU6 Rsqrt \
      Sigmoid Sign SiLU Sin Sinh Softplus Softsign Sqrt Tan Tanh", "", Broadcast, ONE),
    ("GeLU", "Gelu", Broadcast, ONE), ("Square", "Pow", Broadcast, ONE), ("Elu", "", Broadcast, "0 alpha"),
    ("Add Sub Mul Div RealDiv FloorDiv Pow Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual \
      LogicalAnd LogicalOr SigmoidCrossEntropyWithLogits", "", Broadcast, TWO),
    ("Muls", "Mul", Broadcast, TWO), ("Divs", "Div", Batch, TWO),
    ("HSwish", "", Batch, ONE),
    ("AddExt", "Add", Broadcast, SCALED), ("AddScalar", "Add", Batch, SCALED),
    ("SubExt", "Sub", Broadcast, SCALED), ("SubScalar", "Sub", Batch, SCALED),
    ("Select", "", Broadcast, "0 1 2"), ("MaskedFill", "Where", Broadcast, "2 0 #1"),
    ("Dropout", "", Broadcast, "0 keep_prob"), ("BiasAdd", "", Bias, "0 1 format=0"),
    ("Cast", "", Follower, "0 _"), ("StopGradient", "", Follower, ONE), ("Reshape", "", Reshape, ONE),
    ("Flatten", "Reshape", Batch, ONE), ("Squeeze ExpandDims", "Reshape", Plain, ONE), ("Transpose", "", Plain, "0 input_perm"),
    ("Concat", "", Plain, "* axis"), ("Split", "", Plain, "0 axis output_num"),
    ("StridedSlice", "", Plain, "0 begin end strides begin_mask end_mask ellipsis_mask=0 new_axis_mask=0 shrink_axis_mask=0"),
    ("Softmax LogSoftmax", "", Plain, "0 axis"), ("LayerNorm", "", Plain, "0 1 2 begin_norm_axis _ epsilon"),
    ("RmsNorm", "", Plain, "0 1 epsilon"), ("GatherD", "", Plain, "0 dim 1"),
    ("OneHot", "", Plain, "0 depth on_value off_value axis=-1"),
    ("ArgMaxWithValue", "ReduceMax", Plain, REDUCTION), ("ArgMinWithValue", "ReduceMin", Plain, REDUCTION),
    ("ReduceSum", "", Reduction, "0 axis keep_dims skip_mode=0"), ("ReduceMean ReduceMax ReduceMin", "", Reduction, REDUCTION),
    ("SumExt", "ReduceSum", Reduction, TYPED_REDUCTION), ("MeanExt", "ReduceMean", Reduction, TYPED_REDUCTION),
    ("MatMul", "", Product { scatters: true }, PRODUCT), ("BatchMatMul", "", Product { scatters: false }, PRODUCT),
    ("MatMulExt BatchMatMulExt", "", Product { scatters: false }, TWO),
    ("Gather", "", Lookup, "0 1 axis batch_dims=0"),
    ("Conv2D", "", Convolution, r#"0 1 @pad_list @stride @dilation @group @format="NCHW""#),
    ("MaxPool", "", Plain, r#"0 @kernel_size @strides @pad_mode @format="NCHW""#),
    ("AvgPool", "", Plain, "0 kernel_size strides pad_mode format=0"),
    ("BatchNorm", "", BatchNorm, "0 1 2 3 4 is_training epsilon momentum format=0"),
];

pub fn find(primitive: &str) -> Option<Signature> {
    PRIMITIVES.iter().find_map(|&(names, kind, family, arguments)| {
        let name = names.split_whitespace().find(|&name| name == primitive)?;
        let first_output = usize::from(name.ends_with("WithValue"));
        Some(Signature { kind: if kind.is_empty() { name } else { kind }, family, arguments, first_output })
    })
}

/// Rewrites the attributes that a file has in another form than users type. `rank` is the first input's.
pub fn as_typed(primitive: &str, attributes: &mut Attributes, rank: usize) {
    let mut rewrite = |name: &str, new_name: &str, change: &dyn Fn(Value) -> Value| {
        let value = change(attributes.remove(name).unwrap_or_default());
        attributes.insert(new_name.to_owned(), value);
    };
    match primitive {
        "GeLU" => rewrite("approximate", "approximate", &|_| json!("tanh")),
        "Conv2D" => rewrite("pad_list", "pad", &|pads| pads),
        "AvgPool" => rewrite("pad_mode", "pad_mode", &|mode| json!(if mode == 1 { "same" } else { "valid" })),
        // MindSpore's is the weight of the new statistics.
        "BatchNorm" => rewrite("momentum", "momentum", &|new| json!(1.0 - new.as_f64().unwrap_or_default())),
        "StridedSlice" => {
            let steps = attributes.get("strides").cloned().unwrap_or_default();
            for (bound, forward, backward) in [("begin", 0, -1), ("end", i64::MAX, i64::MIN)] {
                let mask = attributes.remove(&format!("{bound}_mask")).and_then(|mask| mask.as_i64()).unwrap_or(0);
                let bounds = attributes.get_mut(bound).and_then(Value::as_array_mut).into_iter().flatten();
                for (at, bound) in bounds.enumerate().take(rank.min(63)).filter(|(at, _)| mask >> at & 1 == 1) {
                    *bound = json!(if steps[at].as_i64() > Some(0) { forward } else { backward });
                }
            }
        }
        _ => {}
    }
}
