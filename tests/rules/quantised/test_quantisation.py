"""Quantised operators give ONNX Runtime's integers exactly."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_prep
from tests.rules.single_node import (
    MICROSOFT,
    Fed,
    assert_agrees,
    levels,
    normal,
    scales,
    seeded,
    single_node,
)
from tests.support import Case, check, operators, parse
from tvm_prep.graph.evaluation import HostModel

BYTES = st.sampled_from([np.uint8, np.int8])
# The types of activations and weights that ONNX Runtime has kernels for.
PAIRS = st.sampled_from([(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
RANDOM = st.integers(0, 2**16).map(np.random.default_rng)


def unsaturated(model, feeds):
    return HostModel(ir.serde.deserialize_model(model)).run(feeds)


@pytest.mark.parametrize("name", ["conv_integer", "qlinear_conv"])
def test_cases(name):
    case = Case.named(name)
    check(case.model, case.feeds(x=[[[[0, 3], [9, 255]]]]), split="never")


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = np.float32([-1e9, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, np.inf] * 4)
    model, feeds = single_node("QuantizeLinear", Fed(x), np.float32(0.5), np.int8(3))
    assert_agrees(model, feeds, [np.int8([-128, 1, 1, 3, 3, 5, 5, 127] * 4)])


def test_the_scale_divides():
    scale = np.float32(0.0123)
    x = (np.arange(60_000, dtype=np.float32) + 0.5) * scale
    assert np.any(np.rint(x / scale) != np.rint(x * (1 / scale)))
    assert_agrees(*single_node("QuantizeLinear", Fed(x), scale, np.uint16(0)))


@seeded(10)
@given(
    RANDOM,
    st.sampled_from(["QuantizeLinear", "DequantizeLinear"]),
    st.sampled_from([np.uint8, np.int8, np.uint16, np.int16]),
    st.sampled_from([np.float32, np.float16]),
    st.sampled_from(["tensor", "axis", "blocks"]),
    st.integers(-3, 2),
    st.booleans(),
)
def test_quantise_and_dequantise(random, op_type, dtype, real, grain, axis, fed):
    shape, attributes = [3, 5, 7], {"axis": axis}
    spread = {"tensor": [], "axis": [shape[axis]], "blocks": list(shape)}[grain]
    if grain == "blocks":
        spread[axis], attributes["block_size"] = -(-shape[axis] // 2), 2
    x = normal(random, *shape).astype(real) if op_type[0] == "Q" else levels(random, dtype, *shape)
    parameters = scales(random, *spread).astype(real), levels(random, dtype, *spread)
    operands = map(Fed, parameters) if fed else parameters
    assert_agrees(*single_node(op_type, Fed(x), *operands, **attributes), tolerance=1e-3)


@pytest.mark.parametrize("kind", [ir.DataType.INT4, ir.DataType.UINT4])
def test_four_bit_activations_never_exist_as_such(kind):
    model = parse(
        f"""four (float[4,9] x) => (float[4,9] y) <float s = {{0.2}}> {{
            q = QuantizeLinear<output_dtype={kind.value}>(x, s)
            y = DequantizeLinear(q, s)
        }}""",
        opset=21,
        ir_version=10,
    )
    assert "Cast" not in operators(check(model, split="never").model)


@pytest.mark.parametrize("values", [[0, 0, 0], [1, 2, 7], [-3, -1, -0.1], [-1, 0.3, 2], 4])
def test_dynamic_range(values):
    model, feeds = single_node("DynamicQuantizeLinear", Fed(np.float32(values)), outputs="ysz")
    assert_agrees(model, feeds, tolerance=0)


@pytest.mark.parametrize("fed", [False, True])
def test_long_sums_stay_exact_and_in_float32(fed):
    random = np.random.default_rng(0)
    a = random.integers(240, 256, (3, 1501), np.uint8)
    b = random.integers(100, 128, (1501, 5), np.int8)
    rows, columns = np.uint8([0, 1, 2]), np.int8([-128, -127, 0, 1, 2])
    exact = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    assert np.any(exact.astype(np.float32).astype(np.int32) != exact)
    model, feeds = single_node("MatMulInteger", Fed(a), Fed(b) if fed else b, rows, columns)
    model.graph.output[0].type.tensor_type.elem_type = ir.DataType.INT32
    compiled = tvm_prep.compile(model, split="never", verify=False)
    np.testing.assert_array_equal(compiled.run(None, feeds)[0], exact, strict=True)


def test_the_reference_does_not_saturate():
    a, b = np.full((2, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    (product,) = unsaturated(*single_node("MatMulInteger", Fed(a), b))
    assert np.all(product == 64 * 255 * 127)


@pytest.mark.parametrize(("channels", "kernel", "groups"), [(70, 9, 1), (70, 9, 2), (1, 600, 1)])
def test_long_convolutions_stay_exact(channels, kernel, groups):
    random = np.random.default_rng(0)
    x = random.integers(240, 256, (1, channels * groups, kernel + 3), np.uint8)
    w = random.integers(240, 256, (4, channels, kernel), np.uint8)
    assert_agrees(*single_node("ConvInteger", Fed(x), w, np.uint8(1), group=groups, pads=[1, 0]))


@seeded(6)
@given(RANDOM, PAIRS, st.integers(1, 2), st.integers(1, 2), st.integers(1, 3), st.booleans())
def test_linear_conv(random, types, rank, groups, kernel, per_channel):
    kind, weight_kind = types
    x = levels(random, kind, 2, 3 * groups, *[7] * rank)
    w = levels(random, weight_kind, 4, 3, *[kernel] * rank)
    model, feeds = single_node(
        "QLinearConv",
        *(Fed(x), scales(random), levels(random, kind)),
        *(w, scales(random, *[4] * per_channel), levels(random, weight_kind)),
        *(scales(random, around=1), levels(random, kind)),
        random.integers(-999, 999, 4, np.int32),
        group=groups,
        strides=random.integers(1, 3, rank).tolist(),
        pads=random.integers(0, 2, 2 * rank).tolist(),
    )
    assert_agrees(model, feeds, unsaturated(model, feeds))


@seeded(8)
@given(
    RANDOM,
    st.sampled_from(["QLinearMatMul", "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"]),
    PAIRS,
    st.sampled_from([5, 300]),
    st.booleans(),
    st.booleans(),
)
def test_products(random, op_type, types, depth, per_column, variant):
    kind, weight_kind = types
    spread, attributes = [6] * per_column, {"domain": MICROSOFT}
    a = Fed(levels(random, kind, 4, depth)), scales(random), levels(random, kind)
    b = [levels(random, weight_kind, depth, 6), scales(random, *spread)]
    b.append(levels(random, weight_kind, *spread))
    result = scales(random, around=depth / 20), levels(random, kind)
    if op_type == "QLinearMatMul":
        operands, attributes = (*a, Fed(b[0]) if variant else b[0], *b[1:], *result), {}
    elif op_type == "QGemm":
        bias = random.integers(-999, 999, 6, np.int32)
        operands = (*a, b[0].T, *b[1:], bias, *result * variant)
        attributes |= {"transB": 1, "alpha": 0.7}
    elif op_type == "MatMulIntegerToFloat":
        operands = (a[0], b[0], a[1], b[1], *[a[2], b[2], normal(random, 6)] * variant)
    else:
        operands = (Fed(normal(random, 2, 3, depth)), *b[:2], *[b[2], normal(random, 6)] * variant)
    model, feeds = single_node(op_type, *operands, **attributes)
    assert_agrees(model, feeds, unsaturated(model, feeds))


POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("QLinearAdd", {}),
        ("QLinearMul", {}),
        ("QLinearWhere", {}),
        ("QLinearConcat", {"axis": -2}),
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearSoftmax", {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", POOL | {"count_include_pad": 1}),
        ("QLinearAveragePool", POOL | {"ceil_mode": 1, "channels_last": 1}),
    ],
)
@seeded(2)
@given(RANDOM, BYTES)
def test_operators_on_levels(op_type, attributes, random, kind):
    """Signed draws are compiled. The others run the prepared graph in ONNX Runtime."""

    def tensor():
        return Fed(levels(random, kind, 2, 4, 6, 5)), scales(random), levels(random, kind)

    fine = op_type in ("QLinearSigmoid", "QLinearSoftmax")
    result = scales(random, around=0.004 if fine else 0.1), levels(random, kind)
    operands = (*tensor(), *result)
    if op_type in ("QLinearAdd", "QLinearMul"):
        operands = (*tensor(), *operands)
    elif op_type == "QLinearWhere":
        operands = (Fed(normal(random, 6, 5) > 0), *tensor(), *operands)
    elif op_type == "QLinearConcat":
        operands = (*result, *tensor(), *tensor())
    model, feeds = single_node(op_type, *operands, domain=MICROSOFT, **attributes)
    assert_agrees(model, feeds, compiled=kind is np.int8)


@seeded(6)
@given(
    RANDOM,
    st.sampled_from([4, 2, 8]),
    st.sampled_from([32, 40, 80]),
    st.sampled_from([None, "packed", "float"]),
    st.booleans(),
)
def test_matmul_n_bits(random, bits, depth, zero_kind, biased):
    blocks = -(-depth // 16)
    zeros = levels(random, np.uint8, 5, -(-blocks * bits // 8)) if zero_kind else None
    if zero_kind == "float" and bits == 4:
        zeros = scales(random, 5, blocks, around=8)
    model, feeds = single_node(
        "MatMulNBits",
        Fed(normal(random, 2, 3, depth)),
        *(levels(random, np.uint8, 5, blocks, 2 * bits), scales(random, 5, blocks), zeros, None),
        normal(random, 5) if biased else None,
        **{"K": depth, "N": 5, "bits": bits, "block_size": 16, "domain": MICROSOFT},
    )
    assert_agrees(model, feeds)


@seeded(6)
@given(
    RANDOM,
    st.sampled_from([ml_dtypes.int4, ml_dtypes.uint4, np.uint8]),
    st.integers(0, 1),
    st.integers(0, 1),
    st.booleans(),
)
def test_gather_from_blocks(random, dtype, axis, blocked, has_zeros):
    packed = dtype is np.uint8
    axis, blocked = (0, 1) if packed else (axis, blocked)
    spread = [48, 48]
    spread[blocked] = 3
    table = levels(random, np.uint8, 48, 24 if packed else 48).astype(dtype)
    zeros = levels(random, np.uint8, *((48, 2) if packed else spread)).astype(dtype)
    model, feeds = single_node(
        "GatherBlockQuantized",
        *(table, Fed(random.integers(-48, 48, (2, 3))), scales(random, *spread)),
        zeros if has_zeros else None,
        **{"gather_axis": axis, "quantize_axis": blocked, "block_size": 16, "domain": MICROSOFT},
    )
    assert_agrees(model, feeds)
