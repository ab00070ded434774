"""Following sizes through the small tensors in which a graph computes with them."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.nodes import attribute, constant, operand
from tvm_prep.ops.sizes.algebra import Algebra, Dim, is_static, product
from tvm_prep.ops.sizes.facts import LARGEST_CONTENT, Sizes, as_content

_EXACT = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def _quotient(algebra: Algebra, a: Dim, b: Dim) -> Dim:
    if algebra.bounds(b)[0] < 0:
        return None
    return algebra.choose(a, -algebra.floordiv(-a, b), algebra.floordiv(a, b))


def _remainder(algebra: Algebra, a: Dim, b: Dim) -> Dim:
    positive = algebra.bounds(a)[0] >= 0 and algebra.bounds(b)[0] > 0
    return a - b * algebra.floordiv(a, b) if positive else None


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": lambda _, a: -a,
    "Abs": lambda algebra, a: algebra.maximum(a, -a),
    "Min": lambda algebra, *given: functools.reduce(algebra.minimum, given),
    "Max": lambda algebra, *given: functools.reduce(algebra.maximum, given),
    "Equal": lambda algebra, a, b: algebra.if_equal(a, b, 1, 0),
    "Less": lambda algebra, a, b: algebra.choose(a - b, 1, 0),
    "Greater": lambda algebra, a, b: algebra.choose(b - a, 1, 0),
    "LessOrEqual": lambda algebra, a, b: algebra.choose(b - a, 0, 1),
    "GreaterOrEqual": lambda algebra, a, b: algebra.choose(a - b, 0, 1),
    "Not": lambda _, a: 1 - a,
    "And": Algebra.minimum,
    "Or": Algebra.maximum,
    "Where": lambda algebra, flag, a, b: algebra.choose(-flag, a, b),
}
_REDUCTIONS = {"ReduceMin": "Min", "ReduceMax": "Max", "ReduceSum": "Add", "ReduceProd": "Mul"}
_FOLLOWED = {"Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Slice"}
_FOLLOWED |= {*_MOVES, *_ELEMENTWISE, *_REDUCTIONS}


def follow_content(sizes: Sizes, node: ir.Node) -> None:
    """Record the elements of a node's output, if they follow from those of its inputs."""
    output = node.outputs[0]
    shape = sizes.shape(output)
    if node.domain or shape is None or not is_static(shape) or product(shape) > LARGEST_CONTENT:
        return
    elements = _elements(sizes, node, shape)
    if elements is not None and len(elements) == product(shape) and None not in elements:
        sizes.contents[output] = as_content(elements, shape)


def _elements(sizes: Sizes, node: ir.Node, shape: tuple[int, ...]) -> list[Dim] | None:
    kind, dtype = node.op_type, node.outputs[0].dtype
    if kind in ("Shape", "Size") and (dims := sizes.shape(node.inputs[0])) is not None:
        part = dims[attribute(node, "start", 0) : attribute(node, "end")]
        return list(part) if kind == "Shape" else [product(dims)]
    # Floats round, so sizes are followed into them, but not through their arithmetic.
    keeps_values = kind in _MOVES or (kind == "Cast" and dtype == ir.DataType.FLOAT)
    if kind not in _FOLLOWED or not (dtype in _EXACT or keeps_values):
        return None
    if (first := sizes.content(node.inputs[0])) is None:
        return None
    if kind == "Cast" and dtype == ir.DataType.BOOL:
        return [sizes.algebra.if_equal(element, 0, 0, 1) for element in first.flat]
    if kind == "Cast" and dtype != ir.DataType.INT64:
        return list(first.flat) if sizes.follows_from_sizes(node.inputs[0]) else None
    if kind in (*_MOVES, "Cast"):
        return list(first.flat)
    if kind == "Expand":
        return list(np.broadcast_to(first, shape).flat)
    if kind in _REDUCTIONS:
        combine = functools.partial(_ELEMENTWISE[_REDUCTIONS[kind]], sizes.algebra)
        whole = first.size and product(shape) == 1
        return [functools.reduce(combine, first.flat)] if whole else None
    if kind == "Gather":
        indices, axis = constant(node.inputs[1]), attribute(node, "axis", 0)
        if indices is None or np.any(np.abs(indices + 0.5) > first.shape[axis]):
            return None
        return list(np.asarray(np.take(first, indices, axis), object).flat)
    if kind == "Slice":
        starts, steps = sizes.offsets.get(node), constant(operand(node, 4))
        if first.ndim != 1 or starts is None or not is_static(starts):
            return None
        return list(first[starts[0] :: 1 if steps is None else steps.item()][: shape[0]])
    if kind == "ConstantOfShape":
        return [attribute(node, "value").numpy().item()] * product(shape)
    operands = [content for value in node.inputs if (content := sizes.content(value)) is not None]
    if len(operands) != len(node.inputs):
        return None
    if kind == "Concat":
        return list(np.concatenate(operands, attribute(node, "axis")).flat)
    rows = zip(*(np.broadcast_to(array, shape).flat for array in operands), strict=True)
    return [_ELEMENTWISE[kind](sizes.algebra, *row) for row in rows]
