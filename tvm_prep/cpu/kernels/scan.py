"""Running sums and products along one axis."""

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.composite import composite
from tvm_prep.cpu.kernels.nest import LoopNest, loop_nest
from tvm_prep.cpu.kernels.task import KernelTask
from tvm_prep.cpu.layout import View
from tvm_prep.ops.sizes.size import typical


@composite()
def scan(
    task: KernelTask, axis: int, multiplies: bool, exclusive: bool, backwards: bool
) -> list[LoopNest]:
    """An `exclusive` one leaves each element out of its own total."""
    (data,), length = task.inputs, task.shape[axis]
    order = [axis, *(other for other in data.order if other != axis)]
    views = [view.permute(order).insert_axes(1) for view in (task.output(0, data.order), data)]
    output, data = (view.slice(0, length - 1, length, -1) if backwards else view for view in views)
    # Several vectors at once use whole cache lines, and hide the latency of each sum.
    lanes = 4 * task.machine.lanes if data.strides[-1] == 1 else 1
    return [_running(output, data, multiplies, exclusive, lanes)]


@loop_nest
def _running(
    kernel: Kernel, output: View, data: View, multiplies: bool, exclusive: bool, widest: int
) -> None:
    length, *rows = data.shape
    for row, lanes in kernel.sweep(rows, widest, 3 * typical(length)):
        total = kernel.registers(1, lanes, int(multiplies), data.dtype)
        with kernel.loop(length) as step:
            value, before = kernel.load(data, [step, *row], lanes), kernel.let(total[0])
            total[0] = before * value if multiplies else before + value
            kernel.store(output, [step, *row], before if exclusive else total[0], lanes)
