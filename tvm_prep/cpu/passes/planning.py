"""Decide the layouts, copies, tiles and buffers for the fused graph of one dataflow block."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import relax, tirx

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.elementwise import copy_into, fill, leading_view
from tvm_prep.cpu.kernels.nest import KernelCall, LoopNest
from tvm_prep.cpu.kernels.task import Fused, KernelTask
from tvm_prep.cpu.kernels.vector_math import rounded
from tvm_prep.cpu.layout import Storage, View, dense_view
from tvm_prep.cpu.passes.fusion import FusedGroup
from tvm_prep.cpu.passes.graph import Alias, Elementwise, Graph, Node, Opaque, Tensor
from tvm_prep.cpu.passes.plan import Handover, Plan, RelaxStep, Step
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import Expr


def make_plan(graph: Graph, fused: Sequence[FusedGroup | Alias | Opaque], machine: Machine) -> Plan:
    planning = _Planning(graph, machine)
    for step in fused:
        if isinstance(step, FusedGroup):
            planning.add_kernel(step)
        elif isinstance(step, Alias):
            planning.add_alias(step)
        else:
            inputs = list(map(planning.hand_over, step.variables, step.inputs))
            planning.steps.append(RelaxStep(step.binding, inputs, step.reason))
    results = [planning.hand_over(variable, tensor) for variable, tensor in graph.results.items()]
    return Plan(planning.steps, results)


class _Planning:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.steps: list[Step] = []
        self._graph, self._machine = graph, machine
        self._views: dict[Tensor, View] = {}
        self._handed_over: dict[Any, Storage] = {}
        self._readers = Counter(key for node in graph.nodes for key in _weights(node))
        self._row_major = set(graph.results.values())
        self._row_major.update(
            tensor for node in graph.nodes if isinstance(node, Opaque) for tensor in node.inputs
        )

    def add_alias(self, node: Alias) -> None:
        source = self._view(node.inputs[0])
        view = node.arrange(source) or node.arrange(self._copy(source, node.inputs[0]))
        assert view is not None, "every view of row-major storage exists"
        self._views[node.output] = view

    def add_kernel(self, group: FusedGroup) -> None:
        anchor = group.anchor
        task = KernelTask(
            anchor.name if anchor else "elementwise",
            self._machine,
            [(tensor.shape, tensor.dtype) for tensor in group.outputs],
            epilogue=self._chain(group.epilogue, anchor.output if anchor else None),
        )
        if anchor and group.prologue:
            task.prologue = self._chain(group.prologue, None)
        elif anchor:
            task.inputs = [self._view(tensor) for tensor in anchor.inputs]
            task.shares_weights = any(self._readers[key] > 1 for key in _weights(anchor))
        nests = anchor.plan(task) if anchor else self._chain_alone(task, group)
        computed = [*(node.output for node in group.nodes), *group.outputs[1:]]
        serves = [name for tensor in computed for name in self._graph.names[tensor]]
        self.steps += [replace(call, serves=serves) for call in task.calls(nests)]
        self._views |= {tensor: task.outputs[index] for index, tensor in enumerate(group.outputs)}

    def hand_over(self, variable: Any, tensor: Tensor) -> Storage:
        """Give a variable of the original code its row-major value, unless it has one."""
        view = self._view(tensor)
        if variable in self._handed_over or variable.same_as(self._graph.external.get(tensor)):
            return self._handed_over.get(variable, view.storage)
        # A caller may write to a result, so it must not be an input or a weight.
        borrowed = view.storage.array is not None or view.storage.expr is not None
        leaves = not isinstance(variable, relax.DataflowVar)
        if tensor.array is not None and not leaves:
            view = View.whole(Storage(tensor.shape, tensor.dtype, tensor.array))
        elif not view.is_whole or (leaves and borrowed):
            view = self._views[tensor] = self._copy(view, tensor)
        self.steps.append(Handover(variable, view))
        self._handed_over[variable] = view.storage
        return view.storage

    def _chain_alone(self, task: KernelTask, group: FusedGroup) -> list[LoopNest]:
        order: Sequence[int] = range(len(task.shape))
        if task.epilogue.views and group.output not in self._row_major:
            order = leading_view(task.epilogue.views).order
        lanes = self._machine.lanes if group.epilogue[0].vectorises else 1
        return [fill(task.writer(order), lanes)]

    def _copy(self, view: View, tensor: Tensor) -> View:
        target = dense_view(view.shape, view.dtype)
        nest, serves = copy_into(target, view, self._machine.lanes), self._graph.names[tensor]
        self.steps.append(KernelCall("copy", [nest], [target.storage], serves=serves))
        return target

    def _view(self, tensor: Tensor) -> View:
        if tensor not in self._views and tensor.array is not None:
            self._views[tensor] = View.constant(tensor.array)
        elif tensor not in self._views:
            storage = Storage(tensor.shape, tensor.dtype, expr=self._graph.external[tensor])
            self._views[tensor] = View.whole(storage)
        return self._views[tensor]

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
                operands = [rounded(values[t]) if t in inner else values[t] for t in node.inputs]
                values[node.output] = kernel.let(node.compute(kernel, operands))
            return values[nodes[-1].output if nodes else own]

        return Fused(
            [self._view(tensor) for tensor in loaded],
            compute,
            [node.name for node in nodes],
            2 * len(nodes),
        )

    def _immediate(self, tensor: Tensor) -> Expr | None:
        """A float constant with one value, which then needs no load."""
        view = self._view(tensor)
        array = view.storage.array
        if array is None or array.size != 1 or array.dtype.kind != "f":
            return None
        # TVM would fold `x * 0` to 0 even where x is NaN, and refuses `x / 0`.
        return tirx.const(array.item(), tensor.dtype) if array.item() else None


def _weights(node: Node) -> set[Tensor]:
    """The constant matrices and filters of the module that a node reads, in whatever form."""
    return {t.origin or t for t in node.inputs if t.array is not None and t.array.ndim > 1}
