"""Which input elements a Resize reads along one axis, and with what weights.

Positions are float32, as in ONNX Runtime: the last bit decides which neighbour is nearest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tvm_prep.graph.nodes import attribute, constant, dims_of, operand

TIE = 1e-6  # ONNX Runtime takes a position this close to halfway for a tie.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - TIE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + TIE),
}


@dataclass(frozen=True)
class Axis:
    index: int
    length: int
    size: int
    scale: np.float32
    roi: tuple[float, float]


def coordinate_mode(node: ir.Node) -> str:
    return attribute(node, "coordinate_transformation_mode", "half_pixel")


def resized_axes(node: ir.Node) -> list[Axis] | None:
    """The axes that the node changes; None if that is not known before it runs."""
    shape = dims_of(node.inputs[0])
    roi, scales, targets = (constant(operand(node, index)) for index in (1, 2, 3))
    if shape is None:
        return None
    indices = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    crops = coordinate_mode(node) == "tf_crop_and_resize"
    if crops and roi is None:
        return None
    regions = (roi if crops and roi is not None else np.repeat([0, 1], len(indices))).reshape(2, -1)
    lengths = np.array([np.nan if shape[i] is None else shape[i] for i in indices], np.float32)
    if scales is not None and scales.size:
        targets = np.floor(scales * lengths)
    elif targets is not None and targets.size:
        scales = targets.astype(np.float32) / lengths
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            targets = np.floor(scales * lengths + 0.5)
    else:
        return None
    axes = []
    for index, scale, size, (start, end) in zip(indices, scales, targets, regions.T, strict=True):
        if scale == 1 and (start, end) == (0, 1):
            continue
        if (length := shape[index]) is None:
            return None
        axes.append(Axis(index, length, int(size), scale, (float(start), float(end))))
    # Runtimes copy a tensor whose shape does not change, whatever the scales say.
    return axes if crops or any(axis.size != axis.length for axis in axes) else []


def _positions(node: ir.Node, axis: Axis) -> np.ndarray:
    """Where each output element lies in the input."""
    mode, steps = coordinate_mode(node), np.arange(axis.size, dtype=np.float32)
    last = axis.length - 1
    if mode == "asymmetric":
        return steps / axis.scale
    if mode == "align_corners":
        return steps * last / max(axis.size - 1, 1)
    if mode == "tf_half_pixel_for_nn":
        return (steps + 0.5) / axis.scale
    if mode == "tf_crop_and_resize":
        start, end = np.float32(axis.roi[0]), np.float32(axis.roi[1])
        if axis.size == 1:
            return steps + (start + end) * last / 2
        return start * last + steps * (end - start) * last / (axis.size - 1)
    if mode == "pytorch_half_pixel" and axis.size == 1:
        return steps
    if mode == "half_pixel_symmetric":
        offset = axis.length / 2 * (1 - axis.size / (axis.scale * axis.length))
        return (offset + (steps.astype(np.float64) + 0.5) / axis.scale - 0.5).astype(np.float32)
    return (steps + 0.5) / axis.scale - 0.5


def outside(node: ir.Node, axis: Axis) -> np.ndarray:
    """Which output elements take `extrapolation_value`."""
    positions = _positions(node, axis)
    crops = coordinate_mode(node) == "tf_crop_and_resize"
    return crops & ((positions < 0) | (positions > axis.length - 1))


def nearest_indices(node: ir.Node, axis: Axis) -> np.ndarray:
    rounding = _ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
    positions = _positions(node, axis).astype(np.float64)
    return rounding(positions).clip(0, axis.length - 1).astype(np.int64)


def taps(node: ir.Node, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights of linear or cubic interpolation, each `[taps, output size]`."""
    cubic = attribute(node, "mode") == "cubic"
    squeeze = min(float(axis.scale), 1.0) if attribute(node, "antialias", 0) else 1.0
    reach = math.ceil((2 if cubic else 1) / squeeze)
    positions = _positions(node, axis).astype(np.float64)
    indices = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - positions) * squeeze
    if cubic:
        a = attribute(node, "cubic_coeff_a", -0.75)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    if attribute(node, "exclude_outside", 0):
        weights = weights * ((indices >= 0) & (indices < axis.length))
    totals = weights.sum(axis=0)
    return indices.clip(0, axis.length - 1), weights / np.where(totals, totals, 1)
