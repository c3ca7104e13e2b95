//! MindSpore's strategy files as pins.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use shardwise_graph::{Graph, TensorId};
use shardwise_import::mindir::{Family, Primitive, RECOMPUTED};

use crate::{Cuts, Pin};

/// The operator that hands out the inputs.
pub(crate) const DATASET: &str = "Default/_VirtualDataset-op0";
/// Training puts fewer cells around a network.
const MOST_WRAPPERS: usize = 8;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StrategyFile {
    #[serde(default)]
    pub current_stage: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parallel_out_strategy_item: BTreeMap<String, Item>,
    pub parallel_strategy_item: BTreeMap<String, Item>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Item {
    pub parallel_strategy: Cuts,
    #[serde(default)]
    pub stage: u64,
}

pub(crate) fn read(text: &str) -> Result<Vec<Pin>, String> {
    let StrategyFile { parallel_strategy_item: items, parallel_out_strategy_item: mut outputs, .. } =
        serde_json::from_str(text).map_err(|cause| {
            format!("this is not MindSpore's file of operator strategies, which set_op_strategy_config saves: {cause}")
        })?;
    if let Some((name, _)) = items.iter().find(|(_, item)| item.stage > 0) {
        return Err(format!("{name} is in a later stage of a pipeline, and a MindIR model is planned as one stage"));
    }
    let operators = items.into_iter().filter(|(name, _)| !name.contains("/_Virtual"));
    let pin = |(glob, item): (String, Item)| Pin {
        output: outputs.remove(&glob).map(|own| own.parallel_strategy),
        glob,
        strategy: item.parallel_strategy,
    };
    let pins = operators.map(pin).collect();
    outputs.keys().next().map_or(Ok(pins), |name| Err(format!("{name} has an output strategy, but no strategy")))
}

/// Pins that name MindSpore's operators, as pins of the graph's: without a training wrapper's levels in their names, and
/// with counts for the operators' own inputs. Those that say nothing are dropped: a reshape's, and that of an operator
/// that no output depends on.
pub(super) fn translate(pins: &[Pin], graph: &Graph, primitives: &[Primitive]) -> Vec<Pin> {
    let translate = |(pin, primitive): (&Pin, Option<&Primitive>)| {
        let Some(primitive) = primitive else { return Some(pin.clone()) };
        let (operator, given) = (&graph.operators[primitive.operator?], pin.strategy.per_input());
        if primitive.family == Family::Reshape && given.iter().flatten().all(|&count| count == 1) {
            return None;
        }
        let of_input = |(input, &tensor): (usize, &TensorId)| {
            let own = primitive.operands.iter().zip(&given).find(|(operand, _)| operand.input == Some(input));
            padded(own.map(|(_, counts)| counts), graph.tensors[tensor].ty.shape.len())
        };
        let strategy = match is_shaped_for(pin, primitive) {
            true => Cuts::new(operator.inputs.iter().enumerate().map(of_input).collect(), false),
            false => pin.strategy.clone(),
        };
        Some(Pin { glob: operator.name.clone(), strategy, output: pin.output.clone() })
    };
    pins.iter().zip(named(pins, primitives)).filter_map(translate).collect()
}

/// The counts of the first `rank` dimensions. Those that are not given are whole.
pub(super) fn padded(counts: Option<&Vec<u64>>, rank: usize) -> Vec<u64> {
    counts.into_iter().flatten().copied().chain(std::iter::repeat(1)).take(rank).collect()
}

fn is_shaped_for(pin: &Pin, primitive: &Primitive) -> bool {
    pin.strategy.per_input().iter().map(Vec::len).eq(primitive.operands.iter().map(|operand| operand.rank))
}

/// The primitive that each pin names, if it names one.
fn named<'a>(pins: &[Pin], primitives: &'a [Primitive]) -> Vec<Option<&'a Primitive>> {
    let plain = |name: &str| name.strip_prefix(RECOMPUTED).unwrap_or(name).to_owned();
    let by_name: FxHashMap<_, _> =
        primitives.iter().filter(|_| !pins.is_empty()).map(|own| (plain(&own.name), own)).collect();
    let find = |pin: &Pin, levels: usize| {
        let name = plain(&pin.glob);
        let (root, cells) = name.split_once('/')?;
        by_name.get(&format!("{root}/{}", cells.splitn(levels + 1, '/').nth(levels)?)).copied()
    };
    // One number for all, since a name that has lost a level of its own may well be another operator's.
    let deepest = pins.iter().map(|pin| pin.glob.matches('/').count()).max().unwrap_or(0).min(MOST_WRAPPERS);
    let found = |levels| pins.iter().map(|pin| find(pin, levels).or_else(|| find(pin, 0))).collect_vec();
    (0..=deepest).map(found).min_by_key(|found| found.iter().filter(|own| own.is_none()).count()).unwrap_or_default()
}
