//! The cheapest routes among all layouts of one tensor.

use std::cell::OnceCell;
use std::sync::Arc;

use itertools::Itertools;
use pulp::{Arch, Simd, WithSimd};
use rustc_hash::FxHashMap;

use crate::moves::{Arrival, Moves};
use crate::{Axes, Hop, Layout, Mesh, Move, Route, Shape};

/// Shortest paths are found from this many layouts at once, one to a vector lane.
const LANES: usize = 16;

/// Every layout of a shape on a mesh, with the priced moves between them.
pub struct Router {
    moves: Arc<Moves>,
    edges: Vec<(Arrival, f64)>,
    /// Where the edges to each layout start, and where the last end.
    starts: Vec<usize>,
    /// From each layout to every one.
    prices: Vec<OnceCell<Box<[u64]>>>,
}

impl Router {
    /// `price` gives the cost of a move from its [`Hop::volume`].
    pub fn new(shape: &Shape, mesh: &Mesh, price: impl Fn(Move, Axes, u64) -> u64) -> Self {
        let moves = Moves::of(shape, mesh);
        let shards = moves.layouts.iter().map(|layout| shape.largest_shard(layout, mesh)).collect_vec();
        let (permutes, mut known) = (moves.permutes(shape, mesh), FxHashMap::default());
        let (mut edges, mut starts) =
            (Vec::with_capacity(2 * moves.arrivals.iter().map(Vec::len).sum::<usize>()), vec![0]);
        for (to, arrivals) in moves.arrivals.iter().enumerate() {
            arrivals.iter().copied().chain(permutes.to(to)).for_each(|arrival @ Arrival { from, kind, axes }| {
                let volume = Hop::volume(kind, mesh.group_size(axes), shards[from as usize], shards[to]);
                // No move is free, so no cheapest route has a loop; and sums stay exact in an f64.
                let price = || price(kind, axes, volume).clamp(1, 1 << 48) as f64;
                edges.push((arrival, *known.entry((kind, axes, volume)).or_insert_with(price)));
            });
            starts.push(edges.len());
        }
        drop(permutes);
        Self { prices: vec![OnceCell::new(); shards.len()], moves, edges, starts }
    }

    /// A layout's number in [`Router::prices_from`].
    ///
    /// # Panics
    /// If the layout is not one of this shape on this mesh.
    pub fn index(&self, layout: &Layout) -> usize {
        self.moves.layouts.get_index_of(layout).expect("the router has every layout of its shape")
    }

    /// Finds the prices from many layouts together, which is much faster than asking for each.
    pub fn prepare(&self, sources: impl IntoIterator<Item = usize>) {
        let missing = sources.into_iter().filter(|&from| self.prices[from].get().is_none());
        for sources in missing.sorted_unstable().dedup().collect_vec().chunks(LANES) {
            let best = Arch::new().dispatch(BellmanFord { router: self, sources });
            for (lane, &from) in sources.iter().enumerate() {
                self.prices[from].get_or_init(|| best.iter().map(|own| own[lane] as i64 as u64).collect());
            }
        }
    }

    /// The price of the cheapest route from one layout to each.
    pub fn prices_from(&self, from: usize) -> &[u64] {
        self.prices[from].get().unwrap_or_else(|| {
            self.prepare([from]);
            self.prices[from].get().expect("they have just been found")
        })
    }

    pub fn route(&self, from: &Layout, to: &Layout) -> Route {
        let prices = self.prices_from(self.index(from));
        let (mut at, mut route) = (self.index(to), Route::new());
        while let Some(&(Arrival { from, kind, axes }, _)) =
            self.edges_to(at).iter().find(|(edge, price)| prices[edge.from as usize] + *price as u64 == prices[at])
        {
            route.push(Hop { kind, axes, to: self.moves.layouts[at].clone() });
            at = from as usize;
        }
        route.reverse();
        route
    }

    #[inline(always)]
    fn edges_to(&self, layout: usize) -> &[(Arrival, f64)] {
        &self.edges[self.starts[layout]..self.starts[layout + 1]]
    }
}

/// Routes are a few hops long, so this ends in a few rounds, and unlike Dijkstra's method it vectorises.
struct BellmanFord<'a> {
    router: &'a Router,
    sources: &'a [usize],
}

impl WithSimd for BellmanFord<'_> {
    /// For each layout, its price from each source.
    type Output = Vec<[f64; LANES]>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let mut best = vec![[f64::INFINITY; LANES]; self.router.prices.len()];
        self.sources.iter().enumerate().for_each(|(lane, &source)| best[source][lane] = 0.0);
        let mut unchanged = 0;
        for to in (0..best.len()).cycle() {
            let mut least = best[to];
            for (edge, price) in self.router.edges_to(to) {
                let (price, before) = (simd.splat_f64s(*price), S::as_simd_f64s(&best[edge.from as usize]).0);
                for (least, &before) in S::as_mut_simd_f64s(&mut least).0.iter_mut().zip(before) {
                    *least = simd.min_f64s(*least, simd.add_f64s(before, price));
                }
            }
            unchanged = if least == best[to] { unchanged + 1 } else { 0 };
            best[to] = least;
            if unchanged == best.len() {
                break;
            }
        }
        best
    }
}
