//! What each strategy of each kind of operator costs under some settings.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;
use shardwise_cost::{Machine, Shard, Stages};
use shardwise_graph::Kept;
use shardwise_layout::{Layout, Strategy};
use shardwise_solver::Choice;
use smallvec::SmallVec;

use super::Planner;
use super::grid::Row;
use super::routes::{self, Dimensions, Places, Routes, misaligned};
use super::settings::Settings;
use super::wiring::stored_for_reshape;
use crate::recompute::Relief;
use crate::space::{Held, Holder, Pacing, Prices, scratch};

pub(super) struct Offer {
    pub row: Row,
    pub strategy: Strategy,
    pub choice: Choice,
    /// Among the routes' places: where each input's source must lie, and where each output does.
    pub reads: SmallVec<[usize; 3]>,
    pub gives: SmallVec<[Given; 1]>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Given {
    pub places: usize,
    pub misaligned: Dimensions,
}

pub(super) struct Offers<'a> {
    pub planner: &'a Planner<'a>,
    pub settings: Settings,
    pub recomputed: FixedBitSet,
    pub prices: Prices<'a>,
    known: FxHashMap<(usize, Row), Option<Rc<Offer>>>,
}

impl<'a> Offers<'a> {
    pub fn new(planner: &'a Planner<'a>, settings: Settings) -> Self {
        let Planner { search, mesh, .. } = planner;
        let recomputed = settings.recomputed(search.flow, planner.primitives);
        let prices = Prices {
            objective: search.options.objective,
            machine: Machine::new(search.cluster, mesh, Stages::ONE, search.flow.job.software),
            overlap: search.overlap,
            pacing: Pacing { relief: Relief::of(search.flow, &recomputed), ..Pacing::PLAIN },
            exchange_weight: search.exchange_weight(),
        };
        Self { planner, settings, recomputed, prices, known: FxHashMap::default() }
    }

    /// `None` if it cuts a parameter otherwise than a pin does.
    pub fn get(&mut self, kind: usize, row: Row, routes: &mut Routes) -> Option<Rc<Offer>> {
        if let Some(known) = self.known.get(&(kind, row)) {
            return known.clone();
        }
        let offer = self.price(kind, row, routes).map(Rc::new);
        self.known.entry((kind, row)).or_insert(offer).clone()
    }

    fn price(&self, kind: usize, row: Row, routes: &mut Routes) -> Option<Offer> {
        let (Planner { search, mesh, wiring, .. }, prices) = (self.planner, &self.prices);
        let (flow, (grid, _), kind) = (search.flow, &wiring.grids[kind], &wiring.kinds[kind]);
        let (node, refined) = (&flow.nodes[kind.node], &flow.nodes[kind.node].refined);
        let strategy = grid.strategy(row, refined, mesh);
        let shard = Shard::new(node, &strategy, mesh);
        let (mut cost, compute) = prices.operator(node, &strategy, &shard);
        let is_charged = |kept: &&Kept| !matches!(kept, Kept::Input(input) if !kind.feeds[*input].keeps);
        let mut bytes = prices
            .kept_bytes(node.kept().filter(is_charged).map(|kept| shard.kept_bytes(kept)).fold(0, u64::saturating_add));

        let weight = |input: usize| if kind.feeds[input].stores { shard.input_bytes[input] as f64 } else { 0.0 };
        let weights = (0..kind.feeds.len()).map(weight).sum::<f64>().max(1.0);
        let mut reads = SmallVec::new();
        for (input, feed) in kind.feeds.iter().enumerate() {
            let (shape, element) = feed.source(flow, kind.node, input);
            let mut layout = feed.carry_back(flow, refined.input(input, &strategy).value);
            if feed.is_parameter && feed.reshapes {
                let wanted = std::mem::replace(&mut layout, stored_for_reshape(shape, mesh));
                let [from, to] = [&layout, &wanted].map(|own| routes.index(Places::of(shape, own)));
                let bytes = shape.elements().saturating_mul(element.dtype.bytes());
                cost += routes.fares(prices, bytes, element.gradient).between(from, to);
            }
            if feed.pin.as_ref().is_some_and(|counts| shape.cut_counts(&layout, mesh) != *counts) {
                return None;
            }
            reads.push(routes.index(Places::of(shape, &layout)));
            if feed.stores {
                let is_kept = !feed.keeps && node.kept().any(|kept| *kept == Kept::Input(input));
                let holder = Holder {
                    shape,
                    held: Held { element, is_parameter: true, is_kept },
                    job: flow.job,
                    prices,
                    recipe: None,
                };
                let way = holder.parameter(self.settings.parameter(shape, element, layout, mesh));
                cost += way.price(prices, compute.map(|own| (own as f64 * weight(input) / weights) as u64));
                bytes = bytes.saturating_add(way.bytes);
            }
        }

        let mut gives = SmallVec::new();
        for (output, port) in refined.outputs.iter().enumerate() {
            let given = refined.output(output, &strategy).value;
            let finished = row.finish(&port.shape, &given);
            if given != finished {
                let size = |layout: &Layout| {
                    port.shape.largest_shard(layout, mesh).saturating_mul(node.outputs[output].dtype.bytes())
                };
                let finish = &routes::route(&port.shape, &given, &finished, mesh)[0];
                cost += routes::price(
                    prices,
                    finish.kind,
                    finish.axes,
                    [&given, &finished].map(size),
                    node.outputs[output].gradient,
                );
            }
            gives.push(Given {
                places: routes.index(Places::of(&port.shape, &finished)),
                misaligned: misaligned(&port.shape, &finished),
            });
        }
        let scratch = scratch(node, &strategy, &shard, mesh, |input| kind.feeds[input].is_parameter);
        Some(Offer { row, choice: Choice { row: 0, cost, bytes, scratch }, reads, gives, strategy })
    }
}
