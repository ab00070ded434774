"""Compile a Relax module to object files that need no TVM: its kernels and its entry function."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tvm_prep.cpu.emit.bindings import Emitted
from tvm_prep.cpu.emit.codegen import compile_generated, is_generated
from tvm_prep.cpu.emit.entry import EntryFunction, write_entry
from tvm_prep.cpu.pipeline import optimize
from tvm_prep.cpu.target import Machine
from tvm_prep.native.toolchain import Toolchain
from tvm_prep.report.faults import own_work
from tvm_prep.report.trace import dump, timed


@dataclass(frozen=True)
class Built:
    entry: EntryFunction
    kernels: list[Any]
    """TVM's LLVM modules."""
    calls: Emitted

    def objects(self, toolchain: Toolchain) -> list[bytes]:
        with timed("generate machine code"), tempfile.TemporaryDirectory() as folder:
            # The entry only calls, so optimising it would gain nothing.
            objects, path = [toolchain.compile(self.entry.source, "-O0")], Path(folder, "code.o")
            for module in self.kernels:
                module.write_to_file(str(path))
                objects.append(path.read_bytes())
            return objects


def build(
    mod: tvm.IRModule, target: tvm.target.Target, machine: Machine | None, stage: str, outputs: int
) -> Built:
    """With no `machine`, every operator keeps TVM's own loops, which are only threaded.

    `stage` and `outputs` are as in `write_entry`.
    """
    calls: Emitted = []
    with target:
        mod = optimize(mod, machine, calls)
    with timed("emit"), own_work("write the entry function"):
        entry = write_entry(mod, stage, outputs)
    dump("entry.c", lambda: entry.source)
    functions = {
        symbol: mod[name].with_attr("global_symbol", symbol)
        for name, symbol in entry.kernels.items()
    }
    ours = {symbol: function for symbol, function in functions.items() if is_generated(function)}
    theirs = {symbol: function for symbol, function in functions.items() if symbol not in ours}
    kernels = []
    with timed("generate machine code"):
        if ours:
            kernels.append(compile_generated(tvm.IRModule(ours), target, trusted=True))
        if theirs:
            kernels.append(tirx.build(tvm.IRModule(theirs), target))
    return Built(entry, kernels, calls)
