"""The multiply-add at the heart of a contraction, for each number format.

Narrow numbers are packed along the summed axis into 32-bit words, so that one register tile
serves every format.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_prep.cpu.expressions import cast, lanes_of, select, vector_type, widen
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.elementwise import with_innermost
from tvm_prep.cpu.kernels.nest import loop_nest
from tvm_prep.cpu.kernels.task import KernelTask
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.ops.sizes.size import ceil_div


@dataclass(frozen=True)
class Product:
    """One step of a sum of products, in one number format.

    `add(kernel, total, weights, data)` returns the new total. `weights` has a 32-bit word for each
    lane of it, and `data` is one word that all the lanes share.
    """

    add: Callable[[Kernel, Expr, Expr, Expr], Expr]
    total: str = "float32"
    element: str | None = None  # what is packed into words, if anything is
    spare_registers: int = 0
    unrolled: int = 1  # steps in one pass of the loop, where its own instructions would show
    full_vectors: bool = False  # the instruction has no narrower form

    @property
    def group(self) -> int:
        return 1 if self.element is None else 4 // np.dtype(self.element).itemsize


FLOAT32 = Product(lambda _, total, weights, data: weights * data + total)


def is_whole(weights: np.ndarray) -> bool:
    """Such weights may be the levels of a quantised model, whose sums must be exact."""
    return not any(np.any(part != np.rint(part)) for part in (weights.flat[:64], weights))


def for_levels(machine: Machine, weights: np.ndarray) -> Product:
    """Exact products of unsigned bytes with weights that fit 16 bits."""
    bits, fit_bytes = 32 * machine.lanes, weights.min() >= -128 and weights.max() <= 127
    if machine.byte_dot and fit_bytes:

        def dot(_: Kernel, total: Expr, weights: Expr, data: Expr) -> Expr:
            factors = _as("int8", widen(data, machine.lanes)), _as("int8", weights)
            return _intrinsic("int32", f"llvm.x86.avx512.vpdpbusd.{bits}", total, *factors)

        return Product(dot, "int32", "uint8", full_vectors=True)
    if machine.pair_dot:
        # Not the instruction for bytes, whose sums of pairs saturate.
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]

        def pairs(_: Kernel, total: Expr, weights: Expr, data: Expr) -> Expr:
            factors = _as("int16", widen(data, machine.lanes)), _as("int16", weights)
            return total + _intrinsic("int32", f"llvm.x86.{name}", *factors)

        return Product(pairs, "int32", "int16", spare_registers=1, unrolled=2, full_vectors=True)
    return Product(FLOAT32.add, "int32", "int32")


def for_floats(machine: Machine, weights: View) -> Product:
    """bfloat16 where it was asked for and the weights are constant, and are not exact levels."""
    array = weights.numpy()
    if not machine.bfloat16 or array is None or is_whole(array):
        return FLOAT32
    if machine.bfloat16_dot:
        return Product(_bfloat16_dot, element="uint16", full_vectors=True)

    def halves(kernel: Kernel, total: Expr, weights: Expr, data: Expr) -> Expr:
        for half in (lambda word: word << 16, lambda word: word & tirx.const(-65536, "int32")):
            total = kernel.let(_as("float32", half(weights))) * _as("float32", half(data)) + total
        return total

    return Product(halves, element="uint16", spare_registers=4)


# TVM widens every bfloat16 that it sees, so the instruction gets integers, through LLVM's own text.
_BFLOAT16_DOT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @tvm_prep_dot(<16 x float> %total, <16 x i32> %a, <16 x i32> %b) alwaysinline
    "min-legal-vector-width"="512" "target-features"="+avx512f,+avx512bw,+avx512bf16" {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %total, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %sum
}
"""


def _bfloat16_dot(kernel: Kernel, total: Expr, weights: Expr, data: Expr) -> Expr:
    kernel.llvm = _BFLOAT16_DOT
    return tirx.call_pure_extern("float32x16", "tvm_prep_dot", total, weights, widen(data, 16))


def _as(dtype: str, words: Expr) -> Expr:
    bits = words.ty.dtype.bits * lanes_of(words)
    return tirx.reinterpret(vector_type(dtype, bits // (8 * np.dtype(dtype).itemsize)), words)


def _intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    lanes = operands[0].ty.dtype.bits * lanes_of(operands[0]) // 32
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), name, *operands)


def packed_weights(product: Product, weights: np.ndarray) -> View:
    """`[..., k, n]` as words along `k`."""
    if product.total == "float32":
        bits = np.ascontiguousarray(weights).view(np.uint32)
        weights = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    columns = np.moveaxis(weights, -2, -1).astype(product.element or "")
    filled = np.pad(
        columns, [(0, 0)] * (columns.ndim - 1) + [(0, -columns.shape[-1] % product.group)]
    )
    return View.constant(np.ascontiguousarray(filled).view(np.int32)).move(-1, -2)


def packed_data(task: KernelTask, product: Product, data: View, depth: int) -> View:
    """`[..., depth]` as words along the last axis. The depth is the weights', which is a number."""
    data = with_innermost(task, data, data.rank - 1)
    packed = dense_view([*data.shape[:-1], ceil_div(depth, product.group)], "int32")
    return task.ahead(
        "narrow", packed, _narrowing(packed, data, depth, product, task.machine.lanes)
    )


@loop_nest
def _narrowing(
    kernel: Kernel, packed: View, data: View, depth: int, product: Product, lanes: int
) -> None:
    group, element, outer = product.group, str(product.element), data.shape[:-1]
    whole, left = divmod(depth, group)

    def narrowed(index: list[Expr], lanes: int) -> Expr:
        value = kernel.let(kernel.load(data, index, lanes))
        if product.total != "float32":
            return cast(value, element)
        # To the nearest, with ties to even. Adding would turn some NaN into infinity.
        bits, shift = _as("uint32", value), tirx.const(16, "uint32")
        nearest = bits + tirx.const(0x7FFF, "uint32") + ((bits >> shift) & tirx.const(1, "uint32"))
        return cast(
            select(tirx.isnan(value), tirx.const(0x7FC00000, "uint32"), nearest) >> shift, element
        )

    for (*index, word), width in kernel.sweep([*outer, whole], lanes, 4) if whole else ():
        words = _as("int32", narrowed([*index, word * group], width * group))
        kernel.store(packed, [*index, word], words, width)
    if left:
        with kernel.grid(outer) as index:
            parts = (
                cast(narrowed([*index, as_expr(whole * group + i)], 1), "int32")
                for i in range(left)
            )
            word = sum(part << (32 // group * i) for i, part in enumerate(parts))
            kernel.store(packed, [*index, whole], word)
