"""The run-time checks ahead of a node. TVM's loops trust their sizes and their indices."""

import functools
import operator
from collections.abc import Sequence

import onnx_ir as ir
from tvm import tirx

from tvm_prep.cpu.expressions import pick
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.index_check import index_check
from tvm_prep.cpu.layout import dense_view
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.graph.limits import MOST_ELEMENTS
from tvm_prep.graph.nodes import describe
from tvm_prep.ops.indices import indexed_lengths, varying_indices
from tvm_prep.ops.sizes.facts import Sizes
from tvm_prep.to_relax.emitter import Emitter


def has_checks(node: ir.Node, sizes: Sizes) -> bool:
    return node in sizes.conditions or node in sizes.growing or varying_indices(node) is not None


def check_before(code: Emitter, node: ir.Node) -> None:
    conditions, shapes = code.sizes.conditions.get(node, {}), code.sizes.growing.get(node, [])
    if conditions or shapes:
        kernel = Kernel("check", dense_view([1], "int64"))
        for slack, failure in conditions.items():
            holds = code.size_in_kernel(kernel, slack) >= 0
            kernel.require(holds, f"At {describe(node)}, {failure}", ValueError)
        for shape in shapes:
            # In floats, since the product of the sizes is what may overflow.
            extents = (
                tirx.max(extent, as_expr(1)).astype("float64") for extent in code.exprs(shape)
            )
            fits = functools.reduce(operator.mul, extents) <= tirx.const(MOST_ELEMENTS, "float64")
            failure = f"The result of {describe(node)} would have over {MOST_ELEMENTS:,} elements"
            kernel.require(fits, failure, ValueError)
        code.run_check(kernel)
    if (indices := varying_indices(node)) is not None:
        _check_indices(code, node, indices)


def _check_indices(code: Emitter, node: ir.Node, indices: ir.Value) -> None:
    lengths = indexed_lengths(node, code.sizes)
    if not lengths:
        return

    def element(index: Sequence[Expr], lengths: Sequence[Expr]) -> Expr:
        return pick(index[0], lengths) if index else lengths[0]

    shape = [as_expr(len(lengths))] if len(lengths) > 1 else []
    entries = (
        f", which has {lengths[0]} entries" if not shape and isinstance(lengths[0], int) else ""
    )
    (zero,) = code.composite(
        index_check,
        [code.tensor(indices), code.compute("lengths", shape, element, code.exprs(lengths))],
        [([1], "int64")],
        message=f"An index of {node.op_type} lies outside its data{entries}",
    )
    code.name_sizes(zero, tirx.Var("checked", "int64"))
