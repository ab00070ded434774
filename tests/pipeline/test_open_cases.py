"""Models whose input sizes stay open, at the sizes of their cases and at others."""

import itertools
import json

import pytest

import tvm_prep
from tests.routes import ROUTES
from tests.support import CASES, Case, assert_same, case_names, noise, run_ort

SPECS = {n: json.loads((CASES / "open" / f"{n}.json").read_text()) for n in case_names("open")}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if not spec.get("error")])
def test_the_answer_is_onnx_runtimes(name, route):
    case = Case.named(name)
    run = ROUTES[route](case.model, split="never")
    assert_same(run(case.feeds()), case.expected(case.feeds()))


@pytest.mark.parametrize("name", ["feature_pyramid", "same_padding_and_ceil", "unet_skip"])
def test_it_takes_just_the_sizes_that_onnx_runtime_takes(name):
    case, outcomes = Case.named(name), set()
    compiled = tvm_prep.compile(case.model, split="never")
    for height, width in itertools.product([1, 2, 3, 8, 13], [2, 5, 6, 31, 50]):
        feeds = noise(case.model, {"x": [*case.shapes["x"][:2], height, width]})
        try:
            expected = run_ort(case.model, feeds)
        except Exception:
            with pytest.raises(tvm_prep.InputError, match=r"dimension . .[hw]. of input 'x'"):
                compiled.run(None, feeds)
            continue
        outcomes.add((height, width))
        assert_same(compiled.run(None, feeds), expected)
    assert len(outcomes) > 5


def test_a_refusal_names_the_dimension_and_the_rule():
    case = Case.named("feature_pyramid_odd")
    with pytest.raises(
        tvm_prep.InputError,
        match=r"dimension 2 \(h\) of input 'x' is 11.*a multiple of 2\. .* at Add",
    ):
        tvm_prep.compile(case.model, split="never").run(None, case.feeds())
