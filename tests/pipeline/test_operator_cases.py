"""Every operator case, whole in TVM: compiled on one draw of the noise and checked on another."""

import pytest

import tvm_prep
from tests.support import Case, assert_same, case_names


@pytest.mark.parametrize("name", case_names("operators"))
def test_is_right_whole_in_tvm(name):
    case = Case.named(name)
    compiled = tvm_prep.compile(case.model, samples=[case.feeds(seed=0)], split="never")
    feeds = case.feeds()
    assert_same(compiled.run(None, feeds), case.expected(feeds))
    assert [stage.engine for stage in compiled.report.stages] == ["tvm"]
