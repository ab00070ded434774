"""Whether this machine can run code that was compiled for a target."""

import ctypes
import functools
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# LLVM's feature lists also hold tuning hints and system instructions, which hypervisors often hide.
# These tables have the extensions that LLVM can emit for arithmetic.

# LLVM's name -> the flag in /proc/cpuinfo
_X86_FLAGS = {
    **{
        name: name
        for name in (
            *("ssse3", "sse4a", "popcnt", "movbe", "cx16", "adx", "bmi2", "tbm", "xop", "fma4"),
            *("avx", "avx2", "fma", "f16c", "gfni", "vpclmulqdq"),
            *("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"),
            *("avx512vbmi", "avx512ifma"),
        )
    },
    **{
        f"avx512{name}": f"avx512_{name}"
        for name in ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq")
    },
    **{f"amx-{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "sahf": "lahf_lm",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "pclmul": "pclmulqdq",
    "avxvnni": "avx_vnni",
}

# LLVM's name -> (entry of the auxiliary vector, bit). Unlike /proc/cpuinfo, emulators set these.
_HWCAP, _HWCAP2 = 16, 26
_ARM_BITS = {
    "neon": (_HWCAP, 1),
    "lse": (_HWCAP, 8),
    "fullfp16": (_HWCAP, 10),
    "rdm": (_HWCAP, 12),
    "complxnum": (_HWCAP, 14),
    "rcpc": (_HWCAP, 15),
    "sha3": (_HWCAP, 17),
    "dotprod": (_HWCAP, 20),
    "sve": (_HWCAP, 22),
    "fp16fml": (_HWCAP, 23),
    "sve2": (_HWCAP2, 1),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
    "fptoint": (_HWCAP2, 8),
    "sme": (_HWCAP2, 23),
    "cssc": (_HWCAP2, 34),
}


def architecture() -> str:
    return platform.machine().lower().replace("arm64", "aarch64")


def why_not_runnable(target: Mapping[str, Any]) -> str | None:
    """The reason why code for `target` would crash here, or None if it runs."""
    if sys.platform != "linux":
        return "compiled models run on Linux only"
    if target["arch"] != architecture():
        return f"the code is for {target['arch']}, and this machine is {architecture()}"
    if missing := sorted(_lacking().intersection(target["features"])):
        return f"the code is for {target['cpu']}, and this CPU lacks {', '.join(missing)}"
    return None


@functools.cache
def _lacking() -> frozenset[str]:
    if architecture() == "aarch64":
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        return frozenset(
            name for name, (entry, bit) in _ARM_BITS.items() if not read(entry) >> bit & 1
        )
    if architecture() == "x86_64":
        with Path("/proc/cpuinfo").open() as lines:
            flags = next((line.split() for line in lines if line.startswith("flags")), [])
        return frozenset(name for name, flag in _X86_FLAGS.items() if flag not in flags)
    return frozenset()
