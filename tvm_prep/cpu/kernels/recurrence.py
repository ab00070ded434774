"""The loop over time of RNN, GRU and LSTM. What does not depend on the state is done before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_prep.cpu.expressions import select
from tvm_prep.cpu.kernels.builder import Kernel, overlapped
from tvm_prep.cpu.kernels.vector_math import exp, maximum, minimum, real, sigmoid, tanh
from tvm_prep.cpu.layout import View, dense_view
from tvm_prep.cpu.tir_sizes import Expr, as_expr, estimate

Activation = Callable[[Kernel, Expr], Expr]
_WIDEST_VECTOR = 16
HIDDEN, CELL = 0, 1

# Each takes the kernel, x, alpha and beta, and comes with the defaults of those that it uses.
ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda _, x: maximum(x, real(0)), ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda _, x, a, b: x * a + b, (1, 0)),
    "leakyrelu": (lambda _, x, a: select(x < real(0), x * a, x), (0.01,)),
    "thresholdedrelu": (lambda _, x, a: select(x > a, x, real(0)), (1,)),
    "scaledtanh": (lambda k, x, a, b: tanh(k, k.let(x * b)) * a, (1, 1)),
    "hardsigmoid": (lambda _, x, a, b: minimum(maximum(x * a + b, real(0)), real(1)), (0.2, 0.5)),
    "elu": (lambda k, x, a: select(x < real(0), (exp(k, x) - real(1)) * a, x), (1,)),
    "softsign": (lambda _, x: x / (tirx.abs(x) + real(1)), ()),
    "softplus": (lambda k, x: maximum(x, real(0)) + tirx.log(exp(k, -tirx.abs(x)) + real(1)), ()),
}


def panel_columns(hidden: int) -> np.ndarray:
    """The hidden units in each lane of each panel. The last panel overlaps the one before."""
    lanes = min(_WIDEST_VECTOR, 1 << (hidden.bit_length() - 1))
    return np.minimum(np.arange(0, hidden, lanes), hidden - lanes)[:, None] + np.arange(lanes)


@dataclass(frozen=True)
class Recurrence:
    """One direction of one layer."""

    kind: str
    gates: View  # [time, batch, gate, hidden]: the input's share, with the biases
    weights: View  # [panel, hidden, gate, lane]
    initial: View  # [slot, batch, hidden]
    lengths: View  # [batch]
    extra: View | None  # [n, hidden]: an LSTM's peepholes, or the bias inside a GRU's reset
    activations: Sequence[Activation]
    backwards: bool
    clip: float | None
    variant: bool  # `input_forget` or `linear_before_reset`


def recur(layer: Recurrence) -> Kernel:
    """`[1 + time, slot, batch, hidden]`: the state before the first step, and after each."""
    steps, batch, _, hidden = layer.gates.shape
    shape = [steps + 1, 2, batch, hidden]
    kernel = Kernel(layer.kind.lower(), dense_view(shape, "float32", range(4)))
    with kernel.grid(shape[1:]) as index:
        kernel.store(kernel.output, [0, *index], kernel.load(layer.initial, index))
    with kernel.loop(batch) as row:
        length = kernel.let(kernel.load(layer.lengths, [row]).astype("int64"))
        inside = tirx.And(length >= 0, length <= as_expr(steps))
        kernel.require(inside, "A sequence length exceeds the input's, or is negative", ValueError)
    with kernel.loop(steps) as done:
        time = kernel.let(as_expr(steps) - 1 - done if layer.backwards else done)
        {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}[layer.kind](_Step(kernel, layer, done, time))
    return kernel


class _Step:
    """Reads and writes one vector of hidden units of one sequence, as `units` moves along."""

    def __init__(self, kernel: Kernel, layer: Recurrence, done: Expr, time: Expr) -> None:
        self.kernel, self.layer, self._done, self._time = kernel, layer, done, time
        self._lanes = estimate(layer.weights.shape[-1])

    def units(self) -> Iterator[None]:
        _, batch, _, hidden = self.layer.gates.shape
        with self.kernel.grid([self.layer.weights.shape[0], batch]) as (self._panel, self._row):
            self._unit = self.kernel.let(overlapped(self._panel, self._lanes, estimate(hidden)))
            yield

    def given(self, gate: int) -> Expr:
        index = [self._time, self._row, gate, self._unit]
        return self.kernel.load(self.layer.gates, index, self._lanes)

    def extra(self, number: int) -> Expr:
        if self.layer.extra is None:
            return real(0)
        return self.kernel.load(self.layer.extra, [number, self._unit], self._lanes)

    def old(self, slot: int) -> Expr:
        index = [self._done, slot, self._row, self._unit]
        return self.kernel.let(self.kernel.load(self.kernel.output, index, self._lanes))

    def products(self, gates: Sequence[int], slot: int = HIDDEN, ahead: int = 0) -> list[Expr]:
        kernel = self.kernel
        sums = kernel.registers(len(gates), self._lanes, 0)
        with kernel.loop(self.layer.weights.shape[1]) as k:
            state = kernel.let(kernel.load(kernel.output, [self._done + ahead, slot, self._row, k]))
            for i, gate in enumerate(gates):
                weight = kernel.load(self.layer.weights, [self._panel, k, gate, 0], self._lanes)
                sums[i] = weight * state + sums[i]
        return [sums[i] for i in range(len(gates))]

    def activate(self, number: int, value: Expr, clipped: bool = True) -> Expr:
        value, limit = self.kernel.let(value), self.layer.clip
        if clipped and limit is not None:
            value = self.kernel.let(minimum(maximum(value, real(-limit)), real(limit)))
        return self.kernel.let(self.layer.activations[number](self.kernel, value))

    def keep(self, slot: int, value: Expr) -> None:
        """Beyond its own length a sequence keeps its state."""
        running = self._time < self.kernel.load(self.layer.lengths, [self._row]).astype("int64")
        index = [self._done + 1, slot, self._row, self._unit]
        self.kernel.store(
            self.kernel.output, index, select(running, value, self.old(slot)), self._lanes
        )


def _rnn(step: _Step) -> None:
    for _ in step.units():
        step.keep(HIDDEN, step.activate(0, step.given(0) + step.products([0])[0]))


def _gru(step: _Step) -> None:
    for _ in () if step.layer.variant else step.units():
        # Every unit of the next product reads all of these. The unused cell slot holds them.
        reset = step.activate(0, step.given(1) + step.products([1])[0])
        step.keep(CELL, reset * step.old(HIDDEN))
    for _ in step.units():
        if step.layer.variant:
            update, reset, candidate = step.products([0, 1, 2])
            candidate = step.activate(0, step.given(1) + reset) * (candidate + step.extra(0))
        else:
            (update,), (candidate,) = step.products([0]), step.products([2], CELL, ahead=1)
        update = step.activate(0, step.given(0) + update)
        candidate = step.activate(1, step.given(2) + candidate)
        step.keep(HIDDEN, (real(1) - update) * candidate + update * step.old(HIDDEN))


def _lstm(step: _Step) -> None:
    for _ in step.units():
        admit, emit, forget, candidate = (
            step.given(gate) + product for gate, product in enumerate(step.products(range(4)))
        )
        cell = step.old(CELL)
        admit = step.activate(0, admit + step.extra(0) * cell)
        if step.layer.variant:
            forget = real(1) - admit
        else:
            forget = step.activate(0, forget + step.extra(2) * cell)
        cell = step.kernel.let(forget * cell + admit * step.activate(1, candidate))
        emit = step.activate(0, emit + step.extra(1) * cell)
        step.keep(HIDDEN, emit * step.activate(2, cell, clipped=False))
        step.keep(CELL, cell)
