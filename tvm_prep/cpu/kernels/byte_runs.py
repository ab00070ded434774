"""Summing products of bytes in int16 for several steps, where the weights prove that they fit.

Without VNNI, widening each step's products takes as long as multiplying. A run starts from -128
times its weights, so it sums (x - 128) * w, which stays within 128 times their magnitudes. A run
whose weights are too large for that is flagged, and widens at every step.
"""

from dataclasses import dataclass

import numpy as np

from tvm_prep.cpu.layout import View

# Steps in a run, each with the share of flagged runs up to which it beats the next.
_LENGTHS = {8: 0.05, 4: 0.25}
_COLUMNS_IN_A_PANEL = 16
SHIFT = 128


@dataclass(frozen=True)
class ByteRuns:
    length: int
    starts: View
    """`[..., run, lane]`, as words of two int16."""
    steps: View
    """`[..., run]`: the length, or 0 where a run is flagged."""


def _by_run(words: np.ndarray, length: int) -> np.ndarray:
    """`[..., step, lane]` as `[..., run, step, lane, half, byte]`."""
    *outer, steps, lanes = words.shape
    return (
        np.ascontiguousarray(words)
        .view(np.int8)
        .reshape(*outer, steps // length, length, lanes, 2, 2)
    )


def _totals(runs: np.ndarray) -> np.ndarray:
    """For each half of each lane, the sum over a run."""
    return runs[..., 0].sum(axis=-3, dtype=np.int16) + runs[..., 1].sum(axis=-3, dtype=np.int16)


def _too_large(runs: np.ndarray) -> np.ndarray:
    magnitudes = _totals(np.abs(runs).view(np.uint8))
    return magnitudes.max(axis=(-2, -1)) > np.iinfo(np.int16).max // SHIFT


def run_length(words: np.ndarray) -> int:
    """The longest run that pays for weights `[..., step, column]`, or 0 for none."""
    sample = words[..., :_COLUMNS_IN_A_PANEL]
    for length, most in _LENGTHS.items():
        if words.shape[-2] % length == 0 and _too_large(_by_run(sample, length)).mean() <= most:
            return length
    return 0


def plan_runs(packed: np.ndarray, length: int) -> tuple[ByteRuns, np.ndarray]:
    """For panels `[..., step, lane]`. It also gives `[..., lane]`: what the starts take away."""
    runs = _by_run(packed, length)
    flags = _too_large(runs)
    taken = np.where(flags[..., None, None], 0, _totals(runs)).astype(np.int32) * SHIFT
    starts = (-taken).astype(np.int16).view(np.int32)[..., 0]
    found = ByteRuns(
        length, View.constant(starts), View.constant(np.where(flags, 0, length).astype(np.uint8))
    )
    return found, taken.sum(axis=(-3, -1), dtype=np.int32)
