//! Rules are well formed, and what they claim of the arithmetic is true.

use itertools::{Itertools, chain, izip};
use shardwise_graph::{Combine, FactorKind, Kept, Traffic, Values};

use crate::example::{Example, floats};
use crate::table::examples;

#[test]
fn factors_describe_the_operands() {
    for Example { op, rule, input_types, output_types, .. } in examples() {
        let operands = chain(&rule.inputs, &rule.outputs).collect_vec();
        for (operand, ty) in operands.iter().zip_eq(chain(&input_types, &output_types)) {
            let sizes =
                operand.dimensions.iter().map(|factors| factors.iter().map(|&f| rule.factors[f].size).product::<u64>());
            assert_eq!(sizes.collect_vec(), ty.shape, "{op:?}: {rule}");
            assert!(operand.factors().all_unique(), "{op:?}: {rule}");
        }
        for (id, factor) in rule.factors.iter().enumerate() {
            let in_outputs = rule.outputs.iter().filter(|output| output.factors().contains(&id)).count();
            let is_sound = match factor.kind {
                FactorKind::Parallel | FactorKind::Windowed => in_outputs == rule.outputs.len(),
                FactorKind::Summed | FactorKind::LookedUp => in_outputs == 0,
                FactorKind::Normalised => match rule.statistics.forward[..] {
                    [] => false,
                    [Combine::Join] => true,
                    _ => !rule.statistics.factors.contains(&id),
                },
                FactorKind::Routed => false,
                FactorKind::Whole => true,
            };
            let uses = operands.iter().filter(|operand| operand.factors().contains(&id)).count();
            let is_used = uses >= if rule.traffic == Traffic::View { 2 } else { 1 };
            let only_counts_work = factor.kind == FactorKind::Whole && rule.routing.is_some();
            assert!(is_sound && (is_used || only_counts_work), "{op:?}: {rule}");
        }
    }
}

#[test]
fn linear_operators_pass_sums_through() {
    for example in examples().iter().filter(|example| example.rule.linear) {
        let part = |values: &Values, first: bool| match values {
            Values::Float(array) => Values::Float(array.mapv(|x| if first { x.sin() } else { x - x.sin() })),
            Values::Int(array) => Values::Int(array.mapv(|x| if first { x / 3 } else { x - x / 3 })),
        };
        let [a, b] =
            [true, false].map(|first| example.forward(&example.inputs.iter().map(|x| part(x, first)).collect_vec()));
        for (a, b, whole) in izip!(a, b, &example.outputs) {
            example.assert_close("a sum of parts", &(floats(&a) + floats(&b)), &floats(whole), 1e-12);
        }
    }
}

/// Kernels recompute by-products from the inputs, so rules that keep one cannot be checked in this way.
#[test]
fn gradients_read_only_what_is_kept() {
    let has_extra = |example: &Example| example.rule.keeps.iter().any(|keep| matches!(keep.what, Kept::Extra { .. }));
    for example in examples().iter().filter(|example| !has_extra(example)) {
        for (input, expected) in example.gradients().iter().enumerate() {
            let is_kept =
                |what| example.rule.keeps.iter().any(|keep| keep.what == what && keep.for_inputs.contains(&input));
            let forgotten = |tensors: &[Values], kept: fn(usize) -> Kept| {
                let forget = |(index, values): (usize, &Values)| match values {
                    _ if is_kept(kept(index)) => values.clone(),
                    Values::Float(array) => Values::Float(array.mapv(|_| f64::NAN)),
                    Values::Int(array) => Values::Int(array.mapv(|_| 0)),
                };
                tensors.iter().enumerate().map(forget).collect_vec()
            };
            let (inputs, outputs) =
                (forgotten(&example.inputs, Kept::Input), forgotten(&example.outputs, Kept::Output));
            let wanted = (0..inputs.len()).map(|other| other == input).collect_vec();
            assert_eq!(
                &example.backward(&inputs, &outputs, &wanted)[input],
                expected,
                "{:?}, input {input}",
                example.op
            );
        }
    }
}
