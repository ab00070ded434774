"""`tvm_ffi`, imported without its optional `ml_dtypes`, which takes longer than loading a model."""

import sys
import threading
from typing import Any

__all__ = ["tvm_ffi"]


class _Refusal:
    """An import hook. Unlike an entry in `sys.modules`, it leaves other threads alone."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "ml_dtypes" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)


# New lists, since another thread may be going through the old one.
sys.meta_path = [_refusal := _Refusal(), *sys.meta_path]
try:
    import tvm_ffi
finally:
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _refusal]


# Ctrl-C in a Python callback would otherwise come out of TVM as an empty RuntimeError.
tvm_ffi.register_error(KeyboardInterrupt)
