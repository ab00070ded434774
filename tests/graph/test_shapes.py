import numpy as np
import onnx
import pytest

import tvm_prep
from tests.support import check, noise, parse
from tvm_prep import InputError

ADD = parse("g (float[N,3] x, float[N,3] z) => (float[N,3] y) { y = Add(x, z) }")
TOP = parse("g (float[6] x, int64[1] k) => (float[?] v, int64[?] i) { v, i = TopK(x, k) }")


def rows(count):
    return noise(ADD, {"x": [count, 3], "z": [count, 3]})


@pytest.mark.parametrize(
    "options",
    [{"dims": {"N": 4}}, {"shapes": {"x": [4, 3]}}, {"samples": [rows(4), rows(4)]}],
    ids=["dims", "shapes", "samples"],
)
def test_a_size_reaches_every_input_that_names_it(options):
    prepared = check(ADD, rows(4), **options)
    assert [spec.shape for spec in prepared.inputs] == [(4, 3), (4, 3)]
    assert prepared.open_dims == []


def test_one_name_for_two_sizes():
    prepared = check(ADD, shapes={"x": [4, 3], "z": [1, 3]})
    assert prepared.outputs[0].shape == (4, 3)


def test_samples_that_disagree_leave_a_dimension_open():
    prepared = check(ADD, rows(7), samples=[rows(2), rows(4)])
    assert prepared.open_dims == ["x[0] (N)", "z[0] (N)"]


def test_stale_annotations_are_dropped():
    model = parse("g (float[N,3] x) => (float[1,9] y) <float[1,3] t> { t = Relu(x) y = Neg(t) }")
    assert check(model, shapes={"x": [4, 3]}).outputs[0].shape == (4, 3)


def test_rank_changes_where_the_declared_rank_is_invalid():
    text = """
    g (float[{}1,1,4,4] x) => (float[?,?,?,?] y) <float[1,1,1,1] w = {{2}}> {{
      [stem] y = Conv<kernel_shape=[1,1], dilations=[1,1]>(x, w)
    }}"""
    broken = parse(text.format("S,"), 9)
    with pytest.raises(tvm_prep.InvalidModelError, match=r"'stem'.*shapes="):
        tvm_prep.prepare(broken)
    feeds = noise(parse(text.format("")))
    check(broken, feeds, [feeds["x"] * 2], shapes={"x": [1, 1, 4, 4]})


def test_sample_files(tmp_path):
    np.savez(tmp_path / "a.npz", **rows(5))
    for index, array in enumerate(rows(5).values()):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), tmp_path / f"input_{index}.pb")
    for sample in (tmp_path / "a.npz", str(tmp_path)):
        assert tvm_prep.prepare(ADD, samples=[sample]).outputs[0].shape == (5, 3)
    with pytest.raises(InputError, match=r"input_0\.pb.*not an \.npz"):
        tvm_prep.prepare(ADD, samples=[tmp_path / "input_0.pb"])


def test_values_become_proved_pins():
    prepared = check(TOP, noise(TOP, k=[2]), values={"k": 2}, samples=[{"x": np.ones(6, "f")}])
    assert [(pin.value, pin.kind) for pin in prepared.report.pins] == [("k", "proved")]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ADD, {"shapes": {"xx": [1, 3]}}, "'xx'.*Its inputs are: x, z"),
        (ADD, {"shapes": {"x": [3]}}, "rank 2, not 1"),
        (ADD, {"shapes": {"x": [2, 4]}}, r"declares \[N, 3\]"),
        (ADD, {"shapes": {"x": [2, 3], "z": [4, 3]}}, r"does not work with x \[2, 3\].*Add node"),
        (ADD, {"dims": {"n": 1}}, "'n', which is no dimension"),
        (ADD, {"dims": {"N": 1}, "shapes": {"x": [2, 3]}}, "dims sets 'N' to 1"),
        (ADD, {"shapes": {"x": [2, 3]}, "samples": [rows(4)]}, r"must be \[2, 3\]"),
        (ADD, {"samples": [{"x": rows(1)["x"]}]}, "lacks the input 'z'"),
        (ADD, {"samples": [{**rows(1), "x": np.zeros((1, 3))}]}, "float64.*takes float32"),
        (ADD, {"samples": ["absent.npz"]}, r"absent\.npz"),
        (TOP, {"values": {"q": 1}}, "'q'"),
        (TOP, {"values": {"k": 1.5}}, "not int64"),
        (TOP, {"values": {"k": [1, 2]}}, r"declares \[1\]"),
        (TOP, {"values": {"k": 9}}, "TopK node"),
        (TOP, {"values": {"k": 1}, "samples": [noise(TOP, k=[2])]}, "disagree on input 'k'"),
    ],
)
def test_bad_inputs(model, options, message):
    with pytest.raises(InputError, match=message):
        tvm_prep.prepare(model, **options)
