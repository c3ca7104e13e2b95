//! Members of every family, under their ONNX and MindSpore names.

use itertools::Itertools;

use crate::op::{ask, collectives, numbers};

/// The name, inputs and attributes; a strategy; the first output's local shape; and the forward collectives.
const CASES: &str = "
    ReLU6 16x8 | [[4,2]] | 4x4 |
    Swish 16x8 | [[8,1]] | 2x8 |
    Cast 16x8 to=bf16 | [[8,1]] | 2x8 |
    Cast 16x8 to=1 | [[8,1]] | 2x8 |
    Assign 16x8:param 16x8 | [[8,1],[8,1]] | 2x8 |
    BiasAdd 8x16x4x4 16:param | [[2,4,1,1],[4]] | 4x4x4x4 |
    PReLU 8x16x4x4 16:param | [[2,4,1,1],[4]] | 4x4x4x4 |
    DivNoNan 16x8 scalar | [[8,1],[]] | 2x8 |
    Maximum 16x8 1x8 | [[4,2],[1,2]] | 4x4 |
    Select 16x8:bool 16x8 16x8 | [[8,1],[8,1],[8,1]] | 2x8 |
    SigmoidCrossEntropyWithLogits 16x8 16x8 | [[8,1],[8,1]] | 2x8 |
    BatchMatMul 4x8x16 4x32x16 transpose_b=true | [[4,1,2],[4,1,2]] | 1x8x32 | all_reduce 2 1024
    Gemm 8x16 32x16:param 32:param transB=1 | [[1,8],[1,8],[1]] | 8x32 | all_reduce 8 1024
    Dense 8x16 32x16:param | [[1,1],[8,1]] | 8x4 |
    Einsum 4x8x16 4x16x2 equation=ebd,edf->ebf | [[4,2,1],[4,1,1]] | 1x4x2 |
    Attention 2x8x16x4 2x4x16x4 2x4x16x4 is_causal=1 | [[1,8,1,1],[1,4,1,1],[1,4,1,1]] | 2x1x16x4 |
    FlashAttentionScore 2x16x32 2x16x32 2x16x32 head_num=8 | [[2,1,4],[2,1,4],[2,1,4]] | 1x16x8 |
    Conv 8x4x16x16 8x4x3x3:param pads=[1,1,1,1] | [[2,4,1,1],[1,4,1,1]] | 4x8x16x16 | all_reduce 4 32768
    Conv2D 8x4x16x16 8x4x3x3 kernel_size=3 stride=2 pad_mode=same out_channel=8 | [[2,1,1,1],[4,1,1,1]] | 4x2x8x8 |
    Conv2D 8x4x16x16 8x4x3x3 pad_mode=pad pad=[1,1,0,0] | [[8,1,1,1],[1,1,1,1]] | 1x8x16x14 |
    DepthwiseConv2dNative 2x8x6x6 8x1x3x3 | [[1,8,1,1],[8,1,1,1]] | 2x1x4x4 |
    Conv 2x4x16x16 8x4x3x3 pads=[1,1,1,1] | [[1,1,8,1],[1,1,1,1]] | 2x8x2x16 | permute 8 1024
    Conv 2x4x16x16 8x4x2x2 strides=[2,2] | [[1,1,4,2],[1,1,1,1]] | 2x8x2x4 |
    Conv 2x4x16x16 8x4x2x2 | [[1,1,1,1],[1,1,2,2]] | 2x8x15x15 | all_reduce 4 14400
    Conv2DTranspose 8x4x4x4 4x8x2x2 stride=2 | [[8,1,1,1],[1,1,1,1]] | 1x8x8x8 |
    MaxPool 8x4x16x16 kernel_size=2 strides=2 | [[4,2,1,1]] | 2x2x8x8 |
    AveragePool 8x4x16 kernel_shape=[4] strides=[4] | [[4,2,1]] | 2x2x4 |
    ReduceMean 16x8 axes=[1] | [[2,4]] | 8x1 | all_reduce 4 32
    ReduceProd 16x8 axis=1 | [[2,4]] | 8 | all_reduce 4 32
    ArgMaxWithValue 16x8 axis=1 | [[2,4]] | 8 | all_reduce 4 32, all_reduce 4 32
    TopK 16x8 k=2 | [[8,1]] | 2x2 |
    CumSum 16x8 axis=1 | [[8,1]] | 2x8 |
    Softmax 16x64 axis=[-1] | [[2,4]] | 8x16 | all_reduce 4 32, all_reduce 4 32
    LayerNorm 16x64 64:param 64:param begin_norm_axis=1 begin_params_axis=1 | [[8,1],[1],[1]] | 2x64 |
    RmsNorm 16x64 64:param | [[2,4],[4]] | 8x16 | all_reduce 4 32
    GroupNorm 4x8x6 8:param 8:param num_groups=2 | [[4,2,1],[2],[2]] | 1x4x6 |
    BatchNorm 8x4x6 4 4 4 4 is_training=true | [[8,1,1],[1],[1],[1],[1]] | 1x4x6 | all_reduce 8 16, all_reduce 8 16
    SoftmaxCrossEntropyLoss 4x50257 4:i64 ignore_index=-100 | [[1,2],[1]] | 4 | all_reduce 2 16, all_reduce 2 16, all_reduce 2 16
    SoftmaxCrossEntropyWithLogits 16x8 16x8 | [[8,1],[8,1]] | 2 |
    Reshape 16x8 shape=[4,-1,8] | [[8,1]] | 1x2x8 |
    Squeeze 16x1x8 axis=1 | [[8,1,1]] | 2x8 |
    ExpandDims 16x8 axis=0 | [[8,1]] | 1x2x8 |
    Transpose 16x8 input_perm=[1,0] | [[8,1]] | 8x2 |
    Tile 16x8 multiples=[1,2] | [[8,1]] | 2x16 |
    BroadcastTo 16x1 shape=[16,8] | [[8,1]] | 2x8 |
    Concat 16x8 16x4 axis=1 | [[[8,1],[8,1]]] | 2x12 |
    Stack 16x8 16x8 16x8 axis=1 | [[[4,2],[4,2],[4,2]]] | 4x3x4 |
    Split 16x8 axis=1 output_num=2 | [[8,1]] | 2x4 |
    Slice 16x8 begin=[0,2] size=[-1,3] | [[8,1]] | 2x3 |
    StridedSlice 16x8 begin=[0,0] end=[16,8] strides=[1,2] | [[8,1]] | 2x4 |
    Pad 16x8 paddings=[[0,0],[1,2]] | [[8,1]] | 2x11 |
    Roll 16x8 shift=1 axis=1 | [[8,1]] | 2x8 |
    Gather 64x8 scalar:i32 | [[8,1],[]] | 1 | reduce_scatter 8 32
    EmbeddingBag 64x8 16x4:i64 mode=mean | [[2,1],[4,1]] | 4x8 | all_reduce 2 128
    Experts 16x8 16x2:i64 16x2 8x8x4 8x8x8 imbalance=1 | [[8,1],[8,1],[8,1],[8,1,1],[8,1,1]] | 2x8 | all_to_all 8 64, all_to_all 8 128, all_to_all 8 128
    GatherD 16x8 16x2:i32 dim=1 | [[8,1],[8,1]] | 2x2 |
    GatherNd 16x8x4 8x2:i32 | [[1,1,1],[8,1]] | 1x4 |
    OneHot 16:i32 depth=10 | [[8]] | 2x10 |
    UnsortedSegmentMax 64x8 64:i32 num_segments=4 | [[8,1],[8]] | 4x8 | all_reduce 8 128
    ScatterUpdate 64x8 4:i32 4x8 | [[4,2],[1],[1,2]] | 16x4 |
    ScatterAdd 64x8 8:i32 8x8 | [[1,1],[8],[8,1]] | 64x8 | all_reduce 8 2048
    TensorScatterMul 64x8 4x1:i32 4x8 | [[8,1],[1,1],[1,1]] | 8x8 |
    ScatterND 64x8 4x1:i32 4x8 reduction=max | [[8,1],[1,1],[1,1]] | 8x8 |
    Unique 64:i32 | [[1]] | 64 |
    Unique 64:i32 | [[8]] | 64 | all_gather 8 96
    CropAndResize 4x8x8x2 6x4 6:i32 crop_size=[3,3] | [[4,1,1,1],[2,1],[2]] | 3x3x3x2 | all_reduce 4 216
    ROIAlign 2x4x8x8 6x4 6:i64 pooled_height=2 pooled_width=2 | [[1,4,1,1],[2,1],[2]] | 3x1x2x2 |
    ResizeBilinearV2 4x2x8x8 size=[16,12] | [[4,2,1,1]] | 1x1x16x12 |
    Resize 4x2x8x8 scales=[1,1,2,2] | [[4,2,1,1]] | 1x1x16x16 |
    Dropout 16x8 keep_prob=0.9 | [[4,2]] | 4x4 |
    DropoutDoMask 16x8 16x8:bool | [[8,1],[8,1]] | 2x8 |
    UniformCandidateSampler num_sampled=20 range_max=1000 | [] | 20 |
    RandomUniform shape=[16,8] | [] | 16x8 |
";

#[test]
fn each_member_is_cut_as_its_family_is() {
    for case in CASES.trim().lines() {
        let (words, strategy, local, forward) = case.split('|').map(str::trim).collect_tuple().unwrap();
        let (kind, operands) = words.split_once(' ').unwrap();
        let option = |word: &str| format!("--{} {word}", if word.contains('=') { "attr" } else { "input" });
        let words = format!("{kind} {}", operands.split(' ').map(option).join(" "));
        let answer = ask(&format!("{words} --strategy {strategy}"));
        assert_eq!(numbers(&answer["outputs"][0]["local_shape"]).iter().join("x"), local, "{case}");
        assert_eq!(collectives(&answer["collectives"]), forward, "{case}");
        let ranking = ask(&words);
        let mut listed = ranking["strategies"].as_array().unwrap().iter();
        assert!(listed.any(|own| own["strategy"] == answer["strategy"]), "{case} is not listed");
    }
}
