//! A decoder-only transformer from its sizes.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use shardwise_graph::{
    DType, Op, Source, TensorId, TensorType,
    ops::{Attention, Binary, Gather, LayerNorm, MatMul, Range, RmsNorm, Rotary, Unary},
};

use crate::{
    builder::Builder,
    error::{Result, ensure, error},
    sizes::{self, Needed},
};

const EPSILON: f64 = 1e-5;
const ROTARY_BASE: f64 = 10_000.0;
const MOST_LAYERS: u64 = 10_000;
const LOOKUP: Gather = Gather { dimension: 0, batch_dimensions: 0 };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    layers: u64,
    hidden: u64,
    ffn: u64,
    heads: u64,
    kv_heads: Option<u64>,
    vocab: u64,
    mlp: Mlp,
    #[serde(default)]
    tied: bool,
}

/// Also picks the rest of the architecture: GPT's for `Gelu`, and Llama's for `Swiglu`.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(try_from = "String")]
enum Mlp {
    Gelu,
    Swiglu,
}

impl TryFrom<String> for Mlp {
    type Error = String;

    fn try_from(name: String) -> std::result::Result<Self, String> {
        match name.to_lowercase().as_str() {
            "gelu" => Ok(Self::Gelu),
            "swiglu" => Ok(Self::Swiglu),
            _ => Err(format!("`mlp` must be \"gelu\" or \"swiglu\", not \"{name}\"")),
        }
    }
}

impl Description {
    fn kv_heads(&self) -> u64 {
        self.kv_heads.unwrap_or(self.heads)
    }

    fn head_size(&self) -> u64 {
        self.hidden / self.heads
    }

    fn check(&self) -> Result<()> {
        let (&Self { layers, hidden, ffn, heads, vocab, .. }, kv_heads) = (self, self.kv_heads());
        let keys = ["layers", "hidden", "ffn", "heads", "kv_heads", "vocab"];
        for (key, size) in keys.into_iter().zip([layers, hidden, ffn, heads, kv_heads, vocab]) {
            ensure!(size > 0, "`{key}` is 0; give it a positive value");
        }
        ensure!(layers <= MOST_LAYERS, "`layers` is {layers}; it may be at most {MOST_LAYERS}");
        ensure!(hidden.is_multiple_of(heads), "`hidden` ({hidden}) must be a multiple of `heads` ({heads})");
        ensure!(heads.is_multiple_of(kv_heads), "`heads` ({heads}) must be a multiple of `kv_heads` ({kv_heads})");
        ensure!(
            self.mlp == Mlp::Gelu || self.head_size().is_multiple_of(2),
            "`hidden` / `heads` is {}, but rotary embedding needs an even head size",
            self.head_size()
        );
        Ok(())
    }
}

pub(crate) fn input() -> sizes::DeclaredInput {
    sizes::DeclaredInput { name: "input_ids".to_owned(), sizes: vec![Some("batch".to_owned()), Some("seq".to_owned())] }
}

/// The model up to its logits.
pub(crate) fn read(path: &Path, dims: &BTreeMap<String, u64>) -> Result<Builder> {
    let text = shardwise_text::read(path).map_err(|cause| cause.to_string());
    let description: Description = text.and_then(|text| shardwise_text::from_toml(&text)).map_err(|cause| {
        error!(
            "{cause}; a decoder description has `layers`, `hidden`, `ffn`, `heads`, `vocab` and `mlp`, and may have \
             `kv_heads` and `tied`"
        )
    })?;
    description.check()?;
    let needed = [("batch", "sequences in the global batch"), ("seq", "tokens in a sequence")];
    sizes::check(dims, &needed.map(|(name, place)| Needed { name: name.to_owned(), place: place.to_owned() }))?;
    let mut decoder = Decoder { builder: Builder::default(), sizes: &description, angles: None };
    decoder.model(dims["batch"], dims["seq"])?;
    Ok(decoder.builder)
}

struct Decoder<'a> {
    builder: Builder,
    sizes: &'a Description,
    /// The cosines and sines of the rotary embedding.
    angles: Option<[TensorId; 2]>,
}

impl Decoder<'_> {
    fn model(&mut self, batch: u64, seq: u64) -> Result<()> {
        let &Description { layers, hidden, vocab, mlp, tied, .. } = self.sizes;
        let sizes::DeclaredInput { name, sizes: size_names } = input();
        let ids = TensorType::new(DType::I64, [batch, seq]);
        let ids = self.builder.source(&name, ids, Source::Input { size_names })?;
        let table = self.parameter("model.embed_tokens", "weight", &[vocab, hidden])?;
        let mut x = self.op("model.embed_tokens", "lookup", LOOKUP, &[table, ids])?;
        match mlp {
            Mlp::Gelu => {
                let positions = self.parameter("model.embed_positions", "weight", &[seq, hidden])?;
                x = self.op("model.embed_positions", "add", Binary::Add, &[x, positions])?;
            }
            Mlp::Swiglu => self.angles = Some(self.rotary_angles("model.rotary_emb", seq)?),
        }
        for layer in 0..layers {
            x = self.layer(&format!("model.layers.{layer}"), x)?;
        }
        let x = self.norm("model.norm", x)?;
        let head = if tied { table } else { self.parameter("lm_head", "weight", &[vocab, hidden])? };
        let logits = self.project("lm_head", x, head)?;
        self.builder.add_output("logits", logits);
        Ok(())
    }

    fn layer(&mut self, scope: &str, x: TensorId) -> Result<TensorId> {
        let normed = self.norm(&format!("{scope}.input_layernorm"), x)?;
        let attended = self.attention(&format!("{scope}.self_attn"), normed)?;
        let x = self.op(scope, "attention_residual", Binary::Add, &[x, attended])?;
        let normed = self.norm(&format!("{scope}.post_attention_layernorm"), x)?;
        let mixed = self.mlp(&format!("{scope}.mlp"), normed)?;
        self.op(scope, "mlp_residual", Binary::Add, &[x, mixed])
    }

    fn attention(&mut self, scope: &str, x: TensorId) -> Result<TensorId> {
        let (head_size, kv_heads) = (self.sizes.head_size(), self.sizes.kv_heads());
        let mut operands = Vec::new();
        for (name, heads) in [("q", self.sizes.heads), ("k", kv_heads), ("v", kv_heads)] {
            let projected = self.linear(&format!("{scope}.{name}_proj"), x, heads * head_size)?;
            self.at(scope, &format!("{name}_heads"));
            let mut operand = self.builder.split_heads(projected, heads)?;
            if let Some([cos, sin]) = self.angles.filter(|_| name != "v") {
                let rotary = Rotary { rotated: head_size, interleaved: false };
                operand = self.op(scope, &format!("{name}_rotary"), rotary, &[operand, cos, sin])?;
            }
            operands.push(operand);
        }
        let scale = (head_size as f64).sqrt().recip();
        let attention = Attention {
            scale,
            causal: true,
            past: 0,
            softcap: None,
            zero_masked_rows: false,
            masks_are_causal: false,
            dropout: None,
        };
        let attended = self.op(scope, "attention", attention, &operands)?;
        self.at(scope, "merge_heads");
        let merged = self.builder.merge_heads(attended)?;
        self.linear(&format!("{scope}.o_proj"), merged, self.sizes.hidden)
    }

    fn mlp(&mut self, scope: &str, x: TensorId) -> Result<TensorId> {
        let up = self.linear(&format!("{scope}.up_proj"), x, self.sizes.ffn)?;
        let activated = match self.sizes.mlp {
            Mlp::Gelu => self.op(scope, "gelu", Unary::GeluTanh, &[up])?,
            Mlp::Swiglu => {
                let gate = self.linear(&format!("{scope}.gate_proj"), x, self.sizes.ffn)?;
                let gate = self.op(scope, "silu", Unary::Silu, &[gate])?;
                self.op(scope, "mul", Binary::Mul, &[gate, up])?
            }
        };
        self.linear(&format!("{scope}.down_proj"), activated, self.sizes.hidden)
    }

    fn rotary_angles(&mut self, scope: &str, seq: u64) -> Result<[TensorId; 2]> {
        let (pairs, dtype) = (self.sizes.head_size() / 2, DType::F32);
        self.at(scope, "angles");
        let builder = &mut self.builder;
        let exponents = builder.op(Range { start: 0.0, step: -1.0 / pairs as f64, length: pairs, dtype }, &[])?;
        let base = builder.scalar(dtype, ROTARY_BASE);
        let frequencies = builder.op(Binary::Pow, &[base, exponents])?;
        let positions = builder.op(Range { start: 0.0, step: 1.0, length: seq, dtype }, &[])?;
        let positions = builder.reshape(positions, [seq, 1])?;
        let angles = builder.op(Binary::Mul, &[positions, frequencies])?;
        Ok([self.op(scope, "cos", Unary::Cos, &[angles])?, self.op(scope, "sin", Unary::Sin, &[angles])?])
    }

    fn norm(&mut self, scope: &str, x: TensorId) -> Result<TensorId> {
        let weight = self.parameter(scope, "weight", &[self.sizes.hidden])?;
        if self.sizes.mlp == Mlp::Swiglu {
            return self.op(scope, "norm", RmsNorm { first_dimension: 2, epsilon: EPSILON }, &[x, weight]);
        }
        let bias = self.parameter(scope, "bias", &[self.sizes.hidden])?;
        self.op(scope, "norm", LayerNorm { first_dimension: 2, epsilon: EPSILON }, &[x, weight, bias])
    }

    fn linear(&mut self, scope: &str, x: TensorId, features: u64) -> Result<TensorId> {
        let weight = self.parameter(scope, "weight", &[features, self.builder.shape(x)[2]])?;
        let product = self.project(scope, x, weight)?;
        if self.sizes.mlp == Mlp::Swiglu {
            return Ok(product);
        }
        let bias = self.parameter(scope, "bias", &[features])?;
        self.op(scope, "add", Binary::Add, &[product, bias])
    }

    /// Weights are `[out, in]`, as in PyTorch.
    fn project(&mut self, scope: &str, x: TensorId, weight: TensorId) -> Result<TensorId> {
        self.op(scope, "matmul", MatMul { transpose_a: false, transpose_b: true }, &[x, weight])
    }

    fn parameter(&mut self, scope: &str, name: &str, shape: &[u64]) -> Result<TensorId> {
        let ty = TensorType::new(DType::F32, shape);
        self.builder.source(&format!("{scope}.{name}"), ty, Source::Parameter { trainable: true })
    }

    fn at(&mut self, scope: &str, name: &str) {
        self.builder.at(&format!("{scope}.{name}"), scope);
    }

    fn op(&mut self, scope: &str, name: &str, op: impl Into<Op>, inputs: &[TensorId]) -> Result<TensorId> {
        self.at(scope, name);
        self.builder.op(op, inputs)
    }
}
