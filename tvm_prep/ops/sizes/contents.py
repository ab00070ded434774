"""Following sizes through the small tensors in which a graph computes with them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tvm_prep.ops.sizes.facts import Sizes
from tvm_prep.ops.sizes.size import Size

_EXACT = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def exact_content(sizes: Sizes, node: ir.Node, index: int = 0) -> np.ndarray | None:
    """An operand's elements, unless the result is a float, whose arithmetic rounds."""
    return sizes.content(node.inputs[index]) if node.outputs[0].dtype in _EXACT else None


def moved_elements(sizes: Sizes, node: ir.Node, _shape: tuple[int, ...]) -> Sequence[Size] | None:
    """The elements of a node that keeps them and their order."""
    return sizes.elements(node.inputs[0])
