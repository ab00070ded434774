"""The small rewrites, each on the forms that it is for."""

import numpy as np
import pytest

from tests.support import check, noise, operators, parse


def rewritten(rule, inputs, body, constants="", outputs="float[] y", opset=18, **given):
    model = parse(
        f"g ({inputs}) => ({outputs}) {constants and f'<{constants}>'} {{ {body} }}", opset
    )
    prepared = check(model, noise(model, **given))
    assert rule in prepared.report.rules
    return operators(prepared.model)


@pytest.mark.parametrize(
    "body",
    [
        "a, b, y = Split<axis=-1, num_outputs=3>(x)",
        "y = Split<num_outputs=1>(x)",
        "a, b, y = Split<axis=1>(x, sizes)",
    ],
)
def test_split(body):
    left = rewritten("split_to_slices", "float[2,7] x", body, "int64[3] sizes = {3, 0, 4}")
    assert "Split" not in left


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_negative_pads(mode):
    body, constants = f'y = Pad<mode="{mode}">(x, p)', "int64[4] p = {-1, 2, 1, -2}"
    assert rewritten("crop_negative_pads", "float[4,6] x", body, constants) == {
        "Slice": 1,
        "Pad": 1,
    }


def test_wrapping_more_than_once():
    body, constants = 'y = Pad<mode="wrap">(x, p)', "int64[4] p = {0, 7, 1, 4}"
    assert "Pad" not in rewritten("wide_pad_to_gather", "float[2,3] x", body, constants, opset=19)


def test_dropout_mask():
    outputs = "float[] y, bool[] mask"
    left = rewritten("remove_dropout", "float[2,3] x", "y, mask = Dropout(x)", outputs=outputs)
    assert "Dropout" not in left


def test_sequences():
    body = """
      parts = SplitToSequence<axis=1>(x, three)
      last = SequenceAt(parts, back)
      more = SequenceInsert(parts, last, back)
      fewer = SequenceErase(more, zero)
      y = ConcatFromSequence<axis=1>(fewer)
      n = SequenceLength(more)"""
    constants = "int64 three = {3}, int64 back = {-1}, int64 zero = {0}"
    left = rewritten("unpack_sequence", "float[2,7] x", body, constants, "float[] y, int64 n")
    assert not any("Sequence" in op_type for op_type in left)


@pytest.mark.parametrize(
    ("rule", "inputs", "output", "body", "given"),
    [
        ("sum_to_adds", "float[2,3] a, float[3] b", "float", "Mean(a, b, a)", {}),
        ("cast_like_to_cast", "float[3] a, double[1] b", "double", "CastLike(a, b)", {}),
        ("match_pow_types", "float[3] a, int64[3] b", "float", "Pow(a, b)", {"b": [3, -1, 2]}),
        ("match_pow_types", "int32[2] a", "int32", "Pow(a, a)", {"a": [3, 5]}),
        (
            "one_sided_is_inf",
            "float[2] a",
            "bool",
            "IsInf<detect_positive=0>(a)",
            {"a": [np.inf, -np.inf]},
        ),
        (
            "reduce_over_no_axes",
            "float[3] a",
            "float",
            "ReduceSumSquare<noop_with_empty_axes=1>(a)",
            {},
        ),
        ("widen_reduction", "int32[2] a", "int32", "ReduceMean(a)", {"a": [-3, -4]}),
        ("widen_reduction", "bool[2] a", "bool", "ReduceMin(a)", {"a": [1, 0]}),
        ("expand_operator", "float[2,3,3] a, float[3] b", "float", "PRelu(a, b)", {}),
        ("expand_operator", "float[5] a", "float", "Celu<alpha=2.0>(a)", {}),
        ("compute_in_float32", "float16[2] a", "float16", "Elu(a)", {"a": [-2, 1]}),
        ("compute_in_float32", "float16[5000] a", "float16", "ReduceSum(a)", {"a": [1] * 5000}),
        (
            "separate_broadcast_scale",
            "float[2,3,4] a, float[4] b",
            "float",
            "LayerNormalization<axis=1>(a, b, b)",
            {},
        ),
    ],
)
def test_one_node(rule, inputs, output, body, given):
    assert rewritten(rule, inputs, f"y = {body}", outputs=f"{output}[] y", opset=20, **given)


def test_one_hot():
    constants = "int64[1] depth = {4}, float[2] v = {-0.5, 2.5}"
    left = rewritten(
        "one_hot_to_where", "int64[3] i", "y = OneHot<axis=0>(i, depth, v)", constants, i=[1, -1, 9]
    )
    assert "OneHot" not in left


def test_unsorted_top_k():
    body = "v, i = TopK<sorted=0>(x, k) y = ReduceSum(v)"
    assert "TopK" in rewritten("sort_top_k", "float[6] x", body, "int64[1] k = {3}")


def test_layer_norm_statistics():
    body, outputs = "y, m, r = LayerNormalization(x, s)", "float[] y, float[] m, float[] r"
    left = rewritten("layer_norm_statistics", "float[2,4] x, float[4] s", body, outputs=outputs)
    assert left["LayerNormalization"] == 1


def spelled_out_norm(axis, square):
    text = f"""
    g (float[2,3,3] x) => (float[] y)
    <float two = {{2}}, float eps = {{0.01}}, float[3] s = {{1,2,3}}, float[1,1,3] b = {{4,5,6}}> {{
      m = ReduceMean<axes=[{axis}]>(x)
      d = Sub(x, m)
      p = {square}
      v = ReduceMean<axes=[{axis}]>(p)
      e = Add(v, eps)
      r = Sqrt(e)
      n = Div(d, r)
      t = Mul(s, n)
      y = Add(t, b)
    }}"""
    return operators(check(parse(text, 11)).model)


@pytest.mark.parametrize(("axis", "square"), [(-1, "Pow(d, two)"), (2, "Mul(d, d)")])
def test_layer_norm_is_fused(axis, square):
    assert spelled_out_norm(axis, square) == {"LayerNormalization": 1}


@pytest.mark.parametrize(("axis", "square"), [(1, "Pow(d, two)"), (2, "Mul(x, x)")])
def test_what_only_resembles_layer_norm_is_not(axis, square):
    assert "LayerNormalization" not in spelled_out_norm(axis, square)


def test_a_crop_that_reaches_into_the_padding():
    assert rewritten("crop_negative_pads", "float[3] x", "y = Pad(x, p)", "int64[2] p = {-4, 2}")


def test_float16_is_rounded_only_at_the_ends():
    body = "a = Exp(x) b = Mul(a, x) y = Tanh(b)"
    assert rewritten("compute_in_float32", "float16[4] x", body, outputs="float16[] y")["Cast"] == 2


def test_rms_norm_over_every_axis():
    body = "y = RMSNormalization<axis=0>(x, s)"
    assert rewritten("expand_operator", "float[2,3] x, float[2,3] s", body, opset=23)


def test_backward_slice_from_before_the_start():
    constants = "int64[1] far = {-9}, int64[1] axes = {0}, int64[1] back = {-1}"
    assert rewritten(
        "clamp_backward_slice", "float[4] x", "y = Slice(x, far, far, axes, back)", constants
    )
