"""Operators that need to know where each element of a sliding window lies."""

import math

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import attribute, constant, is_used, operand, required, static_shape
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
    x, shape = required(node, 0), static_shape(node.inputs[0])
    implicit = attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "ceil_mode")
    if not any(map(is_used, node.outputs[1:])):
        return None
    if shape is None or implicit:
        return build.decline("a dimension is open, or its padding is not explicit")
    lengths = shape[2:]
    table = _positions(node, lengths, attribute(node, "kernel_shape"))
    # A tap in the padding repeats the window's first real one, so it changes no ArgMax.
    first = np.take_along_axis(table, np.argmax(table >= 0, axis=0, keepdims=True), 0)
    table = np.where(table < 0, first.clip(0), table)
    windows = build.op("Gather", build.op("Reshape", x, [0, 0, -1]), table, axis=2)
    if attribute(node, "storage_order", 0):
        table = np.ravel_multi_index(np.unravel_index(table, lengths), lengths, order="F")
    tap = build.op("ArgMax", windows, axis=2, keepdims=0)
    entry = build.math("Mul", tap, first.size)
    entry = build.math("Add", entry, np.arange(first.size).reshape(table.shape[1:]))
    planes = np.arange(shape[0] * shape[1]).reshape(shape[:2] + [1] * len(lengths))
    indices = build.math(
        "Add", build.op("Gather", table.ravel(), entry), planes * math.prod(lengths)
    )
    return [build.op("ReduceMax", windows, [2], keepdims=0), indices]


@node_rule("MaxUnpool")
def max_unpool_to_scatter(node: ir.Node, build: Builder) -> Replacement:
    """MaxUnpool becomes ScatterElements.

    The importer ignores `output_shape`, and misreads `pads`.
    """
    x, given = required(node, 0), constant(operand(node, 2))
    shape = static_shape(node.outputs[0]) if given is None else given.tolist()
    if shape is None or x.dtype is None or (given is None and operand(node, 2) is not None):
        return build.decline("the shape of its output is not known")
    zeros = build.op("Expand", build.constant(0, x), [math.prod(shape)])
    values, indices = (build.op("Reshape", value, [-1]) for value in node.inputs[:2])
    return build.op("Reshape", build.op("ScatterElements", zeros, indices, values), shape)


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
