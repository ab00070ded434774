"""Calling a generated kernel from Relax."""

from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_prep.cpu.emit.codegen import as_generated
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.layout import Shape, Storage
from tvm_prep.cpu.tir_sizes import as_expr


def call_kernel(kernel: Kernel, builder: Any) -> Any:
    """Add the kernel to the builder's module, unless an equal one is there, and return its call."""
    function, inputs, symbols = kernel.finish()
    name = builder.add_func(as_generated(function), kernel.name)
    output = kernel.output.storage
    result = relax.TensorType(shape_expr(output.shape), output.dtype)
    return relax.call_tir(name, relax.Tuple([*map(relax_operand, inputs), *symbols]), result)


def shape_expr(shape: Shape) -> Any:
    return relax.ShapeExpr([as_expr(extent) for extent in shape])


def relax_constant(array: np.ndarray) -> Any:
    return relax.const(tvm.runtime.tensor(np.array(array, order="C", copy=None)))


def relax_operand(storage: Storage) -> Any:
    if storage.expr is None and storage.array is not None:
        storage.expr = relax_constant(storage.array)
    return storage.expr
