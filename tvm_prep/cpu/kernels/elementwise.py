"""Elementwise chains, copies and concatenation."""

from collections.abc import Sequence
from functools import partial

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.nest import LoopNest, loop_nest
from tvm_prep.cpu.kernels.task import Fused, KernelTask, Writer
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.ops.sizes.size import Size, product, typical


@loop_nest
def fill(kernel: Kernel, writer: Writer, lanes: int) -> None:
    """Write every element of the writer's output."""
    order = writer.output.order
    writer = writer.rearranged(lambda view: view.permute(order)).merged(0, len(order))
    for index, width in kernel.sweep(writer.output.shape, lanes, 2 + writer.fused.cost):
        writer.write(kernel, index, width)


def leading_view(views: Sequence[View]) -> View:
    """The view that reads the most data, whose layout is the cheapest to keep."""

    def weight(view: View) -> tuple[bool, int]:
        read = product(n for n, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
        return view.storage.array is None, typical(read)

    return max(views, key=weight)


def copy_into(target: View, source: View, lanes: int) -> LoopNest:
    return fill(Writer(target, Fused.copy(source)), lanes)


def copy(task: KernelTask, view: View, order: Sequence[int]) -> View:
    """A dense copy of a view, made ahead of the kernel."""
    target = dense_view(view.shape, view.dtype, order)
    return task.ahead("copy", target, copy_into(target, view, task.machine.lanes))


def with_innermost(task: KernelTask, view: View, axis: int) -> View:
    """The view itself if it is dense along `axis`, else a copy that is."""
    if view.strides[axis] == 1 or view.shape[axis] == 1:
        return view
    return copy(task, view, [*(other for other in view.order if other != axis), axis])


def concatenate(task: KernelTask, axis: int) -> list[LoopNest]:
    order: Sequence[int] = leading_view(task.inputs).order
    if task.is_handed_over and order[-1] == len(order) - 1:
        order = range(len(order))
    writer, nests = task.writer(order), []
    start: Size = 0
    for index, part in enumerate(task.inputs):
        place = writer.rearranged(
            partial(View.slice, axis=axis, start=start, extent=part.shape[axis])
        )
        nests.append(fill(place.fed_by(task.source(index)), task.machine.lanes))
        start = start + part.shape[axis]
    return nests
