"""NMS, RoiAlign and the recurrent layers against ONNX Runtime, on drawn shapes and attributes."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import tvm_prep
from tests.runtime.samples import run_python
from tests.support import assert_same, noise, parse, run_ort, run_tvm

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=12, phases=[Phase.generate]
)


@pytest.mark.parametrize("centred", [0, 1])
def test_nms(centred):
    model = parse(f"""g (float[2,70,4] b, float[2,3,70] s, int64[1] m, float[1] i, float[1] t)
      => (int64[?,3] y) {{ y = NonMaxSuppression<center_point_box={centred}>(b, s, m, i, t) }}""")
    fast = tvm_prep.compile(model, samples=[noise(model, m=[5], i=[0.5], t=[0])], split="never")
    for seed, (most, overlap, floor) in enumerate(
        [(99, 0.1, -9), (3, 0.3, 0), (0, 0.5, 0), (9, 0, 9), (99, 1, 1)]
    ):
        feeds = noise(model, seed=seed, m=[most], i=[overlap], t=[floor])
        feeds["s"] = feeds["s"].round(1)  # Equal scores keep their order.
        assert_same(fast.run(None, feeds), run_ort(model, feeds))


@seeded
@given(
    channels=st.sampled_from([1, 5, 70]),
    mode=st.sampled_from(["avg", "max"]),
    coordinates=st.sampled_from(["half_pixel", "output_half_pixel"]),
    samples=st.integers(0, 3),
    scale=st.sampled_from([1.0, 0.25]),
)
def test_roi_align(channels, mode, coordinates, samples, scale):
    model = parse(f"""g (float[2,{channels},9,7] x, float[6,4] r, int64[6] i) => (y) {{
      y = RoiAlign<mode="{mode}", coordinate_transformation_mode="{coordinates}", output_height=2,
        output_width=3, sampling_ratio={samples}, spatial_scale={scale}>(x, r, i) }}""")
    corners = np.random.default_rng(0).uniform(-3, 12, (6, 2, 2)) / scale
    feeds = noise(model, r=np.sort(corners, 1).reshape(6, 4), i=[0, 1, 1, 0, 1, 0])
    fast = tvm_prep.compile(model, split="never", verify=False)
    assert_same(fast.run(None, feeds), run_ort(model, feeds))
    with pytest.raises(tvm_prep.InputError, match="batch index"):
        fast.run(None, feeds | {"i": np.full(6, 2)})


def recurrent(kind, steps=5, batch=3, hidden=4, direction="forward", extras=(), attributes=""):
    gates, sides = (
        {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * hidden,
        1 + (direction == "bidirectional"),
    )
    state = f"float[{sides},{batch},{hidden}]"
    optional = {"b": f"float[{sides},{2 * gates}]", "lens": f"int32[{batch}]", "h0": state}
    if kind == "LSTM":
        optional |= {"c0": state, "p": f"float[{sides},{3 * hidden}]"}
    inputs = (
        f"float[{steps},{batch},3] x, float[{sides},{gates},3] w, float[{sides},{gates},{hidden}] r"
    )
    inputs += "".join(f", {optional[name]} {name}" for name in optional if name in extras)
    names = ", ".join(name if name in extras else '""' for name in optional)
    outputs = "y, h, c" if kind == "LSTM" else "y, h"
    call = f'{kind}<hidden_size={hidden}, direction="{direction}"{attributes}>(x, w, r, {names})'
    model = parse(f"g ({inputs}) => ({outputs}) {{ {outputs} = {call} }}")
    feeds = noise(model, lens=np.arange(steps, steps - 2 * batch, -2).clip(0))
    return model, feeds | {"r": feeds["r"] / np.float32(2 * np.sqrt(hidden))}


@settings(seeded, max_examples=30)
@given(
    kind=st.sampled_from(["RNN", "GRU", "LSTM"]),
    batch=st.sampled_from([1, 4]),
    hidden=st.sampled_from([1, 5, 32, 40]),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    extras=st.sets(st.sampled_from(["b", "lens", "h0", "c0", "p"])),
    clip=st.booleans(),
    variant=st.booleans(),
)
def test_recurrent_layers(kind, batch, hidden, direction, extras, clip, variant):
    flag = {"GRU": ", linear_before_reset=1", "LSTM": ", input_forget=1"}.get(kind, "")
    model, feeds = recurrent(
        kind, 5, batch, hidden, direction, extras, flag * variant + ", clip=0.7" * clip
    )
    assert_same(
        tvm_prep.compile(model, split="never", verify=False).run(None, feeds), run_ort(model, feeds)
    )


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", 'activations=["Relu"]'),
        ("RNN", 'activations=["Softplus"]'),
        (
            "GRU",
            'activations=["HardSigmoid", "Elu"], '
            "activation_alpha=[0.3, 0.9], activation_beta=[0.4]",
        ),
        (
            "LSTM",
            'activations=["Softsign", "LeakyRelu", "ScaledTanh"], '
            "activation_alpha=[0.2, 2.0], activation_beta=[0.5]",
        ),
    ],
)
def test_other_activations_in_plain_tvm(kind, attributes):
    model, feeds = recurrent(kind, extras={"b"}, attributes=f", {attributes}")
    assert_same(run_tvm(tvm_prep.from_onnx(model), feeds.values()), run_ort(model, feeds))


def test_batch_first():
    model, feeds = recurrent("LSTM", steps=3, attributes=", layout=1")
    expected = ReferenceEvaluator(model).run(["y", "h"], feeds)
    del model.graph.output[2], model.graph.node[0].output[2]
    assert_same(tvm_prep.compile(model, split="never").run(None, feeds), expected)


def test_code_does_not_grow_with_the_sequence(tmp_path):
    sizes = []
    for steps in (10, 1000):
        model, feeds = recurrent("LSTM", steps, direction="bidirectional")
        fast = tvm_prep.compile(model, samples=[feeds], split="never")
        fast.save(tmp_path / str(steps))
        sizes.append(next((tmp_path / str(steps)).glob("*.so")).stat().st_size)
    assert_same(fast.run(None, feeds), run_ort(model, feeds))
    assert sizes[1] < 1.5 * sizes[0]


def test_selections_and_if_run_where_onnx_is_missing(tmp_path):
    model = parse("""g (float[1,9,4] b, float[1,1,9] s, int64[8] x, bool c) => (n, u, v, w, z, k, y)
      <int64[1] most = {5}, float[1] overlap = {0.1}> {
      n = NonZero(x)
      u, v, w, z = Unique<sorted=0>(x)
      k = NonMaxSuppression(b, s, most, overlap)
      y = If<then_branch = t() => (float[1,1,9] p) { p = Exp(s) },
             else_branch = e() => (float[1,1,9] q) { q = Neg(s) }>(c) }""")
    tvm_prep.compile(model, split="never").save(tmp_path / "b")
    feeds = noise(model, x=[3, 0, 1, 3, 0, 2, 2, 3], c=False)
    np.savez(tmp_path / "in.npz", **feeds)
    run_python(f"""
        import sys, numpy, tvm_prep
        sys.modules["onnx"] = sys.modules["onnxruntime"] = None
        feeds = dict(numpy.load("{tmp_path}/in.npz"))
        numpy.savez("{tmp_path}/out.npz", *tvm_prep.load("{tmp_path}/b").run(None, feeds))
    """)
    assert_same(list(np.load(tmp_path / "out.npz").values()), run_ort(model, feeds))
