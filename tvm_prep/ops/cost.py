"""How much arithmetic a graph holds, in multiply-accumulates."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import onnx_ir as ir

from tvm_prep.graph.evaluation import Feeds, HostError, observe
from tvm_prep.graph.nodes import (
    attribute,
    constant,
    dims_of,
    operand,
    static_shape,
    subgraphs,
    within,
)

ShapeOf = Callable[[ir.Value | None], list[int]]

# The position of the weights.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_PRODUCTS = frozenset(
    """
    MatMul MatMulInteger QLinearMatMul Gemm FusedGemm FusedMatMul QGemm MatMulNBits
    DynamicQuantizeMatMul MatMulIntegerToFloat
    """.split()
)
_RECURRENT = ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM")
_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")
_OTHERS = ("ConvTranspose", "DFT", "Einsum", "STFT")
_HEAVY = {*_CONVOLUTIONS, *_PRODUCTS, *_RECURRENT, *_ATTENTION, *_OTHERS}


def has_arithmetic(node: ir.Node) -> bool:
    return any(inner.op_type in _HEAVY for inner in within(node))


def shapes_on_sample(model: ir.Model, samples: Sequence[Feeds]) -> ShapeOf:
    """Sizes that vary are taken from the first sample. With none, they count as 1."""
    heavy = (node for node in model.graph if has_arithmetic(node))
    values = (value for node in heavy for value in (*node.inputs[:2], node.outputs[0]))
    varying = list(dict.fromkeys(v for v in values if v and v.name and static_shape(v) is None))
    seen = {}
    if varying and samples:
        with suppress(HostError):  # Verification reports what is wrong with the sample.
            arrays = observe(model, varying, samples[:1])[0]
            seen = {
                v: list(a.shape)
                for v, a in zip(varying, arrays, strict=True)
                if hasattr(a, "shape")
            }
    return lambda v: seen[v] if v in seen else [1 if n is None else n for n in dims_of(v) or [1, 1]]


def count_macs(nodes: Iterable[ir.Node], shape: ShapeOf) -> int:
    """The total over convolutions, matrix products and recurrent layers."""
    return sum(_macs(node, shape) for node in nodes)


def _macs(node: ir.Node, shape: ShapeOf) -> int:
    kind, first, results = node.op_type, shape(operand(node, 0)), math.prod(shape(node.outputs[0]))
    if bodies := [count_macs(graph, shape) for graph in subgraphs(node)]:
        trips = constant(operand(node, 0)) if kind == "Loop" else None
        if kind == "Scan":
            return bodies[0] * shape(node.inputs[-1])[attribute(node, "scan_input_axes", [0])[-1]]
        # Exporters write the largest integer for "until the condition fails".
        return max(bodies) * (trips.item() if trips is not None and trips < 2**31 - 1 else 1)
    if kind in _CONVOLUTIONS:
        return results * math.prod(shape(operand(node, _CONVOLUTIONS[kind]))[1:])
    if kind == "ConvTranspose":
        return math.prod(first) * math.prod(shape(node.inputs[1])[1:])
    if kind in _PRODUCTS:
        return results * first[-2 if attribute(node, "transA", 0) else -1]
    if kind in _RECURRENT:
        return math.prod(first[:2]) * sum(math.prod(shape(node.inputs[i])) for i in (1, 2))
    if kind in _ATTENTION:
        return 2 * results * first[-2]
    if kind == "Einsum" and len(node.inputs) > 1:
        return results * _summed(node, shape)
    return 0


def _summed(node: ir.Node, shape: ShapeOf) -> int:
    """How many products an Einsum adds up for each result."""
    operands, arrow, kept = attribute(node, "equation").replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    for labels, value in zip(operands.split(","), node.inputs, strict=True):
        front, _, back = labels.partition("...")
        lengths.update(zip(front, shape(value), strict=False))
        lengths.update(zip(back[::-1], shape(value)[::-1], strict=False))
    return math.prod(
        length
        for label, length in lengths.items()
        if (label not in kept if arrow else operands.count(label) > 1)
    )
