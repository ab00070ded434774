"""Operators that read an image between its pixels."""

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.nodes import (
    attribute,
    constant,
    dtype_of,
    operand,
    required,
)
from tvm_prep.ops.families.common import (
    float32_only,
    images_only,
    input_shape,
    only_default,
)
from tvm_prep.ops.record import (
    Indexing,
    Need,
    Operator,
    OutputShapes,
    always,
    define,
    light,
    when_open,
)
from tvm_prep.ops.sizes.facts import Sizes


def _resize(sizes: Sizes, node: ir.Node) -> OutputShapes:
    shape = input_shape(sizes, node)
    axes = attribute(node, "axes", range(len(shape)))
    scales, targets = constant(operand(node, 2)), sizes.elements(operand(node, 3))
    if targets and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        for axis, target in zip(axes, targets, strict=True):
            shape[axis] = target
    elif scales is not None and scales.size:
        for axis, scale in zip(axes, scales, strict=True):
            if not scale % 1:
                shape[axis] *= int(scale)
            elif isinstance(shape[axis], int):
                shape[axis] = int(scale * scales.dtype.type(shape[axis]))
            else:
                shape[axis] = sizes.algebra.fresh()
    else:
        return None
    return [shape]


def _importer_misreads(node: ir.Node, sizes: Sizes) -> bool:
    """It takes integers through float32, and divides by zero at a size of 1."""
    shape = sizes.ranked(node.inputs[0])
    return when_open(node, sizes) or required(node, 0).dtype != ir.DataType.FLOAT or 1 in shape[2:]


def _roi_pool(sizes: Sizes, node: ir.Node) -> OutputShapes:
    count, width = input_shape(sizes, node, 1)
    sizes.stretch(node, 1, [count, sizes.equal(node, [5, width])])
    return [[count, input_shape(sizes, node)[1], *attribute(node, "pooled_shape")]]


def _roi_align(sizes: Sizes, node: ir.Node) -> OutputShapes:
    count = sizes.equal(node, [input_shape(sizes, node, 1)[0], input_shape(sizes, node, 2)[0]])
    sizes.stretch(node, 1, [count, 4])
    sizes.stretch(node, 2, [count])
    height, width = attribute(node, "output_height", 1), attribute(node, "output_width", 1)
    return [[count, input_shape(sizes, node)[1], height, width]]


def _plain_resize(node: ir.Node) -> str | None:
    scales, mode = constant(operand(node, 2)), attribute(node, "mode", "nearest")
    if scales is None or operand(node, 3) is not None or "axes" in node.attributes:
        return "`sizes` or `axes`"
    if not 3 <= scales.size <= 5 or np.any(scales[:2] != 1) or np.any(scales % 1):
        return "scales that are not whole factors of the spatial axes"
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        plain = (coordinates, attribute(node, "nearest_mode")) == ("asymmetric", "floor")
    else:
        usual = coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
        plain = mode == "linear" and usual and dtype_of(required(node, 0)) == np.float32
    return None if plain else f"{mode} interpolation in {coordinates} coordinates on this dtype"


def _linear_sampling(node: ir.Node) -> str | None:
    mode = attribute(node, "mode", "linear")
    plain = mode.endswith("linear") and required(node, 0).dtype == required(node, 1).dtype
    return None if plain else f"{mode} sampling on these dtypes"


define(
    "Resize",
    Operator(
        cost=light,
        imported=True,
        steering={
            1: ("roi", Need.CONSTANT),
            2: ("scales", Need.CONSTANT),
            3: ("sizes", Need.CONSTANT),
        },
        converted=_importer_misreads,
        shape=_resize,
        refuses=[_plain_resize],
    ),
)
define(
    "Upsample",
    Operator(cost=light, steering={1: ("scales", Need.CONSTANT)}, refusal="it is deprecated"),
)
define("AffineGrid", Operator(cost=light, imported=True, steering={1: ("size", Need.CONSTANT)}))
define(
    "GridSample",
    Operator(
        cost=light,
        imported=True,
        refuses=[
            only_default("padding_mode", "zeros"),
            float32_only,
            images_only,
            _linear_sampling,
        ],
    ),
)
define(
    "MaxRoiPool",
    Operator(cost=light, converted=always, shape=_roi_pool, refuses=[float32_only, images_only]),
)
define(
    "RoiAlign",
    Operator(
        cost=light,
        converted=always,
        shape=_roi_align,
        refuses=[float32_only],
        indexing=Indexing(2, lambda _: [0], checked_by_kernel=True),
    ),
)
