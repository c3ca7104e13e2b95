//! A published training run as a job to price.

use std::path::Path;

use serde::Deserialize;
use shardwise::{Cluster, Job, Model, ModelOptions, Options, Plan, Recipe, Recompute, Software};

/// What the sources that name none trained with: GPT-3's, padded.
const GPT_VOCABULARY: u64 = 51_200;
/// torchtitan's H100s are held to 500 W, and have slower memory.
const SLOW_H100: &str =
    "[device]\nmemory_bandwidth = \"2.4 TB/s\"\ncompute_efficiency = 0.53\nattention_efficiency = 0.29\n";
const SLOW_NETWORK: &str = "[[level]]\nname = \"cluster\"\nbandwidth = \"100 Gb/s\"\n";

/// A row of `training_runs.csv`.
#[derive(Deserialize)]
pub struct Run {
    pub id: String,
    pub set: String,
    pub model: String,
    framework: String,
    layers: u64,
    hidden: u64,
    ffn: Option<u64>,
    heads: u64,
    kv_heads: Option<u64>,
    vocab: Option<u64>,
    mlp: Option<String>,
    tied_embeddings: Option<u8>,
    seq_len: u64,
    global_batch: u64,
    micro_batch: Option<u64>,
    gpu: String,
    pub gpus: u64,
    inter_node: String,
    dp: u64,
    fsdp: u64,
    zero: Option<u8>,
    tp: u64,
    sequence_parallel: Option<u8>,
    pp: u64,
    virtual_stages: Option<u64>,
    cp: u64,
    recompute: String,
    precision: String,
    options: String,
    step_time_s: Option<f64>,
    derived_step_time_s: Option<f64>,
    memory_gib: Option<f64>,
    memory_kind: String,
}

impl Run {
    /// `None` for a run in fp8, and for one whose source gives no time.
    pub fn seconds(&self) -> Option<f64> {
        self.step_time_s.or(self.derived_step_time_s).filter(|_| !self.precision.contains("fp8"))
    }

    pub fn allocated_bytes(&self) -> Option<f64> {
        self.memory_gib.filter(|_| self.memory_kind == "peak allocated").map(|gib| gib * f64::from(1 << 30))
    }

    fn software(&self) -> Software {
        match () {
            () if self.framework.contains("Megatron") || self.framework.contains("NeMo") => Software::Megatron,
            () if self.options.contains("compile") => Software::TorchCompile,
            () => Software::TorchEager,
        }
    }

    fn recipe(&self) -> Recipe {
        let &Self { dp, fsdp, cp, tp, pp, .. } = self;
        let recompute = match self.recompute.as_str() {
            "" | "none" => Recompute::None,
            "full" => Recompute::Full,
            _ => Recompute::Selective,
        };
        // Where a source is silent, its framework's default holds.
        let zero = self.zero.or(self.framework.contains("NeMo").then_some(1));
        let sp = self.sequence_parallel.map_or(!self.framework.contains("DeepSpeed"), |own| own == 1);
        let (microbatch, interleave) = (self.micro_batch, self.virtual_stages.unwrap_or(1));
        Recipe { dp, fsdp, cp, tp, pp, zero, sp, microbatch, interleave, recompute, ..Recipe::default() }
    }

    fn cluster(&self) -> String {
        let gpu = self.gpu.to_lowercase();
        let preset = if gpu == "a100_40gb" { "a100-40" } else { &gpu[..4] };
        let device = if gpu.contains("500w") { SLOW_H100 } else { "" };
        let network = if self.inter_node == "800Gb/s per node" { SLOW_NETWORK } else { "" };
        format!("preset = \"{preset}\"\ndevices = {}\n{device}{network}", self.gpus)
    }

    fn decoder(&self) -> String {
        let &Self { layers, hidden, heads, .. } = self;
        let (ffn, kv_heads) = (self.ffn.unwrap_or(4 * hidden), self.kv_heads.unwrap_or(heads));
        let (vocab, mlp) = (self.vocab.unwrap_or(GPT_VOCABULARY), self.mlp.as_deref().unwrap_or("gelu"));
        let tied = self.tied_embeddings.map_or(mlp == "gelu", |own| own == 1);
        format!(
            "layers = {layers}\nhidden = {hidden}\nffn = {ffn}\nheads = {heads}\nkv_heads = {kv_heads}\nvocab = {vocab}\nmlp = \"{mlp}\"\ntied = {tied}\n"
        )
    }

    /// Prices it through the files that a user would write, which go in `folder`.
    pub fn price(&self, folder: &Path) -> Result<Plan, Box<dyn std::error::Error>> {
        let (decoder, cluster) = (folder.join("decoder.toml"), folder.join("cluster.toml"));
        std::fs::write(&decoder, self.decoder())?;
        std::fs::write(&cluster, self.cluster())?;
        let dims = [("batch".to_owned(), self.global_batch), ("seq".to_owned(), self.seq_len)].into();
        let model = Model::load(decoder, &ModelOptions { dims, ..Default::default() })?;
        let job = Job { software: self.software(), ..Job::default() };
        let options = Options { job, recipe: Some(self.recipe()), memory_bytes: Some(1 << 50), ..Options::default() };
        Ok(shardwise::plan(&model, &Cluster::load(&cluster.to_string_lossy())?, &options)?)
    }
}
