"""Softmax and the norms, written out in reductions and elementwise ops as any model might write them."""

from __future__ import annotations

from onnxfuse.errors import Unsupported
from onnxfuse.kernels.dtypes import F32, F64
from onnxfuse.kernels.folds import Fold
from onnxfuse.kernels.functions.basic import equal, mad, select, sqrt
from onnxfuse.kernels.functions.casts import cast
from onnxfuse.kernels.functions.exponential import exp_of_negative, log1p
from onnxfuse.kernels.ops.reductions import Axes, as_type, l1, l2, mean, total, widened
from onnxfuse.kernels.ops.table import MICROSOFT, tensor_op
from onnxfuse.kernels.sizes import equal as same_size
from onnxfuse.kernels.sizes import over, whole
from onnxfuse.kernels.tensors import Tensor, each


def _from(x: Tensor, axis: int) -> Axes:
    return range(x.axis(axis), x.rank)


def _below_peak(x: Tensor, axes: Axes) -> Tensor:
    return x - widened(x).reduced(Fold.PEAK, axes)


def _softmax(x: Tensor, axes: Axes) -> Tensor:
    weights = each(exp_of_negative, _below_peak(x, axes))
    return weights * each(lambda total: 1 / total, total(weights, axes))


def _log_softmax(x: Tensor, axes: Axes) -> Tensor:
    """The peak's weight of 1 is kept apart, or a log-probability near 0 would be lost in its rounding."""
    shifted = _below_peak(x, axes)
    lower = total(each(lambda x: select(equal(x, 0), 0, exp_of_negative(x)), shifted), axes)
    peaks = total(each(lambda x: cast(equal(x, 0), x.dtype), shifted), axes)
    return shifted - each(lambda lower, peaks: log1p(lower + (peaks - 1)), lower, peaks)


# Before version 13, these two took in every axis from the one that they name.
tensor_op("Softmax")(lambda x, axis: _softmax(x, _from(x, axis)))
tensor_op("Softmax", since=13)(lambda x, axis: _softmax(x, [x.axis(axis)]))
tensor_op("LogSoftmax")(lambda x, axis: _log_softmax(x, _from(x, axis)))
tensor_op("LogSoftmax", since=13)(lambda x, axis: _log_softmax(x, [x.axis(axis)]))


def _inverse_deviation(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    return each(lambda square: 1 / sqrt(square + epsilon), mean(x * x, axes))


def _scaled(x: Tensor, inverse: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return x * inverse * as_type(scale, x.dtype)
    return each(mad, x * inverse, as_type(scale, x.dtype), as_type(bias, x.dtype))


def _normalised(x: Tensor, axes: Axes, epsilon: float, scale: Tensor, bias: Tensor | None) -> list[Tensor]:
    """With the mean and the inverse deviation."""
    centre = mean(x, axes)
    centred = x - centre
    inverse = _inverse_deviation(centred, axes, epsilon)
    return [_scaled(centred, inverse, scale, bias), centre, inverse]


def _layer(x: Tensor, axis: int, scale: Tensor, stash_type: int) -> Axes:
    if stash_type not in (F32, F64) or (stash_type == F64 and x.dtype != F64):
        raise Unsupported("it computes in another type than a kernel would")
    if scale.rank == 1 and len(_from(x, axis)) > 1:
        raise Unsupported("onnxruntime may take its scale to be flattened")
    return _from(x, axis)


@tensor_op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y, *statistics = _normalised(x, _layer(x, axis, scale, stash_type), epsilon, scale, bias)
    return [y, *(as_type(statistic, F64 if stash_type == F64 else F32) for statistic in statistics)]


@tensor_op("RMSNormalization")
@tensor_op("SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    inverse = _inverse_deviation(x, _layer(x, axis, scale, stash_type), epsilon)
    return [
        as_type(_scaled(x, inverse, scale), scale.dtype),
        as_type(inverse, F64 if stash_type == F64 else F32),
    ]


@tensor_op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    summed = x + skip if bias is None else x + skip + bias
    return [*layer_normalization(summed, gamma, beta, epsilon=epsilon), summed]


@tensor_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, epsilon: float = 1e-12
) -> list[Tensor]:
    summed = x + skip if bias is None else x + skip + bias
    y, inverse = rms_normalization(summed, gamma, epsilon=epsilon)
    return [y, x.graph.number(0, F32).expanded(inverse.shape), inverse, summed]


@tensor_op("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _normalised(x, _from(x, 2), epsilon, scale.per_channel(x.rank), bias.per_channel(x.rank))[0]


def _group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float, wide: bool
) -> Tensor:
    """`wide` is whether the scale and the bias are for each channel, and not for each group."""
    if groups < 1 or scale.rank != 1 or bias.rank != 1:
        raise Unsupported("its inputs or attributes are not as expected")
    channels = x.shape[x.axis(1)]
    split = whole(groups), over(channels, whole(groups))
    x.graph.require(
        same_size(split[1] * groups, channels), "{} channels do not make {} groups", channels, split[0]
    )
    grouped = x.reshaped(x.resized(1, *split))
    for (size,) in scale.shape, bias.shape:
        wanted = channels if wide else split[0]
        x.graph.require(same_size(size, wanted), "its scale or bias has size {}, not {}", size, wanted)
    scale, bias = ((p.reshaped(split) if wide else p).per_channel(grouped.rank) for p in (scale, bias))
    return _normalised(grouped, _from(grouped, 2), epsilon, scale, bias)[0].reshaped(x.shape)


@tensor_op("GroupNormalization", since=18)
def group_normalization_18(x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float) -> Tensor:
    return _group_normalization(x, scale, bias, num_groups, epsilon, wide=False)


@tensor_op("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float, stash_type: int
) -> Tensor:
    _layer(x, -1, scale, stash_type)
    return _group_normalization(x, scale, bias, num_groups, epsilon, wide=True)


@tensor_op("LpNormalization")
def lp_normalization(x: Tensor, axis: int, p: int) -> Tensor:
    if p not in (1, 2):
        raise Unsupported("its p is neither 1 nor 2")
    norm = (l1 if p == 1 else l2)(x, [x.axis(axis)])
    return each(lambda x, norm: select(equal(norm, 0), 0, x / norm), x, norm)
