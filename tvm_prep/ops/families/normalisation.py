"""Softmax and the normalisation layers."""

from dataclasses import replace

import onnx_ir as ir

from tvm_prep.graph.nodes import (
    attribute,
    dims_of,
)
from tvm_prep.ops.families.common import (
    first_output_only,
    float32_only,
    images_only,
    only_default,
)
from tvm_prep.ops.record import (
    Operator,
    define,
    light,
)


def _scale_spans_the_axes(node: ir.Node) -> str | None:
    shape = dims_of(node.inputs[0])
    if shape is None:
        return None
    normalised = shape[attribute(node, "axis", -1) :]
    for value in filter(None, node.inputs[1:]):
        found = dims_of(value) or []
        if len(found) != len(normalised) or any(
            size not in (None, ours) for size, ours in zip(normalised, found, strict=True)
        ):
            return "a scale or bias that is broadcast"
    return None


def _odd_window(node: ir.Node) -> str | None:
    return None if attribute(node, "size") % 2 else "an even size"


def _keeps_an_axis(node: ir.Node) -> str | None:
    whole = attribute(node, "axis", -1) in (0, -len(dims_of(node.inputs[0]) or ()))
    return "over every axis" if whole else None


_NORM = Operator(cost=light, imported=True)

define("InstanceNormalization LogSoftmax Softmax", _NORM)
define("BatchNormalization", replace(_NORM, refuses=[only_default("training_mode", 0)]))
define("GroupNormalization", replace(_NORM, refuses=[float32_only]))
define(
    "LayerNormalization",
    replace(_NORM, refuses=[first_output_only, float32_only, _scale_spans_the_axes]),
)
define("RMSNormalization", replace(_NORM, refuses=[_scale_spans_the_axes, _keeps_an_axis]))
define("LRN", replace(_NORM, refuses=[float32_only, images_only, _odd_window]))
define("MeanVarianceNormalization", Operator(cost=light, refusal="TVM leaves out its epsilon"))
define("LpNormalization RotaryEmbedding SimplifiedLayerNormalization", Operator(cost=light))
