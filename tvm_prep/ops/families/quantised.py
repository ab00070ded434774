"""Operators on integer levels, of the standard and of ONNX Runtime."""

from dataclasses import replace

from tvm_prep.ops.families.products import attention_cost, matmul_shape, product_cost
from tvm_prep.ops.families.recurrent import recurrence_cost
from tvm_prep.ops.families.windows import convolution_cost
from tvm_prep.ops.record import (
    MICROSOFT,
    Need,
    Operator,
    define,
    light,
)

_REWRITTEN = Operator(
    cost=light, refusal="only the forms that are rewritten are known to round as the standard does"
)

define("QuantizeLinear", replace(_REWRITTEN, rounding_scale=1))
define("DequantizeLinear DynamicQuantizeLinear", _REWRITTEN)
define("MatMulInteger", replace(_REWRITTEN, cost=product_cost, shape=matmul_shape))
define("QLinearMatMul", Operator(cost=product_cost))
define("ConvInteger", Operator(cost=convolution_cost()))
define("QLinearConv", Operator(cost=convolution_cost(weights=3)))
define("DequantizePacked Pack", Operator(cost=light))
define("Unpack", Operator(cost=light, steering={1: ("count", Need.CONSTANT)}))

define("QuantizeLinear", Operator(cost=light, rounding_scale=1), MICROSOFT)
define("QLinearAdd QLinearMul", Operator(cost=light, rounding_scale=6), MICROSOFT)
define("QLinearAveragePool QLinearSigmoid", Operator(cost=light, rounding_scale=3), MICROSOFT)
define(
    """
    DequantizeLinear GatherBlockQuantized QEmbedLayerNormalization QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearSoftmax QLinearWhere
    """,
    Operator(cost=light),
    MICROSOFT,
)
define(
    "DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits QGemm",
    Operator(cost=product_cost),
    MICROSOFT,
)
define("QLinearConv", Operator(cost=convolution_cost(weights=3)), MICROSOFT)
define("QAttention", Operator(cost=attention_cost), MICROSOFT)
define("DynamicQuantizeLSTM", Operator(cost=recurrence_cost), MICROSOFT)
