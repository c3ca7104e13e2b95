//! Every strategy of every example operator gives the uncut outputs and gradients.

use std::sync::Arc;

use itertools::{Itertools, izip};
use rayon::prelude::*;
use shardwise_graph::{Graph, Kept, Source};
use shardwise_layout::{Layout, PartId, Placement, Strategy};

use crate::example::Example;
use crate::harness::{Trial, mesh};
use crate::table::examples;

/// The operator alone, with a parameter for each float input. All are trained, or only one.
fn graph(example: &Example, only: Option<usize>) -> Graph {
    let mut graph = Graph::default();
    let input = |(index, ty, values): (usize, &shardwise_graph::TensorType, &shardwise_graph::Values)| {
        let trainable = only.is_none_or(|only| only == index);
        let source = if ty.dtype.is_float() { Source::Parameter { trainable } } else { Source::Constant };
        let tensor = graph.add_tensor(format!("input {index}"), ty.clone(), source);
        graph.tensors[tensor].values = Some(Arc::new(values.clone()));
        tensor
    };
    let inputs = izip!(0.., &example.input_types, &example.inputs).map(input).collect_vec();
    graph.outputs = graph.add_operator("example", "", example.op.clone(), &inputs).unwrap();
    graph
}

fn every_strategy_agrees_on(mesh_sizes: &str, only: Option<usize>) {
    let mesh = mesh(mesh_sizes);
    examples().par_iter().filter(|example| only.is_none_or(|only| only < example.inputs.len())).for_each(|example| {
        let graph = graph(example, only);
        let trial = Trial::planned(&graph);
        let refined = &trial.flow.nodes[0].refined;
        let mut operands =
            refined.rule.keeps.iter().map(|keep| &keep.what).filter(|it| !matches!(it, Kept::Extra { .. }));
        assert!(operands.all_unique(), "{:?} keeps an operand twice", example.op);
        let cuts = refined.cuttable().map(|factor| Placement::cut(factor as PartId));
        let options =
            cuts.chain([Placement::Repeated]).chain(refined.rule.linear.then_some(Placement::Partial)).collect_vec();
        for (seed, layout) in (0..).zip(Layout::combinations(&mesh, |_| options.clone())) {
            let program = trial.with_strategies(&mesh, seed, &[Strategy(layout.clone())]);
            if let Err(error) = trial.verified(&program) {
                panic!("{:?} ({}) under {layout:?}: {error}", example.op, refined.rule);
            }
        }
    });
}

#[test]
fn every_strategy_agrees_on_2() {
    every_strategy_agrees_on("2", None);
}

#[test]
fn every_strategy_agrees_on_3() {
    every_strategy_agrees_on("3", None);
}

#[test]
fn every_strategy_agrees_on_2x2() {
    every_strategy_agrees_on("2x2", None);
}

#[test]
fn every_strategy_agrees_on_2x2x2() {
    every_strategy_agrees_on("2x2x2", None);
}

/// What is kept and what is exchanged depend on which gradients are needed.
#[test]
fn every_strategy_agrees_when_one_input_alone_is_trained() {
    (0..5).for_each(|input| every_strategy_agrees_on("2", Some(input)));
}
