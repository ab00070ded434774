"""The compiler's own state for one model at one set of shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from tvm_prep.graph.guards import guards_of, with_guards
from tvm_prep.graph.inputs.interface import TensorSpec
from tvm_prep.graph.inputs.request import Request
from tvm_prep.graph.reading import Original
from tvm_prep.graph.writing import as_text
from tvm_prep.ops.record import ShapeOf
from tvm_prep.ops.sizes.size import Bounds
from tvm_prep.options import Options
from tvm_prep.pipeline.prepared import Prepared, PreparedStage
from tvm_prep.report.record import Report
from tvm_prep.report.trace import dump, timed
from tvm_prep.split.cutting import Detour, cut
from tvm_prep.split.stage import Stage
from tvm_prep.verify.verifier import Verifier


@dataclass(kw_only=True)
class Preparation:
    """`compile` goes on from it, and may cut the stages anew or change the tolerance."""

    original: Original
    request: Request
    options: Options
    graph: ir.Model
    report: Report
    verifier: Verifier
    shape_on_sample: ShapeOf
    stages: list[Stage] = field(default_factory=list)

    @property
    def outputs(self) -> list[TensorSpec]:
        """Without those that only guards watch."""
        count = len(self.request.model.graph.outputs)
        return [TensorSpec.of(value) for value in self.graph.graph.outputs[:count]]

    def guarded(self) -> ir.Model:
        return with_guards(self.graph, guards_of(self.graph))

    def bounds(self) -> dict[str, Bounds]:
        """For each open input dimension, its largest size in the samples as the typical one."""
        seen: dict[str, int] = {}
        for spec in (spec for spec in self.request.inputs if spec.is_tensor):
            for sample in self.request.samples:
                for name, size in zip(spec.shape or (), sample[spec.name].shape, strict=True):
                    if isinstance(name, str):
                        seen[name] = max(size, seen.get(name, 1))
        return {name: Bounds(typical=size) for name, size in seen.items()}

    def cut_into_stages(self, detours: Mapping[str, Detour]) -> None:
        with timed("cut into stages"):
            self.stages = cut(self.graph, self.options.split, self.shape_on_sample, detours)
        self.report.stages = [stage.summary for stage in self.stages]
        for number, stage in enumerate(self.stages, 1):
            dump(f"stage {number} {stage.engine}.onnx.txt", partial(as_text, stage.graph))

    def result(self) -> Prepared:
        return Prepared(
            stages=[PreparedStage(stage, self.bounds()) for stage in self.stages],
            report=self.report,
            options=self.options,
            inputs=self.request.inputs,
            outputs=self.outputs,
            values=self.request.values,
            open_dims=self.request.open_dims,
            verifier=self.verifier,
            _guarded=self.guarded(),
            _external_data=self.original.had_external_data,
        )
