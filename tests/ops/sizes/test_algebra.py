"""Sizes against plain integers: each expression is built twice, from symbols and from numbers."""

import operator

import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import tirx

from tvm_prep.cpu.expressions import rebuild
from tvm_prep.cpu.tir_sizes import as_expr, size_of
from tvm_prep.ops.sizes.algebra import Algebra
from tvm_prep.ops.sizes.size import (
    ARITHMETIC,
    Bounds,
    NotStaticError,
    ceil_div,
    evaluated,
    exact_quotient,
    multiple_of,
    static,
    typical,
)

SEEDED = settings(max_examples=400, derandomize=True, deadline=None, database=None)
BOUNDS = {"a": Bounds(), "b": Bounds(1, 9, 5), "c": Bounds(4, 64, 8, multiple=4)}
VALUES = st.fixed_dictionaries(
    {"a": st.integers(0, 40), "b": st.integers(1, 9), "c": st.integers(1, 16).map(lambda n: 4 * n)}
)
# Each on sizes, with the algebra first, and on integers.
OPERATIONS = {
    "+": (lambda _, a, b: a + b, operator.add),
    "-": (lambda _, a, b: a - b, operator.sub),
    "*": (lambda _, a, b: a * b, operator.mul),
    "//": (lambda _, a, b: a // b, operator.floordiv),
    "%": (lambda _, a, b: a % b, operator.mod),
    "ceil": (lambda _, a, b: ceil_div(a, b), lambda a, b: -(-a // b)),
    "div": (Algebra.floordiv, operator.floordiv),
    "min": (Algebra.minimum, min),
    "max": (Algebra.maximum, max),
    "choose": (Algebra.choose, lambda test, a, b: a if test < 0 else b),
    "equal": (Algebra.if_equal, lambda a, b, then, otherwise: then if a == b else otherwise),
}
POSITIVE = st.sampled_from(["b", "c", ("+", "a", 1), ("*", "b", "c"), 3])
TREES = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9),
    lambda tree: st.one_of(
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), tree, tree),
        st.tuples(st.sampled_from(["//", "%", "ceil"]), tree, st.integers(1, 8)),
        st.tuples(st.just("div"), tree, POSITIVE),
        st.tuples(st.just("choose"), tree, tree, tree),
        st.tuples(st.just("equal"), tree, tree, tree, tree),
    ),
    max_leaves=8,
)


def as_size(tree, algebra):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][0](algebra, *(as_size(part, algebra) for part in tree[1:]))
    return algebra.given(tree, BOUNDS[tree]) if isinstance(tree, str) else tree


def as_number(tree, values):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][1](*(as_number(part, values) for part in tree[1:]))
    return values.get(tree, tree)


def value_of(size, values):
    def symbol(found):
        if found.kind == "given":
            return values[found.name]
        return ARITHMETIC[found.kind](*(value_of(part, values) for part in found.operands))

    return evaluated(size, symbol)


@SEEDED
@given(TREES, VALUES)
def test_value_bounds_and_multiple(tree, values):
    algebra = Algebra()
    size, number = as_size(tree, algebra), as_number(tree, values)
    assert value_of(size, values) == number
    low, high = algebra.bounds(size)
    assert low <= number <= high
    assert number % (multiple_of(size) or 1) == 0
    assert typical(size) == as_number(tree, {name: b.typical for name, b in BOUNDS.items()})


@SEEDED
@given(TREES, TREES, VALUES)
def test_a_noted_extent_tightens_the_bounds_soundly(extent, tree, values):
    algebra = Algebra()
    if as_number(extent, values) >= 0:
        algebra.note_extent(as_size(extent, algebra))
        assert algebra.bounds(as_size(extent, algebra))[0] >= 0
    size = as_size(("max", ("-", extent, 1), tree), algebra)
    assert value_of(size, values) == max(as_number(extent, values) - 1, as_number(tree, values))


@SEEDED
@given(TREES, TREES, TREES)
def test_equal_polynomials_have_one_form(a, b, c):
    algebra = Algebra()
    a, b, c = (as_size(tree, algebra) for tree in (a, b, c))
    assert a * (b + c) == c * a + b * a
    assert hash((a + b) - c) == hash(a - (c - b))
    assert a - a == 0
    if b != 0:
        assert exact_quotient(a * b, b) == a
    assert (quotient := exact_quotient(a, b)) is None or quotient * b == a


@settings(SEEDED, max_examples=150)
@given(TREES, VALUES)
def test_the_way_to_tir_and_back(tree, values):
    variables = {name: tirx.Var(name, "int64") for name in BOUNDS}
    expr = as_expr(as_size(tree, Algebra()), lambda symbol: variables[symbol.name])
    for form in (expr, as_expr(size_of(expr, BOUNDS))):
        numbers = rebuild(form, lambda variable: as_expr(values[variable.name]))
        assert tvm.sym.Analyzer().simplify(numbers).value == as_number(tree, values)


def test_a_size_is_never_taken_for_its_typical_value():
    size = Algebra().given("n", Bounds(typical=7)) * 2
    assert typical(size) == 14
    with pytest.raises(NotStaticError, match="2\\*n"):
        static(size)
    with pytest.raises(TypeError):
        range(size)
