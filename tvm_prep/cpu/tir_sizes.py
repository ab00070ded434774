"""Extents and strides, which are whole numbers or products of run-time symbols."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

Expr: TypeAlias = Any  # A TIR expression. TVM ships no type information.

_ASSUMED_EXTENT = 64


@dataclass(frozen=True, order=True)
class _Factor:
    text: str
    identity: int
    expr: Expr = field(compare=False)


@dataclass(frozen=True)
class Symbolic:
    """A product in normal form, so that equal strides compare equal."""

    coefficient: int
    factors: tuple[_Factor, ...]

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, int):
            return _product(self.coefficient * other, self.factors)
        return _product(self.coefficient * other.coefficient, self.factors + other.factors)

    def __add__(self, other: "Size") -> "Size":
        return self if other == 0 else size_of(as_expr(self) + as_expr(other))

    def __floordiv__(self, other: int) -> "Size":
        return size_of(as_expr(self) // other)

    __rmul__ = __mul__
    __radd__ = __add__


Size: TypeAlias = int | Symbolic


def _product(coefficient: int, factors: tuple[_Factor, ...]) -> Size:
    return Symbolic(coefficient, tuple(sorted(factors))) if coefficient and factors else coefficient


def size_of(expr: Expr) -> Size:
    if not isinstance(expr, tirx.IntImm | tirx.Var):
        expr = tvm.sym.Analyzer().simplify(expr)
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if isinstance(expr, tirx.Mul):
        return size_of(expr.a) * size_of(expr.b)
    return Symbolic(1, (_Factor(str(expr), tvm_ffi.structural_hash(expr), expr),))


def as_expr(size: Size | Expr) -> Expr:
    if isinstance(size, int):
        return tirx.IntImm("int64", size)
    if not isinstance(size, Symbolic):
        return size
    expr = as_expr(size.coefficient)
    for factor in size.factors:
        expr = factor.expr * expr
    return expr


def product(sizes: Any) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def estimate(size: Size) -> int:
    """A number for heuristics. Correctness must not depend on it."""
    return (
        size if isinstance(size, int) else size.coefficient * _ASSUMED_EXTENT ** len(size.factors)
    )


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    top, bottom = (Symbolic(s, ()) if isinstance(s, int) else s for s in (size, divisor))
    above, below = Counter(top.factors), Counter(bottom.factors)
    if top.coefficient % bottom.coefficient or below - above:
        return None
    return _product(top.coefficient // bottom.coefficient, tuple((above - below).elements()))
