"""Rules that keep a prepared model right under TVM's own `from_onnx`. Ours does not need them."""

import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import attribute, required
from tvm_prep.rules.rule import Replacement, node_rule


@node_rule("TopK")
def sort_top_k(node: ir.Node, build: Builder) -> Replacement:
    """Sorts an unsorted TopK.

    `sorted=0` allows any order, and the importer knows only the sorted one.
    """
    return None if attribute(node, "sorted", 1) else build.copy(sorted=None)


@node_rule("TopK")
def widen_top_k(node: ir.Node, build: Builder) -> Replacement:
    """Sorts narrow and unsigned integers as int64.

    TVM sorts no narrow or unsigned integers.
    """
    x = key = required(node, 0)
    if x.dtype in (None, ir.DataType.INT32, ir.DataType.INT64) or x.dtype.is_floating_point():
        return None
    if x.dtype == ir.DataType.UINT64:  # With its top bit flipped, it sorts as a signed number.
        key = build.math("BitwiseXor", x, 1 << 63)
    _, indices = build.copy(build.cast(key, ir.DataType.INT64), node.inputs[1])
    return [build.op("GatherElements", x, indices, axis=attribute(node, "axis", -1)), indices]


@node_rule("RoiAlign")
def scale_rois(node: ir.Node, build: Builder) -> Replacement:
    """Applies the `spatial_scale` of a `half_pixel` RoiAlign to its boxes.

    The importer shifts boxes by half a pixel before it scales them, not after.
    """
    x, rois, batches = (required(node, index) for index in range(3))
    scale = attribute(node, "spatial_scale", 1.0)
    if (
        scale == 1
        or attribute(node, "coordinate_transformation_mode", "half_pixel") != "half_pixel"
    ):
        return None
    scaled = build.op("Mul", rois, build.constant(scale, rois))
    return build.copy(x, scaled, batches, spatial_scale=None)
