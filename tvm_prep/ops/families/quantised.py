"""Operators on integer levels, of the standard and of ONNX Runtime."""

from dataclasses import replace

from tvm_prep.ops.families.products import attention_cost, matmul_shape, product_cost
from tvm_prep.ops.families.recurrent import recurrence_cost
from tvm_prep.ops.families.windows import convolution_cost
from tvm_prep.ops.record import (
    MICROSOFT,
    Need,
    Operator,
    Trait,
    define,
    light,
)

_QUANTISED = Operator(cost=light, traits=Trait.QUANTISED)
_REWRITTEN = replace(
    _QUANTISED, refusal="only the forms that are rewritten are known to round as the standard does"
)

define("QuantizeLinear", replace(_REWRITTEN, rounding_scale=1))
define("DequantizeLinear DynamicQuantizeLinear", _REWRITTEN)
define("MatMulInteger", replace(_REWRITTEN, cost=product_cost, shape=matmul_shape))
define("QLinearMatMul", replace(_QUANTISED, cost=product_cost))
define("ConvInteger", replace(_QUANTISED, cost=convolution_cost()))
define("QLinearConv", replace(_QUANTISED, cost=convolution_cost(weights=3)))
define("DequantizePacked Pack", _QUANTISED)
define("Unpack", replace(_QUANTISED, steering={1: ("count", Need.CONSTANT)}))

define("QuantizeLinear", replace(_QUANTISED, rounding_scale=1), MICROSOFT)
define("QLinearAdd QLinearMul", replace(_QUANTISED, rounding_scale=6), MICROSOFT)
define("QLinearAveragePool QLinearSigmoid", replace(_QUANTISED, rounding_scale=3), MICROSOFT)
define(
    """
    DequantizeLinear GatherBlockQuantized QEmbedLayerNormalization QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearSoftmax QLinearWhere
    """,
    _QUANTISED,
    MICROSOFT,
)
define(
    "DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits QGemm",
    replace(_QUANTISED, cost=product_cost),
    MICROSOFT,
)
define("QLinearConv", replace(_QUANTISED, cost=convolution_cost(weights=3)), MICROSOFT)
define("QAttention", replace(_QUANTISED, cost=attention_cost), MICROSOFT)
define("DynamicQuantizeLSTM", replace(_QUANTISED, cost=recurrence_cost), MICROSOFT)
