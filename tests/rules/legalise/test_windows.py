import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import check, noise, parse


def attribute_names(prepared):
    return {found.name for node in prepared.model.graph.node for found in node.attribute}


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        'auto_pad="SAME_LOWER", strides=[2,3]',
        'auto_pad="VALID", strides=[2,1]',
        "ceil_mode=1, strides=[2,3]",
        "ceil_mode=1, strides=[3,3], pads=[1,1,1,1]",
    ],
)
def test_pools(op_type, attributes):
    body = f"y = {op_type}<kernel_shape=[2,3], {attributes}>(x)"
    prepared = check(parse(f"g (float[1,2,5,7] x) => (float[] y) {{ {body} }}"))
    assert not attribute_names(prepared) & {"auto_pad", "ceil_mode"}


def test_padding_counts_in_an_average_and_the_overhang_does_not():
    check(
        parse("""g (float[1,1,6] x) => (float[] y) { y = AveragePool<
          kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1>(x) }""")
    )


def test_same_padding_with_dilation_follows_the_standard():
    model = parse("""g (float[1,1,5] x) => (float[] y) {
      y = MaxPool<kernel_shape=[2], dilations=[4], auto_pad="SAME_UPPER">(x) }""")
    feeds = noise(model, x=[[[-1, -5, -3, -2, -4]]])
    check(model, feeds, [np.float32([[[-3, -2, -1, -5, -3]]])])


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_conv(mode, dilation):
    model = parse(f"""g (float[1,2,7,6] x, float[3,2,2,3] w) => (float[] y) {{
      y = Conv<auto_pad="{mode}", strides=[2,1], dilations=[1,{dilation}]>(x, w) }}""")
    feeds = noise(model)
    prepared = check(model, feeds, ReferenceEvaluator(model).run(None, feeds))
    assert "auto_pad" not in attribute_names(prepared)


@pytest.mark.parametrize(
    "attributes",
    [
        "output_shape=[8,7]",
        "output_shape=[10,10]",
        'output_shape=[8,7], auto_pad="SAME_UPPER"',
        'auto_pad="SAME_UPPER"',
        'auto_pad="SAME_LOWER"',
        'auto_pad="VALID"',
    ],
)
def test_conv_transpose(attributes):
    model = parse(f"""g (float[1,2,4,4] x, float[2,3,3,3] w) => (float[] y) {{
      y = ConvTranspose<strides=[2,2], {attributes}>(x, w) }}""")
    assert not attribute_names(check(model)) & {"auto_pad", "output_shape"}


@pytest.mark.parametrize("opset", [10, 11])
def test_ceil_mode_in_an_old_model(opset):
    body = """p = AveragePool<
      kernel_shape=[2,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)"""
    model = parse(f"g (float[1,1,H,W] x) => (float[] y) {{ {body} y = Flatten(p) }}", opset)
    assert check(model, shapes={"x": [1, 1, 5, 6]}).outputs[0].shape == (1, 12)
