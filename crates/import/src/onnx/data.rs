//! The types and numbers of stored tensors, inline or in a file beside the model.

use std::path::{Component, Path};

use bytes::Bytes;
use half::{bf16, f16};
use ndarray::ArrayD;
use prost::encoding::decode_varint;
use shardwise_graph::{DType, TensorType, Values};

use super::proto::{Tensor, lookup};
use crate::{
    error::{Result, ensure, error},
    file, limits,
};

pub fn dtype(code: impl Into<i64>) -> Result<DType> {
    Ok(match code.into() {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::Bf16,
        code => {
            return Err(error!(
                "ONNX element type {code} is not read; export the model with booleans, integers of 8 to 64 bits and \
                 floats of 16 to 64 bits"
            ));
        }
    })
}

pub fn tensor_type(tensor: &Tensor) -> Result<TensorType> {
    let shape: Option<Vec<u64>> = tensor.dims.iter().map(|&size| size.try_into().ok()).collect();
    let shape = shape.ok_or_else(|| error!("`{}` has a negative size", tensor.name))?;
    let ty = TensorType::new(dtype(tensor.data_type)?, shape);
    limits::check_type(&ty)?;
    Ok(ty)
}

/// A tensor's elements as little-endian bytes, or `None` if they were left out or are in a file that is absent.
pub fn bytes(tensor: &Tensor, ty: &TensorType, folder: &Path) -> Result<Option<Bytes>> {
    let width = ty.dtype.bytes() as usize;
    let length = ty.elements() as usize * width;
    let bytes = if let Some(location) = lookup(&tensor.external_data, "location") {
        let Some(file) = external(location, folder)? else { return Ok(None) };
        let offset = lookup(&tensor.external_data, "offset").map_or(Ok(0), str::parse::<usize>).ok();
        let part = offset.and_then(|offset| file.get(offset..)?.get(..length));
        file.slice_ref(part.ok_or_else(|| error!("`{location}` ends before `{}`; copy it again", tensor.name))?)
    } else if let Some(raw) = [&tensor.raw_data, &tensor.float_data, &tensor.double_data].iter().find(|b| !b.is_empty())
    {
        Bytes::clone(raw)
    } else {
        let mut packed = &tensor.int32_data[..];
        let narrow = std::iter::from_fn(|| decode_varint(&mut packed).ok().map(u64::cast_signed));
        let values = narrow.chain(tensor.int64_data.iter().chain(&tensor.uint64_data).copied());
        values.flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect()
    };
    if bytes.is_empty() && length > 0 {
        return Ok(None);
    }
    ensure!(bytes.len() == length, "`{}` holds {} bytes, but its shape needs {length}", tensor.name, bytes.len());
    Ok(Some(bytes))
}

fn external(location: &str, folder: &Path) -> Result<Option<Bytes>> {
    let outside = || error!("the external data `{location}` lies outside the model's folder; move it beside the model");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let path = folder.join(location);
    if !path.is_file() {
        return Ok(None);
    }
    let unreadable = |cause| error!("cannot read the external data `{location}`: {cause}");
    if !path.canonicalize().map_err(unreadable)?.starts_with(folder.canonicalize().map_err(unreadable)?) {
        return Err(outside());
    }
    file::map(&path).map(Some).map_err(unreadable)
}

/// Reads what [`bytes`] returned.
pub fn values(bytes: &[u8], ty: &TensorType) -> Values {
    fn array<const WIDTH: usize, T>(bytes: &[u8], ty: &TensorType, read: impl Fn([u8; WIDTH]) -> T) -> ArrayD<T> {
        let shape: Vec<_> = ty.shape.iter().map(|&size| size as usize).collect();
        let elements = bytes.as_chunks().0.iter().map(|&chunk| read(chunk)).collect();
        ArrayD::from_shape_vec(shape, elements).expect("the length was checked")
    }
    match ty.dtype {
        DType::Bool => Values::Int(array(bytes, ty, |[byte]| (byte != 0).into())),
        DType::U8 => Values::Int(array(bytes, ty, |[byte]| byte.into())),
        DType::I8 => Values::Int(array(bytes, ty, |b| i8::from_le_bytes(b).into())),
        DType::U16 => Values::Int(array(bytes, ty, |b| u16::from_le_bytes(b).into())),
        DType::I16 => Values::Int(array(bytes, ty, |b| i16::from_le_bytes(b).into())),
        DType::U32 => Values::Int(array(bytes, ty, |b| u32::from_le_bytes(b).into())),
        DType::I32 => Values::Int(array(bytes, ty, |b| i32::from_le_bytes(b).into())),
        DType::I64 | DType::U64 => Values::Int(array(bytes, ty, i64::from_le_bytes)),
        DType::F16 => Values::Float(array(bytes, ty, |b| f16::from_le_bytes(b).into())),
        DType::Bf16 => Values::Float(array(bytes, ty, |b| bf16::from_le_bytes(b).into())),
        DType::F32 => Values::Float(array(bytes, ty, |b| f32::from_le_bytes(b).into())),
        DType::F64 => Values::Float(array(bytes, ty, f64::from_le_bytes)),
    }
}
