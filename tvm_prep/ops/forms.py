"""Forms of supported operators that the importer refuses or, worse, computes differently.

Rules rewrite most of them. Whatever is left when they are done is an obstacle.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from tvm_prep.graph.nodes import (
    attribute,
    constant,
    dims_of,
    dtype_of,
    is_used,
    operand,
    required,
    static_shape,
)
from tvm_prep.ops.support import NEWEST_KNOWN_OPSET, OPERATORS, has_bfloat16

Check = Callable[[ir.Node], str | None]
_CHECKS: dict[str, list[Check]] = {}


def untrusted_form(node: ir.Node) -> str | None:
    """What about this standard node TVM cannot be trusted with, if anything."""
    return next(filter(None, (check(node) for check in _CHECKS.get(node.op_type, ()))), None)


def _check(*op_types: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        for op_type in op_types:
            _CHECKS.setdefault(op_type, []).append(check)
        return check

    return register


def _only_default(name: str, default: object, *op_types: str) -> None:
    @_check(*op_types)
    def check(node: ir.Node) -> str | None:
        found = attribute(node, name, default)
        return None if found == default else f"{name}={found}"


_ACTIVATIONS = set(
    """
    relu tanh sigmoid affine leakyrelu thresholdedrelu scaledtanh hardsigmoid elu softsign softplus
    """.split()
)
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_only_default("auto_pad", "NOTSET", "Conv", "ConvTranspose", *_POOLS)
_only_default("output_shape", None, "ConvTranspose")
_only_default("ceil_mode", 0, "LpPool")
_only_default("training_mode", 0, "BatchNormalization")
_only_default("detect_positive", 1, "IsInf")
_only_default("detect_negative", 1, "IsInf")
_only_default("sorted", 1, "TopK")
_only_default("padding_mode", "zeros", "GridSample")
_only_default("block_size", 0, "QuantizeLinear", "DequantizeLinear")


@_check("MaxPool", "LayerNormalization", "Dropout")
def _one_output(node: ir.Node) -> str | None:
    return "more than its first output" if any(map(is_used, node.outputs[1:])) else None


@_check("Elu", "Selu", "GridSample", "LRN", "GroupNormalization")
@_check("LayerNormalization", "RoiAlign", "RNN", "GRU", "LSTM")
def _float32_only(node: ir.Node) -> str | None:
    dtype = dtype_of(required(node, 0))
    return None if dtype is None or dtype == np.float32 else f"{dtype} data"


@_check("Dropout")
def _training(node: ir.Node) -> str | None:
    flag = constant(operand(node, 2))
    off = operand(node, 2) is None or (flag is not None and not flag.any())
    return None if off else "training mode, which is random"


@_check("LayerNormalization", "RMSNormalization")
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


@_check("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def _no_axes(node: ir.Node) -> str | None:
    empty = operand(node, 1) is None or dims_of(node.inputs[1]) == [0]
    return "noop_with_empty_axes" if empty and attribute(node, "noop_with_empty_axes", 0) else None


@_check("Squeeze")
def _squeezed_axes(node: ir.Node) -> str | None:
    shape = dims_of(node.inputs[0])
    if operand(node, 1) is None and (shape is None or None in shape):
        return "no axes, on a tensor with open dimensions"
    return "an empty list of axes" if dims_of(operand(node, 1)) == [0] else None


@_check("Split")
def _even_parts(node: ir.Node) -> str | None:
    shape = dims_of(node.inputs[0])
    length = shape and shape[attribute(node, "axis", 0)]
    uneven = operand(node, 1) is None and isinstance(length, int) and length % len(node.outputs)
    return "parts of unequal size" if uneven else None


@_check("Pad")
def _pad_amounts(node: ir.Node) -> str | None:
    pads = constant(operand(node, 1))
    return "negative amounts" if pads is not None and pads.min(initial=0) < 0 else None


@_check("Resize")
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


@_check("RNN", "GRU", "LSTM")
def _recurrence(node: ir.Node) -> str | None:
    if static_shape(node.inputs[1]) is None or static_shape(node.inputs[2]) is None:
        return "weights of a size that is not known"
    names = {name.lower() for name in attribute(node, "activations", ())}
    return f"the activation {min(names - _ACTIVATIONS)}" if names - _ACTIVATIONS else None


@_check("MaxPool", "AveragePool")
def _last_window(node: ir.Node) -> str | None:
    """TVM also counts a window that starts beyond the input."""
    kernel, pads = attribute(node, "kernel_shape"), attribute(node, "pads", ())
    strides = attribute(node, "strides", [1] * len(kernel))
    ends = pads[len(kernel) :] or [0] * len(kernel)
    beyond = any(end + step > size for end, step, size in zip(ends, strides, kernel, strict=True))
    return "ceil_mode on open sizes" if beyond and attribute(node, "ceil_mode", 0) else None


@_check("MaxUnpool")
def _unpooled_shape(node: ir.Node) -> str | None:
    padded = any(attribute(node, "pads", ()))
    return "pads or an output shape" if padded or operand(node, 2) is not None else None


@_check("Conv", "ConvTranspose", *_POOLS)
def _spatial_rank(node: ir.Node) -> str | None:
    return "more than three spatial axes" if len(dims_of(node.inputs[0]) or ()) > 5 else None


@_check("GridSample", "LRN")
def _images(node: ir.Node) -> str | None:
    return None if len(dims_of(node.inputs[0]) or ()) == 4 else "data that is not of rank 4"


@_check("GridSample")
def _linear_sampling(node: ir.Node) -> str | None:
    mode = attribute(node, "mode", "linear")
    plain = mode.endswith("linear") and required(node, 0).dtype == required(node, 1).dtype
    return None if plain else f"{mode} sampling on these dtypes"


@_check("ScatterElements", "ScatterND")
def _known_reduction(node: ir.Node) -> str | None:
    return "reduction=mean" if attribute(node, "reduction") == "mean" else None


@_check("GatherND", "ScatterND")
def _wide_coordinates(node: ir.Node) -> str | None:
    return "int32 indices" if required(node, 1).dtype == ir.DataType.INT32 else None


@_check("Equal")
def _not_booleans(node: ir.Node) -> str | None:
    return "bool data" if required(node, 0).dtype == ir.DataType.BOOL else None


@_check("ThresholdedRelu")
def _masks_by_multiplying(node: ir.Node) -> str | None:
    return "it turns an infinity below the threshold into NaN"


@_check("Shrink")
def _disjoint_sides(node: ir.Node) -> str | None:
    return "a negative lambd" if attribute(node, "lambd", 0.5) < 0 else None


@_check("Shrink")
def _floats_only(node: ir.Node) -> str | None:
    dtype = required(node, 0).dtype
    return "integers" if dtype and dtype.is_integer() else None


@_check("Gemm")
def _whole_coefficients(node: ir.Node) -> str | None:
    """The importer casts the attributes to the type of the data."""
    dtype = required(node, 0).dtype
    fraction = any(attribute(node, name, 0) % 1 for name in ("alpha", "beta"))
    return "a fraction on integers" if fraction and dtype and dtype.is_integer() else None


@_check("LRN")
def _odd_window(node: ir.Node) -> str | None:
    return None if attribute(node, "size") % 2 else "an even size"


@_check("RMSNormalization")
def _keeps_an_axis(node: ir.Node) -> str | None:
    whole = attribute(node, "axis", -1) in (0, -len(dims_of(node.inputs[0]) or ()))
    return "over every axis" if whole else None


@_check("Gemm")
def _matrices(node: ir.Node) -> str | None:
    shapes = (dims_of(value) for value in node.inputs[:2])
    return "not on matrices" if any(shape and len(shape) != 2 for shape in shapes) else None


@_check("TopK")
def _sortable(node: ir.Node) -> str | None:
    dtype = dtype_of(required(node, 0))
    return None if dtype in (None, "float32", "float64", "int32", "int64") else f"{dtype} data"


@_check(*(OPERATORS - {"Cast", "Identity", "Shape", "Size"}))
def _bfloat16_is_only_stored(node: ir.Node) -> str | None:
    return "bfloat16 data" if has_bfloat16(node) else None


@_check(*OPERATORS)
def _known_attributes(node: ir.Node) -> str | None:
    """The importer ignores an attribute that the standard added after it was written."""
    if not onnx.defs.has(node.op_type, NEWEST_KNOWN_OPSET):
        return None
    known = onnx.defs.get_schema(node.op_type, NEWEST_KNOWN_OPSET).attributes
    for name, declared in onnx.defs.get_schema(node.op_type).attributes.items():
        if name not in known and name in node.attributes:
            default = declared.default_value
            found = node.attributes[name].value
            if not default.name or found != ir.serde.deserialize_attribute(default).value:
                return f"{name}={found}"
    return None
