"""The register-tiled inner product behind convolution and matrix multiplication.

A tile holds `rows` outputs by `vectors` vectors of columns in registers. Each step broadcasts one
input for each row and multiplies it with a row of a panel, which is the weights of those columns
packed in the order in which they are read.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_prep.cpu.kernels.builder import Kernel
from tvm_prep.cpu.kernels.products import (
    FLOAT32,
    Product,
    for_floats,
    for_levels,
    packed_data,
    packed_weights,
)
from tvm_prep.cpu.kernels.sliding import Tiling, Window, fit_tiling
from tvm_prep.cpu.kernels.task import KernelTask, Writer
from tvm_prep.cpu.layout import View, dense_view, merge_axes
from tvm_prep.cpu.target import Machine
from tvm_prep.cpu.tir_sizes import Expr, Size, as_expr, ceil_div, estimate, product

# What current x86 and Arm server cores have in common.
_FMAS_PER_CYCLE = _LOADS_PER_CYCLE = 2
_BROADCASTS_PER_CYCLE = 1.1
_FMA_LATENCY = 4
_L2_BYTES_PER_CYCLE = 20
_L1_BYTES, _L1_WAY_BYTES, _L1_WAYS_FOR_ROWS = 32 << 10, 4096, 6
# With a run-time row count each row takes an address register.
_MOST_SYMBOLIC_ROWS = 7
_MANY_ROWS = 32
_STREAMED_BYTES = 1 << 17


@dataclass(frozen=True)
class Panels:
    """Columns in panels of `vectors` vectors of `lanes` lanes."""

    columns: Size
    lanes: int
    vectors: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> Size:
        return ceil_div(self.columns, self.width)

    @property
    def overlaps(self) -> bool:
        """Whether a last, partial vector is moved back. If not, it repeats the last column."""
        return isinstance(self.columns, int) and self.columns >= self.lanes

    def column(self, panel: Expr, vector: Expr) -> Expr:
        """The first column of a vector."""
        start = (panel * self.vectors + vector) * self.lanes
        if not self.overlaps or estimate(self.columns) % self.width == 0:
            return start
        return tirx.min(start, as_expr(self.columns) - self.lanes)

    def table(self) -> np.ndarray:
        """The column in each lane of each panel."""
        columns = estimate(self.columns)
        starts = np.arange(estimate(self.count) * self.vectors) * self.lanes
        starts = np.minimum(starts, max(columns - self.lanes, 0))
        return np.minimum(starts[:, None] + np.arange(self.lanes), columns - 1).reshape(
            -1, self.width
        )


def contract(
    task: KernelTask,
    kernel: Kernel,
    writer: Writer,
    data: View,
    weights: View,
    windows: Sequence[Window],
) -> None:
    """output[g, rows, n] = sum of data[g, window(rows, taps), k] * weights[g, taps, k, n]

    `g` is any number of group axes. Each window has one axis of `rows` and one of `taps`.
    """
    groups, array = data.rank - len(windows) - 1, weights.numpy()
    if isinstance(macs := product([*writer.output.shape, *weights.shape[groups:-1]]), int):
        kernel.macs += macs
    levels = array is not None and data.dtype == "uint8"
    how = (
        for_levels(task.machine, np.asarray(array)) if levels else for_floats(task.machine, weights)
    )
    if how.element is not None:
        data, weights = packed_data(task, how, data), packed_weights(how, np.asarray(array))
    if all(window.size == 1 and not window.is_padded for window in windows):
        for axis, window in enumerate(windows, groups):
            data = data.slice(axis, -window.before, writer.output.shape[axis], window.step)
        data, *views = merge_axes([data, *writer.views], groups, data.rank - 1)
        writer, windows = writer.with_views(views), [Window()] * (data.rank - groups - 1)
        weights = weights.permute([*range(groups), -2, -1]).insert_axes(groups, len(windows))
    *outer, extent, columns = writer.output.shape
    depth = estimate(product(weights.shape[groups:-1]))
    row_bytes = 4 * estimate(data.strides[-2]) * windows[-1].step
    rows, panels = choose_tile(
        task.machine, extent, columns, depth, row_bytes, how, task.shares_weights
    )
    data, tiling = fit_tiling(task, data, Tiling(windows, data.shape[groups:-1], extent, rows), 0)
    packed = _pack(task, weights, groups, panels)

    # A block of panels stays in the cache while all the rows pass.
    fitting = max(1, task.machine.cache_bytes // 2 // max(1, 4 * depth * panels.width))
    block = 1
    if isinstance(panels.count, int):
        block = math.ceil(panels.count / math.ceil(panels.count / fitting))
    extents = [*outer[:groups], ceil_div(panels.count, block), *outer[groups:], tiling.count]
    work = (depth + writer.fused.cost) * rows * panels.vectors * block
    lookahead = _Lookahead(packed, block, extents[groups + 1 :], depth, array is not None)
    with kernel.grid(extents, work) as index:
        group, (first, *position, tile) = index[:groups], index[groups:]
        first = first * block
        with kernel.loop(_panels_from(first, block, panels), first) as panel:
            sums = kernel.registers(rows * panels.vectors, panels.lanes, 0, how.total)
            fetch = lookahead.start(kernel, [*group, first], [*position, tile], panel - first)
            for taps, reads in tiling.taps(kernel, position, tile):
                for k in _steps(kernel, data.shape[-1], how.unrolled):
                    fetch()
                    row_of_panel = [
                        kernel.let(
                            kernel.load(packed, [*group, panel, *taps, k, lane], panels.lanes)
                        )
                        for lane in range(0, panels.width, panels.lanes)
                    ]
                    for row, at in reads.items():
                        value = kernel.let(kernel.load(data, [*group, *at, k]))
                        for i, factor in enumerate(row_of_panel, row * panels.vectors):
                            sums[i] = how.add(kernel, sums[i], factor, value)
            # Through memory, so that the fused operators are a loop and not a copy a register.
            results = kernel.scratch(rows * panels.width, how.total)
            for i in range(rows * panels.vectors):
                results.write(i * panels.lanes, sums[i])
            start = kernel.let(tiling.start(tile))
            with kernel.loop(tiling.filled(start)) as row:
                for lane, column, lanes in _stored_vectors(kernel, panels, panel):
                    value = results.read(row * panels.width + lane, lanes)
                    writer.write(kernel, [*group, *position, start + row, column], lanes, value)


def choose_tile(
    machine: Machine,
    extent: Size,
    columns: Size,
    depth: int,
    row_bytes: int,
    how: Product = FLOAT32,
    shared: bool = False,
) -> tuple[int, Panels]:
    """The tile that takes the fewest cycles, of those that fit the registers."""
    lanes = machine.lanes
    while isinstance(columns, int) and lanes >= 2 * columns and lanes > 4 and not how.full_vectors:
        lanes //= 2
    height = extent if isinstance(extent, int) else 1000
    needed = math.ceil(estimate(columns) / lanes)
    # Rows whose distance is a multiple of the way size compete for one cache set.
    sets = _L1_WAY_BYTES // math.gcd(row_bytes, _L1_WAY_BYTES)

    def cycles(tile: tuple[int, int], height: int = height) -> float:
        rows, vectors = tile
        panel_bytes = 4 * lanes * vectors
        streamed = panel_bytes * depth * math.ceil(needed / vectors) > _L1_BYTES // 2
        step = max(
            rows * vectors / _FMAS_PER_CYCLE,
            (rows + vectors) / _LOADS_PER_CYCLE,
            rows / _BROADCASTS_PER_CYCLE,
            panel_bytes / _L2_BYTES_PER_CYCLE if streamed else 0,
            _FMA_LATENCY,
        ) + (0.25 + 0.05 * (rows + vectors))
        step *= 2 if rows > sets * _L1_WAYS_FOR_ROWS else 1
        tiles = math.ceil(height / rows) * math.ceil(needed / vectors)
        return tiles * (step * depth + 3 * rows * vectors + 30)

    # With many rows their number hardly matters. Leaving it out lets the shape variants of a model,
    # and layers with the same weights, share one packed form.
    typical = height if height < _MANY_ROWS and not shared else 5040
    most_rows = min(typical, 16 if isinstance(extent, int) else _MOST_SYMBOLIC_ROWS)
    tiles = [
        (rows, vectors)
        for vectors in range(1, min(needed, 8) + 1)
        for rows in range(1, most_rows + 1)
        if rows * vectors + vectors + 1 + how.spare_registers <= machine.registers
    ]
    _, vectors = min(tiles, key=lambda tile: cycles(tile, typical))
    rows, _ = min(
        (tile for tile in tiles if tile[1] == vectors and tile[0] <= max(height, 1)), key=cycles
    )
    return rows, Panels(columns, lanes, vectors)


class _Lookahead:
    """While the rows pass one block of panels, the next is fetched from memory at an even pace."""

    def __init__(
        self, packed: View, block: int, passes: Sequence[Size], depth: int, constant: bool
    ) -> None:
        self._packed, self._block, self._passes, self._depth = packed, block, passes, depth
        count, size = estimate(product(passes)), 4 * estimate(product(packed.shape))
        # With many passes the wait for the first hardly counts, and with one there is no time.
        streams = constant and size > _STREAMED_BYTES and 1 < count < 64
        self._pace = math.ceil(estimate(packed.shape[-1]) / count) if streams else 0

    def start(
        self, kernel: Kernel, block: Sequence[Expr], position: Sequence[Expr], panel: Expr
    ) -> Callable[[], None]:
        """Returns what to call at each step of one tile."""
        if not self._pace:
            return lambda: None
        packed, visit = self._packed, as_expr(0)
        for extent, at in zip(self._passes, position, strict=True):
            visit = visit * as_expr(extent) + at
        steps = (
            self._block * estimate(packed.shape[-1]) + (visit * self._block + panel) * self._pace
        )
        base = packed.address([*block, *[0] * (packed.rank - len(block))])
        ahead = kernel.variables(base + steps * self._depth)

        def fetch() -> None:
            kernel.prefetch(packed.storage, ahead[0])
            ahead[0] = ahead[0] + self._pace

        return fetch


def _steps(kernel: Kernel, count: Size, unrolled: int) -> Iterator[Expr]:
    if not isinstance(count, int) or count % unrolled:
        unrolled = 1
    with kernel.loop(count // unrolled if unrolled > 1 else count) as step:
        for within in range(unrolled):
            yield step * unrolled + within


def _panels_from(first: Expr, block: int, panels: Panels) -> Expr:
    if block == 1 or estimate(panels.count) % block == 0:
        return block
    return tirx.min(as_expr(block), as_expr(panels.count) - first)


def _stored_vectors(
    kernel: Kernel, panels: Panels, panel: Expr
) -> Iterator[tuple[Expr, Expr, int]]:
    """Loop over a row of a tile. Yields the place in the tile, the column, and a lane count."""
    if isinstance(panels.columns, int):
        with kernel.loop(panels.vectors) as vector:
            lanes = min(panels.lanes, panels.columns)
            yield vector * panels.lanes, panels.column(panel, vector), lanes
        return
    first = panel * panels.width
    left = kernel.let(tirx.min(as_expr(panels.width), as_expr(panels.columns) - first))
    with kernel.loop(left // panels.lanes) as vector:
        yield vector * panels.lanes, first + vector * panels.lanes, panels.lanes
    with kernel.loop(left % panels.lanes, left - left % panels.lanes) as lane:
        yield lane, first + lane, 1


def _pack(task: KernelTask, weights: View, groups: int, panels: Panels) -> View:
    """The weights as `[g, panel, taps, k, lane]`: now if they are constant, else at run time."""
    array = weights.numpy()
    if array is not None:
        packed = np.moveaxis(np.take(array, panels.table(), -1), -2, groups)
        return View.constant(np.ascontiguousarray(packed))
    shape = (*weights.shape[:groups], panels.count, *weights.shape[groups:-1], panels.width)
    kernel = Kernel("pack", dense_view(shape, weights.dtype, range(len(shape))))
    lanes = panels.lanes if panels.overlaps else 1
    with kernel.grid([*shape[:-1], panels.width // lanes], 4) as (*index, part):
        panel = index[groups]
        if panels.overlaps:
            column = panels.column(panel, part)
        else:
            column = tirx.min(panel * panels.width + part, as_expr(panels.columns) - 1)
        value = kernel.load(weights, [*index[:groups], *index[groups + 1 :], column], lanes)
        kernel.store(kernel.output, [*index, part * lanes], value, lanes)
    task.launch(kernel)
    return kernel.output
