//! Plans for MindSpore: only strategies that it accepts, priced as it will run them. See `docs/mindspore.md`.

mod alternatives;
mod grid;
mod joined;
mod offers;
pub(crate) mod pins;
mod program;
pub(crate) mod record;
mod routes;
mod search;
mod settings;
mod space;
mod wiring;

use std::sync::Arc;
use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardwise_graph::{Graph, Op, OperatorId};
use shardwise_import::mindir::Primitive;
use shardwise_spmd::{Flow, Sharding};

use self::grid::Row;
use self::offers::Offers;
use self::routes::{MOST_AXES, Routes};
use self::search::Within;
use self::space::Space;
use self::wiring::Wiring;
use crate::pinned::Pinned;
use crate::plan_file::{Baseline, Packed};
use crate::search::{Search, meshes};
use crate::{
    Cluster, Error, Job, Mesh, Model, Options, Plan, Precision, Recipe, Recompute, Software, describe, problem_file,
};

struct Planner<'a> {
    search: &'a Search<'a>,
    primitives: &'a [Primitive],
    /// All its axes have size 2.
    mesh: Mesh,
    wiring: Wiring,
    /// For each kind.
    pinned_rows: Vec<Option<Row>>,
}

pub(crate) fn plan(model: &Model, cluster: &Cluster, options: &Options, start: Instant) -> Result<Plan, Error> {
    with_planner(model, cluster, options, |planner| {
        let (search, routes) = (planner.search, &mut Routes::default());
        let (found, settings) = planner.run(routes)?;
        let rows = planner.rows_of(&found.chosen.sharding);
        let mindspore = Some(planner.record(&found.chosen, &rows, settings));
        let mut plan = Plan { mindspore, ..describe::plan(model, search, &found, start) };
        if let Some(path) = &search.options.emit_problem {
            let mut offers = Offers::new(planner, settings);
            let menus = planner.menus(&mut offers, routes, planner.around(&rows));
            problem_file::write(path, &Space::new(&offers, &menus, routes).problem, search.limit)?;
        }
        plan.alternatives = planner.alternatives(&found.chosen, &rows, settings, routes).map(Packed);
        Ok(plan)
    })
}

pub(crate) fn price(
    model: &Model,
    cluster: &Cluster,
    options: &Options,
    recipes: Vec<Recipe>,
) -> Result<Vec<Option<Baseline>>, Error> {
    let is_valid = |recipe: &Recipe| recipe.devices() == cluster.devices && is_supported(recipe);
    with_planner(model, cluster, options, |planner| {
        options.install(|| options.progress.map(recipes, |recipe| planner.baseline(Some(recipe).filter(is_valid)?)))
    })
}

/// The best plan, and what `judge` makes of so many random ones.
pub(crate) fn shardings<T>(
    model: &Model,
    cluster: &Cluster,
    options: &Options,
    random: u64,
    seed: u64,
    judge: impl Fn(&Sharding) -> T,
) -> Result<(Sharding, Vec<T>), Error> {
    with_planner(model, cluster, options, |planner| {
        let (routes, mut draw) = (&mut Routes::default(), SmallRng::seed_from_u64(seed));
        let (found, settings) = planner.run(routes)?;
        let mut offers = Offers::new(planner, settings);
        let menus = planner.menus(&mut offers, routes, Within::All);
        let drawn = (0..random).map(|_| {
            let chosen = menus.all().map(|menu| &*menu[draw.random_range(..menu.len())]);
            judge(&program::sharding(&offers, chosen))
        });
        Ok((found.chosen.sharding, drawn.collect()))
    })
}

/// The options as they apply to a MindIR model: its types are its own, and no Python runs between its kernels.
fn adapt(model: &Model, options: &Options) -> Options {
    let software =
        if options.job.software == Software::TorchEager { Software::TorchCompile } else { options.job.software };
    let job = Job { precision: precision(&model.graph), software, ..options.job };
    Options { job, pins: pins::translate(&options.pins, &model.graph, &model.primitives), ..options.clone() }
}

fn with_planner<T>(
    model: &Model,
    cluster: &Cluster,
    asked: &Options,
    work: impl FnOnce(&Planner) -> Result<T, Error>,
) -> Result<T, Error> {
    let options = adapt(model, asked);
    check(cluster, asked, options.job)?;
    options.check(cluster)?;
    let pinned = Pinned::new(&model.graph, &options.pins, cluster.devices)?;
    let mut flow = Flow::as_written(
        &model.graph,
        Job { software: cluster.device.version_of(options.job.software), ..options.job },
    );
    pinned.check(&flow, cluster.devices)?;
    for (operator, &node) in model.graph.operators.iter().zip(&flow.node_ids) {
        if matches!(operator.op, Op::BatchNorm(_)) && !flow.nodes[node].refined.rule.statistics.forward.is_empty() {
            Arc::make_mut(&mut flow.nodes[node].refined).rule.statistics = Default::default();
        }
    }
    let search = Search::new(&flow, &pinned, cluster, &options);
    work(&Planner::new(&search, &model.primitives)?)
}

impl<'a> Planner<'a> {
    fn new(search: &'a Search<'a>, primitives: &'a [Primitive]) -> Result<Self, Error> {
        let (flow, axes) = (search.flow, search.cluster.devices.ilog2() as usize);
        let mesh = meshes::mesh(if axes == 0 { vec![1] } else { vec![2; axes] });
        let wiring = Wiring::new(flow, primitives, search.pinned, &mesh);
        let refuse = |operator: OperatorId, cause: &str| {
            let (pin, _) =
                search.pinned.matches.iter().rfind(|(_, own)| *own == operator).expect("the operator is pinned");
            Error::Options(format!("the pin {pin} cannot hold: {}: {cause}", flow.graph.operators[operator].name))
        };
        if let Some(&(_, operator)) = search.pinned.matches.iter().find(|(_, operator)| wiring.follows(*operator)) {
            return Err(refuse(operator, "MindSpore gives a cast or a reshape no strategy; pin its neighbours"));
        }
        if let Some(&(_, operator)) = wiring.grids.iter().find(|(grid, _)| grid.extremes().is_empty()) {
            return Err(Error::Options(format!(
                "MindSpore cuts {} along its first dimension among all the devices, and that cannot be cut {} ways: give it a multiple of that",
                flow.graph.operators[operator].name,
                mesh.devices()
            )));
        }
        let pinned_row = |(kind, (grid, operator)): (&wiring::Kind, &(grid::Grid, _))| {
            let row = |(counts, output): &(Vec<_>, Option<Vec<_>>)| {
                let row = grid.row_of(&flow.nodes[kind.node].refined, counts, output.as_deref(), &mesh);
                row.ok_or_else(|| {
                    refuse(
                        *operator,
                        "it is not among the strategies that MindSpore accepts, which docs/mindspore.md lists",
                    )
                })
            };
            kind.pin.as_ref().map(row).transpose()
        };
        let pinned_rows = wiring.kinds.iter().zip(&wiring.grids).map(pinned_row).collect::<Result<_, _>>()?;
        Ok(Self { search, primitives, mesh, wiring, pinned_rows })
    }
}

fn is_supported(recipe: &Recipe) -> bool {
    let Recipe { dp, fsdp, cp, pp, ep, sp, microbatch, recompute, .. } = *recipe;
    (dp.min(fsdp), cp, pp, ep, sp, microbatch) == (1, 1, 1, 1, false, None) && recompute != Recompute::Selective
}

fn check(cluster: &Cluster, options: &Options, job: Job) -> Result<(), Error> {
    let is_several = |count: Option<std::num::NonZeroU64>| count.is_some_and(|count| count.get() > 1);
    let cause = match cluster.devices {
        devices if !devices.is_power_of_two() || devices > 1 << MOST_AXES => {
            format!("is planned on a power of two of devices, up to {}, and not on {devices}", 1 << MOST_AXES)
        }
        _ if options.mesh.is_some() => "has no one mesh, since MindSpore lays out the devices for each operator: leave out the mesh".into(),
        _ if is_several(options.stages) || is_several(options.microbatches) => "is planned as one stage and one microbatch: leave those options out".into(),
        _ if options.recipe.is_some_and(|recipe| !is_supported(&recipe)) => "takes only dp or fsdp, tp, zero and recompute=full in a recipe".into(),
        _ if options.tables.are_given() => "has its tables cut as any other weight: leave out the options for tables".into(),
        _ if options.job.precision == Precision::Fp32 && job.precision != Precision::Fp32 => {
            "computes in the types that it was exported with, and this one's products are in 16 bits: leave out the precision".into()
        }
        _ => return Ok(()),
    };
    Err(Error::Options(format!("a MindIR model {cause}")))
}

/// That of the products, which do most of the work.
fn precision(graph: &Graph) -> Precision {
    let products = graph.operators.iter().filter(|own| matches!(own.op, Op::MatMul(_) | Op::Conv(_)));
    let largest = products.map(|own| &graph.tensors[own.outputs[0]].ty).max_by_key(|ty| ty.elements());
    if largest.is_some_and(|ty| ty.dtype.bytes() < 4) { Precision::Bf16 } else { Precision::Fp32 }
}
