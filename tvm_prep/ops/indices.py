"""The operands that hold indices, and the axes that those must lie inside."""

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.guards import GUARD
from tvm_prep.graph.nodes import constant, operand
from tvm_prep.ops.sizes.facts import Sizes
from tvm_prep.ops.sizes.size import Size
from tvm_prep.ops.table import record_of


def _indices(node: ir.Node) -> ir.Value | None:
    indexing = record_of(node).indexing
    if indexing is None or indexing.checked_by_kernel or GUARD in node.metadata_props:
        return None
    return operand(node, indexing.position)


def varying_indices(node: ir.Node) -> ir.Value | None:
    """A node's indices, if they are known only at run time and must be checked then."""
    indices = _indices(node)
    return indices if indices is not None and indices.const_value is None else None


def indexed_lengths(node: ir.Node, sizes: Sizes) -> list[Size]:
    indexing = record_of(node).indexing
    if indexing is None or not (shape := sizes.shape(node.inputs[0])):
        return []
    return [shape[axis] for axis in indexing.axes(node) if -len(shape) <= axis < len(shape)]


def require_constant_indices_inside(node: ir.Node, sizes: Sizes) -> None:
    indices, lengths = constant(_indices(node)), indexed_lengths(node, sizes)
    if indices is not None and indices.size and lengths and not indices.size % len(lengths):
        for column, length in zip(np.reshape(indices, (-1, len(lengths))).T, lengths, strict=True):
            needed = max(int(column.max()) + 1, -int(column.min()))
            sizes.require(node, length - min(needed, 2**62), "an index lies outside the data")
