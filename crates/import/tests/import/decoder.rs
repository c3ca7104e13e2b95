//! Decoder descriptions.

use shardwise_graph::Graph;
use shardwise_import::Options;

use crate::{TEXT, assert_refused, json, load_bytes, sized, trainable};

const LLAMA: &str = "layers = 2\nhidden = 64\nffn = 128\nheads = 4\nkv_heads = 2\nvocab = 256\nmlp = \"swiglu\"\n";
const GPT2: &str = "layers = 2\nhidden = 64\nffn = 256\nheads = 4\nvocab = 256\nmlp = \"gelu\"\ntied = true\n";

fn describe(text: &str) -> Result<Graph, String> {
    load_bytes("model.toml", text, &sized(&[("batch", 2), ("seq", 128)]))
}

#[test]
fn counts_equal_those_of_pytorchs_models() {
    for (text, name) in [(LLAMA, "tiny/llama.onnx"), (GPT2, "tiny/gpt2.onnx")] {
        let (graph, entry) = (describe(text).unwrap(), &json("manifest.json")[name]);
        assert_eq!(entry["parameters"], graph.parameters());
        assert_eq!(entry["forward_flops"], graph.forward_flops() as u64);
    }
}

#[test]
fn parameters_have_llamas_names() {
    let (described, exported) = (describe(LLAMA).unwrap(), crate::import("tiny/llama.onnx", &TEXT));
    let [mut described, mut exported] = [&described, &exported].map(trainable);
    described.sort_unstable();
    exported.sort_unstable();
    assert_eq!(described, exported);
}

#[test]
fn it_ends_in_its_loss_except_for_inference() {
    for (inference, shape) in [(false, &[][..]), (true, &[2, 5, 256])] {
        let graph = load_bytes("model.toml", LLAMA, &Options { inference, ..sized(&TEXT) }).unwrap();
        assert_eq!(graph.tensors[graph.outputs[0]].ty.shape, shape);
    }
}

#[test]
fn text_from_other_editors_is_read() {
    let text = format!("\u{feff}{}", LLAMA.replace('\n', "\r\n").replace("swiglu", "SwiGLU"));
    assert_eq!(load_bytes("MODEL.TOML", text, &sized(&TEXT)).unwrap().parameters(), 106_816);
}

#[test]
fn mistakes_are_named() {
    for (right, wrong, message) in [
        ("ffn", "fnn", "): unknown field `fnn`"),
        ("vocab = 256", "", "missing field `vocab`"),
        ("layers = 2", "layers = 0", "`layers` is 0"),
        ("layers = 2", "layers = -2", "line 1 (`layers = -2`)"),
        ("layers = 2", "layers = 1000000000", "at most 10000"),
        ("layers = 2", &format!("layers = {}", "[".repeat(100_000)), "recursion"),
        ("vocab = 256", "vocab = 100000000000000", "the limit is 2^50"),
        ("hidden = 64", "hidden = 66", "multiple of `heads`"),
        ("hidden = 64", "hidden = 60", "even head size"),
        ("kv_heads = 2", "kv_heads = 3", "multiple of `kv_heads`"),
        ("swiglu", "relu", "\"gelu\" or \"swiglu\""),
        ("vocab = 256", "vocab = 9000000000000000000", "too large"),
    ] {
        assert_refused(describe(&LLAMA.replace(right, wrong)), message);
    }
    assert_refused(load_bytes("model.toml", LLAMA, &sized(&TEXT[..1])), "add --dim seq=N");
}
