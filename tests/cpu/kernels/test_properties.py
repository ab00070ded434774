"""Each kernel family on drawn shapes, attributes and vector widths."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.cpu.kernel_check import check, model_of, targets_that_run_here

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=12, phases=[Phase.generate]
)
targets = st.sampled_from(targets_that_run_here())
extents = st.sampled_from([1, 2, 3, 7, 16, 19, 40])
shapes = st.lists(extents, min_size=1, max_size=3)


@st.composite
def windows(draw):
    """The lengths of an input, a kernel that fits it, and the attributes of a window."""
    rank = draw(st.integers(1, 3))
    kernel, strides, dilations = (
        [draw(st.integers(1, most)) for _ in range(rank)] for most in (4, 3, 2)
    )
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    lengths = [span + draw(st.integers(1, 24 // rank)) for span in spans]
    pads = [draw(st.integers(0, size // 2)) for size in kernel * 2]
    return (
        lengths,
        kernel,
        f"kernel_shape={kernel}, strides={strides}, dilations={dilations}, pads={pads}",
    )


@seeded
@given(
    windows(),
    st.sampled_from(["Conv", "ConvTranspose"]),
    st.sampled_from([1, 3]),
    extents,
    extents,
    targets,
)
def test_convolution(window, kind, groups, depth, width, target):
    lengths, kernel, attributes = window
    sides = (groups * width, depth) if kind == "Conv" else (groups * depth, width)
    weights = {"w": (*sides, *kernel), "b": (groups * width,)}
    body = f"c = {kind}<{attributes}, group={groups}>(x, w, b) y = Relu(c)"
    check(model_of(f"float{[2, groups * depth, *lengths]} x", body, weights), target)


@seeded
@given(windows(), st.sampled_from(["MaxPool", "AveragePool", "Conv"]), extents, targets)
def test_pooling_and_depthwise(window, kind, channels, target):
    lengths, kernel, attributes = window
    call = (
        f"Conv<{attributes}, group={channels}>(x, w)"
        if kind == "Conv"
        else f"{kind}<{attributes}>(x)"
    )
    weights = {"w": (channels, 1, *kernel)}
    check(model_of(f"float{[1, channels, *lengths]} x", f"y = {call}", weights, opset=19), target)


@seeded
@given(st.lists(st.integers(1, 3), max_size=2), extents, extents, extents, st.booleans(), targets)
def test_matmul(batch, rows, depth, columns, constant, target):
    inputs = f"float{[*batch, rows, depth]} x" + f", float{[*batch, depth, columns]} w" * (
        not constant
    )
    check(model_of(inputs, "y = MatMul(x, w)", {"w": (depth, columns)} if constant else {}), target)


@seeded
@given(
    shapes, st.sampled_from(["Sum", "Max", "Min", "Mean", "L2"]), st.booleans(), st.data(), targets
)
def test_reduction(shape, kind, keeps, data, target):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    body = f"a = Abs(x) y = Reduce{kind}<keepdims={int(keeps)}>(a, axes)"
    check(model_of(f"float{shape} x", body, {"axes": axes}), target)


@seeded
@given(shapes, st.sampled_from(["Softmax", "LogSoftmax", "LayerNormalization"]), st.data(), targets)
def test_normalisation(shape, kind, data, target):
    shape = [*shape, 5]
    axis = data.draw(st.integers(0, len(shape) - 1))
    operands = "x, scale" if kind == "LayerNormalization" else "x"
    weights = {"scale": tuple(shape[axis:])}
    check(model_of(f"float{shape} x", f"y = {kind}<axis={axis}>({operands})", weights), target)


@seeded
@given(shapes, st.sampled_from(["float", "double", "int32", "int64"]), st.data(), targets)
def test_elementwise_on_views(shape, dtype, data, target):
    order = data.draw(st.permutations(range(len(shape))))
    other = [data.draw(st.sampled_from([1, shape[axis]])) for axis in order]
    body = f"t = Transpose<perm={order}>(x) p = Mul(t, z) g = Greater(p, z) y = Where(g, p, t)"
    check(model_of(f"{dtype}{shape} x, {dtype}{other} z", body), target)
