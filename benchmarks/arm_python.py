"""An AArch64 Python with the runtime's packages, for Debian's qemu-user. It needs no root."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import CACHE, UnavailableError

ROOT = CACHE.parent / "aarch64"
# What running a bundle takes, then what the command line adds.
_PACKAGES = ("numpy", "pydantic", "rich", "ruamel.yaml", "typer")
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")


def python_command() -> list[str]:
    """The command that starts it. The first call downloads it."""
    if not all(map(shutil.which, ("qemu-aarch64", "apt-get", "dpkg"))):
        raise UnavailableError("this check needs Debian or Ubuntu, and `apt install qemu-user`")
    if not ROOT.exists():
        ROOT.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ROOT.parent) as scratch:
            draft = Path(scratch, "root")
            _unpack_python(Path(scratch), draft)
            _install_packages(draft)
            draft.rename(ROOT)
    search_path = f"PYTHONPATH={Path(__file__).parents[1]}:{ROOT / 'site'}"
    return ["qemu-aarch64", "-L", str(ROOT), "-E", search_path, str(ROOT / "usr/bin/python3"), "-s"]


def _unpack_python(state: Path, root: Path) -> None:
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "--yes", *(f"-o{name}={value}" for name, value in settings.items())]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in (state / "archives").glob("*.deb"):
        _run("dpkg", "-x", package, root)
    if not (root / "lib").exists():  # Later releases keep everything under /usr.
        (root / "lib").symlink_to("usr/lib")


def _install_packages(root: Path) -> None:
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    _run(
        *(sys.executable, "-m", "pip", "install", "--target", root / "site", "--no-compile"),
        *("--only-binary=:all:", f"--python-version={version}"),
        *(f"--platform={platform}" for platform in _PLATFORMS),
        *(f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES),
    )


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"cannot set up Python for AArch64: {done.stderr[-500:]}")
