"""The ways in which shapes, sizes and values are written as text."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from tvm_prep.errors import ConfigError
from tvm_prep.report.trace import log

_CROSSED = re.compile(r"-?\d+(\s*[xX\u00d7]\s*-?\d+)+")


def parse_shape(text: str) -> list[str]:
    """The dimensions in `1,3,48,320`, `[1, 3, 48, 320]` or `1x3x48x320`. `Options` checks them."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1].strip()
    if _CROSSED.fullmatch(inner):
        return re.findall(r"-?\d+", inner)
    return re.split(r"\s*,\s*|\s+", inner.removesuffix(",").strip()) if inner else []


def parse_value(text: str, folder: Path = Path()) -> Any:
    """A number, `true`, a list such as `0,1,0` or `[[1, 2]]`, or the array in an .npy file."""
    text = text.strip()
    if text.lower().endswith(".npy"):
        path = folder / Path(text).expanduser()
        try:
            return np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Write it with numpy.save.") from None
    for form in (text.lower(), f"[{text.lower()}]"):
        try:
            return json.loads(form)
        except (ValueError, RecursionError) as error:
            log.debug("A value is not JSON in this form: %r", error)
    raise ConfigError(
        f"Cannot read the value {text!r:.80}. Give a number such as 0.5, true or false, "
        "a list such as [0, 1, 0], or an .npy file."
    )
