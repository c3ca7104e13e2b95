//! The steps of placed tables. Their buffers have no layout of their own, and the size of the fullest device's.

use shardwise_graph::DType;
use shardwise_layout::Layout;
use smallvec::smallvec;

use super::{Buffers, Lowering};
use crate::tables::TableStep;
use crate::{Action, Buffer, BufferId, Content};

/// The buffers that later steps read.
#[derive(Default)]
pub(super) struct Underway {
    values: Buffers,
    sorted: Option<BufferId>,
    asked: Option<BufferId>,
    /// Rows or gradients that are on their way.
    arriving: Option<BufferId>,
    /// By trained table.
    gradients: Buffers,
    /// How many lookups the backward pass has yet to pass.
    unreturned: usize,
}

impl Lowering<'_> {
    fn sized(&mut self, content: Content, dtype: DType, bytes: f64, resident: bool) -> BufferId {
        let (home, layout) = (self.out.program.buffers.next_idx(), Layout::repeated(&self.out.program.mesh));
        self.out.program.buffers.push(Buffer {
            content,
            layout,
            dtype,
            bytes: bytes.ceil() as u64,
            home,
            resident,
            chunk: 0,
        })
    }

    fn table_step(&mut self, step: TableStep, inputs: Buffers, outputs: Buffers) {
        self.out.step(Action::Tables(step), inputs, outputs);
        let added = self.out.program.steps.last_mut().expect("it was just added");
        added.background = matches!(step, TableStep::SendRows | TableStep::SendGradients);
    }

    /// A step that writes parcels.
    fn post(&mut self, step: TableStep, inputs: Buffers, bytes: f64) -> BufferId {
        let tables = &self.flow.tables;
        let dtype = if matches!(step, TableStep::Sort | TableStep::SendIds) { DType::I64 } else { tables.dtype() };
        let parcels = self.sized(Content::Internal(tables.tables[0].lookups[0].operator), dtype, bytes, false);
        self.table_step(step, inputs, smallvec![parcels]);
        parcels
    }

    /// Starts the forward pass, so that the rows travel while whatever needs none of them runs.
    pub(super) fn ask_tables(&mut self) {
        let (flow, mesh) = (self.flow, &self.sharding.mesh);
        let tables = &flow.tables;
        if tables.is_empty() {
            return;
        }
        self.out.serves = tables.tables[0].lookups[0].operator;
        for (table, load) in tables.tables.iter().zip(&tables.on_fullest) {
            let value = self.sized(Content::Value(table.parameter), table.element.stored_dtype(), load.values, true);
            self.underway.values.push(value);
        }
        let sources = tables.lookups().flat_map(|(_, lookup)| lookup.sources().map(move |source| (lookup, source)));
        let sources = sources.map(|(lookup, own)| self.value(own, &lookup.source_layout(own, flow, mesh))).collect();
        let sorted = self.post(TableStep::Sort, sources, 2.0 * tables.mean(|load| load.ids));
        let asked = self.post(TableStep::SendIds, smallvec![sorted], tables.most(|load| load.ids));
        let read = [asked].into_iter().chain(self.underway.values.iter().copied()).collect();
        let rows = self.post(TableStep::Read, read, tables.most(|load| load.rows));
        let arriving = self.post(TableStep::SendRows, smallvec![rows], tables.mean(|load| load.rows));
        (self.underway.sorted, self.underway.asked) = (Some(sorted), Some(asked));
        self.underway.arriving = Some(arriving);
        self.underway.unreturned = tables.lookups().filter(|(_, own)| flow.elements[own.output].gradient).count();
    }

    /// Gives every lookup its output, when the first is due.
    pub(super) fn assemble_lookups(&mut self) {
        let (flow, mesh) = (self.flow, &self.sharding.mesh);
        let Some(arriving) = self.underway.arriving.take() else { return };
        let mut outputs = Buffers::new();
        for (_, lookup) in flow.tables.lookups() {
            let output = self.out.buffer(Content::Value(lookup.output), lookup.output_layout(flow, mesh), None);
            self.copies(lookup.output).source = Some(output);
            outputs.push(output);
        }
        self.table_step(TableStep::Assemble, [arriving].into_iter().chain(self.underway.sorted).collect(), outputs);
    }

    /// Called for each trained lookup in the backward pass. By the last, all their outputs' gradients are complete.
    pub(super) fn return_gradients(&mut self) {
        let (flow, mesh) = (self.flow, &self.sharding.mesh);
        self.underway.unreturned -= 1;
        if self.underway.unreturned > 0 {
            return;
        }
        let mut inputs = Buffers::from_iter(self.underway.sorted);
        for (_, lookup) in flow.tables.lookups() {
            if let Some(gradient) = self.copies(lookup.output).gradient {
                inputs.push(self.route(lookup.output, gradient, &lookup.output_layout(flow, mesh)));
            }
        }
        let scattered = self.post(TableStep::Scatter, inputs, flow.tables.mean(|load| load.rows));
        let arriving = self.post(TableStep::SendGradients, smallvec![scattered], flow.tables.most(|load| load.rows));
        self.underway.arriving = Some(arriving);
    }

    /// Ends the backward pass.
    pub(super) fn accumulate_tables(&mut self) {
        let Some(arriving) = self.underway.arriving.take() else { return };
        let (mut written, mut terms, mut sums) = (Buffers::new(), Buffers::new(), Buffers::new());
        for (_, table, load) in self.flow.tables.trained() {
            let (content, dtype) = (Content::Gradient(table.parameter), table.element.stored_dtype());
            let mut gradient = self.sized(content, dtype, load.gradients, true);
            written.push(gradient);
            if table.is_repeated() {
                let sum = self.sized(content, dtype, load.gradients, false);
                self.out.share(sum, gradient);
                terms.push(std::mem::replace(&mut gradient, sum));
                sums.push(sum);
            }
            self.underway.gradients.push(gradient);
        }
        self.table_step(TableStep::Accumulate, [arriving].into_iter().chain(self.underway.asked).collect(), written);
        if !terms.is_empty() {
            self.table_step(TableStep::Sum, terms, sums);
        }
    }

    pub(super) fn update_tables(&mut self) {
        let mut inputs = Buffers::new();
        for ((at, table, load), gradient) in self.flow.tables.trained().zip(self.underway.gradients.clone()) {
            let moments =
                self.sized(Content::Moments(table.parameter), table.element.stored_dtype(), load.moments, true);
            inputs.extend([self.underway.values[at], gradient, moments]);
        }
        if !inputs.is_empty() {
            self.table_step(TableStep::Update, inputs, Buffers::new());
        }
    }
}
