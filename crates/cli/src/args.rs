//! The options of a job, and what they mean to the library.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use shardwise::{
    Cluster, Error, Imbalance, Job, Loss, Mesh, Method, ModelOptions, Objective, Optimizer, Options, Pin, Precision,
    Recipe, Recompute, Software, TableNotes, TableOptimizer, TableOptions,
};

use crate::values::{binding, duration, named, objectives, one_of, price, tokens};

#[derive(Parser)]
pub struct JobArgs {
    /// A .onnx, .pt2 or .mindir file, a decoder description (.toml), or a Hugging Face folder, config.json or hf:NAME (these three need the Python package). Weights are not needed
    pub model: PathBuf,
    /// A preset and a device count, such as h100:64, or a cluster file (.toml); several counts, as in h100:8,64,512, are compared
    #[arg(long)]
    cluster: String,
    /// Bind a symbolic size; the batch is the global one
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = binding)]
    dims: Vec<(String, u64)>,
    /// Plan the forward pass alone, not a training step
    #[arg(long)]
    inference: bool,
    /// Append a loss to a model that ends in logits
    #[arg(long, ignore_case = true, value_parser = one_of(&[("cross-entropy", Loss::CrossEntropy)]))]
    loss: Option<Loss>,
    /// Do not train the parameters whose names match
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
    /// Train the parameters whose names match; alone, it freezes all others
    #[arg(long, value_name = "GLOB")]
    trainable: Vec<String>,
    /// Declare rules for operators that have none, one to a line, such as `MyMatMul: m k, k n -> m n`
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// With experts cut over devices, how many times its even share of the tokens the busiest is taken to get
    #[arg(long, value_name = "FACTOR", default_value_t)]
    imbalance: Imbalance,
    #[arg(long, default_value = "adam", ignore_case = true)]
    #[arg(value_parser = one_of(&[("adam", Optimizer::Adam), ("sgd", Optimizer::Sgd), ("adagrad", Optimizer::Adagrad)]))]
    optimizer: Optimizer,
    /// Place the embedding tables, and train them so: every row, the rows that were read, or those within the backward pass, which only TorchRec does [default: dense, and fused if nothing else fits]
    #[arg(long, ignore_case = true)]
    #[arg(value_parser = one_of(&[("dense", TableOptimizer::Dense), ("sparse", TableOptimizer::Sparse), ("fused", TableOptimizer::Fused), ("rowwise-adagrad", TableOptimizer::RowwiseAdagrad)]))]
    table_optimizer: Option<TableOptimizer>,
    /// Place the embedding tables, with the statistics and the placements in this file
    #[arg(long, value_name = "FILE.toml")]
    tables: Option<PathBuf>,
    /// The type to compute in; trained weights and optimizer state are fp32 either way
    #[arg(long, default_value = "bf16", ignore_case = true)]
    #[arg(value_parser = one_of(&[("bf16", Precision::Bf16), ("fp32", Precision::Fp32)]))]
    precision: Precision,
    /// The limit per device, such as 40GiB [default: the device's memory less its reserve]
    #[arg(long, value_name = "SIZE", value_parser = shardwise::parse_bytes)]
    memory: Option<u64>,
    /// Whose kernels and overheads to assume; megatron is megatron-2022 on A100s, and megatron-core elsewhere
    #[arg(long, default_value = "torch-eager", ignore_case = true, value_parser = named(Software::ALL, Software::name))]
    software: Software,
    /// Fix the mesh inside a stage, such as 8x8; the last axis joins the nearest devices
    #[arg(long)]
    mesh: Option<Mesh>,
    /// Fix the number of pipeline stages
    #[arg(long, value_name = "N")]
    stages: Option<NonZeroU64>,
    /// Fix the number of microbatches in which the global batch is taken
    #[arg(long, value_name = "N")]
    microbatches: Option<NonZeroU64>,
    /// The most that the search may recompute; selective is norms and activations [default: full]
    #[arg(long, ignore_case = true, value_parser = named(Recompute::ALL, Recompute::name))]
    recompute: Option<Recompute>,
    /// Price a hand-written layout in place of a search, such as fsdp=8,tp=8; the keys are dp, fsdp, cp, tp, pp, ep, zero, sp, microbatch, interleave and recompute
    #[arg(long)]
    recipe: Option<Recipe>,
    /// Fix the strategy of the operators, modules or parameters whose names match, such as '*.up_proj=[[8,1,1],[1,1]]'
    #[arg(long = "pin", value_name = "GLOB=STRATEGY")]
    pins: Vec<Pin>,
    /// Read pins from a file, one a line
    #[arg(long = "pins", value_name = "FILE")]
    pin_files: Vec<PathBuf>,
    /// How to search: all axes at once, one prime factor of the devices at a time, or outwards from the pins
    #[arg(long, default_value = "exact", ignore_case = true)]
    #[arg(value_parser = one_of(&[("exact", Method::Exact), ("recursive", Method::Recursive), ("propagate", Method::Propagate)]))]
    search: Method,
    /// What to minimise: the step's time, or MindSpore's weighted sum of bytes
    #[arg(long, default_value = "time", ignore_case = true)]
    #[arg(value_parser = objectives())]
    objective: Objective,
    /// The tokens of the whole run, such as 15T or 3e11, to predict its days
    #[arg(long, value_name = "N", value_parser = tokens)]
    tokens: Option<f64>,
    /// What one device costs an hour, to predict what the run costs
    #[arg(long, value_name = "AMOUNT", value_parser = price, requires = "tokens")]
    price: Option<f64>,
    /// [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Try no further mesh after this long, reading included
    #[arg(long, value_name = "SECONDS", value_parser = duration)]
    time_limit: Option<Duration>,
    /// Also write the chosen mesh's problem, as `solve` reads it; a name that ends in .gz is gzipped
    #[arg(long, value_name = "FILE")]
    emit_problem: Option<PathBuf>,
}

impl JobArgs {
    pub fn cluster(&self) -> Result<Cluster, Error> {
        let one = <[_; 1]>::try_from(self.clusters()?).map(|[cluster]| cluster);
        one.map_err(|_| {
            Error::Options(format!(
                "{} is a sweep, which only `shardwise plan` and shardwise.sweep do: give one device count",
                self.cluster
            ))
        })
    }

    /// Several, if the device counts are a list.
    pub fn clusters(&self) -> Result<Vec<Cluster>, Error> {
        Ok(Cluster::load_all(&self.cluster)?)
    }

    pub fn model_options(&self) -> Result<ModelOptions, Error> {
        let mut dims = BTreeMap::new();
        for (name, size) in &self.dims {
            if let Some(other) = dims.insert(name.clone(), *size).filter(|other| other != size) {
                return Err(Error::Options(format!("--dim gives {name} both {other} and {size}: keep one")));
            }
        }
        let (freeze, trainable) = (self.freeze.clone(), self.trainable.clone());
        Ok(ModelOptions {
            dims,
            loss: self.loss,
            freeze,
            trainable,
            weights: false,
            inference: self.inference,
            rules: self.rules.clone(),
            imbalance: self.imbalance,
        })
    }

    pub fn options(&self, start: Instant) -> Result<Options, Error> {
        let from_files: Vec<_> = self.pin_files.iter().map(Pin::read_all).collect::<Result<_, _>>()?;
        Ok(Options {
            objective: self.objective,
            search: self.search,
            pins: [from_files.concat(), self.pins.clone()].concat(),
            job: Job {
                inference: self.inference,
                optimizer: self.optimizer,
                precision: self.precision,
                software: self.software,
            },
            memory_bytes: self.memory,
            mesh: self.mesh.clone(),
            stages: self.stages,
            microbatches: self.microbatches,
            recompute: self.recompute,
            tokens: self.tokens,
            price: self.price,
            progress: Default::default(),
            recipe: self.recipe,
            tables: TableOptions {
                optimizer: self.table_optimizer,
                notes: self.tables.as_ref().map(TableNotes::load).transpose()?,
            },
            threads: self.threads,
            deadline: self.time_limit.and_then(|limit| start.checked_add(limit)),
            emit_problem: self.emit_problem.clone(),
        })
    }
}
