"""Which outputs follow from a choice, and how the reference chooses when its input moves."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.evaluation import Feeds, HostError, HostModel
from tvm_prep.graph.nodes import descendants, within
from tvm_prep.graph.skeleton import LARGEST_OPERAND
from tvm_prep.ops.record import Trait
from tvm_prep.ops.table import has_trait
from tvm_prep.report.trace import log

# Shares of an input's typical value. Each is tried both ways, so a near tie flips in one of them.
DISTURBANCES = (1e-6, 1e-5, 1e-5, 1e-4, 1e-4)


def chosen_outputs(model: ir.Model) -> set[int]:
    """The positions of the outputs that follow from a choice between alternatives."""
    graph = model.graph
    choices = [
        n
        for n in graph
        if any(has_trait(i, Trait.CHOOSES) for i in within(n))
        or n.op_identifier() in model.functions
    ]
    after = descendants(graph, choices)
    return {place for place, value in enumerate(graph.outputs) if value.producer() in after}


def disturbed_answers(model: ir.Model, feeds: Feeds, fixed: Collection[str]) -> list[list[Any]]:
    floats = {
        name: array
        for name, array in feeds.items()
        if name not in fixed and isinstance(array, np.ndarray) and array.dtype.kind == "f"
    }
    has_data = any(array.size > LARGEST_OPERAND for array in floats.values())
    host, answers = HostModel(model), []
    for seed, size in enumerate(DISTURBANCES):
        for signed in (size, -size):
            random = np.random.default_rng(seed)
            moved = {name: _moved(array, signed, random) for name, array in floats.items()}
            try:
                trial = host if has_data else HostModel(_with_moved_weights(model, signed, random))
                answers.append(trial.run({**feeds, **moved}))
            except HostError as error:
                log.debug("The reference refuses a disturbed input: %s", error)
    return answers


def _moved(array: np.ndarray, size: float, random: np.random.Generator) -> np.ndarray:
    finite = np.abs(array[np.isfinite(array)])
    typical = float(np.median(finite)) if finite.size else 0
    scale = np.abs(array) + typical * (array.size > LARGEST_OPERAND)
    return np.asarray(
        array + np.nan_to_num(scale, posinf=0) * size * random.uniform(-1, 1, array.shape),
        array.dtype,
    )


def _with_moved_weights(model: ir.Model, size: float, random: np.random.Generator) -> ir.Model:
    model = model.clone()
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if (
            tensor is not None
            and tensor.size > LARGEST_OPERAND
            and tensor.numpy().dtype.kind == "f"
        ):
            value.const_value = ir.tensor(_moved(tensor.numpy(), size, random))
    return model
