//! JSON values as a node's attributes, and as the constants that ONNX takes as inputs.

use bytes::Bytes;
use ndarray::arr1;
use serde_json::Value;
use shardwise_graph::{DType, TensorId, Values};

use super::Attributes;
use crate::{
    builder::Builder,
    error::{Result, ensure, error},
    onnx::proto::Attribute,
};

const TEXTS: &str = "activation approximate auto_pad coordinate_transformation_mode data_format direction equation \
    input_layout keep_aspect_ratio_policy method mode nearest_mode padding_mode reduction to";
const FRACTIONS: &str = "activation_alpha alpha beta bias cubic_coeff_a epsilon extrapolation_value gamma high keep_prob \
    imbalance lambd low max mean min momentum off_value on_value ratio scale scales softcap spatial_scale value";
const LISTS: &str = "axes crop_size dilations ends kernel_shape output_padding output_shape pads perm repeats scales \
    shape shift split starts steps strides values";
/// Attributes of ONNX or MindSpore that change neither shapes nor cuts, or that only some forms of an operator read.
const HARMLESS: &str = "allowzero align_corners alltoall axes begin_params_axis half_pixel_centers cubic_coeff_a extrapolation_value input_layout keep_aspect_ratio_policy \
    kernel_shape method mode out_channel saturate scales seed softmax_precision sorted stash_type num_true unique remove_accidental_hits storage_order \
    training_mode use_locking value values";

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|own| own == name)
}

pub fn is_harmless(name: &str) -> bool {
    is_among(HARMLESS, name)
}

/// A value's entries. One that is no list is its only entry.
pub fn entries(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn integers(name: &str, value: &Value) -> Result<Vec<i64>> {
    let integers: Option<_> = entries(value).iter().map(|own| own.as_i64().or(own.as_bool().map(i64::from))).collect();
    integers.ok_or_else(|| error!("`{name}` takes whole numbers, not {value}"))
}

fn numbers(name: &str, value: &Value) -> Result<Vec<f64>> {
    let numbers: Option<_> = entries(value).iter().map(Value::as_f64).collect();
    numbers.ok_or_else(|| error!("`{name}` takes numbers, not {value}"))
}

pub fn encode(name: &str, value: &Value) -> Result<Attribute> {
    let mut attribute = Attribute { name: name.to_owned(), ..Attribute::default() };
    match value {
        Value::String(text) if is_among(TEXTS, name) => attribute.text = Bytes::from(text.clone()),
        _ if is_among(FRACTIONS, name) => {
            attribute.floats = numbers(name, value)?.into_iter().map(|number| number as f32).collect();
        }
        _ => attribute.ints = integers(name, value)?,
    }
    ensure!(entries(value).len() == 1 || is_among(LISTS, name), "`{name}` cannot be the list {value}");
    attribute.int = attribute.ints.first().copied().unwrap_or_default();
    attribute.float = attribute.floats.first().copied().unwrap_or_default();
    Ok(attribute)
}

/// A node's inputs: the tensors, and in their places the constants that were given as attributes.
pub fn operands(
    kind: &str,
    builder: &mut Builder,
    tensors: &[TensorId],
    attributes: &mut Attributes,
) -> Result<Vec<Option<TensorId>>> {
    let places: &[(usize, &str)] = match kind {
        "Trilu" => &[(1, "k")],
        "CumSum" => &[(1, "axis")],
        "Resize" => &[(1, "roi"), (3, "sizes")],
        "Range" => &[(0, "start"), (1, "limit"), (2, "delta")],
        _ => &[],
    };
    let mut operands: Vec<_> = tensors.iter().copied().map(Some).collect();
    for &(place, name) in places {
        let Some(value) = attributes.remove(name) else { continue };
        operands.resize(operands.len().max(place + 1), None);
        ensure!(operands[place].is_none(), "`{name}` is given both as an attribute and as input {place}");
        operands[place] = Some(builder.constant(DType::F64, Values::Float(arr1(&numbers(name, &value)?).into_dyn())));
    }
    Ok(operands)
}
