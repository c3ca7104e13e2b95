//! Joins the neighbouring axes that a plan never tells apart, so that 2x2x2x2x2x2 reads as 8x8.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use shardwise_layout::{Axes, Layout, Placement};
use shardwise_spmd::{Action, Program, Sharding};

use crate::search::meshes;

pub(super) fn join_axes(sharding: &mut Sharding, program: &mut Program) {
    let rank = sharding.mesh.rank();
    let mut firsts = Axes::of(0);
    let mut apart =
        |differs: &dyn Fn(usize) -> bool| firsts = firsts | (1..rank).filter(|&axis| differs(axis)).collect();
    layouts(sharding, program)
        .for_each(|layout| apart(&|axis| !goes_on(layout.placements()[axis - 1], layout.placements()[axis])));
    groups(program).for_each(|axes| apart(&|axis| axes.contains(axis - 1) != axes.contains(axis)));

    let sizes = firsts
        .iter()
        .chain([rank])
        .tuple_windows()
        .map(|(first, end)| sharding.mesh.group_size((first..end).collect()));
    let mesh = meshes::mesh(sizes.collect());
    let joined = |axes: Axes| firsts.iter().positions(|first| axes.contains(first)).collect::<Axes>();
    let join = |layout: &Layout| {
        let cuts = firsts.iter().map(|first| layout.placements()[first]).zip(0..).sorted();
        let cut = |joined: Layout, (placement, axis)| match placement {
            Placement::Cut { part, .. } => joined.cut(part, [axis]),
            _ => joined,
        };
        cuts.fold(Layout::repeated(&mesh), cut).partial(joined(layout.partial_axes()))
    };
    let mut known = FxHashMap::default();
    for layout in layouts(sharding, program) {
        *layout = known.entry(layout.clone()).or_insert_with_key(join).clone();
    }
    groups(program).for_each(|axes| *axes = joined(*axes));
    (sharding.mesh, program.mesh) = (mesh.clone(), mesh);
}

fn goes_on(outer: Placement, inner: Placement) -> bool {
    match outer {
        Placement::Cut { part, depth } => inner == Placement::Cut { part, depth: depth + 1 },
        uncut => inner == uncut,
    }
}

fn layouts<'a>(sharding: &'a mut Sharding, program: &'a mut Program) -> impl Iterator<Item = &'a mut Layout> {
    let strategies = sharding.strategies.iter_mut().flatten().map(|strategy| &mut strategy.0);
    let held = sharding.holdings.iter_mut().flatten();
    let held = held
        .flat_map(|own| [&mut own.used.value, &mut own.used.gradient, &mut own.storage.rest, &mut own.storage.state]);
    let calls = program.steps.iter_mut().filter_map(|step| match &mut step.action {
        Action::Call(call) => Some(&mut call.strategy.0),
        _ => None,
    });
    strategies.chain(held).chain(calls).chain(program.buffers.iter_mut().map(|buffer| &mut buffer.layout))
}

fn groups(program: &mut Program) -> impl Iterator<Item = &mut Axes> {
    program.steps.iter_mut().filter_map(|step| match &mut step.action {
        Action::Move { axes, .. } | Action::Combine { axes, .. } | Action::Halo { axes, .. } => Some(axes),
        _ => None,
    })
}
