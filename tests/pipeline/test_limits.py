"""What `compile` itself must survive."""

import numpy as np
import pytest
import tvm

import tvm_prep
from tests.support import parse
from tvm_prep import InputError, InvalidModelError

RELU = parse("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }")


@pytest.mark.parametrize("size", [2**31, 2**62, 2**70])
def test_an_absurd_shape(size):
    with pytest.raises(InputError, match="the limit is 2,147,483,647"):
        tvm_prep.compile(RELU, shapes={"x": [size, 8]})


def test_a_deeply_nested_value():
    with pytest.raises(InputError, match="Give numbers"):
        tvm_prep.compile(RELU, shapes={"x": [1, 8]}, values={"x": "[" * 9999 + "]" * 9999})


@pytest.mark.parametrize("count", [4, 100_000])
@pytest.mark.parametrize("offset", ["-5", "8", "many", str(2**70)])
@pytest.mark.parametrize("has_length", [True, False])
def test_a_bad_offset_of_external_data(count, offset, has_length, tmp_path):
    model = parse(f"g (float[{count}] x) => (float[{count}] y) {{ y = Add(x, w) }}")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[count], data_location=1)
    entries = {"location": "w.bin", "offset": offset} | (
        {"length": 4 * count} if has_length else {}
    )
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (tmp_path / "w.bin").write_bytes(bytes(4 * count))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    for entry in (tvm_prep.compile, tvm_prep.prepare):
        with pytest.raises(InvalidModelError, match=r"m\.onnx"):
            entry(tmp_path / "m.onnx")


def test_folding_the_lowest_integer_over_minus_one():
    model = parse("""g (int64[1] x) => (int64[1] y, int64[1] z)
        <int64[1] low = {-9223372036854775808}, int64[1] step = {-1}> {
        q = Div(low, step)  y = Add(x, q)  r = Mod(low, step)  z = Add(x, r) }""")
    results = tvm_prep.compile(model).run(None, {"x": np.int64([1])})
    np.testing.assert_array_equal(results, [[1 - 2**63], [1]])


def test_ctrl_c_inside_one_of_tvms_passes(monkeypatch):
    @tvm.transform.module_pass(opt_level=0)
    def interrupted(_module, _context):
        raise KeyboardInterrupt

    monkeypatch.setattr(tvm.tirx, "build", lambda module, *_, **__: interrupted(module))
    with pytest.raises(KeyboardInterrupt):
        tvm_prep.compile(RELU, shapes={"x": [1, 8]}, strict=False)
