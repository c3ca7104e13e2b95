//! What a placed operator communicates, computes and holds.

use itertools::{Itertools, izip};
use shardwise_cost::{Machine, Shard, weighted_bytes};
use shardwise_graph::{Combine, Kept, Traffic};
use shardwise_layout::{Axes, Collective, Cuts, Hop, Move};
use shardwise_spmd::Pass;

use super::placed::{Leg, Placed, legs};
use super::{Answer, Exchange, Figures, KeptTensor, Lookup, Operator, Origin};
use crate::{Cluster, Software, Stages};

/// One operator, placed on one machine.
struct Run<'a> {
    operator: &'a Operator,
    placed: &'a Placed,
    machine: Machine<'a>,
    shard: Shard<'a>,
    lookup: Option<Lookup>,
}

fn total(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

fn bytes_of(exchanges: &[Exchange]) -> u64 {
    total(exchanges.iter().map(|exchange| exchange.bytes))
}

/// The bytes that are weighed: an all-gather sends what it gathers, not just what enters it.
fn sent(exchanges: &[Exchange]) -> f64 {
    let copies = |own: &Exchange| if own.kind == Collective::AllGather.name() { own.group_size } else { 1 };
    exchanges.iter().map(|own| own.bytes as f64 * copies(own) as f64).sum()
}

impl Leg {
    /// The move that takes the gradient back. Every repeat of a value gets all of its gradient, so what an all-reduce
    /// or an all-gather made whole needs no sum.
    fn transposed(self) -> Self {
        let kind = match self.kind {
            Move::Slice | Move::Exchange(Collective::ReduceScatter) => Move::Exchange(Collective::AllGather),
            Move::Zero | Move::Exchange(Collective::AllReduce | Collective::AllGather) => Move::Slice,
            exchange => exchange,
        };
        Self { kind, before: self.after, after: self.before, ..self }
    }
}

impl Operator {
    pub(super) fn answer(&self, cluster: &Cluster, strategy: &Cuts, placed: &Placed, rank: u64) -> Answer {
        let (mesh, shard) = (&placed.mesh, Shard::new(&self.node, &placed.strategy, &placed.mesh));
        let (machine, lookup) =
            (Machine::new(cluster, mesh, Stages::ONE, Software::default()), self.lookup(placed, &shard, rank));
        let run = Run { operator: self, placed, machine, shard, lookup };
        let (collectives, kept) = (run.forward(), run.kept());
        let (activations, parameters) = run.backward();
        let figures = run.figures(&collectives, &activations, &parameters, &kept);
        let (inputs, outputs) = self.shards(placed, rank);
        Answer {
            kind: self.kind.clone(),
            rule: self.node.refined.rule.to_string(),
            strategy: Cuts::new(strategy.per_input(), self.op.takes_list()),
            out_strategy: Cuts::new(
                placed.outputs.iter().map(|own| own.shape.cut_counts(&own.layout, mesh)).collect(),
                false,
            ),
            cluster: cluster.name.clone(),
            devices: cluster.devices,
            mesh: mesh.sizes().to_vec(),
            rank,
            inputs,
            outputs,
            collectives,
            backward_collectives: [activations, parameters].concat(),
            kept,
            lookup,
            figures,
        }
    }
}

impl Run<'_> {
    /// `volume` is what the collective is priced by, which includes the padding of uneven shards.
    fn exchange(&self, collective: Collective, axes: Axes, bytes: u64, volume: u64, carries: String) -> Exchange {
        let (kind, group_size) = (collective.name(), self.placed.mesh.group_size(axes));
        let seconds = self.machine.collective_seconds(collective, axes, volume as f64);
        Exchange { kind, group_size, bytes, axes: axes.iter().collect(), carries, seconds }
    }

    fn along(&self, legs: impl IntoIterator<Item = Leg>, element_bytes: u64, carries: String) -> Vec<Exchange> {
        let exchange = |Leg { kind, axes, before, after }| {
            let Move::Exchange(collective) = kind else { return None };
            let volume = Hop::volume(kind, self.placed.mesh.group_size(axes), before, after);
            let [bytes, volume] = [before, volume].map(|elements| elements.saturating_mul(element_bytes));
            Some(self.exchange(collective, axes, bytes, volume, carries.clone()))
        };
        legs.into_iter().filter_map(exchange).collect()
    }

    /// The rounds of statistics of a pass.
    fn statistics(&self, pass: Pass) -> Vec<Exchange> {
        let axes = self.operator.node.refined.statistics_axes(&self.placed.strategy);
        let rounds = if axes.is_empty() || self.placed.keeps_own { &[] } else { self.operator.node.rounds(pass) };
        let round = |&how: &Combine| {
            let (dtype, elements) = self.operator.node.share(pass, how, &self.placed.strategy, &self.placed.mesh);
            let bytes = elements.saturating_mul(dtype.bytes());
            let carries = match how {
                Combine::Route(leg) => format!("tokens ({leg:?})"),
                _ => format!("statistics ({how:?})"),
            };
            self.exchange(Collective::combining(how), axes, bytes, bytes, carries.to_lowercase())
        };
        rounds.iter().map(round).collect()
    }

    /// The exchanges of a pass between neighbours along a windowed dimension.
    fn halos(&self, pass: Pass) -> Vec<Exchange> {
        let Some(halo) = self.shard.halo().filter(|halo| halo.bytes > 0) else { return Vec::new() };
        let exchange =
            self.exchange(Collective::Permute, halo.axes, halo.bytes, halo.bytes, "halo of input 0".to_owned());
        vec![exchange; if pass == Pass::Forward { 1 } else { halo.backward_exchanges as usize }]
    }

    fn forward(&self) -> Vec<Exchange> {
        let outputs =
            izip!(0.., &self.placed.outputs, &self.operator.node.outputs).flat_map(|(index, finished, element)| {
                self.along(finished.legs.iter().copied(), element.dtype.bytes(), format!("output {index}"))
            });
        self.halos(Pass::Forward).into_iter().chain(self.statistics(Pass::Forward)).chain(outputs).collect()
    }

    /// The collectives that sum the gradients of parameters come apart from the others, and second.
    fn backward(&self) -> (Vec<Exchange>, Vec<Exchange>) {
        let (node, mut others, mut parameters) = (&self.operator.node, Vec::new(), Vec::new());
        if !node.has_backward() {
            return (others, parameters);
        }
        for (index, finished, element) in izip!(0.., &self.placed.outputs, &node.outputs).filter(|own| own.2.gradient) {
            let back = finished.legs.iter().rev().map(|leg| leg.transposed());
            others.extend(self.along(back, element.dtype.bytes(), format!("gradient of output {index}")));
        }
        others.extend([self.statistics(Pass::Backward), self.halos(Pass::Backward)].concat());
        for (index, (shape, layouts), element) in
            izip!(0.., &self.placed.inputs, &node.inputs).filter(|own| own.2.gradient)
        {
            let (axes, carries) = (layouts.gradient.partial_axes(), format!("gradient of input {index}"));
            let sums = match self.sparse_gradient_bytes().filter(|_| index == 0 && !axes.is_empty()) {
                // Each device has touched other rows, so they are gathered and not added in place.
                Some(bytes) => {
                    vec![self.exchange(Collective::AllGather, axes, bytes, bytes, format!("sparse {carries}"))]
                }
                None => {
                    let legs = legs(shape, &layouts.gradient, &layouts.gradient.summed(), &self.placed.mesh);
                    self.along(legs, element.dtype.bytes(), carries)
                }
            };
            if self.operator.inputs[index].origin == Origin::Parameter { &mut parameters } else { &mut others }
                .extend(sums);
        }
        (others, parameters)
    }

    /// The touched rows of a table with a sparse gradient, each with its index.
    fn sparse_gradient_bytes(&self) -> Option<u64> {
        let node = &self.operator.node;
        let lookup = self.lookup.filter(|lookup| lookup.sparse_gradient && node.inputs[0].gradient)?;
        Some(lookup.rows_touched.saturating_mul(lookup.row_bytes + node.inputs[1].dtype.bytes()))
    }

    /// What the device holds of an input: its shard, or the cached share of a table in host memory.
    fn held_bytes(&self, input: usize) -> u64 {
        let (shape, layouts) = &self.placed.inputs[input];
        let elements = shape.largest_shard(&layouts.value, &self.placed.mesh);
        let bytes = elements.saturating_mul(self.operator.node.inputs[input].dtype.bytes());
        match self.operator.table.as_ref().and_then(|table| table.host).zip(self.lookup).filter(|_| input == 0) {
            Some((host, lookup)) => (host.cache * (bytes / lookup.row_bytes) as f64).ceil() as u64 * lookup.row_bytes,
            None => bytes,
        }
    }

    /// Missed rows come over the host link, and their gradients go back.
    fn host_link_bytes(&self) -> u64 {
        let Some((host, lookup)) = self.operator.table.as_ref().and_then(|table| table.host).zip(self.lookup) else {
            return 0;
        };
        let dense = if self.operator.node.inputs[0].gradient { self.shard.input_bytes[0] } else { 0 };
        let bytes =
            total([lookup.rows_read.saturating_mul(lookup.row_bytes), self.sparse_gradient_bytes().unwrap_or(dense)]);
        ((1.0 - host.hit_rate) * bytes as f64).round() as u64
    }

    fn kept(&self) -> Vec<KeptTensor> {
        let describe = |kept: &Kept| match *kept {
            Kept::Input(input) => KeptTensor { what: format!("input {input}"), bytes: self.held_bytes(input) },
            Kept::Output(output) => KeptTensor { what: format!("output {output}"), bytes: self.shard.kept_bytes(kept) },
            Kept::Extra { dtype, .. } => {
                KeptTensor { what: format!("{dtype} by-product"), bytes: self.shard.kept_bytes(kept) }
            }
        };
        self.operator.node.kept().sorted_by_key(|kept| matches!(kept, Kept::Extra { .. })).map(describe).collect()
    }

    /// Inputs and outputs are live together. Then only parameters stay, while each move holds its source and its result.
    fn inference_memory_bytes(&self) -> u64 {
        let (operator, inputs) = (self.operator, 0..self.placed.inputs.len());
        let is_view = operator.node.refined.rule.traffic == Traffic::View;
        let outputs = total(self.shard.output_bytes.iter().copied());
        let running = total(inputs.clone().map(|input| self.held_bytes(input)).chain((!is_view).then_some(outputs)));
        let parameters = inputs.filter(|&input| operator.inputs[input].origin == Origin::Parameter);
        let parameters = total(parameters.map(|input| self.held_bytes(input)));
        let moving = izip!(&self.placed.outputs, &operator.node.outputs, &self.shard.output_bytes).flat_map(
            |(finished, element, own)| {
                let copying = finished.legs.iter().filter(|leg| leg.kind != Move::Exchange(Collective::AllReduce));
                copying.map(move |leg| {
                    total([parameters, outputs - own, (leg.before + leg.after).saturating_mul(element.dtype.bytes())])
                })
            },
        );
        moving.fold(running, u64::max)
    }

    fn figures(
        &self,
        forward: &[Exchange],
        others: &[Exchange],
        parameters: &[Exchange],
        kept: &[KeptTensor],
    ) -> Figures {
        let device = self.machine.device;
        let [ahead, mut back] = [Pass::Forward, Pass::Backward].map(|pass| self.shard.work(pass));
        if let Some(bytes) = self.sparse_gradient_bytes() {
            back.bytes += bytes as f64 - self.shard.input_bytes[0] as f64;
        }
        let rounds = self.statistics(Pass::Forward).len() + self.statistics(Pass::Backward).len();
        let rounds = (0..rounds).map(|_| (Pass::Forward, self.shard.round_work()));
        let passes = [(Pass::Forward, ahead), (Pass::Backward, back)].into_iter().chain(rounds);
        let compute: f64 = passes.map(|(pass, work)| self.machine.call_seconds(&self.shard, pass, work)).sum();
        let communication: f64 = forward.iter().chain(others).chain(parameters).map(|exchange| exchange.seconds).sum();
        let host_link_bytes = self.host_link_bytes();
        let slices = (0..self.placed.inputs.len()).map(|input| self.held_bytes(input) as f64).sum();
        let backward_communication_bytes = total([bytes_of(others), bytes_of(parameters)]);
        Figures {
            forward_communication_bytes: bytes_of(forward),
            backward_communication_bytes,
            parameter_gradient_bytes: bytes_of(parameters),
            forward_flops: ahead.flops as u128,
            backward_flops: back.flops as u128,
            forward_bytes: ahead.bytes as u64,
            backward_bytes: back.bytes as u64,
            host_link_bytes,
            training_memory_bytes: total(kept.iter().map(|kept| kept.bytes)),
            inference_memory_bytes: self.inference_memory_bytes(),
            seconds: compute + communication + host_link_bytes as f64 / device.host_bandwidth,
            weighted_bytes: weighted_bytes(slices, sent(forward) + host_link_bytes as f64, sent(parameters)),
        }
    }
}
