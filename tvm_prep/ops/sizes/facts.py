"""What is known about the sizes in one model, and the terms in which operators add to it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.nodes import constant
from tvm_prep.ops.sizes.algebra import Algebra, tensors_read
from tvm_prep.ops.sizes.size import Shape, Size, as_size, is_static, static

# Elements are followed through tensors up to this size: a Pad's amounts for 16 axes.
LARGEST_CONTENT = 32


class Sizes:
    def __init__(self) -> None:
        self.algebra = Algebra()
        self.shapes: dict[ir.Value, Shape | None] = {}
        """None where not even the rank is known, and for what is not a tensor."""
        self.contents: dict[ir.Value, np.ndarray] = {}
        """The elements of small tensors that are computed from sizes."""
        self.stretched: dict[tuple[ir.Node, int], Shape] = {}
        """Operands that must be broadcast to this shape first, as TVM cannot see that they fit."""
        self.offsets: dict[ir.Node, list[Size]] = {}
        """For Slice and Pad: on each axis, the position in the input of the first output."""
        self.conditions: dict[ir.Node, dict[Size, str]] = {}
        """Sizes that must not be negative when a node runs, each with what is wrong if it is."""
        self.growing: dict[ir.Node, list[Shape]] = {}
        """Result shapes that may have more elements than a tensor can."""
        self._joins: dict[Size, set[Size]] = {}

    def shape(self, value: ir.Value | None) -> Shape | None:
        if value is None:
            return None
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self.shapes.get(value)

    def ranked(self, value: ir.Value | None) -> Shape:
        """The shape of a value whose rank is known."""
        shape = self.shape(value)
        assert shape is not None
        return shape

    def is_static(self, value: ir.Value | None) -> bool:
        shape = self.shape(value)
        return value is None or (shape is not None and is_static(shape))

    def content(self, value: ir.Value | None) -> np.ndarray | None:
        """The whole numbers in a small tensor. Those that are not known are read at run time."""
        dims = self.shape(value)
        if value is None or dims is None or not is_static(dims):
            return None
        shape = tuple(map(static, dims))
        if value in self.contents or math.prod(shape) > LARGEST_CONTENT:
            return self.contents.get(value)
        if (array := constant(value)) is not None:
            if (
                array.dtype.kind not in "biuf"
                or not np.all(np.isfinite(array))
                or np.any(array % 1)
            ):
                return None
            return as_content(list(array.flat), shape)
        if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            return None
        return as_content([self.algebra.read(value, i) for i in range(math.prod(shape))], shape)

    def elements(self, value: ir.Value | None) -> list[Size] | None:
        content = self.content(value)
        return None if content is None else list(content.flat)

    def follows_from_sizes(self, value: ir.Value | None) -> bool:
        """Whether a value can be had without looking into any tensor."""
        elements = self.elements(value)
        return elements is not None and not any(tensors_read(e) for e in elements)

    def extents(self, node: ir.Node, dims: Sequence[Size]) -> Shape:
        return tuple(self.algebra.extent(dim, node.graph) for dim in dims)

    def broadcast(self, node: ir.Node, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(self._joined(node, column) for column in columns)

    def stretch(self, node: ir.Node, index: int, shape: Sequence[Size]) -> None:
        if tuple(shape) != self.shape(node.inputs[index]):
            self.stretched[node, index] = tuple(shape)

    def require(self, node: ir.Node, slack: Size, otherwise: str) -> None:
        """Have it checked at run time that `slack` is not negative, unless that is proved."""
        if self.algebra.bounds(slack)[0] < 0:
            self.conditions.setdefault(node, {}).setdefault(slack, otherwise)

    def equal(self, node: ir.Node, dims: Sequence[Size]) -> Size:
        """The one size of axes that must be equal: a number, if one of them is."""
        chosen = next((dim for dim in dims if isinstance(dim, int)), dims[0])
        for dim in dims:
            for slack in (dim - chosen, chosen - dim):
                self.require(node, slack, "the shapes do not match")
        return chosen

    def _joined(self, node: ir.Node, column: Sequence[Size]) -> Size:
        distinct = sorted({dim for dim in column if dim != 1}, key=str) or [1]
        for dim in distinct:
            if isinstance(dim, int):
                return dim
        for dim in distinct:
            if set(distinct) <= {dim, *self._joins.get(dim, ())}:
                return dim
        joined = distinct[0]
        for dim in distinct[1:]:
            joined = self.algebra.extent(self.algebra.if_equal(joined, 1, dim, joined), node.graph)
        if joined not in distinct:
            self._joins[joined] = set(distinct).union(*(self._joins.get(d, ()) for d in distinct))
        return joined


def as_content(elements: Sequence[Size], shape: Sequence[int]) -> np.ndarray:
    content = np.empty(len(elements), object)
    content[:] = [as_size(element) for element in elements]
    return content.reshape(shape)
