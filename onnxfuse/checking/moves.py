"""What the ops that only move or count elements must give. An element's error moves with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse.checking.bounds import Bounded, InvalidInputs
from onnxfuse.checking.reference import by_reference
from onnxfuse.format.body import Array, Step

OPS = {
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Split",
    "Concat",
    "Expand",
    "Tile",
}
OPS |= {"Pad", "Trilu", "DepthToSpace", "SpaceToDepth", "Resize", "Upsample", "Gather", "GatherElements"}
OPS |= {"Range", "ConstantOfShape", "Shape", "Size"}


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    sizes = [
        x.shape[k] if size == 0 and not allowzero else size for k, size in enumerate(shape.ravel().tolist())
    ]
    if 0 in sizes and -1 in sizes:
        whole = math.prod(filter(None, x.shape)) * allowzero
        sizes[sizes.index(-1)] = whole // -math.prod(filter(None, sizes))
    return x.reshape(sizes)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    for k, (start, end) in enumerate(zip(np.ravel(starts).tolist(), np.ravel(ends).tolist(), strict=True)):
        axis, step = k if axes is None else np.ravel(axes)[k], 1 if steps is None else int(np.ravel(steps)[k])
        x = np.moveaxis(np.moveaxis(x, axis, 0)[max(start, -x.shape[axis]) : end : step], 0, axis)
    return x


def _split(x: Array, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> list[Array]:
    lengths = [-(-x.shape[axis] // outputs)] * outputs if split is None or not len(split) else split
    return np.split(x, np.cumsum(lengths)[:-1], axis)


def _concat(*parts: Array, axis: int) -> Array:
    return np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis)


def _pad(
    x: Array, pads: Any, constant: Any = None, axes: Any = None, mode: Any = "constant", value: Any = 0
) -> Any:
    widths = np.zeros((x.ndim, 2), int)
    widths[np.arange(x.ndim) if axes is None else np.ravel(axes)] = np.reshape(pads, (2, -1)).T
    cuts, added = np.maximum(-widths, 0).tolist(), np.maximum(widths, 0)

    def cut(x: Array) -> Array:
        return x[tuple(slice(a, max(size - b, 0)) for (a, b), size in zip(cuts, x.shape, strict=True))]

    shape = np.add(x.shape, widths.sum(1))
    if not x.ndim or not shape.all():
        return np.zeros(shape, x.dtype) if x.ndim else x
    if mode != "constant":
        return np.pad(cut(x), added, mode)
    padded = np.full(
        np.add(x.shape, added.sum(1)), value if constant is None else constant.reshape(()), x.dtype
    )
    padded[tuple(slice(a, a + size) for a, size in zip(added[:, 0], x.shape, strict=True))] = x
    return cut(padded)


def _checked(indices: Array, size: int) -> Array:
    if ((indices < -size) | (indices >= size)).any():
        raise InvalidInputs
    return indices


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Any:
    places: list[Any] = list(np.indices(indices.shape))
    places[axis] = _checked(indices, x.shape[axis])
    return x[tuple(places)]


def _repeat(x: Array, scales: Any, axes: Any = (), **_: Any) -> Array:
    for axis, scale in zip(axes or range(x.ndim), scales, strict=True):
        x = x.repeat(int(scale), axis)
    return x


def _range(start: Any, limit: Any, delta: Any, **_: Any) -> Any:
    start, limit, delta = (x.reshape(()) for x in (start, limit, delta))
    if start.dtype.kind == "i":
        return np.array(range(start, limit, delta), start.dtype)
    return (
        start + np.arange(max(math.ceil(float(limit - start) / float(delta)), 0), dtype=start.dtype) * delta
    )


def _space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    split = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    return split.transpose(order).reshape(n, c * blocksize**2, h // blocksize, w // blocksize)


# Where onnx.reference fails on empty tensors, scalars or negative widths, or follows NumPy and not ONNX.
_OVERRIDES: dict[str, Callable[..., Any]] = {
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes=(): x.squeeze(tuple(np.ravel(axes)) or None),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel()))),
    "Pad": _pad,
    "SpaceToDepth": _space_to_depth,
    "Gather": lambda x, indices, axis=0: x.take(_checked(indices, x.shape[axis]), axis),
    "GatherElements": _gather_elements,
    "Upsample": _repeat,
    "Resize": lambda x, *others, **attributes: _repeat(x, others[:2][-1], **attributes),
    "Range": _range,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
}


def _run(step: Step, arrays: Sequence[Array | None]) -> list[Array]:
    if step.op_type not in _OVERRIDES:
        return by_reference(step, arrays)
    counted = {"outputs": len(step.results)} if step.op_type == "Split" else {}
    results = _OVERRIDES[step.op_type](*arrays, **dict(step.attributes), **counted)
    return list(map(np.asarray, results if isinstance(results, list) else [results]))


def moved(step: Step, operands: Sequence[Bounded | None]) -> list[Bounded]:
    results = _run(step, [x.value if x else None for x in operands])
    if step.op_type in ("Shape", "Size", "ConstantOfShape"):
        return [Bounded.exactly(results[0])]
    data = {"Concat": range(len(operands)), "Pad": (0, 2), "Range": ()}.get(step.op_type, (0,))
    if any(x and x.error.any() for k, x in enumerate(operands) if k not in data):
        raise InvalidInputs
    errors = [np.zeros(result.shape) for result in results]
    if any(x and x.error.any() for x in operands):
        unfilled = replace(step, attributes=tuple(pair for pair in step.attributes if pair[0] != "value"))
        errors = _run(
            unfilled,
            [(np.asarray(x.error) if k in data else x.value) if x else None for k, x in enumerate(operands)],
        )
    dtype = next(x.dtype for x in operands if x)
    return [Bounded(value, error, dtype) for value, error in zip(results, errors, strict=True)]
