//! The price of each link, for every row of its producer and of its consumer.

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use shardwise_layout::Router;

use super::Space;
use super::blueprint::{End, LinkKind, RouterId};

/// For each row at one end of a link, the router's numbers for the layouts of the value and of its gradient.
#[derive(PartialEq, Eq, Hash)]
struct Stops {
    values: Vec<usize>,
    gradients: Vec<usize>,
}

impl Space<'_> {
    /// Hands each distinct table to `take`, with the kinds of link that have it. Routers are large, so one at a time
    /// is made for this.
    pub(super) fn each_table(&self, mut take: impl FnMut(&[usize], Vec<u64>)) {
        let kinds = &self.blueprint.link_kinds;
        let by_router = (0..kinds.len()).sorted_by_key(|&link| kinds[link].router).collect_vec();
        for links in by_router.chunk_by(|&a, &b| kinds[a].router == kinds[b].router) {
            let router = self.router(kinds[links[0]].router);
            let (mut stops, mut known) = (IndexSet::<_, FxBuildHasher>::default(), FxHashMap::default());
            let mut place = |end| *known.entry(end).or_insert_with(|| stops.insert_full(self.stops(&router, end)).0);
            let key = |&link: &usize| {
                let LinkKind { from, to, gradient, again, .. } = &kinds[link];
                ((place(from), place(to), *gradient, *again), link)
            };
            let keyed = links.iter().map(key).sorted_unstable().collect_vec();
            let tables = || keyed.chunk_by(|a, b| a.0 == b.0).map(|alike| (alike[0].0, alike));
            let sources = tables().flat_map(|((from, to, gradient, _), _)| {
                stops[from].values.iter().chain(stops[to].gradients.iter().filter(move |_| gradient))
            });
            router.prepare(sources.copied());
            for ((from, to, ..), alike) in tables() {
                let table = self.table(&router, &kinds[alike[0].1], &stops[from], &stops[to]);
                take(&alike.iter().map(|&(_, link)| link).collect_vec(), table);
            }
        }
    }

    pub(super) fn router(&self, id: RouterId) -> Router {
        let kind = &self.blueprint.routers[id];
        let price = |hop, axes, volume: u64| self.prices.hop(hop, axes, volume as f64 * kind.unit_bytes as f64);
        Router::new(&kind.shape, self.prices.mesh(), price)
    }

    fn stops(&self, router: &Router, end: &End) -> Stops {
        let layouts = self.domains[end.kind].layouts(self.flow, end.side);
        let layouts = layouts.map(|layouts| layouts.renumber(|part| end.parts[usize::from(part)]));
        let (values, gradients) = layouts.map(|own| (router.index(&own.value), router.index(&own.gradient))).unzip();
        Stops { values, gradients }
    }

    /// The value's route, and its gradient's route back.
    fn table(&self, router: &Router, link: &LinkKind, from: &Stops, to: &Stops) -> Vec<u64> {
        let back = to.gradients.iter().filter(|_| link.gradient).map(|&own| router.prices_from(own)).collect_vec();
        // Most routes lead to or from a product, and are taken again when it is.
        let times = if link.again { 2.0 } else { 1.0 + self.prices.pacing.relief.products };
        let mut table = Vec::with_capacity(from.values.len() * to.values.len());
        for (&value, &gradient) in from.values.iter().zip(&from.gradients) {
            let (row, prices) = (table.len(), router.prices_from(value));
            // Prices are far below 2^63, and signed numbers convert faster.
            table.extend(to.values.iter().map(|&to| (times * prices[to] as i64 as f64) as i64 as u64));
            table[row..].iter_mut().zip(&back).for_each(|(price, back)| *price += back[gradient]);
        }
        table
    }
}
