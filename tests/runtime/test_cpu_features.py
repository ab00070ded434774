import pytest

import tvm_prep
from tests.runtime.samples import assert_is_dense, dense
from tvm_prep import BundleError
from tvm_prep.cpu.target import describe_target, resolve_target
from tvm_prep.runtime.cpu_features import _ARM_BITS, _X86_FLAGS, architecture, why_not_runnable

x86 = pytest.mark.skipif(architecture() != "x86_64", reason="needs an x86_64 machine")


def test_this_machine_runs_native_code():
    assert why_not_runnable(describe_target(resolve_target("native"))) is None


@pytest.mark.parametrize(
    ("table", "triple", "cpus"),
    [
        (_X86_FLAGS, "x86_64-linux-gnu", ["graniterapids", "znver5", "bdver2"]),
        (_ARM_BITS, "aarch64-linux-gnu", ["neoverse-v2", "apple-m4", "ampere1b"]),
    ],
)
def test_feature_names_are_llvms(table, triple, cpus):
    """A misspelt name would never be checked."""
    targets = [resolve_target({"mtriple": triple, "mcpu": cpu}) for cpu in cpus]
    assert table.keys() <= {
        name for target in targets for name in describe_target(target)["features"]
    }


@x86
def test_code_for_an_older_cpu_is_verified_and_runs():
    compiled = tvm_prep.compile(dense(), target="x86-64-v2")
    assert compiled.report.verification.status == "passed"
    assert_is_dense(compiled)


@x86
def test_code_that_would_crash_is_neither_run_nor_loaded(tmp_path):
    # No CPU has both of these.
    target = {"mcpu": "x86-64-v4", "mattr": ["+fma4"]}
    with pytest.warns(UserWarning, match="its code was not run"):
        compiled = tvm_prep.compile(dense(), target=target)
    assert compiled.report.verification.status == "skipped"
    assert "lacks" in compiled.report.verification.reason
    compiled.save(tmp_path / "b")
    with pytest.raises(BundleError, match=r"lacks .*(fma4|avx512f)"):
        tvm_prep.load(tmp_path / "b")
