"""Compile a Relax module to object files that need no TVM: its kernels and its entry function."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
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
from tvm_prep.runtime.threads import thread_count

# The same on every machine, so that a build does not depend on the number of cores.
_KERNELS_IN_A_SHARD = 4


@dataclass(frozen=True)
class Built:
    entry: EntryFunction
    shards: list[Callable[[], Any]]
    """Each compiles some of the kernels to one of TVM's LLVM modules."""
    calls: Emitted

    def objects(self, toolchain: Toolchain) -> list[bytes]:
        """LLVM runs on every core, since TVM gives up the GIL."""
        pool = ThreadPoolExecutor(thread_count(None))
        try:
            with timed("generate machine code"):
                # The entry only calls, so optimising it would gain nothing.
                entry = pool.submit(toolchain.compile, self.entry.source, "-O0")
                kernels = pool.map(_machine_code, self.shards)
                return [entry.result(), *kernels]
        finally:
            pool.shutdown(cancel_futures=True)


def _machine_code(shard: Callable[[], Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        shard().write_to_file(str(path := Path(folder, "code.o")))
        return path.read_bytes()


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
    names, shards = list(ours), list[Callable[[], Any]]()
    for start in range(0, len(names), _KERNELS_IN_A_SHARD):
        part = tvm.IRModule({name: ours[name] for name in names[start:][:_KERNELS_IN_A_SHARD]})
        shards.append(partial(compile_generated, part, target, trusted=True))
    if theirs:
        shards.append(partial(tirx.build, tvm.IRModule(theirs), target))
    return Built(entry, shards, calls)
