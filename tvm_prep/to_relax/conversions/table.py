"""The table of the nodes that we convert. An operator's record says when one applies."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tvm_prep.to_relax.emitter import Emitter, RelaxExpr

# Returns the node's output, or a sequence with one entry for each output.
Conversion = Callable[[Emitter, ir.Node], RelaxExpr | Sequence[RelaxExpr]]
CONVERSIONS: dict[str, Conversion] = {}


def converts(*op_types: str) -> Callable[[Conversion], Conversion]:
    def register(conversion: Conversion) -> Conversion:
        CONVERSIONS.update(dict.fromkeys(op_types, conversion))
        return conversion

    return register
