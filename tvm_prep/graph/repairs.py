"""Faults that exporters and optimisers leave, and that have only one meaning."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from tvm_prep.graph.names import fresh_name

_WINDOWED = frozenset(
    "Conv ConvTranspose ConvInteger QLinearConv MaxPool AveragePool LpPool".split()
)


@dataclass(frozen=True)
class Repair:
    kind: str
    text: str


def repair(proto: onnx.ModelProto) -> list[Repair]:
    """Change the model in place, except that its nodes are sorted later."""
    graphs = list(_graphs(proto.graph))
    taken = {name for graph in graphs for name in _defined(graph)}
    repairs = list(_rename_shadows(proto.graph, ChainMap(), taken))
    ranks = {tensor.name: len(tensor.dims) for graph in graphs for tensor in graph.initializer}
    for graph in graphs:
        repairs += _out_of_order(graph)
        for node in graph.node:
            repairs += _complete_pads(node, ranks)
    return repairs


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [
        g for found in node.attribute for g in (*[found.g] * found.HasField("g"), *found.graphs)
    ]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)


def _given(graph: onnx.GraphProto) -> list[str]:
    return [item.name for items in (graph.input, graph.initializer) for item in items]


def _defined(graph: onnx.GraphProto) -> set[str]:
    return {*_given(graph), *(name for node in graph.node for name in node.output)} - {""}


def _rename_shadows(
    graph: onnx.GraphProto, outer: ChainMap[str, str], taken: set[str]
) -> Iterator[Repair]:
    """A name means the nearest assignment before it, as it does in any language with scopes."""
    scope = outer.new_child({name: name for name in _given(graph)})
    for node in graph.node:
        node.input[:] = [scope.get(name, name) for name in node.input]
        for body in _bodies(node):
            yield from _rename_shadows(body, scope, taken)
        for place, name in enumerate(node.output):
            if name and name in outer and name not in scope.maps[0]:
                taken.add(new := fresh_name(name, taken))
                node.output[place] = new
                text = f"Subgraph {graph.name!r} reused the name {name!r}, and now has {new!r}."
                yield Repair("repair_reused_name", text)
            scope[name] = node.output[place]
    for value in (*graph.output, *graph.value_info):
        value.name = scope.get(value.name, value.name)


def _out_of_order(graph: onnx.GraphProto) -> Iterator[Repair]:
    later = {name for node in graph.node for name in node.output if name}
    for node in graph.node:
        inner = (n for body in _bodies(node) for part in _graphs(body) for n in part.node)
        local = {
            name for body in _bodies(node) for part in _graphs(body) for name in _defined(part)
        }
        reads = [*node.input, *(name for n in inner for name in n.input if name not in local)]
        if early := next((name for name in reads if name in later), None):
            text = f"Nodes are now sorted: {early!r} was read before it was made."
            yield Repair("repair_node_order", text)
            return
        later.difference_update(node.output)


def _complete_pads(node: onnx.NodeProto, ranks: dict[str, int]) -> Iterator[Repair]:
    if node.op_type not in _WINDOWED or node.domain not in ("", "ai.onnx"):
        return
    lists = {found.name: found.ints for found in node.attribute if found.ints}
    counts = [
        len(lists[name]) for name in ("kernel_shape", "strides", "dilations") if name in lists
    ]
    weights = node.input[3:4] if node.op_type == "QLinearConv" else node.input[1:2]
    counts += [ranks[name] - 2 for name in weights if name in ranks]
    if counts and len(pads := lists.get("pads", [])) == counts[0]:
        pads.extend(list(pads))
        text = f"{node.op_type} node {node.name!r} had half its pads, and now has {list(pads)}."
        yield Repair("repair_half_length_pads", text)
