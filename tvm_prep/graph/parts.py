"""Copies of some of a model's nodes, as a model of their own or inside another graph."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from tvm_prep.graph.nodes import ancestors, sources

Copies = dict[ir.Value, ir.Value]


def copy_node(node: ir.Node, copies: Copies) -> ir.Node:
    """A copy that reads `copies[value]` where there is one. Its outputs are added to `copies`."""
    attributes = [
        ir.AttrGraph(found.name, _copy_graph(found.as_graph(), copies))
        if found.type == ir.AttributeType.GRAPH
        else found
        for found in node.attributes.values()
    ]
    return ir.Node(
        node.domain,
        node.op_type,
        [value and copies.get(value, value) for value in node.inputs],
        attributes,
        outputs=[_copy_value(value, copies) for value in node.outputs],
        name=node.name,
        metadata_props=dict(node.metadata_props),
    )


def _copy_value(value: ir.Value, copies: Copies) -> ir.Value:
    shape = None if value.shape is None else value.shape.copy()
    copies[value] = ir.Value(
        name=value.name, type=value.type, shape=shape, const_value=value.const_value
    )
    return copies[value]


def _copy_graph(graph: ir.Graph, copies: Copies) -> ir.Graph:
    inputs = [_copy_value(value, copies) for value in graph.inputs]
    constants = [_copy_value(value, copies) for value in graph.initializers.values()]
    nodes = [copy_node(node, copies) for node in graph]
    outputs = [copies.get(value, value) for value in graph.outputs]
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, name=graph.name)


def part_of(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    outputs: Iterable[ir.Value],
    shape_of: Callable[[ir.Value], ir.Shape | None] = lambda value: value.shape,
) -> ir.Model:
    """The nodes as a model. Its inputs are what they need from elsewhere, the model's own first."""
    outputs, made = list(outputs), {value for node in nodes for value in node.outputs}
    needed = dict.fromkeys([*(value for node in nodes for value in sources(node)), *outputs])
    taken = [value for value in needed if value not in made]
    order = {value: place for place, value in enumerate(model.graph.inputs)}
    taken.sort(key=lambda value: order.get(value, len(order)))
    copies: Copies = {}
    for value in taken:
        _copy_value(value, copies)
    copied = [copy_node(node, copies) for node in nodes]
    inputs = [value for value in taken if value.const_value is None]
    for value in (*inputs, *outputs):
        copies[value].shape = shape_of(value)
    graph = ir.Graph(
        [copies[value] for value in inputs],
        [copies[value] for value in outputs],
        nodes=copied,
        initializers=[copies[value] for value in taken if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name=model.graph.name or "main",
    )
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def up_to(model: ir.Model, values: Sequence[ir.Value]) -> ir.Model:
    """The model that computes these values and nothing else."""
    needed = ancestors(values)
    return part_of(model, [node for node in model.graph if node in needed], values)
