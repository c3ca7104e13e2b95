//! Places embedding tables, and shares a device's memory between them and the rest of the model.

mod board;
pub(crate) mod forms;
mod notes;
mod place;
mod random;
pub(crate) mod record;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use shardwise_spmd::Flow;
use shardwise_spmd::tables::{Demand, Placing, Setting, Table, TableOptimizer, Tables, find};

use self::forms::Pricer;
pub use self::notes::TableNotes;
use self::notes::Wish;
use self::place::Placer;
use self::record::TablesPlan;
use crate::search::{Found, Search};
use crate::{Error, Method, Objective, Options, Plan, Recipe};

/// Unasked, tables are placed only if they have this share of the parameters. They are then also cut along the mesh like
/// any parameter, which takes fewer launches, and the faster plan is kept.
const MOST: f64 = 0.5;
/// A plan that leaves this much of the limit has not been squeezed by it.
const SLACK: f64 = 0.1;
/// When memory is short, the rest of the model is left these multiples of what it would like.
const SHARES: [f64; 4] = [0.5, 1.0, 1.5, 3.0];

/// With either given, tables are always placed.
#[derive(Clone, Debug, Default)]
pub struct TableOptions {
    /// The default is dense, and fused if nothing else fits.
    pub optimizer: Option<TableOptimizer>,
    pub notes: Option<TableNotes>,
}

impl TableOptions {
    pub(crate) fn are_given(&self) -> bool {
        self.optimizer.is_some() || self.notes.is_some()
    }
}

/// The best plan, with the flow that it is for if that has placed tables.
pub(crate) type Solved<'a> = (Option<Flow<'a>>, Found);

/// What the search learned of the tables that its best plan does not show.
#[derive(Default)]
pub(crate) struct Remarks {
    is_fallback: bool,
    unchosen: Option<TablesPlan>,
}

impl Remarks {
    pub fn added_to(self, plan: Plan) -> Plan {
        let tables = plan.tables.map(|tables| TablesPlan { is_fallback: self.is_fallback, ..tables });
        Plan { unchosen_tables: self.unchosen.filter(|_| tables.is_none()), tables, ..plan }
    }
}

/// A model's tables, before they are placed.
pub(crate) struct Unplaced<'s, 'a> {
    /// With no table placed.
    plain: &'s Search<'a>,
    tables: Vec<Table>,
    wishes: Vec<Wish>,
}

fn seconds(solved: &Solved) -> f64 {
    solved.1.chosen.timing.step_seconds
}

/// Of the model's parameters.
fn share(tables: &[Table], flow: &Flow) -> f64 {
    tables.iter().map(|table| table.rows as f64 * table.columns as f64).sum::<f64>()
        / flow.graph.parameters().max(1) as f64
}

impl<'s, 'a> Unplaced<'s, 'a> {
    pub fn new(plain: &'s Search<'a>) -> Result<Self, Error> {
        let &Search { flow, pinned, cluster, options, .. } = plain;
        let (graph, given) = (flow.graph, &options.tables);
        let is_free = |table: &Table| {
            let mut operators = table.lookups.iter().flat_map(|own| own.absorbed.iter().chain([&own.operator]));
            pinned.tensors[table.parameter].is_none() && operators.all(|&own| pinned.operators[own].is_none())
        };
        let mut tables = find(flow, is_free);
        if given.are_given() && tables.is_empty() {
            return Err(Error::Options(
                "the model has no table to place: a matrix that is not pinned, and is only looked up by ids from the \
                 inputs. Leave out the options for tables"
                    .into(),
            ));
        }
        let is_searched = options.recipe.is_none()
            && options.search != Method::Propagate
            && options.objective == Objective::Time
            && plain.may_be_plain();
        if !(given.are_given() || (is_searched && share(&tables, flow) > MOST)) {
            tables.clear();
        }
        let wishes = given.notes.clone().unwrap_or_default().apply(&mut tables, graph, cluster.devices)?;
        if given.optimizer.is_some_and(|own| !own.is_fused()) && wishes.iter().any(Wish::is_on_host) {
            return Err(Error::Options(
                "a table in host memory needs a fused optimizer: give --table-optimizer fused or rowwise-adagrad"
                    .into(),
            ));
        }
        Ok(Self { plain, tables, wishes })
    }

    pub fn solve(&self) -> Result<(Solved<'a>, Remarks), Error> {
        let (plain, given) = (self.plain, &self.plain.options.tables);
        let cut = || plain.run().map(|found| (None, found));
        if self.tables.is_empty() {
            return Ok((cut()?, Remarks::default()));
        }
        let is_on_host = self.wishes.iter().any(Wish::is_on_host);
        let must_fuse = || is_on_host || !self.could_be_dense();
        let optimizer = given.optimizer.or_else(|| must_fuse().then_some(TableOptimizer::Fused));
        let (mut best, unplaced) = rayon::join(
            || self.placed(optimizer.unwrap_or_default()),
            || (optimizer.is_none() && !given.are_given()).then(cut),
        );
        let (mut baselines, mut unchosen) = (None, None);
        if let Some(other) = unplaced {
            if let Ok((Some(flow), found)) = &best {
                unchosen = Some(TablesPlan::new(flow, plain.cluster, &found.chosen.sharding.mesh));
            }
            baselines = other.as_ref().ok().map(|(_, found)| found.baselines.clone());
            best = better(best, other);
        }
        if optimizer.is_none() && matches!(best, Err(Error::NothingFits(_))) {
            best = better(best, self.placed(TableOptimizer::Fused));
        }
        let ((flow, found), baselines) = (best?, baselines.unwrap_or_else(|| plain.baselines()));
        let is_fused = flow.as_ref().is_some_and(|flow| flow.tables.setting.optimizer.is_fused());
        let is_fallback = is_fused && given.optimizer.is_none() && !is_on_host;
        Ok(((flow, Found { baselines, ..found }), Remarks { is_fallback, unchosen }))
    }

    /// Whether all devices together hold the tables with dense gradients.
    fn could_be_dense(&self) -> bool {
        let setting = self.setting(TableOptimizer::Dense);
        let bytes = |table: &Table| Demand::new(table, setting).on(&table.whole_on(0), &Placing::default()).state();
        self.tables.iter().map(bytes).sum::<f64>() <= self.plain.limit as f64 * setting.devices as f64
    }

    /// TorchRec runs all but the tables data parallel, so under its optimizers the rest is so wherever the user and the
    /// limit allow it.
    fn placed(&self, optimizer: TableOptimizer) -> Result<Solved<'a>, Error> {
        let (plain, options) = (self.plain, self.plain.options);
        let is_free = options.recipe.is_none() && plain.pinned.is_empty() && plain.may_be_plain();
        if !(optimizer.is_fused() && is_free && options.mesh.as_ref().is_none_or(|mesh| mesh.rank() == 1)) {
            return self.placed_with(optimizer, options);
        }
        let recipe = Some(Recipe { dp: plain.cluster.devices, ..Recipe::default() });
        self.placed_with(optimizer, &Options { recipe, ..options.clone() })
            .or_else(|_| self.placed_with(optimizer, options))
    }

    /// Tables first take what they like. If that leaves too little, they start again from the least that they need,
    /// which shows what the rest would like, and the search tries some splits around that.
    fn placed_with(&self, optimizer: TableOptimizer, options: &Options) -> Result<Solved<'a>, Error> {
        let (pricer, limit) = (Pricer::new(self.plain.cluster, self.setting(optimizer)), self.plain.limit);
        let placer = Placer::new(&pricer, &self.tables, &self.wishes);
        let flow = |placings| self.flow_with(placings, optimizer);
        let search = |flow: Flow<'a>| {
            let mut search = self.plain.with_tables(&flow);
            search.options = options;
            let found = search.run()?;
            Ok((Some(flow), found))
        };
        let (limit, held) = (limit as f64, |flow: &Flow| flow.tables.most(|load| load.state()));
        let roomy = (1.0 - SLACK) * limit;
        let first = match placer.within(limit).map(flow).filter(|flow| held(flow) <= roomy).map(search) {
            Some(Ok(solved)) if solved.1.chosen.peak.bytes as f64 <= roomy => return Ok(solved),
            other => other,
        };
        let lean = search(flow(placer.leanest()));
        let Ok((Some(least), found)) = &lean else { return first.into_iter().fold(lean, better) };
        let rest = found.chosen.peak.bytes as f64 - held(least);
        let unsqueezed = found.chosen.overlap;
        let mut best = first.into_iter().fold(lean, better);
        // Squeezing a small rest gains the tables nothing.
        for share in SHARES.into_iter().filter(|&share| share >= 1.0 || rest > SLACK * limit) {
            let Some(trial) = placer.within(limit - share * rest).map(flow).map(search) else { break };
            // A rest that fits only without its buckets is slower than it need be.
            let is_enough = share >= 1.0 && trial.as_ref().is_ok_and(|own| own.1.chosen.overlap == unsqueezed);
            best = better(best, trial);
            if is_enough {
                break;
            }
        }
        best
    }

    fn setting(&self, optimizer: TableOptimizer) -> Setting {
        Setting { job: self.plain.flow.job, optimizer, devices: self.plain.cluster.devices }
    }

    fn flow_with(&self, placings: Vec<Placing>, optimizer: TableOptimizer) -> Flow<'a> {
        let tables = self.tables.iter().zip(placings).map(|(table, placing)| Table { placing, ..table.clone() });
        let tables = Tables::new(tables.collect(), self.setting(optimizer));
        Flow::with_tables(
            self.plain.flow.graph,
            self.plain.flow.job,
            |own| self.plain.pinned.operators[own].is_some(),
            tables,
        )
    }

    /// For the random plan of this number, if it is to have placed tables: all do if the user asked for that, and
    /// otherwise every other one.
    pub fn random_flow(&self, number: u64, seed: u64) -> Option<Flow<'a>> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let placings = self.tables.iter().map(|table| random::placing(table, self.plain.cluster.devices, &mut rng));
        (!self.tables.is_empty() && (self.plain.options.tables.are_given() || number % 2 == 1))
            .then(|| self.flow_with(placings.collect(), self.plain.options.tables.optimizer.unwrap_or_default()))
    }
}

/// The faster of two plans, or the one that there is, or the smaller shortfall.
fn better<'a>(one: Result<Solved<'a>, Error>, other: Result<Solved<'a>, Error>) -> Result<Solved<'a>, Error> {
    let is_better = match (&one, &other) {
        (Ok(one), Ok(other)) => seconds(other) < seconds(one),
        (Err(Error::NothingFits(one)), Err(Error::NothingFits(other))) => other.least_bytes < one.least_bytes,
        (one, other) => one.is_err() && other.is_ok(),
    };
    if is_better { other } else { one }
}
