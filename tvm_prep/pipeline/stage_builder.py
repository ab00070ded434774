"""From one stage's graph to code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import tvm

from tvm_prep.cpu.build import Built, build
from tvm_prep.cpu.target import Machine, describe_target
from tvm_prep.errors import PrepError, UnsupportedError
from tvm_prep.graph.evaluation import Feeds, HostError
from tvm_prep.graph.quiet import quiet
from tvm_prep.report.faults import first_line
from tvm_prep.runtime.answers.judge import Runner
from tvm_prep.runtime.cpu_features import why_not_runnable
from tvm_prep.runtime.tensors import to_result, to_tensor
from tvm_prep.to_relax.module import to_relax

# For each kernel's name: the ONNX `nodes` that it computes, and the `macs` of one call.
KernelTable = dict[str, dict[str, Any]]


class StageBuilder:
    def __init__(self, target: tvm.target.Target, precision: str = "float32") -> None:
        self.target = target
        self.runs_here = why_not_runnable(describe_target(target)) is None
        self.allows_winograd = True
        self._machine = replace(Machine.of(target), bfloat16=precision == "bfloat16")

    def build(self, graph: ir.Model, generic: bool = False) -> tuple[Built, KernelTable]:
        """`generic` keeps TVM's own loops for every operator."""
        origins: dict[str, str] = {}
        module = to_relax(graph, origins=origins)
        machine = None if generic else replace(self._machine, winograd=self.allows_winograd)
        built = _compiled(lambda: build(module, self.target, machine))
        table: KernelTable = {}
        for name, call in built.calls:
            record = table.setdefault(name, {"nodes": [], "macs": call.macs})
            served = (origins[variable] for variable in call.serves if variable in origins)
            record["nodes"] = list(dict.fromkeys([*record["nodes"], *served]))
        return built, table

    def runner(self, graph: ir.Model, generic: bool = False) -> Runner:
        """The graph compiled in memory, with no linking."""
        built, _ = self.build(graph, generic)
        return _runner(graph, built.executable, built.weights)

    def plain_runner(self, graph: ir.Model) -> Runner:
        """The graph under plain `tvm.compile`, with no part of our back end."""
        module = to_relax(graph)
        return _runner(graph, _compiled(lambda: tvm.compile(module, self.target)), [])


def _compiled(compile_module: Callable[[], Any]) -> Any:
    try:
        with quiet():
            return compile_module()
    except (PrepError, MemoryError):
        raise
    except Exception as error:  # TVM's passes raise many unrelated types.
        raise UnsupportedError(
            f"One of TVM's passes cannot compile the imported model: {first_line(error)[:500]}."
        ) from error


def _runner(graph: ir.Model, executable: Any, weights: Sequence[np.ndarray]) -> Runner:
    def run(feeds: Feeds) -> list[Any]:
        arrays = [*(feeds[str(value.name)] for value in graph.graph.inputs), *weights]
        try:
            main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
            result = to_result(main(*map(to_tensor, arrays)))
        except Exception as error:  # The FFI picks the Python type from the C++ message.
            raise HostError(first_line(error)) from None
        return result if len(graph.graph.outputs) > 1 else [result]

    return run
