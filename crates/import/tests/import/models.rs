//! What the graphs of exported models are made of.

use itertools::Itertools;
use shardwise_graph::{
    Graph, Op, Source,
    ops::{Attention, Bags},
};
use shardwise_import::load;

use crate::{TEXT, count, import, json, path, sized, sized_by, trainable};

fn attentions(graph: &Graph) -> Vec<Attention> {
    graph
        .operators
        .iter()
        .filter_map(|it| if let Op::Attention(attention) = it.op { Some(attention) } else { None })
        .collect()
}

#[test]
fn counts_equal_pytorchs() {
    for (name, entry) in json("manifest.json") {
        let graph = load(&path(&name), &sized_by(&entry["flops_at"])).unwrap();
        // These two files lack some of the module: its batch norms are folded, and its pooler is left out.
        let (parameters, flops) = match name.as_str() {
            "tiny/resnet.onnx" => (256, 0),
            "variants/bert-legacy.onnx" => (64 * 64 + 64, 2 * 2 * 64 * 64),
            _ => (0, 0),
        };
        // PyTorch's counter has no formula for the grouped product, so that model is counted in its other form.
        let entry = if name.contains("moe-grouped") { json("manifest.json")["tiny/moe.onnx"].clone() } else { entry };
        assert_eq!(entry["parameters"], graph.parameters() + parameters, "{name}");
        assert_eq!(entry["forward_flops"], graph.forward_flops() as u64 + flops, "{name}");
        assert!(graph.operators.iter().all(|operator| operator.op.has_rule()), "{name}");
        assert!(graph.operators.iter().map(|operator| &operator.name).all_unique(), "{name}");
    }
}

#[test]
fn decomposed_operators_are_recognised() {
    let llama = [("Attention", 2), ("RotaryEmbedding", 4), ("RMSNormalization", 5), ("Silu", 2), ("Softmax", 0)];
    let gpt2 = [("Attention", 2), ("GeluTanh", 2), ("Where", 1)];
    let cases: [(&str, &[(&str, usize)]); 15] = [
        ("tiny/moe", &[("Experts", 2), ("GroupedMatMul", 0)]),
        ("variants/moe-grouped", &[("Experts", 2), ("TopK", 2), ("Range", 0), ("CumSum", 0)]),
        ("cases/experts-forms", &[("Experts", 3), ("GroupedMatMul", 1), ("TopK", 1), ("Gather", 1)]),
        ("cases/experts-near-misses", &[("Experts", 0), ("GroupedMatMul", 4), ("TopK", 2)]),
        ("tiny/llama", &llama),
        ("variants/llama-opset23", &llama),
        ("variants/llama-unoptimised", &llama),
        ("tiny/gpt2", &gpt2),
        ("variants/gpt2-legacy", &gpt2),
        ("variants/bert-legacy", &[("Attention", 2), ("Gelu", 2)]),
        ("cases/attention-softcap", &[("Attention", 1), ("Tanh", 0), ("Expand", 0)]),
        ("cases/attention-flat", &[("Attention", 1), ("Transpose", 0)]),
        ("cases/attention-einsum", &[("Attention", 1)]),
        ("cases/rotary", &[("RotaryEmbedding", 2), ("Concat", 0), ("Slice", 0)]),
        ("cases/inner-values-used", &[("Attention", 0), ("RMSNormalization", 0), ("Silu", 0)]),
    ];
    for (name, kinds) in cases {
        let graph = import(&format!("{name}.onnx"), if name.contains("experts") { &TEXT[..1] } else { &TEXT });
        kinds.iter().for_each(|&(kind, expected)| assert_eq!(count(&graph, kind), expected, "{name} {kind}"));
    }
    let norms = import("cases/norms.onnx", &TEXT[..1]);
    let kinds = norms.operators.iter().map(|operator| operator.op.kind()).collect_vec();
    assert_eq!(kinds, ["LayerNormalization", "Add", "RMSNormalization", "GroupNormalization"]);
}

#[test]
fn the_8b_llama_has_its_sizes_and_shares_kv_heads() {
    for (batch, seq) in [(1, 1), (1, 4096), (4096, 1 << 17)] {
        let graph = load(&path("../../examples/llama-3-8b.onnx"), &sized(&[("batch", batch), ("seq", seq)])).unwrap();
        assert_eq!(graph.parameters(), 8_030_261_248);
        let attention = graph.operators.iter().filter(|operator| operator.op.kind() == "Attention");
        let keys = attention.map(|operator| graph.tensors[operator.inputs[1]].ty.shape.clone()).collect_vec();
        assert_eq!(keys, vec![[batch, 8, seq, 128]; 32]);
        assert_eq!((count(&graph, "RotaryEmbedding"), count(&graph, "RMSNormalization")), (64, 65));
    }
}

#[test]
fn only_decoders_have_causal_masks() {
    for (name, is_causal) in [("tiny/llama", true), ("variants/gpt2-legacy", true), ("tiny/bert", false)] {
        for seq in [5, 100] {
            let graph = import(&format!("{name}.onnx"), &[("batch", 2), ("seq", seq)]);
            assert_eq!(attentions(&graph).iter().map(|it| it.masks_are_causal).collect_vec(), [is_causal; 2], "{name}");
        }
    }
}

#[test]
fn parameters_and_operators_have_the_modules_names() {
    for (name, node, module) in [
        ("tiny/llama.onnx", "node_linear", "model.layers.0.self_attn.q_proj"),
        (
            "variants/bert-legacy.onnx",
            "/model/encoder/layer.1/output/dense/MatMul",
            "model.encoder.layer.1.output.dense",
        ),
    ] {
        let graph = import(name, &TEXT);
        let operator = graph.operators.iter().find(|operator| operator.name == node).unwrap();
        assert_eq!(operator.scope, module);
        assert_eq!(graph.tensors[operator.inputs[1]].name, format!("{module}.weight"));
    }
}

#[test]
fn a_convolution_keeps_its_module_when_a_batch_norm_is_folded_into_it() {
    let graph = import("tiny/resnet.onnx", &TEXT[..1]);
    let scopes = graph.operators.iter().filter(|operator| operator.op.kind() == "Conv").map(|operator| &operator.scope);
    assert_eq!(scopes.filter(|scope| scope.ends_with(".convolution")).count(), 9);
}

#[test]
fn statistics_and_tables_are_not_parameters() {
    let segmenter = import("cases/segmenter.onnx", &TEXT[..1]);
    assert_eq!(trainable(&segmenter), ["down.weight", "bn.weight", "bn.bias", "up.weight"]);
    assert_eq!(trainable(&import("cases/standard-attention.onnx", &TEXT)), ["norm.weight"]);
}

#[test]
fn equal_weights_are_not_tied() {
    assert_eq!(trainable(&import("cases/equal-weights.onnx", &TEXT[..1])), ["first.weight", "second.weight"]);
}

#[test]
fn weights_are_loaded_only_on_request() {
    let graph = import("tiny/llama.onnx", &TEXT);
    assert!(graph.tensors.iter().all(|tensor| tensor.source == Source::Constant || tensor.values.is_none()));
}

#[test]
fn bags_of_one_size_need_no_offsets() {
    for batch in [2, 65_536] {
        let graph = import("variants/dlrm-embeddingbag.onnx", &[("batch", batch)]);
        let is_fixed = |op: &Op| matches!(op, Op::EmbeddingBag(bag) if bag.bags == Bags::Fixed);
        assert_eq!(graph.operators.iter().filter(|operator| is_fixed(&operator.op)).count(), 6);
    }
}

#[test]
fn data_dependent_sizes_take_their_bounds() {
    let graph = import("variants/moe-grouped.onnx", &[("s72", 2), ("s43", 2), ("s53", 7)]);
    assert_eq!(graph.tensors[graph.outputs[0]].ty.shape, [2, 7, 256]);
    assert_eq!(graph.parameters(), 156_480);
}

#[test]
fn batch_and_seq_bind_the_sizes_that_the_exporter_numbered() {
    for dims in [&[("batch", 2), ("seq", 7)][..], &[("batch", 2), ("s43", 2), ("s53", 7)]] {
        let graph = import("variants/moe-grouped.onnx", dims);
        assert_eq!(graph.tensors[graph.outputs[0]].ty.shape, [2, 7, 256]);
    }
}

#[test]
fn an_unknown_operator_takes_its_declared_type() {
    let graph = import("cases/opaque-custom.onnx", &[("batch", 3), ("x.1", 4), ("extra", 1)]);
    let operator = graph.operators.iter().exactly_one().unwrap();
    assert_eq!((operator.op.kind(), operator.op.has_rule()), ("Mystery", false));
    let shapes = graph.tensors.iter().map(|tensor| &tensor.ty.shape[..]).collect_vec();
    assert_eq!(shapes, [&[3, 4][..], &[7], &[3, 7]]);
}
