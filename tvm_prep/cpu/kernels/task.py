"""What a kernel generator is handed: its inputs, the machine, and the work fused into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.layout import Shape, View, dense_view, merge_axes
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import Expr

Compute = Callable[[Kernel, list[Expr]], Expr]


@dataclass(frozen=True)
class Fused:
    """A chain of elementwise operators over `views`, which all have one shape.

    `compute` takes a value from each view, then the kernel's own result if there is one.
    """

    views: Sequence[View]
    compute: Compute
    cost: int = 1  # operators in the chain

    @classmethod
    def copy(cls, view: View) -> "Fused":
        return cls([view], lambda _, values: values[0])

    def value(self, kernel: Kernel, index: Sequence[Expr], lanes: int, *own: Expr) -> Expr:
        loaded = [kernel.let(kernel.load(view, index, lanes)) for view in self.views]
        return self.compute(kernel, [*loaded, *own])


@dataclass(frozen=True)
class Writer:
    """Passes a kernel's result through the operators fused after it, and stores it."""

    output: View
    fused: Fused

    @property
    def views(self) -> list[View]:
        return [self.output, *self.fused.views]

    def with_views(self, views: Sequence[View]) -> "Writer":
        return Writer(views[0], replace(self.fused, views=views[1:]))

    def rearranged(self, arrange: Callable[[View], View]) -> "Writer":
        """The same writer, indexed in another way."""
        return self.with_views([arrange(view) for view in self.views])

    def merged(self, start: int, stop: int) -> "Writer":
        return self.with_views(merge_axes(self.views, start, stop))

    def write(self, kernel: Kernel, index: Sequence[Expr], lanes: int, *own: Expr) -> None:
        value = self.fused.value(kernel, index, lanes, *map(kernel.let, own))
        kernel.store(self.output, index, value, lanes)


@dataclass
class KernelTask:
    """One kernel to generate. A generator calls `start` once, and may `launch` helpers first."""

    name: str
    machine: Machine
    launch: Callable[[Kernel], None]
    inputs: list[View]
    before: Fused | None  # replaces the inputs where operators were fused ahead of the kernel
    after: Fused
    shape: Shape
    dtype: str
    kernel: Kernel | None = None
    shares_weights: bool = False  # with other layers, so that each packed form is one more copy

    def start(self, order: Sequence[int]) -> tuple[Kernel, Writer]:
        """Begin the kernel, with its output's axes in memory in `order`."""
        self.kernel = Kernel(self.name, dense_view(self.shape, self.dtype, order))
        views = [_laid_out(view, order) for view in self.after.views]
        return self.kernel, Writer(self.kernel.output, replace(self.after, views=views))


def _laid_out(view: View, order: Sequence[int]) -> View:
    """A constant in the order in which it will be read."""
    array = view.permute(order).numpy()
    if array is None:
        return view
    return View.constant(array).permute(order.index(axis) for axis in range(view.rank))
