"""`IOBinding`: inputs and outputs that are named once, and may lie in the caller's memory."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_prep.errors import InputError
from tvm_prep.runtime.feeds import quoted

if TYPE_CHECKING:
    from onnxruntime import OrtValue


class IOBinding:
    """It has the methods of ONNX Runtime's class of this name, for tensors on the CPU."""

    def __init__(self, session: object, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.session = session
        self._known = {"input": inputs, "output": outputs}
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, np.ndarray | None] = {}  # None where a run allocates it
        self._owners: dict[tuple[str, str], Any] = {}  # The OrtValue behind an array.
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[self._checked("input", name)] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_cpu_input(name, _array_at(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: "OrtValue") -> None:
        self.bind_cpu_input(name, _view_of(ortvalue))
        self._owners["input", name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        target = None
        if buffer_ptr is not None:
            if element_type is None or shape is None:
                raise ValueError("An output in your own memory needs `element_type` and `shape`.")
            target = _array_at(device_type, element_type, shape, buffer_ptr)
        self._targets[self._checked("output", name)] = target
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: "OrtValue") -> None:
        self._targets[self._checked("output", name)] = _view_of(ortvalue)
        self._owners["output", name] = ortvalue

    def get_outputs(self) -> list["OrtValue"]:
        """In the order in which they were bound."""
        return [
            self._owners.get(("output", name)) or to_ort_value(result)
            for name, result in self._bound_results().items()
        ]

    def get_outputs_as_ortvaluevector(self) -> list[Any]:
        return [value._get_c_value() for value in self.get_outputs()]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [np.array(result) for result in self._bound_results().values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._owners = {key: value for key, value in self._owners.items() if key[0] != "input"}

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()
        self._owners = {key: value for key, value in self._owners.items() if key[0] != "output"}

    def synchronize_inputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    def run_with(self, run: Callable[[list[str], Mapping[str, Any]], Sequence[Any]]) -> None:
        if not self._targets:
            raise InputError("No output is bound. Call `bind_output` for each that you want.")
        results = dict(zip(self._targets, run(list(self._targets), self._inputs), strict=True))
        targets = {name: target for name, target in self._targets.items() if target is not None}
        for name, target in targets.items():
            if (target.shape, target.dtype) != (results[name].shape, results[name].dtype):
                raise InputError(
                    f"Output {name!r} is {results[name].dtype} {list(results[name].shape)}, and "
                    f"the memory bound to it is {target.dtype} {list(target.shape)}. "
                    "Bind it again."
                )
        for name, target in targets.items():
            target[...] = results[name]
        self._results = results | targets

    def _bound_results(self) -> dict[str, Any]:
        found = {name: self._results.get(name, target) for name, target in self._targets.items()}
        if missing := [name for name, result in found.items() if result is None]:
            raise InputError(f"Output {quoted(missing)} has no value. Call `run_with_iobinding`.")
        return found

    def _checked(self, kind: str, name: str) -> str:
        if name not in self._known[kind]:
            raise InputError(
                f"Unknown {kind} {name!r}. The model's {kind}s are {quoted(self._known[kind])}."
            )
        self._owners.pop((kind, name), None)
        return name


def to_ort_value(array: np.ndarray) -> "OrtValue":
    from onnxruntime import OrtValue

    # In memory of its own: `numpy()` gives a view that would not keep `array` alive.
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    _view_of(value)[...] = array
    return value


def _view_of(value: "OrtValue") -> np.ndarray:
    """An array on the value's own memory, so that later writes to either show in both."""
    return _array_at(value.device_name(), value.element_type(), value.shape(), value.data_ptr())


def _array_at(device: str, element_type: Any, shape: Sequence[int], address: int) -> np.ndarray:
    _require_cpu(device)
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype = np.dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise InputError("Only numbers in memory that exists can be bound by their address.")
    memory = (ctypes.c_char * size).from_address(address) if size else None
    return np.ndarray(shape, dtype, memory)


def _require_cpu(device: str) -> None:
    if device != "cpu":
        raise InputError(f"A session runs on the CPU, so it cannot use memory on {device!r}.")
