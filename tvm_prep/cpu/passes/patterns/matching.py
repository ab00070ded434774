"""Looking around a node, and putting new nodes in its place."""

from collections import defaultdict
from collections.abc import Callable

from tvm_prep.cpu.layout import Storage, View
from tvm_prep.cpu.passes.chains import scalar_in
from tvm_prep.cpu.passes.graph import Alias, Anchor, Elementwise, Graph, Node, Opaque, Tensor


class Surroundings:
    """Who makes and who reads each tensor of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.graph_nodes = graph, graph.nodes
        self.makers = {node.output: node for node in graph.nodes if not isinstance(node, Opaque)}
        self.readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        """None stands for the code behind the block."""
        for tensor in graph.results.values():
            self.readers[tensor].append(None)
        for node in reversed(graph.nodes):
            is_live = not isinstance(node, Alias | Elementwise) or self.readers[node.output]
            for tensor in dict.fromkeys(node.inputs) if is_live else ():
                self.readers[tensor].append(node)

    def sole_reader(self, tensor: Tensor) -> Node | None:
        return readers[0] if len(readers := self.readers[tensor]) == 1 else None

    def view(self, tensor: Tensor) -> View | None:
        """How a tensor lies in the one that it is an alias of, if that one were row-major."""
        if isinstance(node := self.makers.get(tensor), Alias):
            source = self.view(node.inputs[0])
            return source and node.arrange(source)
        if tensor.array is not None:
            return View.constant(tensor.array)
        return View.whole(Storage(tensor.shape, tensor.dtype))

    def scalar(self, tensor: Tensor) -> float | None:
        """The value of a float constant that has only one."""
        while isinstance(node := self.makers.get(tensor), Alias):
            tensor = node.inputs[0]
        array = tensor.array
        is_single = array is not None and (array.size == 1 or not any(array.strides))
        return scalar_in(self.view(tensor)) if is_single else None


# It may add nodes to the graph, and returns the node that takes the anchor's place, or None.
Pattern = Callable[[Surroundings, Anchor], Anchor | None]


def rewrite(graph: Graph, pattern: Pattern) -> None:
    """Offer each anchor to a pattern. What is left with no reader is dropped by the fusion.

    The new anchor may make a later tensor than the old one did, and then replaces its maker.
    """
    around, nodes = Surroundings(graph), graph.nodes
    replaced: dict[Node, list[Node]] = {}
    for node in nodes:
        graph.nodes = []
        if isinstance(node, Anchor) and (new := pattern(around, node)):
            replaced[around.makers[new.output]] = [*graph.nodes, new]
    graph.nodes = [new for node in nodes for new in replaced.get(node, [node])]
