"""A graph that grows by one node at a time, and knows ONNX Runtime's answer at every value."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from tests.fuzz import trust
from tests.fuzz.data import FEEDS, SAMPLE, array_for

MOST_ELEMENTS = 40_000
OPSET = 21


class RejectedError(Exception):
    """The proposed node does not fit the graph."""


@dataclass(eq=False)
class Value:
    """Each list has an entry for each feed. An array is None where ONNX Runtime raised."""

    name: str
    arrays: list
    dims: list | None = None  # as declared, for an input
    is_constant: bool = False
    is_exact: bool = True
    shaken: list | None = None  # the arrays, had every inexact operator rounded differently
    slack: list = field(default_factory=lambda: [0.0] * FEEDS)
    trusted: list = field(default_factory=lambda: [True] * FEEDS)

    def __post_init__(self):
        self.shaken = self.shaken or self.arrays
        self.dtype, self.shape = self.arrays[0].dtype, self.arrays[0].shape
        self.rank, self.kind = len(self.shape), self.dtype.kind

    def sizes(self, axis):
        return [array.shape[axis] for array in self.arrays if array is not None]

    def is_fixed(self, axis):
        return len(set(self.sizes(axis))) == 1

    def input_dims(self):
        return self.dims or [
            size if self.is_fixed(axis) else f"{self.name}_{axis}"
            for axis, size in enumerate(self.shape)
        ]

    def declared(self, dims=None):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, dims or [None] * self.rank)


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: list
    outputs: list


@dataclass(frozen=True)
class Graph:
    nodes: list
    outputs: list

    def sources(self):
        made = {value for node in self.nodes for value in node.outputs}
        read = (value for node in self.nodes for value in node.inputs if value)
        return [value for value in dict.fromkeys(read) if value not in made]

    def inputs(self):
        return [value for value in self.sources() if not value.is_constant]

    def pruned(self):
        wanted, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                wanted.update(node.inputs)
                kept.insert(0, node)
        return replace(self, nodes=kept)

    def feeds(self, index):
        return {value.name: value.arrays[index] for value in self.inputs()}

    def model(self):
        constants = [value for value in self.sources() if value.is_constant]
        return _model(
            [node.proto for node in self.nodes],
            [value.declared(value.input_dims()) for value in self.inputs()],
            [value.declared() for value in self.outputs],
            [numpy_helper.from_array(value.arrays[0], value.name) for value in constants],
        )


class Growing:
    """`symbols` gives each open dimension its size in each feed."""

    def __init__(self, random, symbols):
        self.random, self.symbols = random, symbols
        self.nodes, self.values, self._count = [], [], 0

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, kinds="fiub", ranks=range(7), where=lambda value: True):
        """A value, most often a recent one, so that chains form for fusion."""
        fitting = [v for v in self.values if v.kind in kinds and v.rank in ranks and where(v)]
        if not fitting:
            raise RejectedError
        return fitting[-1] if self.chance(0.6) else self.choose(*fitting)

    def axis(self, value):
        if not value.rank:
            raise RejectedError
        return self.between(-value.rank, value.rank - 1)

    def input(self, dtype, dims):
        shapes = [[self.symbols.get(dim, [dim] * FEEDS)[i] for dim in dims] for i in range(FEEDS)]
        arrays = [array_for(self.random, dtype, shape, i) for i, shape in enumerate(shapes)]
        self.values.append(Value(self._name("x"), arrays, list(dims)))
        return self.values[-1]

    def constant(self, array, dtype=None):
        return Value(self._name("c"), [np.array(array, dtype)] * FEEDS, is_constant=True)

    def weights(self, dtype, shape):
        return self.constant(array_for(self.random, dtype, shape, self.choose(0, 0, 1)))

    def add(self, op_type, *operands, results=1, **attributes):
        """Operands that are not values become int64 constants."""
        inputs = [
            value if value is None or isinstance(value, Value) else self.constant(value, np.int64)
            for value in operands
        ]
        names = [self._name("v") for _ in range(results)]
        proto = helper.make_node(
            op_type, [value.name if value else "" for value in inputs], names, **attributes
        )
        outputs = self._evaluated(proto, [value for value in inputs if value])
        self.nodes.append(Node(proto, inputs, outputs))
        self.values += outputs
        return outputs[0] if results == 1 else outputs

    def add_branches(self, condition, value, first, second):
        """An If, whose branches each apply one operator to `value`."""
        branches = {}
        for key, op_type in (("then_branch", first), ("else_branch", second)):
            result = replace(value, name=self._name("b"))
            nodes = [helper.make_node(op_type, [value.name], [result.name])]
            branches[key] = helper.make_graph(nodes, result.name, [], [result.declared()])
        proto = helper.make_node("If", [condition.name], [self._name("v")], **branches)
        outputs = self._evaluated(proto, [condition, value])
        self.nodes.append(Node(proto, [condition, value], outputs))
        self.values += outputs

    def _evaluated(self, proto, inputs):
        if not trust.may_read(proto, inputs):
            raise RejectedError
        run = _runner(proto, inputs)
        answers = [run([value.arrays[i] for value in inputs]) for i in range(FEEDS)]
        lost = any(
            answer is None and all(value.arrays[i] is not None for value in inputs)
            for i, answer in enumerate(answers)
        )
        if answers[0] is None or (lost and self.chance(0.8)):
            raise RejectedError
        if any(array.size > MOST_ELEMENTS or array.ndim > 5 for a in answers if a for array in a):
            raise RejectedError
        outputs = [
            Value(name, [answer and answer[place] for answer in answers])
            for place, name in enumerate(proto.output)
        ]
        if any(a is not None and a.ndim != v.rank for v in outputs for a in v.arrays):
            raise RejectedError
        trust.assess(proto, inputs, outputs, run, self.random)
        if not all(value.trusted[SAMPLE] for value in outputs):
            raise RejectedError  # Verification holds us to the answer on the sample.
        return outputs

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "fuzz", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def _runner(proto, inputs):
    """A function from the node's operands to its results, or to None if ONNX Runtime raises."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    results = [helper.make_empty_tensor_value_info(name) for name in proto.output]
    model = _model([proto], [value.declared() for value in dict.fromkeys(inputs)], results)
    try:
        session = ort.InferenceSession(model.SerializeToString(), options)
    except Exception:
        raise RejectedError from None

    def run(arrays):
        if any(array is None for array in arrays) or trust.is_invalid(proto, arrays):
            return None
        try:
            return session.run(None, {v.name: a for v, a in zip(inputs, arrays, strict=True)})
        except Exception:
            return None

    return run
