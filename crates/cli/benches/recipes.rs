//! The search on large jobs, against their published layouts and against every recipe.
//!
//! `cargo bench --bench recipes [-- WORD...]` runs the jobs whose lines have all the words.

use std::time::Instant;

use itertools::{Itertools, iproduct};
use shardwise::plan_file::Baseline;
use shardwise::{Cluster, Error, Job, Model, ModelOptions, Options, Plan, Recipe, Recompute, Software, price};

/// The model, the cluster, the batch, the sequence, and the published layouts. Those of the 70B are from NVIDIA's
/// dgxc-benchmarking, those of GPT from vTrain's measurements, and that of the 405B from the Llama 3 paper.
const JOBS: [(&str, &str, u64, u64, &str); 7] = [
    ("70b", "h100:64", 128, 8192, "dp=2,cp=2,tp=4,pp=4,zero=1,sp=1,interleave=5"),
    ("70b", "h100:128", 256, 8192, "dp=4,cp=2,tp=4,pp=4,zero=1,sp=1,interleave=5"),
    ("70b", "h100:256", 512, 8192, "dp=8,cp=2,tp=4,pp=4,zero=1,sp=1,interleave=5"),
    ("70b", "h100:512", 1024, 8192, "dp=16,cp=2,tp=4,pp=4,zero=1,sp=1,interleave=5"),
    ("70b", "h100:1024", 2048, 8192, "dp=32,cp=2,tp=4,pp=4,zero=1,sp=1,interleave=5"),
    (
        "gpt-175b",
        "a100:512",
        1536,
        2048,
        "dp=4,tp=4,pp=32,microbatch=2,recompute=full dp=8,tp=8,pp=8,microbatch=2,recompute=full",
    ),
    (
        "405b",
        "h100:16384",
        2048,
        8192,
        "fsdp=128,tp=8,pp=16,zero=2,sp=1,interleave=8 fsdp=128,tp=8,pp=16,zero=2,sp=1,interleave=4",
    ),
];
/// Recipes are priced this many at a time, between looks at the best so far.
const WAVE: usize = 64;

fn powers(most: u64) -> impl Iterator<Item = u64> + Clone {
    (0..=most.ilog2()).map(|power| 1 << power)
}

/// All but their recomputation. Devices are powers of two here, and chunks have equal numbers of layers or one less.
fn all_recipes(devices: u64, batch: u64, layers: u64) -> Vec<Recipe> {
    let mut recipes = Vec::new();
    for (tp, cp, pp) in iproduct!(powers(8), powers(8), powers(layers)).filter(|(tp, cp, pp)| tp * cp * pp <= devices) {
        let replicas = devices / (tp * cp * pp);
        let sizes = powers(4).filter(|size| batch.is_multiple_of(replicas * size));
        let is_even = |&own: &u64| own == 1 || (pp > 1 && (layers + 2) % (own * pp) <= 2 && own * pp <= layers);
        for (size, interleave) in iproduct!(sizes, (1..=16).filter(is_even)) {
            let own = Recipe {
                dp: replicas,
                tp,
                cp,
                pp,
                sp: tp > 1,
                microbatch: Some(size),
                interleave,
                ..Recipe::default()
            };
            recipes.extend((0..=3).map(|zero| Recipe { zero: Some(zero), ..own }));
            let inner = powers(replicas).filter(|&fsdp| 1 < fsdp && fsdp < replicas);
            recipes.extend(iproduct!(inner, [1, 3]).map(|(fsdp, zero)| Recipe {
                dp: replicas / fsdp,
                fsdp,
                zero: Some(zero),
                ..own
            }));
        }
    }
    recipes
}

/// The fastest recipe that fits, how many there are, and how many had to be simulated. The others cannot hold their
/// parameters, or take longer than the best in compute and bubble alone, or recompute more than one that fits.
fn best_recipe(model: &Model, plan: &Plan, options: &Options) -> Result<(Option<Baseline>, usize, usize), Error> {
    let (batch, layers) =
        (plan.model.samples.unwrap_or(1), plan.operators.iter().filter(|own| own.kind == "Attention").count());
    let floor = |own: &Recipe| {
        let bubble = (own.pp - 1) as f64 / (own.interleave * own.microbatches(batch)) as f64;
        plan.predicted.floor_seconds * (1.0 + bubble)
    };
    let holds_parameters = |own: &Recipe| {
        let shards = (own.cp * if own.fsdp > 1 { own.fsdp } else { own.dp }) as f64;
        let whole = [16.0, 6.0, 2.0, 0.0][usize::from(own.zero.unwrap_or(0))];
        let bytes = (whole + (16.0 - whole) / shards) * plan.model.parameters as f64 / (own.tp * own.pp) as f64;
        bytes <= plan.predicted.limit_bytes as f64
    };
    let all = all_recipes(plan.cluster.devices, batch, layers as u64);
    let open =
        all.iter().copied().filter(holds_parameters).sorted_by(|a, b| floor(a).total_cmp(&floor(b))).collect_vec();
    let (mut best, mut simulated): (Option<Baseline>, _) = (None, 0);
    for wave in open.chunks(WAVE) {
        let mut wave = wave.to_vec();
        for recompute in Recompute::ALL {
            let bar = |best: &Option<Baseline>| best.as_ref().map_or(f64::INFINITY, |own| own.step_seconds);
            wave =
                wave.into_iter().filter(|own| floor(own) < bar(&best)).map(|own| Recipe { recompute, ..own }).collect();
            simulated += wave.len();
            let priced = price(model, &plan.cluster, options, wave.clone())?;
            let fitting = priced.iter().flatten().filter(|own| own.fits).cloned();
            best = fitting.chain(best).min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds));
            let is_open = |own: &Option<Baseline>| own.as_ref().is_some_and(|own| own.step_seconds < bar(&best));
            wave = wave.into_iter().zip(&priced).filter(|(_, own)| is_open(own)).map(|(own, _)| own).collect();
        }
    }
    Ok((best, all.len() * Recompute::ALL.len(), simulated))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect_vec();
    println!(
        "| job | software | plan | search | over the floor | published layout | best recipe | recipes (simulated) |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    for (software, (name, cluster, batch, seq, published)) in
        iproduct!([Software::Megatron, Software::TorchEager], JOBS)
    {
        let line = format!("| {name} on {cluster}, {batch} x {seq} | `{}`", software.name());
        if !words.iter().all(|word| line.contains(word)) {
            continue;
        }
        let dims = [("batch".to_owned(), batch), ("seq".to_owned(), seq)].into();
        let path = format!("{}/../../examples/decoder-{name}.toml", env!("CARGO_MANIFEST_DIR"));
        let (model, cluster) =
            (Model::load(path, &ModelOptions { dims, ..Default::default() })?, Cluster::load(cluster)?);
        let (options, start) =
            (Options { job: Job { software, ..Job::default() }, ..Options::default() }, Instant::now());
        let plan = shardwise::plan(&model, &cluster, &options)?;
        let (searched, seconds) = (start.elapsed().as_secs_f64(), plan.predicted.step_seconds);
        let show = |own: Option<Baseline>| {
            own.map_or("none".to_owned(), |own| {
                let fit = if own.fits { "" } else { ", over the limit" };
                format!("{:.3}x `{}`{fit}", own.step_seconds / seconds, own.recipe)
            })
        };
        let published = price(&model, &cluster, &options, published.split(' ').map(str::parse).try_collect()?)?;
        let published = published.into_iter().flatten().min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds));
        let (best, count, simulated) = best_recipe(&model, &plan, &options)?;
        let (pipeline, over) = (&plan.pipeline, 100.0 * (seconds / plan.predicted.floor_seconds - 1.0));
        println!(
            "{line} | {seconds:.2} s: {} x {} stages x {} chunks, {} microbatches | {searched:.1} s | {over:.1}% | {} | {} | {count} ({simulated}) |",
            plan.mesh.iter().join("x"),
            pipeline.stages,
            pipeline.interleave,
            pipeline.microbatches,
            show(published),
            show(best)
        );
    }
    Ok(())
}
