"""Group the nodes of a graph into kernels."""

from collections import defaultdict
from dataclasses import dataclass, field

from tvm_prep.cpu.passes.graph import Alias, Anchor, Elementwise, Graph, Node, Opaque, Tensor

# Beyond this a chain runs out of registers, and takes long to compile.
_LONGEST_CHAIN = 32


@dataclass(eq=False)
class FusedGroup:
    """Elementwise nodes around at most one anchor. Only `output` is read by other nodes."""

    output: Tensor
    before: list[Elementwise] = field(default_factory=list)
    anchor: Anchor | None = None
    after: list[Elementwise] = field(default_factory=list)


def fuse(graph: Graph) -> list[FusedGroup | Alias | Opaque]:
    """The steps that compute the graph's results, in order. Dead nodes are left out."""
    results = set(graph.results.values())
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    group_of: dict[Node, FusedGroup] = {}
    steps: list[FusedGroup | Alias | Opaque] = []
    for node in reversed(graph.nodes):
        if not isinstance(node, Opaque) and node.output not in results and not readers[node.output]:
            continue
        for tensor in node.inputs:
            readers[tensor].append(node)
        if isinstance(node, Alias | Opaque):
            steps.append(node)
            continue
        groups = {group_of.get(reader) for reader in readers[node.output]}
        group = groups.pop() if len(groups) == 1 and node.output not in results else None
        if group is None or not _join(group, node, readers[node.output]):
            group = FusedGroup(node.output)
            steps.append(group)
            if isinstance(node, Anchor):
                group.anchor = node
            else:
                group.after.append(node)
        group_of[node] = group
    return steps[::-1]


def _join(group: FusedGroup, node: Anchor | Elementwise, readers: list[Node]) -> bool:
    """Add a node to the group of all its readers, if it can be computed there."""
    vectorises = all(member.vectorises for member in group.after)
    if all(reader in group.after for reader in readers):
        if isinstance(node, Anchor):
            if group.anchor is not None or not node.fuses_after or not vectorises:
                return False
            group.anchor = node
            return True
        if node.vectorises != vectorises or len(group.after) >= _LONGEST_CHAIN:
            return False
        group.after.insert(0, node)
        return True
    if isinstance(node, Anchor) or group.anchor is None or not group.anchor.fuses_before:
        return False
    if any(reader in group.after for reader in readers):
        return False
    if not node.vectorises or not node.inputs or len(group.before) >= _LONGEST_CHAIN:
        return False
    group.before.insert(0, node)
    return True


def feeding_steps(graph: Graph) -> set[Tensor]:
    """Tensors whose last bit can change a later result by much, as it can ahead of a Floor."""
    exact: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, Opaque) or (isinstance(node, Elementwise) and node.steps):
            exact.update(node.inputs)
        if isinstance(node, Alias | Elementwise) and node.output in exact:
            exact.update(node.inputs)
    return exact
