//! Rows that are sorted by expert, worked on and put back. Since the work is on each row alone, it needs no sort.
//!
//! A sort ties all tokens together, so no cut of the batch would pass through it.

use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;
use serde_json::Value as Json;
use shardwise_graph::{
    FactorKind, Op, Operator, TensorId,
    ops::{Binary, CumSum, Gather, Reduce, Reduction, ScatterElements, ScatterNd, Slice, TopK, Update},
};

use super::{
    experts::{self, grouped, lookup, plain},
    pattern::{DEEPEST, earliest},
    rewrite::Fusion,
};
use crate::builder::Builder;

/// A vector of ids, the same in ascending order, and where each of those was.
#[derive(Clone, Copy)]
struct Sort {
    ids: TensorId,
    sorted: TensorId,
    order: TensorId,
}

/// What a sum or a replacement writes where: the destination, a place for each row, the rows, and how they meet.
fn scatter(builder: &Builder, tensor: TensorId) -> Option<([TensorId; 3], Update)> {
    let (op, &[data, places, rows]) = builder.producer(tensor)? else { return None };
    let (places, update) = match (op, builder.producer(places)) {
        (&Op::ScatterNd(ScatterNd { update }), _) => (places, update),
        (&Op::ScatterElements(ScatterElements { dimension: 0, update }), Some((Op::Expand(_), &[column])))
            if builder.rank(column) == builder.rank(rows) && builder.shape(column)[0] == builder.shape(rows)[0] =>
        {
            (column, update)
        }
        (&Op::ScatterElements(ScatterElements { dimension: 0, update }), _) => (places, update),
        _ => return None,
    };
    let ((count, row), (_, destination)) = (builder.shape(rows).split_first()?, builder.shape(data).split_first()?);
    let is_by_rows = builder.ty(places).elements() == *count && row == destination;
    is_by_rows.then(|| ([data, plain(builder, places), rows], update))
}

impl Sort {
    /// The sort whose order the tensor is.
    fn of(builder: &Builder, order: TensorId) -> Option<Self> {
        let operator = &builder.graph.operators[builder.producer_id(order)?];
        let (&Op::TopK(TopK { k, largest: false, .. }), &[ids]) = (&operator.op, &operator.inputs[..]) else {
            return None;
        };
        let is_sort = builder.shape(ids) == [k] && !builder.dtype(ids).is_float() && operator.outputs[1] == order;
        is_sort.then(|| Self { ids, sorted: operator.outputs[0], order })
    }

    /// The sort that a gather at these places undoes. They are the order of its order, or a count written in its order.
    fn undone_by(builder: &Builder, places: TensorId) -> Option<Self> {
        if let Some(([data, order, count], Update::Replace)) = scatter(builder, places) {
            let is_count = builder.counts(count, builder.ty(order).elements());
            return Self::of(builder, order).filter(|_| is_count && builder.shape(data) == builder.shape(order));
        }
        Self::of(builder, plain(builder, Self::of(builder, places)?.ids))
    }
}

/// `(x, divisor)`, if the tensor is `x / divisor` rounded down for integers `x` that are not negative.
fn quotient(builder: &Builder, tensor: TensorId) -> Option<(TensorId, u64)> {
    // ONNX rounds towards zero, so exporters subtract a correction that only negative numbers get.
    fn is_zero(builder: &Builder, tensor: TensorId, x: TensorId, depth: u32) -> bool {
        let zero = |own| depth > 0 && is_zero(builder, own, x, depth - 1);
        match builder.producer(tensor) {
            Some((Op::Cast(_), &[own])) => zero(own),
            Some((Op::Binary(Binary::And), &[a, b])) => zero(a) || zero(b),
            Some((Op::Binary(Binary::Equal), &[a, b])) => zero(a) && builder.uniform(b) == Some(1.0),
            _ => builder.with_number(tensor, Binary::Less) == Some((x, 0.0)),
        }
    }
    let integers = |own| Some(plain(builder, own)).filter(|&own| !builder.dtype(own).is_float());
    let tensor = integers(tensor)?;
    let corrected = builder.binary(tensor, Binary::Sub);
    let rounded = corrected.map_or(Some(tensor), |[rounded, _]| integers(rounded))?;
    let divided = [Binary::FloorDiv, Binary::Div].into_iter().find_map(|own| builder.with_number(rounded, own));
    let (x, divisor) = divided.filter(|&(_, divisor)| divisor >= 1.0).unwrap_or((rounded, 1.0));
    corrected.is_none_or(|[_, correction]| is_zero(builder, correction, x, 8)).then_some((x, divisor as u64))
}

/// Puts rows back in the order of their tokens, or adds them to those.
pub fn fuse(builder: &mut Builder, root: TensorId) -> Option<Fusion> {
    let unsorted = |builder: &mut Builder, sort: Sort, rows: TensorId| {
        let mut unsorting = Unsorting { builder, sort, done: FxHashMap::default(), has_experts: false };
        let result = unsorting.rows(rows, DEEPEST).filter(|_| unsorting.has_experts);
        builder.at_producer(root);
        result
    };
    if let Some([rows, places]) = lookup(builder, root) {
        let sort = Sort::undone_by(builder, plain(builder, places))?;
        return Some(Fusion { result: unsorted(builder, sort, rows)?, inner: vec![rows] });
    }
    let ([data, places, rows], update) = scatter(builder, root)?;
    let (order, slots) = quotient(builder, places)?;
    let (sort, shape) = (Sort::of(builder, order)?, builder.shape(root).to_vec());
    let restored = unsorted(builder, sort, rows)?;
    let terms = builder.reshape(restored, [&shape[..1], &[slots], &shape[1..]].concat()).ok()?;
    let result = match update {
        Update::Replace if slots == 1 => restored,
        Update::Add => {
            let sum = Reduce { reduction: Reduction::Sum, dimensions: vec![1], keep_dimensions: false };
            let sum = builder.op(sum, &[terms]).ok()?;
            let sum = experts::fuse(builder, sum).map_or(sum, |fusion| fusion.result);
            builder.op(Binary::Add, &[sum, data]).ok()?
        }
        _ => return None,
    };
    Some(Fusion { result, inner: vec![rows] })
}

struct Unsorting<'a> {
    builder: &'a mut Builder,
    sort: Sort,
    done: FxHashMap<TensorId, TensorId>,
    has_experts: bool,
}

impl Unsorting<'_> {
    /// The same rows in the order before the sort.
    fn rows(&mut self, tensor: TensorId, depth: usize) -> Option<TensorId> {
        if tensor == self.sort.sorted {
            return Some(self.sort.ids);
        }
        if let Some(&known) = self.done.get(&tensor) {
            return Some(known);
        }
        let (depth, count) = (depth.checked_sub(1)?, self.builder.shape(self.sort.ids)[0]);
        self.builder.shape(tensor).first().filter(|&&rows| rows == count)?;
        let result = if let Some((table, slots)) = self.gathered_in_order(tensor) {
            let shape = self.builder.shape(table).to_vec();
            let [single, repeated] = [1, slots].map(|times| [&shape[..1], &[times], &shape[1..]].concat());
            self.builder.at_producer(tensor);
            let single = self.builder.reshape(table, single).ok()?;
            let repeated = self.builder.expand(single, repeated).ok()?;
            self.builder.reshape(repeated, self.builder.shape(tensor).to_vec()).ok()?
        } else if let Some([x, matrices]) = self.by_groups(tensor).or_else(|| self.unrolled(tensor)) {
            let x = self.rows(x, depth)?;
            self.has_experts = true;
            self.builder.at_producer(tensor);
            let result = grouped(self.builder, [x, self.sort.ids, matrices], false)?;
            self.builder.cast(result, self.builder.dtype(tensor)).ok()?
        } else {
            self.row_by_row(tensor, depth)?
        };
        self.done.insert(tensor, result);
        Some(result)
    }

    /// `(table, slots)`, if the tensor is `table[order / slots]`.
    fn gathered_in_order(&self, tensor: TensorId) -> Option<(TensorId, u64)> {
        let [table, places] = lookup(self.builder, tensor)?;
        quotient(self.builder, places).filter(|&(order, _)| order == self.sort.order).map(|(_, slots)| (table, slots))
    }

    /// Runs the tensor's operator again on unsorted rows, if it treats every row alike.
    fn row_by_row(&mut self, tensor: TensorId, depth: usize) -> Option<TensorId> {
        let operator = self.builder.graph.operators[self.builder.producer_id(tensor)?].clone();
        let mut inputs = Vec::new();
        for (&input, has_rows) in izip!(&operator.inputs, inputs_with_rows(self.builder, &operator)?) {
            inputs.push(if has_rows && self.builder.uniform(input).is_none() {
                self.rows(input, depth)?
            } else {
                input
            });
        }
        self.has_experts |= matches!(operator.op, Op::GroupedMatMul(_));
        self.builder.at_producer(tensor);
        self.done.extend(izip!(operator.outputs, self.builder.apply(operator.op, &inputs).ok()?));
        self.done.get(&tensor).copied()
    }

    /// `[x, matrices]`, if the tensor is PyTorch's grouped product, with a group for each expert.
    fn by_groups(&mut self, tensor: TensorId) -> Option<[TensorId; 2]> {
        let (Op::Opaque { kind, .. }, &[x, matrices, ends]) = self.builder.producer(tensor)? else { return None };
        let is_grouped = matches!(kind.as_str(), "aten._grouped_mm" | "transformers.grouped_mm_fallback");
        let [experts, ..] = self.builder.sizes::<3>(matrices).ok().filter(|_| is_grouped)?;
        self.are_ends(ends, experts).then_some([x, matrices])
    }

    /// The same for a product that is written out expert by expert, each on its stretch of the rows.
    fn unrolled(&mut self, tensor: TensorId) -> Option<[TensorId; 2]> {
        let builder = &*self.builder;
        // Each stretch has all rows as its bound, so the reader cuts their total down again.
        let joined = match builder.producer(tensor)? {
            (Op::Slice(Slice { ranges }), &[joined]) if builder.shape(joined)[1..] == builder.shape(tensor)[1..] => {
                ranges.iter().all(|range| (range.start, range.step) == (0, 1)).then_some(joined)?
            }
            _ => tensor,
        };
        let (Op::Concat(concat), products) = builder.producer(joined)? else { return None };
        let of_expert = |(expert, &product): (usize, &TensorId)| {
            let (Op::MatMul(op), &[rows, matrix]) = builder.producer(product)? else { return None };
            let [x, range] = lookup(builder, rows).filter(|_| *op == Default::default())?;
            let (Op::RangeBetween(between), &[start, end]) = builder.producer(range)? else { return None };
            let (ends, matrices) = (entry(builder, end, expert)?, entry(builder, matrix, expert)?);
            let follows = match expert {
                0 => builder.uniform(start) == Some(0.0),
                _ => entry(builder, start, expert - 1) == Some(ends),
            };
            let is_matrix = builder.shape(matrices)[1..] == *builder.shape(matrix);
            (follows && is_matrix && between.step == 1.0).then_some([x, matrices, ends])
        };
        let [x, matrices, ends] = products.iter().enumerate().map(of_expert).all_equal_value().ok()??;
        let experts = products.len() as u64;
        let is_all = concat.dimension == 0 && builder.shape(matrices)[0] == experts;
        (is_all && self.are_ends(ends, experts)).then_some([x, matrices])
    }

    /// Whether the tensor says where each expert's sorted rows end: the running sum of the count of each id.
    fn are_ends(&mut self, ends: TensorId, experts: u64) -> bool {
        const RUNNING: CumSum = CumSum { dimension: 0, exclusive: false, reverse: false };
        let builder = &*self.builder;
        let Some((Op::CumSum(RUNNING), &[counts])) = builder.producer(uncast(builder, ends)) else { return false };
        let counts = uncast(builder, counts);
        let binned = match (builder.producer(counts), scatter(builder, counts)) {
            (Some((Op::Opaque { kind, call: Some(call), .. }, &[ids])), _) if kind == "aten.histc" => {
                has_a_bin_for_each(call, experts).then_some(ids)
            }
            (_, Some(([zeros, bins, ones], Update::Add))) => {
                ([zeros, ones].map(|own| builder.uniform(own)) == [Some(0.0), Some(1.0)]).then_some(bins)
            }
            _ => None,
        };
        let binned = binned.filter(|_| builder.shape(counts) == [experts]);
        let bins = binned.and_then(|binned| self.for_each_id(binned, experts, DEEPEST));
        bins.and_then(|bins| self.builder.numbers(bins))
            .is_some_and(|bins| bins.into_iter().eq((0..experts).map(|id| id as f64)))
    }

    /// What a function of each id alone gives for the ids below `experts`, as a constant.
    fn for_each_id(&mut self, tensor: TensorId, experts: u64, depth: usize) -> Option<TensorId> {
        if [self.sort.sorted, self.sort.ids, self.builder.unreshaped(self.sort.ids)].contains(&tensor) {
            let ids = self.builder.positions(0, experts).ok()?;
            return self.builder.cast(ids, self.builder.dtype(tensor)).ok();
        }
        if let Some((table, 1)) = self.gathered_in_order(tensor) {
            return self.for_each_id(table, experts, depth.checked_sub(1)?);
        }
        let (op, inputs) = self.builder.producer(tensor).map(|(op, inputs)| (op.clone(), inputs.to_vec()))?;
        let (&first, numbers) = inputs.split_first()?;
        let first = self.for_each_id(first, experts, depth.checked_sub(1)?)?;
        match op {
            Op::Reshape(_) => Some(first),
            Op::Cast(_) | Op::Unary(_) | Op::Binary(_)
                if numbers.iter().all(|&own| self.builder.ty(own).elements() == 1) =>
            {
                self.builder.op(op, &[&[first], numbers].concat()).ok()
            }
            _ => None,
        }
    }
}

/// Counts pass through floats, and through integers of several widths.
fn uncast(builder: &Builder, tensor: TensorId) -> TensorId {
    earliest(tensor, |&own| match builder.producer(own)? {
        (Op::Cast(cast), &[x]) if cast.to.bytes() >= 4 => Some(x),
        _ => None,
    })
}

/// Whether a call of `histc` puts each of the ids below `experts` in the bin of that number.
fn has_a_bin_for_each(call: &str, experts: u64) -> bool {
    let call: Json = serde_json::from_str(call).unwrap_or_default();
    let number = |name: &str| match &call["arguments"][name] {
        Json::Null => Some(0.0),
        own => own.as_f64().or_else(|| own["float"].as_str()?.parse().ok()),
    };
    number("min") == Some(0.0) && number("max").is_some_and(|max| [max, max + 1.0].contains(&(experts as f64)))
}

/// The tensor of whose first dimension this one is entry `index`.
fn entry(builder: &Builder, tensor: TensorId, index: usize) -> Option<TensorId> {
    let tensor = builder.unreshaped(tensor);
    let operator = &builder.graph.operators[builder.producer_id(tensor)?];
    let is_entry = match &operator.op {
        Op::Split(split) => split.sizes.iter().all(|&size| size == 1) && operator.outputs.get(index) == Some(&tensor),
        Op::Slice(Slice { ranges }) => ranges.first()?.start == index as u64 && ranges.iter().all(|own| own.step == 1),
        _ => false,
    };
    let &whole = operator.inputs.first().filter(|_| is_entry)?;
    (builder.shape(tensor) == [&[1], &builder.shape(whole)[1..]].concat()).then_some(whole)
}

/// Which inputs have the rows of the operator's outputs, if it treats every row alike and by itself.
fn inputs_with_rows(builder: &Builder, operator: &Operator) -> Option<Vec<bool>> {
    let ignores_places = match &operator.op {
        Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Where(_) | Op::Reshape(_) | Op::Expand(_) => true,
        Op::Split(_) | Op::Concat(_) | Op::Reduce(_) | Op::RmsNorm(_) | Op::LayerNorm(_) => true,
        Op::MatMul(_) | Op::Gemm(_) | Op::GroupedMatMul(_) => true,
        Op::Gather(Gather { dimension: 0, .. }) | Op::GatherNd(_) => true,
        Op::Slice(slice) => slice.ranges.first()?.step == 1,
        _ => false,
    };
    let rule = builder.graph.rule(operator);
    let rows = rule.outputs[0].dimensions.first().filter(|_| ignores_places)?;
    let has_rows = |input: &shardwise_graph::Operand| match input.dimensions.first() == Some(rows) {
        true => Some(true),
        false => input.factors().all(|factor| !rows.contains(&factor)).then_some(false),
    };
    let is_parallel = rows.iter().all(|&factor| rule.factors[factor].kind == FactorKind::Parallel);
    rule.inputs.iter().map(has_rows).collect::<Option<Vec<_>>>().filter(|_| is_parallel)
}
