"""Steering ONNX Runtime away from integer kernels whose answer depends on the CPU.

On x86 without VNNI it multiplies unsigned by signed bytes in pairs that saturate at 16 bits.
Its own cure, `session.x64quantprecision`, does nothing while graph optimisation is off.
"""

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.names import make_names_unique
from tvm_prep.graph.nodes import attribute, operand

# Positions: the factor that must not be signed alone and its zero point, then the other's two.
_FACTORS = {
    ("", "MatMulInteger"): (1, 3, 0, 2),
    ("", "ConvInteger"): (0, 2, 1, 3),
    ("", "QLinearMatMul"): (3, 5, 0, 2),
    ("", "QLinearConv"): (3, 5, 0, 2),
    ("com.microsoft", "QGemm"): (3, 5, 0, 2),
    ("com.microsoft", "QAttention"): (1, 7, 0, 6),
    ("com.microsoft", "MatMulIntegerToFloat"): (1, 5, 0, 4),
    ("com.microsoft", "DynamicQuantizeMatMul"): (1, 3),
}


def with_exact_kernels(model: ir.Model) -> ir.Model:
    """A copy that means the same and keeps off those kernels; the model itself if it does."""
    if not any(_may_saturate(node) or _rounds_input(node) for node in model.graph.all_nodes()):
        return model
    model = model.clone()
    model.opset_imports.setdefault("", 13)
    for node in list(model.graph.all_nodes()):
        if _rounds_input(node):
            del node.attributes["accuracy_level"]
        elif _may_saturate(node):
            levels, zero = _FACTORS[node.domain, node.op_type][:2]
            node.resize_inputs(max(len(node.inputs), zero + 1))
            if node.inputs[zero] is None:
                node.replace_input_with(zero, _absent_zero_point(node))
            for index in (levels, zero):
                node.replace_input_with(index, _unsigned(node, index))
    make_names_unique(model)
    return model


def _rounds_input(node: ir.Node) -> bool:
    """The attribute lets a kernel work in less than float32, if the CPU has one."""
    ours = (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")
    return ours and attribute(node, "accuracy_level", 0) > 1


def _may_saturate(node: ir.Node) -> bool:
    values = (operand(node, index) for index in _FACTORS.get((node.domain, node.op_type), ()))
    signed = [value is not None and value.dtype == ir.DataType.INT8 for value in values]
    return any(signed[:2]) and not any(signed[2:])


def _absent_zero_point(node: ir.Node) -> ir.Value:
    zero = _before(node, "Constant", value=ir.tensor(np.zeros((), np.int8)))
    if not node.domain:
        return zero
    scale = node.inputs[{"QAttention": 4, "MatMulIntegerToFloat": 3}.get(node.op_type, 2)]
    return _before(node, "Expand", zero, _before(node, "Shape", scale))


def _unsigned(node: ir.Node, index: int) -> ir.Value:
    wide = _before(node, "Cast", node.inputs[index], to=ir.DataType.INT32)
    shift = _before(node, "Constant", value=ir.tensor(np.array(128, np.int32)))
    return _before(node, "Cast", _before(node, "Add", wide, shift), to=ir.DataType.UINT8)


def _before(
    node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: int | ir.TensorProtocol
) -> ir.Value:
    name = f"{node.name}_{op_type}"
    added = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
    node.prepend(added)
    return added.outputs[0]
