"""The back end in order: legalise, read, fuse, plan, emit, then lower for TVM's runtime."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from tvm_prep.cpu.emit.bindings import Emitted, emit_plan
from tvm_prep.cpu.emit.codegen import with_kernels_built
from tvm_prep.cpu.emit.generic import schedule_remaining
from tvm_prep.cpu.passes.composites import tag_of
from tvm_prep.cpu.passes.fusion import fuse, groups_text
from tvm_prep.cpu.passes.legalizing import legalize
from tvm_prep.cpu.passes.mending import with_empty_axes_mended
from tvm_prep.cpu.passes.patterns.attention import fuse_attention
from tvm_prep.cpu.passes.patterns.matching import rewrite
from tvm_prep.cpu.passes.patterns.small import spread_row_sum, tie_embedding, widen_in_window
from tvm_prep.cpu.passes.planning import make_plan
from tvm_prep.cpu.passes.readers import READERS
from tvm_prep.cpu.passes.reading import Reader
from tvm_prep.cpu.target import Machine, names_cpu, read_target
from tvm_prep.options import parse_options
from tvm_prep.report.faults import own_work
from tvm_prep.report.trace import dump, timed


def cpu_pipeline(
    target: Any, *, precision: str = "float32", winograd: bool = True
) -> tvm.transform.Pass:
    """A `relax_pipeline` for `tvm.compile`. Give both the same target.

    `precision` is as in `compile`. `winograd=False` keeps every convolution direct.
    """
    resolved = read_target(target)
    bfloat16 = parse_options(precision=precision).precision == "bfloat16"
    machine = replace(Machine.of(resolved), bfloat16=bfloat16, winograd=winograd)
    if not names_cpu(resolved):
        warnings.warn(
            "The target names no CPU, so the code will use no modern vector instructions. "
            'Give both tvm.compile and cpu_pipeline tvm.target.Target({"kind": "llvm", "mcpu": '
            "tvm.target.codegen.llvm_get_system_cpu()}).",
            stacklevel=2,
        )

    @tvm.transform.module_pass(opt_level=0, name="tvm_prep.cpu_pipeline")
    def pipeline(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        with resolved:
            return _to_virtual_machine(resolved)(optimize(mod, machine))

    return pipeline


def optimize(
    mod: tvm.IRModule, machine: Machine | None, emitted: Emitted | None = None
) -> tvm.IRModule:
    """Replace the operators of a module by kernels for a machine, or else by TVM's own loops.

    Each kernel that is generated is added to `emitted`.
    """
    with timed("legalise"):
        mod = tvm.transform.Sequential(
            [
                relax.backend.DispatchSampling(),
                relax.backend.DispatchSortScan(),
                legalize(kept=READERS),
                relax.transform.ConvertToDataflow(min_size=1),
                relax.transform.DeadCodeElimination(),
            ]
        )(with_empty_axes_mended(mod))
    dump("legalised.py", mod.script)
    builder = relax.BlockBuilder(mod)

    def lower(block: Any) -> list[Any]:
        assert machine is not None
        with timed("read and fuse"), own_work("read the Relax code"):
            graph = Reader(mod).read(block)
            for pattern in (fuse_attention, spread_row_sum, widen_in_window, tie_embedding):
                rewrite(graph, pattern)
            fused = fuse(graph)
        dump("fused.txt", lambda: groups_text(graph, fused))
        with timed("plan"), own_work("plan the kernels"):
            plan = make_plan(graph, fused, machine)
        dump("plan.txt", plan.__str__)
        with timed("emit"), own_work("write the kernels"):
            bindings, calls = emit_plan(plan, builder)
        if emitted is not None:
            emitted.extend(calls)
        return bindings

    for name, function in mod.functions_items():
        if machine and isinstance(function, relax.Function) and not tag_of(function):
            body = _lowered(function.body, lower)
            lowered = relax.Function(
                function.params, body, function.ret_ty, function.is_pure, function.attrs
            )
            builder.update_func(name, lowered)
    with timed("emit"):
        mod = relax.transform.Normalize()(builder.get())
        # A reshape needs no copy.
        mod = legalize(kept=["relax.reshape"])(mod)
        mod = schedule_remaining(relax.transform.DeadCodeElimination()(mod))
    dump("kernels.py", mod.script)
    return mod


def _to_virtual_machine(target: tvm.target.Target) -> tvm.transform.Pass:
    """The steps that follow `optimize`: plan the memory, and lower to what the VM runs."""
    return tvm.transform.Sequential(
        [
            relax.transform.ToNonDataflow(),
            relax.transform.RemovePurityChecking(),
            relax.transform.CallTIRRewrite(),
            relax.transform.StaticPlanBlockMemory(),
            relax.transform.LowerAllocTensor(),
            relax.transform.KillAfterLastUse(),
            relax.transform.LowerRuntimeBuiltin(),
            relax.transform.ComputePrimValue(),
            relax.transform.VMShapeLower(),
            relax.transform.AttachGlobalSymbol(),
            tvm.transform.module_pass(
                lambda mod, _: with_kernels_built(mod, target), opt_level=0, name="BuildKernels"
            ),
        ]
    )


def _lowered(sequence: Any, lower: Callable[[Any], list[Any]]) -> Any:
    blocks = []
    for block in sequence.blocks:
        if isinstance(block, relax.DataflowBlock):
            blocks.append(relax.DataflowBlock(lower(block)))
            continue
        bindings = []
        for binding in block.bindings:
            if isinstance(choice := binding.value, relax.If):
                branches = (choice.true_branch, choice.false_branch)
                choice = relax.If(choice.cond, *(_lowered(b, lower) for b in branches))
                binding = relax.VarBinding(binding.var, choice)
            bindings.append(binding)
        blocks.append(relax.BindingBlock(bindings))
    return relax.SeqExpr(blocks, sequence.body)
