"""Short loops of known length, written out iteration by iteration."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.builder import Builder
from tvm_prep.graph.evaluation import evaluate
from tvm_prep.graph.inference import infer_node
from tvm_prep.graph.nodes import ancestors, attribute, constant, dims_of, operand
from tvm_prep.rules.rule import Replacement, node_rule

# Beyond this many nodes, compile time matters more than the overhead of the host.
MOST_UNROLLED_NODES = 2048
# A branch costs far more compile time than a node.
MOST_OPTIONAL_STEPS = 16


def is_short(body: ir.Graph, count: int) -> bool:
    return count * max(sum(1 for _ in body.all_nodes()), 4) <= MOST_UNROLLED_NODES


@node_rule("Loop")
def unroll_loop(node: ir.Node, build: Builder) -> Replacement:
    """Unrolls a Loop whose number of iterations follows from constants, up to 2,048 nodes."""
    body, carried = attribute(node, "body"), list(node.inputs[2:])
    count = _iterations(node, build.model)
    if count is None or (count == 0 and len(node.outputs) > len(carried)):
        return build.decline("its number of iterations is not constant, or too large, or 0")
    counter, flag = ((1,) * len(value.shape or ()) for value in body.inputs[:2])
    rows = []
    for step in range(count):
        given = [build.constant(np.full(counter, step)), build.constant(np.full(flag, True))]
        _, *results = build.inline(body, [*given, *carried])
        rows.append(results[len(carried) :])
        carried = list(results[: len(carried)])
    return [*carried, *(_stacked(build, column, 0) for column in zip(*rows, strict=True))]


@node_rule("Loop")
def unroll_loop_with_exit(node: ir.Node, build: Builder) -> Replacement:
    """Writes a Loop of at most 16 iterations that may stop early as one If for each iteration."""
    body, carried = attribute(node, "body"), list(node.inputs[2:])
    limit = constant(operand(node, 0))
    count = 0 if limit is None else int(limit.item())
    if not 0 < count <= MOST_OPTIONAL_STEPS or not is_short(body, count):
        return None
    if len(node.outputs) > len(carried):
        return None  # The length of what it collects would depend on the data.
    counter, flag = ((1,) * len(value.shape or ()) for value in body.inputs[:2])
    state = [operand(node, 1) or build.constant(True), *carried]
    state[0] = build.op("Reshape", state[0], np.zeros(0, np.int64))

    def iteration(inside: Builder) -> Sequence[ir.Value | None]:
        given = [inside.constant(np.full(counter, step)), inside.constant(np.full(flag, True))]
        going, *results = inside.inline(body, [*given, *state[1:]])
        return [inside.op("Reshape", going, np.zeros(0, np.int64)), *results]

    for step in range(count):
        branches = {
            "then_branch": _branch(build.model, f"{node.name}_{step}", len(state), iteration),
            "else_branch": _branch(build.model, f"{node.name}_left", len(state), lambda _: state),
        }
        choice = ir.node("If", state[:1], branches, num_outputs=len(state), name=node.name)
        build.insert(choice)
        state[:] = choice.outputs
    return state[1:]


def _branch(
    model: ir.Model, name: str, count: int, fill: Callable[[Builder], Sequence[ir.Value | None]]
) -> ir.Graph:
    """A subgraph whose `count` results are what `fill` adds to it."""
    ends = [ir.node("Identity", [None], name=name) for _ in range(count)]
    graph = ir.Graph([], [end.outputs[0] for end in ends], nodes=ends, name=name)
    for end, value in zip(ends, fill(Builder(model, ends[0])), strict=True):
        end.replace_input_with(0, value)
        infer_node(end, model)
    return graph


def _iterations(node: ir.Node, model: ir.Model) -> int | None:
    """Run only what the condition depends on."""
    body, limit, starts = attribute(node, "body"), operand(node, 0), operand(node, 1)
    if any(value is not None and constant(value) is None for value in (limit, starts)):
        return None
    most = None if limit is None else max(int(np.asarray(constant(limit)).item()), 0)
    known = dict(zip(body.inputs[2:], map(constant, node.inputs[2:]), strict=True))
    going = np.asarray(True if starts is None else constant(starts))
    steering = _steering_nodes(body)
    for step in itertools.count():
        if step == most or not going.item():
            return step
        if not is_short(body, step + 1):
            return None
        known |= {
            body.inputs[0]: np.full((1,) * len(body.inputs[0].shape or ()), step),
            body.inputs[1]: going,
        }
        for inner in steering:
            arrays = [known.get(v, constant(v)) if v else None for v in inner.inputs]
            missing = any(
                a is None and v is not None for a, v in zip(arrays, inner.inputs, strict=True)
            )
            results = (
                None
                if missing
                else arrays
                if inner.op_type == "Identity"
                else evaluate(inner, arrays, model)
            )
            known.update(zip(inner.outputs, results or [None] * len(inner.outputs), strict=False))
        result, *carried = (known.get(value, constant(value)) for value in body.outputs)
        if result is None:
            return None
        going, known = np.asarray(result), dict(zip(body.inputs[2:], carried, strict=False))
    return None


def _steering_nodes(body: ir.Graph) -> list[ir.Node]:
    """What computes the condition, and the carried values that it reads."""
    wanted = [body.outputs[0]]
    while True:
        nodes = ancestors(wanted)
        read = {*wanted, *(value for node in nodes for value in node.inputs)}
        pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
        more = [result for given, result in pairs if given in read and result not in wanted]
        if not more:
            return [node for node in body if node in nodes]
        wanted += more


@node_rule("Scan")
def unroll_scan(node: ir.Node, build: Builder) -> Replacement:
    """Unrolls a Scan over an axis of known length, up to 2,048 nodes."""
    body, scans = attribute(node, "body"), attribute(node, "num_scan_inputs")
    carried, scanned = list(node.inputs[:-scans]), node.inputs[-scans:]
    made = len(node.outputs) - len(carried)
    axes = attribute(node, "scan_input_axes", [0] * scans)
    backwards = attribute(node, "scan_input_directions", [0] * scans)
    lengths = {
        shape and shape[axis] for shape, axis in zip(map(dims_of, scanned), axes, strict=True)
    }
    count = lengths.pop()
    if lengths or not isinstance(count, int) or not count or not is_short(body, count):
        return build.decline("its length is open, or too large, or 0")
    rows = []
    for step in range(count):
        slices = [
            build.op("Gather", value, count - 1 - step if reverse else step, axis=axis)
            for value, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        results = build.inline(body, [*carried, *slices])
        rows.append(results[len(carried) :])
        carried = list(results[: len(carried)])
    columns = zip(
        zip(*rows, strict=True),
        attribute(node, "scan_output_axes", [0] * made),
        attribute(node, "scan_output_directions", [0] * made),
        strict=True,
    )
    return [*carried, *(_stacked(build, c[::-1] if back else c, axis) for c, axis, back in columns)]


def _stacked(build: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    return build.op("Concat", *(build.op("Unsqueeze", v, [axis]) for v in values), axis=axis)
