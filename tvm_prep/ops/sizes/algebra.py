"""Whole numbers as polynomials in symbols.

What is not a polynomial, such as a minimum, gets a symbol of its own. So every expression has one
normal form, and sympy never has to solve anything.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import sympy

Dim: TypeAlias = Any  # an int, or a sympy expression
Shape = tuple[Dim, ...]

# Exporters write this, or anything larger, for "to the end". No axis is as long.
LONGEST_AXIS = 2**31 - 1


@dataclass(frozen=True)
class Definition:
    """How a symbol follows from `operands`.

    `choose` is the second if the first is negative, else the third. `read` is the element of a
    tensor at an index. `size` is its operand, worked out by a kernel and not negative.
    """

    kind: Literal["floordiv", "min", "max", "choose", "read", "size"]
    operands: tuple[Any, ...]


def plain(value: Dim) -> Dim:
    if isinstance(value, sympy.Expr):
        return int(value) if value.is_Integer else _whole(sympy.expand(value))
    return int(value)


def _whole(value: Any) -> Dim:
    return int(value) if value.is_Integer else value


def product(dims: Iterable[Dim]) -> Dim:
    return plain(math.prod(dims))


def is_static(dims: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def symbols_of(value: Dim) -> list[Any]:
    return sorted(getattr(value, "free_symbols", ()), key=str)


class Algebra:
    def __init__(self) -> None:
        self.definitions: dict[Any, Definition] = {}
        self._derived: dict[Any, Any] = {}
        self._bounds: dict[Any, tuple[float, float]] = {}
        self._floors: dict[Any, int] = {}

    def named(self, name: str) -> Dim:
        """The size of that name."""
        symbol = sympy.Symbol(name)
        self._bounds.setdefault(symbol, (0, LONGEST_AXIS))
        return symbol

    def fresh(self) -> Dim:
        """A size that equals no other."""
        return self._symbol(0, LONGEST_AXIS)

    def read(self, tensor: Any, index: int) -> Dim:
        return self._derive(Definition("read", (tensor, index)), -math.inf, math.inf)

    def size(self, value: Dim, scope: Any) -> Dim:
        """`value` as an extent. `scope` is the graph that needs it, and so computes it."""
        value = plain(value)
        if not self._needs_kernel(value):
            return value
        return self._derive(Definition("size", (value,)), 0, LONGEST_AXIS, scope)

    def reads(self, value: Dim) -> Iterator[Any]:
        """The tensors whose contents `value` takes, other than through an extent."""
        for symbol in symbols_of(value):
            definition = self.definitions.get(symbol)
            if definition is None or definition.kind == "size":
                continue
            if definition.kind == "read":
                yield definition.operands[0]
            else:
                for operand in definition.operands:
                    yield from self.reads(operand)

    def is_extent(self, value: Dim) -> None:
        """Note that a tensor has this extent, which therefore is not negative."""
        if not isinstance(value, int):
            offset, rest = value.as_coeff_Add()
            self._floors[rest] = max(-int(offset), self._floors.get(rest, -int(offset)))

    def bounds(self, value: Dim) -> tuple[float, float]:
        value = plain(value)
        if isinstance(value, int):
            return value, value
        offset, rest = value.as_coeff_Add()
        low = high = 0.0
        for term, coefficient in rest.as_coefficients_dict().items():
            ends: list[float] = [int(coefficient)]
            for symbol, power in term.as_powers_dict().items():
                for _ in range(power):
                    ends = [a * b if a and b else 0 for a in ends for b in self._bounds[symbol]]
                    ends = [min(ends), max(ends)]
            low, high = low + ends[0], high + ends[-1]
        low = max(low, self._floors.get(rest, -math.inf))
        high = min(high, -self._floors.get(-rest, -math.inf))
        return low + int(offset), high + int(offset)

    def choose(self, test: Dim, if_negative: Dim, otherwise: Dim) -> Dim:
        operands = plain(test), plain(if_negative), plain(otherwise)
        low, high = self.bounds(test)
        if high < 0 or operands[1] == operands[2]:
            return operands[1]
        if low >= 0:
            return operands[2]
        lows, highs = zip(*map(self.bounds, operands[1:]), strict=True)
        return self._derive(Definition("choose", operands), min(lows), max(highs))

    def if_equal(self, a: Dim, b: Dim, then: Dim, otherwise: Dim) -> Dim:
        return self.choose(a - b, otherwise, self.choose(b - a, otherwise, then))

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return self._extreme("min", a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return self._extreme("max", a, b)

    def floordiv(self, a: Dim, b: Dim) -> Dim:
        """For a divisor that is not negative. Dividing by 0 divides by 1."""
        a, b = plain(a), plain(b)
        if not isinstance(b, int):
            exact = plain(sympy.cancel(a / b))
            if isinstance(exact, int) or sympy.fraction(sympy.together(exact))[1] == 1:
                return exact
            low, high = self.bounds(a)
            return self._derive(Definition("floordiv", (a, b)), min(low, 0), max(high, 0))
        if isinstance(a, int) or b <= 1:
            return a // max(b, 1) if isinstance(a, int) else a
        terms = a.as_coefficients_dict().items()
        whole = sum(term * (coefficient // b) for term, coefficient in terms)
        rest = plain(a - whole * b)
        if isinstance(rest, int):
            return plain(whole)
        low, high = (end // b if math.isfinite(end) else end for end in self.bounds(rest))
        return plain(whole + self._derive(Definition("floordiv", (rest, b)), low, high))

    def ceildiv(self, a: Dim, b: Dim) -> Dim:
        return self.floordiv(a + b - 1, b)

    def _needs_kernel(self, value: Dim) -> bool:
        """TVM's shapes cannot read a tensor, and choices within choices would swamp it."""
        definitions = filter(None, map(self.definitions.get, symbols_of(value)))
        return any(
            found.kind in ("read", "choose") or any(map(self._needs_kernel, found.operands))
            for found in definitions
            if found.kind != "size"
        )

    def _extreme(self, kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
        a, b = sorted((plain(a), plain(b)), key=str)
        low, high = self.bounds(a - b)
        if high <= 0 or low >= 0:
            return a if (high <= 0) == (kind == "min") else b
        for outer, inner in ((a, b), (b, a)):
            known = self.definitions.get(outer)
            if known is not None and known.kind == kind and inner in known.operands:
                return outer
        pick = min if kind == "min" else max
        low, high = map(pick, self.bounds(a), self.bounds(b))
        return self._derive(Definition(kind, (a, b)), low, high)

    def _derive(self, definition: Definition, low: float, high: float, scope: Any = None) -> Dim:
        if (definition, id(scope)) not in self._derived:
            symbol = self._derived[definition, id(scope)] = self._symbol(low, high)
            self.definitions[symbol] = definition
        return self._derived[definition, id(scope)]

    def _symbol(self, low: float, high: float) -> Dim:
        number = len(self._bounds)
        while (symbol := sympy.Symbol(f"size_{number}")) in self._bounds:
            number += 1
        self._bounds[symbol] = low, high
        return symbol
