"""Operators that select from the data, and the pooling of the regions that they select."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from tvm import relax, tirx

from tvm_prep.cpu.kernels import selection
from tvm_prep.cpu.kernels.roi_align import Sampling, roi_align
from tvm_prep.cpu.tir_sizes import Expr, as_expr, size_of
from tvm_prep.graph.nodes import attribute
from tvm_prep.to_relax.conversions.shaping import scalar
from tvm_prep.to_relax.conversions.table import converts
from tvm_prep.to_relax.emitter import Emitter, RelaxExpr


def _non_zero(code: Emitter, tensor: RelaxExpr, count: Expr) -> RelaxExpr:
    """`count` is a new variable."""
    data = code.view(tensor)
    data = data if data.rank else data.insert_axes(0)
    code.name_sizes(code.launch(selection.count_non_zero(data)), count)
    return code.launch(selection.non_zero(data, size_of(count)))


@converts("NonZero")
def _non_zero_node(code: Emitter, node: ir.Node) -> RelaxExpr:
    return _non_zero(code, code.operand(node, 0), code.shape(node.outputs[0])[1])


@converts("Compress")
def _compress(code: Emitter, node: ir.Node) -> RelaxExpr:
    data, flags, axis = code.operand(node, 0), code.operand(node, 1), attribute(node, "axis")
    if axis is None:
        data, axis = code.emit(relax.op.flatten(data)), 0
    length = tirx.min(code.shape(node.inputs[1])[0], data.ty.shape[axis])
    flags = code.compute("flags", [length], lambda index, flags: flags(*index), flags)
    count = code.shape(node.outputs[0])[axis]
    return relax.op.take(data, relax.op.reshape(_non_zero(code, flags, count), [count]), axis)


@converts("Unique")
def _unique(code: Emitter, node: ir.Node) -> list[RelaxExpr]:
    options = bool(attribute(node, "sorted", 1)), True, True, True, attribute(node, "axis")
    source = code.operand(node, 0)
    # Under numpy 2, TVM's callback would give the inverse the shape of the input.
    source = code.emit(relax.op.flatten(source)) if options[-1] is None else source
    results = code.emit(relax.op.unique(source, *options))
    return [code.emit(relax.TupleGetItem(results, index)) for index in range(len(node.outputs))]


@converts("TopK")
def _top_k(code: Emitter, node: ir.Node) -> list[RelaxExpr]:
    source, shape = code.operand(node, 0), code.shape(node.outputs[0])
    axis = attribute(node, "axis", -1) % len(shape)
    data = code.view(source).move(axis, -1)
    ranking = selection.by_value(data, bool(attribute(node, "largest", 1)))
    best = code.launch(selection.best_positions(data.shape, size_of(shape[axis]), ranking))

    def position(index: Sequence[Expr], best: Any) -> Expr:
        return best(*index[:axis], *index[axis + 1 :], index[axis])

    def value(index: Sequence[Expr], best: Any, source: Any) -> Expr:
        return source(*index[:axis], position(index, best), *index[axis + 1 :])

    values = code.compute("best_values", shape, value, best, source)
    return [values, code.compute("best_positions", shape, position, best)]


@converts("NonMaxSuppression")
def _suppress(code: Emitter, node: ir.Node) -> RelaxExpr:
    boxes, scores, limit, overlap, floor = (code.operand(node, index) for index in range(5))
    limit = relax.const(0, "int64") if limit is None else scalar(code, limit)
    overlap = relax.const(0, "float32") if overlap is None else scalar(code, overlap)
    if floor is None:
        passing = relax.op.broadcast_to(relax.const(True), scores.ty.shape)
    else:
        passing = relax.op.greater(scores, scalar(code, floor))
    variable = tirx.Var("candidates", "int64")
    count, found = size_of(variable), _non_zero(code, passing, variable)
    columns, table = code.view(found), code.view(scores)
    ranking = selection.by_class_then_score(columns, table)
    order = code.launch(selection.best_positions([count], count, ranking))
    centred = bool(attribute(node, "center_point_box", 0))
    ranked = selection.ranked_boxes(
        columns, code.view(order), code.view(boxes), table.shape[1], centred
    )
    views = code.view(code.launch(ranked)), code.view(limit), code.view(overlap)
    stays = code.launch(selection.suppress(views[0], count, *views[1:]))
    shape = code.shape(node.outputs[0])

    def element(index: Sequence[Expr], found: Any, order: Any, ranks: Any) -> Expr:
        return found(index[1], order(ranks(as_expr(0), index[0])))

    return code.compute("selected", shape, element, found, order, _non_zero(code, stays, shape[0]))


@converts("RoiAlign")
def _roi_align(code: Emitter, node: ir.Node) -> RelaxExpr:
    sampling = Sampling(
        (attribute(node, "output_height", 1), attribute(node, "output_width", 1)),
        attribute(node, "sampling_ratio", 0),
        attribute(node, "spatial_scale", 1.0),
        attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel",
        attribute(node, "mode", "avg") == "max",
    )
    # Between convolutions, which are channels-last too, these transposes cost nothing.
    image = code.view(relax.op.permute_dims(code.operand(node, 0), [0, 2, 3, 1]))
    boxes, images = (code.view(code.operand(node, index)) for index in (1, 2))
    pooled = code.launch(roi_align(image, boxes, images, sampling))
    return relax.op.permute_dims(pooled, [0, 3, 1, 2])
