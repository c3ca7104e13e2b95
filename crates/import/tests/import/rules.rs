//! Rules that the user declares in a file.

use itertools::Itertools;
use shardwise_graph::{FactorKind, Graph, Operator};
use shardwise_import::{Options, load};

use crate::{assert_refused, path, sized};

fn declaring(model: &str, batch: u64, text: &str) -> Result<Graph, String> {
    let folder = tempfile::tempdir().unwrap();
    let rules = folder.path().join("my.rules");
    std::fs::write(&rules, text).unwrap();
    let options = Options { rules: Some(rules), ..sized(&[("batch", batch)]) };
    load(&path(model), &options).map_err(|error| error.to_string())
}

/// `Rank(Softmax(Mix(x [batch, 4], weight [4, 4])), order [4])`, where only Softmax is known and `order` is a constant.
fn custom(batch: u64, text: &str) -> Result<Graph, String> {
    declaring("../custom-operators.onnx", batch, text)
}

fn operator<'a>(graph: &'a Graph, kind: &str) -> &'a Operator {
    graph.operators.iter().find(|operator| operator.op.kind() == kind).unwrap()
}

fn rule(graph: &Graph, kind: &str) -> String {
    graph.rule(operator(graph, kind)).to_string()
}

#[test]
fn block_sparse_attention_gets_its_shapes_cuts_and_work_from_its_rules() {
    let text = std::fs::read_to_string(path("../../examples/block-sparse.rules")).unwrap();
    let graph = declaring("../../examples/block-sparse.onnx", 8, &text).unwrap();
    let shapes = |kind| graph.types(&operator(&graph, kind).outputs).iter().map(|ty| ty.shape.clone()).collect_vec();
    assert_eq!(shapes("MatmulDDS"), [[8, 16, 16, 4, 4, 16, 16], [8, 16, 16, 16, 4, 16, 16]]);
    assert_eq!(shapes("DSDMatmul"), [[8, 16, 4, 64, 16, 16]]);
    for kind in ["MatmulDDS", "DSDMatmul"] {
        let rule = graph.rule(operator(&graph, kind));
        let cuttable = rule.factors.iter().filter(|factor| factor.kind != FactorKind::Whole);
        let cuttable = cuttable.map(|factor| (factor.name, factor.size)).sorted().collect_vec();
        assert_eq!(cuttable, [("batch", 8), ("heads", 16)]);
        // Each of 1024 positions meets 64 local and 256 global ones, over 64 features.
        assert_eq!(rule.forward_flops(), 2 * 8 * 16 * 1024 * (64 + 256) * 64);
    }
    let error = declaring("../../examples/block-sparse.onnx", 8, "# None yet").unwrap_err();
    assert!(error.ends_with("declare the operator in factor notation with --rules"), "{error}");
}

#[test]
fn batch_parallel_leaves_a_weight_whole_even_when_it_is_as_long_as_the_batch() {
    let graph = custom(4, "Mix: batch-parallel").unwrap();
    let factors = "a=4 batch, b=4 (whole), c=4 (whole), d=4 (whole), e=4 (whole)";
    assert_eq!(rule(&graph, "Mix"), format!("a b, c d -> a e | {factors}"));
    assert!(operator(&graph, "Mix").op.has_rule() && !operator(&graph, "Rank").op.has_rule());
}

#[test]
fn batch_parallel_does_not_guess_at_a_constant_as_long_as_the_batch() {
    assert!(rule(&custom(8, "Rank: batch-parallel").unwrap(), "Rank").starts_with("a b, c -> a d |"));
    assert_refused(custom(4, "Rank: batch-parallel"), "input 1 is a constant of shape [4]");
}

#[test]
fn a_name_may_have_its_domain() {
    for name in ["Mix", "com.acme.Mix", "com.acme::Mix"] {
        let graph =
            custom(8, &format!("\u{feff}# Ours\r\n\r\n# Old\r{name} : m k, k n -> m n  # a matmul\r\n")).unwrap();
        assert_eq!(rule(&graph, "Mix"), "a b, b c -> a c | a=8 m, b=4 k (summed), c=4 n");
    }
}

#[test]
fn a_known_operator_takes_a_declared_rule() {
    assert_eq!(rule(&custom(8, "Softmax: a b -> a b").unwrap(), "Softmax"), "a b -> a b | a=8 a, b=4 b");
}

#[test]
fn errors_give_the_line() {
    let cases = [
        ("Mix m k, k n -> m n", "my.rules:2: write an operator's name, a colon and its rule"),
        ("Mix: batch", "my.rules:2: `batch` is neither `batch-parallel` nor factor notation"),
        ("Mix: (m k -> m", "my.rules:2: a `(` in `(m k` is not closed"),
        ("Mix: batch-parallel\nMix: batch-parallel", "my.rules:3: `Mix` has a rule already"),
        ("Mix: m k, m n -> m n", "my.rules:2 does not fit: input 1 (`m n`) has shape [4, 4]: dimension 0 must be 8"),
        ("Softmax: a -> a", "my.rules:2 does not fit: input 0 (`a`) has shape [8, 4]"),
        ("org.other.Mix: batch-parallel", "my.rules:2 matches no operator; those without a rule are Mix, Rank"),
        ("Sofmax: a -> a\nMix: batch-parallel\nRank: batch-parallel", "no operator; the nearest are Softmax"),
    ];
    for (text, expected) in cases {
        assert_refused(custom(8, &format!("# Ours\n{text}")), expected);
    }
}
