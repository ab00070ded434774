"""Random operators, and the seeded values that stand in for them while models are compared."""

from typing import Any

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.names import make_names_unique
from tvm_prep.graph.nodes import attribute, constant, operand

RANDOM_OPERATORS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_TABLE_LENGTH = 10007  # a prime, so that the values do not repeat along any axis


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and operand(node, 2) is not None:
        flag, ratio = constant(node.inputs[2]), constant(node.inputs[1])
        return (flag is None or bool(flag.any())) and (ratio is None or bool(ratio.any()))
    return not node.domain and node.op_type in RANDOM_OPERATORS


def count_random(model: ir.Model) -> int:
    return sum(map(is_random, _all_nodes(model)))


def seeded(model: ir.Model) -> ir.Model:
    """The model with each draw replaced by values that depend only on the shape that is drawn."""
    if not count_random(model):
        return model
    model = model.clone()
    for node in list(filter(is_random, _all_nodes(model))):
        assert node.graph is not None
        for old, new in zip(node.outputs, _StandIn(node).outputs(), strict=False):
            new.name, new.type, new.shape = old.name or new.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
    make_names_unique(model)
    return model


def _all_nodes(model: ir.Model) -> list[ir.Node]:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes()]


class _StandIn:
    """Written in operators that every opset since 10 has in this form."""

    def __init__(self, node: ir.Node) -> None:
        self._node = node
        self._count = 0

    def outputs(self) -> list[ir.Value]:
        node, op = self._node, self._op
        source = operand(node, 0)
        own = source.dtype if source is not None and source.dtype else ir.DataType.FLOAT
        dtype = attribute(
            node, "dtype", ir.DataType.INT32 if node.op_type == "Multinomial" else own
        )
        shape = (
            np.array(attribute(node, "shape", []), np.int64)
            if source is None
            else op("Shape", source)
        )
        random = np.random.default_rng(0)
        if "Normal" in node.op_type:
            table = random.normal(
                attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_LENGTH
            )
        else:
            table = random.uniform(
                attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_LENGTH
            )
        if node.op_type == "Multinomial":
            count = np.array([attribute(node, "sample_size", 1)])
            classes = op("Cast", op("Gather", shape, np.array(1)), to=ir.DataType.FLOAT)
            shape = op("Concat", op("Gather", shape, np.array([0])), count, axis=0)
            return [op("Cast", op("Mul", self._drawn(table, shape), classes), to=dtype)]
        drawn = self._drawn(table, shape)
        if node.op_type == "Bernoulli":
            drawn = op("Less", drawn, op("Cast", source, to=ir.DataType.FLOAT))
        if node.op_type == "Dropout":
            ratio = op("Cast", operand(node, 1) or np.array(0.5), to=ir.DataType.FLOAT)
            ratio = op("Mul", ratio, op("Cast", node.inputs[2], to=ir.DataType.FLOAT))
            kept = op("Not", op("Less", drawn, ratio))
            scale = op(
                "Div", op("Cast", kept, to=ir.DataType.FLOAT), op("Sub", np.float32(1), ratio)
            )
            return [op("Mul", source, op("Cast", scale, to=own)), kept]
        return [op("Cast", drawn, to=dtype)]

    def _drawn(self, table: np.ndarray, shape: Any) -> ir.Value:
        op = self._op
        count = op("ReduceProd", shape, keepdims=0)
        rounds = op("Add", op("Div", count, np.array([_TABLE_LENGTH])), np.array([1]))
        repeated = op("Tile", table.astype(np.float32), rounds)
        end = op("Reshape", count, np.array([1]))
        return op("Reshape", op("Slice", repeated, np.array([0]), end), shape)

    def _op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [
            v if isinstance(v, ir.Value) else self._op("Constant", value=ir.tensor(np.asarray(v)))
            for v in inputs
        ]
        self._count += 1
        output = ir.Value(name=f"{self._node.outputs[0].name}_seeded_{self._count}")
        self._node.prepend(ir.node(op_type, values, attributes, outputs=[output]))
        return output
