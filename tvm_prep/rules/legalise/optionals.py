"""Optional values of which it is known whether they are present."""

import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import made_by, operand
from tvm_prep.rules.rule import Replacement, node_rule


@node_rule("OptionalHasElement", "OptionalGetElement")
def unwrap_optional(node: ir.Node, build: Builder) -> Replacement:
    """Resolves OptionalHasElement and OptionalGetElement where presence is known.

    TVM has no optional values.
    """
    element = operand(node, 0)
    if wrapper := made_by(element, "Optional"):
        element = operand(wrapper, 0)
    elif element is not None and not isinstance(element.type, ir.TensorType | ir.SequenceType):
        return build.decline("only the caller knows whether the value is there")
    return build.constant(element is not None) if node.op_type == "OptionalHasElement" else element
