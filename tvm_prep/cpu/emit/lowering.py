"""Turn the fused graph of one dataflow block into calls of generated kernels."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from tvm_prep.cpu.emit.calling import call_kernel, relax_constant, relax_operand, shape_expr
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.elementwise import fill, leading_view
from tvm_prep.cpu.kernels.task import Fused, KernelTask, Writer
from tvm_prep.cpu.layout import Storage, View, dense_view
from tvm_prep.cpu.passes.fusion import FusedGroup, feeding_steps, fuse
from tvm_prep.cpu.passes.graph import Alias, Elementwise, Graph, Opaque, Tensor
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import Expr

# For each kernel: the Relax variables that it computes, as `nodes`, and the `macs` of one call.
KernelLog = dict[str, dict[str, Any]]


class Lowering:
    """`builder` collects the kernels, and `bindings` the code that calls them."""

    def __init__(self, graph: Graph, builder: Any, machine: Machine, log: KernelLog) -> None:
        self._log = log
        self._serving: list[str] = []
        self.bindings: list[Any] = []
        self._graph, self._builder, self._machine = graph, builder, machine
        self._views: dict[Tensor, View] = {}
        self._bound = set(graph.external.values())
        self._computed: set[Storage] = set()
        self._exact = feeding_steps(graph)
        self._readers = Counter(key for node in graph.nodes for key in _weights(node))
        self._row_major = set(graph.results.values())
        self._row_major.update(
            tensor for node in graph.nodes if isinstance(node, Opaque) for tensor in node.inputs
        )

    def run(self) -> list[Any]:
        for step in fuse(self._graph):
            self._serving = []
            if isinstance(step, FusedGroup):
                self._views[step.output] = self._generate(step)
            elif isinstance(step, Alias):
                self._views[step.output] = self._alias(step)
            else:
                for variable, tensor in zip(step.variables, step.inputs, strict=True):
                    self._bind(variable, tensor)
                self.bindings.append(step.binding)
        for variable, tensor in self._graph.results.items():
            self._bind(variable, tensor)
        return self.bindings

    def _view(self, tensor: Tensor) -> View:
        if tensor not in self._views and tensor.array is not None:
            self._views[tensor] = View.constant(tensor.array)
        elif tensor not in self._views:
            storage = Storage(tensor.shape, tensor.dtype, expr=self._graph.external[tensor])
            self._views[tensor] = View.whole(storage)
        return self._views[tensor]

    def _alias(self, node: Alias) -> View:
        source = self._view(node.inputs[0])
        view = node.arrange(source) or node.arrange(self._copy(source))
        assert view is not None, "every view of row-major storage exists"
        return view

    def _generate(self, group: FusedGroup) -> View:
        anchor, output = group.anchor, group.output
        members: list[Any] = [*group.before, *filter(None, [anchor]), *group.after]
        self._serving = [name for node in members for name in self._graph.names[node.output]]
        after = self._chain(group.after, anchor.output if anchor else None)
        name = anchor.name if anchor else "elementwise"
        task = KernelTask(
            name, self._machine, self._launch, [], None, after, output.shape, output.dtype
        )
        if anchor is None:
            order: Sequence[int] = range(len(output.shape))
            if after.views and output not in self._row_major:
                order = leading_view(after.views).order
            fill(*task.start(order), self._machine.lanes if group.after[0].vectorises else 1)
        else:
            if group.before:
                task.before = self._chain(group.before, None)
            else:
                task.inputs = [self._view(tensor) for tensor in anchor.inputs]
            task.shares_weights = any(self._readers[key] > 1 for key in _weights(anchor))
            anchor.emit(task)
        assert task.kernel is not None
        self._launch(task.kernel)
        return task.kernel.output

    def _chain(self, nodes: Sequence[Elementwise], own: Tensor | None) -> Fused:
        """The nodes as one function of the tensors that they read, and of `own`."""
        inner = {own, *(node.output for node in nodes)}
        read = dict.fromkeys(itertools.chain.from_iterable(node.inputs for node in nodes))
        known: dict[Tensor | None, Expr] = {}
        for tensor in read:
            if tensor not in inner and (value := self._immediate(tensor)) is not None:
                known[tensor] = value
        loaded = [tensor for tensor in read if tensor not in inner and tensor not in known]
        if not loaded and own is None and known:  # A kernel takes its index space from a view.
            loaded, known = [tensor for tensor in read if tensor in known], {}

        def compute(kernel: Kernel, given: list[Expr]) -> Expr:
            values = known | dict(zip([*loaded, own], given, strict=False))
            for node in nodes:
                operands = [values[tensor] for tensor in node.inputs]
                values[node.output] = kernel.let(node.compute(kernel, operands))
            return values[nodes[-1].output if nodes else own]

        return Fused([self._view(tensor) for tensor in loaded], compute, 2 * len(nodes))

    def _immediate(self, tensor: Tensor) -> Expr | None:
        """A float constant with one value, which lets a division become a multiplication."""
        view = self._view(tensor)
        array = view.storage.array
        if array is None or array.size != 1 or array.dtype.kind != "f" or tensor in self._exact:
            return None
        # TVM would fold `x * 0` to 0 even where x is NaN, and refuses `x / 0`.
        return tirx.const(array.item(), tensor.dtype) if array.item() else None

    def _copy(self, view: View) -> View:
        kernel = Kernel("copy", dense_view(view.shape, view.dtype, range(view.rank)))
        fill(kernel, Writer(kernel.output, Fused.copy(view)), self._machine.lanes)
        self._launch(kernel)
        return kernel.output

    def _launch(self, kernel: Kernel) -> None:
        output = kernel.output.storage
        output.expr = self._emit(call := call_kernel(kernel, self._builder))
        record = self._log.setdefault(call.args[0].name_hint, {"nodes": [], "macs": kernel.macs})
        record["nodes"] += self._serving
        self._computed.add(output)

    def _emit(self, expr: Any) -> Any:
        expr = self._builder.normalize(expr)
        variable = relax.DataflowVar("t", expr.ty)
        self.bindings.append(relax.VarBinding(variable, expr))
        return variable

    def _bind(self, variable: Any, tensor: Tensor) -> None:
        """Give a variable of the original code its row-major value."""
        if variable in self._bound:
            return
        self._bound.add(variable)
        view = self._view(tensor)
        leaves = not isinstance(variable, relax.DataflowVar)
        if tensor.array is not None and not leaves:
            self.bindings.append(relax.VarBinding(variable, relax_constant(tensor.array)))
            return
        # A caller may write to a result, so it must not be an input or a weight.
        if not view.is_whole or (leaves and view.storage not in self._computed):
            view = self._views[tensor] = self._copy(view)
        value = relax_operand(view.storage)
        if view.storage.shape != view.shape:
            value = self._emit(relax.op.reshape(value, shape_expr(view.shape)))
        self.bindings.append(relax.VarBinding(variable, value))


def _weights(node: Any) -> set[int]:
    """The addresses of the constant matrices and filters that a node reads."""
    arrays = (tensor.array for tensor in node.inputs)
    return {array.ctypes.data for array in arrays if array is not None and array.ndim > 1}
