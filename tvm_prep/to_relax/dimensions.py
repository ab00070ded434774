"""The TVM variables of a model's sizes."""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from tvm import tirx

from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.ops.sizes.algebra import place_read
from tvm_prep.ops.sizes.size import Size, Symbol


class Dimensions:
    """`variables` holds TVM variables to use for the symbols of their names."""

    def __init__(self, variables: Mapping[str, Expr]) -> None:
        self._variables = dict(variables)

    def variable(self, symbol: Symbol) -> Expr:
        return self._variables.setdefault(symbol.name, tirx.Var(symbol.name, "int64"))

    def expr(self, size: Size) -> Expr:
        return as_expr(size, self.variable)

    def in_kernel(
        self, size: Size, read: Callable[[ir.Value, int], Expr], let: Callable[[Expr], Expr]
    ) -> Expr:
        """Only a kernel can `read` a tensor's element. It names shared parts with `let`."""

        def leaf(symbol: Symbol) -> Expr:
            return (
                let(read(*place_read(symbol))) if symbol.kind == "read" else self.variable(symbol)
            )

        return as_expr(size, leaf, let)
