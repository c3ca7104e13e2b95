//! MindSpore's file of operator strategies.

use crate::mindspore::pins::{DATASET, Item, StrategyFile};
use crate::{Cuts, Plan};

pub(super) fn export(plan: &Plan) -> Result<String, String> {
    let own = plan.mindspore.as_ref().ok_or_else(|| {
        format!(
            "{} is no MindIR model, so MindSpore would not know its operators: plan the network's .mindir file",
            plan.model.name
        )
    })?;
    let entry = |name: &str, strategy: &Cuts| (name.to_owned(), Item { parallel_strategy: strategy.clone(), stage: 0 });
    let whole = Cuts::new(plan.inputs.iter().map(|input| vec![1; input.shape.len()]).collect(), false);
    let dataset = entry(DATASET, &whole);
    let file = StrategyFile {
        current_stage: 0,
        parallel_strategy_item: own
            .strategies
            .iter()
            .map(|it| entry(&it.name, &it.strategy))
            .chain([dataset])
            .collect(),
        parallel_out_strategy_item: own
            .strategies
            .iter()
            .filter_map(|it| Some(entry(&it.name, it.output.as_ref()?)))
            .collect(),
    };
    Ok(serde_json::to_string(&file).expect("strategies are plain data") + "\n")
}

pub(super) fn differences(plan: &Plan) -> Vec<String> {
    let Some(own) = &plan.mindspore else { return Vec::new() };
    let remarks = [
        (
            own.has_local_statistics,
            "MindSpore's batch norms take their statistics over each device's share of the batch",
        ),
        (
            !own.recomputed_cells.is_empty(),
            "marking cells renumbers the operators that functions make: if the network uses any, export it again with the cells marked, and plan that",
        ),
    ];
    remarks.into_iter().filter(|&(applies, _)| applies).map(|(_, remark)| remark.to_owned()).collect()
}
