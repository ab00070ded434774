"""Run one compiled stage on TVM's virtual machine."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm_prep.errors import BundleError, InputError, PrepError
from tvm_prep.runtime.callbacks import callbacks_registered
from tvm_prep.runtime.contents import Contents
from tvm_prep.runtime.libraries import open_code
from tvm_prep.runtime.manifest import StageEntry
from tvm_prep.runtime.tensors import to_result, to_tensor
from tvm_prep.runtime.threads import call_on_threads

_CPU, _FIRST_DEVICE, _PLAIN_ALLOCATOR, _POOLED_ALLOCATOR = 1, 0, 1, 2


class TvmStage:
    """Safe to call from several threads: they share code and weights, and each has its own VM."""

    def __init__(
        self, stage: StageEntry, contents: Contents, threads: int, folder: Path | None
    ) -> None:
        self._threads = threads
        self.record = stage
        self._library = open_code(contents.files[stage.file], folder and folder / stage.file)
        self._weights = [to_tensor(contents.tensor(index)) for index in stage.weights]
        self._local = threading.local()
        self._main()

    def run(self, values: dict[str, Any]) -> None:
        """Read the stage's inputs from `values`, and add its outputs."""
        main = self._main()
        inputs = [to_tensor(values[name]) for name in self.record.inputs]
        try:
            result = to_result(call_on_threads(self._threads, main, *inputs, *self._weights))
            outputs = result if len(self.record.outputs) > 1 else [result]
            values.update(zip(self.record.outputs, outputs, strict=True))
        except IndexError as error:
            raise InputError(
                f"An index is out of range: {_cause(error)}. "
                "Check the inputs that hold indices, such as token ids."
            ) from None
        except ValueError as error:
            raise InputError(
                f"{_cause(error)}. Check that the original model accepts this input."
            ) from None
        except Exception as error:  # The FFI picks the Python type from the C++ message.
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                raise InputError(
                    "This input asks for a tensor that does not fit in memory. "
                    "Check the inputs that hold sizes."
                ) from None
            raise PrepError(
                f"The compiled code failed: {_cause(error)}. "
                "Check that the original model accepts this input."
            ) from error

    def set_hook(self, hook: Callable[..., None]) -> None:
        """Have this thread's VM call `hook(function, name, before, ...)` around each kernel."""
        self._main()
        self._local.vm["set_instrument"](hook)

    def _main(self) -> Callable[..., Any]:
        if not hasattr(self._local, "main"):
            # The pool keeps a block of each size that it has ever seen.
            allocator = _PLAIN_ALLOCATOR if self.record.varies else _POOLED_ALLOCATOR
            try:
                vm = self._library["vm_load_executable"]()
                with callbacks_registered():
                    vm["vm_initialization"](_CPU, _FIRST_DEVICE, allocator)
                self._local.vm, self._local.main = vm, vm["main"]
            except Exception as error:
                raise BundleError(
                    f"TVM's runtime cannot start the compiled code: {_cause(error)}. "
                    "Compile the model again with this installation."
                ) from None
        return self._local.main


def _cause(error: Exception) -> str:
    return str(error).strip().rstrip(".") or type(error).__name__
