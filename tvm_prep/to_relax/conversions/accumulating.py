"""Operators that carry a value through a loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import te, tirx

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.layout import dense_view
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.graph.nodes import attribute, constant, dtype_of, operand
from tvm_prep.to_relax.conversions.table import converts
from tvm_prep.to_relax.emitter import Emitter, RelaxExpr


@converts("CumProd")
def _cumulative_product(code: Emitter, node: ir.Node) -> RelaxExpr:
    source, dtype = code.view(code.operand(node, 0)), str(dtype_of(node.outputs[0]))
    shape = list(source.shape)
    axis = np.asarray(constant(node.inputs[1])).item() % len(shape)
    kernel = Kernel("cumprod", dense_view(shape, dtype, range(len(shape))))
    with kernel.grid(shape[:axis] + shape[axis + 1 :]) as others:
        product = kernel.variables(tirx.const(1, dtype))
        with kernel.loop(shape[axis]) as step:
            at = as_expr(shape[axis]) - 1 - step if attribute(node, "reverse", 0) else step
            index = [*others[:axis], at, *others[axis:]]
            if attribute(node, "exclusive", 0):
                kernel.store(kernel.output, index, product[0])
            product[0] = product[0] * kernel.load(source, index)
            if not attribute(node, "exclusive", 0):
                kernel.store(kernel.output, index, product[0])
    return code.launch(kernel)


@converts("Det")
def _determinant(code: Emitter, node: ir.Node) -> RelaxExpr:
    """Gaussian elimination with row pivoting, in float64. One more row holds the product."""
    source = code.view(code.operand(node, 0))
    *batch, size, _ = source.shape
    work = dense_view([*batch, size + 1, size + 1], "float64", range(len(source.shape)))
    kernel, end = Kernel("eliminate", work), as_expr(size)
    with kernel.grid(batch) as matrix:

        def get(row: Expr, column: Expr) -> Expr:
            return kernel.load(work, [*matrix, row, column])

        def put(row: Expr, column: Expr, value: Expr) -> None:
            kernel.store(work, [*matrix, row, column], value)

        with kernel.grid([size, size]) as (row, column):
            put(row, column, kernel.load(source, [*matrix, row, column]).astype("float64"))
        product = kernel.variables(tirx.const(1, "float64"))
        with kernel.loop(size) as step:
            best = kernel.variables(step)
            with kernel.loop(end - step, step) as row:
                larger = tirx.abs(get(row, step)) > tirx.abs(get(best[0], step))
                best[0] = tirx.Select(larger, row, best[0])
            with kernel.loop(size) as column:
                held = kernel.variables(get(step, column))
                put(step, column, get(best[0], column))
                put(best[0], column, held[0])
            pivot = kernel.variables(get(step, step))
            product[0] = product[0] * tirx.Select(best[0] > step, -pivot[0], pivot[0])
            with kernel.when(tirx.abs(pivot[0]) > 0), kernel.loop(end - step - 1, step + 1) as row:
                factor = kernel.variables(get(row, step) / pivot[0])
                with kernel.loop(end - step, step) as column:
                    put(row, column, get(row, column) - factor[0] * get(step, column))
        put(end, end, product[0])

    def element(index: Sequence[Expr], work: Any) -> Expr:
        corner = work.shape[-1] - 1
        return work(*index, corner, corner).astype(str(dtype_of(node.outputs[0])))

    return code.compute("determinant", code.shape(node.outputs[0]), element, code.launch(kernel))


@converts("ReduceMax", "ReduceMin")
def _extreme(code: Emitter, node: ir.Node) -> RelaxExpr:
    """TVM starts from the largest finite number, which then beats an infinity."""
    source = code.operand(node, 0)
    rank, given = source.ty.ndim, constant(operand(node, 1))
    axes = set() if given is None else {int(axis) % rank for axis in given.flat}
    if not axes and (not rank or attribute(node, "noop_with_empty_axes", 0)):
        return source
    axes = axes or set(range(rank))
    pick, start = (tirx.max, -np.inf) if node.op_type == "ReduceMax" else (tirx.min, np.inf)
    reducer = te.comm_reducer(lambda a, b: pick(a, b), lambda dtype: tirx.const(start, dtype))

    def element(index: Sequence[Expr], source: Any) -> Expr:
        loops = {axis: te.reduce_axis((0, source.shape[axis])) for axis in sorted(axes)}
        kept = range(rank) if len(index) == rank else [a for a in range(rank) if a not in axes]
        places = dict(zip(kept, index, strict=True)) | loops
        return reducer(source(*(places[a] for a in range(rank))), axis=list(loops.values()))

    return code.compute("extreme", code.shape(node.outputs[0]), element, source)
