//! Example operators of every family.

use shardwise_graph::ops::*;
use shardwise_graph::{DType, TensorType};

use crate::example::{Example, between, given, ints, mask, x};

/// Under their headings in `docs/operators.md`.
pub fn families() -> [(&'static str, Vec<Example>); 10] {
    [
        ("Element-wise, sources and random", elementwise()),
        ("Contraction", contraction()),
        ("Experts", experts()),
        ("Attention", attention()),
        ("Convolution and pooling", convolution()),
        ("Reduction", reduction()),
        ("Normalisation and loss", normalisation()),
        ("Shape and unique", shape()),
        ("Lookup and scatter", lookup()),
        ("Region", region()),
    ]
}

pub fn examples() -> Vec<Example> {
    families().into_iter().flat_map(|(_, examples)| examples).collect()
}

/// Appends examples: an operator and then its inputs.
macro_rules! add {
    ($all:ident; $($op:expr, [$($input:expr),*];)*) => { $($all.push(Example::new($op, &[$($input),*]));)* };
}

pub fn window(kernel: &[u64], stride: u64, dilation: u64, pads: [u64; 2]) -> Window {
    let rank = kernel.len();
    Window {
        kernel: kernel.to_vec(),
        strides: vec![stride; rank],
        dilations: vec![dilation; rank],
        pads: vec![pads; rank],
    }
}

fn elementwise() -> Vec<Example> {
    use {Binary::*, Unary::*};
    let mut all = Vec::new();
    #[rustfmt::skip]
    let everywhere = [
        Identity, Detach, Neg, Abs, Sign, Floor, Ceil, Trunc, Round, Exp, Expm1, Erf, Sin, Cos, Atan, Sinh, Cosh, Tanh,
        Asinh, Sigmoid, Relu, Relu6, Silu, Gelu, GeluTanh, Mish, HardSwish, Softplus, Softsign, IsNaN,
        HardSigmoid { alpha: 0.2, beta: 0.5 }, LeakyRelu { alpha: 0.1 }, ThresholdedRelu { alpha: 1.0 },
        Elu { alpha: 0.7 }, Celu { alpha: 0.7 }, Selu { alpha: 1.6, gamma: 1.1 }, Shrink { bias: 0.3, lambda: 2.0 },
        Clip { min: -1.0, max: 3.0 }, IsInf { negative: true, positive: true },
    ];
    let inside_one = [Tan, Asin, Acos, Atanh, Log1p];
    let above_one = [Reciprocal, Sqrt, Rsqrt, Log, Acosh];
    for (functions, [low, high]) in
        [(&everywhere[..], [-7.0, 7.0]), (&inside_one, [-0.9, 0.9]), (&above_one, [1.1, 3.0])]
    {
        all.extend(functions.iter().map(|&function| Example::new(function, &[between(low, high, &[5, 6])])));
    }
    for function in
        [Add, Sub, Mul, Div, DivNoNan, FloorDiv, Mod, FMod, Atan2, Max, Min, PRelu, SigmoidCrossEntropy, Less]
    {
        add! { all;
            function, [x(&[3, 1, 4]), x(&[2, 4])];
            function, [ints(-9, 9, &[3, 4]), ints(1, 4, &[])];
        }
    }
    let ty = TensorType::new(DType::F64, [3, 4]);
    add! { all;
        Pow, [between(0.5, 2.0, &[3, 4]), x(&[4])];
        Pow, [x(&[3, 4]), ints(2, 4, &[3, 1])];
        BitwiseXor, [ints(0, 99, &[3, 4]), ints(0, 99, &[4])];
        Not, [mask(&[3, 4])];
        Cast { to: DType::F64 }, [x(&[3, 4])];
        Cast { to: DType::I32 }, [x(&[3, 4])];
        Where, [mask(&[3, 1]), x(&[2, 3, 4]), x(&[])];
        Trilu { upper: true, diagonal: 1 }, [x(&[2, 4, 5])];
        Trilu { upper: false, diagonal: -1 }, [x(&[4, 3])];
        Range { start: 3.0, step: -2.0, length: 5, dtype: DType::I64 }, [];
        Fill { value: 1.5, ty: ty.clone() }, [];
        Random { distribution: Distribution::Uniform { low: -1.0, high: 2.0 }, seed: 4, ty: ty.clone() }, [];
        Random { distribution: Distribution::Normal { mean: 1.0, deviation: 2.0 }, seed: 4, ty }, [];
        Random { distribution: Distribution::Uniform { low: 0.0, high: 50.0 }, seed: 4, ty: TensorType::new(DType::I64, [7]) }, [];
        Dropout { ratio: 0.4, seed: 9 }, [x(&[4, 5])];
        Dropout { ratio: 0.4, seed: 9 }, [x(&[4, 5]), mask(&[5])];
    }
    all
}

fn contraction() -> Vec<Example> {
    let (mut all, plain, linear) = (Vec::new(), MatMul::default(), MatMul { transpose_a: false, transpose_b: true });
    let einsum = |equation: &str| Einsum { equation: equation.to_owned() };
    add! { all;
        plain, [x(&[2, 3, 4]), x(&[4, 5])];
        plain, [x(&[2, 1, 3, 4]), x(&[3, 4, 2])];
        plain, [x(&[4]), x(&[2, 4, 3])];
        plain, [x(&[3, 4]), x(&[4])];
        plain, [x(&[4]), x(&[4])];
        plain, [x(&[3, 0]), x(&[0, 2])];
        plain, [ints(-5, 5, &[3, 4]), ints(-5, 5, &[4, 2])];
        MatMul { transpose_a: true, transpose_b: true }, [x(&[2, 4, 3]), x(&[2, 5, 4])];
        Gemm { product: linear, alpha: 0.5, beta: -2.0 }, [x(&[2, 3, 4]), x(&[5, 4]), x(&[5])];
        Gemm { product: plain, alpha: 1.0, beta: 1.0 }, [x(&[3, 4]), x(&[4, 2])];
        einsum("b...d,bkd->k...b"), [x(&[2, 3, 2, 4]), x(&[2, 3, 4])];
        einsum("ij,jk,kl"), [x(&[2, 3]), x(&[3, 4]), x(&[4, 2])];
        einsum("ij,jk->k"), [x(&[2, 3]), x(&[1, 4])];
        einsum("bii,i->bi"), [x(&[2, 3, 3]), x(&[3])];
        einsum("ijk->ki"), [x(&[2, 3, 4])];
    }
    all
}

fn experts() -> Vec<Example> {
    let (mut all, imbalance) = (Vec::new(), Default::default());
    let experts = |activation, gate, transposed| Experts { activation, gate, transposed, imbalance };
    add! { all;
        GroupedMatMul::default(), [x(&[5, 2]), ints(-3, 3, &[5]), x(&[3, 2, 3])];
        GroupedMatMul { transposed: true, imbalance }, [x(&[3, 1]), ints(1, 2, &[3]), x(&[2, 2, 1])];
        experts(Unary::Silu, Some(0), [true, true]),
            [x(&[5, 2]), ints(0, 4, &[5, 2]), x(&[5, 2]), x(&[4, 2, 3]), x(&[4, 6, 2])];
        experts(Unary::Gelu, Some(1), [false, true]),
            [x(&[3, 2]), ints(2, 3, &[3, 2]), x(&[3, 2]), x(&[3, 2, 1]), x(&[3, 2, 1]), x(&[3, 2, 1])];
        experts(Unary::Tanh, None, [false, false]),
            [x(&[1, 3]), ints(-2, 2, &[1, 1]), x(&[1, 1]), x(&[2, 2, 3]), x(&[2, 3, 2])];
    }
    all
}

fn attention() -> Vec<Example> {
    let mut all = Vec::new();
    let plain = Attention {
        scale: 0.5,
        causal: false,
        past: 0,
        softcap: None,
        zero_masked_rows: true,
        masks_are_causal: false,
        dropout: None,
    };
    let cached = Attention { causal: true, past: 2, softcap: Some(1.5), ..plain };
    add! { all;
        plain, [x(&[2, 3, 4]), x(&[2, 2, 4]), x(&[2, 2, 3]), mask(&[2, 3, 2])];
        Attention { causal: true, ..plain }, [x(&[2, 4, 3, 2]), x(&[2, 2, 3, 2]), x(&[2, 2, 3, 2])];
        Attention { dropout: Some(Dropout { ratio: 0.4, seed: 5 }), ..plain }, [x(&[2, 4, 3, 2]), x(&[2, 2, 3, 2]), x(&[2, 2, 3, 2])];
        cached, [x(&[2, 6, 3, 2]), x(&[2, 2, 5, 2]), x(&[2, 2, 5, 3]), x(&[6, 3, 5]), mask(&[2, 1, 1, 5])];
        Rotary { rotated: 4, interleaved: false }, [x(&[2, 3, 3, 4]), x(&[2, 1, 3, 4]), x(&[2, 1, 3, 4])];
        Rotary { rotated: 4, interleaved: true }, [x(&[2, 3, 6]), x(&[3, 2]), x(&[3, 2])];
        Rotary { rotated: 2, interleaved: false }, [x(&[2, 3, 3]), x(&[3, 1]), x(&[3, 1])];
    }
    all
}

fn convolution() -> Vec<Example> {
    let mut all = Vec::new();
    let transposed = ConvTranspose { window: window(&[3, 2], 2, 1, [1, 0]), groups: 2, output_padding: vec![1, 0] };
    add! { all;
        Conv { window: window(&[3], 1, 2, [2, 1]), groups: 1 }, [x(&[2, 3, 6]), x(&[4, 3, 3]), x(&[4])];
        Conv { window: window(&[3, 2], 2, 1, [1, 1]), groups: 2 }, [x(&[2, 4, 5, 4]), x(&[6, 2, 3, 2]), x(&[6])];
        Conv { window: window(&[2, 2, 2], 1, 1, [0, 0]), groups: 3 }, [x(&[1, 3, 3, 2, 3]), x(&[3, 1, 2, 2, 2])];
        Conv { window: window(&[5], 1, 2, [4, 4]), groups: 1 }, [x(&[1, 1, 5]), x(&[1, 1, 5])];
        Conv { window: window(&[2], 3, 1, [4, 5]), groups: 1 }, [x(&[1, 2, 12]), x(&[1, 2, 2])];
        Conv { window: window(&[3, 3], 1, 1, [1, 1]), groups: 1 }, [x(&[1, 1, 8, 4]), x(&[2, 1, 3, 3])];
        ConvTranspose { window: window(&[2], 3, 1, [0, 0]), groups: 1, output_padding: vec![2] }, [x(&[1, 1, 4]), x(&[1, 2, 2])];
        ConvTranspose { window: window(&[4], 2, 2, [3, 1]), groups: 1, output_padding: vec![0] }, [x(&[1, 2, 5]), x(&[2, 1, 4])];
        transposed, [x(&[2, 4, 3, 2]), x(&[4, 3, 3, 2]), x(&[6])];
    }
    let averages = [true, false].map(|count_padding| Pooling::Average { count_padding });
    for pooling in [Pooling::Max { indices: true }, Pooling::Lp { p: 3.0 }].into_iter().chain(averages) {
        add! { all; Pool { pooling, window: window(&[3, 2], 2, 1, [1, 1]), ceil_mode: true }, [x(&[2, 3, 4, 5])]; }
    }
    all
}

fn reduction() -> Vec<Example> {
    use Reduction::*;
    let mut all = Vec::new();
    let reduce = |reduction, dimensions: &[usize], keep_dimensions| Reduce {
        reduction,
        dimensions: dimensions.to_vec(),
        keep_dimensions,
    };
    for reduction in [Sum, Mean, Max, Min, Prod, L1, L2, SumSquare, LogSumExp] {
        add! { all;
            reduce(reduction, &[0, 2], false), [x(&[2, 3, 4])];
            reduce(reduction, &[1], true), [ints(-5, 5, &[3, 4])];
        }
    }
    for last in [false, true] {
        let ties = given(DType::F64, &[2, 4], &[1.0, 3.0, 1.0, 3.0, 2.0, 2.0, 2.0, 2.0]);
        all.push(Example::new(reduce(ArgMax { last }, &[1], last), std::slice::from_ref(&ties)));
        all.push(Example::new(reduce(ArgMin { last }, &[1], last), &[ties]));
    }
    add! { all;
        reduce(LogSum, &[1], true), [between(0.5, 2.0, &[3, 4])];
        reduce(Max, &[1], false), [mask(&[4, 2])];
        reduce(Max, &[0], false), [given(DType::F64, &[3], &[2.0, -1.0, 2.0])];
        reduce(Prod, &[1], false), [given(DType::F64, &[2, 3], &[2.0, 0.0, -3.0, 0.0, 4.0, 0.0])];
        TopK { dimension: 1, k: 2, largest: true }, [x(&[3, 5, 2])];
        TopK { dimension: 0, k: 1, largest: false }, [x(&[3, 5])];
        TopK { dimension: 0, k: 5, largest: true }, [ints(-2, 2, &[8, 2])];
        CumSum { dimension: 0, exclusive: false, reverse: true }, [ints(-9, 9, &[8])];
        CumSum { dimension: 1, exclusive: false, reverse: false }, [x(&[3, 5])];
        CumSum { dimension: 0, exclusive: true, reverse: true }, [x(&[3, 5])];
    }
    all
}

fn normalisation() -> Vec<Example> {
    let (mut all, epsilon) = (Vec::new(), 1e-3);
    add! { all;
        Softmax { dimension: 1, log: false }, [x(&[2, 5, 3])];
        Softmax { dimension: 1, log: true }, [x(&[3, 4])];
        LayerNorm { first_dimension: 1, epsilon }, [x(&[2, 3, 4]), x(&[3, 4]), x(&[4])];
        LayerNorm { first_dimension: 1, epsilon }, [x(&[3, 4])];
        RmsNorm { first_dimension: 2, epsilon }, [x(&[2, 3, 4]), x(&[4])];
        GroupNorm { groups: 2, epsilon }, [x(&[2, 6, 3]), x(&[6]), x(&[6])];
        GroupNorm { groups: 3, epsilon }, [x(&[2, 3, 2, 2])];
        GroupNorm { groups: 1, epsilon }, [x(&[2, 3, 2]), x(&[3])];
        LpNorm { dimension: 1, p: 2.0, epsilon: 2.0 }, [x(&[5, 3])];
        LpNorm { dimension: 0, p: 1.0, epsilon: 0.0 }, [x(&[3, 4])];
        CrossEntropy { class_dimension: 1, ignore_index: Some(-1) }, [x(&[4, 5, 3]), ints(-1, 5, &[4, 3])];
        CrossEntropy { class_dimension: 1, ignore_index: None }, [x(&[3, 5]), between(0.0, 1.0, &[3, 5])];
        Nll { class_dimension: 1, ignore_index: Some(2) }, [x(&[4, 5, 3]), ints(0, 5, &[4, 3])];
    }
    for training in [false, true] {
        let variance = between(0.5, 2.0, &[3]);
        add! { all; BatchNorm { epsilon, training, momentum: 0.9 }, [x(&[4, 3, 2]), x(&[3]), x(&[3]), x(&[3]), variance]; }
    }
    all
}

fn shape() -> Vec<Example> {
    let mut all = Vec::new();
    let range = |start, step, length| SliceRange { start, step, length };
    add! { all;
        Reshape { shape: vec![6, 1, 2, 2] }, [x(&[2, 3, 4])];
        Reshape { shape: vec![4, 6, 2] }, [x(&[6, 4, 2])];
        Reshape { shape: vec![] }, [x(&[1, 1])];
        Reshape { shape: vec![0, 6] }, [x(&[2, 0])];
        Transpose { permutation: vec![2, 0, 1] }, [x(&[2, 3, 4])];
        Expand { shape: vec![2, 3, 4] }, [x(&[3, 1])];
        Tile { repeats: vec![2, 1, 3] }, [x(&[3, 2, 2])];
        Concat { dimension: 1 }, [x(&[2, 3]), x(&[2, 3]), x(&[2, 3])];
        Concat { dimension: 0 }, [x(&[2, 3]), x(&[0, 3]), x(&[1, 3])];
        Split { dimension: 1, sizes: vec![4, 4, 4] }, [x(&[2, 12])];
        Split { dimension: 0, sizes: vec![1, 3] }, [x(&[4, 3])];
        Slice { ranges: vec![SliceRange::all(2), range(4, 1, 4), range(4, -2, 3)] }, [x(&[2, 12, 5])];
        Slice { ranges: vec![range(1, 1, 2), range(0, 1, 0)] }, [x(&[4, 3])];
        Roll { shifts: vec![0, -1, 7] }, [x(&[2, 3, 4])];
        Unique { dimension: None, sorted: true }, [x(&[2, 3])];
        Unique { dimension: Some(0), sorted: false }, [ints(0, 2, &[6, 2])];
        Unique { dimension: Some(1), sorted: true }, [ints(0, 2, &[2, 8])];
        Unique { dimension: None, sorted: true }, [ints(-3, 3, &[11])];
        Unique { dimension: None, sorted: false }, [ints(-3, 3, &[3, 4])];
        RangeBetween { step: 2.0, bound: 6 }, [ints(0, 2, &[]), ints(5, 9, &[])];
        NonZero, [mask(&[3, 4])];
    }
    for mode in [PadMode::Constant(0.0), PadMode::Constant(1.5), PadMode::Reflect, PadMode::Edge, PadMode::Wrap] {
        add! { all; Pad { pads: vec![[0, 0], [2, 1], [-1, 2]], mode }, [x(&[2, 3, 4])]; }
    }
    all
}

fn lookup() -> Vec<Example> {
    let mut all = Vec::new();
    let gather = |dimension, batch_dimensions| Gather { dimension, batch_dimensions };
    let fields = vec![Field { rows: 1, first_id: 7 }, Field { rows: 3, first_id: 0 }];
    add! { all;
        FieldLookup { dimension: 1, fields }, [x(&[2, 6, 3]), given(DType::I64, &[2, 2], &[7.0, 2.0, 7.0, 0.0])];
        gather(0, 0), [x(&[5, 3]), ints(-5, 5, &[2, 4])];
        gather(1, 0), [x(&[2, 5, 3]), ints(-5, 0, &[])];
        gather(2, 1), [x(&[2, 3, 4, 2]), ints(0, 4, &[2, 3])];
        gather(0, 0), [ints(-9, 9, &[5]), ints(0, 5, &[4])];
        GatherElements { dimension: 1 }, [x(&[2, 4, 3]), ints(-4, 4, &[2, 5, 2])];
        GatherNd { batch_dimensions: 0 }, [x(&[3, 4, 2]), ints(-3, 3, &[2, 3, 2])];
        GatherNd { batch_dimensions: 1 }, [x(&[2, 4, 3]), ints(0, 4, &[2, 3, 1])];
        OneHot { dimension: 1, depth: 4, off: -1.0, on: 2.0, dtype: DType::F64 }, [ints(-5, 6, &[3, 4])];
        EmbeddingBag { pooling: BagPooling::Sum, bags: Bags::Fixed }, [x(&[5, 3]), ints(0, 5, &[4, 2]), x(&[4, 2])];
    }
    for (pooling, includes_end) in [(BagPooling::Sum, false), (BagPooling::Mean, true), (BagPooling::Max, false)] {
        let (bags, offsets) = (Bags::Offsets { includes_end }, given(DType::I64, &[4], &[0.0, 2.0, 2.0, 5.0]));
        add! { all; EmbeddingBag { pooling, bags }, [x(&[5, 3]), ints(0, 5, &[7]), offsets]; }
    }
    for update in [Update::Replace, Update::Add, Update::Mul, Update::Min, Update::Max] {
        add! { all;
            ScatterElements { dimension: 1, update }, [x(&[2, 4, 3]), ints(-4, 4, &[2, 5, 2]), x(&[2, 5, 2])];
            ScatterNd { update }, [x(&[3, 2, 2]), ints(-2, 2, &[5, 2]), x(&[5, 2])];
        }
    }
    for reduction in [SegmentReduction::Sum, SegmentReduction::Min, SegmentReduction::Max] {
        let ids = given(DType::I64, &[2, 3], &[2.0, 0.0, -1.0, 1.0, 2.0, 2.0]);
        add! { all; Segment { reduction, segments: 3 }, [x(&[2, 3, 2]), ids]; }
    }
    all
}

fn region() -> Vec<Example> {
    let mut all = Vec::new();
    for interpolation in
        [Interpolation::Nearest(Rounding::HalfEven), Interpolation::Linear, Interpolation::Cubic { a: -0.75 }]
    {
        let crop = Coordinates::Crop { region: vec![[0.0, 1.0], [0.2, 1.3], [0.1, 0.8]], outside: 3.0 };
        for (coordinates, antialias) in
            [(Coordinates::HalfPixel, true), (Coordinates::AlignCorners, false), (crop, false)]
        {
            let (shape, scales) = (vec![2, 6, 2], vec![1.0, 2.0, 0.5]);
            let resize = Resize { shape, scales, interpolation, coordinates, antialias, exclude_outside: antialias };
            add! { all; resize, [x(&[2, 3, 4])]; }
        }
        for (padding, align_corners) in
            [(GridPadding::Zeros, false), (GridPadding::Border, true), (GridPadding::Reflection, false)]
        {
            add! { all; GridSample { interpolation, padding, align_corners }, [x(&[2, 2, 3, 4]), x(&[2, 2, 3, 2])]; }
        }
        let crop = CropAndResize { size: [2, 3], interpolation, outside: 3.0 };
        add! { all; crop, [x(&[3, 3, 4, 2]), between(-0.2, 1.2, &[4, 4]), ints(0, 3, &[4])]; }
    }
    for (max, sampling_ratio) in [(false, 0), (true, 2)] {
        let align = RoiAlign { size: [2, 3], sampling_ratio, spatial_scale: 0.5, half_pixel: !max, max };
        let boxes = given(DType::F64, &[3, 4], &[0.3, 1.1, 7.2, 5.3, -4.0, 2.0, 3.1, 9.5, 2.1, 2.2, 2.9, 3.0]);
        add! { all; align, [x(&[3, 2, 4, 4]), boxes, ints(0, 3, &[3])]; }
    }
    all
}
