"""One recent opset, so that later rules and the importer see one form of each operator."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from tvm_prep.errors import UnsupportedError
from tvm_prep.graph.builder import Builder
from tvm_prep.graph.inference import forget_shapes, infer_graph
from tvm_prep.graph.names import make_names_unique
from tvm_prep.graph.nodes import attribute, constant, describe, dims_of, required
from tvm_prep.graph.parts import copy_node
from tvm_prep.graph.quiet import quiet
from tvm_prep.graph.skeleton import standard_skeleton, with_weights
from tvm_prep.ops.table import OLDEST_OPSET
from tvm_prep.report.faults import first_line
from tvm_prep.rules.rule import Replacement, model_rule, node_rule


@model_rule
def upgrade_opset(model: ir.Model) -> int:
    """Converts an older model to opset 18."""
    old = model.opset_imports.setdefault("", OLDEST_OPSET)
    if old >= OLDEST_OPSET:
        return 0
    if old < 9:
        _unbatch_legacy_scan(model)
    if old < 13:
        _flatten_legacy_softmax(model)
    passes.RemoveUnusedNodesPass()(model)  # The converter trips over an old Dropout's unused mask.
    make_names_unique(model)
    try:
        with quiet():
            converted = onnx.version_converter.convert_version(
                standard_skeleton(model), OLDEST_OPSET
            )
    except Exception as error:  # The converter raises RuntimeError as well as its own classes.
        raise UnsupportedError(
            f"Cannot upgrade the model from opset {old} to {OLDEST_OPSET}: {first_line(error)}. "
            "Export it at a newer opset."
        ) from None
    model.graph = with_weights(converted, model)
    needed = onnx.helper.find_min_ir_version_for(converted.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)
    forget_shapes(model)
    if old < 11:
        _legacy_resize(model)
    infer_graph(model)
    return 1


@node_rule("Softmax", "LogSoftmax", "Hardmax")
def _flatten_legacy_softmax(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 13 these span every axis from `axis` on. On the last axis, nothing changed."""
    x, axis = required(node, 0), attribute(node, "axis", 1)
    shape = dims_of(x)
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return build.copy(axis=-1)
    rows = build.copy(build.op("Flatten", x, axis=axis), axis=-1)[0]
    return build.op("Reshape", rows, build.op("Shape", x))


@node_rule("Resize")
def _legacy_resize(node: ir.Node, build: Builder) -> Replacement:
    """Upsample and Resize-10 measure from the corner, and round up only when they shrink."""
    x, roi, scales = node.inputs[:3]
    corner = {"coordinate_transformation_mode": "asymmetric"}
    if attribute(node, "mode", "nearest") != "nearest":
        return build.copy(**corner, mode="linear")
    factors = constant(scales)
    if factors is None or factors.min() >= 1:
        return build.copy(**corner, nearest_mode="floor")
    shrunk = build.op("Resize", x, roi, np.minimum(factors, 1), **corner, nearest_mode="ceil")
    return build.copy(shrunk, roi, np.maximum(factors, 1), **corner, nearest_mode="floor")


@node_rule("Scan")
def _unbatch_legacy_scan(node: ir.Node, build: Builder) -> Replacement:
    """Scan-8 has a batch axis, which the converter drops from the model's inputs and outputs."""
    batch = (dims_of(node.inputs[-1]) or [None])[0]
    if node.inputs[0] is not None or not batch:
        raise UnsupportedError(
            f"Cannot upgrade {describe(node)} from opset 8 with `sequence_lens` or an open batch "
            "size. Export the model at a newer opset."
        )
    rows = []
    for row in range(batch):
        scan = copy_node(node, {v: build.op("Gather", v, row) for v in node.inputs[1:] if v})
        for value in scan.outputs:
            value.shape = None
        node.prepend(scan)
        rows.append([build.op("Unsqueeze", value, axes=[0]) for value in scan.outputs])
    return [build.op("Concat", *parts, axis=0) for parts in zip(*rows, strict=True)]
