"""The kinds of fault in `cases/edges`, on other operators and types."""

import numpy as np
import pytest

import tvm_prep
from tests.cpu.kernel_check import model_of
from tests.routes import ROUTES
from tests.support import run_ort
from tvm_prep import InputError

NAN, INF = np.nan, np.inf
ROWS = np.float32([[1, NAN, 3, 2], [NAN, 1, 3, 2], [-INF] * 4, [INF, -1, 0, INF]])


def assert_exact(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def of_each(inputs, calls, numbers):
    """One model with an output for each call."""
    names = [f"y{index}" for index in range(len(calls))]
    body = " ".join(
        call.replace("@", name) if "@" in call else f"{name} = {call}"
        for name, call in zip(names, calls, strict=True)
    )
    return model_of(inputs, body, numbers, ", ".join(names))


@pytest.mark.parametrize("route", ROUTES)
def test_nan_and_infinity(route):
    calls = [
        *(f"{name}(x)" for name in ("Relu", "Sign", "Cast<to=9>", "ArgMax<axis=1>", "ArgMin")),
        *(f"Reduce{name}(x, last)" for name in ("Max", "Min")),
        *(f"{name}(x, half)" for name in ("Max", "Min", "Clip", "Greater", "LessOrEqual")),
        "QuantizeLinear(x, half, zero)",
        "@, places = TopK(x, two)",
        "values, @ = TopK<largest=0>(x, two)",
    ]
    numbers = {"last": [1], "two": [2], "half": np.float32(0.5), "zero": np.int8(0)}
    model = of_each("float[4,4] x", calls, numbers)
    assert_exact(ROUTES[route](model)({"x": ROWS}), run_ort(model, {"x": ROWS}))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float", "double", "int32", "int64"])
def test_an_empty_selection(dtype, route):
    calls = [
        "kept = Compress<axis=0>(x, keep) @ = ReduceSum(kept, first)",
        *(f"Reduce{name}(kept, first)" for name in ("Prod", "Max", "Min", "L1", "SumSquare")),
        "turned = Transpose(kept) @ = MatMul(turned, kept)",
        "Concat<axis=0>(kept, x)",
        "Concat<axis=1>(kept, kept)",
    ]
    model = of_each(f"{dtype}[4,3] x, bool[4] keep", calls, {"first": [0]})
    run, kind = ROUTES[route](model), dtype.replace("float", "float32")
    for keep in ([1, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]):
        feeds = {"x": np.arange(12).reshape(4, 3).astype(kind), "keep": np.array(keep, bool)}
        assert_exact(run(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ["cpu_pipeline", "plain_tvm"])
def test_a_fixed_size_of_zero_beside_an_open_one(route):
    calls = [
        "Reshape(x, all)",
        "Flatten<axis=2>(x)",
        "ReduceMean(x, last_two)",
        "i = Cast<to=7>(x) @ = ScatterElements(x, i, x)",
    ]
    model = of_each("float[5,0,n] x", calls, {"all": [-1], "last_two": [1, 2]})
    feeds = {"x": np.zeros((5, 0, 3), np.float32)}
    assert_exact(ROUTES[route](model)(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ["cpu_pipeline", "plain_tvm"])
def test_a_selection_among_open_sizes(route):
    model = model_of("float[a,4,b] x, bool[4] keep", "y = Compress<axis=1>(x, keep)")
    feeds = {"x": ROWS.reshape(2, 4, 2), "keep": np.array([1, 0, 0, 1], bool)}
    assert_exact(ROUTES[route](model)(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ["cpu_pipeline", "plain_tvm"])
def test_a_product_over_nothing_and_a_resize_to_nothing_with_an_open_batch(route):
    calls = ["Gemm<transB=1>(x, w, c)", 'Resize<mode="linear">(image, , half)']
    numbers = {"w": np.zeros((1, 0)), "c": np.ones(1), "half": np.float32([1, 1, 0.5, 0.5])}
    model = of_each("double[n,0] x, float[n,2,8,1] image", calls, numbers)
    feeds = {"x": np.zeros((3, 0)), "image": np.ones((3, 2, 8, 1), np.float32)}
    assert_exact(ROUTES[route](model)(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int32", "int64"])
def test_an_integer_sum_wraps_around_before_it_is_compared(dtype):
    numbers = {"three": np.array(3, dtype)}
    model = model_of(f"{dtype}[19] x", "s = Add(x, three) y = Greater(s, x)", numbers)
    feeds = {"x": np.iinfo(dtype).max - np.arange(19, dtype=dtype)}
    assert_exact(ROUTES["bundle"](model)(feeds), run_ort(model, feeds))


def test_tvms_own_loops_on_a_padded_open_axis():
    model = model_of("float16[a,9,n,3] x", "y = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>(x)")
    feeds = {"x": np.full((2, 9, 4, 3), 3, np.float16)}
    assert_exact(ROUTES["cpu_pipeline"](model, threads=2)(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ROUTES)
def test_each_operator_rounds_once(route):
    calls = ["Div(a, c)", "p = Mul(a, b) @ = Sub(p, a)", "q = Mul(a, c) @ = Mul(q, c)"]
    model = of_each("float[999] a, float[999] b", calls, {"c": np.float32(41)})
    feeds = dict(zip("ab", np.random.default_rng(0).random((2, 999), np.float32), strict=True))
    assert_exact(ROUTES[route](model)(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("starts", ["", "go"])
def test_a_short_loop_stops_where_its_body_says(starts, route):
    body = f"""y, last = Loop(five, "{starts}", x, five)
        <body = b (int64 i, bool c, float[1] v, int64 j) => (bool more, float[1] w, int64 k) {{
          w = Add(v, v)  s = ReduceSum<keepdims=0>(w)  more = Less(s, limit)  k = Identity(i) }}>"""
    numbers = {"five": np.int64(5), "limit": np.float32(100)}
    model = model_of("float[1] x, bool go", body, numbers, "float[1] y, int64 last")
    run = ROUTES[route](model, split="never")
    for x, go in ((1, True), (30, True), (90, True), (30, False)):
        feeds = {"x": np.float32([x]), "go": np.array(go)}
        assert_exact(run(feeds), run_ort(model, feeds))


@pytest.mark.parametrize("route", ROUTES)
def test_a_reshape_to_a_scalar(route):
    model = model_of("float[1,1] x", "y = Reshape(x, none)", {"none": np.int64([])})
    assert_exact(ROUTES[route](model)({"x": np.float32([[3]])}), [np.float32(3)])


@pytest.mark.parametrize("sizes", [[2**19, 2**20], [2**31, 1], [2**62, 4], [-1, 2]])
def test_absurd_sizes_are_refused_and_the_model_stays_usable(sizes):
    model = model_of("float[1] x, int64[2] s", "y = Expand(x, s)", outputs="float[?,?] y")
    feeds = {"x": np.float32([7]), "s": np.int64([2, 3])}
    compiled = tvm_prep.compile(model, samples=[feeds])
    with pytest.raises(InputError):
        compiled.run(None, feeds | {"s": np.int64(sizes)})
    assert_exact(compiled.run(None, feeds), run_ort(model, feeds))
