//! What the steps of placed tables must read and write, and that their blocks make up the tables.

use itertools::Itertools;
use shardwise_layout::Layout;

use super::{Checked, Checker, Fact, ensure};
use crate::tables::{Block, Lookup, Table, TableStep};
use crate::{BufferId, Content};

/// The blocks are in order, of whole rows or of whole columns, and each on a device of its own.
pub fn check_blocks(table: &Table, devices: u64) -> Result<(), String> {
    let blocks = &table.placing.blocks;
    if table.is_repeated() {
        ensure!(blocks.is_empty() && table.placing.cache.is_none(), "it is repeated, and has blocks or a cache");
        return Ok(());
    }
    ensure!(blocks.iter().all(|block| block.device < devices), "it has a block on none of the {devices} devices");
    ensure!(blocks.iter().map(|block| block.device).all_unique(), "it has two blocks on one device");
    let tiles = |along: fn(&Block) -> [&std::ops::Range<u64>; 2], [length, across]: [u64; 2]| {
        let next = |end, [own, other]: [&std::ops::Range<u64>; 2]| {
            (own.start == end && own.end > end && *other == (0..across)).then_some(own.end)
        };
        blocks.iter().map(along).try_fold(0, next) == Some(length)
    };
    let (rows, columns) = (table.rows, table.columns);
    let is_covered = tiles(|own| [&own.rows, &own.columns], [rows, columns])
        || tiles(|own| [&own.columns, &own.rows], [columns, rows]);
    ensure!(is_covered, "its blocks do not make up its {rows} rows of {columns} columns");
    Ok(())
}

impl Checker<'_> {
    pub(super) fn table_step(&mut self, step: TableStep, inputs: &[BufferId], outputs: &[BufferId]) -> Checked {
        use TableStep::*;
        let (flow, mesh) = (self.flow, &self.program.mesh);
        let (tables, whole) = (&flow.tables, Layout::repeated(mesh));
        ensure!(!tables.is_empty() && tables.setting.devices == mesh.devices(), "no table is placed on its devices");
        ensure!(
            self.program.chunks == 1 && self.program.microbatches == 1,
            "it is one of several chunks or microbatches"
        );
        let earlier: &[_] = match step {
            Sort | Sum | Update => &[],
            SendIds | Scatter => &[Sort],
            Read => &[SendIds],
            SendRows => &[Read],
            Assemble => &[SendRows, Sort],
            SendGradients => &[Scatter],
            Accumulate => &[SendGradients, SendIds],
        };
        let (parcels, inputs) = inputs.split_at_checked(earlier.len()).ok_or("it lacks an input")?;
        for (&own, &due) in parcels.iter().zip(earlier) {
            ensure!(self.facts[own] == Some(Fact::Parcels(due)), "it lacks what the step {due:?} gives");
        }
        let output = |lookup: &Lookup| lookup.output_layout(flow, mesh);
        let trained = || tables.trained().map(|(_, table, _)| table);
        match step {
            Sort => {
                let sources = tables.lookups().flat_map(|(_, own)| own.sources().map(move |source| (own, source)));
                for (id, (lookup, source)) in paired(inputs, sources)? {
                    self.expect_operand(id, Content::Value, source, lookup.source_layout(source, flow, mesh))?;
                }
            }
            Read => {
                for (id, table) in paired(inputs, tables.tables.iter())? {
                    let blame = |cause| format!("{} is misplaced: {cause}", self.name(Content::Value(table.parameter)));
                    check_blocks(table, mesh.devices()).map_err(blame)?;
                    self.expect_stored(id, Content::Value(table.parameter))?;
                }
            }
            Assemble => {
                return paired(outputs, tables.lookups())?.try_for_each(|(id, (_, lookup))| {
                    self.expect_operand(id, Content::Value, lookup.output, output(lookup))?;
                    self.write(id, Fact::Value)
                });
            }
            Scatter => {
                let returned = tables.lookups().filter(|(_, lookup)| flow.elements[lookup.output].gradient);
                for (id, (_, lookup)) in paired(inputs, returned)? {
                    self.expect_operand(id, Content::Gradient, lookup.output, output(lookup))?;
                    self.is_complete(id, lookup.output)?;
                }
            }
            Accumulate => {
                return paired(outputs, trained())?.try_for_each(|(id, table)| {
                    self.expect(id, Content::Gradient(table.parameter), &whole)?;
                    self.write(id, Fact::TableGradient { is_term: table.is_repeated() })
                });
            }
            Sum => {
                return paired(outputs, inputs.iter())?.try_for_each(|(sum, &term)| {
                    let is_term = self.facts[term] == Some(Fact::TableGradient { is_term: true });
                    ensure!(is_term, "{} is no term of a sum", self.name(self.buffer(term).content));
                    self.expect(sum, self.buffer(term).content, &whole)?;
                    self.write(sum, Fact::TableGradient { is_term: false })
                });
            }
            Update => {
                ensure!(inputs.len() == 3 * trained().count(), "it lacks a table");
                for ((&value, &gradient, &moments), table) in inputs.iter().tuples().zip(trained()) {
                    self.expect_stored(value, Content::Value(table.parameter))?;
                    self.expect_stored(moments, Content::Moments(table.parameter))?;
                    self.expect(gradient, Content::Gradient(table.parameter), &whole)?;
                    let is_summed = self.facts[gradient] == Some(Fact::TableGradient { is_term: false });
                    ensure!(is_summed, "{} is not summed", self.name(Content::Gradient(table.parameter)));
                    self.updated.insert((table.parameter, self.buffer(value).chunk));
                }
                return Ok(());
            }
            SendIds | SendRows | SendGradients => {}
        }
        let &[parcels] = outputs else { return Err("it must write one buffer".into()) };
        self.write(parcels, Fact::Parcels(step))
    }

    fn expect_stored(&self, id: BufferId, content: Content) -> Checked {
        ensure!(self.facts[id] == Some(Fact::Stored), "{} is not as it is stored", self.name(content));
        self.expect(id, content, &Layout::repeated(&self.program.mesh))
    }
}

fn paired<T>(buffers: &[BufferId], due: impl Iterator<Item = T>) -> Checked<impl Iterator<Item = (BufferId, T)>> {
    let due = due.collect_vec();
    ensure!(buffers.len() == due.len(), "it has {} buffers in place of {}", buffers.len(), due.len());
    Ok(buffers.iter().copied().zip(due))
}
