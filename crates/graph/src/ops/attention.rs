//! Scaled dot-product attention, priced as flash attention, and rotary position embedding.

use serde::Serialize;

use super::check::{self, ensure, exactly, one, up_to};
use super::{Dropout, Family, Inferred};
use crate::FactorKind::{Parallel, Whole};
use crate::builder::{broadcast, factors_of, nested, replaced};
use crate::{DType, Kept, Product, Rule, TensorType};

/// Inputs: `q [.., heads, queries, d]`, `k [.., kv_heads, keys, d]`, `v [.., kv_heads, keys, dv]`, then any number of
/// float biases (added) and boolean masks (true attends) that broadcast to the scores `[.., heads, queries, keys]`.
/// Gives `[.., heads, queries, dv]`. Neighbouring heads share a KV head. With rank 3 the first dimension is the batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Attention {
    /// Multiplies `q k^T`.
    pub scale: f64,
    /// Query `i` attends to the keys up to `i + past`.
    pub causal: bool,
    /// How many keys come before the first query's own, as they do with a cache.
    pub past: u64,
    /// Scaled scores become `softcap * tanh(score / softcap)`, before biases and masks.
    pub softcap: Option<f64>,
    /// A query that attends to no key gives zeros, where a plain softmax gives NaN.
    pub zero_masked_rows: bool,
    /// The masks hide every key after a query's own. That changes no result, but it is priced like `causal`.
    pub masks_are_causal: bool,
    /// Drops weights after the softmax, as it would a tensor shaped like the scores. The backward pass draws again.
    pub dropout: Option<Dropout>,
}

/// Inputs: `x [.., d]`, `cos`, `sin`. Gives `x * cos + turned(x) * sin` on the first `rotated` features, where `turned`
/// makes each pair `(a, b)` into `(-b, a)`; the other features pass through. The last dimension of `cos` and `sin` has
/// an entry for each pair or for each rotated feature, and their other dimensions broadcast to those of `x`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rotary {
    pub rotated: u64,
    /// Pairs are neighbours. Otherwise feature `i` is paired with `i + rotated / 2`.
    pub interleaved: bool,
}

impl Family for Attention {
    fn kind(&self) -> &'static str {
        "Attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [q, k, v] = up_to(inputs, usize::MAX)?;
        check::floats(&[q, k, v])?;
        check::rank("the query", q, 3..=usize::MAX)?;
        let (batch, last) = (q.shape.len() - 3, q.shape.len() - 1);
        let (heads, kv_heads, keys) = (q.shape[batch], check::size_at(k, batch)?, check::size_at(k, batch + 1)?);
        let value_size = check::size_at(v, last)?;
        check::shaped("the key", k, &[&q.shape[..batch], &[kv_heads, keys, q.shape[last]]].concat())?;
        check::shaped("the value", v, &replaced(&k.shape, last, value_size))?;
        ensure!(heads.is_multiple_of(kv_heads), "{heads} heads cannot share {kv_heads} KV heads evenly");
        for bias in &inputs[3..] {
            ensure!(bias.dtype.is_float() || bias.dtype == DType::Bool, "a mask must be floats or booleans");
            check::broadcasts_to("a mask", bias, &replaced(&q.shape, last, keys))?;
        }
        one(q.dtype, replaced(&q.shape, last, value_size))
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (q, v) = (&inputs[0].shape, &inputs[2].shape);
        let at = q.len() - 3;
        let batch = rule.dimensions("batch", &q[..at], Parallel);
        let kv_heads = rule.dimension(if at == 0 { "batch" } else { "heads" }, v[at], Parallel);
        let group = rule.dimension("heads per KV head", q[at].checked_div(v[at]).unwrap_or(1), Parallel);
        let queries = rule.dimension("queries", q[at + 1], Parallel);
        let keys = rule.dimension("keys", v[at + 1], Whole);
        let key_size = rule.dimension("head size", q[at + 2], Whole);
        let value_size = rule.dimension("head size", v[at + 2], Whole);
        let is_triangle = self.masks_are_causal || (self.causal && self.past == 0 && q[at + 1] <= v[at + 1]);
        let triangle = queries.first().copied().filter(|_| is_triangle);
        let rows = [&batch[..], &[nested(&kv_heads, &group), queries]].concat();
        let entries = [batch, vec![kv_heads, keys.clone()]].concat();
        let with = |outer: &[_], last| [outer, std::slice::from_ref(last)].concat();
        let scores = with(&rows, &keys);

        rule.input(&with(&rows, &key_size));
        rule.input(&with(&entries, &key_size));
        rule.input(&with(&entries, &value_size));
        for bias in &inputs[3..] {
            rule.input(&broadcast(&bias.shape, &scores));
        }
        rule.output(&with(&rows, &value_size));

        // Backward: the scores again and the gradients of q and k; then those of v and of the probabilities.
        let all = Vec::from_iter(0..inputs.len());
        let of_scores = [&all[..2], &all[3..]].concat();
        let products = [(&key_size, vec![all.clone(), vec![0], vec![1]]), (&value_size, vec![vec![2], of_scores])];
        for (size, again_for) in products {
            rule.products.push(Product { factors: factors_of(&with(&scores, size)), again_for, triangle });
        }
        all.iter().for_each(|&input| rule.keep(Kept::Input(input), &all));
        rule.keep(Kept::Output(0), &all);
        rule.keep_extra(&rows, DType::F32, &all);
        rule.scores = factors_of(&scores);
    }
}

impl Family for Rotary {
    fn kind(&self) -> &'static str {
        "RotaryEmbedding"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [x, cos, sin] = exactly(inputs)?;
        check::floats(inputs)?;
        inputs.iter().try_for_each(|input| check::rank("an input", input, 1..=usize::MAX))?;
        let (last, rotated, angles) = (x.shape.len() - 1, self.rotated, cos.shape[cos.shape.len() - 1]);
        ensure!(
            rotated.is_multiple_of(2) && rotated <= x.shape[last],
            "cannot rotate {rotated} features of {:?}",
            x.shape
        );
        ensure!(angles == rotated || angles == rotated / 2, "it has {angles} angles for {rotated} rotated features");
        check::broadcasts_to("the cosine", cos, &replaced(&x.shape, last, angles))?;
        check::shaped("the sine", sin, &cos.shape)?;
        Ok(vec![x.clone()])
    }

    fn rule(&self, rule: &mut Rule, inputs: &[&TensorType], _: &[&TensorType]) {
        let (last, angles) = (inputs[0].shape.len() - 1, &inputs[1].shape);
        let x = rule.parallel_except(&inputs[0].shape, &[last], "head size", Whole);
        let table = replaced(&x, last, rule.dimension("angles", angles[angles.len() - 1], Whole));
        rule.input(&x);
        rule.output(&x);
        rule.keep(Kept::Input(0), &[1, 2]);
        for input in [1, 2] {
            rule.input(&broadcast(angles, &table));
            rule.keep(Kept::Input(input), &[0]);
        }
    }
}
