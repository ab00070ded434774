"""Kernels that pick elements: the non-zero ones, the best ones, and boxes that do not overlap."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_prep.cpu.expressions import same_lanes, select
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.vector_math import maximum, minimum, real
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.cpu.tir_sizes import Expr, Size, as_expr

# Given the index of a row and two positions in it: whether the first ranks ahead of the second.
Precedes = Callable[[Kernel, Sequence[Expr], Expr, Expr], Expr]

_LANES = 8


def _kernel(name: str, shape: Sequence[Size], dtype: str = "int64") -> Kernel:
    return Kernel(name, dense_view(shape, dtype, range(len(shape))))


def _is_set(value: Expr) -> Expr:
    if str(value.ty.dtype) == "bool":
        return value
    # Not `!=`, which TVM takes to be false for NaN.
    return tirx.Not(tirx.EQ(value, tirx.const(0, str(value.ty.dtype))))


def count_non_zero(data: View) -> Kernel:
    kernel = _kernel("count", [1])
    count = kernel.variables(0)
    with kernel.grid(data.shape) as index:
        count[0] = count[0] + _is_set(kernel.load(data, index)).astype("int64")
    kernel.store(kernel.output, [0], count[0])
    return kernel


def non_zero(data: View, count: Size) -> Kernel:
    """`[axis, count]`: where the elements are, in row-major order."""
    kernel = _kernel("non_zero", [data.rank, count])
    done = kernel.variables(0)
    with kernel.grid(data.shape) as index, kernel.when(_is_set(kernel.load(data, index))):
        column = kernel.let(done[0])
        for axis, position in enumerate(index):
            kernel.store(kernel.output, [axis, column], position)
        done[0] = column + 1
    return kernel


def by_value(data: View, largest: bool) -> Precedes:
    """Equal values keep their order."""

    def precedes(kernel: Kernel, row: Sequence[Expr], first: Expr, second: Expr) -> Expr:
        a, b = (kernel.let(kernel.load(data, [*row, at])) for at in (first, second))
        return tirx.Or(a > b if largest else a < b, tirx.And(tirx.EQ(a, b), first < second))

    return precedes


def best_positions(shape: Sequence[Size], count: Size, precedes: Precedes) -> Kernel:
    """The first `count` positions of each row of `shape`, in the order that `precedes` defines."""
    kernel = _kernel("best", [*shape[:-1], count])
    heap, length, size = kernel.output, as_expr(shape[-1]), as_expr(count)
    kernel.require(size <= length, "TopK's k exceeds the length of its axis", ValueError)
    with kernel.grid(shape[:-1]) as row:

        def entry(place: Expr) -> Expr:
            return kernel.let(kernel.load(heap, [*row, place]))

        def sink(item: Expr, start: Expr, end: Expr) -> None:
            """The entry that ranks last is at the root."""
            place, child = kernel.variables(start), kernel.variables(2 * start + 1)
            with kernel.repeat_while(child[0] < end):
                left = kernel.let(child[0])
                right = kernel.let(tirx.min(left + 1, end - 1))
                behind = precedes(kernel, row, entry(left), entry(right))
                later = kernel.let(tirx.Select(behind, right, left))
                moved = entry(later)
                child[0] = end
                with kernel.when(precedes(kernel, row, item, moved)):
                    kernel.store(heap, [*row, kernel.let(place[0])], moved)
                    place[0], child[0] = later, 2 * later + 1
            kernel.store(heap, [*row, kernel.let(place[0])], item)

        with kernel.loop(size) as i:
            sink(size - 1 - i, size - 1 - i, size)
        with kernel.when(size > 0), kernel.loop(length - size, size) as item:  # noqa: SIM117
            with kernel.when(precedes(kernel, row, item, entry(0))):
                sink(item, as_expr(0), size)
        with kernel.loop(tirx.max(size - 1, as_expr(0))) as i:
            item = entry(size - 1 - i)
            kernel.store(heap, [*row, size - 1 - i], entry(0))
            sink(item, as_expr(0), size - 1 - i)
    return kernel


def by_class_then_score(found: View, scores: View) -> Precedes:
    """`found` lists candidates as `[image, class, box]` columns."""

    def precedes(kernel: Kernel, _: Sequence[Expr], first: Expr, second: Expr) -> Expr:
        places = [[kernel.load(found, [i, at]) for i in range(3)] for at in (first, second)]
        a, b = (kernel.let(kernel.load(scores, place)) for place in places)
        same = tirx.And(*(tirx.EQ(places[0][i], places[1][i]) for i in range(2)))
        return select(tirx.And(same, tirx.Not(tirx.EQ(a, b))), a > b, first < second)

    return precedes


def ranked_boxes(found: View, order: View, boxes: View, classes: Size, centred: bool) -> Kernel:
    """Five rows: the low and the high corner of each candidate, and a number for its class."""
    count = order.shape[0]
    kernel = _kernel("ranked_boxes", [5, count + _LANES], "float32")
    with kernel.loop(count) as rank:
        column = kernel.let(kernel.load(order, [rank]))
        image, label, box = (kernel.let(kernel.load(found, [i, column])) for i in range(3))
        for axis in range(2):
            a, b = (kernel.let(kernel.load(boxes, [image, box, i])) for i in (axis, axis + 2))
            ends = (a - b / 2, a + b / 2) if centred else (minimum(a, b), maximum(a, b))
            kernel.store(kernel.output, [axis, rank], ends[0])
            kernel.store(kernel.output, [axis + 2, rank], ends[1])
        kernel.store(kernel.output, [4, rank], (image * as_expr(classes) + label).astype("float32"))
    for row in range(5):  # A last vector may reach this far.
        kernel.store(kernel.output, [row, as_expr(count)], real(-1), _LANES)
    return kernel


def suppress(ranked: View, count: Size, limit: View, overlap: View) -> Kernel:
    """1 for each box that stays. A box that stays strikes out the later ones of its class."""
    kernel = _kernel("suppress", [count + _LANES], "float32")
    stays, total = kernel.output, as_expr(count)
    with kernel.loop(count + _LANES) as i:
        kernel.store(stays, [i], (i < total).astype("float32"))
    threshold = kernel.let(kernel.load(overlap, []))
    inside = tirx.And(threshold >= 0, threshold <= 1)
    kernel.require(inside, "NonMaxSuppression's iou_threshold is not between 0 and 1", ValueError)
    kept, label = kernel.variables(0), kernel.variables(real(-1))
    with kernel.loop(count) as i:
        box = [kernel.let(kernel.load(ranked, [row, i])) for row in range(5)]
        kept[0] = tirx.Select(tirx.EQ(label[0], box[4]), kept[0], as_expr(0))
        label[0] = box[4]
        with kernel.when(kept[0] >= kernel.load(limit, [])):
            kernel.store(stays, [i], real(0))
        with kernel.when(kernel.load(stays, [i]) > 0):
            kept[0] = kept[0] + 1
            start = kernel.variables(i + 1)
            with kernel.repeat_while(tirx.EQ(kernel.load(ranked, [4, start[0]]), box[4])):
                at = kernel.let(start[0])
                others = [kernel.let(kernel.load(ranked, [row, at], _LANES)) for row in range(5)]
                old = kernel.let(kernel.load(stays, [at], _LANES))
                new = select(_overlap(kernel, box, others) > threshold, real(0), old)
                same = tirx.EQ(*same_lanes(others[4], box[4]))
                kernel.store(stays, [at], select(same, new, old), _LANES)
                start[0] = tirx.min(at + _LANES, total)
    return kernel


def _overlap(kernel: Kernel, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Intersection over union: 0 or NaN for boxes that do not meet."""
    height, width = (
        kernel.let(maximum(minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]), real(0)))
        for i in range(2)
    )
    common = kernel.let(height * width)
    areas = [kernel.let((box[2] - box[0]) * (box[3] - box[1])) for box in (a, b)]
    return common / (areas[0] + areas[1] - common)
