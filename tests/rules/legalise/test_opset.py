import pytest

from tests.support import check, operators, parse


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", ["", "<axis=2>", "<axis=-2>"])
def test_old_softmax_spans_the_trailing_axes(op_type, axis):
    prepared = check(
        parse(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ y = {op_type}{axis}(x) }}", 11)
    )
    assert ("Reshape" in operators(prepared.model)) == (axis != "<axis=2>")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "scales"), [(7, "2.0,3.0"), (9, "1.5,2.0"), (10, "0.6,0.4"), (10, "0.6,1.7")]
)
def test_old_resize_measures_from_the_corner(opset, scales, mode):
    call = f'{"Resize" if opset == 10 else "Upsample"}<mode="{mode}">(x, s)'
    if opset == 7:
        call = f'Upsample<mode="{mode}", scales=[1.0,1.0,{scales}]>(x)'
    text = f"g (float[1,2,7,6] x) => (float[?,?,?,?] y) <float[4] s = {{1,1,{scales}}}>"
    assert check(parse(f"{text} {{ y = {call} }}", opset)).model.opset_import[0].version == 18


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Clip<min=-0.5>(x)"),
        (7, "y, mask = Dropout<ratio=0.3>(x)"),
        (9, "y = Pad<pads=[0,1,2,0,0,1], value=1.5>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "a, y = Split<axis=2, split=[1,3]>(x)"),
        (11, "a, y = Split<axis=-1>(x)"),
        (13, "a, y = Split<axis=-1>(x)"),
        (11, "y = ReduceSum<axes=[-1,0], keepdims=0>(x)"),
        (17, "y = ReduceMax(x)"),
        (11, "y = Unsqueeze<axes=[-1,0]>(x)"),
    ],
)
def test_attributes_survive_the_upgrade(opset, body):
    prepared = check(parse(f"g (float[2,3,4] x) => (float[] y) {{ {body} }}", opset))
    assert prepared.report.rules["upgrade_opset"] == 1
