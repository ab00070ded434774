"""Elementwise operators whose corner cases TVM leaves undefined."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, tirx

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.vector_math import maximum, minimum
from tvm_prep.cpu.tir_sizes import Expr, size_of
from tvm_prep.graph.nodes import attribute, describe, dtype_of
from tvm_prep.to_relax.conversions.shaping import scalar
from tvm_prep.to_relax.conversions.table import converts
from tvm_prep.to_relax.emitter import Emitter, RelaxExpr

# By the bytes of a float: the terms of log(1 + x) that reach its last bit, up to the limit.
_SERIES_TERMS, _LARGEST_FOR_SERIES = {2: 3, 4: 6, 8: 13}, 1 / 16


def _elementwise(
    code: Emitter, node: ir.Node, formula: Callable[..., Expr], *operands: RelaxExpr
) -> RelaxExpr:
    """`formula` of the elements of `operands`, which by default are all the node's."""

    def read(source: Any, index: Sequence[Expr]) -> Expr:
        axes = zip(index[len(index) - len(source.shape) :], source.shape, strict=True)
        return source(*(0 if size_of(size) == 1 else at for at, size in axes))

    def element(index: Sequence[Expr], *sources: Any) -> Expr:
        return formula(*(read(source, index) for source in sources))

    operands = operands or tuple(code.operand(node, index) for index in range(len(node.inputs)))
    return code.compute(node.op_type.lower(), code.shape(node.outputs[0]), element, *operands)


def _number(value: float, node: ir.Node) -> Expr:
    return tirx.const(value, str(dtype_of(node.outputs[0])))


def _kind(node: ir.Node) -> str:
    dtype = dtype_of(node.outputs[0])
    assert dtype is not None
    return dtype.kind


@converts("BitCast")
def _bit_cast(code: Emitter, node: ir.Node) -> RelaxExpr:
    target = str(dtype_of(node.outputs[0]))

    def formula(x: Expr) -> Expr:
        x = x.astype("uint8") if x.ty.dtype == "bool" else x
        return x.astype(target) if target == "bool" else tirx.reinterpret(target, x)

    return _elementwise(code, node, formula)


@converts("BitShift")
def _bit_shift(code: Emitter, node: ir.Node) -> RelaxExpr:
    """LLVM makes anything of a shift by a negative amount, or by the width or more."""
    dtype = node.outputs[0].dtype
    assert dtype is not None
    zero, last = _number(0, node), _number(dtype.bitwidth - 1, node)
    left = attribute(node, "direction") == "LEFT"

    def formula(x: Expr, amount: Expr) -> Expr:
        fits = tirx.And(amount >= zero, amount <= last)
        amount = tirx.Select(fits, amount, last)
        shifted = x << amount if left else x >> amount
        return shifted if dtype.is_signed() and not left else tirx.Select(fits, shifted, zero)

    return _elementwise(code, node, formula)


@converts("Div", "Mod")
def _divide(code: Emitter, node: ir.Node) -> RelaxExpr:
    """A CPU traps when it divides an integer by 0, or the lowest one by -1."""
    zero, one, kind = _number(0, node), _number(1, node), _kind(node)
    if kind != "f":
        _require_no_zero(code, node)

    def formula(a: Expr, b: Expr) -> Expr:
        safe = tirx.Select(tirx.Or(b > zero, b < zero - one) if kind == "i" else b > zero, b, one)
        if node.op_type == "Div":
            return tirx.Select(tirx.EQ(safe, b), tirx.truncdiv(a, safe), zero - a)
        rest = tirx.Mod(a, b) if kind == "f" else tirx.truncmod(a, safe)
        if attribute(node, "fmod", 0) or kind == "u":
            return rest
        opposed = tirx.Or(tirx.And(rest < zero, b > zero), tirx.And(rest > zero, b < zero))
        rest = tirx.Select(opposed, rest + b, rest)
        return tirx.copysign(rest, b) if kind == "f" else rest

    return _elementwise(code, node, formula)


def _require_no_zero(code: Emitter, node: ir.Node) -> None:
    divisors = code.view(code.operand(node, 1))

    def none_is_zero(kernel: Kernel) -> Expr:
        found = kernel.variables(0)
        with kernel.grid(divisors.shape) as index:
            is_zero = tirx.EQ(kernel.load(divisors, index), _number(0, node))
            found[0] = found[0] + is_zero.astype("int64")
        return found[0] < 1

    code.require(none_is_zero, f"{describe(node)} divides an integer by zero")


@converts("Min", "Max")
def _extreme(code: Emitter, node: ir.Node) -> RelaxExpr:
    """A NaN in any operand is the result. The importer would also copy them all into one tensor."""
    pick = minimum if node.op_type == "Min" else maximum

    def formula(a: Expr, b: Expr) -> Expr:
        return tirx.Select(tirx.isnan(b), b, pick(a, b)) if _kind(node) == "f" else pick(a, b)

    first, *others = (code.operand(node, index) for index in range(len(node.inputs)))
    for other in others:
        first = _elementwise(code, node, formula, first, other)
    return first


@converts("Clip")
def _clip(code: Emitter, node: ir.Node) -> RelaxExpr:
    """A NaN in the data stays, and a bound that is NaN has no effect."""
    result, dtype = code.operand(node, 0), np.dtype(dtype_of(node.outputs[0]))
    for index, pick, end in ((1, maximum, "min"), (2, minimum, "max")):
        if (bound := code.operand(node, index)) is not None:
            result = _elementwise(code, node, pick, result, scalar(code, bound))
        elif dtype.kind == "f":  # The default bounds are finite.
            result = _elementwise(
                code, node, pick, result, relax.const(getattr(np.finfo(dtype), end), str(dtype))
            )
    return result


@converts("Softplus", "Mish")
def _softplus(code: Emitter, node: ir.Node) -> RelaxExpr:
    """`max(x, 0) + log(1 + exp(-|x|))`, with a series where the 1 would swallow the power."""
    x, zero, one = code.operand(node, 0), _number(0, node), _number(1, node)
    terms = _SERIES_TERMS[np.dtype(dtype_of(node.outputs[0])).itemsize]

    def formula(x: Expr, power: Expr) -> Expr:
        series = _number(1 / terms, node)
        for term in range(terms - 1, 0, -1):
            series = _number(1 / term, node) - series * power
        small = power < _number(_LARGEST_FOR_SERIES, node)
        return maximum(x, zero) + tirx.Select(small, series * power, tirx.log(one + power))

    powers = _elementwise(code, node, lambda x: tirx.exp(-tirx.abs(x)), x)
    softplus = _elementwise(code, node, formula, x, powers)
    return softplus if node.op_type == "Softplus" else relax.op.multiply(x, relax.op.tanh(softplus))
