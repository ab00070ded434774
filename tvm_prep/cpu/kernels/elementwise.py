"""Elementwise chains, copies and concatenation."""

from collections.abc import Sequence

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.task import Fused, KernelTask, Writer
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.cpu.tir_sizes import Size, estimate, product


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
        return view.storage.array is None, estimate(read)

    return max(views, key=weight)


def copy(task: KernelTask, view: View, order: Sequence[int]) -> View:
    kernel = Kernel("copy", dense_view(view.shape, view.dtype, order))
    fill(kernel, Writer(kernel.output, Fused.copy(view)), task.machine.lanes)
    task.launch(kernel)
    return kernel.output


def with_innermost(task: KernelTask, view: View, axis: int) -> View:
    """The view itself if it is dense along `axis`, else a copy that is."""
    if view.strides[axis] == 1 or view.shape[axis] == 1:
        return view
    return copy(task, view, [*(other for other in view.order if other != axis), axis])


def concatenate(task: KernelTask, axis: int) -> None:
    kernel, writer = task.start(leading_view(task.inputs).order)
    start: Size = 0
    for part in task.inputs:
        target = writer.output.slice(axis, start, part.shape[axis])
        fill(kernel, Writer(target, Fused.copy(part)), task.machine.lanes)
        start = start + part.shape[axis]
