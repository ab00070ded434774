"""The operators that TVM implements in Python, for a process that has not imported it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi

from tvm_prep.runtime.tvm_tensors import to_array, to_tensor

_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _shape_to_tensor(shape: Any) -> Any:
    return to_tensor(to_array(shape))


def _nonzero(tensor: Any) -> Any:
    return to_tensor(np.stack(np.atleast_1d(to_array(tensor)).nonzero()))


def _unique(
    tensor: Any, ascending: int, index: int, inverse: int, counts: int, axis: int | None = None
) -> Any:
    values, first, positions, times = np.unique(to_array(tensor), True, True, True, axis)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    results = [np.take(values, order, axis)]
    if index:
        results.append(first[order])
    if inverse:
        results.append(np.argsort(order)[positions.ravel()])
    if counts:
        results.append(times[order])
    tensors = tuple(to_tensor(result) for result in results)
    return tensors if len(tensors) > 1 else tensors[0]


def _assert(condition: Any, message: str, *operands: Any) -> None:
    if not to_array(condition):
        raise AssertionError(str(message).format(*map(to_array, operands)))


_CALLBACKS: dict[str, Callable[..., Any]] = {
    "relax.run.shape_to_tensor": _shape_to_tensor,
    "relax.run.nonzero": _nonzero,
    "relax.run.unique": _unique,
    "relax.run.assert_op": _assert,
}


@contextmanager
def callbacks_registered() -> Iterator[None]:
    """Lend the callbacks while a VM starts, which is when it looks them up and keeps them.

    They cannot stay registered: a later `import tvm` fails if it finds their names taken.
    """
    with _lock:
        missing = [name for name in _CALLBACKS if tvm_ffi.get_global_func(name, True) is None]
        for name in missing:
            tvm_ffi.register_global_func(name, _CALLBACKS[name])
        try:
            yield
        finally:
            for name in missing:
                tvm_ffi.remove_global_func(name)
