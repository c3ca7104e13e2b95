//! Routes, run on numbers, give every rank its shard.

use std::collections::HashSet;

use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardwise_layout::{Hop, Layout, Mesh, Move, Route, Router, Shape};

use crate::collectives::{Array, World};
use crate::{all_layouts, cases, price};

fn random(shape: &Shape, rng: &mut SmallRng) -> Array {
    let sizes = shape.parts.iter().map(|part| part.size as usize).collect_vec();
    Array::from_shape_simple_fn(sizes, || rng.random_range(-1000..1000))
}

/// A random tensor, and each rank's shard of it. Along partial axes, ranks have unrelated terms.
fn scattered(world: &World, layout: &Layout, rng: &mut SmallRng) -> (Array, Vec<Array>) {
    let terms = world.ranks().map(|_| random(world.shape, rng)).collect_vec();
    let term = |rank| &terms[world.group(rank, world.mesh.axes() - layout.partial_axes())[0]];
    let shards = world.ranks().map(|rank| world.piece(term(rank), layout, world.mesh.axes(), rank)).collect();
    (world.sum(&terms, 0, layout.partial_axes()), shards)
}

/// Runs the route between every two layouts, and gives the kinds of move that occurred.
fn run_all(shape: &Shape, mesh: &Mesh, route: impl Fn(&Layout, &Layout) -> Route) -> HashSet<Move> {
    let (world, layouts) = (World { shape, mesh }, all_layouts(shape, mesh));
    let (mut kinds, mut rng) = (HashSet::new(), SmallRng::seed_from_u64(1));
    for from in &layouts {
        let (whole, start) = scattered(&world, from, &mut rng);
        for to in &layouts {
            let route = route(from, to);
            kinds.extend(route.iter().map(|hop| hop.kind));
            let (at, end) =
                route.iter().fold((from, start.clone()), |(at, arrays), hop| (&hop.to, world.run(&arrays, at, hop)));
            assert_eq!(at, to);
            for rank in world.ranks() {
                let (got, due) = (world.sum(&end, rank, to.partial_axes()), world.piece(&whole, to, mesh.axes(), rank));
                assert_eq!(got, due, "{} on {mesh} by {route:?}", shape.notation(from));
            }
        }
    }
    kinds
}

#[test]
fn the_cheapest_routes_give_the_right_shards() {
    let run = |(shape, mesh): (Shape, Mesh)| {
        let router = Router::new(&shape, &mesh, |kind, axes, volume| price(&mesh, kind, axes, volume));
        run_all(&shape, &mesh, |from, to| router.route(from, to))
    };
    let kinds = cases().flat_map(run).map(Move::name).unique().sorted().collect_vec();
    assert_eq!(kinds, ["all_gather", "all_reduce", "all_to_all", "permute", "reduce_scatter", "slice", "zero"]);
}

#[test]
fn direct_routes_give_the_right_shards() {
    let run = |(shape, mesh): (Shape, Mesh)| run_all(&shape, &mesh, |from, to| Hop::direct(&shape, from, to));
    let kinds = cases().flat_map(run).map(Move::name).unique().sorted().collect_vec();
    assert_eq!(kinds, ["all_gather", "all_reduce", "reduce_scatter", "slice", "zero"]);
}

#[test]
fn ranges_are_nested_chunks_and_rank_0_has_the_largest() {
    for (shape, mesh) in cases() {
        let (world, whole) = (World { shape: &shape, mesh: &mesh }, random(&shape, &mut SmallRng::seed_from_u64(2)));
        for (layout, rank) in all_layouts(&shape, &mesh).into_iter().cartesian_product(world.ranks()) {
            let ranges = shape.ranges(&layout, &mesh, rank as u64);
            let shard = whole.slice_each_axis(|own| {
                let range = &ranges[own.axis.index()];
                (range.start as usize..range.end as usize).into()
            });
            assert_eq!(shard, world.piece(&whole, &layout, mesh.axes(), rank));
            let (elements, largest) = (shard.len() as u64, shape.largest_shard(&layout, &mesh));
            assert!(elements == largest || (rank > 0 && elements < largest));
        }
    }
}

#[test]
fn a_route_between_cut_layouts_never_holds_the_whole_tensor() {
    let (shape, mesh, [x, y]) = (Shape::plain([16, 16, 16]), Mesh::new([4, 2]).unwrap(), [0, 1]);
    let from = Layout::repeated(&mesh).cut(0, [y]).cut(2, [x]);
    let to = Layout::repeated(&mesh).cut(1, [x, y]);
    let route = Router::new(&shape, &mesh, |kind, axes, volume| price(&mesh, kind, axes, volume)).route(&from, &to);
    let held = route.iter().map(|hop| (hop.kind.name(), shape.largest_shard(&hop.to, &mesh))).collect_vec();
    assert_eq!(held, [("all_to_all", 512), ("all_to_all", 512)]);
}

/// DTensor cuts no dimension of several parts unevenly.
#[test]
fn an_activation_is_spread_where_a_parameter_could_not_be_stored() {
    let (shape, mesh) = (Shape::split([[3, 7]]), Mesh::new([4]).unwrap());
    let spread =
        [Shape::spread, Shape::spread_freely].map(|it| it(&shape, &Layout::repeated(&mesh), mesh.axes(), &mesh));
    assert_eq!(spread.map(|layout| shape.notation(&layout)), ["[3*7]", "[3*7@0]"]);
}
