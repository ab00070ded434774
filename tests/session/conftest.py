import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_PREP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    from tests.runtime.samples import dense

    (tmp_path / "dense.onnx").write_bytes(dense(rows="rows").SerializeToString())
    return tmp_path / "dense.onnx"
