"""`prepare`: from a model as exported to a verified ONNX graph that TVM imports correctly."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tvm_prep.graph.guards import guards_of, with_guards
from tvm_prep.graph.inputs.interface import TensorSpec
from tvm_prep.graph.inputs.request import Request, read_request
from tvm_prep.graph.reading import ModelSource, Original, read_model
from tvm_prep.graph.writing import write_folder
from tvm_prep.ops.cost import shapes_on_sample
from tvm_prep.options import Options, parse_options
from tvm_prep.pipeline.rewriting import Rewriting
from tvm_prep.report.progress import Progress
from tvm_prep.report.record import Report
from tvm_prep.rules.catalogue import own_rules
from tvm_prep.runtime.answers.compare import Tolerance
from tvm_prep.split.cutting import Detour, cut
from tvm_prep.split.pins import pinned_inputs
from tvm_prep.split.stage import Stage
from tvm_prep.verify.made_up import made_up_inputs
from tvm_prep.verify.verifier import Verifier


@dataclass(eq=False, repr=False)
class Prepared:
    """A model after every rule, with the original's input and output names in their order."""

    stages: list[Stage]
    report: Report
    options: Options
    inputs: list[TensorSpec]
    """Every input at its frozen shape, those fixed by `values` included."""
    outputs: list[TensorSpec]
    values: dict[str, np.ndarray]
    open_dims: list[str]
    """The input dimensions that have no size, written as `x[0] (batch)`."""
    verifier: Verifier
    _request: Request
    _graph: ir.Model
    _cut: Callable[[Mapping[str, Detour]], list[Stage]]
    _external_data: bool

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The whole prepared graph, with its guards."""
        return ir.serde.serialize_model(self._guarded())

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `prepared.onnx`, `report.json` and, if there are several, each stage's model.

        Returns the path of `prepared.onnx`.
        """
        stages = {
            f"stage_{number}_{stage.engine}": stage.guarded()
            for number, stage in enumerate(self.stages, 1)
            if len(self.stages) > 1
        }
        record = self.report.to_dict()
        return write_folder(
            self._guarded(), stages, record, Path(folder), external=self._external_data
        )

    def _guarded(self) -> ir.Model:
        return with_guards(self._graph, guards_of(self._graph))

    def _reroute(self, detours: Mapping[str, Detour]) -> None:
        self.stages = self._cut(detours)
        self.report.stages = [stage.summary for stage in self.stages]


def prepare(model: ModelSource, **options: Any) -> Prepared:
    """Rewrite a model so that TVM imports it correctly, and verify the result on the host.

    `model` is a path or a `ModelProto`, which is left unchanged. `tvm_prep.options.Options` lists
    the keywords. TVM is not needed.
    """
    parsed = parse_options(**options)
    progress = Progress(parsed.progress)
    prepared = prepare_with(model, parsed, progress)
    progress.finish(prepared.report)
    return prepared


def prepare_with(
    model: ModelSource | Original,
    options: Options,
    progress: Progress,
    *,
    require_static: bool = False,
) -> Prepared:
    """`prepare` as one part of a longer job. `require_static` refuses open dimensions at once."""
    own = own_rules(options)
    with progress.step("Read the model"):
        original = model if isinstance(model, Original) else read_model(model)
        request = read_request(original, options)
    if require_static:
        request.require_static()
    rewriting = Rewriting(original, request, options, own)
    with progress.step("Rewrite the graph"):
        rewriting.run()
        if options.split == "never":
            rewriting.refuse_obstacles()
    tolerance = Tolerance(options.rtol, options.atol)
    known = request.values | pinned_inputs(rewriting.graph)
    verifier = Verifier(request.reference(), tolerance, known, rewriting.verification)
    if options.verify:
        with progress.step("Verify the prepared graph"):
            verifier.run_reference(
                request.samples, made_up_inputs(request.inputs, known, rewriting.graph)
            )
            rewriting.verify(verifier)
    graph = rewriting.graph
    shape_of = shapes_on_sample(graph, request.samples or verifier.inputs)
    prepared = Prepared(
        [],
        rewriting.report,
        options,
        request.inputs,
        [TensorSpec.of(value) for value in graph.graph.outputs[: len(request.model.graph.outputs)]],
        request.values,
        request.open_dims,
        verifier,
        request,
        graph,
        lambda detours: cut(graph, options.split, shape_of, detours),
        original.had_external_data,
    )
    prepared._reroute({})
    return prepared
