"""Operators that move data, where their sizes are known only at run time."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, tirx

from tvm_prep.cpu.expressions import pick
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.layout import dense_view
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.graph.guards import GUARD
from tvm_prep.graph.limits import LONGEST_AXIS
from tvm_prep.graph.nodes import attribute, constant, describe, dtype_of
from tvm_prep.ops.families.common import listed_axes
from tvm_prep.ops.families.slicing import slice_steps
from tvm_prep.ops.sizes.size import Shape, is_static, product, static
from tvm_prep.to_relax.conversions.table import converts
from tvm_prep.to_relax.emitter import Emitter, RelaxExpr


def stretch(code: Emitter, node: ir.Node, index: int, shape: Shape) -> RelaxExpr:
    """Broadcast an operand. On an axis that may turn out to be 1, its step is 0 or 1."""
    tensor, own = code.tensor(node.inputs[index]), code.sizes.ranked(node.inputs[index])
    if own == shape:
        return tensor
    steps = [
        tirx.min(tirx.max(given - 1, as_expr(0)), as_expr(1))
        if (node, index, axis) in code.sizes.repeated
        else as_expr(1)
        for axis, given in enumerate(code.exprs(own))
    ]

    def element(index: Sequence[Expr], source: Any, steps: Sequence[Expr]) -> Expr:
        own_index = index[len(shape) - len(own) :]
        return source(*(i * step for i, step in zip(own_index, steps, strict=True)))

    return code.compute("stretch", code.exprs(shape), element, tensor, steps)


def scalar(code: Emitter, tensor: RelaxExpr) -> RelaxExpr:
    return code.emit(relax.op.reshape(tensor, ())) if tensor.ty.ndim else tensor


@converts("Shape", "Size")
def _sizes(code: Emitter, node: ir.Node) -> RelaxExpr:
    shape = code.sizes.ranked(node.inputs[0])
    dims = shape[attribute(node, "start", 0) : attribute(node, "end")]
    dims = (product(shape),) if node.op_type == "Size" else dims

    def element(index: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
        return pick(index[0], sizes or [as_expr(0)]) if index else sizes[0]

    return code.compute("sizes", code.shape(node.outputs[0]), element, code.exprs(dims))


@converts("Reshape", "Flatten", "Squeeze")
def _reshape(code: Emitter, node: ir.Node) -> RelaxExpr:
    shapes = [code.sizes.ranked(value) for value in (node.inputs[0], node.outputs[0])]
    if node.op_type == "Squeeze":
        axes = listed_axes(node, 1, len(shapes[0]), 0) or ()
        for size in code.exprs(shapes[0][axis] for axis in axes if shapes[0][axis] != 1):
            single = tirx.EQ(size, as_expr(1))
            code.require(lambda _: single, f"An axis of {describe(node)} is not 1")  # noqa: B023
    return relax.op.reshape(code.operand(node, 0), relax.ShapeExpr(code.exprs(shapes[1])))


@converts("Expand")
def _expand(code: Emitter, node: ir.Node) -> RelaxExpr:
    return stretch(code, node, 0, code.sizes.ranked(node.outputs[0]))


@converts("ConstantOfShape")
def _constant_of_shape(code: Emitter, node: ir.Node) -> RelaxExpr:
    given = attribute(node, "value")
    value = np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    shape = relax.ShapeExpr(code.shape(node.outputs[0]))
    return relax.op.broadcast_to(relax.const(value, str(value.dtype)), shape)


@converts("Tile")
def _tile(code: Emitter, node: ir.Node) -> RelaxExpr:
    shapes = (code.sizes.ranked(value) for value in (node.inputs[0], node.outputs[0]))
    repeated = [own != size for own, size in zip(*shapes, strict=True)]

    def element(index: Sequence[Expr], source: Any) -> Expr:
        axes = zip(index, source.shape, repeated, strict=True)
        return source(*(i % size if wraps else i for i, size, wraps in axes))

    return code.compute("tile", code.shape(node.outputs[0]), element, code.operand(node, 0))


@converts("Range")
def _range(code: Emitter, node: ir.Node) -> RelaxExpr:
    start, limit, delta = (scalar(code, code.operand(node, index)) for index in range(3))
    shape, dtype = code.shape(node.outputs[0]), str(dtype_of(node.outputs[0]))
    known = [code.sizes.elements(value) for value in node.inputs]
    if None in known or not is_static(known[2] or ()) or known[2] == [0]:
        code.name_sizes(code.launch(_range_length(code, start, limit, delta)), *shape)

    def element(index: Sequence[Expr], start: Any, delta: Any) -> Expr:
        if "float" in dtype:
            return start() + index[0].astype(dtype) * delta()
        return (start().astype("int64") + index[0] * delta().astype("int64")).astype(dtype)

    return code.compute("range", shape, element, start, delta)


def _range_length(code: Emitter, *operands: RelaxExpr) -> Kernel:
    kernel = Kernel("range_length", dense_view([1], "int64"))
    start, limit, delta = (kernel.let(kernel.load(code.view(t), [])) for t in operands)
    zero = tirx.const(0, str(delta.ty.dtype))
    kernel.require(tirx.Or(delta > zero, delta < zero), "A Range has no end", ValueError)
    if "float" in str(delta.ty.dtype):
        steps = kernel.let(tirx.ceil((limit - start).astype("float64") / delta.astype("float64")))
    else:
        # The distance between two int64 always fits an unsigned one.
        rises, one = delta > zero, tirx.const(1, "uint64")
        low, high = tirx.Select(rises, start, limit), tirx.Select(rises, limit, start)
        first, last, step = (v.astype("int64").astype("uint64") for v in (low, high, delta))
        stride = kernel.let(tirx.Select(rises, step, ~step + one))
        whole = tirx.truncdiv(kernel.let(last - first) - one, stride) + one
        steps = kernel.let(
            tirx.Select(low < high, whole.astype("float64"), tirx.const(0, "float64"))
        )
    kernel.require(steps <= LONGEST_AXIS, f"A Range has over {LONGEST_AXIS:,} elements", ValueError)
    kernel.store(kernel.output, [0], tirx.Select(steps > 0, steps.astype("int64"), as_expr(0)))
    return kernel


def _part(
    code: Emitter, source: RelaxExpr, result: ir.Value, starts: Shape, steps: list[int]
) -> RelaxExpr:
    def element(index: Sequence[Expr], source: Any, starts: Sequence[Expr]) -> Expr:
        return source(*(s + i * step for s, i, step in zip(starts, index, steps, strict=True)))

    return code.compute("slice", code.shape(result), element, source, code.exprs(starts))


@converts("Slice")
def _slice(code: Emitter, node: ir.Node) -> RelaxExpr:
    starts, count = code.sizes.offsets[node], static(code.sizes.ranked(node.inputs[1])[0])
    axes = listed_axes(node, 3, len(starts), count) or ()
    given = dict(zip(axes, slice_steps(node, count) or (), strict=True))
    steps = [given.get(axis, 1) for axis in range(len(starts))]
    return _part(code, code.operand(node, 0), node.outputs[0], tuple(starts), steps)


@converts("Split")
def _split(code: Emitter, node: ir.Node) -> list[RelaxExpr]:
    shape = code.sizes.ranked(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(shape)
    parts = [code.sizes.ranked(value)[axis] for value in node.outputs]
    *starts, _ = itertools.accumulate(parts, initial=0)
    before, after = (0,) * axis, (0,) * (len(shape) - axis - 1)
    return [
        _part(code, code.operand(node, 0), value, (*before, start, *after), [1] * len(shape))
        for value, start in zip(node.outputs, starts, strict=True)
    ]


@converts("Pad")
def _pad(code: Emitter, node: ir.Node) -> RelaxExpr:
    mode, offsets = attribute(node, "mode", "constant"), code.sizes.offsets[node]
    own, shape = code.sizes.ranked(node.inputs[0]), code.sizes.ranked(node.outputs[0])
    changed = [offsets[axis] != 0 or own[axis] != shape[axis] for axis in range(len(own))]
    filler = code.operand(node, 2)
    if filler is None:
        filler = relax.const(0, str(dtype_of(node.outputs[0])))

    def element(index: Sequence[Expr], source: Any, filler: Any, offsets: Sequence[Expr]) -> Expr:
        places = [i + offset for i, offset in zip(index, offsets, strict=True)]
        axes = list(zip(places, source.shape, changed, strict=True))
        if mode != "constant":
            return source(*(_folded(mode, at, size) if pads else at for at, size, pads in axes))
        inside = [tirx.And(at >= 0, at < size) for at, size, pads in axes if pads]
        return tirx.if_then_else(tirx.all(True, *inside), source(*places), filler())

    operands = code.operand(node, 0), scalar(code, filler), code.exprs(offsets)
    return code.compute("pad", code.exprs(shape), element, *operands)


def _folded(mode: str, position: Expr, size: Expr) -> Expr:
    if mode == "edge":
        return tirx.max(tirx.min(position, size - 1), as_expr(0))
    if mode == "wrap":
        return position % size
    period = tirx.max(2 * size - 2, as_expr(1))
    return tirx.min(position % period, period - position % period)


@converts("SequenceConstruct")
def _sequence(code: Emitter, node: ir.Node) -> RelaxExpr:
    return relax.Tuple([code.operand(node, index) for index in range(len(node.inputs))])


@converts("Gather")
def _gather(code: Emitter, node: ir.Node) -> RelaxExpr:
    """The importer would look up the length of the axis with three more kernels."""
    if GUARD in node.metadata_props:
        return _guard(code, node)
    shape, known = code.sizes.ranked(node.inputs[0]), constant(node.inputs[1])
    axis = attribute(node, "axis", 0) % len(shape)
    stop, length = axis + len(code.sizes.ranked(node.inputs[1])), shape[axis]
    single = known.item() if known is not None and known.size == 1 else None
    inside = single is not None and isinstance(length, int) and -length <= single < length

    def element(index: Sequence[Expr], source: Any, indices: Any) -> Expr:
        if inside:
            return source(*index[:axis], as_expr(single % length), *index[stop:])
        at = indices(*index[axis:stop]).astype("int64")
        return source(
            *index[:axis], tirx.Select(at < 0, at + source.shape[axis], at), *index[stop:]
        )

    operands = code.operand(node, 0), code.operand(node, 1)
    return code.compute("gather", code.shape(node.outputs[0]), element, *operands)


def _guard(code: Emitter, node: ir.Node) -> RelaxExpr:
    """TVM's own loops would not notice the index that a failed guard gives them."""
    failures = code.view(code.operand(node, 1))
    code.require(lambda kernel: tirx.EQ(kernel.load(failures, []), as_expr(0)), str(node.name))
    return scalar(code, code.operand(node, 0))
