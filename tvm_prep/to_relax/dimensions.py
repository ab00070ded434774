"""Symbolic sizes as TVM expressions."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.ops.sizes.algebra import Algebra, Definition, Dim, plain

_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "floordiv": lambda a, b: tirx.floordiv(a, tirx.max(b, as_expr(1))),
    "min": tirx.min,
    "max": tirx.max,
    "choose": lambda test, a, b: tirx.Select(test < 0, a, b),
}


class Dimensions:
    """`variables` holds TVM variables to use for the symbols of their names."""

    def __init__(self, algebra: Algebra, variables: Mapping[str, Any]) -> None:
        self._algebra = algebra
        self._variables = dict(variables)

    def variable(self, symbol: Dim) -> Expr:
        return self._variables.setdefault(str(symbol), tirx.Var(str(symbol), "int64"))

    def expr(
        self,
        dim: Dim,
        read: Callable[..., Expr] | None = None,
        let: Callable[[Expr], Expr] = lambda expr: expr,
    ) -> Expr:
        """Only a kernel can `read` a tensor's element. It names shared parts with `let`."""

        @functools.cache
        def symbol(name: Dim) -> Expr:
            definition: Definition | None = self._algebra.definitions.get(name)
            if definition is None or definition.kind == "size":
                return self.variable(name)
            if definition.kind == "read":
                assert read is not None
                return let(read(*definition.operands))
            return let(_OPERATIONS[definition.kind](*map(polynomial, definition.operands)))

        def polynomial(value: Dim) -> Expr:
            if isinstance(value := plain(value), int):
                return as_expr(value)
            if value.is_Symbol:
                return symbol(value)
            if value.is_Pow:
                return functools.reduce(operator.mul, [polynomial(value.base)] * value.exp)
            combine = operator.add if value.is_Add else operator.mul
            return functools.reduce(combine, map(polynomial, value.args[::-1]))

        return polynomial(dim)
