//! The appended loss, and frozen parameters.

use itertools::Itertools;
use shardwise_graph::{Graph, Source};
use shardwise_import::{ImportError, Loss, Options, load};

use crate::{
    TEXT, assert_refused, json,
    numbers::{numbers, run},
    path, sized, trainable,
};

fn with_loss(name: &str, dims: &[(&str, u64)]) -> Result<Graph, ImportError> {
    load(&path(name), &Options { loss: Some(Loss::CrossEntropy), weights: true, ..sized(dims) })
}

#[test]
fn the_loss_is_the_mean_over_labels_that_are_not_ignored() {
    let case = &json("expected.json")["tiny/llama.onnx"];
    let labels = [3.0, -100.0, 255.0, 0.0, 17.0, 9.0, 9.0, 1.0, -100.0, -100.0];
    let logits = numbers(&case["outputs"].as_object().unwrap().values().exactly_one().ok().unwrap().clone());
    let counted = logits.chunks(256).zip(labels).filter(|&(_, label)| label >= 0.0);
    let sum: f64 =
        counted.map(|(row, label)| row.iter().map(|x| x.exp()).sum::<f64>().ln() - row[label as usize]).sum();

    let graph = with_loss("tiny/llama.onnx", &TEXT).unwrap();
    let outputs = run(&graph, |name| if name == "labels" { labels.to_vec() } else { numbers(&case["inputs"][name]) });
    assert!((outputs.concat().into_iter().exactly_one().unwrap() - sum / 7.0).abs() < 1e-4);
    let size_names = vec![Some("batch".to_owned()), Some("seq".to_owned())];
    assert_eq!(
        graph.tensors.iter().find(|tensor| tensor.name == "labels").unwrap().source,
        Source::Input { size_names }
    );
}

#[test]
fn an_images_classes_are_its_channels() {
    let graph = with_loss("cases/segmenter.onnx", &TEXT[..1]).unwrap();
    assert_eq!(graph.tensors.iter().find(|tensor| tensor.name == "labels").unwrap().ty.shape, [2, 8, 8]);
}

#[test]
fn a_loss_needs_logits() {
    assert_refused(with_loss("cases/own-loss.onnx", &TEXT), "already ends in a loss");
    assert_refused(with_loss("tiny/dlrm.onnx", &TEXT[..1]), "at least two classes");
}

fn frozen(name: &str, freeze: &[&str], trainable: &[&str]) -> Result<Graph, ImportError> {
    let [freeze, trainable] = [freeze, trainable].map(|globs| globs.iter().map(|&glob| glob.to_owned()).collect());
    load(&path(name), &Options { freeze, trainable, ..sized(&TEXT) })
}

#[test]
fn globs_choose_what_is_trained() {
    let llama = |freeze, train| trainable(&frozen("tiny/llama.onnx", freeze, train).unwrap()).iter().sorted().join(" ");
    assert_eq!(llama(&["model.layers.*"], &[]), "lm_head.weight model.embed_tokens.weight model.norm.weight");
    assert_eq!(llama(&[], &["*.1.*q_proj*"]), "model.layers.1.self_attn.q_proj.weight");
    assert_eq!(llama(&["model.*"], &["*.norm.*"]), "lm_head.weight model.norm.weight");
    assert_refused(frozen("tiny/llama.onnx", &["embed_tokens"], &[]), "nearest are model.embed_tokens.weight,");
    assert_refused(frozen("tiny/llama.onnx", &[], &["[a"]), "--trainable '[a'");
}

#[test]
fn a_tied_weight_answers_to_both_names() {
    for (name, glob) in ["tiny/gpt2.onnx", "variants/gpt2-legacy.onnx"].iter().cartesian_product(["*wte*", "*lm_head*"])
    {
        assert_eq!(trainable(&frozen(name, &[], &[glob]).unwrap()).len(), 1);
    }
}
