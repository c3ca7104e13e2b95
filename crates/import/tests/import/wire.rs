//! ONNX files written field by field, for those that no exporter would write.

use prost::encoding::encode_varint;

pub fn field(number: u64, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number << 3 | 2, &mut bytes);
    encode_varint(payload.as_ref().len() as u64, &mut bytes);
    [&bytes, payload.as_ref()].concat()
}

pub fn number(number: u64, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number << 3, &mut bytes);
    encode_varint(value as u64, &mut bytes);
    bytes
}

fn numbers(field: u64, values: &[i64]) -> Vec<u8> {
    values.iter().flat_map(|&value| number(field, value)).collect()
}

pub fn names(number: u64, names: &str) -> Vec<u8> {
    names.split_whitespace().flat_map(|name| field(number, name)).collect()
}

/// Read either as one integer or as a list.
pub fn attribute(name: &str, values: &[i64]) -> Vec<u8> {
    field(5, [field(1, name), numbers(3, values), numbers(8, values)].concat())
}

/// A node's own bytes. It is field 1 of a graph, and field 7 of a function.
pub fn call(kind: &str, inputs: &str, outputs: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    [names(1, inputs), names(2, outputs), field(4, kind), attributes.concat()].concat()
}

pub fn node(kind: &str, inputs: &str, outputs: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    field(1, call(kind, inputs, outputs, attributes))
}

pub fn input(name: &str, shape: &[i64]) -> Vec<u8> {
    let shape: Vec<_> = shape.iter().flat_map(|&size| field(1, number(1, size))).collect();
    field(11, [field(1, name), field(2, field(1, [number(1, 1), field(2, shape)].concat()))].concat())
}

pub fn integers(name: &str, shape: &[i64], values: &[i64]) -> Vec<u8> {
    field(5, [numbers(1, shape), number(2, 7), numbers(7, values), field(8, name)].concat())
}

/// With the output `y`.
pub fn model(parts: &[Vec<u8>]) -> Vec<u8> {
    [field(7, [parts.concat(), field(12, field(1, "y"))].concat()), field(8, number(2, 18))].concat()
}
