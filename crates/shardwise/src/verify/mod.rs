//! Runs plans on the reference interpreter, and compares them with the uncut model.

mod arrays;
mod budget;
mod feed;
pub(crate) mod random;

use std::path::Path;

use itertools::Itertools;
use rayon::prelude::*;
use shardwise_graph::{Graph, Source, TensorId, Values};
use shardwise_layout::Hop;
use shardwise_spmd::{Flow, Overlap, Program, Reference, Sharding, check, interpret, lower};

pub use self::arrays::Arrays;
use self::budget::Budget;
use self::random::RandomPlans;
use crate::search::Search;
use crate::tables::Unplaced;
use crate::{Cluster, Error, Mesh, Model, ModelOptions, Options};

/// What to verify with, besides the chosen plan.
#[derive(Clone, Debug, Default)]
pub struct Trials {
    /// How many random plans to run as well.
    pub random: u64,
    /// For the random plans, and for the inputs and weights that are not given.
    pub seed: u64,
    /// By the names of the model's inputs.
    pub inputs: Arrays,
}

/// What `verify` ran and found.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub model: String,
    pub sizes: Vec<(String, u64)>,
    /// Those of the sizes that nobody gave.
    pub assumed_sizes: Vec<String>,
    pub generated_inputs: Vec<String>,
    /// How many weights and constants the file has no values for.
    pub generated_weights: usize,
    /// How many parameters' gradients were compared.
    pub gradients: usize,
    /// The numbers compared in each plan, and how many of them are NaN in the uncut model and so prove nothing.
    pub numbers: usize,
    pub not_numbers: usize,
    pub chosen: Outcome,
    pub random: Vec<Outcome>,
    /// The chosen plan's, put back together.
    pub outputs: Arrays,
}

/// What came of one plan.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// That of one stage.
    pub mesh: Mesh,
    pub stages: u32,
    pub microbatches: u64,
    /// Relative to the size of a tensor's numbers.
    pub largest_error: f64,
    /// What the interpreter and the checker found wrong.
    pub faults: Vec<String>,
}

impl Verdict {
    pub fn holds(&self) -> bool {
        self.random.iter().chain([&self.chosen]).all(|outcome| outcome.faults.is_empty())
    }
}

/// Plans a model, and runs that plan and random ones for all devices in this process, in f64. Each must give the outputs
/// and the parameters' gradients of the uncut model.
///
/// Symbolic sizes that `model_options` leaves open are taken from the inputs, or else are small.
pub fn verify(
    path: impl AsRef<Path>,
    model_options: &ModelOptions,
    cluster: &Cluster,
    options: &Options,
    trials: &Trials,
) -> Result<Verdict, Error> {
    let declared = shardwise_import::declared_inputs(path.as_ref());
    let (dims, assumed_sizes) = feed::bind_sizes(&declared, &model_options.dims, &trials.inputs);
    let load = |weights| Model::load(&path, &ModelOptions { dims: dims.clone(), weights, ..model_options.clone() });
    // Without its weights first, so that a model that is too large is never read.
    Budget::of(&load(false)?.graph, options.job, cluster.devices)?;
    let mut model = load(true)?;
    feed::give_inputs(&mut model.graph, &declared, &trials.inputs)?;
    let verdict = verify_model(&model, cluster, options, trials.random, trials.seed)?;
    Ok(Verdict { sizes: dims.into_iter().collect(), assumed_sizes, ..verdict })
}

/// Like [`verify`], with this many `random` plans, for a model that is loaded or built already. Values that its tensors
/// lack are drawn from the `seed`.
pub fn verify_model(
    model: &Model,
    cluster: &Cluster,
    options: &Options,
    random: u64,
    seed: u64,
) -> Result<Verdict, Error> {
    let budget = Budget::of(&model.graph, options.job, cluster.devices)?;
    if model.is_for_mindspore() {
        return for_mindspore(model, cluster, options, random, seed);
    }
    let (graph, (flow, pinned)) = (&model.graph, crate::prepare(model, cluster, options)?);

    let search = Search::new(&flow, &pinned, cluster, options).of(model);
    let tables = Unplaced::new(&search)?;
    let (found, reference) = options.install(|| {
        let reference = || Reference::new(graph, flow.job, shardwise_kernels::sample(graph, seed));
        rayon::join(|| tables.solve().map(|(solved, _)| solved), reference)
    })?;
    let (placed, found) = found?;
    let chosen_flow = placed.as_ref().unwrap_or(&flow);
    crate::problem_file::emit(&search.with_tables(chosen_flow), &found)?;
    let (chosen, reference) = (found.chosen, reference.map_err(|error| Error::Verify(error.to_string()))?);

    let plans = RandomPlans::new(&search, &chosen.sharding.mesh, seed);
    let with_tables = |number: u64| {
        let seed = seed.wrapping_mul(random).wrapping_add(number);
        let flow = tables.random_flow(number, seed)?;
        let recomputes = !flow.job.inference && number % 3 == 2;
        let drawn = RandomPlans::new(&search.with_tables(&flow), &chosen.sharding.mesh, seed).first(1, 1, recomputes);
        Some(judge(&drawn.2, &flow, &reference).0)
    };
    let with_tables = (0..random).filter(|_| chosen.program.stages == 1).filter_map(with_tables).collect_vec();
    let chosen = judge(&chosen.program, chosen_flow, &reference);
    let random = options.install(|| {
        let judge_all = |programs: &[Program]| -> Vec<_> {
            programs.par_iter().with_max_len(1).map(|program| judge(program, &flow, &reference).0).collect()
        };
        let batch = |programs: Vec<Program>| programs.chunks(budget.runs_at_once).flat_map(judge_all).collect_vec();
        plans.batches(random - with_tables.len() as u64).flat_map(batch).chain(with_tables).collect()
    })?;
    verdict(model, &reference, chosen, random)
}

/// MindSpore routes the tensors itself, so its strategies are run with direct routes.
fn for_mindspore(
    model: &Model,
    cluster: &Cluster,
    options: &Options,
    random: u64,
    seed: u64,
) -> Result<Verdict, Error> {
    let (graph, flow) = (&model.graph, Flow::as_written(&model.graph, options.job));
    let reference = Reference::new(graph, flow.job, shardwise_kernels::sample(graph, seed));
    let reference = reference.map_err(|error| Error::Verify(error.to_string()))?;
    let direct = |root: TensorId, from: &_, to: &_| Hop::direct(&flow.shapes[root], from, to);
    let run = |sharding: &Sharding| judge(&lower(&flow, sharding, Overlap::NONE, &direct), &flow, &reference);
    let (chosen, random) = crate::mindspore::shardings(model, cluster, options, random, seed, |own| run(own).0)?;
    verdict(model, &reference, run(&chosen), random)
}

fn verdict(
    model: &Model,
    reference: &Reference,
    (chosen, outputs): (Outcome, Vec<(TensorId, Values)>),
    random: Vec<Outcome>,
) -> Result<Verdict, Error> {
    let graph = &model.graph;
    let (numbers, not_numbers) = count_numbers(graph, reference)?;
    let missing = graph.tensors.iter().filter(|tensor| tensor.source != Source::Computed && tensor.values.is_none());
    let (inputs, weights): (Vec<_>, Vec<_>) = missing.partition(|tensor| matches!(tensor.source, Source::Input { .. }));
    let named = |(output, values): (TensorId, Values)| {
        (graph.tensors[output].name.clone(), (graph.tensors[output].ty.dtype, values))
    };
    Ok(Verdict {
        model: model.name.clone(),
        sizes: model.sizes().into_iter().collect(),
        assumed_sizes: Vec::new(),
        generated_inputs: inputs.iter().map(|input| input.name.clone()).collect(),
        generated_weights: weights.len(),
        gradients: reference.trained().count(),
        numbers,
        not_numbers,
        chosen,
        random,
        outputs: Arrays(outputs.into_iter().map(named).collect()),
    })
}

fn judge(program: &Program, flow: &Flow, reference: &Reference) -> (Outcome, Vec<(TensorId, Values)>) {
    let run = interpret(program, flow, reference);
    let refusal = check(program, flow).err().map(|error| format!("the checker says that {error}"));
    let faults = run.difference.iter().map(ToString::to_string).chain(refusal).collect();
    let sizes = &program.mesh.sizes()[..program.mesh.rank() - program.microbatch_axis().len()];
    (
        Outcome {
            mesh: Mesh::new(sizes).expect("a stage has a mesh"),
            stages: program.stages,
            microbatches: program.microbatches,
            largest_error: run.largest_error,
            faults,
        },
        run.outputs,
    )
}

/// The numbers to compare and the NaNs among them. Outputs or gradients that are all NaN would agree with any plan.
fn count_numbers(graph: &Graph, reference: &Reference) -> Result<(usize, usize), Error> {
    let nans = |values: &Values| values.floats().into_iter().flatten().filter(|number| number.is_nan()).count();
    let outputs = graph.outputs.iter().map(|&output| reference.value(output).clone()).collect_vec();
    let gradients = reference.trained().map(|parameter| reference.gradient(parameter)).collect_vec();
    let mut counts = (0, 0);
    for (what, tensors) in [("outputs", outputs), ("gradients", gradients)] {
        let size = |values: &Values| values.shape().iter().product::<usize>();
        let not_numbers: usize = tensors.iter().map(|values| nans(values)).sum();
        let floats: usize = tensors.iter().filter(|values| values.floats().is_some()).map(|values| size(values)).sum();
        if not_numbers > 0 && not_numbers == floats {
            let is_read = |tensor: &TensorId| nans(reference.value(*tensor)) > 0;
            let first = graph.tensors.indices().find(is_read).map(|tensor| &graph.tensors[tensor].name);
            return Err(Error::Verify(format!(
                "the uncut model's {what} are all NaN{}, so no comparison would prove anything; give inputs that \
                 suit the model with --inputs, or try another --seed",
                first.map_or_else(String::new, |name| format!(", starting in '{name}'"))
            )));
        }
        counts = (counts.0 + tensors.iter().map(|values| size(values)).sum::<usize>(), counts.1 + not_numbers);
    }
    Ok(counts)
}
