import math

import numpy as np
import pytest

from tests.cpu.kernel_check import check, compiled, kernels, model_of

EXACT = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("operator", EXACT)
def test_functions_are_accurate_everywhere(operator):
    spread = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 90, 9000), [np.inf]])
    x = np.concatenate([spread, -spread, [np.nan]]).astype(np.float32)
    (y,) = compiled(model_of(f"float[{x.size}] x", f"y = {operator}(x)"))({"x": x})
    with np.errstate(over="ignore"):
        right = EXACT[operator](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(y, right, rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[2,1,19] a, float[3,1] b", "s = Add(a, b) t = Mul(s, s) y = Sub(t, a)"),
        ("float[5,33] a, bool[33] m", "n = Neg(a) y = Where(m, a, n)"),
        ("float[5,33] a, float[33] b", "g = Greater(a, b) y = Not(g)"),
        ("int64[40] a, int64[40] b", "m = Mul(a, b) y = Cast<to=1>(m)"),
        ("int8[3,70] a", "y = Abs(a)"),
        ("double[21] a", "e = Exp(a) y = Tanh(e)"),
        ("float16[3,21] a", "y = Sigmoid(a)"),
        ("float[3,21] a", "s = Sin(a) t = Atan(s) y = Softplus(t)"),
        ("float a, float b", "y = Mul(a, b)"),
        ("float[3,21] a, float[3,21] b", "y = Max(a, b, a)"),
        ("float[2,3,20] a", "t = Transpose<perm=[2,0,1]>(a) y = Flatten(t)"),
        (
            "float[2,3,20] a, float[2,20,5] b",
            "t = Transpose<perm=[0,2,1]>(a) y = Concat<axis=2>(t, b, t)",
        ),
        ("float[4,21] a", "p, q, r = Split<axis=1, num_outputs=3>(a) s = Mul(p, r) y = Add(s, q)"),
        ("float[5,5] a", "y = Trilu(a)"),
        ("float[6,30] a", "y = ArgMax<axis=1>(a)"),
    ],
)
def test_types_broadcasts_and_views(inputs, body):
    check(model_of(inputs, body))


def test_slices_reverse_and_skip():
    bounds = {"s": [-1, 1], "e": [-99, 40], "axes": [0, 1], "steps": [-2, 3]}
    weights = {name: np.array(value) for name, value in bounds.items()}
    check(model_of("float[7,60] x", "p = Slice(x, s, e, axes, steps) y = Relu(p)", weights))


def test_a_value_with_two_readers_is_also_an_output():
    body = "a = Relu(x) b = Exp(a) c = Add(a, b) d = Identity(x)"
    check(model_of("float[3,20] x", body, outputs="a, c, d"))


@pytest.mark.parametrize("width", [1, 300])
def test_division_ahead_of_rounding_is_exact(width):
    model = model_of(f"float[300,{width}] x", "q = Div(x, k) y = Floor(q)", {"k": np.float32(41)})
    multiples = np.arange(300, dtype=np.float32)[:, None].repeat(width, 1) * 41
    check(model, feeds={"x": multiples})


@pytest.mark.parametrize("operator", ["Mul", "Div"])
def test_zero_is_not_folded_away(operator):
    model = model_of("float[4] x", f"y = {operator}(x, k)", {"k": np.float32(0)})
    check(model, feeds={"x": np.array([1, -1, np.nan, np.inf], np.float32)})


@pytest.mark.parametrize(
    "operator",
    [
        'Pad<mode="reflect">(c, pads)',
        'Pad<mode="edge">(c, pads)',
        "Pad(c, pads)",
        'Resize<mode="nearest">(c, , scales)',
        'Resize<mode="linear">(c, , scales)',
        'Resize<mode="cubic">(c, , scales)',
        "Tile(c, repeats)",
        "Gather<axis=2>(c, repeats)",
        "DepthToSpace<blocksize=2>(c)",
    ],
)
def test_computed_reads_of_a_channels_last_tensor(operator):
    weights = {
        "w": (20, 3, 1, 1),
        "pads": np.array([0, 0, 1, 2, 0, 0, 3, 1]),
        "scales": np.array([1, 1, 2, 3], np.float32),
        "repeats": np.array([1, 2, 1, 2]),
    }
    check(model_of("float[1,3,5,6] x", f"c = Conv(x, w) p = {operator} y = Relu(p)", weights))


@pytest.mark.parametrize(
    ("operator", "shape"),
    [("Gather(w, i)", [2]), ("GatherElements(w, i)", [1, 2]), ("GatherND(w, i)", [2, 1])],
)
def test_an_index_out_of_range_raises_and_the_model_stays_usable(operator, shape):
    model = model_of(f"int64{shape} i", f"y = {operator}", {"w": (10, 40)})
    run = compiled(model)
    for bad in (10, -11, 1 << 40):
        with pytest.raises(IndexError, match="out of range"):
            run({"i": np.array([0, bad]).reshape(shape)})
    assert run({"i": np.array([0, 9]).reshape(shape)})[0].any()
    check(model, feeds={"i": np.array([-10, 9]).reshape(shape)})


def test_branches_of_an_if_get_kernels_too():
    body = """m = MatMul(x, w)
              y = If<then_branch = a() => (float[3,20] p) { p = MatMul(m, w) },
                     else_branch = b() => (float[3,20] q) { q = Relu(m) }>(c)"""
    model = model_of("float[3,20] x, bool c", body, {"w": (20, 20)})
    for choice in (True, False):
        check(model, feeds={"x": np.ones((3, 20), np.float32), "c": np.array(choice)})


def test_a_chain_is_one_kernel_at_any_size():
    model = model_of("float[n,m] x, float[m] b", "s = Add(x, b) e = Erf(s) y = Mul(e, s)")
    assert kernels(model) == ["elementwise"]
    check(model, sizes=[{"n": 2, "m": 3}, {"n": 70, "m": 45}, {"n": 0, "m": 4}])
