"""The nodes that ONNX Runtime loads, but does not compute as the standard says."""

from collections.abc import Callable

import onnx_ir as ir

from tvm_prep.graph.nodes import attribute, dims_of, operand


def _same_padding_with_dilation(node: ir.Node) -> bool:
    same = attribute(node, "auto_pad", "").startswith("SAME")
    return same and node.op_type != "ConvTranspose" and max(attribute(node, "dilations", [1])) > 1


def _same_padding_with_long_strides(node: ir.Node) -> bool:
    """Where a Conv's padding comes out negative, ONNX Runtime crops the input."""
    if node.op_type != "Conv" or not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    kernel = attribute(node, "kernel_shape") or (dims_of(node.inputs[1]) or [])[2:]
    pairs = zip(attribute(node, "strides", ()), kernel, strict=False)
    return any(size and stride > size + 2 for stride, size in pairs)


def _crop_and_resize(node: ir.Node) -> bool:
    """ONNX Runtime ignores the `roi` of an axis that keeps its size."""
    return attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"


def _zero_point_for_each_filter(node: ir.Node) -> bool:
    return node.op_type == "ConvInteger" and dims_of(operand(node, 3)) not in (None, [], [1])


def _type_without_numpy_form(node: ir.Node) -> bool:
    ends = (
        v
        for v in (*node.inputs, *node.outputs)
        if v and (v.is_graph_input() or v.is_graph_output())
    )
    return any(v.dtype is not None and v.dtype.numpy().kind == "V" for v in ends)


def _counts_overhang(node: ir.Node) -> bool:
    """With no `pads`, the standard's tests average over all of a `ceil_mode` window."""
    padded = "pads" in node.attributes or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    return not padded and all(attribute(node, name) for name in ("ceil_mode", "count_include_pad"))


def _masked_attention(node: ir.Node) -> bool:
    """ONNX Runtime masks scores with a finite number, and does not pad a short mask."""
    if node.op_type != "Attention":
        return False
    shows_scores = len(node.outputs) > 3 and attribute(node, "qk_matmul_output_mode", 0) > 0
    return shows_scores or (operand(node, 3) is not None and operand(node, 6) is not None)


def _unpooling_of_many_axes(node: ir.Node) -> bool:
    return node.op_type == "MaxUnpool" and len(attribute(node, "kernel_shape")) > 3


def _col2im_of_volumes(node: ir.Node) -> bool:
    """Beyond two spatial axes, ONNX Runtime is right only for the first of a batch."""
    return node.op_type == "Col2Im" and dims_of(node.inputs[1]) not in (None, [2])


def _extreme_of_no_booleans(node: ir.Node) -> bool:
    x = node.inputs[0] if node.op_type in ("ReduceMax", "ReduceMin") else None
    return x is not None and x.dtype == ir.DataType.BOOL and 0 in (dims_of(x) or ())


# Each with the form that it finds. None where ONNX Runtime only fails, and gives no other answer.
_DEPARTURES: dict[Callable[[ir.Node], bool], str | None] = {
    _same_padding_with_dilation: "SAME padding with dilation",
    _same_padding_with_long_strides: "SAME padding with a stride longer than the kernel",
    _crop_and_resize: "tf_crop_and_resize",
    _counts_overhang: "ceil_mode with count_include_pad and no pads",
    _masked_attention: "masked scores as an output, or a mask beside nonpad_kv_seqlen",
    _unpooling_of_many_axes: "more than three spatial axes",
    _col2im_of_volumes: "other than two spatial axes",
    _zero_point_for_each_filter: "a zero point for each filter",
    _type_without_numpy_form: None,
    _extreme_of_no_booleans: None,
}


def departs(node: ir.Node) -> bool:
    return not node.domain and any(finds(node) for finds in _DEPARTURES)


def departing_form(node: ir.Node) -> str | None:
    """The form of a node on which ONNX Runtime's answer may differ from the standard's."""
    return next(
        (form for finds, form in _DEPARTURES.items() if form and not node.domain and finds(node)),
        None,
    )
