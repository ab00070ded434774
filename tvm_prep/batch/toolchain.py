"""The software that decides what a build produces."""

import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGES = "apache-tvm apache-tvm-ffi numpy onnx onnx-ir onnxruntime onnxsim".split()


@functools.cache
def toolchain() -> dict[str, str]:
    """The version of each tool. Ours is a digest, since a checkout changes under one number."""
    package = Path(__file__).parent.parent
    source = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.[ch]")]):
        source.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return {"tvm-prep": source.hexdigest()[:16], **{name: _version(name) for name in _PACKAGES}}


def fingerprint(*parts: Any) -> str:
    """A digest of plain values and arrays, together with the toolchain."""
    text = json.dumps([toolchain(), *parts], sort_keys=True, default=_describe_array)
    return hashlib.sha256(text.encode()).hexdigest()


def _describe_array(array: np.ndarray) -> Any:
    return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
