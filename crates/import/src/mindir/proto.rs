//! The fields of MindIR's messages that we read. Bulk data stays in the mapped file.

use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};

use crate::onnx::proto as onnx;

#[derive(Message)]
pub struct Model {
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub functions: Vec<Graph>,
    #[prost(message, repeated, tag = "12")]
    pub primitives: Vec<Primitive>,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = "3")]
    pub parameters: Vec<Tensor>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<ValueInfo>,
}

#[derive(Message)]
pub struct Primitive {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub op_type: String,
    #[prost(message, repeated, tag = "3")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    /// `Constant`, or `REF::` and a primitive's name.
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub scoped_name: String,
    #[prost(message, repeated, tag = "8")]
    pub marks: Vec<Attribute>,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub int: Option<i64>,
    #[prost(double, optional, tag = "4")]
    pub double: Option<f64>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub text: Option<Bytes>,
    /// The entries of a tuple have their value in these lists.
    #[prost(float, repeated, tag = "8")]
    pub floats: Vec<f32>,
    #[prost(double, repeated, tag = "9")]
    pub doubles: Vec<f64>,
    #[prost(int64, repeated, tag = "10")]
    pub ints: Vec<i64>,
    #[prost(message, repeated, tag = "12")]
    pub tensors: Vec<Tensor>,
    #[prost(int32, tag = "16")]
    pub sort: i32,
    #[prost(message, repeated, tag = "17")]
    pub entries: Vec<Attribute>,
}

#[derive(Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub tensors: Vec<Tensor>,
}

#[derive(Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw_data: Bytes,
    #[prost(message, optional, tag = "12")]
    pub external_data: Option<ExternalData>,
}

#[derive(Message)]
pub struct ExternalData {
    #[prost(bytes = "bytes", tag = "1")]
    pub location: Bytes,
    #[prost(int64, tag = "2")]
    pub offset: i64,
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

impl Attribute {
    const TUPLE: i32 = 20;
    const LIST: i32 = 21;

    /// A number, a text or a list of them. Anything else is null.
    pub fn plain(&self) -> Value {
        if matches!(self.sort, Self::TUPLE | Self::LIST) {
            return self.entries.iter().map(Self::plain).collect();
        }
        let float = self.float.or(self.floats.first().copied()).map(f64::from);
        let float = float.or(self.double).or(self.doubles.first().copied()).map(Value::from);
        let int = self.int.or(self.ints.first().copied()).map(Value::from);
        int.or(float).unwrap_or_else(|| json!(self.text.as_deref().map(String::from_utf8_lossy)))
    }
}

impl Tensor {
    /// The two formats store tensors alike.
    pub fn in_onnx(&self, name: &str) -> onnx::Tensor {
        const FLOAT64: i32 = 17;
        const DOUBLE: i32 = 11;
        let entries = |data: &ExternalData| {
            [("location", data.location.clone()), ("offset", data.offset.to_string().into())]
                .map(|(key, value)| onnx::Entry { key: key.into(), value })
        };
        onnx::Tensor {
            name: name.to_owned(),
            dims: self.dims.clone(),
            data_type: if self.data_type == FLOAT64 { DOUBLE } else { self.data_type },
            raw_data: self.raw_data.clone(),
            external_data: self.external_data.iter().flat_map(entries).collect(),
            ..Default::default()
        }
    }
}
