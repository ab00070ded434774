"""GridSample of images: linear, and zero outside. Vectors run along the channels."""

import itertools

from tvm import tirx

from tvm_prep.cpu.expressions import select
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.channelwise import channels_last
from tvm_prep.cpu.kernels.composite import composite
from tvm_prep.cpu.kernels.elementwise import with_innermost
from tvm_prep.cpu.kernels.nest import LoopNest, loop_nest
from tvm_prep.cpu.kernels.task import KernelTask, Writer
from tvm_prep.cpu.kernels.vector_math import real, rounded
from tvm_prep.cpu.layout import View
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.ops.sizes.size import Size, ceil_div, product

_WORK_PER_PIXEL, _WORK_PER_VECTOR = 60, 12


@composite(takes_epilogue=True)
def grid_sample(task: KernelTask, aligns_corners: bool) -> list[LoopNest]:
    order = channels_last(4)
    image = with_innermost(task, task.inputs[0], 1).permute(order)
    writer = task.writer(order).rearranged(lambda view: view.permute(order))
    return [_sampling(writer, image, task.inputs[1], aligns_corners, task.machine.lanes)]


def _neighbours(
    kernel: Kernel, given: Expr, extent: Size, aligns_corners: bool
) -> list[tuple[Expr, Expr, Expr]]:
    """The two pixels around a position: each one's place, whether it exists, and its weight."""
    length, shifted = as_expr(extent).astype("float32"), rounded(given + real(1))
    doubled = (
        shifted * (length - real(1)) if aligns_corners else rounded(shifted * length) - real(1)
    )
    at = kernel.let(rounded(doubled * real(0.5)))
    below = kernel.let(tirx.floor(at))
    bounded = select(below > real(-2), select(below < length, below, length), real(-2))
    first, past, found = kernel.let(bounded.astype("int64")), kernel.let(at - below), []
    for place, weight in ((first, kernel.let(real(1) - past)), (first + 1, past)):
        safe = kernel.let(tirx.max(tirx.min(place, as_expr(extent) - 1), as_expr(0)))
        found.append((safe, tirx.EQ(safe, place), weight))
    return found


@loop_nest
def _sampling(
    kernel: Kernel, writer: Writer, image: View, grid: View, aligns_corners: bool, lanes: int
) -> None:
    *pixels, channels = writer.output.shape
    has_pixels = (as_expr(image.shape[1] * image.shape[2]) > 0) | (
        as_expr(product(writer.output.shape)) < 1
    )
    kernel.require(has_pixels, "GridSample gets an empty image", ValueError)
    with kernel.grid(
        pixels, _WORK_PER_PIXEL + _WORK_PER_VECTOR * ceil_div(channels, lanes)
    ) as index:
        rows, columns = (
            _neighbours(
                kernel, kernel.load(grid, [*index, 2 - axis]), image.shape[axis], aligns_corners
            )
            for axis in (1, 2)
        )
        corners = [
            ([index[0], y, x], tirx.And(has_y, has_x), kernel.let(down * across))
            for (y, has_y, down), (x, has_x, across) in itertools.product(rows, columns)
        ]
        for (channel,), width in kernel.sweep([channels], lanes):
            total = real(0)
            for place, exists, weight in corners:
                total = (
                    select(exists, kernel.load(image, [*place, channel], width), real(0)) * weight
                    + total
                )
            writer.write(kernel, [*index, channel], width, total)
