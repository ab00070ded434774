import numpy as np
import pytest

from tests.support import check, noise, operators, parse

COORDINATES = [
    "half_pixel",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "half_pixel_symmetric",
]


def resize(attributes, scales=None, sizes=None, shape="1,2,5,6", roi=""):
    given, kind, gap = (scales, "float", "") if sizes is None else (sizes, "int64", ", ")
    constants = f"{kind}[{given.count(',') + 1}] s = {{{given}}}"
    if roi:
        constants += f", float[{roi.count(',') + 1}] roi = {{{roi}}}"
    call = f"Resize<{attributes}>(x, {roi and 'roi'}, {gap}s)"
    return parse(f"g (float[{shape}] x) => (float[] y) <{constants}> {{ y = {call} }}", 19)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_fractional_scales(mode, coordinates):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"'
    assert "Resize" not in operators(check(resize(attributes, "1,1,0.7,1.6")).model)


@pytest.mark.parametrize("coordinates", COORDINATES[:4])
def test_whole_factors_stay_a_resize_with_a_roi(coordinates):
    model = resize(
        f'mode="linear", coordinate_transformation_mode="{coordinates}"', sizes="1,2,10,18"
    )
    (node,) = check(model).model.graph.node
    assert (node.op_type, len(node.input), all(node.input)) == ("Resize", 3, True)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_roundings(rounding):
    attributes = f'nearest_mode="{rounding}", coordinate_transformation_mode="asymmetric"'
    assert ("Resize" in operators(check(resize(attributes, "1,1,2,6")).model)) == (
        rounding == "floor"
    )


@pytest.mark.parametrize(
    "model",
    [
        resize('mode="linear", antialias=1', "1,1,0.5,0.4"),
        resize('mode="cubic", antialias=1, exclude_outside=1', sizes="1,2,3,4"),
        resize('mode="linear", axes=[3,2]', "2,3"),
        resize('mode="linear", axes=[2,3], keep_aspect_ratio_policy="not_larger"', sizes="8,8"),
        resize('mode="linear"', "1,2,2,1"),
        resize('mode="linear"', "2,1.5", shape="3,4"),
        resize('mode="linear"', sizes="1,2,12", shape="1,2,4"),
        resize('mode="nearest"', "1,1,3,7,2", shape="1,1,2,3,2"),
        resize('mode="linear"', sizes="1,2,1,1"),
        resize(
            'mode="linear", coordinate_transformation_mode="tf_crop_and_resize", '
            "extrapolation_value=9.0",
            sizes="1,2,4,7",
            roi="0,0,0.3,0.1,1,1,1.4,0.8",
        ),
    ],
    ids=[
        "antialias",
        "cubic",
        "axes",
        "aspect",
        "channels_last",
        "rank2",
        "rank3",
        "rank5",
        "to_one",
        "crop",
    ],
)
def test_other_forms(model):
    assert check(model).report.rules["rewrite_resize"] == 1


def test_roi_align_with_a_spatial_scale():
    model = parse("""g (float[1,2,8,8] x, float[2,4] r, int64[2] b) => (float[] y) {
      y = RoiAlign<spatial_scale=0.25, output_height=2, output_width=3, sampling_ratio=2>(x, r, b)
    }""")
    feeds = noise(model, r=[[2, 3, 20, 25], [8, 1, 10, 3]], b=np.zeros(2))
    assert check(model, feeds).report.rules["scale_rois"] == 1
