"""Making the Relax operators that the importer uses treat NaN and infinity as ONNX does.

TVM's maximum drops a NaN in its first operand, its reductions start from the largest finite number,
and to its `!=` NaN is not different from anything.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, te, tirx

from tvm_prep.cpu.emit.portable import CompositeCalls
from tvm_prep.cpu.expressions import is_set
from tvm_prep.cpu.kernels.reduction import extreme
from tvm_prep.cpu.kernels.vector_math import maximum, minimum
from tvm_prep.cpu.passes.mending import Mend, dtype_of_tensor, mended, reduced_axes
from tvm_prep.cpu.tir_sizes import Expr


def with_special_values_mended(mod: tvm.IRModule) -> tvm.IRModule:
    def mends(builder: Any) -> dict[str, Mend]:
        composites = CompositeCalls(builder)
        return {
            "nn.relu": _for_floats("relu", lambda x, _: maximum(x, _like(0, x))),
            "clip": _for_floats("clip", _clip),
            "sign": _for_floats("sign", _sign),
            "astype": _to_boolean,
            "max": lambda builder, call: _extreme(builder, call, composites, largest=True),
            "min": lambda builder, call: _extreme(builder, call, composites, largest=False),
        }

    return mended(mod, mends)


def _like(number: float, x: Expr) -> Expr:
    return tirx.const(number, str(x.ty.dtype))


def _is_float(call: Any) -> bool:
    return dtype_of_tensor(call.args[0]).startswith("float")


def _for_floats(name: str, formula: Callable[[Expr, Any], Expr]) -> Mend:
    """`formula` takes an element and the call."""

    def mend(builder: Any, call: Any) -> Any:
        def loops(x: Any) -> Any:
            return te.compute(x.shape, lambda *index: formula(x(*index), call), name=name)

        return (
            builder.call_te(loops, call.args[0], primfunc_name_hint=name)
            if _is_float(call)
            else None
        )

    return mend


def _clip(x: Expr, call: Any) -> Expr:
    low, high = (_like(bound.value, x) for bound in call.args[1:])
    return minimum(maximum(x, low), high)


def _sign(x: Expr, _call: Any) -> Expr:
    zero = _like(0, x)
    return tirx.Select(x > zero, _like(1, x), tirx.Select(x < zero, _like(-1, x), x))


def _to_boolean(builder: Any, call: Any) -> Any:
    if dtype_of_tensor(call) != "bool":
        return None
    return _for_floats("is_set", lambda x, _: is_set(x))(builder, call)


def _extreme(builder: Any, call: Any, composites: CompositeCalls, largest: bool) -> Any:
    source, axes = call.args[0], reduced_axes(call)
    if not _is_float(call):
        return None
    if not axes:
        return source
    dtype = dtype_of_tensor(source)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(source.ty.shape)]
    kept = composites.call(
        extreme, [source], [(shape, dtype)], axes=axes, largest=largest, dtype=dtype
    )
    return kept if call.attrs.keepdims else relax.op.squeeze(builder.emit(kept), axes)
