//! Convolution, pooling and resampling.

use itertools::{Itertools, izip};
use shardwise_graph::ops::{
    Conv, ConvTranspose, Coordinates, Interpolation, Pool, Pooling, Reduction, Resize, Rounding, Window,
};

use super::Lowering;
use crate::aten::call::{Call, Outcome, Value, given, only_if};

pub fn find(kind: &str) -> Option<Lowering> {
    Some(match kind {
        "conv1d" | "conv2d" | "conv3d" | "convolution" => |call| convolution(call, call.flag("transposed", false)),
        "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d" => |call| convolution(call, true),
        "max_pool1d" => |call| pool(call, 1, Pooling::Max { indices: false }),
        "max_pool2d" | "max_pool2d_with_indices" => |call| pool(call, 2, Pooling::Max { indices: false }),
        "max_pool3d" => |call| pool(call, 3, Pooling::Max { indices: false }),
        "avg_pool1d" => |call| average(call, 1),
        "avg_pool2d" => |call| average(call, 2),
        "avg_pool3d" => |call| average(call, 3),
        "adaptive_avg_pool1d" | "adaptive_avg_pool2d" | "adaptive_avg_pool3d" | "_adaptive_avg_pool2d" => adaptive,
        "upsample_nearest1d" | "upsample_nearest2d" | "upsample_nearest3d" => |call| {
            // At other ratios the choice of pixel depends on how PyTorch rounds.
            only_if(scales(call)?.iter().all(|scale| scale.fract() == 0.0))?;
            resize(call, Interpolation::Nearest(Rounding::Floor), Coordinates::Asymmetric)
        },
        "upsample_linear1d" | "upsample_bilinear2d" | "upsample_trilinear3d" => |call| {
            let is_aligned = call.flag("align_corners", false);
            resize(
                call,
                Interpolation::Linear,
                if is_aligned { Coordinates::AlignCorners } else { Coordinates::HalfPixel },
            )
        },
        "pixel_unshuffle" => |call| {
            let ([batch, channels, rows, columns], by) =
                (call.builder.sizes(call.x()?)?, call.int("downscale_factor", 1) as u64);
            let split = call
                .builder
                .reshape(call.x()?, [batch, channels, given(rows.checked_div(by))?, by, columns / by, by])?;
            let moved = call.builder.transpose(split, &[0, 1, 3, 5, 2, 4])?;
            Ok(call.builder.reshape(moved, call.output_shape())?)
        },
        "pixel_shuffle" => |call| {
            let ([batch, channels, rows, columns], by) =
                (call.builder.sizes(call.x()?)?, call.int("upscale_factor", 1) as u64);
            let split = call.builder.reshape(
                call.x()?,
                [batch, given(channels.checked_div(by.saturating_mul(by)))?, by, by, rows, columns],
            )?;
            let moved = call.builder.transpose(split, &[0, 1, 4, 2, 5, 3])?;
            Ok(call.builder.reshape(moved, call.output_shape())?)
        },
        _ => return None,
    })
}

/// A list with an entry for each spatial dimension, if it is given. A single entry stands for all.
fn per_dimension(call: &Call, name: &str, rank: usize) -> Option<Vec<u64>> {
    let entries = call.ints(name).into_iter().map(|entry| entry as u64).collect_vec();
    (!entries.is_empty()).then(|| entries.into_iter().cycle().take(rank).collect())
}

fn window(call: &Call, kernel: Vec<u64>, usual_strides: Vec<u64>) -> Window {
    let list = |name| per_dimension(call, name, kernel.len());
    let (strides, dilations) =
        (list("stride").unwrap_or(usual_strides), list("dilation").unwrap_or(vec![1; kernel.len()]));
    let pads = if call.text("padding") == Some("same") {
        let totals =
            kernel.iter().zip(&dilations).map(|(size, dilation)| size.saturating_sub(1).saturating_mul(*dilation));
        totals.map(|total| [total / 2, total.div_ceil(2)]).collect()
    } else {
        list("padding").unwrap_or(vec![0; kernel.len()]).into_iter().map(|pad| [pad; 2]).collect()
    };
    Window { kernel, strides, dilations, pads }
}

fn convolution(call: &mut Call, is_transposed: bool) -> Outcome {
    let weight = call.tensor("weight")?;
    let kernel = call.builder.shape(weight).iter().skip(2).copied().collect_vec();
    let (rank, groups) = (kernel.len(), call.int("groups", 1) as u64);
    let window = window(call, kernel, vec![1; rank]);
    let inputs = [call.x()?, weight].into_iter().chain(call.optional("bias")).collect_vec();
    if !is_transposed {
        return call.op(Conv { window, groups }, &inputs);
    }
    let output_padding = per_dimension(call, "output_padding", rank).unwrap_or(vec![0; rank]);
    call.op(ConvTranspose { window, groups, output_padding }, &inputs)
}

fn pool(call: &mut Call, rank: usize, pooling: Pooling) -> Outcome {
    let kernel = given(per_dimension(call, "kernel_size", rank))?;
    let window = window(call, kernel.clone(), kernel);
    call.on_x(Pool { pooling, window, ceil_mode: call.flag("ceil_mode", false) })
}

fn average(call: &mut Call, rank: usize) -> Outcome {
    only_if(call.get("divisor_override").is_none())?;
    pool(call, rank, Pooling::Average { count_padding: call.flag("count_include_pad", true) })
}

fn adaptive(call: &mut Call) -> Outcome {
    let (from, to) = (call.shape()?, call.output_shape());
    let changed = (0..from.len()).filter(|&at| to.get(at) != Some(&from[at])).collect_vec();
    if changed.iter().all(|&at| to.get(at) == Some(&1)) {
        return call.reduce(Reduction::Mean, call.x()?, &changed, true);
    }
    let kernel = izip!(&from, &to).skip(2).map(|(from, &to)| from.checked_div(to).filter(|_| from.is_multiple_of(to)));
    let kernel: Vec<_> = given(kernel.collect())?;
    let window = window(call, kernel.clone(), kernel);
    call.on_x(Pool { pooling: Pooling::Average { count_padding: true }, window, ceil_mode: false })
}

/// The ratio of the sizes, which PyTorch uses unless it is given factors that differ from them.
fn scales(call: &Call) -> Outcome<Vec<f64>> {
    let scales = izip!(call.shape()?, call.output_shape()).map(|(from, to)| to as f64 / from as f64).collect_vec();
    let named = ["scale_factors", "scales", "scales_d", "scales_h", "scales_w"].map(|name| call.list(name));
    let factors = named.into_iter().flatten().filter_map(Value::number).collect_vec();
    only_if(scales.ends_with(&factors))?;
    Ok(scales)
}

fn resize(call: &mut Call, interpolation: Interpolation, coordinates: Coordinates) -> Outcome {
    let (shape, scales) = (call.output_shape(), scales(call)?);
    call.on_x(Resize { shape, scales, interpolation, coordinates, antialias: false, exclude_outside: false })
}
