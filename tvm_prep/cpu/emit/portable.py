"""The Relax function of a composite, whose body any TVM pipeline can compile."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import relax, tirx

from tvm_prep.cpu.emit.bindings import emit_plan
from tvm_prep.cpu.emit.calling import tensor_type
from tvm_prep.cpu.kernels.composite import Composite
from tvm_prep.cpu.passes.composites import anchor_of, with_tag
from tvm_prep.cpu.passes.fusion import fuse
from tvm_prep.cpu.passes.graph import Graph, Tensor
from tvm_prep.cpu.passes.planning import make_plan
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import size_of

# A shape and a dtype. A negative extent -n stands for the nth size that is given at run time.
Signature = tuple[tuple[int, ...], str]

_NO_VECTORS = Machine(lanes=1, registers=16, cache_bytes=1 << 18)


def composite_function(
    composite: Composite,
    attributes: Mapping[str, object],
    operands: Sequence[Signature],
    results: Sequence[Signature],
    builder: Any,
) -> Any:
    """It takes the run-time sizes as a shape, if there are any, and then the operands."""
    count = -min((extent for shape, _ in (*operands, *results) for extent in shape), default=0)
    variables = [tirx.Var(f"extent_{number}", "int64") for number in range(count)]
    inputs, outputs = (
        [
            Tensor(tuple(size_of(variables[~n]) if n < 0 else n for n in shape), dtype)
            for shape, dtype in side
        ]
        for side in (operands, results)
    )
    graph = Graph()
    graph.external = {t: relax.Var("operand", tensor_type(t.shape, t.dtype)) for t in inputs}
    graph.results = {relax.Var("result", tensor_type(t.shape, t.dtype)): t for t in outputs}
    graph.add(anchor_of(composite, attributes, inputs, outputs))
    bindings, _ = emit_plan(make_plan(graph, fuse(graph), _NO_VECTORS), builder)
    returned = list(graph.results)
    result = relax.Tuple(returned) if len(returned) > 1 else returned[0]
    kind = relax.TupleType([each.ty for each in returned]) if len(returned) > 1 else result.ty
    body = builder.normalize(relax.SeqExpr([relax.DataflowBlock(bindings)], result))
    sizes = [relax.Var("sizes", relax.ShapeType(variables))] if variables else []
    function = relax.Function([*sizes, *graph.external.values()], body, kind)
    return with_tag(function, composite, attributes)
