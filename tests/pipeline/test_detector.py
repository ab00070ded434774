"""A two-stage detector, whole in TVM and cut at its NMS."""

import numpy as np
import onnx
import pytest

import tvm_prep
from benchmarks.engines import detection_error
from tests.detector import image, model_zoo_detector
from tests.support import operators, run_ort, run_tvm

MODEL = model_zoo_detector()
BLANK = {"image": np.zeros_like(image(0)["image"])}


def test_the_graph_has_the_structure_of_the_original():
    counts = operators(MODEL)
    wanted = {"NonMaxSuppression": 85, "TopK": 7, "RoiAlign": 4, "Resize": 3}
    assert {name: counts[name] for name in wanted} == wanted
    found = [len(run_ort(MODEL, feeds)[0]) for feeds in (image(1), image(2), BLANK)]
    assert min(found[:2]) > 10
    assert found[2] == 0


@pytest.mark.parametrize(("split", "engines"), [("auto", ["tvm"]), ("nms", ["tvm", "host"])])
def test_it_is_right_on_other_images(split, engines, tmp_path):
    tvm_prep.compile(MODEL, samples=[image(0)], split=split).save(tmp_path / "b")
    model = tvm_prep.load(tmp_path / "b")
    assert [stage.engine for stage in model.report.stages] == engines
    assert all(pin.kind == "proved" for pin in model.report.pins)
    for feeds in (image(1), BLANK, image(2)):
        assert detection_error(model.run(None, feeds), run_ort(MODEL, feeds)) < 1e-4


def test_both_halves_can_be_taken_elsewhere(tmp_path):
    prepared = tvm_prep.prepare(MODEL, samples=[image(0)], split="nms")
    prepared.save(tmp_path)
    network, tail = (onnx.load(tmp_path / f"stage_{name}.onnx") for name in ("1_tvm", "2_host"))
    for half in (network, tail):
        onnx.checker.check_model(half, full_check=True)
    assert "Conv" not in operators(tail)
    assert not {"NonMaxSuppression", "NonZero"} & operators(network).keys()
    middle = run_tvm(prepared.stages[0].to_relax(), image(1).values())
    feeds = dict(zip((value.name for value in network.graph.output), middle, strict=True))
    assert detection_error(run_ort(tail, feeds), run_ort(MODEL, image(1))) < 1e-4
    with pytest.raises(tvm_prep.ConfigError, match="runs on the host"):
        prepared.stages[1].to_relax()
