import onnx
import pytest

import tvm_prep
from tests.pipeline.test_prepare import external_copy, with_weights
from tests.support import check, noise, parse, run_ort
from tvm_prep import InvalidModelError

WHOLE = with_weights().SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:2], "cut short"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "header", "html", "zip", "lfs"],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=rf"bad\.onnx.*{message}"):
        tvm_prep.prepare(tmp_path / "bad.onnx")


def test_no_file(tmp_path):
    for source in (tmp_path / "absent.onnx", tmp_path, 3, onnx.ModelProto()):
        with pytest.raises(InvalidModelError):
            tvm_prep.prepare(source)


def test_missing_or_short_external_data(tmp_path):
    path = external_copy(tmp_path)
    with pytest.raises(InvalidModelError, match=r"m\.data.*Pass the model's path"):
        tvm_prep.prepare(onnx.load(path, load_external_data=False))
    (tmp_path / "m.data").write_bytes(b"1234")
    with pytest.raises(InvalidModelError, match=r"m\.data.*complete copy"):
        tvm_prep.prepare(path)
    (tmp_path / "m.data").unlink()
    with pytest.raises(InvalidModelError, match=r"m\.data, which is missing"):
        tvm_prep.prepare(path)


def test_external_data_linked_from_a_hub_cache(tmp_path):
    external_copy(tmp_path / "blobs")
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        (tmp_path / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob))
    feeds = noise(with_weights())
    check(tmp_path / "m.onnx", feeds, run_ort(with_weights(), feeds))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[act] y = Relu(ghost)", "'act' reads 'ghost'"),
        ("z = Relu(x)", "returns 'y'"),
        ("y = Rulu(x)", "Rulu"),
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("[product] y = MatMul(x, x)", "MatMul node 'product'"),
    ],
)
def test_invalid_graphs(body, message):
    with pytest.raises(InvalidModelError, match=message):
        tvm_prep.prepare(parse(f"g (float[2,3] x) => (float[2,3] y) {{ {body} }}"))


def test_nodes_out_of_order():
    check(parse("g (float[4] x) => (float[4] y) { y = Relu(negated) negated = Neg(x) }"))
