"""Every core case, through `from_onnx` and plain `tvm.compile`."""

import onnx
import pytest

import tvm_prep
from tests.support import CASES, Case, assert_same, run_ort, run_tvm


@pytest.fixture(params=sorted((CASES / "core").glob("*.onnxtxt")), ids=lambda path: path.stem)
def case(request):
    return Case.read(request.param)


def test_prepared_model_is_valid_static_and_right(case):
    prepared = tvm_prep.prepare(case.model, samples=[case.feeds(seed=0)])
    onnx.checker.check_model(prepared.model, full_check=True)
    feeds = case.feeds()
    expected = run_ort(case.model, feeds)
    assert_same(run_ort(prepared.model, feeds), expected)
    assert [spec.shape for spec in prepared.outputs] == [array.shape for array in expected]
    graph = prepared.model.graph
    static = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
        and all(size.HasField("dim_value") for size in value.type.tensor_type.shape.dim)
    }
    assert {name for node in graph.node for name in node.output} <= static
    assert prepared.report.verification.status == "passed"
    assert not prepared.report.notes


@pytest.mark.parametrize("keep_params", [False, True])
def test_plain_tvm_is_right(case, keep_params):
    feeds = case.feeds()
    dtypes = {name: str(array.dtype) for name, array in feeds.items()} if keep_params else "float32"
    module = tvm_prep.from_onnx(case.model, case.shapes, dtypes, keep_params_in_input=keep_params)
    assert_same(run_tvm(module, feeds.values()), run_ort(case.model, feeds))
