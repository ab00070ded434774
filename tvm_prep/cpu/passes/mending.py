"""Replacing the calls of Relax operators whose own loops are wrong on some inputs.

TVM starts a sum inside its loop, so an axis that is empty at run time leaves the result unwritten.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from tvm_prep.cpu.tir_sizes import Expr, as_expr, bounds_in, size_of
from tvm_prep.ops.sizes.size import limits, product

# From a builder and a call, to what replaces the call. None leaves it.
Mend = Callable[[Any, Any], Any]

_EMPTY_AXES_MENDED = "tvm_prep.empty_axes_mended"


def mended(mod: tvm.IRModule, mends_for: Callable[[Any], Mapping[str, Mend]]) -> tvm.IRModule:
    """`mends_for` takes the module's builder, and gives the mends by their operators' names."""
    mender = _Mender(mod)
    mender.mends = {f"relax.{name}": mend for name, mend in mends_for(mender.builder_).items()}
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            mender.builder_.update_func(name, mender.visit_expr(function))
    return mender.builder_.get()


@relax.expr_functor.mutator
class _Mender(relax.PyExprMutator):
    mends: Mapping[str, Mend]

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        mend = self.mends.get(call.op.name) if isinstance(call.op, tvm.ir.Op) else None
        if mend is None or not all(_has_shape(argument) for argument in call.args[:1]):
            return call
        replacement = mend(self.builder_, self.builder_.normalize(call))
        return call if replacement is None else replacement


def _has_shape(tensor: Any) -> bool:
    return isinstance(getattr(tensor.ty, "shape", None), relax.ShapeExpr)


def dtype_of_tensor(tensor: Any) -> str:
    return str(tensor.ty.dtype.dtype)


def reduced_axes(call: Any) -> list[int]:
    rank, axes = call.args[0].ty.ndim, call.attrs.axis
    return list(range(rank)) if axes is None else sorted({int(axis) % rank for axis in axes})


def with_empty_axes_mended(mod: tvm.IRModule) -> tvm.IRModule:
    """The module, in which a reduction or product over nothing gives its starting value."""
    if mod.attrs and _EMPTY_AXES_MENDED in mod.attrs:
        return mod
    bounds = bounds_in(mod)

    def mend(summed: Callable[[Any], Sequence[Expr]], start: Callable[[str], Expr]) -> Mend:
        def replace(builder: Any, call: Any) -> Any:
            extents = [size_of(extent, bounds) for extent in summed(call)]
            if all(limits(extent)[0] > 0 for extent in extents) or not _has_shape(call):
                return None

            if product(extents) == 0:  # TVM's mean would divide by it while it compiles.
                filling = start(dtype_of_tensor(call))
                return builder.call_te(
                    lambda shape: te.compute(shape, lambda *_: filling), list(call.ty.shape)
                )

            def chosen(result: Any, count: Expr) -> Any:
                value = start(dtype_of_tensor(call))
                return te.compute(
                    result.shape, lambda *i: tirx.Select(count > 0, result(*i), value)
                )

            count = as_expr(product(extents))
            return builder.call_te(chosen, builder.emit(call), count, primfunc_name_hint="or_empty")

        return replace

    def zero(dtype: str) -> Expr:
        return tirx.const(0, dtype)

    def along_axes(call: Any) -> list[Expr]:
        return [call.args[0].ty.shape[axis] for axis in reduced_axes(call)]

    mends = {
        # ONNX Runtime's mean of nothing is 0 too.
        **dict.fromkeys(("sum", "mean", "variance"), mend(along_axes, zero)),
        "prod": mend(along_axes, lambda dtype: tirx.const(1, dtype)),
        "max": mend(along_axes, lambda dtype: _end_of_range(dtype, highest=False)),
        "min": mend(along_axes, lambda dtype: _end_of_range(dtype, highest=True)),
        "matmul": mend(lambda call: list(call.args[0].ty.shape)[-1:], zero),
        **dict.fromkeys(
            (f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")),
            mend(
                lambda call: [call.args[0].ty.shape[str(call.attrs.data_layout).index("C")]], zero
            ),
        ),
    }
    return mended(mod, lambda _: mends).with_attr(_EMPTY_AXES_MENDED, True)


def _end_of_range(dtype: str, highest: bool) -> Expr:
    if "float" in dtype:
        return tirx.const(np.inf if highest else -np.inf, dtype)
    return tirx.max_value(dtype) if highest else tirx.min_value(dtype)
