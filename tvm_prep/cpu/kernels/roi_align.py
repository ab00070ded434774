"""RoiAlign on a channels-last image, so that one position's weights serve many channels."""

import math
from dataclasses import dataclass

from tvm import tirx

from tvm_prep.cpu.expressions import select
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.vector_math import maximum, minimum, real
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.cpu.tir_sizes import Expr, Size, as_expr

_CHANNELS_AT_ONCE = 64


@dataclass(frozen=True)
class Sampling:
    bins: tuple[int, int]
    samples: int  # along each side of a bin; 0 for about one a pixel
    scale: float
    centred: bool
    largest: bool


def roi_align(image: View, boxes: View, images: View, sampling: Sampling) -> Kernel:
    """`[box, row, column, channel]`"""
    batch, *space, channels = image.shape
    count = boxes.shape[0]
    kernel = Kernel("roi_align", dense_view([count, *sampling.bins, channels], "float32", range(4)))
    with kernel.loop(count) as box:
        number = kernel.let(kernel.load(images, [box]))
        inside = tirx.And(number >= 0, number < as_expr(batch))
        kernel.require(inside, "A batch index of RoiAlign lies outside its data")
    sweep = kernel.sweep(kernel.output.shape, _CHANNELS_AT_ONCE, 200)
    for (box, *cell, channel), lanes in sweep:
        number = kernel.let(kernel.load(images, [box]))
        rows, columns = (_axis(kernel, boxes, box, i, cell[i], sampling) for i in range(2))
        total = kernel.registers(1, lanes, -math.inf if sampling.largest else 0)
        with kernel.loop(rows.count) as i:
            vertical = _neighbours(kernel, rows.position(i), space[0])
            with kernel.loop(columns.count) as j:
                for x, across in _neighbours(kernel, columns.position(j), space[1]):
                    for y, down in vertical:
                        pixel = kernel.load(image, [number, y, x, channel], lanes)
                        term = kernel.let(down * across) * pixel
                        # The standard takes the largest of the weighted neighbours.
                        total[0] = maximum(total[0], term) if sampling.largest else term + total[0]
        samples = kernel.let(rows.count * columns.count)
        result = total[0] if sampling.largest else total[0] / samples.astype("float32")
        kernel.store(
            kernel.output, [box, *cell, channel], select(samples > 0, result, real(0)), lanes
        )
    return kernel


@dataclass(frozen=True)
class _Samples:
    start: Expr
    length: Expr
    count: Expr

    def position(self, index: Expr) -> Expr:
        middle = index.astype("float32") + real(0.5)
        return self.start + middle * self.length / self.count.astype("float32")


def _axis(kernel: Kernel, boxes: View, box: Expr, axis: int, cell: Expr, how: Sampling) -> _Samples:
    shift = real(0.5 * how.centred)
    start, end = (
        kernel.let(kernel.let(kernel.load(boxes, [box, i - axis]) * real(how.scale)) - shift)
        for i in (1, 3)
    )
    size = end - start if how.centred else maximum(end - start, real(1))
    length = kernel.let(size / real(how.bins[axis]))
    # The clamp also takes care of NaN.
    automatic = select(length > 0, minimum(tirx.ceil(length), real(2**16)), real(0))
    count = kernel.let(as_expr(how.samples) if how.samples > 0 else automatic.astype("int64"))
    return _Samples(kernel.let(start + kernel.let(cell.astype("float32") * length)), length, count)


def _neighbours(kernel: Kernel, position: Expr, extent: Size) -> list[tuple[Expr, Expr]]:
    """The two pixels around a position, with their weights. Outside the image those are 0."""
    position, last = kernel.let(position), as_expr(extent) - 1
    inside = tirx.And(position >= -1, position <= as_expr(extent).astype("float32"))
    clamped = kernel.let(select(position > 0, minimum(position, last.astype("float32")), real(0)))
    low = kernel.let(clamped.astype("int64"))
    share = kernel.let(clamped - low.astype("float32"))
    return [
        (low, kernel.let(select(inside, real(1) - share, real(0)))),
        (kernel.let(tirx.min(low + 1, last)), kernel.let(select(inside, share, real(0)))),
    ]
