"""The cases whose shapes or control flow depend on the data, and the broken exports."""

import numpy as np
import onnx
import pytest

import tvm_prep
from tests.support import CASES, Case, assert_same, case_names, noise, run_ort, run_tvm

CHANGED = {
    "cumsum_runtime_axis": {"a": 0},
    "expand_runtime_target_with_one": {"s": [3, 2]},
    "nms_runtime_max_boxes": {"m": [1]},
    "nms_runtime_thresholds": {"i": [0.6], "t": [0.1]},
    "pad_runtime_amounts": {"p": [1, 0, 2, 0]},
    "sequence_map_center_crop_pad": {"frames": [[2, 2], [4, 4], [9, 3], [5, 11], [1, 6]]},
    "sequence_map_in_both_if_branches": {"flip": False},
    "shape_gather_runtime_index": {"axis": 2},
    "slice_runtime_bounds_then_pool": {"e": [-1]},
    "split_runtime_sizes": {"s": [5, 1]},
    "topk_k_graph_input": {"k": [5]},
}


@pytest.mark.parametrize("name", case_names("dynamic"))
def test_right_on_other_inputs_with_default_options(name, tmp_path):
    case = Case.named(name)
    tvm_prep.compile(case.model, samples=[case.feeds(0)]).save(tmp_path / "b")
    model = tvm_prep.load(tmp_path / "b")
    for feeds in (case.feeds(1), case.feeds(2, **CHANGED.get(name, {}))):
        assert_same(model.run(None, feeds), case.expected(feeds))
    assert not any("fault" in note for note in model.report.notes)


@pytest.mark.parametrize(
    "name", sorted({*case_names("dynamic")} - {"sequence_map_center_crop_pad"})
)
def test_plain_tvm_and_the_prepared_model_are_right(name):
    case = Case.named(name)
    prepared = tvm_prep.prepare(case.model, samples=[case.feeds(0)], split="never")
    onnx.checker.check_model(prepared.model, full_check=True)
    feeds = case.feeds(1)
    assert_same(run_ort(prepared.model, feeds), case.expected(feeds))
    assert_same(run_tvm(prepared.stages[0].to_relax(), feeds.values()), case.expected(feeds))


@pytest.mark.parametrize("name", ["shape_gather_runtime_index", "sequence_map_in_both_if_branches"])
def test_what_tvm_can_compute_is_not_pinned(name):
    case = Case.named(name)
    module = tvm_prep.from_onnx(case.model, samples=[case.feeds(0)])
    feeds = case.feeds(1, **CHANGED[name])
    assert_same(run_tvm(module, feeds.values()), case.expected(feeds))


def broken(name):
    return onnx.parser.parse_model((CASES / "invalid" / f"{name}.onnxtxt").read_text())


def repaired(name, rule, **given):
    model = tvm_prep.compile(broken(name))
    assert model.report.rules[rule] == 1
    assert model.report.notes
    feeds = noise(broken(name), **given)
    return feeds["x"], model.run(None, feeds)[0]


def test_nodes_are_sorted():
    x, y = repaired("nodes_out_of_order", "repair_node_order")
    assert_same([y], [np.maximum(-x, 0)])


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_that_reuses_a_name_means_its_own_value(flag):
    x, y = repaired("branch_reuses_outer_name", "repair_reused_name", c=flag)
    assert_same([y], [(np.sqrt(np.abs(x)) if flag else np.maximum(x, 0)) - x])


def test_half_length_pads_apply_to_both_sides():
    x, y = repaired("conv_pads_of_half_length", "repair_half_length_pads")
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 1)])
    assert_same([y], [padded[..., :-2] + 2 * padded[..., 1:-1] + 3 * padded[..., 2:]])


@pytest.mark.parametrize("entry", [tvm_prep.compile, tvm_prep.prepare, tvm_prep.from_onnx])
@pytest.mark.parametrize("options", [{}, {"dims": {"Sequence": 1}}])
def test_an_extra_leading_axis_is_explained(entry, options):
    with pytest.raises(tvm_prep.InvalidModelError) as caught:
        entry(broken("extra_leading_input_axis"), **options)
    assert "Conv node 'stem'" in str(caught.value)
    assert 'shapes={"image": [1, 3, 8, 8]}' in str(caught.value)
    assert "dilations" not in str(caught.value)


def test_the_shape_that_is_offered_works():
    model = tvm_prep.compile(broken("extra_leading_input_axis"), shapes={"image": [1, 3, 8, 8]})
    x = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)
    expected = np.maximum(0.5 * x[:, :1] - x[:, 1:2] + 2 * x[:, 2:], 0)
    assert_same(model.run(None, {"image": x}), [expected])
