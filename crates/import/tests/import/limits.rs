//! What is past a limit is refused, before it takes time or memory.

use std::io::{Cursor, Write};

use shardwise_graph::Graph;
use shardwise_import::Options;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::wire::{attribute, call, field, input, integers, model, names, node};
use crate::{assert_refused, count, load_bytes};

fn read(file: Vec<u8>) -> Result<Graph, String> {
    load_bytes("model.onnx", file, &Options::default())
}

#[test]
fn counts_and_sizes() {
    let relu = |shape: &[i64]| model(&[input("x", shape), node("Relu", "x", "y", &[])]);
    assert!(read(relu(&[1; 64])).is_ok());
    assert_refused(read(relu(&[1; 65])), "65 dimensions, and the limit is 64");
    assert_refused(read(relu(&[1 << 40, 1 << 40])), "too large");
    assert_refused(read(relu(&[1 << 29, 1 << 29])), "the limit is 2^58");
    assert_refused(read(model(&[field(1, "").repeat(1_000_001)])), "the limit of 1000000 operators");
    let wide = model(&[input("x", &[2]), node("Concat", &"x ".repeat(20_000), "y", &[])]);
    assert_refused(read(wide), "20000 inputs or outputs, and the limit is 16384");
}

#[test]
fn nesting() {
    let branch = |graph, _| node("If", "x", "y", &[field(5, [field(1, "then_branch"), field(6, graph)].concat())]);
    assert_refused(read(model(&[(0..1000).fold(Vec::new(), branch)])), "subgraphs nest deeper");

    let itself = field(25, [field(1, "F"), names(4, "x"), names(5, "y"), field(7, call("F", "x", "y", &[]))].concat());
    let message = read([model(&[input("x", &[2]), node("F", "x", "y", &[])]), itself].concat()).unwrap_err();
    assert!(message.ends_with("nest deeper than the limit of 48") && message.len() < 400, "{message}");
}

#[test]
fn constants_that_would_take_long_to_work_out_stay_operators() {
    let with_constant = |shape: &[i64], last: Vec<u8>| {
        let ones = [integers("shape", &[shape.len() as i64], shape), node("ConstantOfShape", "shape", "c", &[])];
        read(model(&[ones.concat(), last])).unwrap()
    };
    assert_eq!(count(&with_constant(&[1 << 20, 1 << 20], node("Neg", "c", "y", &[])), "Neg"), 1);
    let window = [attribute("kernel_shape", &[1 << 30]), attribute("pads", &[1 << 29, 1 << 29])];
    assert_eq!(count(&with_constant(&[1, 1, 1], node("MaxPool", "c", "y", &window)), "MaxPool"), 1);
    let equation = field(5, [field(1, "equation"), field(4, "a,b,c,d,e->")].concat());
    assert_eq!(count(&with_constant(&[1000], node("Einsum", "c c c c c", "y", &[equation])), "Einsum"), 1);
}

#[test]
fn an_archive_that_expands_hugely() {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("m/models/model.json", SimpleFileOptions::default()).unwrap();
    zip.write_all(&[b' '; 1 << 16]).unwrap();
    let mut file = zip.finish().unwrap().into_inner();
    let size = file.windows(4).position(|mark| mark == b"PK\x01\x02").unwrap() + 24;
    for (declared, message) in [(1u32 << 30, "expands to 1073741824 bytes"), (10, "")] {
        file[size..][..4].copy_from_slice(&declared.to_le_bytes());
        let refusal = load_bytes("model.pt2", &file, &Options::default()).unwrap_err();
        assert!(refusal.contains(message) && !refusal.contains("65536"), "{refusal}");
    }
}
