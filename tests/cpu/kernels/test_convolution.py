import numpy as np
import pytest

from tests.cpu.kernel_check import check, kernels, model_of, targets_that_run_here

DENSE = [
    ("1,3,17,19", (20, 3, 3, 3), "pads=[1,1,1,1]"),
    ("2,8,7,7", (70, 8, 3, 3), "pads=[1,1,1,1]"),
    ("1,3,20,33", (3, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    ("2,24,5,6", (37, 24, 1, 1), "strides=[2,2]"),
    ("1,5,4,4", (1, 5, 1, 1), "pads=[1,0,2,3]"),
    ("1,4,9,90", (16, 4, 3, 3), "pads=[12,40,12,40], dilations=[12,40]"),
    ("1,4,1,1", (9, 4, 3, 3), "pads=[1,1,1,1]"),
    ("1,12,8,8", (18, 4, 2, 3), "pads=[0,2,1,0], group=3"),
    ("1,6,8,8", (12, 1, 3, 3), "group=6"),
    ("2,40,9,23", (40, 1, 3, 3), "pads=[1,1,1,1], group=40"),
    ("1,7,11,31", (7, 1, 5, 5), "pads=[2,2,2,2], strides=[2,1], dilations=[1,2], group=7"),
    ("1,16,50", (16, 1, 31), "pads=[15,15], group=16"),
    ("2,5,40", (33, 5, 7), "pads=[9,9], dilations=[3]"),
    ("1,2,4,5,6", (17, 2, 2, 3, 3), "pads=[1,1,1,0,1,1]"),
]
TRANSPOSED = [
    ("1,8,5,7", (8, 20, 2, 2), "strides=[2,2]"),
    ("2,6,5,7", (6, 3, 3, 3), "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]"),
    ("1,6,4,4", (6, 5, 4, 3), "strides=[3,1], pads=[0,2,1,0], group=2"),
    ("1,4,3,5", (4, 4, 1, 2), "strides=[3,4]"),
    ("1,4,5,5", (4, 17, 3, 3), "strides=[2,3], dilations=[2,2]"),
    ("1,16,11", (16, 8, 16), "strides=[8], pads=[4,4]"),
]


def convolution(operator, shape, weights, attributes, constant=True):
    body = f"c = {operator}<{attributes}>(x, w) y = LeakyRelu(c)"
    if constant:
        return model_of(f"float[{shape}] x", body, {"w": weights})
    return model_of(f"float[{shape}] x, float{list(weights)} w", body)


@pytest.mark.parametrize("target", targets_that_run_here())
@pytest.mark.parametrize("case", DENSE, ids=str)
def test_convolution(case, target):
    check(convolution("Conv", *case), target)


@pytest.mark.parametrize("case", TRANSPOSED, ids=str)
def test_transposed_convolution(case):
    check(convolution("ConvTranspose", *case))


@pytest.mark.parametrize(
    ("operator", "case"),
    [("Conv", DENSE[i]) for i in (0, 2, 7, 9)] + [("ConvTranspose", TRANSPOSED[2])],
    ids=str,
)
def test_weights_given_at_run_time(operator, case):
    check(convolution(operator, *case, constant=False))


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        ("Conv", ("n,3,h,w", (20, 3, 3, 3), "pads=[1,1,1,1], strides=[2,2]")),
        ("Conv", ("n,18,h,w", (18, 1, 3, 3), "pads=[1,1,1,1], group=18")),
        ("Conv", ("n,8,h,w", (40, 8, 1, 1), "group=1")),
        ("ConvTranspose", ("n,16,w", (16, 8, 16), "strides=[8], pads=[4,4]")),
        ("ConvTranspose", ("n,4,h,w", (4, 5, 3, 3), "strides=[2,2]")),
    ],
    ids=str,
)
def test_sizes_known_only_at_run_time(operator, case):
    sizes = [{"n": 1, "h": 1, "w": 1}, {"n": 3, "h": 6, "w": 29}, {"n": 0, "h": 2, "w": 2}]
    model = convolution(operator, *case)
    assert any(name.startswith(("conv", "depthwise")) for name in kernels(model))
    check(model, sizes=sizes)


def test_residual_block_is_fused_and_stays_channels_last():
    model = model_of(
        "float[1,16,9,9] x",
        """a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Clip(a, low, high)
           c = Conv<pads=[1,1,1,1]>(r, w, b)  n = BatchNormalization(c, b, b, b, spread)
           s = Add(n, r)  t = HardSwish(s)  y = GlobalAveragePool(t)""",
        {
            "w": (16, 16, 3, 3),
            "b": (16,),
            "spread": np.linspace(1, 2, 16, dtype=np.float32),
            "low": np.float32(0),
            "high": np.float32(6),
        },
    )
    assert kernels(model) == ["conv", "conv", "reduce"]
    check(model)


def test_float16_is_computed_by_the_same_kernel():
    weights = np.random.default_rng(0).standard_normal((20, 4, 3, 3)).astype(np.float16)
    model = model_of("float16[1,4,6,6] x", "y = Conv(x, w)", {"w": weights})
    assert "conv" in kernels(model)
    check(model)


@pytest.mark.parametrize("target", targets_that_run_here())
@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        ("1,20,9,30", "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"),
        ("2,3,7,8", "MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>"),
        ("1,1,9,9", "MaxPool<kernel_shape=[2,2], dilations=[2,3]>"),
        ("1,17,40", "AveragePool<kernel_shape=[13], pads=[6,6]>"),
        ("1,8,7,7", "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>"),
        ("1,8,6,8", "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>"),
        ("1,5,4,5,6", "AveragePool<kernel_shape=[2,2,2], strides=[2,1,2]>"),
    ],
)
def test_pooling(shape, pool, target):
    check(model_of(f"float[{shape}] x", f"y = {pool}(x)"), target)


def test_pooling_with_sizes_known_only_at_run_time():
    body = "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"
    check(model_of("float[1,20,h,w] x", body), sizes=[{"h": 2, "w": 2}, {"h": 7, "w": 22}])
