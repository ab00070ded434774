"""Giving one symbol to the open input dimensions that the graph ties together."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tvm_prep.graph.inference import forget_shapes, infer_graph
from tvm_prep.graph.inputs.shapes import OpenSize
from tvm_prep.ops.analysis import analyse
from tvm_prep.ops.sizes.accepted import groups_of, meeting_pairs, namesakes, tied_pairs
from tvm_prep.ops.sizes.algebra import root_symbols
from tvm_prep.ops.sizes.facts import Sizes
from tvm_prep.rules.rule import report_of

# More broadcasts than this between namesakes mean that each layer adds some, as in a decoder.
_MOST_JOINS = 6
_CASCADE = (
    "Input dimensions that have one name and meet in the graph must be equal here, and neither "
    "is broadcast from 1. To allow that, give them different names in `shapes`."
)


def tie_sizes(
    model: ir.Model,
    symbols: Mapping[str, OpenSize],
    by_name: bool,
    samples: Sequence[Mapping[str, int]] = (),
) -> int:
    """Returns how many axes were renamed. `samples` has each symbol's size in each sample.

    With `by_name`, two that the model names alike are also tied where they only meet in a
    broadcast, so that a module's signature reads like the model's.
    """
    if len(symbols) < 2:
        return 0
    sizes, report = analyse(model), report_of(model)
    pairs = [pair for pair in tied_pairs(sizes) if set(pair) <= symbols.keys()]
    numbers: dict[str, int] = {}
    if by_name:
        met = groups_of(symbols, (p for p in meeting_pairs(sizes) if set(p) <= symbols.keys()))
        firsts: dict[tuple[str, str], str] = {}
        pairs += [(firsts.setdefault((met[n], s.family), n), n) for n, s in symbols.items()]
    families = {name: symbol.family for name, symbol in symbols.items()}
    if _CASCADE in report.notes or _cascades(sizes, families):
        report.note(_CASCADE)
        pairs += [
            (a, b) for a, b in namesakes(sizes, families) if all(s[a] == s[b] for s in samples)
        ]
        numbers = _required_numbers(sizes, symbols)
    # A symbol that still has the model's or the user's name gives it to the others.
    first = groups_of(sorted(symbols, key=lambda name: symbols[name].family != name), pairs)
    count = 0
    for value in model.graph.inputs:
        if value.shape is not None and isinstance(value.type, ir.TensorType):
            old = [size if isinstance(size, int) else size.value for size in value.shape]
            new = [numbers.get(n, first.get(n, n)) if isinstance(n, str) else n for n in old]
            count += sum(a != b for a, b in zip(old, new, strict=True))
            value.shape = ir.Shape(new)
    if count:
        forget_shapes(model)
        infer_graph(model)
    return count


def _cascades(sizes: Sizes, families: Mapping[str, str]) -> bool:
    """Each join is a size of its own. Many keep layers from sharing kernels, and from fusing."""
    names = (
        Counter(families.get(s.name, s.name) for s in root_symbols(size)) for size in sizes.joins
    )
    return sum(max(counts.values(), default=0) > 1 for counts in names) > _MOST_JOINS


def _required_numbers(sizes: Sizes, symbols: Mapping[str, OpenSize]) -> dict[str, int]:
    """The dimensions that the graph takes at just one size, such as the heads of a cache."""
    plain = {symbol.size: symbol.name for symbol in sizes.inputs if symbol.name in symbols}
    return {
        name: a
        for a, b, is_hard in sizes.meetings
        if is_hard and isinstance(a, int) and not isinstance(b, int) and (name := plain.get(b))
        if symbols[name].least <= a <= (symbols[name].greatest or a)
    }
