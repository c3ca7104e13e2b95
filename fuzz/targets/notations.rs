#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use shardwise::{Cluster, Cuts, DType, Imbalance, Mesh, Pin, Recipe, op::Input};
use shardwise_layout::Shape;

/// What is read is printed so that it reads the same again.
fn survives_printing<T: FromStr + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    survives_printing::<Cuts>(text);
    survives_printing::<DType>(text);
    survives_printing::<Imbalance>(text);
    survives_printing::<Mesh>(text);
    survives_printing::<Recipe>(text);
    let mesh = Mesh::new([2, 3, 4]).unwrap();
    if let Some((shape, layout)) = Shape::parse(text, &mesh) {
        assert!(Shape::parse(&shape.notation(&layout), &mesh).is_some());
    }
    let _ = (text.parse::<Pin>(), text.parse::<Input>(), shardwise::parse_bytes(text));
    // With a separator it would name a file.
    if !text.contains(std::path::is_separator) {
        let _ = Cluster::load_all(text);
    }
});
