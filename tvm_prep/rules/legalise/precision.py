"""Arithmetic on 16-bit floats, done in float32 as ONNX Runtime does it on a CPU."""

import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.nodes import made_by, required, subgraphs
from tvm_prep.ops.support import OPERATORS
from tvm_prep.rules.rule import Replacement, node_rule

# These take a type from an operand or an attribute, or do not read the elements at all.
_KEEP_THEIR_TYPES = frozenset(
    {
        "BitCast",
        "Cast",
        "CastLike",
        "DequantizeLinear",
        "EyeLike",
        "Identity",
        "QuantizeLinear",
        "Shape",
        "Size",
    }
)
_OURS = "tvm_prep.narrowed"


@node_rule(*(OPERATORS - _KEEP_THEIR_TYPES))
def compute_in_float32(node: ir.Node, build: Builder) -> Replacement:
    """TVM also accumulates in float16, which overflows or stalls. The interface stays float16."""
    if not any(map(_is_half, node.inputs)) or list(subgraphs(node)):
        return None

    def widened(value: ir.Value) -> ir.Value:
        cast = made_by(value, "Cast")
        if cast is not None and cast.meta.get(_OURS):
            return required(cast, 0)
        return build.op("Cast", value, to=ir.DataType.FLOAT)

    def narrowed(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        narrow = build.op("Cast", value, to=dtype)
        # ONNX Runtime skips no rounding to bfloat16, and one is more than the tolerance.
        if dtype == ir.DataType.FLOAT16 and (cast := narrow.producer()):
            cast.meta[_OURS] = True  # The model's own casts round on purpose; ours need not.
        return narrow

    results = build.copy(*(widened(v) if v and _is_half(v) else v for v in node.inputs))
    pairs = zip(results, node.outputs, strict=True)
    return [narrowed(new, old.dtype) if _is_half(old) else new for new, old in pairs]


def _is_half(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
