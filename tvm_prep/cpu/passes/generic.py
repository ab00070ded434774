"""The last resort: thread the loops that TVM itself wrote for an operator."""

import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_prep.cpu.emit.codegen import is_generated
from tvm_prep.cpu.tir_sizes import estimate, size_of

_PARALLEL_ITERATIONS = 100_000
_SPATIAL = 0  # the kind of a block axis that is not a reduction


def schedule_remaining(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, function in list(mod.functions_items()):
        if isinstance(function, tirx.PrimFunc) and isinstance(function.body, s_tir.SBlockRealize):
            mod[name] = function if is_generated(function) else _threaded(function)
    return mod


def _threaded(function: Any) -> Any:
    try:
        schedule = s_tir.Schedule(function, error_render_level="none")
        for block in schedule.get_child_blocks(schedule.get_sblock("root")):
            loops = schedule.get_loops(block)
            axes = schedule.get(block).iter_vars
            extents = [estimate(size_of(schedule.get(loop).extent)) for loop in loops]
            spatial = [*(axis.iter_type == _SPATIAL for axis in axes), False].index(False)
            if spatial and len(axes) == len(loops) and math.prod(extents) >= _PARALLEL_ITERATIONS:
                # Fusing costs a division an iteration, so stop once there are enough tasks.
                enough = (n for n in range(1, spatial) if math.prod(extents[:n]) >= 64)
                schedule.parallel(schedule.fuse(*loops[: next(enough, spatial)]))
    except (s_tir.ScheduleError, ValueError, RuntimeError):
        # TVM refuses where it cannot show that iterations are independent.
        return function
    return schedule.mod["main"].without_attr("global_symbol")
