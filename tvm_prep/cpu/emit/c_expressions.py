"""The integer expressions of Relax shapes, as C."""

from collections.abc import Callable

from tvm import tirx

from tvm_prep.cpu.expressions import call_name, operands, substitute
from tvm_prep.cpu.tir_sizes import Expr

_FORMS = {
    tirx.Add: "({} + {})",
    tirx.Sub: "({} - {})",
    tirx.Mul: "({} * {})",
    tirx.Div: "tp_div({}, {})",
    tirx.Mod: "tp_mod({}, {})",
    tirx.FloorDiv: "tp_floordiv({}, {})",
    tirx.FloorMod: "tp_floormod({}, {})",
    tirx.Min: "tp_min({}, {})",
    tirx.Max: "tp_max({}, {})",
    tirx.EQ: "({} == {})",
    tirx.NE: "({} != {})",
    tirx.LT: "({} < {})",
    tirx.LE: "({} <= {})",
    tirx.GT: "({} > {})",
    tirx.GE: "({} >= {})",
    tirx.And: "({} && {})",
    tirx.Or: "({} || {})",
    tirx.Not: "(!{})",
    tirx.Select: "({} ? {} : {})",
    tirx.Cast: "(int64_t){}",
}


def c_integer(expr: Expr, variable: Callable[[Expr], str]) -> str:
    """An expression of type int64_t, or a condition. `variable` gives the text of each."""
    if isinstance(expr, tirx.IntImm):
        return f"{expr.value}L" if expr.value > -(2**63) else "INT64_MIN"
    if isinstance(expr, tirx.Var):
        return variable(expr)
    if isinstance(expr, tirx.Let):
        return c_integer(substitute(expr.body, {expr.var: expr.value}), variable)
    form = _FORMS.get(tirx.Select if call_name(expr) == "if_then_else" else type(expr))
    if form is None:
        raise TypeError(f"the size {expr} is not integer arithmetic")
    return form.format(*(c_integer(operand, variable) for operand in operands(expr)))
