//! Turns what the search found into what users read.

use std::cmp::Reverse;
use std::time::Instant;

use index_vec::{IndexVec, index_vec};
use itertools::Itertools;
use shardwise_cost::trace::Trace;
use shardwise_cost::{Machine, Shard};
use shardwise_graph::{OperatorId, Source, TensorId};
use shardwise_layout::{Axes, Collective, Cuts, Layout, Mesh, Placement, Strategy};
use shardwise_spmd::{Action, Buffer, Content, Flow, Holding, Node, Phase, Program, Staging, Step, When};

use crate::alternatives::Cutting;
use crate::plan_file::{
    FORMAT, ModelFacts, OperatorPlan, Packed, ParameterPlan, Pipeline, Prediction, SearchFacts, StageFigures, Transfer,
    WholeRun,
};
use crate::run::record;
use crate::search::{Candidate, Found, Search, conflicts};
use crate::{Method, Model, Plan, Shortfall, floor, tables, validation};

pub(crate) fn plan(model: &Model, search: &Search, found: &Found, start: Instant) -> Plan {
    let (flow, chosen) = (search.flow, &found.chosen);
    let (graph, mesh) = (flow.graph, &chosen.sharding.mesh);
    let operators = operators(search, chosen);
    let holdings = chosen.sharding.holdings.iter_enumerated().filter(|&(tensor, _)| flow.is_parameter(tensor));
    let parameters = holdings
        .filter_map(|(tensor, holding)| Some(parameter(flow, &chosen.sharding.staging, tensor, holding.as_ref()?)))
        .collect_vec();
    let (machine, program) = (Machine::new(search.cluster, mesh, chosen.stages, flow.job.software), &chosen.program);
    let level = |level: usize| search.cluster.levels[level].name.clone();
    let plan = Plan {
        format: FORMAT,
        model: ModelFacts {
            name: model.name.clone(),
            sizes: model.sizes(),
            samples: model.samples(),
            parameters: graph.parameters(),
            trainable_parameters: parameters.iter().filter(|own| own.trainable).map(|own| own.elements).sum(),
            forward_flops: operators.iter().map(|own| own.forward_flops).sum(),
            imbalance: flow.nodes.iter().find_map(|node| Some(node.refined.rule.routing.as_ref()?.imbalance.factor())),
            capture: model.capture.clone(),
        },
        cluster: search.cluster.clone(),
        job: flow.job,
        recipe: found.recipe.map(|recipe| recipe.to_string()),
        pins: search.options.pins.iter().map(ToString::to_string).collect(),
        mesh: mesh.sizes().to_vec(),
        pipeline: Pipeline {
            stages: chosen.stages.count,
            interleave: (program.chunks / program.stages).into(),
            microbatches: program.microbatches,
            stage_axis: chosen.stages.axis,
            level: (1..program.stages).map(|stage| machine.level_between(stage - 1, stage)).max().map(level),
            scattered_axes: chosen.sharding.staging.scattered.iter().collect(),
        },
        axis_levels: (0..mesh.rank()).map(|axis| level(machine.level(Axes::of(axis)))).collect(),
        predicted: prediction(model, search, chosen),
        baselines: found.baselines.clone(),
        without_rule: graph.operators.iter().filter(|own| !own.op.has_rule()).map(|own| own.name.clone()).collect(),
        operators,
        parameters,
        tables: None,
        unchosen_tables: None,
        mindspore: None,
        routes: chosen.program.steps.iter().flat_map(|step| transfers(flow, &chosen.program, step)).collect(),
        inputs: record::inputs(flow, &chosen.program),
        holdings: record::holdings(flow, &chosen.sharding),
        bucket_bytes: chosen.overlap.bucket_bytes,
        window_bytes: chosen.overlap.window_bytes,
        timeline: Some(Packed(Trace::of(program, flow, &machine))),
        alternatives: None,
        search: SearchFacts {
            method: search.options.search,
            conflicts: match search.options.search {
                Method::Propagate => conflicts::in_plan(flow, search.pinned, &chosen.sharding),
                _ => Vec::new(),
            },
            minimised: search.options.objective,
            objective: chosen.objective,
            lower_bound: found.lower_bound,
            meshes: found.meshes,
            unsqueezed: found.unsqueezed.clone(),
            seconds: start.elapsed().as_secs_f64(),
        },
    };
    tables::record::describe(plan, flow, mesh)
}

fn prediction(model: &Model, search: &Search, chosen: &Candidate) -> Prediction {
    let (flow, timing) = (search.flow, &chosen.timing);
    let per_second = |count: u64| count as f64 / timing.step_seconds;
    let has_time = timing.step_seconds > 0.0;
    let flops: f64 = flow.node_ids.iter().map(|&node| model_flops(&flow.nodes[node])).sum();
    let peak_flops = search.cluster.device.peak_flops(flow.job.precision.dtype()) * search.cluster.devices as f64;
    Prediction {
        step_seconds: timing.step_seconds,
        compute_seconds: timing.compute_seconds,
        exposed_communication_seconds: timing.exposed_communication_seconds,
        launch_seconds: timing.launch_seconds,
        bubble_seconds: timing.bubble_seconds,
        communication_seconds: timing.communication_seconds,
        floor_seconds: floor::seconds(flow, search.cluster),
        peak_bytes: chosen.peak.bytes,
        limit_bytes: search.limit,
        memory: chosen.peak.memory,
        samples_per_second: model.samples().filter(|_| has_time).map(per_second),
        tokens_per_second: model.tokens().filter(|_| has_time).map(per_second),
        mfu: if has_time { flops / peak_flops / timing.step_seconds } else { 0.0 },
        stages: (timing.stage_seconds.iter().zip(&chosen.peak.stage_bytes))
            .map(|(&busy_seconds, &peak_bytes)| StageFigures { busy_seconds, peak_bytes })
            .collect(),
        validation: validation::of(flow, search.cluster),
        run: search.options.tokens.zip(model.tokens()).map(|(tokens, per_step)| {
            let hours = (tokens / per_step as f64).ceil() * timing.step_seconds / 3600.0;
            let device_hours = hours * search.cluster.devices as f64;
            WholeRun {
                tokens,
                days: hours / 24.0,
                device_hours,
                cost: search.options.price.map(|price| price * device_hours),
            }
        }),
    }
}

/// A product has two operands, so backward work beyond twice its own is recomputation, which MFU does not count.
fn model_flops(node: &Node) -> f64 {
    let rule = &node.refined.rule;
    let flops = |product: &shardwise_graph::Product| {
        let backward = product.again_for.iter().filter(|inputs| node.wants(inputs)).count().min(2);
        product.factors.iter().map(|&factor| rule.factors[factor].size as f64).product::<f64>()
            * 2.0
            * (1 + backward) as f64
    };
    rule.products.iter().map(flops).sum()
}

fn operators(search: &Search, chosen: &Candidate) -> Vec<OperatorPlan> {
    let (flow, mesh) = (search.flow, &chosen.sharding.mesh);
    // Views and on-demand operators may run under several strategies; the first stands for them.
    let (program, staging) = (&chosen.program, &chosen.sharding.staging);
    let mut strategies: IndexVec<OperatorId, Option<(Strategy, u32)>> = index_vec![None; flow.graph.operators.len()];
    for step in &chosen.program.steps {
        if let Action::Call(call) = &step.action {
            strategies[call.operator]
                .get_or_insert_with(|| (Strategy(program.on_devices(&call.strategy.0)), step.chunk));
        }
    }
    let repeated = Strategy(Layout::repeated(mesh));
    let describe = |(id, strategy): (OperatorId, &Option<(Strategy, u32)>)| {
        let (own, refined) = (&flow.graph.operators[id], &flow.node(id).refined);
        let (strategy, chunk) =
            strategy.as_ref().map_or((&repeated, staging.chunk_of(id)), |(own, chunk)| (own, *chunk));
        let Cutting { strategy: counts, cuts } = cutting(search, id, strategy, mesh);
        let roots = own.inputs.iter().filter_map(|&input| flow.root_of(input)).map(|(root, _)| root);
        OperatorPlan {
            name: own.name.clone(),
            kind: own.op.kind().to_owned(),
            scope: own.scope.clone(),
            stage: program.stage_of(chunk),
            chunk,
            recomputed: staging.recomputes(id),
            strategy: counts,
            cuts,
            inputs: (refined.inputs.iter().enumerate())
                .map(|(at, port)| port.shape.notation(&refined.input(at, strategy).value))
                .collect(),
            outputs: (refined.outputs.iter().enumerate())
                .map(|(at, port)| port.shape.notation(&refined.output(at, strategy).value))
                .collect(),
            parameters: roots
                .filter(|&root| flow.is_parameter(root))
                .map(|root| flow.graph.tensors[root].name.clone())
                .collect(),
            forward_flops: refined.rule.forward_flops(),
        }
    };
    strategies.iter_enumerated().map(describe).collect()
}

pub(crate) fn cutting(search: &Search, operator: OperatorId, strategy: &Strategy, mesh: &Mesh) -> Cutting {
    let flow = search.flow;
    let cut = |&placement: &Placement| match placement {
        Placement::Cut { part, .. } => Some(search.classes.label(flow, operator, part.into())),
        Placement::Partial => Some("partial sums".to_owned()),
        Placement::Repeated => None,
    };
    let counts = flow.node(operator).refined.cut_counts(strategy, mesh);
    Cutting {
        strategy: Cuts::new(counts, flow.graph.operators[operator].op.takes_list()),
        cuts: strategy.0.placements().iter().map(cut).collect(),
    }
}

fn parameter(flow: &Flow, staging: &Staging, tensor: TensorId, holding: &Holding) -> ParameterPlan {
    let (shape, used, storage) = (&flow.shapes[tensor], &holding.used.value, &holding.storage);
    let gathered = storage.state.cut_axes() - used.cut_axes();
    let root = flow.roots[tensor].as_ref().expect("a parameter is a root");
    let is_kept = root.kept_by_consumer || staging.microbatches.is_some();
    let chunks = root
        .uses
        .iter()
        .map(|used| staging.chunk_of(used.operator))
        .chain(root.is_output.then(|| staging.chunks() - 1));
    ParameterPlan {
        name: flow.graph.tensors[tensor].name.clone(),
        elements: shape.elements(),
        trainable: flow.elements[tensor].gradient,
        stages: chunks.map(|chunk| chunk % staging.stages).sorted().dedup().collect(),
        used: shape.notation(used),
        rest: shape.notation(if is_kept { &storage.rest } else { &storage.state }),
        state: shape.notation(&storage.state),
        gathered_axes: gathered.iter().collect(),
        released_axes: if is_kept { storage.rest.cut_axes() - used.cut_axes() } else { gathered }.iter().collect(),
    }
}

fn transfers<'a>(flow: &'a Flow, program: &'a Program, step: &'a Step) -> impl Iterator<Item = Transfer> + 'a {
    let own = step.inputs.iter().zip(&step.outputs).filter_map(move |(&from, &to)| {
        let (from, to) = (&program.buffers[from], &program.buffers[to]);
        let (kind, axes, bytes) = match step.action {
            Action::Move { axes, .. } if axes == program.microbatch_axis() => return None,
            Action::Move { kind, axes } => (kind.name(), axes - program.microbatch_axis(), from.bytes),
            Action::Send => ("send", Axes::NONE, from.bytes),
            Action::Pool => ("pool", Axes::NONE, from.bytes),
            Action::Combine { combine, axes } => (Collective::combining(combine).name(), axes, from.bytes),
            Action::Halo { operator, axes, .. } => (
                "halo",
                axes,
                Shard::new(flow.node(operator), &step.halo_strategy(program), &program.mesh).halo()?.bytes,
            ),
            _ => return None,
        };
        let (tensor, [before, after]) = match (from.content, to.content) {
            (Content::Internal(operator), _) | (_, Content::Internal(operator)) => {
                (&flow.graph.operators[operator].name, Default::default())
            }
            (Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor), _) => (
                &flow.graph.tensors[tensor].name,
                [from, to].map(|own| flow.shapes[tensor].notation(&program.on_devices(&own.layout))),
            ),
        };
        Some(Transfer {
            tensor: tensor.clone(),
            gradient: matches!(to.content, Content::Gradient(_)),
            backward: step.phase != Phase::Forward,
            kind: kind.to_owned(),
            axes: axes.iter().collect(),
            group_size: program.mesh.group_size(axes),
            bytes,
            from: before,
            to: after,
            stage: program.stage_of(step.chunk),
            times: if step.when == When::Each && step.phase != Phase::Optimizer { program.microbatches } else { 1 },
        })
    });
    own.chain(tables::record::transfer(flow, &program.mesh, step))
}

pub(crate) fn shortfall(search: &Search, leanest: &Candidate) -> Shortfall {
    let graph = search.flow.graph;
    let name = |buffer: &Buffer| match buffer.content {
        Content::Value(tensor) | Content::Gradient(tensor) | Content::Moments(tensor) => {
            match search.flow.producers[tensor] {
                Some((operator, _)) => format!("the output of {}", place(search.flow, operator)),
                None => graph.tensors[tensor].name.clone(),
            }
        }
        Content::Internal(operator) => format!("what {} keeps", place(search.flow, operator)),
    };
    let live = leanest.peak.live.iter().map(|&buffer| &leanest.program.buffers[buffer]);
    let by_name = live
        .map(|buffer| (name(buffer), buffer.bytes))
        .into_grouping_map()
        .reduce(|sum, _, bytes| sum.saturating_add(bytes));
    let size_names = graph.tensors.iter().filter_map(|tensor| match &tensor.source {
        Source::Input { size_names } => Some(size_names.iter().flatten().cloned()),
        _ => None,
    });
    let options = search.options;
    let fixed = [
        ("--mesh", options.mesh.is_some()),
        ("--stages", options.stages.is_some()),
        ("--microbatches", options.microbatches.is_some()),
        ("--recompute", options.recompute.is_some()),
    ];
    Shortfall {
        least_bytes: leanest.peak.bytes,
        limit_bytes: search.limit,
        memory: leanest.peak.memory,
        largest: by_name.into_iter().sorted_by_key(|(name, bytes)| (Reverse(*bytes), name.clone())).take(3).collect(),
        devices: search.cluster.devices,
        job: search.flow.job,
        has_fixed_types: false,
        sizes: size_names.flatten().unique().collect(),
        recipe: search.options.recipe,
        pins: search.options.pins.clone(),
        fixed: fixed.into_iter().filter_map(|(name, is_given)| is_given.then_some(name)).collect(),
    }
}

/// An operator as users know it: by its module, if it has one.
pub(crate) fn place(flow: &Flow, operator: OperatorId) -> String {
    let own = &flow.graph.operators[operator];
    if own.scope.is_empty() { own.name.clone() } else { format!("{} in {}", own.op.kind(), own.scope) }
}
