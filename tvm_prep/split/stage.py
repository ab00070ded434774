"""A part of a prepared model that runs on one engine."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import onnx
import onnx_ir as ir

from tvm_prep.errors import ConfigError
from tvm_prep.graph.guards import Guard, with_guards
from tvm_prep.report.record import StageSummary
from tvm_prep.split.partition import Place

if TYPE_CHECKING:
    import tvm


class Stage:
    """`graph` returns the values that `guards` watch. `model` and `to_relax` check them instead."""

    def __init__(
        self, place: Place, graph: ir.Model, guards: Sequence[Guard], macs: int, reason: str
    ) -> None:
        self.engine: Literal["tvm", "host"] = "host" if place == "host" else "tvm"
        self.place, self.graph = place, graph
        outputs = {value.name for value in graph.graph.outputs}
        self.guards = [guard for guard in guards if guard.output in outputs]
        nodes = sum(1 for _ in graph.graph.all_nodes())
        self.summary = StageSummary(self.engine, nodes, macs, reason)

    def guarded(self) -> ir.Model:
        return with_guards(self.graph, self.guards)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The stage as a valid ONNX model of its own."""
        return ir.serde.serialize_model(self.guarded())

    def to_relax(
        self, *, keep_params_in_input: bool = False, sanitize_input_names: bool = True
    ) -> "tvm.IRModule":
        """The stage as TVM's `from_onnx` imports it. The keywords mean what they mean there."""
        if self.engine != "tvm":
            raise ConfigError(
                f"This stage runs on the host ({self.summary.reason}), so it has no Relax module. "
                "Run its `model` in ONNX Runtime."
            )
        from tvm_prep.to_relax.module import to_relax

        return to_relax(self.guarded(), keep_params_in_input, sanitize_input_names)
