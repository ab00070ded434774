import pytest

from tests.support import check, operators, parse


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_squeeze_always_names_its_axes(opset):
    prepared = check(parse("g (float[1,3,1] x) => (float[3] y) { y = Squeeze(x) }", opset))
    (node,) = prepared.model.graph.node
    assert (len(node.input), len(node.attribute)) == (2, 0)


def wrapped(axis, kernel, attributes):
    text = f"""
    g (float[2,4,9] x, float[6,2,{kernel}] w, float[6] b) => (float[?,?,?] y) {{
      u = Unsqueeze<axes=[{axis}]>(x)
      c = Conv<group=2, {attributes}>(u, w, b)
      y = Squeeze<axes=[{axis}]>(c)
    }}"""
    return parse(text, 11)


@pytest.mark.parametrize(
    ("axis", "kernel", "attributes"),
    [
        (2, "1,3", "pads=[0,1,0,2], strides=[1,2]"),
        (-2, "1,3", "dilations=[1,2]"),
        (3, "3,1", "pads=[2,0,1,0], strides=[2,1]"),
        (2, "1,4", 'auto_pad="SAME_LOWER"'),
    ],
)
def test_conv_1d(axis, kernel, attributes):
    prepared = check(wrapped(axis, kernel, attributes))
    assert prepared.report.rules["conv_1d"] == 1
    assert "Unsqueeze" not in operators(prepared.model)


def test_a_conv_that_pads_the_new_axis_stays_2d():
    assert "conv_1d" not in check(wrapped(2, "3,3", "pads=[1,1,1,1]")).report.rules
