"""Open a saved bundle."""

import os
from pathlib import Path

from tvm_prep.errors import BundleError
from tvm_prep.runtime import storage
from tvm_prep.runtime.cpu_features import why_not_runnable
from tvm_prep.runtime.libraries import tvm_version
from tvm_prep.runtime.manifest import Manifest, damaged
from tvm_prep.runtime.model import CompiledModel
from tvm_prep.runtime.threads import thread_count


def load(path: str | os.PathLike[str], threads: int | None = None) -> CompiledModel:
    """Load the bundle at `path`. It is native code: load only bundles that you trust.

    `threads` is how many threads a call uses; by default, every core the process may run on.
    """
    folder, threads = Path(path), thread_count(threads)
    with storage.reading(folder) as contents:
        try:
            _check_compatible(contents.manifest, folder)
            return CompiledModel(contents, threads, folder)
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(str(folder), f"its manifest contradicts itself ({error!r})") from None


def _check_compatible(manifest: Manifest, folder: Path) -> None:
    if obstacle := why_not_runnable(manifest.target):
        raise BundleError(
            f"{folder} cannot run here: {obstacle}. "
            "Compile the model on this machine, or with a `target` that matches it."
        )
    built, installed = manifest.versions["tvm"], tvm_version()
    # TVM's bytecode and built-in functions change between minor releases.
    if built.split(".")[:2] != installed.split(".")[:2]:
        raise BundleError(
            f"{folder} was built with TVM {built}, and TVM {installed} is installed. "
            f"Install apache-tvm=={built}, or compile the model again."
        )
