//! Faults that users of other systems met, where the right result is a message.

use crate::{shardwise, shardwise_in};

#[test]
fn a_table_pinned_whole_that_does_not_fit_is_named_with_its_pin_and_the_shortfall() {
    let folder = tempfile::tempdir().unwrap();
    let model = "layers = 1\nhidden = 128\nffn = 128\nheads = 2\nvocab = 4194304\nmlp = 'gelu'\ntied = true";
    std::fs::write(folder.path().join("wide.toml"), model).unwrap();
    let job = "plan wide.toml --cluster h100:4 --dim batch=1 --dim seq=2 --inference --precision fp32 --memory 1GiB";
    let plan = |more: &str| shardwise_in(folder.path(), job.split_whitespace().chain(more.split_whitespace()));
    assert_eq!(plan("").status, 0);
    let outcome = plan("--pin *.embed_tokens.weight=[[1,1]]");
    assert_eq!(outcome.status, 3);
    let facts =
        ["embed_tokens.weight (2.00 GiB)", "*.embed_tokens.weight=[[1, 1]]", "which is 1.0", "GiB over the limit"];
    assert!(facts.iter().all(|words| outcome.error.contains(words)), "{}", outcome.error);
}

#[test]
fn costs_are_shown_with_the_sizes_that_they_are_for() {
    let outcome = shardwise("plan testdata/models/tiny/llama.onnx --cluster h100:2 --dim batch=6 --dim seq=10");
    assert!(outcome.out.contains("batch=6") && outcome.out.contains("seq=10"), "{}", outcome.out);
}
