"""Output shapes of the operators whose sizes ONNX's own inference loses.

Each function sees a node whose inputs all have a known rank. None leaves the node to ONNX.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tvm_prep.graph.nodes import attribute, constant, operand
from tvm_prep.ops.sizes.algebra import LONGEST_AXIS, Algebra, Dim, product
from tvm_prep.ops.sizes.facts import Sizes

Shapes = Sequence[Sequence[Dim]] | None
ShapeFunction = Callable[[Sizes, ir.Node], Shapes]
SHAPE_FUNCTIONS: dict[str, ShapeFunction] = {}


def _shapes_of(*op_types: str) -> Callable[[ShapeFunction], ShapeFunction]:
    def register(function: ShapeFunction) -> ShapeFunction:
        SHAPE_FUNCTIONS.update(dict.fromkeys(op_types, function))
        return function

    return register


def _input(sizes: Sizes, node: ir.Node, index: int = 0) -> list[Dim]:
    return list(sizes.ranked(node.inputs[index]))


def steering_axes(node: ir.Node, index: int, rank: int, count: int) -> list[int] | None:
    """The axes that an optional operand lists, by default the first `count`."""
    if operand(node, index) is None:
        return list(range(count))
    axes = constant(node.inputs[index])
    return None if axes is None else [int(axis) % rank for axis in axes.flat]


def _stretch_open_axes(sizes: Sizes, node: ir.Node, index: int, joined: Sequence[Dim]) -> None:
    """`joined` is the broadcast shape. None stands for an axis that takes no part."""
    pairs = zip(_input(sizes, node, index)[::-1], joined[::-1], strict=False)
    sizes.stretch(node, index, [own if own == 1 or to is None else to for own, to in pairs][::-1])


@_shapes_of(
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "PRelu"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
def _broadcast(sizes: Sizes, node: ir.Node) -> Shapes:
    joined = sizes.broadcast(node, [sizes.ranked(value) for value in node.inputs])
    for index in range(len(node.inputs)):
        _stretch_open_axes(sizes, node, index, joined)
    return [joined]


@_shapes_of("MatMul", "MatMulInteger")
def _matmul(sizes: Sizes, node: ir.Node) -> Shapes:
    left, right = _input(sizes, node), _input(sizes, node, 1)
    batch = sizes.broadcast(node, [tuple(left[:-2]), tuple(right[:-2])])
    depth = _preferred([left[-1], right[-min(2, len(right))]])
    _stretch_open_axes(sizes, node, 0, [*batch, None, depth])
    _stretch_open_axes(sizes, node, 1, [*batch, depth, None] if len(right) > 1 else [depth])
    return [[*batch, *left[-2:-1], *right[1:][-1:]]]


@_shapes_of("Gemm")
def _gemm(sizes: Sizes, node: ir.Node) -> Shapes:
    order_a, order_b = (-1 if attribute(node, name, 0) else 1 for name in ("transA", "transB"))
    left, right = _input(sizes, node)[::order_a], _input(sizes, node, 1)[::order_b]
    if len(left) != 2 or len(right) != 2:
        return None
    depth = _preferred([left[1], right[0]])
    sizes.stretch(node, 0, [left[0], depth][::order_a])
    sizes.stretch(node, 1, [depth, right[1]][::order_b])
    if operand(node, 2) is not None:
        _stretch_open_axes(sizes, node, 2, [left[0], right[1]])
    return [[left[0], right[1]]]


def _preferred(equal: Sequence[Dim]) -> Dim:
    """Of sizes that must be equal, a number if there is one."""
    return next((dim for dim in equal if isinstance(dim, int)), equal[0])


@_shapes_of("Concat")
def _concat(sizes: Sizes, node: ir.Node) -> Shapes:
    shapes = [sizes.ranked(value) for value in node.inputs]
    if len(set(map(len, shapes))) > 1:
        return None
    axis = attribute(node, "axis") % len(shapes[0])
    joined = [_preferred(column) for column in zip(*shapes, strict=True)]
    for index, shape in enumerate(shapes):
        sizes.stretch(node, index, [*joined[:axis], shape[axis], *joined[axis + 1 :]])
    joined[axis] = sum(shape[axis] for shape in shapes)
    return [joined]


@_shapes_of("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
def _windows(sizes: Sizes, node: ir.Node) -> Shapes:
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes:
        return None
    batch, channels, *lengths = _input(sizes, node)
    kernel, rank, algebra = attribute(node, "kernel_shape"), len(lengths), sizes.algebra
    transposed = node.op_type == "ConvTranspose"
    if node.op_type.startswith("Conv"):
        first, second, *kernel = _input(sizes, node, 1)
        second *= attribute(node, "group", 1)
        taken, channels = (first, second) if transposed else (second, first)
        sizes.stretch(node, 0, [batch, taken, *lengths])
    pads = attribute(node, "pads", [0] * 2 * rank)
    shape = [batch, channels]
    for axis, length in enumerate(lengths):
        span = (kernel[axis] - 1) * attribute(node, "dilations", [1] * rank)[axis] + 1
        stride, padding = attribute(node, "strides", [1] * rank)[axis], sum(pads[axis::rank])
        if transposed:
            grown = attribute(node, "output_padding", [0] * rank)[axis]
            shape.append(stride * (length - 1) + grown + span - padding)
        elif attribute(node, "ceil_mode", 0):
            steps = algebra.ceildiv(length + padding - span, stride)
            # No window starts in the padding.
            shape.append(algebra.minimum(steps + 1, algebra.ceildiv(length + pads[axis], stride)))
        else:
            shape.append(algebra.floordiv(length + padding - span, stride) + 1)
    return [shape] * len(node.outputs)


@_shapes_of("Reshape")
def _reshape(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, target, algebra = _input(sizes, node), sizes.elements(node.inputs[1]), sizes.algebra
    if target is None:
        return None
    for axis, dim in enumerate(target[: len(shape)]):
        # A size of 0 is taken as it stands: the tensor is empty, or the element count tells.
        literal = isinstance(dim, int) or any(algebra.reads(dim))
        if literal and not attribute(node, "allowzero", 0):
            target[axis] = algebra.if_equal(dim, 0, shape[axis], dim)
    given = product(algebra.choose(dim, 1, dim) for dim in target)
    rest = algebra.floordiv(product(shape), given)
    return [[algebra.choose(dim, rest, dim) for dim in target]]


@_shapes_of("Flatten")
def _flatten(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, axis = _input(sizes, node), attribute(node, "axis", 1)
    return [[product(shape[:axis]), product(shape[axis:])]]


@_shapes_of("Expand")
def _expand(sizes: Sizes, node: ir.Node) -> Shapes:
    target = sizes.elements(node.inputs[1])
    if target is None:
        return None
    return [sizes.broadcast(node, [sizes.ranked(node.inputs[0]), sizes.extents(node, target)])]


@_shapes_of("ConstantOfShape")
def _constant_of_shape(sizes: Sizes, node: ir.Node) -> Shapes:
    target = sizes.elements(node.inputs[0])
    return None if target is None else [target]


@_shapes_of("Tile")
def _tile(sizes: Sizes, node: ir.Node) -> Shapes:
    if (repeats := sizes.elements(node.inputs[1])) is None:
        return None
    pairs = zip(_input(sizes, node), sizes.extents(node, repeats), strict=True)
    return [[dim * times for dim, times in pairs]]


@_shapes_of("Range")
def _range(sizes: Sizes, node: ir.Node) -> Shapes:
    start, limit, delta = ((sizes.elements(value) or [None])[0] for value in node.inputs)
    if start is None or limit is None or not isinstance(delta, int) or not delta:
        return [[sizes.algebra.fresh()]]
    distance = limit - start if delta > 0 else start - limit
    return [[sizes.algebra.maximum(sizes.algebra.ceildiv(distance, abs(delta)), 0)]]


@_shapes_of("Slice")
def _slice(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, algebra = _input(sizes, node), sizes.algebra
    starts, ends = sizes.elements(node.inputs[1]), sizes.elements(node.inputs[2])
    if starts is None or ends is None:
        return None
    axes, steps = steering_axes(node, 3, len(shape), len(starts)), slice_steps(node, len(starts))
    if axes is None or steps is None or 0 in steps:
        return None
    offsets = sizes.offsets[node] = [0] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = shape[axis]
        first, stop = _position(algebra, start, length), _position(algebra, end, length)
        if step > 0:
            first = algebra.maximum(first, 0)
            distance = algebra.minimum(stop, length) - first
        else:
            first = first if start == -1 else algebra.minimum(algebra.maximum(first, 0), length - 1)
            distance = first - algebra.maximum(stop, -1)
        shape[axis] = algebra.maximum(algebra.ceildiv(distance, min(abs(step), LONGEST_AXIS)), 0)
        offsets[axis] = algebra.size(first + 1, node.graph) - 1
    return [shape]


def slice_steps(node: ir.Node, count: int) -> list[int] | None:
    if operand(node, 4) is None:
        return [1] * count
    steps = constant(node.inputs[4])
    return None if steps is None else steps.ravel().tolist()


def _position(algebra: Algebra, given: Dim, length: Dim) -> Dim:
    """A Slice bound counted from the front. It may still lie outside the axis."""
    if isinstance(given, int) and abs(given) >= LONGEST_AXIS:
        return length if given > 0 else -1
    if any(algebra.reads(given)):  # It may be the largest integer, which must not overflow.
        given = algebra.maximum(algebra.minimum(given, LONGEST_AXIS), -LONGEST_AXIS)
    return algebra.choose(given, given + length, given)


@_shapes_of("Split")
def _split(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, count = _input(sizes, node), len(node.outputs)
    axis, parts = attribute(node, "axis", 0) % len(shape), sizes.elements(operand(node, 1))
    if parts is None and operand(node, 1) is not None:
        return None
    if not parts:
        part = sizes.algebra.ceildiv(shape[axis], count)
        parts = [*[part] * (count - 1), shape[axis] - part * (count - 1)]
    return [[*shape[:axis], part, *shape[axis + 1 :]] for part in parts]


@_shapes_of("Pad")
def _pad(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, pads = _input(sizes, node), sizes.elements(node.inputs[1])
    axes = steering_axes(node, 3, len(shape), len(shape))
    if pads is None or axes is None:
        return None
    offsets = sizes.offsets[node] = [0] * len(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis], offsets[axis] = shape[axis] + before + after, -before
    return [shape]


@_shapes_of("TopK")
def _top_k(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, k = _input(sizes, node), sizes.elements(node.inputs[1])
    shape[attribute(node, "axis", -1)] = k[0] if k else sizes.algebra.fresh()
    return [shape, shape]


@_shapes_of("Resize")
def _resize(sizes: Sizes, node: ir.Node) -> Shapes:
    shape = _input(sizes, node)
    axes = attribute(node, "axes", range(len(shape)))
    scales, targets = constant(operand(node, 2)), sizes.elements(operand(node, 3))
    if targets and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        for axis, target in zip(axes, targets, strict=True):
            shape[axis] = target
    elif scales is not None and scales.size:
        for axis, scale in zip(axes, scales, strict=True):
            if not scale % 1:
                shape[axis] *= int(scale)
            elif isinstance(shape[axis], int):
                shape[axis] = int(scale * scales.dtype.type(shape[axis]))
            else:
                shape[axis] = sizes.algebra.fresh()
    else:
        return None
    return [shape]


@_shapes_of("DepthToSpace", "SpaceToDepth")
def _blocks(sizes: Sizes, node: ir.Node) -> Shapes:
    batch, channels, *space = _input(sizes, node)
    block, divide = attribute(node, "blocksize"), sizes.algebra.floordiv
    if node.op_type == "DepthToSpace":
        return [[batch, divide(channels, block**2), *(dim * block for dim in space)]]
    return [[batch, channels * block**2, *(divide(dim, block) for dim in space)]]


@_shapes_of("NonZero")
def _non_zero(sizes: Sizes, node: ir.Node) -> Shapes:
    return [[max(len(_input(sizes, node)), 1), sizes.algebra.fresh()]]


@_shapes_of("NonMaxSuppression")
def _selected_boxes(sizes: Sizes, node: ir.Node) -> Shapes:
    batch, count, _ = _input(sizes, node)
    scored_batch, classes, scored = _input(sizes, node, 1)
    batch, count = _preferred([batch, scored_batch]), _preferred([count, scored])
    sizes.stretch(node, 0, [batch, count, 4])
    sizes.stretch(node, 1, [batch, classes, count])
    return [[sizes.algebra.fresh(), 3]]


@_shapes_of("Compress", "Unique")
def _filtered(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, axis, count = _input(sizes, node), attribute(node, "axis"), sizes.algebra.fresh()
    if axis is None:
        shape, axis = [product(shape)], 0
    length, shape[axis] = shape[axis], count
    return [shape, [count], [length], [count]][: len(node.outputs)]


@_shapes_of("RoiAlign")
def _roi_align(sizes: Sizes, node: ir.Node) -> Shapes:
    count = _preferred([_input(sizes, node, 1)[0], _input(sizes, node, 2)[0]])
    sizes.stretch(node, 1, [count, 4])
    sizes.stretch(node, 2, [count])
    height, width = attribute(node, "output_height", 1), attribute(node, "output_width", 1)
    return [[count, _input(sizes, node)[1], height, width]]


@_shapes_of("ScatterElements")
def _scatter_elements(sizes: Sizes, node: ir.Node) -> Shapes:
    sizes.stretch(node, 2, _input(sizes, node, 1))
    return [_input(sizes, node)]


@_shapes_of("ScatterND")
def _scatter_nd(sizes: Sizes, node: ir.Node) -> Shapes:
    shape, (*rows, depth) = _input(sizes, node), _input(sizes, node, 1)
    if isinstance(depth, int):
        sizes.stretch(node, 2, [*rows, *shape[depth:]])
    return [shape]
