"""Recognising attention: a product, elementwise work on its scores, a softmax and a product.

Every exporter's form and every operator's expansion comes to that, with aliases in between.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tvm_prep.cpu.formula import Access
from tvm_prep.cpu.kernels.attention import LONGEST_HEAD, Scoring, attention
from tvm_prep.cpu.layout import View
from tvm_prep.cpu.passes.chains import chained
from tvm_prep.cpu.passes.graph import Alias, Anchor, Elementwise, Graph, Node, Tensor
from tvm_prep.cpu.passes.patterns.matching import Surroundings
from tvm_prep.ops.sizes.size import Shape

_MOST_SCORING_NODES = 24
# Their result moves only one way with the score.
_MONOTONIC = ("add", "subtract", "multiply", "divide", "where", "tanh", "maximum", "minimum")

Aliases = tuple[Alias, ...]  # in the order in which they apply


def fuse_attention(around: Surroundings, weighting: Anchor) -> Anchor | None:
    if weighting.name != "matmul" or min(len(t.shape) for t in weighting.inputs) < 2:
        return None
    graph, shape = around.graph, weighting.output.shape
    found = _softmax_ahead(around, weighting.inputs[0])
    if found is None or weighting.inputs[0].shape[:-1] != shape[:-1]:
        return None
    softmax, later, hides_nan = found
    path = _path_from_product(around, softmax.inputs[0])
    if path is None:
        return None
    product, *steps = path
    aliases = (*(node for node in steps if isinstance(node, Alias)), *later)
    (queries, keys), values = product.inputs, weighting.inputs[1]
    heads = queries.shape[-1], shape[-1]
    if not all(isinstance(size, int) and size <= LONGEST_HEAD for size in heads):
        return None
    if min(len(queries.shape), len(keys.shape)) < 2 or not all(map(_keeps_axes, aliases)):
        return None
    scores = _Scores(around, product.output, steps)
    scores.at(softmax.inputs[0], later)
    leaves, compute = chained(scores.nodes, scores.own, around.view)
    operands, scale, keeps_heads = [], 1.0, len(shape) == 4 and all(map(_keeps_heads, aliases))
    for tensor, summed in ((queries, -1), (keys, -2), (values, None)):
        tensor, factor = _without_copies(
            around, tensor, may_share=summed != -1 and keeps_heads, unscales=bool(summed)
        )
        operands.append(
            _lifted(graph, tensor, product.output.shape, aliases, summed) if summed else tensor
        )
        scale *= factor
    is_monotonic = all(_is_monotonic(node, steps, product) for node in steps)
    scoring = Scoring(compute, scale, hides_nan, skips=is_monotonic and bool(leaves))
    graph.names[weighting.output] += [
        name for n in (*path, softmax) for name in graph.names[n.output]
    ]
    return Anchor(
        [*operands, *leaves], weighting.output, "attention", partial(attention, scoring=scoring)
    )


def _softmax_ahead(around: Surroundings, shares: Tensor) -> tuple[Anchor, Aliases, bool] | None:
    """The softmax, the aliases behind it, and whether its NaNs become 0, as torch writes it."""
    later: Aliases = ()
    node = around.makers.get(shares)
    while isinstance(node, Alias) and around.sole_reader(node.output):
        # Any other could take only some of the keys.
        keeps_keys = node.name == "stretch" and node.access and node.access.steps[-1][-1] == 1
        if not keeps_keys and node.name != "reshape":
            return None
        later, node = (node, *later), around.makers.get(node.inputs[0])
    if node is None or not around.sole_reader(node.output):
        return None
    hides_nan = isinstance(node, Elementwise) and node.name == "where" and len(node.inputs) == 3
    if hides_nan:
        test, zero, kept = node.inputs
        check = around.makers.get(test)
        if getattr(check, "name", "") != "isnan" or set(around.readers[kept]) != {node, check}:
            return None
        if around.scalar(zero) != 0 or not around.sole_reader(test):
            return None
        node = around.makers.get(kept)
    if not isinstance(node, Anchor) or node.name != "softmax" or node.option("logarithm"):
        return None
    return (node, later, hides_nan) if node.option("axis") == len(node.output.shape) - 1 else None


def _path_from_product(
    around: Surroundings, scores: Tensor, room: int = _MOST_SCORING_NODES
) -> list[Alias | Elementwise | Anchor] | None:
    """A product, and the nodes that lead from it to `scores`. Each alone reads the last."""
    node = around.makers.get(scores)
    if node is None or not room or not around.sole_reader(scores) or scores.dtype != "float32":
        return None
    if isinstance(node, Anchor):
        return [node] if node.name == "matmul" else None
    if isinstance(node, Elementwise) and not node.vectorises:
        return None
    paths = (_path_from_product(around, tensor, room - 1) for tensor in node.inputs)
    usable = (p for p in paths if p and (not isinstance(node, Alias) or _keeps_axes(node)))
    return next(([*path, node] for path in usable), None)


def _is_monotonic(node: Node, steps: Sequence[Node], product: Node) -> bool:
    if not isinstance(node, Elementwise):
        return True
    before = [product, *steps][steps.index(node)]
    places = [
        i for i, tensor in enumerate(node.inputs) if tensor is getattr(before, "output", None)
    ]
    return (
        node.name in _MONOTONIC
        and len(node.inputs) > (node.name != "tanh")
        and (node.name != "divide" or places == [0])
    )


def _keeps_axes(alias: Alias) -> bool:
    """Whether it leaves queries and keys on the last two axes, apart from all the others."""
    before, after = alias.inputs[0].shape, alias.output.shape
    if alias.name == "reshape":
        return before[-2:] == after[-2:]
    steps = alias.access.steps if alias.access and len(before) == len(after) else None
    return bool(steps) and all(
        step == 0 for j, row in enumerate(steps or ()) for i, step in enumerate(row) if i != j
    )


class _Scores:
    """Copies of the nodes that compute the scores, at the shape that the kernel works in.

    A mask that is computed from vectors is among them, so that no square of it is stored.
    """

    def __init__(self, around: Surroundings, products: Tensor, steps: Sequence[Node]) -> None:
        self._around, self._steps = around, steps
        self.own, self._products = Tensor((), "float32"), products
        self.nodes: list[Elementwise] = []
        self._done: dict[tuple[Tensor, Aliases], Tensor] = {}

    def at(self, tensor: Tensor, aliases: Aliases) -> Tensor:
        if (tensor, aliases) not in self._done:
            self._done[tensor, aliases] = self._copy(tensor, aliases)
        return self._done[tensor, aliases]

    def _copy(self, tensor: Tensor, aliases: Aliases) -> Tensor:
        node, graph = self._around.makers.get(tensor), self._around.graph
        if tensor is self._products:
            return self.own
        if isinstance(node, Alias):
            return self.at(node.inputs[0], (node, *aliases))
        if isinstance(node, Elementwise) and (
            node in self._steps or self._is_square(node, aliases)
        ):
            inputs = [self.at(each, aliases) for each in node.inputs]
            self.nodes.append(replace(node, inputs=inputs, output=Tensor((), tensor.dtype)))
            return self.nodes[-1].output
        for alias in aliases:
            tensor = graph.alias(tensor, alias.output.shape, alias.arrange)
            if tensor.array is None and isinstance(made := graph.nodes[-1], Alias):
                self._around.makers[tensor] = made
        return tensor

    def _is_square(self, node: Elementwise, aliases: Aliases) -> bool:
        view = self._around.view(node.output)
        for alias in aliases:
            view = view and alias.arrange(view)
        is_cheap = node.vectorises and len(self._done) < 4 * _MOST_SCORING_NODES
        return is_cheap and view is not None and 0 not in view.strides[-2:]


def _lifted(graph: Graph, tensor: Tensor, scores: Shape, aliases: Aliases, summed: int) -> Tensor:
    """A factor of the scores, such that the product is what the aliases make of those."""
    has_fewer_heads = len(tensor.shape) == len(scores) == 4 and tensor.shape[1] not in (
        1,
        scores[1],
    )

    def like(shape: Shape) -> Shape:
        own = list(shape)
        own[summed] = tensor.shape[summed]
        if has_fewer_heads:
            own[1] = tensor.shape[1]
        return tuple(own)

    result = graph.alias(tensor, like(scores), partial(View.broadcast, shape=like(scores)))
    for alias in aliases:
        shape = like(alias.output.shape)
        if alias.access is None:
            result = graph.reshape(result, shape)
            continue
        steps, starts = list(alias.access.steps), list(alias.access.starts)
        steps[summed], starts[summed] = tuple(int(i == summed) for i in range(-len(shape), 0)), 0
        result = graph.affine(result, shape, Access(tuple(steps), tuple(starts)))
    return result


def _without_copies(
    around: Surroundings, tensor: Tensor, may_share: bool, unscales: bool
) -> tuple[Tensor, float]:
    """An operand without a constant factor, which is returned too, and without repeated heads."""
    source, factor, aliases = tensor, 1.0, list[Alias]()
    while (node := around.makers.get(source)) is not None:
        if isinstance(node, Alias):
            if may_share and (few := _distinct_heads(around, node, aliases)):
                return few, factor
            source, aliases = node.inputs[0], [node, *aliases]
            continue
        numbers = [around.scalar(each) for each in node.inputs]
        if (
            not unscales
            or node.name != "multiply"
            or len(numbers) != 2
            or sum(map(bool, numbers)) != 1
        ):
            break
        source, factor = node.inputs[bool(numbers[0])], factor * (numbers[0] or numbers[1] or 1)
    for alias in aliases:
        source = around.graph.alias(source, alias.output.shape, alias.arrange)
    return source, factor


def _distinct_heads(around: Surroundings, merge: Alias, later: Sequence[Alias]) -> Tensor | None:
    """What `later` makes of the distinct heads, if `merge` joins those with their repeats."""
    source, shape = merge.inputs[0], merge.output.shape
    if merge.name != "reshape" or (len(source.shape), len(shape)) != (5, 4):
        return None
    view, heads = around.view(source), source.shape[1]
    if view is None or view.strides[2] != 0 or not isinstance(heads, int):
        return None
    if shape != (source.shape[0], heads * source.shape[2], *source.shape[3:]):
        return None
    if not isinstance(shape[1], int) or not all(map(_keeps_heads, later)):
        return None
    few = around.graph.alias(source, _with_heads(shape, heads), lambda v: v.permute([0, 1, 3, 4]))
    for alias in later:
        assert alias.access is not None
        few = around.graph.affine(few, _with_heads(alias.output.shape, heads), alias.access)
    return few


def _keeps_heads(alias: Alias) -> bool:
    before, after, access = alias.inputs[0].shape, alias.output.shape, alias.access
    if access is None or len(before) != 4 or len(after) != 4 or before[1] != after[1]:
        return False
    along_heads = tuple(row[1] for row in access.steps)
    return access.steps[1] == along_heads == (0, 1, 0, 0) and access.starts[1] == 0


def _with_heads(shape: Shape, heads: int) -> Shape:
    return (shape[0], heads, *shape[2:])
