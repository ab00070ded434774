"""Where the time of one run goes, kernel by kernel, on one thread."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tvm_prep.cpu.build import build
from tvm_prep.cpu.emit.calling import call_kernel
from tvm_prep.cpu.expressions import widen
from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.vector_math import real
from tvm_prep.cpu.layout import dense_view
from tvm_prep.cpu.target import Machine, resolve_target
from tvm_prep.runtime.model import CompiledModel
from tvm_prep.runtime.tvm_stage import TvmStage

_RUNS = 9


@dataclass(frozen=True)
class KernelTime:
    """All calls of one kernel in a run. A host stage counts as one kernel."""

    kernel: str
    nodes: list[str]
    calls: int
    milliseconds: float
    share_of_peak: float | None
    """Of the core's float32 rate, for products of fixed size. Integer kernels can pass 1."""


def profile(model: CompiledModel, feeds: dict[str, Any]) -> list[KernelTime]:
    """The slowest first. `model` is left with a hook in it, and should have one thread."""
    execution, _ = model._execution(feeds)
    hooks = [_Hook(stage) for stage in execution.stages if isinstance(stage, TvmStage)]
    stage_seconds = [model.time_stages(feeds) for _ in range(_RUNS)]
    peak, rows = peak_macs_per_second(), []
    for hook in hooks:
        # The cheapest built-in does next to nothing, so its time is that of the hook.
        overhead = min(map(statistics.median, hook.seconds.values()), default=0.0)
        for name, seconds in hook.seconds.items():
            if name.startswith(("vm.builtin.", "main", "then_branch", "else_branch")):
                continue
            calls, each = len(seconds) // _RUNS, max(statistics.median(seconds) - overhead, 1e-8)
            known = hook.stage.record.kernels.get(name, {})
            share = known["macs"] / each / peak if known.get("macs") else None
            rows.append(KernelTime(name, known.get("nodes", []), calls, 1000 * each * calls, share))
    for stage, seconds_taken in zip(
        model.report.stages, zip(*stage_seconds, strict=True), strict=False
    ):
        if stage.engine == "host":
            rows.append(
                KernelTime(
                    "host stage", [stage.reason], 1, 1000 * statistics.median(seconds_taken), None
                )
            )
    return sorted(rows, key=lambda row: -row.milliseconds)


class _Hook:
    def __init__(self, stage: TvmStage) -> None:
        self.stage = stage
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._started: list[float] = []
        stage.set_hook(self._around)

    def _around(self, _function: Any, name: str, before: bool, *_: Any) -> None:
        if before:
            self._started.append(time.perf_counter())
        else:
            ended = time.perf_counter()
            self.seconds[str(name)].append(ended - self._started.pop())


def peak_macs_per_second() -> float:
    """What one core of this machine does when nothing but multiply-adds holds it up."""
    target, steps = resolve_target("native"), 200_000
    machine = Machine.of(target)
    count = machine.registers - 4
    kernel = Kernel("peak", dense_view([count, machine.lanes], "float32", [0, 1]))
    sums = kernel.variables(*(widen(real(i), machine.lanes) for i in range(count)))
    with kernel.loop(steps):
        for i in range(count):
            sums[i] = sums[i] * real(0.99999) + real(1)
    for i in range(count):
        kernel.store(kernel.output, [i, 0], sums[i], machine.lanes)
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        builder.emit_func_output(call_kernel(kernel, builder))
    run = relax.VirtualMachine(build(builder.get(), target, machine).executable, tvm.cpu())["main"]
    times = []
    for _ in range(50):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return steps * count * machine.lanes / min(times)
