"""Resolve targets on the submitting machine, and remember them: asking TVM takes seconds."""

import platform
import re
from pathlib import Path
from typing import Any

from tvm_prep.batch.notes import Notes
from tvm_prep.batch.toolchain import fingerprint
from tvm_prep.errors import ConfigError
from tvm_prep.options import did_you_mean
from tvm_prep.report.trace import log

# The lines of /proc/cpuinfo that say which CPU this is, on x86, Arm and RISC-V.
_IDENTITY = re.compile(
    r"^(?:vendor_id|cpu family|model|stepping|flags|Features|CPU |isa|uarch).*", re.MULTILINE
)


class Targets:
    def __init__(self, cache: Path) -> None:
        self._notes = Notes(cache / "targets")
        self._cpu = _this_cpu()
        self._new: dict[str, str] = {}

    def resolve(self, spec: Any) -> str:
        """TVM's JSON for a `target` option."""
        key = fingerprint(spec, self._cpu)
        if known := self._new.get(key) or self._notes.recall(key):
            return known
        from tvm_prep.cpu.target import PRESETS, resolve_target

        words = ["native", *PRESETS]
        if isinstance(spec, str) and re.fullmatch(r"[\w-]+", spec) and spec not in [*words, "llvm"]:
            raise ConfigError(f"Unknown target {spec!r}. {did_you_mean(spec.lower(), words)}")
        self._new[key] = str(resolve_target(spec))
        return self._new[key]

    def remember(self) -> None:
        if self._cpu:  # Otherwise another machine's `native` could be taken for ours.
            for key, target in self._new.items():
                self._notes.remember(key, target)


def _this_cpu() -> list[str]:
    try:
        lines = _IDENTITY.findall(Path("/proc/cpuinfo").read_text())
    except OSError as error:
        log.debug("The CPU cannot be identified: %s", error)
        return []
    return [platform.machine(), *sorted(set(lines))] if lines else []
