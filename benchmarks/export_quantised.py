"""Quantise image classifiers with ONNX Runtime's own tools, as its manual advises."""

import tempfile
from pathlib import Path

import torch
import torchvision
from onnxruntime import quantization

from benchmarks.export_families import with_statistics
from benchmarks.models import PHOTOS, exported, photos

_SHAPES = {"x": (1, 3, 224, 224)}
# Each with the network and the format that it is made from.
QUANTISED = {
    "resnet18_qdq": ("resnet18", "QDQ"),
    "resnet18_qoperator": ("resnet18", "QOperator"),
    "mobilenet2_qdq": ("mobilenet2", "QDQ"),
}


class _Photos(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._feeds = (photos(_SHAPES, seed) for seed in range(len(PHOTOS)))

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def _mobilenet2(path: Path) -> Path:
    torch.manual_seed(0)
    batch = torch.cat([torch.from_numpy(feeds["x"]) for feeds in _Photos()])
    network = with_statistics(torchvision.models.mobilenet_v2(), batch)
    options = {"input_names": ["x"], "output_names": ["y"], "opset_version": 17, "dynamo": False}
    torch.onnx.export(network, (batch[:1],), path, **options)
    return path


def export(name: str, path: str) -> None:
    network, form = QUANTISED[name]
    with tempfile.TemporaryDirectory() as folder:
        real, ready = Path(folder, "real.onnx"), Path(folder, "ready.onnx")
        real = _mobilenet2(real) if network == "mobilenet2" else exported(network)
        quantization.quant_pre_process(real, ready)
        quantization.quantize_static(
            ready,
            quantised := Path(folder, "quantised.onnx"),
            _Photos(),
            quantization.QuantFormat[form],
            per_channel=True,
            reduce_range=True,  # Without VNNI, ONNX Runtime's sums would saturate.
            activation_type=quantization.QuantType.QUInt8,
        )
        Path(path).write_bytes(quantised.read_bytes())
