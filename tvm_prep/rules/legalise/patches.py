"""Operators that need to know where each element of a sliding window lies."""

import math

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import attribute, constant, is_used, operand, required
from tvm_prep.rules.rule import Replacement, node_rule


def _positions(node: ir.Node, lengths: list[int], kernel: list[int]) -> np.ndarray:
    """`[taps, *windows]`: the flat position that each tap reads, or -1 in the padding."""
    rank = len(lengths)
    strides, gaps = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    numbered = np.arange(math.prod(lengths)).reshape(lengths)
    padded = np.pad(numbered, np.reshape(pads, (2, rank)).T, constant_values=-1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans)
    windows = windows[tuple(slice(None, None, step) for step in (*strides, *gaps))]
    return np.moveaxis(windows.reshape(*windows.shape[:rank], -1), -1, 0)


@node_rule("MaxPool")
def max_pool_indices(node: ir.Node, build: Builder) -> Replacement:
    """MaxPool's second output becomes an ArgMax over gathered windows.

    The importer has no second output.
    """
    x, op = required(node, 0), build.op
    if not any(map(is_used, node.outputs[1:])):
        return None
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "ceil_mode"):
        return build.decline("its padding is not explicit")
    rank = len(kernel := attribute(node, "kernel_shape"))
    lengths = [build.size(x, 2 + axis) for axis in range(rank)]
    places = [_tap_places(node, axis, lengths[axis], build) for axis in range(rank)]
    table, area = _flat(places, lengths, build)
    counts = op("Shape", table, start=rank)
    by_tap = op("Concat", [math.prod(kernel)], counts, axis=0)
    planes = op("Reshape", x, op("Concat", [0, 0], area, axis=0))
    windows = op("Gather", planes, op("Reshape", table, by_tap), axis=2)
    if attribute(node, "storage_order", 0):
        table, _ = _flat(places[::-1], lengths[::-1], build)
    tap = op("ArgMax", windows, axis=2, keepdims=1)
    entries = op("Expand", op("Reshape", table, by_tap), op("Shape", windows))
    within = op("Squeeze", op("GatherElements", entries, tap, axis=2), [2])
    numbers = build.positions(op("Mul", build.size(x, 0), build.size(x, 1)))
    numbers = op("Reshape", numbers, op("Concat", op("Shape", x, end=2), [1] * rank, axis=0))
    return [op("ReduceMax", windows, [2], keepdims=0), op("Add", within, op("Mul", numbers, area))]


def _tap_places(node: ir.Node, axis: int, length: ir.Value, build: Builder) -> ir.Value:
    """Where each tap of each window lies along one axis, as `[taps..., windows...]`.

    A tap in the padding repeats the nearest real one of its window, so it changes no ArgMax.
    """
    rank = len(kernel := attribute(node, "kernel_shape"))
    stride, gap = (attribute(node, name, [1] * rank)[axis] for name in ("strides", "dilations"))
    before, after = attribute(node, "pads", [0] * 2 * rank)[axis::rank]
    room = before + after - (kernel[axis] - 1) * gap - 1
    # The division truncates, so a window that just misses the input counts, as in ONNX Runtime.
    count = build.math("Add", build.math("Div", build.math("Add", length, room), stride), 1)
    starts = build.math("Sub", build.math("Mul", build.positions(count), stride), before)
    first = build.math("Div", build.math("Max", build.math("Sub", gap - 1, starts), 0), gap)
    last = build.math("Div", build.math("Sub", build.op("Sub", length, starts), 1), gap)
    taps = build.op("Min", build.op("Max", np.arange(kernel[axis])[:, None], first), last)
    places = build.op("Add", starts, build.math("Mul", taps, gap))
    return build.op("Unsqueeze", places, [n for n in range(2 * rank) if n % rank != axis])


def _flat(
    places: list[ir.Value], lengths: list[ir.Value], build: Builder
) -> tuple[ir.Value, ir.Value]:
    """The row-major position of places along several axes, and how many positions there are."""
    position, count = places[0], lengths[0]
    for place, length in zip(places[1:], lengths[1:], strict=True):
        position = build.op("Add", build.op("Mul", position, length), place)
        count = build.op("Mul", count, length)
    return position, count


@node_rule("MaxUnpool")
def max_unpool_to_scatter(node: ir.Node, build: Builder) -> Replacement:
    """MaxUnpool becomes ScatterElements.

    The importer ignores `output_shape`, and misreads `pads`.
    """
    x, shape, op = required(node, 0), operand(node, 2), build.op
    if x.dtype is None:
        return build.decline("the type of its data is not known")
    if shape is None:
        rank = len(kernel := attribute(node, "kernel_shape"))
        strides = np.array(attribute(node, "strides", [1] * rank))
        padding = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank)).sum(axis=0)
        shape = op("Mul", op("Shape", x), np.append([1, 1], strides))
        shape = op("Add", shape, np.append([0, 0], kernel - strides - padding))
    zeros = op("Expand", build.constant(0, x), op("ReduceProd", shape))
    values, indices = (op("Reshape", value, [-1]) for value in node.inputs[:2])
    return op("Reshape", op("ScatterElements", zeros, indices, values), shape, allowzero=1)


@node_rule("Col2Im")
def col2im_to_gather(node: ir.Node, build: Builder) -> Replacement:
    """Col2Im becomes a sum of Gathers."""
    x, image, block = required(node, 0), constant(node.inputs[1]), constant(node.inputs[2])
    if image is None or block is None:
        return build.decline("its image or block shape is not constant")
    pixel = _positions(node, image.tolist(), block.tolist()).ravel()
    order = np.argsort(pixel, kind="stable")[np.count_nonzero(pixel < 0) :]
    layer = np.arange(order.size) - np.searchsorted(pixel[order], pixel[order])
    table = np.full((layer.max(initial=0) + 1, image.prod()), pixel.size)  # the zero padded on
    table[layer, pixel[order]] = order
    columns = build.op("Pad", build.op("Reshape", x, [0, -1, pixel.size]), [0, 0, 0, 0, 0, 1])
    layers = [build.op("Gather", columns, row.reshape(image), axis=2) for row in table]
    total = layers.pop()
    for other in layers:
        total = build.op("Or" if x.dtype == ir.DataType.BOOL else "Add", total, other)
    return total
