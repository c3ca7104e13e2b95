//! The steps of placed tables. A device reads only its own blocks, and knows only the ids that are sent to it.

use std::ops::Range;
use std::sync::Arc;

use itertools::{Itertools, izip};
use ndarray::{Array2, ArrayView2, Axis, Ix2, s};
use shardwise_graph::{TensorId, Values};

use super::shards::Shards;
use super::{Machine, Stepped};
use crate::tables::{Answer, Block, Lookup, Table, TableStep};
use crate::{BufferId, Content};

/// What one device has for, or from, one other about one lookup.
#[derive(Clone)]
pub(super) struct Parcel {
    peer: usize,
    lookup: usize,
    block: Block,
    /// Each id's row of the table, the row of the answer that it adds to, and its weight there.
    entries: Vec<(u64, usize, f64)>,
    /// For the device that asks, which rows of the answer add to which of its bags, and by how much.
    taps: Vec<(usize, usize, f64)>,
    /// The answer or its gradient.
    rows: Array2<f64>,
}

/// By device.
pub(super) type Parcels = Vec<Vec<Parcel>>;

fn span(range: &Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

fn matrix(values: &Values, columns: u64) -> Stepped<Array2<f64>> {
    let floats = values.floats().ok_or("it is given integers")?;
    let rows = floats.to_shape((floats.len() / columns as usize, columns as usize));
    Ok(rows.map_err(|error| error.to_string())?.into_owned())
}

fn held<'a>(whole: &'a Values, block: &Block) -> ArrayView2<'a, f64> {
    let table = whole.floats().and_then(|floats| floats.view().into_dimensionality::<Ix2>().ok());
    table.expect("a table is a matrix of floats").slice_move(s![span(&block.rows), span(&block.columns)])
}

/// Where a block has one of the table's rows.
fn local(block: &Block, row: u64) -> Stepped<usize> {
    let absent = || format!("device {} is asked for row {row}, which it lacks", block.device);
    block.rows.contains(&row).then(|| (row - block.rows.start) as usize).ok_or_else(absent)
}

fn by_device(shards: impl IntoIterator<Item = Array2<f64>>) -> Shards {
    shards.into_iter().map(|own| Arc::new(Values::Float(own.into_dyn()))).collect_vec().into()
}

impl Machine<'_> {
    /// Gives what the step writes, unless that is parcels.
    pub(super) fn table_step(
        &mut self,
        step: TableStep,
        inputs: &[BufferId],
        outputs: &[BufferId],
    ) -> Stepped<Vec<Shards>> {
        let parcels = match step {
            TableStep::Sort => self.sort(inputs)?,
            TableStep::SendIds | TableStep::SendRows | TableStep::SendGradients => {
                let sent = self.parcels(inputs, 0)?;
                let mut arrived = vec![Vec::new(); sent.len()];
                for (peer, parcel) in izip!(0.., sent).flat_map(|(from, own)| own.iter().map(move |it| (from, it))) {
                    arrived[parcel.peer].push(Parcel { peer, taps: Vec::new(), ..parcel.clone() });
                }
                arrived
            }
            TableStep::Read => self.read_rows(inputs)?,
            TableStep::Assemble => return self.assemble_rows(inputs, outputs),
            TableStep::Scatter => self.scatter(inputs)?,
            TableStep::Accumulate => return self.accumulate(inputs),
            TableStep::Sum => {
                let (mesh, dtype) = (&self.program.mesh, shardwise_graph::DType::F64);
                let sum = |&term| super::collectives::all_reduce(self.read(term)?, mesh.axes(), mesh, dtype);
                return inputs.iter().map(sum).collect();
            }
            TableStep::Update => return self.update_tables(inputs).map(|()| Vec::new()),
        };
        self.parcels.insert(*outputs.first().ok_or("it writes nothing")?, parcels);
        Ok(Vec::new())
    }

    fn parcels(&self, inputs: &[BufferId], at: usize) -> Stepped<&Parcels> {
        Ok(inputs.get(at).and_then(|own| self.parcels.get(own)).ok_or("it reads parcels that no earlier step wrote")?)
    }

    fn devices(&self) -> Range<u64> {
        0..self.program.mesh.devices()
    }

    fn sort(&self, inputs: &[BufferId]) -> Stepped<Parcels> {
        let (mut parcels, mut inputs) = (self.devices().map(|_| Vec::new()).collect_vec(), inputs.iter());
        for (at, (table, lookup)) in self.flow.tables.lookups().enumerate() {
            let sources: Vec<_> = lookup.sources().zip(inputs.by_ref().copied()).collect();
            for device in self.devices() {
                let bags = self.bags(table, lookup, &sources, device)?;
                let parcel = |block: &Block| ask(at, lookup.answer, &bags, block);
                parcels[device as usize].extend(table.asked_by(device).iter().map(parcel));
            }
        }
        Ok(parcels)
    }

    /// The rows and weights in each of a device's bags.
    fn bags(&self, table: &Table, lookup: &Lookup, sources: &[(TensorId, BufferId)], device: u64) -> Stepped<Vec<Bag>> {
        let own = span(&lookup.bags_of(device, self.flow, &self.program.mesh));
        let each = (lookup.id_count / lookup.bags) as usize;
        // With the place of its first number in the whole tensor.
        let numbers = |tensor: TensorId| -> Stepped<(Vec<f64>, usize)> {
            let &(_, buffer) = sources.iter().find(|own| own.0 == tensor).ok_or("it lacks an input")?;
            let numbers = match &*self.read(buffer)?[device as usize] {
                Values::Float(floats) => floats.iter().copied().collect(),
                Values::Int(ints) => ints.iter().map(|&own| own as f64).collect(),
            };
            Ok((numbers, if self.program.buffers[buffer].layout.cut_axes().is_empty() { 0 } else { own.start * each }))
        };
        let ((ids, first), weights) = (numbers(lookup.ids)?, lookup.weights.map(numbers).transpose()?);
        let offsets = lookup.offsets.map(numbers).transpose()?;
        let edge = |bag: usize| match &offsets {
            Some((offsets, _)) => offsets.get(bag).map_or(ids.len(), |&offset| offset as usize),
            None => bag * each,
        };
        let entry = |at: usize| {
            let weight = weights.as_ref().map_or(Some(&1.0), |(weights, first)| weights.get(at - first));
            let (&id, &weight) = ids.get(at - first).zip(weight).ok_or("a device lacks its ids")?;
            Ok((if id < 0.0 { id + table.rows as f64 } else { id } as u64, weight))
        };
        own.clone().map(|bag| (edge(bag)..edge(bag + 1)).map(entry).collect()).collect()
    }

    fn read_rows(&self, inputs: &[BufferId]) -> Stepped<Parcels> {
        let tables = izip!(&self.flow.tables.tables, &inputs[1..]);
        let tables = tables.flat_map(|(table, value)| table.lookups.iter().map(move |_| (table, *value))).collect_vec();
        let mut answers = self.parcels(inputs, 0)?.clone();
        for (device, parcel) in izip!(0.., &mut answers).flat_map(|(at, own)| own.iter_mut().map(move |it| (at, it))) {
            let &(table, value) = tables.get(parcel.lookup).ok_or("it lacks a table")?;
            let block = table.block_on(device).ok_or("a device is asked for a table that it lacks")?;
            let rows = held(&self.read(value)?[device as usize], &block);
            for (row, to, weight) in std::mem::take(&mut parcel.entries) {
                parcel.rows.row_mut(to).scaled_add(weight, &rows.row(local(&block, row)?));
            }
        }
        Ok(answers)
    }

    /// The parcel from or for the same peer about the same lookup.
    fn matching<'p>(parcels: &'p [Parcel], other: &Parcel) -> Stepped<&'p Parcel> {
        let found = parcels.iter().find(|own| (own.peer, own.lookup) == (other.peer, other.lookup));
        Ok(found.ok_or("a parcel never comes")?)
    }

    fn assemble_rows(&self, inputs: &[BufferId], outputs: &[BufferId]) -> Stepped<Vec<Shards>> {
        let (answers, sorted, mesh) = (self.parcels(inputs, 0)?, self.parcels(inputs, 1)?, &self.program.mesh);
        let output = |(at, (table, lookup), &buffer): (usize, (&Table, &Lookup), &BufferId)| {
            let shard = |device: u64| {
                let shape = self.flow.shapes[lookup.output].local(&self.program.buffers[buffer].layout, mesh, device);
                let mut bags =
                    Array2::zeros((span(&lookup.bags_of(device, self.flow, mesh)).len(), table.columns as usize));
                for asked in sorted[device as usize].iter().filter(|own| own.lookup == at) {
                    let answer = &Self::matching(&answers[device as usize], asked)?.rows;
                    for &(from, bag, weight) in &asked.taps {
                        bags.slice_mut(s![bag, span(&asked.block.columns)]).scaled_add(weight, &answer.row(from));
                    }
                }
                let shaped = bags.into_shape_with_order(shape.iter().map(|&size| size as usize).collect_vec());
                Ok(Arc::new(Values::Float(shaped.map_err(|error| error.to_string())?)))
            };
            self.devices().map(shard).collect::<Stepped<Vec<_>>>().map(Shards::from)
        };
        izip!(0.., self.flow.tables.lookups(), outputs).map(output).collect()
    }

    fn scatter(&self, inputs: &[BufferId]) -> Stepped<Parcels> {
        let (flow, mut parcels) = (self.flow, self.parcels(inputs, 0)?.clone());
        let lookups = flow.tables.lookups().enumerate().filter(|(_, (_, own))| flow.elements[own.output].gradient);
        for ((at, (table, lookup)), &gradient) in lookups.zip(&inputs[1..]) {
            for device in self.devices().filter(|&own| lookup.returns_gradient(own, flow, &self.program.mesh)) {
                let bags = matrix(&self.read(gradient)?[device as usize], table.columns)?;
                for parcel in parcels[device as usize].iter_mut().filter(|own| own.lookup == at) {
                    for &(to, bag, weight) in &parcel.taps {
                        parcel.rows.row_mut(to).scaled_add(weight, &bags.slice(s![bag, span(&parcel.block.columns)]));
                    }
                }
            }
        }
        Ok(parcels)
    }

    fn accumulate(&self, inputs: &[BufferId]) -> Stepped<Vec<Shards>> {
        let (arrived, asked, tables) = (self.parcels(inputs, 0)?, self.parcels(inputs, 1)?, &self.flow.tables);
        let owners = tables.lookups().map(|(table, _)| table.parameter).collect_vec();
        let gradient = |table: &Table, device: u64| -> Stepped<_> {
            let Some(block) = table.block_on(device) else { return Ok(Array2::zeros((0, 0))) };
            let mut sums = Array2::zeros((block.height() as usize, block.width() as usize));
            for parcel in asked[device as usize].iter().filter(|own| owners[own.lookup] == table.parameter) {
                let rows = &Self::matching(&arrived[device as usize], parcel)?.rows;
                for &(row, from, weight) in &parcel.entries {
                    sums.index_axis_mut(Axis(0), local(&block, row)?).scaled_add(weight, &rows.row(from));
                }
            }
            Ok(sums)
        };
        let on_all = |table| self.devices().map(|device| gradient(table, device)).collect::<Stepped<Vec<_>>>();
        tables.trained().map(|(_, table, _)| on_all(table).map(by_device)).collect()
    }

    /// Each device's gradient must be that of its block.
    fn update_tables(&mut self, inputs: &[BufferId]) -> Stepped {
        for ((_, table, _), (_, &gradient, _)) in self.flow.tables.trained().zip(inputs.iter().tuples()) {
            let (whole, shards) = (self.reference.gradient(table.parameter), self.read(gradient)?.clone());
            self.delivered[table.parameter] = true;
            for block in self.devices().filter_map(|device| table.block_on(device)) {
                let due = Values::Float(held(&whole, &block).into_owned().into_dyn());
                let (device, content) = (block.device as usize, Content::Gradient(table.parameter));
                self.compare_block(device, &shards[device], &due, content)?;
            }
        }
        Ok(())
    }
}

type Bag = Vec<(u64, f64)>;

/// What a device asks of one block.
fn ask(lookup: usize, answer: Answer, bags: &[Bag], block: &Block) -> Parcel {
    let all = bags.iter().enumerate().flat_map(|(bag, own)| own.iter().map(move |&(row, weight)| (row, bag, weight)));
    let inside = all.filter(|(row, ..)| block.rows.contains(row)).collect_vec();
    let (height, entries, taps) = if answer.pools() {
        let scale = |bag: &Bag| if answer == Answer::Means { 1.0 / bag.len().max(1) as f64 } else { 1.0 };
        (bags.len(), inside, bags.iter().enumerate().map(|(at, bag)| (at, at, scale(bag))).collect())
    } else {
        let mut rows = inside.iter().map(|&(row, ..)| row).collect_vec();
        if answer == Answer::Distinct {
            rows = rows.into_iter().sorted().dedup().collect();
        }
        let place = |at, row| if answer == Answer::Distinct { rows.partition_point(|&own| own < row) } else { at };
        let taps = inside.iter().enumerate().map(|(at, &(row, bag, _))| (place(at, row), bag, 1.0)).collect();
        (rows.len(), rows.iter().enumerate().map(|(at, &row)| (row, at, 1.0)).collect(), taps)
    };
    let rows = Array2::zeros((height, block.width() as usize));
    Parcel { peer: block.device as usize, lookup, block: block.clone(), entries, taps, rows }
}
