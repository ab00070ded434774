"""Exact integer matrix products and convolutions.

A product with constant weights has an integer kernel. The rest runs on the float32 kernels:
float32 holds every whole number up to 2**24. While no partial sum can pass that, the result is
exact in whatever order a kernel adds. A longer sum is cut into parts, which are added in int32.
"""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.nodes import constant
from tvm_prep.rules.expansion import Call
from tvm_prep.rules.quantised.levels import along, centred

_LARGEST_EXACT = 2**24
_SPAN = 255  # of 8-bit levels
_ALWAYS_EXACT_TERMS = _LARGEST_EXACT // _SPAN**2
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
CONV_ATTRIBUTES = "auto_pad dilations group kernel_shape pads strides"


def integer_matmul(
    call: Call, a: ir.Value, a_zero: ir.Value | None, b: ir.Value, b_zero: ir.Value | None
) -> ir.Value:
    """The int32 product. A zero point may be for each row of `a`, or each column of `b`."""
    call.require(a.dtype in _BYTES and b.dtype in _BYTES, "its factors are not bytes")
    axis = -min(call.rank(b), 2)
    depth = call.shape(b)[axis] or call.shape(a)[-1]
    b = centred(call, b, along(call, b_zero))
    if (
        (weights := constant(b)) is not None
        and weights.ndim == 2
        and weights.size
        and call.rank(a) > 1
    ):
        return _with_integer_kernel(call, a, along(call, a_zero, 1), weights.astype(np.int32))
    a = centred(call, a, along(call, a_zero, 1))
    if depth is None:
        wide = [call.cast(factor, ir.DataType.DOUBLE) for factor in (a, b)]
        return _total(call, [call.op("MatMul", *wide)])
    if weights is not None:
        weights = np.moveaxis(weights, axis, -1).reshape(-1, depth, 1)
    step = _longest_exact_part(weights, depth, 1)
    if step >= depth:
        return _total(call, [call.op("MatMul", a, b)])
    parts = (
        (call.part(a, start, start + step, -1), call.part(b, start, start + step, axis))
        for start in range(0, depth, step)
    )
    return _total(call, (call.op("MatMul", *factors) for factors in parts))


def _with_integer_kernel(
    call: Call, levels: ir.Value, zero: ir.Value | None, weights: np.ndarray
) -> ir.Value:
    """Widened unsigned bytes times constants, which is the form that the int8 kernel takes."""
    int32 = ir.DataType.INT32
    offset = None if zero is None else call.cast(zero, int32)
    if levels.dtype == ir.DataType.INT8:
        levels = call.cast(call.op("Add", call.cast(levels), 128.0), ir.DataType.UINT8)
        offset = call.plus(call.cast(call.op("Identity", np.int32(128)), int32), offset)
    total = call.op("MatMul", call.cast(levels, int32), weights)
    if offset is None:
        return total
    return call.op("Sub", total, call.op("Mul", offset, weights.sum(axis=0, dtype=np.int32)))


def integer_conv(
    call: Call, x: ir.Value, x_zero: ir.Value | None, w: ir.Value, w_zero: ir.Value | None
) -> ir.Value:
    """The int32 convolution. Padding stands for the zero point, so it is zero once centred."""
    call.require(x.dtype in _BYTES and w.dtype in _BYTES, "its factors are not bytes")
    filters, depth, *kernel = (call.length(w, axis) for axis in range(call.rank(w)))
    taps = math.prod(kernel)
    x = centred(call, x, along(call, x_zero, len(kernel)))
    w = centred(call, w, along(call, w_zero, len(kernel) + 1))
    weights = constant(w)
    if weights is not None:
        weights = weights.reshape(filters, depth, taps)
    step = _longest_exact_part(weights, depth, taps)
    if step >= depth:
        parts = [(x, w)]
    elif step:
        parts = [
            (_channels(call, x, start, step, depth), call.part(w, start, start + step, 1))
            for start in range(0, depth, step)
        ]
    else:  # Even one channel is too much, so each part keeps only some of the taps.
        owner = np.arange(depth * taps).reshape(depth, *kernel) // _ALWAYS_EXACT_TERMS
        masks = ((owner == part).astype(np.float32) for part in np.unique(owner))
        parts = [(x, call.op("Mul", w, mask)) for mask in masks]
    attributes = {name: call.get(name) for name in CONV_ATTRIBUTES.split()}
    return _total(call, (call.op("Conv", *factors, **attributes) for factors in parts))


def _channels(call: Call, x: ir.Value, start: int, count: int, depth: int) -> ir.Value:
    """The same run of channels from each group."""
    groups = call.get("group", 1)
    if groups == 1:
        return call.part(x, start, start + count, 1)
    channels = np.arange(groups * depth).reshape(groups, depth)[:, start : start + count]
    return call.op("Gather", x, channels.flatten(), axis=1)


def _longest_exact_part(weights: np.ndarray | None, depth: int, taps: int) -> int:
    """How many of `depth` steps one sum may take. Known weights are `[outputs, depth, taps]`.

    Centred levels lie in a range of width 255 that includes zero. So no partial sum exceeds 255
    times the total of the positive weights, or of the negative ones if that is larger.
    """
    certain = _ALWAYS_EXACT_TERMS // taps
    if weights is None or depth <= certain or not weights.size:
        return certain
    signed = [np.maximum(sign * weights, 0).sum(axis=2, dtype=np.int32) for sign in (1, -1)]
    for count in range(1, depth + 1):
        step = -(-depth // count)
        starts = np.arange(0, depth, step)
        heaviest = max(int(np.add.reduceat(side, starts, axis=1).max()) for side in signed)
        if heaviest * _SPAN <= _LARGEST_EXACT:
            return step
    return 0


def _total(call: Call, parts: Iterable[ir.Value]) -> ir.Value:
    return reduce(call.plus, (call.cast(part, ir.DataType.INT32) for part in parts))
