"""The com.microsoft operators that ONNX Runtime's quantisers write."""

from typing import Any

import numpy as np
import onnx_ir as ir

from tvm_prep.ops.families.quantised import BLOCK_SIZES, blocks_fault, unpacked
from tvm_prep.rules.expansion import Call, Expansions
from tvm_prep.rules.quantised.blocks import BlockWeights
from tvm_prep.rules.quantised.levels import (
    along,
    centred,
    dequantised,
    dynamically_quantised,
    quantised,
    repeated,
    saturated,
)
from tvm_prep.rules.quantised.products import integer_matmul
from tvm_prep.rules.quantised.standard import requantised
from tvm_prep.rules.rule import Replacement, keeps_whole, report_of

EXPANSIONS = Expansions()
ROUNDED_DATA = (
    "MatMulNBits has accuracy_level=4, so its activations are rounded to 8 bits, "
    "as in ONNX Runtime."
)
_POOL_ATTRIBUTES = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"


def _scalars(call: Call, *parameters: ir.Value | None) -> list[Any]:
    return [along(call, parameter) for parameter in parameters]


def _real(call: Call, levels: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    return dequantised(call, levels, *_scalars(call, scale, zero))


def _levels(call: Call, real: ir.Value, scale: Any, zero: Any, like: ir.Value) -> ir.Value:
    scale, zero = _scalars(call, scale, zero)
    return quantised(call, real, scale, zero, like.dtype)


def _float_or_zero(call: Call, zero: ir.Value | None) -> ir.Value:
    return call.constant(np.float32(0)) if zero is None else call.cast(*_scalars(call, zero))


@EXPANSIONS.of("QLinearAdd")
def _add(call: Call) -> Replacement:
    """Unlike QuantizeLinear, this and QLinearMul add the zero point before they round."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.operands(8)
    op = call.op
    a_ratio, b_ratio = (op("Div", *_scalars(call, own, scale)) for own in (a_scale, b_scale))
    a_zero, b_zero, zero = (_float_or_zero(call, value) for value in (a_zero, b_zero, zero))
    offset = op("Sub", zero, op("Add", op("Mul", a_ratio, a_zero), op("Mul", b_ratio, b_zero)))
    second = op("Add", op("Mul", call.cast(b), b_ratio), offset)
    return saturated(call, op("Add", op("Mul", call.cast(a), a_ratio), second), None, a.dtype)


@EXPANSIONS.of("QLinearMul")
def _multiply(call: Call) -> Replacement:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.operands(8)
    op = call.op
    ratio = op("Div", op("Mul", *_scalars(call, a_scale, b_scale)), along(call, scale))
    factors = centred(call, a, along(call, a_zero)), centred(call, b, along(call, b_zero))
    steps = op("Add", op("Mul", op("Mul", *factors), ratio), _float_or_zero(call, zero))
    return saturated(call, steps, None, a.dtype)


@EXPANSIONS.of("QLinearSigmoid", "QLinearLeakyRelu", reads="alpha")
def _activation(call: Call) -> Replacement:
    x, x_scale, x_zero, scale, zero = call.operands(5)
    name = call.node.op_type.removeprefix("QLinear")
    real = call.op(name, _real(call, x, x_scale, x_zero), alpha=call.get("alpha"))
    return _levels(call, real, scale, zero, x)


@EXPANSIONS.of("QLinearSoftmax", reads="axis opset")
def _softmax(call: Call) -> Replacement:
    x, x_scale, _, scale, zero = call.operands(5)
    op, axis, real = call.op, call.get("axis", -1) % call.rank(x), _real(call, x, x_scale, None)
    if call.get("opset") < 13 and axis != call.rank(x) - 1:
        shares = op("Reshape", op("Softmax", op("Flatten", real, axis=axis)), op("Shape", x))
    else:
        shares = op("Softmax", real, axis=axis)
    # ONNX Runtime cuts the number of levels in 1.0 to a whole number.
    steps = op("Mul", shares, op("Floor", op("Div", 1.0, along(call, scale))))
    return saturated(call, steps, along(call, zero), x.dtype)


@EXPANSIONS.of("QLinearAveragePool", reads=f"{_POOL_ATTRIBUTES} channels_last")
def _average_pool(call: Call) -> Replacement:
    x, x_scale, x_zero, scale, zero = call.operands(5)
    # With both, ONNX Runtime counts the overhang too, which AveragePool does not.
    call.require(
        not (call.get("ceil_mode") and call.get("count_include_pad")),
        "it has both ceil_mode and count_include_pad",
    )
    real, last, rank = _real(call, x, x_scale, x_zero), call.get("channels_last"), call.rank(x)
    if last:
        real = call.op("Transpose", real, perm=[0, rank - 1, *range(1, rank - 1)])
    mean = call.op("AveragePool", real, **{key: call.get(key) for key in _POOL_ATTRIBUTES.split()})
    if last:
        mean = call.op("Transpose", mean, perm=[0, *range(2, rank), 1])
    steps = call.op("Add", call.op("Div", mean, along(call, scale)), _float_or_zero(call, zero))
    return saturated(call, steps, None, x.dtype)


@EXPANSIONS.of("QLinearGlobalAveragePool", reads="channels_last")
def _global_average_pool(call: Call) -> Replacement:
    x, *parameters = call.operands(5)
    x_scale, x_zero, scale, zero = _scalars(call, *parameters)
    first = 1 if call.get("channels_last") else 2
    axes = list(range(first, first + call.rank(x) - 2))
    count = call.constant(np.int64(1))
    for axis in axes:
        count = call.op("Mul", count, call.extent(x, axis))
    total = call.op("ReduceSum", centred(call, x, x_zero), axes)
    return requantised(call, total, x_scale, call.op("Mul", scale, call.cast(count)), zero)


@EXPANSIONS.of("QLinearConcat", reads="axis")
def _concat(call: Call) -> Replacement:
    scale, zero, *rest = call.operands(len(call.node.inputs))
    parts = [_real(call, *rest[start : start + 3]) for start in range(0, len(rest), 3)]
    return _levels(call, call.op("Concat", *parts, axis=call.get("axis")), scale, zero, rest[0])


@EXPANSIONS.of("QLinearWhere")
def _where(call: Call) -> Replacement:
    condition, *rest, scale, zero = call.operands(9)
    real = call.op("Where", condition, _real(call, *rest[:3]), _real(call, *rest[3:]))
    return _levels(call, real, scale, zero, rest[0])


@EXPANSIONS.of("QGemm", reads="alpha transA transB")
def _gemm(call: Call) -> Replacement:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = call.operands(9)
    a = call.op("Transpose", a) if call.get("transA") else a
    b = call.op("Transpose", b) if call.get("transB") else b
    total = call.plus(integer_matmul(call, a, a_zero, b, b_zero), bias)
    step = call.op("Mul", call.times(a_scale, call.get("alpha", 1.0)), b_scale)
    call.require(
        (scale is None) == (zero is None), "its output has only one of a scale and a zero point"
    )
    if scale is None:
        return call.op("Mul", call.cast(total), step)
    return requantised(call, total, step, *_scalars(call, scale, zero))


def real_product(call: Call, first: tuple[Any, ...], second: tuple[Any, ...]) -> ir.Value:
    """The product of two quantised matrices, each given as levels, scale and zero point."""
    (a, a_scale, a_zero), (b, b_scale, b_zero) = first, second
    total = call.cast(integer_matmul(call, a, a_zero, b, b_zero))
    return call.op("Mul", total, call.op("Mul", *_scalars(call, a_scale, b_scale)))


@EXPANSIONS.of("MatMulIntegerToFloat")
def _matmul_to_float(call: Call) -> Replacement:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = call.operands(7)
    return call.plus(real_product(call, (a, a_scale, a_zero), (b, b_scale, b_zero)), bias)


@EXPANSIONS.of("DynamicQuantizeMatMul")
def _dynamic_matmul(call: Call) -> Replacement:
    a, *weights, bias = call.operands(5)
    return call.plus(real_product(call, dynamically_quantised(call, a), tuple(weights)), bias)


@EXPANSIONS.of("MatMulNBits", reads="K N bits block_size accuracy_level", weight_prepacked=0)
def _matmul_n_bits(call: Call) -> Replacement:
    """`accuracy_level` only permits less precision than float32."""
    if keeps_whole(call.model) and call.get("accuracy_level") == 4 and call.get("bits", 4) < 8:
        report_of(call.model).note(ROUNDED_DATA)
    call.leave_to_its_kernel(blocks_fault)
    a, packed, scales, zeros, groups, bias = call.operands(6)
    depth, columns, bits = call.get("K"), call.get("N"), call.get("bits", 4)
    call.require(bits in (2, 4, 8), "its weights do not have 2, 4 or 8 bits")
    if keeps_whole(call.model) and not groups and call.get("block_size") in BLOCK_SIZES:
        operands = [call.known(v).size and v for v in (packed, scales, zeros) if v]
        call.require(all(operands), "it has no weights")
        attributes = {name: found.value for name, found in call.node.attributes.items()}
        shape = [*a.shape[:-1], columns] if call.rank(a) else []
        return call.plus(call.microsoft("MatMulNBits", [a, *operands], shape, **attributes), bias)
    blocks = call.known(groups)[:depth] if groups else np.arange(depth) // call.get("block_size")
    levels = unpacked(call.known(packed).reshape(columns, -1), bits)[:, :depth]
    zero: Any = 2 ** (bits - 1)
    if zeros is not None:
        zero = call.known(zeros).reshape(columns, -1)
        zero = (unpacked(zero, bits) if zero.dtype == np.uint8 else zero)[:, blocks]
    scale = call.known(scales).reshape(columns, -1)[:, blocks]
    weights = (levels.astype(np.float32) - zero) * scale
    return call.plus(call.op("MatMul", a, np.ascontiguousarray(weights.T)), bias)


@EXPANSIONS.of("GatherBlockQuantized", reads="bits block_size gather_axis quantize_axis")
def _gather_blocks(call: Call) -> Replacement:
    """The table stays at a byte for each entry, and only the rows that are read are scaled."""
    call.leave_to_its_kernel(blocks_fault)
    data, indices, scales, zeros = call.operands(4)
    table, bits, rank = call.known(data), call.get("bits", 4), call.rank(data)
    axis, blocked = call.get("gather_axis", 0) % rank, call.get("quantize_axis", 1) % rank
    block, shape = call.get("block_size", 128), call.known(scales).shape
    zero = None if zeros is None else call.known(zeros)
    if table.dtype == np.uint8:
        call.require(
            bits in (2, 4, 8) and blocked == rank - 1, "its table is packed in another way"
        )
        table = unpacked(table, bits)
        zero = np.full(shape, 2 ** (bits - 1)) if zero is None else unpacked(zero, bits)
        zero = zero[..., : shape[-1]]
    else:
        table = table.astype(np.int8)
    length = table.shape[blocked]
    is_plain = (rank, axis, blocked) == (2, 0, 1) and block in BLOCK_SIZES and length % block == 0
    if (
        keeps_whole(call.model)
        and is_plain
        and table.size
        and bits > 2
        and indices.shape is not None
    ):
        dtype = ir.DataType.UINT4 if (data.dtype, bits) == (ir.DataType.UINT8, 4) else data.dtype
        zero = np.zeros(shape) if zero is None else zero
        return BlockWeights(table, call.known(scales), zero, dtype, block).rows(call, indices)
    parameters = [scales, call.constant(np.zeros(shape) if zero is None else zero, like=scales)]
    if axis == blocked:
        parameters = [repeated(call, value, axis, block, length) for value in parameters]
    rows, *parameters = (
        call.op("Gather", value, indices, axis=axis) for value in (table, *parameters)
    )
    if axis != blocked:
        moved = blocked - rank if blocked > axis else blocked
        parameters = [repeated(call, value, moved, block, length) for value in parameters]
    return dequantised(call, rows, *parameters)
