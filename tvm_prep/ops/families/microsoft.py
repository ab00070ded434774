"""The fused operators that ONNX Runtime's optimisers write."""

from tvm_prep.ops.families.products import attention_cost, product_cost
from tvm_prep.ops.families.windows import convolution_cost
from tvm_prep.ops.record import (
    MICROSOFT,
    Operator,
    define,
    light,
)

define(
    """
    BiasGelu EmbedLayerNormalization FastGelu Gelu QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization Trilu
    """,
    Operator(cost=light),
    MICROSOFT,
)
define("FusedGemm FusedMatMul TransposeMatMul", Operator(cost=product_cost), MICROSOFT)
define("FusedConv", Operator(cost=convolution_cost()), MICROSOFT)
define("Attention GroupQueryAttention MultiHeadAttention", Operator(cost=attention_cost), MICROSOFT)
