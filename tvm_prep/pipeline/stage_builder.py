"""From one stage's graph to code."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir
import tvm

from tvm_prep.cpu.build import Built, build
from tvm_prep.cpu.target import Machine, describe_target
from tvm_prep.errors import PrepError, UnsupportedError
from tvm_prep.graph.evaluation import Feeds, HostError
from tvm_prep.graph.nodes import first_line
from tvm_prep.graph.quiet import quiet
from tvm_prep.runtime.answers.judge import Runner
from tvm_prep.runtime.cpu_features import why_not_runnable
from tvm_prep.runtime.tensors import to_result, to_tensor
from tvm_prep.to_relax.module import to_relax


class StageBuilder:
    def __init__(self, target: tvm.target.Target, precision: str = "float32") -> None:
        self.target = target
        self.runs_here = why_not_runnable(describe_target(target)) is None
        self._machine = replace(Machine.of(target), bfloat16=precision == "bfloat16")
        self._used_winograd = False

    def give_up_winograd(self) -> bool:
        """Build direct convolutions from now on. Returns whether that changes anything."""
        used, self._used_winograd = self._used_winograd, False
        self._machine = replace(self._machine, winograd=self._machine.winograd and not used)
        return used

    def build(self, graph: ir.Model, generic: bool = False) -> Built:
        origins: dict[str, str] = {}
        module = to_relax(graph, origins=origins)
        try:
            with quiet():
                built = build(module, self.target, None if generic else self._machine)
        except (PrepError, MemoryError):
            raise
        except Exception as error:  # TVM's passes raise many unrelated types.
            raise UnsupportedError(
                f"TVM imports the prepared model but cannot compile it: {first_line(error)[:500]}."
            ) from error
        self._used_winograd |= any(name.startswith("winograd") for name in built.kernels)
        for record in built.kernels.values():
            record["nodes"] = list(
                dict.fromkeys(origins[v] for v in record["nodes"] if v in origins)
            )
        return built

    def runner(self, graph: ir.Model, generic: bool = False) -> Runner:
        """The graph compiled in memory, with no linking."""
        built = self.build(graph, generic)

        def run(feeds: Feeds) -> list[Any]:
            arrays = [*(feeds[str(value.name)] for value in graph.graph.inputs), *built.weights]
            try:
                main = tvm.relax.VirtualMachine(built.executable, tvm.cpu())["main"]
                result = to_result(main(*map(to_tensor, arrays)))
            except Exception as error:  # The FFI picks the Python type from the C++ message.
                raise HostError(first_line(error)) from None
            return result if len(graph.graph.outputs) > 1 else [result]

        return run
