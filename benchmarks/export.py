"""Export the benchmark models that come from PyTorch. Needs export-requirements.txt.

python -m benchmarks.export NAME OUT.onnx
"""

import sys
from pathlib import Path

import torch
from torch import nn

from benchmarks import export_decoders, export_detectors, export_families, export_quantised
from benchmarks.models import resnet_weights


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


def resnet(name: str) -> nn.Module:
    """Read the architecture off timm's checkpoint, so that timm is not needed."""
    weights = resnet_weights(name)

    def loaded(layer: nn.Module, prefix: str) -> nn.Module:
        layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in layer.state_dict()})
        return layer

    def conv_norm(conv: str, norm: str, stride: int) -> nn.Module:
        width, depth, size, _ = weights[f"{conv}.weight"].shape
        layer = nn.Conv2d(depth, width, size, stride, size // 2, bias=False)
        return nn.Sequential(loaded(layer, conv), loaded(nn.BatchNorm2d(width), norm))

    layers = [conv_norm("conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        body: list[nn.Module] = []
        for i in range(1, depth + 1):
            step = stride if i == depth - 1 else 1
            body += [conv_norm(f"{block}.conv{i}", f"{block}.bn{i}", step), nn.ReLU()]
        shortcut: nn.Module = nn.Identity()
        if f"{block}.downsample.0.weight" in weights:
            shortcut = conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", stride)
        layers += [Residual(nn.Sequential(*body[:-1]), shortcut), nn.ReLU()]
    head = loaded(nn.Linear(weights["fc.weight"].shape[1], 1000), "fc")
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def generator() -> nn.Module:
    """A CycleGAN-style generator with seeded weights."""
    torch.manual_seed(0)

    def reflected(depth: int, width: int, size: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(size // 2), nn.Conv2d(depth, width, size)]

    def norm_relu(width: int) -> list[nn.Module]:
        return [nn.InstanceNorm2d(width), nn.ReLU()]

    layers = [*reflected(3, 16, 7), *norm_relu(16)]
    for width in (32, 64):
        layers += [nn.Conv2d(width // 2, width, 3, 2, 1), *norm_relu(width)]
    for _ in range(4):
        body = [*reflected(64, 64, 3), *norm_relu(64), *reflected(64, 64, 3), nn.InstanceNorm2d(64)]
        layers.append(Residual(nn.Sequential(*body), nn.Identity()))
    for width in (32, 16):
        layers += [nn.ConvTranspose2d(width * 2, width, 3, 2, 1, 1), *norm_relu(width)]
    return nn.Sequential(*layers, *reflected(16, 3, 7), nn.Tanh())


def export(name: str, path: str) -> None:
    network, opset = (generator(), 11) if name == "generator" else (resnet(name), 17)
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, 3, 128, 128),),
        path,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}},
        opset_version=opset,
        dynamo=False,
    )


def main(name: str, path: Path) -> None:
    unfinished = path.with_suffix(".part")
    writers = dict.fromkeys(export_detectors.DETECTORS, export_detectors.export)
    writers |= dict.fromkeys(export_families.FAMILIES, export_families.export)
    writers |= dict.fromkeys(export_decoders.DECODERS, export_decoders.export)
    writers |= dict.fromkeys(export_quantised.QUANTISED, export_quantised.export)
    write = writers.get(name, export)
    write(name, str(unfinished))
    unfinished.replace(path)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
