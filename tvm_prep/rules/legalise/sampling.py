"""Operators that read an image at positions that are computed at run time."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import attribute, dims_of, operand, required, static_shape
from tvm_prep.ops.table import untrusted_form
from tvm_prep.rules.rule import Replacement, node_rule

_CUBIC = -0.75
Tap = tuple[ir.Value, ir.Value | None]  # a whole position along one axis, and its weight


@node_rule("GridSample")
def grid_sample_to_gathers(node: ir.Node, build: Builder) -> Replacement:
    """Every GridSample but a linear, zero-padded one of float32 images becomes weighted GatherNDs.

    The importer is right only for linear sampling of images, without reflection.
    """
    x, grid = required(node, 0), required(node, 1)
    shape: Any = dims_of(x)
    if not untrusted_form(node):
        return None
    if not shape or None in shape[1:] or None in (x.dtype, grid.dtype):
        return build.decline("the size or the type of its image is not known")
    mode = attribute(node, "mode", "linear").removeprefix("bi")
    padding, corners = attribute(node, "padding_mode", "zeros"), attribute(node, "align_corners", 0)
    real = ir.DataType.DOUBLE if ir.DataType.DOUBLE in (x.dtype, grid.dtype) else ir.DataType.FLOAT
    grid, taps = build.cast(grid, real), []
    for axis, length in enumerate(shape[2:]):
        at = build.math("Add", build.op("Gather", grid, [len(shape) - 3 - axis], axis=-1), 1)
        if corners:
            at = build.math("Mul", at, (length - 1) / 2)
        else:
            at = build.math("Div", build.math("Sub", build.math("Mul", at, length), 1), 2)
        if mode == "nearest" and padding == "reflection":
            at = _reflected(build, at, length, corners)
        own = _taps(build, at, mode)
        if padding == "reflection":
            own = [(_reflected(build, place, length, corners), weight) for place, weight in own]
        taps.append(own)
    pixels = build.op("Reshape", x if mode == "nearest" else build.cast(x, real), [0, 0, -1])
    result = _sampled(build, pixels, shape[2:], taps, zeros=padding == "zeros")
    order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
    return build.op("Transpose", build.cast(result, x.dtype), perm=order)


@node_rule("DeformConv")
def deform_conv_to_gathers(node: ir.Node, build: Builder) -> Replacement:
    """DeformConv becomes weighted GatherNDs and a 1x1 Conv."""
    x, weights, offsets = (required(node, index) for index in range(3))
    shape, filters, moved = map(static_shape, (x, weights, offsets))
    if shape is None or filters is None or moved is None:
        return build.decline("a dimension is open")
    (batch, channels, *lengths), kernel, space = shape, filters[2:], moved[2:]
    rank, groups, count = len(lengths), attribute(node, "offset_group", 1), math.prod(kernel)
    strides, gaps = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * rank)
    offsets = build.op("Reshape", offsets, [batch * groups, count, rank, -1, 1])
    within, origins = (np.indices(extents).reshape(rank, -1, 1) for extents in (kernel, space))
    taps = []
    for axis in range(rank):
        regular = within[axis, :, None] * gaps[axis] + origins[axis] * strides[axis] - pads[axis]
        at = build.math("Add", build.op("Gather", offsets, axis, axis=2), regular)
        taps.append(_taps(build, at, "linear"))
    pixels = build.op("Reshape", x, [batch * groups, channels // groups, -1])
    columns = _sampled(build, pixels, lengths, taps, zeros=True)
    if (mask := operand(node, 4)) is not None:
        columns = build.op(
            "Mul", columns, build.op("Reshape", mask, [batch * groups, count, -1, 1])
        )
    columns = build.op("Transpose", columns, perm=[0, 3, 1, 2])
    result = build.op(
        "Conv",
        build.op("Reshape", columns, [batch, channels * count, -1]),
        build.op("Reshape", weights, [0, -1, 1]),
        *filter(None, [operand(node, 3)]),
        group=attribute(node, "group", 1),
    )
    return build.op("Reshape", result, [batch, filters[0], *space])


def _taps(build: Builder, at: ir.Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(build.op("Round", at), None)]
    below = build.op("Floor", at)
    past = build.op("Sub", at, below)
    short = build.math("Sub", 1, past)
    if mode == "linear":
        return [(below, short), (build.math("Add", below, 1), past)]

    def polynomial(t: ir.Value, first: float, *others: float) -> ir.Value:
        total = build.constant(first, t)
        for coefficient in others:
            total = build.math("Add", build.op("Mul", total, t), coefficient)
        return total

    near, far = (_CUBIC + 2, -_CUBIC - 3, 0, 1), (_CUBIC, -2 * _CUBIC, _CUBIC, 0)
    pieces = ((past, far), (past, near), (short, near), (short, far))
    return [
        (build.math("Add", below, step), polynomial(t, *coefficients))
        for step, (t, coefficients) in enumerate(pieces, -1)
    ]


def _reflected(build: Builder, at: ir.Value, length: int, corners: int) -> ir.Value:
    low, span = (0.0, length - 1) if corners else (-0.5, length)
    if not span:
        return build.math("Mul", at, 0)
    distance = build.op("Abs", build.math("Sub", at, low))
    rounds = build.op("Floor", build.math("Div", distance, 2 * span))
    phase = build.op("Sub", distance, build.math("Mul", rounds, 2 * span))
    return build.math("Sub", low + span, build.op("Abs", build.math("Sub", phase, span)))


def _sampled(
    build: Builder, pixels: ir.Value, lengths: list[int], taps: list[list[Tap]], zeros: bool
) -> ir.Value:
    """`pixels` is `[batch, channels, pixels]`, a tap `[batch, ..., 1]`. Channels come out last."""
    pixels, axes = build.op("Transpose", pixels, perm=[0, 2, 1]), []
    for axis, (length, own) in enumerate(zip(lengths, taps, strict=True)):
        entries = []
        for at, weight in own:
            clipped = build.math("Clip", at, 0, length - 1)
            index = build.cast(clipped, ir.DataType.INT64)
            index = build.math("Mul", index, math.prod(lengths[axis + 1 :]))
            entries.append((index, build.op("Equal", at, clipped) if zeros else None, weight))
        axes.append(entries)

    def joined(op_type: str, values: Any) -> ir.Value:
        return functools.reduce(functools.partial(build.op, op_type), filter(None, values))

    terms = []
    for corner in itertools.product(*axes):
        indices, inside, weights = zip(*corner, strict=True)
        term = build.op("GatherND", pixels, joined("Add", indices), batch_dims=1)
        if zeros:
            term = build.op("Where", joined("And", inside), term, build.constant(0, pixels))
        terms.append(joined("Mul", [*weights, term]))
    return joined("Add", terms)
