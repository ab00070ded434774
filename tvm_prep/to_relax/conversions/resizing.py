"""Resize by whole factors, which is the one form that the rules leave."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import tirx

from tvm_prep.cpu.kernels.vector_math import real
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.graph.nodes import attribute, constant
from tvm_prep.to_relax.conversions.table import converts
from tvm_prep.to_relax.emitter import Emitter, RelaxExpr


@converts("Resize")
def _resize(code: Emitter, node: ir.Node) -> RelaxExpr:
    factors = [int(scale) for scale in np.asarray(constant(node.inputs[2]))]
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")

    def nearest(index: Sequence[Expr], source: Any) -> Expr:
        return source(*(at // factor for at, factor in zip(index, factors, strict=True)))

    def linear(index: Sequence[Expr], source: Any, taken: tuple[Expr, ...] = ()) -> Expr:
        if (axis := len(taken)) == len(index):
            return source(*taken)
        if factors[axis] == 1:
            return linear(index, source, (*taken, index[axis]))
        last = source.shape[axis] - 1
        position = _position(index[axis], factors[axis], last, coordinates)
        low = tirx.min(position.astype("int64"), last)
        share = position - low.astype("float32")
        near, far = (linear(index, source, (*taken, at)) for at in (low, tirx.min(low + 1, last)))
        return near * (real(1) - share) + far * share

    element = nearest if attribute(node, "mode", "nearest") == "nearest" else linear
    return code.compute("resize", code.shape(node.outputs[0]), element, code.operand(node, 0))


def _position(output: Expr, factor: int, last: Expr, coordinates: str) -> Expr:
    """Where an output element lies in the input, between 0 and `last`."""
    at, end = output.astype("float32"), last.astype("float32")
    if coordinates == "align_corners":
        return at * end / ((last + as_expr(1)) * factor - 1).astype("float32")
    if coordinates == "asymmetric":
        return tirx.min(at / real(factor), end)
    return tirx.min(tirx.max((at + real(0.5)) / real(factor) - real(0.5), real(0)), end)
