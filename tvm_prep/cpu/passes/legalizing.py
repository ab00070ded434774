"""Have TVM write loop nests for the operators that have no kernel of their own."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import relax, te, topi


def legalize(kept: Iterable[str]) -> tvm.transform.Pass:
    """A pass that turns each operator but those in `kept` into a call of a loop nest."""
    arithmetic = ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum")
    overrides = {f"relax.{name}": _on_tensors(getattr(topi, name)) for name in arithmetic}
    return relax.transform.LegalizeOps(overrides | {"relax.take": _take}, skip_ops=list(kept))


def _on_tensors(operator: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """TVM would write a scalar constant into the loop, where `x * 0` becomes 0 even for NaN."""
    return lambda builder, call: builder.call_te(operator, *call.args)


def _take(builder: Any, call: Any) -> Any:
    """TVM's own form warns that a bad index will crash. The kernel made from this one checks."""
    if call.attrs.mode != "fast" or call.attrs.axis is None:
        return call.op.get_attr("FLegalize")(builder, call)

    def take(data: Any, indices: Any) -> Any:
        start = int(call.attrs.axis) % len(data.shape)
        stop = start + len(indices.shape)
        shape = [*data.shape[:start], *indices.shape, *data.shape[start + 1 :]]
        return te.compute(shape, lambda *i: data(*i[:start], indices(*i[start:stop]), *i[stop:]))

    return builder.call_te(take, *call.args, primfunc_name_hint="gather")
