"""The operators that can run in TVM, and the operands that they need before run time."""

from enum import Enum

import onnx_ir as ir

from tvm_prep.graph.guards import GUARD
from tvm_prep.graph.nodes import constant, dtype_of, operand, required
from tvm_prep.ops.sizes.facts import Sizes

# The importer's older converters have faults of their own, so older models are upgraded.
OLDEST_OPSET = 18
# Later opsets import too, but the importer knows nothing that they added.
NEWEST_KNOWN_OPSET = 23

# Those that TVM's importer converts, in the forms that `forms` lets through.
IMPORTED = frozenset(
    """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool
    BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil
    Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DepthToSpace Div Dropout Einsum Elu Equal Erf Exp
    Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid
    HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LpPool MatMul Max MaxPool MaxRoiPool
    MaxUnpool Mean Min Mish Mod Mul Neg NonZero Not Or Pad Pow RMSNormalization
    Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RoiAlign Round
    ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unique Unsqueeze Where Xor
    """.split()
)
# We convert these after the import: the first always, the second where a size is not a number.
_OURS = frozenset(
    """
    BitCast BitShift Compress CumProd Det GRU If LSTM Max Min NonMaxSuppression NonZero RNN RoiAlign
    SequenceConstruct Shape Size Unique
    """.split()
)
_OURS_WHEN_OPEN = frozenset(
    "ConstantOfShape Expand Flatten Gather Pad Range Reshape Slice Split Squeeze Tile TopK".split()
)
OPERATORS = (IMPORTED | _OURS) - {"SequenceConstruct"}

_SEQUENCE = "TVM has sequences only of a length and at positions that are known at compile time"

# Operators that the importer has a converter for, but must not be given.
REFUSED = {
    "Attention": "TVM takes it for Microsoft's operator of the same name",
    "MeanVarianceNormalization": "TVM leaves out its epsilon",
    "OneHot": "TVM loses the dtype of its values",
    "PRelu": "TVM does not broadcast its slope as the standard does",
    "Scatter": "it is deprecated",
    "Upsample": "it is deprecated",
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"),
        "only the forms that are rewritten are known to round as the standard does",
    ),
    **dict.fromkeys(
        ("Optional", "OptionalGetElement", "OptionalHasElement"), "TVM has no optional values"
    ),
    **dict.fromkeys(("ConcatFromSequence", "SplitToSequence", "SequenceAt"), _SEQUENCE),
    **{
        f"Sequence{verb}": _SEQUENCE for verb in ["Construct", "Empty", "Erase", "Insert", "Length"]
    },
}


class Need(Enum):
    """What TVM must know of an operand before the model runs."""

    CONSTANT = "its value"
    SIZES = "its value, or how that follows from the sizes of tensors"
    NOTHING = "nothing"


_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

_MEL_OPERANDS = "num_mel_bins dft_length sample_rate lower_edge_hertz upper_edge_hertz".split()

_CONSTANT, _SIZES, _NOTHING = Need

# By position: the operands that steer an operator, as opposed to the data that it works on.
STEERING: dict[str, dict[int, tuple[str, Need]]] = {
    "AffineGrid": {1: ("size", _CONSTANT)},
    "CenterCropPad": {1: ("shape", _CONSTANT)},
    "Col2Im": {1: ("image_shape", _CONSTANT), 2: ("block_shape", _CONSTANT)},
    "ConstantOfShape": {0: ("input", _NOTHING)},
    "DFT": {1: ("dft_length", _CONSTANT), 2: ("axis", _CONSTANT)},
    "Dropout": {1: ("ratio", _CONSTANT), 2: ("training_mode", _CONSTANT)},
    "Expand": {1: ("shape", _NOTHING)},
    "If": {0: ("cond", _NOTHING)},
    "Loop": {0: ("M", _CONSTANT), 1: ("cond", _CONSTANT)},
    "MaxUnpool": {2: ("output_shape", _CONSTANT)},
    "NonMaxSuppression": {
        2: ("max_output_boxes_per_class", _NOTHING),
        3: ("iou_threshold", _NOTHING),
        4: ("score_threshold", _NOTHING),
    },
    "MelWeightMatrix": {index: (role, _CONSTANT) for index, role in enumerate(_MEL_OPERANDS)},
    "OneHot": {1: ("depth", _CONSTANT)},
    "Pad": {1: ("pads", _SIZES), 2: ("constant_value", _NOTHING), 3: ("axes", _CONSTANT)},
    "Range": {0: ("start", _NOTHING), 1: ("limit", _NOTHING), 2: ("delta", _NOTHING)},
    "Reshape": {1: ("shape", _NOTHING)},
    "Resize": {1: ("roi", _CONSTANT), 2: ("scales", _CONSTANT), 3: ("sizes", _CONSTANT)},
    "STFT": {1: ("frame_step", _CONSTANT), 3: ("frame_length", _CONSTANT)},
    "SequenceAt": {1: ("position", _CONSTANT)},
    "SequenceErase": {1: ("position", _CONSTANT)},
    "SequenceInsert": {2: ("position", _CONSTANT)},
    "Slice": {
        1: ("starts", _NOTHING),
        2: ("ends", _NOTHING),
        3: ("axes", _CONSTANT),
        4: ("steps", _CONSTANT),
    },
    "Split": {1: ("split", _SIZES)},
    "SplitToSequence": {1: ("split", _CONSTANT)},
    "Squeeze": {1: ("axes", _CONSTANT)},
    "Tile": {1: ("repeats", _NOTHING)},
    "TopK": {1: ("K", _SIZES)},
    "Trilu": {1: ("k", _NOTHING)},
    "Unpack": {1: ("count", _CONSTANT)},
    "Unsqueeze": {1: ("axes", _CONSTANT)},
    "Upsample": {1: ("scales", _CONSTANT)},
    **{kind: {1: ("axis", _CONSTANT)} for kind in ("CumSum", "CumProd")},
    **{f"{kind}Window": {0: ("size", _CONSTANT)} for kind in ("Blackman", "Hamming", "Hann")},
    **{f"Reduce{kind}": {1: ("axes", _CONSTANT)} for kind in _REDUCTIONS},
}


def steering_operands(node: ir.Node) -> list[tuple[ir.Value, str, Need]]:
    """Those that are present and not constant."""
    return [
        (value, role.lower(), need)
        for index, (role, need) in ({} if node.domain else STEERING.get(node.op_type, {})).items()
        if (value := operand(node, index)) is not None and value.const_value is None
    ]


def steers(node: ir.Node, index: int) -> bool:
    return not node.domain and index in STEERING.get(node.op_type, {})


def has_bfloat16(node: ir.Node) -> bool:
    return any(v and v.dtype == ir.DataType.BFLOAT16 for v in (*node.inputs, *node.outputs))


def _has_corner_cases(node: ir.Node) -> bool:
    """Whether some data would make the importer's code trap, or lose an infinity."""
    if node.op_type not in ("Div", "Mod", "ReduceMax", "ReduceMin"):
        return False
    if (dtype := dtype_of(required(node, 0))) is None:
        return False
    if node.op_type.startswith("Reduce"):
        return dtype == "float64"  # float32 has a kernel of its own
    if dtype.kind == "f":
        return node.op_type == "Mod"
    divisors = constant(node.inputs[1])
    return divisors is None or bool((divisors <= 0).any())


def is_converted_by_us(node: ir.Node, sizes: Sizes) -> bool:
    if node.op_type in _OURS or GUARD in node.metadata_props or _has_corner_cases(node):
        return True
    return node.op_type in _OURS_WHEN_OPEN and (
        bool(steering_operands(node))
        or not all(map(sizes.is_static, (*node.inputs, *node.outputs)))
    )
