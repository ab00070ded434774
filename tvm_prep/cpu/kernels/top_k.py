"""TopK. The outputs serve as a heap with the worst of the best at its root, and are then sorted."""

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.composite import composite
from tvm_prep.cpu.kernels.heap import Entry, Heap, ranking
from tvm_prep.cpu.kernels.nest import LoopNest, loop_nest
from tvm_prep.cpu.kernels.task import KernelTask
from tvm_prep.cpu.layout import View
from tvm_prep.cpu.tir_sizes import Expr, as_expr
from tvm_prep.ops.sizes.size import typical

_WORK_PER_ELEMENT = 4


@composite()
def top_k(task: KernelTask, axis: int, largest: bool) -> list[LoopNest]:
    """From the data to the best values along `axis`, and their positions."""
    order = [*(other for other in range(len(task.shape)) if other != axis), axis]
    values, positions = (task.output(index, order).permute(order) for index in range(2))
    return [_best_of_rows(values, positions, task.inputs[0].permute(order), largest)]


@loop_nest
def _best_of_rows(kernel: Kernel, values: View, positions: View, data: View, largest: bool) -> None:
    length, count, precedes = as_expr(data.shape[-1]), as_expr(values.shape[-1]), ranking(largest)
    kernel.require(count <= length, "TopK's k exceeds the length of its axis", ValueError)
    work = _WORK_PER_ELEMENT * typical(data.shape[-1])
    with kernel.when(count > 0), kernel.grid(data.shape[:-1], work) as row:

        def entry(position: Expr) -> Entry:
            return kernel.let(kernel.load(data, [*row, position])), position

        heap = Heap(kernel, values, positions, row, lambda a, b: precedes(b, a))
        with kernel.loop(count) as position:
            heap.put(position, entry(position))
        heap.arrange(count)
        with kernel.loop(length - count, count) as position:
            new, worst = entry(position), heap.get(0)
            with kernel.when(precedes(new, worst)):
                heap.sink(new, 0, count)
        with kernel.loop(count - 1) as done:
            heap.put(count - 1 - done, heap.pop(count - done))
