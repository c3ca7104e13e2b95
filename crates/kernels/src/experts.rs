//! Rows go to their experts, and results come back. When tokens travel, each way is a round of addressed records.

use itertools::{Itertools, izip};
use ndarray::{Array2, Array3, ArrayView2, Axis, Ix2, Ix3, concatenate, s};
use shardwise_graph::ops::{Experts, GroupedMatMul};
use shardwise_graph::{Combine, DType, Leg, Op, TensorType, Values};

use crate::arrays::{Floats, flat, to_floats};
use crate::call::{Backward, Call, Gradients, Kernel, Outcome, Stop, one};
use crate::shard::Span;

type Rows = Array2<f64>;

/// A record starts with its expert, its token and its slot.
const ADDRESS: usize = 3;

/// Where a shard's rows go, and which rows come to it.
struct Routes<'a> {
    call: &'a Call<'a>,
    experts: &'a Span,
    slots: usize,
    /// The addresses of the rows of its own tokens, and of those that arrived.
    own: Rows,
    arrived: Rows,
}

fn matrix(array: Floats) -> Rows {
    array.into_dimensionality::<Ix2>().expect("inference checked the rank")
}

fn side_by_side(parts: &[ArrayView2<f64>]) -> Rows {
    concatenate(Axis(1), parts).expect("the parts have the same rows")
}

impl<'a> Routes<'a> {
    /// Takes the tokens to the experts, which are the first dimension of input `matrices`. Gives the rows that arrive.
    fn dispatch(call: &'a Call<'a>, matrices: usize) -> Outcome<(Self, Rows)> {
        let (experts, slots) = (&call.spans(matrices)[0], call.shape(1).get(1).copied().unwrap_or(1));
        let ids = flat(&call.ints(1)).into_owned();
        ids.iter().try_for_each(|&id| experts.locate(id).map(drop))?;
        let own = Rows::from_shape_fn((ids.len(), ADDRESS), |(row, field)| {
            let expert = ids[row].rem_euclid(experts.size as i64) as usize;
            [expert, call.spans(0)[0].indices[row / slots], row % slots][field] as f64
        });
        let mut routes = Self { call, experts, slots, own, arrived: Rows::zeros((0, ADDRESS)) };

        let count = |expert: usize| routes.own.column(0).iter().filter(|&&own| own as usize == expert).count();
        let counts = Rows::from_shape_fn((experts.size, 2), |(expert, field)| [expert, count(expert)][field] as f64);
        let announced = routes.held(call.round(Combine::Route(Leg::Counts), counts.into_dyn())?).column(1).sum();
        let rows;
        (routes.arrived, rows) = routes.send(&routes.per_slot(call.floats(0)), Call::round)?;
        if rows.nrows() != announced as usize {
            return Err(Stop::error(format!("{} rows arrive, but {announced} were announced", rows.nrows())));
        }
        Ok((routes, rows))
    }

    /// Each token's row, once for each of its slots.
    fn per_slot(&self, tokens: Floats) -> Rows {
        matrix(tokens).select(Axis(0), &(0..self.own.nrows()).map(|row| row / self.slots).collect_vec())
    }

    /// The sum of each token's rows.
    fn per_token(&self, rows: &Rows) -> Floats {
        let shape = (self.call.shape(0)[0], self.slots, rows.ncols());
        rows.to_shape(shape).expect("each token has a row in each slot").sum_axis(Axis(1)).into_dyn()
    }

    /// The records for this shard's experts. The others are terms of other shards.
    fn held(&self, records: Floats) -> Rows {
        let records = matrix(records);
        let held = records.column(0).into_iter().positions(|&expert| self.experts.local(expert as usize).is_some());
        records.select(Axis(0), &held.collect_vec())
    }

    /// Gives the addresses and the rows that arrive, which come in the same order every time.
    fn send(&self, rows: &Rows, round: Round<'a>) -> Outcome<(Rows, Rows)> {
        let records = side_by_side(&[self.own.view(), rows.view()]).into_dyn();
        let arrived = self.held(round(self.call, Combine::Route(Leg::Dispatch), records)?);
        Ok((arrived.slice(s![.., ..ADDRESS]).to_owned(), arrived.slice(s![.., ADDRESS..]).to_owned()))
    }

    /// Takes a result for each row that arrived back to its token.
    fn send_back(&self, results: &Rows, round: Round<'a>) -> Outcome<Rows> {
        let records = side_by_side(&[self.arrived.view(), results.view()]).into_dyn();
        let mut rows = Rows::zeros((self.own.nrows(), results.ncols()));
        for record in matrix(round(self.call, Combine::Route(Leg::Return), records)?).rows() {
            let token = self.call.spans(0)[0].local(record[1] as usize);
            let token = token.ok_or_else(|| Stop::error("a result returns to a shard that lacks its token"))?;
            rows.row_mut(token * self.slots + record[2] as usize).assign(&record.slice(s![ADDRESS..]));
        }
        Ok(rows)
    }

    /// For each of the shard's experts, which of the rows that arrived are its own.
    fn groups(&self) -> impl Iterator<Item = Vec<usize>> {
        let rows_of =
            |&expert: &usize| self.arrived.column(0).iter().positions(|&own| own as usize == expert).collect();
        self.experts.indices.iter().map(rows_of)
    }

    /// Each row that arrived times its expert's matrix.
    fn multiply(&self, rows: &Rows, matrices: &Array3<f64>) -> Rows {
        let mut results = Rows::zeros((rows.nrows(), matrices.dim().2));
        for (group, matrix) in izip!(self.groups(), matrices.outer_iter()) {
            let products = rows.select(Axis(0), &group).dot(&matrix);
            izip!(group, products.rows()).for_each(|(row, product)| results.row_mut(row).assign(&product));
        }
        results
    }

    /// The gradient of the matrices that took `rows` to results with these `gradients`.
    fn matrix_gradients(&self, rows: &Rows, gradients: &Rows, transposed: bool) -> Floats {
        let mut matrices = Array3::zeros((self.experts.indices.len(), rows.ncols(), gradients.ncols()));
        for (group, mut matrix) in izip!(self.groups(), matrices.outer_iter_mut()) {
            matrix.assign(&rows.select(Axis(0), &group).t().dot(&gradients.select(Axis(0), &group)));
        }
        turned(matrices.into_dyn(), transposed).into_dyn()
    }
}

type Round<'a> = fn(&Call<'a>, Combine, Floats) -> Outcome<Floats>;

fn turned(matrices: Floats, transposed: bool) -> Array3<f64> {
    let matrices = matrices.into_dimensionality::<Ix3>().expect("inference checked the rank");
    matrices.permuted_axes(if transposed { [0, 2, 1] } else { [0, 1, 2] })
}

impl Kernel for GroupedMatMul {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let (routes, rows) = Routes::dispatch(call, 2)?;
        let results = routes.multiply(&rows, &turned(call.floats(2), self.transposed));
        one(routes.send_back(&results, Call::round)?.into_dyn())
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let (routes, rows) = Routes::dispatch(call, 2)?;
        let (_, arriving) = routes.send(&matrix(backward.dy().clone()), Call::backward_round)?;
        let of_rows = || routes.multiply(&arriving, &turned(call.floats(2), !self.transposed));
        let of_x = backward.wants(0).then(|| routes.send_back(&of_rows(), Call::backward_round)).transpose()?;
        let of_matrices = backward.of(2, || routes.matrix_gradients(&rows, &arriving, self.transposed));
        Ok(vec![of_x.map(Rows::into_dyn), None, of_matrices])
    }
}

/// The forward pass of [`Experts`], but for the weighted sum.
struct Network<'a> {
    routes: Routes<'a>,
    rows: Rows,
    /// The matrices of the first layer, side by side.
    up: Array3<f64>,
    /// What goes through the activation, what comes out, and what multiplies that.
    gate: [Values; 2],
    other: Rows,
    hidden: Rows,
    /// For each row of the shard's own tokens, its expert's result, and its score as a column.
    results: Rows,
    scores: Rows,
}

impl<'a> Network<'a> {
    fn new(op: &Experts, call: &'a Call<'a>) -> Outcome<Self> {
        let ((routes, rows), down) = (Routes::dispatch(call, 3)?, turned(call.floats(3), op.transposed[1]));
        let ups = (4..call.inputs.len()).map(|input| turned(call.floats(input), op.transposed[0])).collect_vec();
        let up = concatenate(Axis(2), &ups.iter().map(|up| up.view()).collect_vec()).expect("they have one shape");
        let (first, width) = (routes.multiply(&rows, &up), down.dim().1);
        let half = |half: usize| first.slice(s![.., half * width..(half + 1) * width]).to_owned();
        let before = Values::Float(half(op.gate.unwrap_or(0)).into_dyn());
        let after = crate::forward(&op.activation.into(), &[&before], &[&TensorType::new(DType::F64, [])]);
        let after = after.map_err(Stop::Error)?.remove(0);
        let other = op.gate.map_or_else(|| Rows::ones(first.dim()), |gate| half(1 - gate));
        let hidden = matrix(to_floats(&after)) * &other;
        let results = routes.send_back(&routes.multiply(&hidden, &down), Call::round)?;
        let scores = ndarray::aview1(&flat(&call.floats(2))).insert_axis(Axis(1)).to_owned();
        Ok(Self { routes, rows, up, gate: [before, after], other, hidden, results, scores })
    }

    /// The gradient of what the first layer gives.
    fn through_activation(&self, op: &Experts, of_hidden: &Rows) -> Outcome<Rows> {
        let ([before, after], arriving) = (&self.gate, Values::Float((of_hidden * &self.other).into_dyn()));
        let of_gate = crate::backward(&Op::from(op.activation), &[before], &[after], &[Some(&arriving)], &[true]);
        let of_gate = of_gate.map_err(Stop::Error)?.remove(0);
        let of_gate = of_gate.map_or_else(|| Rows::zeros(of_hidden.dim()), |own| matrix(to_floats(&own)));
        let of_other = of_hidden * &matrix(to_floats(after));
        Ok(match op.gate {
            None => of_gate,
            Some(0) => side_by_side(&[of_gate.view(), of_other.view()]),
            Some(_) => side_by_side(&[of_other.view(), of_gate.view()]),
        })
    }
}

impl Kernel for Experts {
    fn forward(&self, call: &Call) -> Outcome<Vec<Values>> {
        let Network { routes, results, scores, .. } = Network::new(self, call)?;
        one(routes.per_token(&(results * scores)))
    }

    fn backward(&self, call: &Call, backward: &Backward) -> Outcome<Gradients> {
        let network = Network::new(self, call)?;
        let Network { routes, rows, up, hidden, results, scores, .. } = &network;
        let dy = routes.per_slot(backward.dy().clone());
        let of_scores = (results * &dy).sum_axis(Axis(1)).into_shape_with_order(call.shape(2)).ok();
        let mut gradients = vec![None, None, of_scores];
        if !(0..call.inputs.len()).any(|input| input != 2 && backward.wants(input)) {
            return Ok(gradients);
        }
        let (_, arriving) = routes.send(&(dy * scores), Call::backward_round)?;
        gradients.push(Some(routes.matrix_gradients(hidden, &arriving, self.transposed[1])));
        let of_hidden = routes.multiply(&arriving, &turned(call.floats(3), !self.transposed[1]));
        let of_first = network.through_activation(self, &of_hidden)?;
        let (ups, columns) = (call.inputs.len() - 4, of_first.ncols());
        for own in 0..ups {
            let own = of_first.slice(s![.., own * columns / ups..(own + 1) * columns / ups]).to_owned();
            gradients.push(Some(routes.matrix_gradients(rows, &own, self.transposed[0])));
        }
        if backward.wants(0) {
            let of_rows = routes.multiply(&of_first, &up.clone().permuted_axes([0, 2, 1]));
            gradients[0] = Some(routes.per_token(&routes.send_back(&of_rows, Call::backward_round)?));
        }
        Ok(gradients)
    }
}
