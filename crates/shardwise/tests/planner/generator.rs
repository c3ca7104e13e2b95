//! Random valid graphs of every operator family.

use itertools::Itertools;
use ndarray::ArrayD;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use shardwise_graph::ops::*;
use shardwise_graph::{DType, Graph, Op, Source, Tensor, TensorId, TensorType, Values};
use shardwise_layout::divisors;

const SIZES: [u64; 10] = [1, 2, 2, 3, 4, 4, 5, 6, 7, 8];
const MOST_ELEMENTS: u64 = 2000;
const ROWS: Gather = Gather { dimension: 0, batch_dimensions: 0 };
/// Large, so that a norm over equal numbers does not magnify their rounding.
const EPSILON: f64 = 0.01;

/// Adds operators after a tensor and gives their result, or `None` if they do not fit it.
type Family = fn(&mut Generator, TensorId) -> Option<TensorId>;

#[rustfmt::skip]
const FAMILIES: [Family; 18] = [
    Generator::unary, Generator::binary, Generator::binary, Generator::contraction, Generator::contraction,
    Generator::experts, Generator::attention, Generator::window, Generator::reduction, Generator::norm,
    Generator::loss, Generator::view, Generator::view, Generator::rearrange, Generator::lookup,
    Generator::table, Generator::scatter, Generator::region,
];

struct Generator {
    rng: SmallRng,
    graph: Graph,
    batch: u64,
    /// Operators leave the dimensions before this one alone. With 1 the samples stay apart, so microbatches can work.
    first: usize,
    /// The results so far, which later operators read.
    results: Vec<TensorId>,
}

/// At another `batch` it is often the same graph but for its sizes.
pub fn graph(seed: u64, batch: u64) -> Graph {
    let mut rng = SmallRng::seed_from_u64(seed);
    let (first, steps) = (rng.random_range(0..2), rng.random_range(2..10));
    let mut generator = Generator { rng, graph: Graph::default(), batch, first, results: Vec::new() };
    let shape = [vec![batch], generator.shape(1, 2)].concat();
    let x = generator.input(DType::F32, &shape);
    generator.results.push(x);
    while generator.results.len() <= steps {
        generator.grow();
    }
    generator.finish()
}

impl Generator {
    fn grow(&mut self) {
        let x =
            if self.rng.random_bool(0.75) { *self.results.last().unwrap() } else { self.any(&self.results.clone()) };
        let (family, before) = (self.any(&FAMILIES), self.graph.clone());
        let result = family(self, x).filter(|&y| self.first == 0 || self.shape_of(y).first() == Some(&self.batch));
        let is_small = |tensor: &Tensor| tensor.ty.elements() <= MOST_ELEMENTS && tensor.ty.shape.len() <= 5;
        match result {
            Some(y) if self.graph.tensors.iter().all(is_small) => self.results.push(y),
            _ => self.graph = before,
        }
    }

    /// Gives the results that nothing reads and a few others, or else the sum of their mean squares.
    fn finish(mut self) -> Graph {
        let read = self.graph.operators.iter().flat_map(|operator| operator.inputs.clone()).collect_vec();
        let ends = self.results[1..].iter().copied().filter(|end| !read.contains(end) || self.rng.random_bool(0.1));
        let mut outputs = ends.collect_vec();
        if self.rng.random_bool(0.7) {
            let loss = |y: TensorId| {
                let (squares, dimensions) = (self.op(Binary::Mul, &[y, y]), (0..self.shape_of(y).len()).collect());
                self.op(Reduce { reduction: Reduction::Mean, dimensions, keep_dimensions: false }, &[squares?])
            };
            let losses = outputs.into_iter().map(loss).collect_vec();
            outputs = vec![losses.into_iter().reduce(|a, b| self.op(Binary::Add, &[a?, b?])).flatten().unwrap()];
        }
        Graph { outputs, ..self.graph }
    }

    fn any<T: Copy>(&mut self, options: &[T]) -> T {
        *options.choose(&mut self.rng).unwrap()
    }

    fn below(&mut self, end: u64) -> u64 {
        self.rng.random_range(0..end)
    }

    fn flag(&mut self) -> bool {
        self.rng.random()
    }

    fn size(&mut self) -> u64 {
        self.any(&SIZES)
    }

    fn shape(&mut self, least_rank: usize, most_rank: usize) -> Vec<u64> {
        (0..self.rng.random_range(least_rank..=most_rank)).map(|_| self.size()).collect()
    }

    fn shape_of(&self, x: TensorId) -> Vec<u64> {
        self.graph.tensors[x].ty.shape.clone()
    }

    fn dimension(&mut self, x: TensorId) -> Option<usize> {
        (self.first..self.shape_of(x).len()).choose(&mut self.rng)
    }

    fn source(&mut self, dtype: DType, shape: &[u64], source: Source) -> TensorId {
        self.graph.add_tensor(format!("t{}", self.graph.tensors.len()), TensorType::new(dtype, shape), source)
    }

    fn input(&mut self, dtype: DType, shape: &[u64]) -> TensorId {
        self.source(dtype, shape, Source::Input { size_names: vec![None; shape.len()] })
    }

    /// The sampler keeps them within what their reader takes.
    fn ids(&mut self, shape: &[u64]) -> TensorId {
        self.input(DType::I64, shape)
    }

    fn ids_from(&mut self, shape: &[u64], mut id: impl FnMut(&mut SmallRng, usize) -> i64) -> TensorId {
        let (tensor, sizes) = (self.ids(shape), shape.iter().map(|&size| size as usize).collect_vec());
        let rng = &mut SmallRng::from_rng(&mut self.rng);
        let ids = (0..sizes.iter().product()).map(|at| id(rng, at)).collect();
        self.graph.tensors[tensor].values = Some(Values::Int(ArrayD::from_shape_vec(sizes, ids).unwrap()).into());
        tensor
    }

    /// Some are frozen, and some are shared with an earlier operator, as they are or transposed.
    fn weight(&mut self, shape: &[u64]) -> TensorId {
        let turned = shape.iter().rev().copied().collect_vec();
        let fitting = self.graph.tensors.iter_enumerated().filter(|(_, tensor)| {
            matches!(tensor.source, Source::Parameter { .. }) && [shape, &turned].contains(&&*tensor.ty.shape)
        });
        match fitting.map(|(id, _)| id).choose(&mut self.rng).filter(|_| self.flag()) {
            Some(shared) if self.shape_of(shared) == shape => shared,
            Some(shared) => self.op(Transpose { permutation: (0..shape.len()).rev().collect() }, &[shared]).unwrap(),
            None => {
                let trainable = self.rng.random_bool(0.8);
                self.source(DType::F32, shape, Source::Parameter { trainable })
            }
        }
    }

    /// A shape that broadcasts to this one, and is the same for all samples.
    fn narrower(&mut self, shape: &[u64]) -> Vec<u64> {
        let start = self.rng.random_range(self.first.min(shape.len())..=shape.len());
        shape[start..].iter().map(|&size| if self.rng.random_bool(0.3) { 1 } else { size }).collect()
    }

    /// An earlier result of this shape, or else the product of an input and a weight.
    fn activation(&mut self, shape: &[u64]) -> Option<TensorId> {
        let earlier = self.results.iter().copied().filter(|&own| self.graph.tensors[own].ty.shape == shape);
        earlier.choose(&mut self.rng).or_else(|| {
            let narrower = self.narrower(shape);
            let operands = [self.input(DType::F32, shape), self.weight(&narrower)];
            self.op(Binary::Mul, &operands)
        })
    }

    /// With noise added, so that no rounding can decide a comparison of its elements.
    fn untied(&mut self, x: TensorId) -> Option<TensorId> {
        let noise = self.input(DType::F32, &self.shape_of(x));
        self.op(Binary::Add, &[x, noise])
    }

    fn all(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> Option<Vec<TensorId>> {
        let name = format!("op{}", self.graph.operators.len());
        let outputs = self.graph.add_operator(&name, "", op.into(), inputs).ok()?;
        self.graph.types(&outputs).iter().all(|ty| ty.elements() > 0).then_some(outputs)
    }

    fn op(&mut self, op: impl Into<Op>, inputs: &[TensorId]) -> Option<TensorId> {
        Some(self.all(op, inputs)?[0])
    }

    /// Leaves out any number of the `optional` inputs at the end.
    fn up_to(&mut self, op: impl Into<Op>, inputs: &[TensorId], optional: u64) -> Option<TensorId> {
        let left_out = self.below(optional + 1) as usize;
        self.op(op, &inputs[..inputs.len() - left_out])
    }

    /// `x` in a random shape of this rank.
    fn reshaped(&mut self, x: TensorId, rank: usize) -> Option<(TensorId, Vec<u64>)> {
        let old = self.shape_of(x);
        if old.len() == rank && self.flag() {
            return Some((x, old));
        }
        let (mut shape, mut left) = (old[..self.first].to_vec(), old[self.first..].iter().product());
        while shape.len() < rank {
            shape.push(if shape.len() + 1 == rank { left } else { self.any(&divisors(left)) });
            left /= shape.last()?;
        }
        Some((self.op(Reshape { shape: shape.clone() }, &[x])?, shape))
    }

    fn unary(&mut self, x: TensorId) -> Option<TensorId> {
        use Unary::*;
        let (shape, seed) = (self.shape_of(x), self.rng.random());
        match self.below(8) {
            0 => self.untied(x).and_then(|x| self.op(Relu, &[x])),
            1 => {
                let wide = self.op(Cast { to: DType::F64 }, &[x])?;
                self.op(Cast { to: DType::F32 }, &[wide])
            }
            2 => {
                let narrower = self.narrower(&shape);
                let mask = self.input(DType::Bool, &narrower);
                self.up_to(Dropout { ratio: 0.3, seed }, &[x, mask], 1)
            }
            3 if shape.len() >= self.first + 2 => self.op(Trilu { upper: seed % 2 == 0, diagonal: 0 }, &[x]),
            4 => self.op(Declared { notation: "... -> ...".parse().ok()?, original: Box::new(Tanh.into()) }, &[x]),
            _ => {
                let function = self.any(&[Identity, Detach, Neg, Sin, Tanh, Sigmoid, Silu, Gelu, Softplus]);
                self.op(function, &[x])
            }
        }
    }

    fn binary(&mut self, x: TensorId) -> Option<TensorId> {
        let (shape, seed) = (self.shape_of(x), self.rng.random());
        let (narrower, distribution) = (self.narrower(&shape), Distribution::Normal { mean: 0.0, deviation: 1.0 });
        let ty = TensorType::new(DType::F32, &*narrower);
        let other = match self.below(10) {
            0 => self.op(Fill { value: 0.5, ty }, &[])?,
            1 => self.op(Random { distribution, seed, ty }, &[])?,
            2 => self.op(Range { start: -1.0, step: 0.3, length: *narrower.last()?, dtype: DType::F32 }, &[])?,
            3..6 => self.weight(&narrower),
            6 => self.activation(&shape)?,
            _ => self.any(&self.results.clone()),
        };
        let operands = if self.flag() { [x, other] } else { [other, x] };
        match self.below(8) {
            0 => {
                let mask = self.input(DType::Bool, &shape);
                let mask = self.op(Unary::Not, &[mask])?;
                self.op(Where, &[mask, operands[0], operands[1]])
            }
            1 => {
                let bounded = self.op(Unary::Tanh, &[other])?;
                let positive = self.op(Unary::Exp, &[bounded])?;
                self.op(Binary::Div, &[x, positive])
            }
            2 | 3 => self.op(Binary::Mul, &operands),
            4 => self.op(Binary::Sub, &operands),
            _ => self.op(Binary::Add, &operands),
        }
    }

    fn contraction(&mut self, x: TensorId) -> Option<TensorId> {
        let (shape, to, transpose_b) = (self.shape_of(x), self.size(), self.flag());
        let (&from, product) = (shape[self.first..].last()?, MatMul { transpose_a: false, transpose_b });
        let matrix = if transpose_b { [to, from] } else { [from, to] };
        let (weight, bias) = (self.weight(&matrix), self.weight(&[to]));
        match self.below(6) {
            0 => {
                let other = self.activation(&[&shape[..shape.len().checked_sub(2)?], &matrix].concat())?;
                self.op(product, &[x, other])
            }
            1 => {
                let ((x, shape), equation) = (self.reshaped(x, 3)?, "bij,ik,bil->blk".to_owned());
                let weight = self.weight(&[shape[1], to]);
                self.op(Einsum { equation }, &[x, weight, x])
            }
            2 | 3 => self.op(product, &[x, weight]),
            _ => self.up_to(Gemm { product, alpha: 0.5, beta: 2.0 }, &[x, weight, bias], 1),
        }
    }

    fn experts(&mut self, x: TensorId) -> Option<TensorId> {
        let (x, shape) = self.reshaped(x, 2)?;
        let (count, width, slots) = (2 + self.below(5), self.size(), [shape[0], 1 + self.below(2)]);
        let up = self.weight(&[count, shape[1], width]);
        if self.flag() {
            let ids = self.ids(&shape[..1]);
            return self.op(GroupedMatMul::default(), &[x, ids, up]);
        }
        let inputs = [x, self.ids(&slots), self.activation(&slots)?, self.weight(&[count, width, shape[1]]), up];
        let gates = self.flag().then(|| self.weight(&[count, shape[1], width]));
        let (gate, imbalance) = (gates.map(|_| 0), Default::default());
        let experts = Experts { activation: Unary::Silu, gate, transposed: [false; 2], imbalance };
        self.op(experts, &inputs.into_iter().chain(gates).collect_vec())
    }

    fn attention(&mut self, x: TensorId) -> Option<TensorId> {
        let (mut q, shape) = self.reshaped(x, 4)?;
        let rotated = shape[3] / 2 * 2;
        if rotated > 0 && self.flag() {
            let [cos, sin] = [(); 2].map(|()| self.source(DType::F32, &[shape[2], rotated / 2], Source::Constant));
            let interleaved = self.flag();
            q = self.op(Rotary { rotated, interleaved }, &[q, cos, sin])?;
        }
        let keys = if self.flag() { shape[2] } else { self.size() };
        let kv = [shape[0], self.any(&divisors(shape[1])), keys, shape[3]];
        let (k, v) = (self.activation(&kv)?, self.activation(&kv)?);
        let (mask, bias) = (self.input(DType::Bool, &[shape[0], 1, 1, keys]), self.weight(&[shape[1], 1, keys]));
        let attention = Attention {
            scale: 0.5,
            causal: self.flag(),
            past: 0,
            softcap: self.flag().then_some(2.0),
            zero_masked_rows: true,
            masks_are_causal: false,
            dropout: self.flag().then_some(Dropout { ratio: 0.2, seed: 1 }),
        };
        self.up_to(attention, &[q, k, v, mask, bias], 2)
    }

    fn window(&mut self, x: TensorId) -> Option<TensorId> {
        let rank = self.rng.random_range(1..=2);
        let (x, shape) = self.reshaped(x, rank + 2)?;
        let [kernel, strides, dilations] = [3, 2, 2].map(|most| (0..rank).map(|_| 1 + self.below(most)).collect_vec());
        let pads = kernel.iter().map(|&size| [(); 2].map(|()| self.below(size / 2 + 1))).collect();
        let (groups, width) = (self.any(&divisors(shape[1])), 1 + self.below(3));
        let (bias, window) = (self.weight(&[groups * width]), Window { kernel, strides, dilations, pads });
        match self.below(4) {
            0 => {
                let weight = self.weight(&[&[shape[1], width], &window.kernel[..]].concat());
                self.up_to(ConvTranspose { window, groups, output_padding: vec![0; rank] }, &[x, weight, bias], 1)
            }
            1 => {
                let count_padding = self.flag();
                let pooling = self.any(&[Pooling::Max { indices: false }, Pooling::Average { count_padding }]);
                let (x, window) = (self.untied(x)?, Window { dilations: vec![1; rank], ..window });
                self.op(Pool { pooling, window, ceil_mode: false }, &[x])
            }
            _ => {
                let weight = self.weight(&[&[groups * width, shape[1] / groups], &window.kernel[..]].concat());
                self.up_to(Conv { window, groups }, &[x, weight, bias], 1)
            }
        }
    }

    fn reduction(&mut self, x: TensorId) -> Option<TensorId> {
        use Reduction::*;
        let (dimension, flags) = (self.dimension(x)?, [self.flag(), self.flag()]);
        let dimensions = [dimension, self.dimension(x)?].into_iter().sorted().dedup().collect();
        let reduce = |reduction, dimensions| Reduce { reduction, dimensions, keep_dimensions: flags[0] };
        match self.below(7) {
            0 => self.op(CumSum { dimension, exclusive: flags[0], reverse: flags[1] }, &[x]),
            1 => {
                let (scores, k) = (self.untied(x)?, 1 + self.below(self.shape_of(x)[dimension]));
                let top = self.all(TopK { dimension, k, largest: flags[0] }, &[scores])?;
                if flags[1] { Some(top[0]) } else { self.op(GatherElements { dimension }, &[x, top[1]]) }
            }
            2 => {
                let (scores, depth) = (self.untied(x)?, self.shape_of(x)[dimension]);
                let best = Reduce { keep_dimensions: false, ..reduce(ArgMax { last: false }, vec![dimension]) };
                let best = self.op(best, &[scores])?;
                let hot = self.op(OneHot { dimension, depth, off: 0.1, on: 1.0, dtype: DType::F32 }, &[best])?;
                self.op(Binary::Mul, &[x, hot])
            }
            3 => {
                let (scores, reduction) = (self.untied(x)?, self.any(&[Max, Min, L1, L2]));
                self.op(reduce(reduction, dimensions), &[scores])
            }
            _ => {
                let reduction = self.any(&[Sum, Sum, Mean, Mean, LogSumExp]);
                self.op(reduce(reduction, dimensions), &[x])
            }
        }
    }

    fn norm(&mut self, x: TensorId) -> Option<TensorId> {
        let (shape, dimension, flag) = (self.shape_of(x), self.dimension(x)?, self.flag());
        let family = self.below(6);
        let affine = if family < 2 { &shape[dimension..] } else { shape.get(1..2)? };
        let inputs = [x, self.weight(affine), self.weight(affine)];
        match family {
            0 => self.up_to(LayerNorm { first_dimension: dimension, epsilon: EPSILON }, &inputs, 2),
            1 => self.up_to(RmsNorm { first_dimension: dimension, epsilon: EPSILON }, &inputs, 2),
            2 => {
                let groups = self.any(&divisors(shape[1]));
                self.up_to(GroupNorm { groups, epsilon: EPSILON }, &inputs, 2)
            }
            3 => {
                let running = [(); 2].map(|()| self.source(DType::F32, affine, Source::Constant));
                self.op(
                    BatchNorm { epsilon: EPSILON, training: flag, momentum: 0.9 },
                    &[&inputs[..], &running].concat(),
                )
            }
            4 => self.op(LpNorm { dimension, p: 2.0, epsilon: EPSILON }, &[x]),
            _ => self.op(Softmax { dimension, log: flag }, &[x]),
        }
    }

    fn loss(&mut self, x: TensorId) -> Option<TensorId> {
        let (mut shape, class_dimension, ignore_index) = (self.shape_of(x), self.dimension(x)?, Some(-100));
        let dense = self.input(DType::F32, &shape);
        shape.remove(class_dimension);
        let labels = self.ids(&shape);
        match self.below(3) {
            0 => self.op(CrossEntropy { class_dimension, ignore_index: None }, &[x, dense]),
            1 => self.op(CrossEntropy { class_dimension, ignore_index }, &[x, labels]),
            _ => self.op(Nll { class_dimension, ignore_index }, &[x, labels]),
        }
    }

    fn view(&mut self, x: TensorId) -> Option<TensorId> {
        let (shape, rank) = (self.shape_of(x), self.rng.random_range(1..=4));
        match self.below(5) {
            0 | 1 => Some(self.reshaped(x, rank)?.0).filter(|&y| y != x),
            // Samples and positions are flattened for a product, and parted again.
            2 => {
                let (&last, outer) = shape.split_last()?;
                let rows = self.op(Reshape { shape: vec![outer.iter().product(), last] }, &[x])?;
                let y = self.contraction(rows)?;
                self.op(Reshape { shape: [outer, self.shape_of(y).get(1..)?].concat() }, &[y])
            }
            _ => {
                let mut permutation = (0..shape.len()).collect_vec();
                permutation[self.first..].shuffle(&mut self.rng);
                self.op(Transpose { permutation }, &[x])
            }
        }
    }

    fn rearrange(&mut self, x: TensorId) -> Option<TensorId> {
        fn only<T: Clone>(mut all: Vec<T>, at: usize, own: T) -> Vec<T> {
            all[at] = own;
            all
        }
        let (shape, dimension) = (self.shape_of(x), self.dimension(x)?);
        let (rank, size, other) = (shape.len(), shape[dimension], self.size());
        let piece = self.any(&divisors(size));
        match self.below(7) {
            0 => {
                let length = self.any(&[size, other]);
                let y = self.activation(&only(shape, dimension, length))?;
                self.up_to(Concat { dimension }, &[x, y, x], 1)
            }
            1 => {
                let sizes = if self.flag() { vec![piece; (size / piece) as usize] } else { vec![1, size - 1] };
                let pieces = self.all(Split { dimension, sizes }, &[x])?;
                self.op(Binary::Mul, &[pieces[0], *pieces.last()?])
            }
            2 => {
                let range = SliceRange {
                    start: self.any(&[0, 1, size - piece]),
                    step: self.any(&[1, 1, 2, -1]),
                    length: piece,
                };
                self.op(
                    Slice { ranges: only(shape.into_iter().map(SliceRange::all).collect(), dimension, range) },
                    &[x],
                )
            }
            3 => {
                let mode = self.any(&[PadMode::Constant(0.0), PadMode::Constant(1.5), PadMode::Edge, PadMode::Reflect]);
                self.op(Pad { pads: only(vec![[0; 2]; rank], dimension, [1, 2]), mode }, &[x])
            }
            4 => self.op(Roll { shifts: only(vec![0; rank], dimension, 1) }, &[x]),
            5 => self.op(Tile { repeats: only(vec![1; rank], dimension, other) }, &[x]),
            _ => {
                let (before, after) = shape.split_at(dimension);
                let x = self.op(Reshape { shape: [before, &[1], after].concat() }, &[x])?;
                self.op(Expand { shape: [before, &[other], after].concat() }, &[x])
            }
        }
    }

    fn lookup(&mut self, x: TensorId) -> Option<TensorId> {
        let (mut shape, dimension) = (self.shape_of(x), self.dimension(x)?);
        let (size, batch_dimensions) = (shape[dimension], self.rng.random_range(0..=dimension));
        let listed = [&shape[..batch_dimensions], &self.shape(0, 2)].concat();
        let any_row = |rng: &mut SmallRng, _| rng.random_range(-(size as i64)..size as i64);
        match self.below(6) {
            0 => {
                shape[dimension] = self.size();
                let ids = self.ids_from(&shape, any_row);
                self.op(GatherElements { dimension }, &[x, ids])
            }
            1 => {
                let ids = self.ids(&[&listed[..], &[1]].concat());
                self.op(GatherNd { batch_dimensions }, &[x, ids])
            }
            // The sum over rows whose number is known only at run time.
            family @ (2 | 3) => {
                let found = if family == 2 {
                    let mask = self.input(DType::Bool, &[size]);
                    let found = self.op(NonZero, &[mask])?;
                    self.op(Reshape { shape: vec![size] }, &[found])?
                } else {
                    let ends = [0, 1 + self.below(size) as i64].map(|end| self.ids_from(&[], |_, _| end));
                    self.op(RangeBetween { step: 1.0, bound: size }, &ends)?
                };
                let rows = self.op(Gather { dimension, batch_dimensions: 0 }, &[x, found])?;
                self.op(
                    Reduce { reduction: Reduction::Sum, dimensions: vec![dimension], keep_dimensions: false },
                    &[rows],
                )
            }
            _ => {
                let ids = self.ids_from(&listed, any_row);
                self.op(Gather { dimension, batch_dimensions }, &[x, ids])
            }
        }
    }

    /// A lookup in a table that the search may place, joined to `x`.
    fn table(&mut self, x: TensorId) -> Option<TensorId> {
        let (x, shape) = self.reshaped(x, 2)?;
        let (samples, each, rows, columns) = (shape[0], self.size(), 2 * self.any(&[1, 2, 3, 13, 50]), self.size());
        let (table, ids) = (self.weight(&[rows, columns]), self.ids(&[samples, each]));
        let pooling = self.any(&[BagPooling::Sum, BagPooling::Mean, BagPooling::Max]);
        let found = match self.below(6) {
            0 => self.op(EmbeddingBag { pooling, bags: Bags::Fixed }, &[table, ids])?,
            1 => {
                let inputs = [
                    table,
                    self.ids(&[samples * each]),
                    self.ids(&[samples]),
                    self.input(DType::F32, &[samples * each]),
                ];
                self.up_to(EmbeddingBag { pooling, bags: Bags::Offsets { includes_end: false } }, &inputs, 1)?
            }
            2 => {
                let sorted = self.flag();
                let unique = self.all(Unique { dimension: None, sorted }, &[ids])?;
                let distinct = self.op(ROWS, &[table, unique[0]])?;
                self.op(ROWS, &[distinct, unique[2]])?
            }
            3 => {
                let fields = [0, 100].map(|first_id| Field { rows: rows / 2, first_id }).into();
                let id = |rng: &mut SmallRng, at| at as i64 % 2 * 100 + rng.random_range(0..rows as i64 / 2);
                let ids = self.ids_from(&[samples, 2], id);
                self.op(FieldLookup { dimension: 0, fields }, &[table, ids])?
            }
            4 => {
                let found = self.op(ROWS, &[table, ids])?;
                self.op(Reduce { reduction: Reduction::Mean, dimensions: vec![1], keep_dimensions: false }, &[found])?
            }
            _ => self.op(ROWS, &[table, ids])?,
        };
        let shape = vec![samples, self.graph.tensors[found].ty.elements() / samples];
        let flat = self.op(Reshape { shape }, &[found])?;
        self.op(Concat { dimension: 1 }, &[x, flat])
    }

    fn scatter(&mut self, x: TensorId) -> Option<TensorId> {
        let (mut shape, dimension, count) = (self.shape_of(x), self.dimension(x)?, self.size());
        let update = self.any(&[Update::Replace, Update::Add, Update::Add, Update::Mul, Update::Max]);
        let family = if self.first == 0 { self.below(3) } else { 0 };
        if family == 2 {
            let ids = self.ids(&shape[..=dimension]);
            return self.op(Segment { reduction: SegmentReduction::Sum, segments: count }, &[x, ids]);
        }
        shape[if family == 0 { dimension } else { 0 }] = count;
        let updates = self.activation(&shape)?;
        let updates = if update == Update::Max { self.untied(updates)? } else { updates };
        if family == 0 {
            let ids = self.ids(&shape);
            return self.op(ScatterElements { dimension, update }, &[x, ids, updates]);
        }
        let ids = self.ids(&[count, 1]);
        self.op(ScatterNd { update }, &[x, ids, updates])
    }

    fn region(&mut self, x: TensorId) -> Option<TensorId> {
        let ((x, old), size, count) = (self.reshaped(x, 4)?, [self.size(), 2], self.size());
        let (boxes, interpolation) =
            ([x, self.input(DType::F32, &[count, 4]), self.ids(&[count])], Interpolation::Linear);
        match self.below(if self.first == 0 { 4 } else { 2 }) {
            0 => {
                let shape = [&old[..2], &size].concat();
                let scales = shape.iter().zip(&old).map(|(&to, &from)| to as f64 / from as f64).collect();
                let coordinates = Coordinates::HalfPixel;
                self.op(
                    Resize { shape, scales, interpolation, coordinates, antialias: false, exclude_outside: false },
                    &[x],
                )
            }
            1 => {
                let grid = self.activation(&[old[0], size[0], count, 2])?;
                let grid = self.untied(grid)?;
                self.op(GridSample { interpolation, padding: GridPadding::Zeros, align_corners: false }, &[x, grid])
            }
            2 => {
                self.op(RoiAlign { size, sampling_ratio: 2, spatial_scale: 2.0, half_pixel: false, max: false }, &boxes)
            }
            _ => self.op(CropAndResize { size, interpolation, outside: 0.5 }, &boxes),
        }
    }
}
