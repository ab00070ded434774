"""Compile a Relax module so that its weights stay outside the code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_prep.cpu.emit.bindings import Emitted
from tvm_prep.cpu.pipeline import optimize, to_virtual_machine
from tvm_prep.cpu.target import Machine
from tvm_prep.report.trace import timed
from tvm_prep.runtime.tensors import array_view


@dataclass(frozen=True)
class Built:
    """The executable's `main` takes the model's inputs, then `weights`."""

    executable: Any
    weights: list[np.ndarray]
    calls: Emitted


def build(mod: tvm.IRModule, target: tvm.target.Target, machine: Machine | None) -> Built:
    """With no `machine`, every operator keeps TVM's own loops, which are only threaded."""
    calls: Emitted = []
    with target:
        mod = optimize(mod, machine, calls)
    builder, name = relax.BlockBuilder(mod), mod.get_global_var("main")
    main, constants = _with_constants_as_parameters(mod[name], builder)
    builder.update_func(name, main)
    mod = relax.transform.DeadCodeElimination()(builder.get())
    with timed("generate machine code"):
        executable = tvm.compile(
            mod, target, relax_pipeline=to_virtual_machine(target, trusted=True)
        )
    return Built(executable, [array_view(constant.value) for constant in constants], calls)


@relax.expr_functor.mutator
class _ConstantLifter(relax.PyExprMutator):
    def __init__(self, callees: dict[Any, tuple[Any, list[Any]]]) -> None:
        super().__init__()
        self.parameters: dict[Any, relax.Var] = {}
        self._callees = callees

    def visit_generic_const_(self, constant: Any) -> Any:
        # Scalars can be operands that TVM needs to see, such as a fill value.
        if not isinstance(constant.ty, relax.TensorType) or constant.ty.ndim == 0:
            return constant
        name = f"weight_{len(self.parameters)}"
        return self.parameters.setdefault(constant, relax.Var(name, constant.ty))

    def visit_call_(self, call: Any) -> Any:
        if call.op not in self._callees:
            return self.visit_expr_post_order(call)
        callee, constants = self._callees[call.op]
        return callee(*map(self.visit_expr, [*call.args, *constants]))


def _with_constants_as_parameters(function: Any, builder: Any) -> tuple[Any, list[Any]]:
    """The function, and the constants that a caller must add: its callees' too."""
    mod, callees = builder.get(), {}
    for name in relax.analysis.all_global_vars(function):
        if isinstance(mod[name], relax.Function):
            callee, constants = _with_constants_as_parameters(mod[name], builder)
            callees[name] = builder.add_func(callee, name.name_hint), constants
    lifter = _ConstantLifter(callees)
    old = lifter.visit_expr(function)
    parameters = [*old.params, *lifter.parameters.values()]
    new = relax.Function(parameters, old.body, old.ret_ty, old.is_pure, old.attrs)
    # TVM checks the types of the first `num_input` arguments only, which saves time on each call.
    return new.with_attr("num_input", len(old.params)), list(lifter.parameters)
