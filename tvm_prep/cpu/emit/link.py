"""Link compiled code into a shared library."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_prep.errors import ConfigError
from tvm_prep.runtime.cpu_features import architecture

_COMPILERS = ("cc", "gcc", "clang", "g++", "clang++", "c++")
_INSTALL = (
    "Install gcc or clang (Debian and Ubuntu: `apt install gcc`; Fedora: `dnf install gcc`), "
    "or name one in the CC environment variable."
)


def find_linker(arch: str) -> list[str]:
    """The command that links a shared library for `arch`. Ask before long work starts."""
    if sys.platform != "linux":
        raise ConfigError("Bundles are built on Linux only. `prepare` and `from_onnx` work here.")
    if arch == architecture():
        return [*_c_compiler(), "-shared", "-fPIC"]
    if importlib.util.find_spec("ziglang") is None:
        raise ConfigError(
            f"Linking for {arch} on this {architecture()} machine needs a cross-linker. "
            "Run `pip install ziglang`."
        )
    # The loader finds libc and libm in the process, so no system root is needed.
    target = f"--target={arch}-linux-gnu"
    return [sys.executable, "-m", "ziglang", "cc", target, "-shared", "-fPIC", "-nostdlib"]


def _c_compiler() -> list[str]:
    for variable in ("CC", "CXX"):
        if command := shlex.split(os.environ.get(variable, "")):
            if shutil.which(command[0]) is None:
                raise ConfigError(
                    f"{variable} names the C compiler {command[0]!r}, which is missing. {_INSTALL}"
                )
            return command
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    raise ConfigError(
        f"Linking the compiled model needs a C compiler, and none was found. {_INSTALL}"
    )


def link(executable: Any, linker: list[str]) -> bytes:
    """The shared library for what `tvm.compile` returned."""

    def run_linker(output: str, files: list[str], options: Sequence[str] = ()) -> None:
        # A model with no kernels comes as C source, with include paths in `options`.
        command = [*linker, *options, "-o", output, *files]
        if "-nostdlib" not in linker:
            command.append("-lm")
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ConfigError(
                f"Linking with `{shlex.join(linker)}` failed with status {done.returncode}:\n"
                f"{done.stderr.strip()[-2000:]}\n{_INSTALL}"
            )

    try:
        with tempfile.TemporaryDirectory(prefix="tvm-prep-") as folder:
            library = Path(folder, "model.so")
            executable.export_library(str(library), fcompile=run_linker, workspace_dir=folder)
            return library.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot link the compiled model: {error}. Check the linker, and the space in TMPDIR."
        ) from None
