"""Resize in any mode. Tables give the inputs that each output reads, and their weights."""

from collections.abc import Sequence
from contextlib import ExitStack

from tvm_prep.cpu.expressions import cast
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.composite import composite
from tvm_prep.cpu.kernels.nest import LoopNest, loop_nest
from tvm_prep.cpu.kernels.task import KernelTask, Writer
from tvm_prep.cpu.layout import View
from tvm_prep.ops.sizes.size import product, typical


@composite(takes_epilogue=True)
def resample(task: KernelTask, axes: Sequence[int]) -> list[LoopNest]:
    """From the data, `[output, tap]` indices for each axis, and then weights for each.

    With no weights, the one tap is copied.
    """
    data, *tables = task.inputs
    order = data.order
    writer = task.writer(order).rearranged(lambda view: view.permute(order))
    places = [order.index(axis) for axis in axes]
    lanes = 1 if order[-1] in axes or data.dtype == "bool" else task.machine.lanes
    indices, weights = tables[: len(axes)], tables[len(axes) :]
    return [_resampling(writer, data.permute(order), places, indices, weights, lanes)]


@loop_nest
def _resampling(
    kernel: Kernel,
    writer: Writer,
    data: View,
    axes: Sequence[int],
    indices: Sequence[View],
    weights: Sequence[View],
    lanes: int,
) -> None:
    work = 4 * typical(product(table.shape[1] for table in indices)) + writer.fused.cost
    for index, width in kernel.sweep(writer.output.shape, lanes, work):
        total = kernel.registers(1, width, 0, data.dtype) if weights else None
        source, factor = list(index), None
        with ExitStack() as loops:
            for number, axis in enumerate(axes):
                place = [index[axis], loops.enter_context(kernel.loop(indices[number].shape[1]))]
                source[axis] = kernel.let(kernel.load(indices[number], place))
                if weights:
                    own = cast(kernel.load(weights[number], place), data.dtype)
                    factor = kernel.let(own if factor is None else factor * own)
            value = kernel.load(data, source, width)
            if total:
                total[0] = value * factor + total[0]
        writer.write(kernel, index, width, total[0] if total else value)
