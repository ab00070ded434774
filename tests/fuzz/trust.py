"""How far ONNX Runtime's answer at a value binds ours: exactly, within a bound, or not at all."""

import numpy as np


def _names(text):
    return set(text.split())


SUMS = _names("""ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare CumSum MatMul
    Gemm Conv ConvTranspose AveragePool GlobalAveragePool""")
NORMALISING = _names("Softmax LogSoftmax ReduceLogSumExp LayerNormalization BatchNormalization")
CURVES = _names("Exp Log Tanh Sigmoid Erf Softplus Softsign HardSigmoid Elu Gelu Sin Cos Pow")
INEXACT = SUMS | NORMALISING | CURVES | {"Resize"}
# ONNX Runtime computes these in float32, and rounds to float16 only where it has to.
ARITHMETIC = _names("Add Sub Mul Div Sqrt Reciprocal LeakyRelu PRelu Cast DequantizeLinear")
# A last bit in the operands of these can change the whole answer.
ABRUPT = _names("""Floor Ceil Round Sign Sqrt Reciprocal Log Div Mod Equal Less Greater LessOrEqual
    GreaterOrEqual ArgMax ArgMin Hardmax TopK NonZero Unique Cast QuantizeLinear IsInf IsNaN
    LayerNormalization""")


def may_read(proto, inputs):
    return proto.op_type not in ABRUPT or all(value.is_exact for value in inputs)


def is_invalid(proto, arrays):
    """Operands that the standard rules out, and on which ONNX Runtime crashes or carries on."""
    kind, first = proto.op_type, arrays[0]
    if kind in ("Div", "Mod") and first.dtype.kind != "f":
        overflows = np.isin(np.iinfo(first.dtype).min, first) and np.isin(-1, arrays[1])
        return bool(overflows or not arrays[1].all())
    if kind == "PRelu":
        pairs = zip(first.shape[::-1], arrays[1].shape[::-1], strict=False)
        return arrays[1].ndim > first.ndim or any(slope not in (1, size) for size, slope in pairs)
    if kind == "Concat":
        return len({tuple(np.delete(a.shape, proto.attribute[0].i)) for a in arrays}) > 1
    if kind in ("MaxPool", "AveragePool", "GlobalAveragePool", "Conv", "ConvTranspose", "Resize"):
        return min(first.shape[1:]) < (3 if kind in ("MaxPool", "AveragePool") else 1)
    return False


def _is_arbitrary(proto, arrays, result):
    """Whether the answer is undefined, or depends on the order of ONNX Runtime's own loops."""
    kind, first = proto.op_type, arrays[0]
    if first.dtype.kind != "f":
        # It sums and multiplies integers in float64, and saturates.
        return kind in SUMS - {"CumSum", "MatMul"} and _largest([first, result]) >= 2**30
    finite = all(np.isfinite(array).all() for array in arrays)
    if kind in INEXACT and _largest([*arrays, result]) > (200 if first.itemsize == 2 else 1e6):
        return True
    if kind == "Cast" and result.dtype.kind in "iu":
        limits = np.iinfo(result.dtype)
        return not ((first.astype(float) >= limits.min) & (first.astype(float) < limits.max)).all()
    if kind in ("Div", "Reciprocal"):
        return not arrays[-1].all()  # The sign of a zero is not kept by every operator.
    if kind in ("ReduceMax", "ReduceMin"):
        return np.isnan(first).any() and not np.isnan(first).all()
    if kind in NORMALISING | {"MaxPool", "Resize", "Unique", "Hardmax"}:
        return not finite
    return False


def _largest(arrays):
    return max(float(np.abs(a[np.isfinite(a)].astype(float)).max(initial=0)) for a in arrays)


def assess(proto, inputs, outputs, run, random):
    """Fill in `is_exact`, `shaken`, `slack` and `trusted` of a node's outputs."""
    kind = proto.op_type
    for place, value in enumerate(outputs):
        rounds = value.kind == "f" and (
            kind in INEXACT or (value.dtype == np.float16 and kind in ARITHMETIC)
        )
        value.is_exact = value.kind != "f" or not (rounds or any(not v.is_exact for v in inputs))
        value.shaken = list(value.arrays)
        for feed, array in enumerate(value.arrays):
            if array is None:
                continue
            operands = [v.arrays[feed] for v in inputs]
            value.trusted[feed] = all(v.trusted[feed] for v in inputs) and not _is_arbitrary(
                proto, operands, array
            )
            if value.is_exact:
                continue
            largest = _largest([array, *(a for a in operands if a.dtype.kind == "f")])
            if largest > np.finfo(value.dtype).max / 4:
                value.trusted[feed] = False  # Whether it overflows depends on the last bit.
                continue
            # ONNX Runtime computes some float64 functions to float32's precision.
            step = max(largest, 1) * (1e-3 if value.dtype == np.float16 else 1e-6)
            value.slack[feed] = max(step, *(v.slack[feed] for v in inputs))
            shaken = run([v.shaken[feed] for v in inputs])[place]
            noise = random.choice([-step, step], array.shape) * rounds
            value.shaken[feed] = np.asarray(shaken + noise, value.dtype)


def difference(value, feed, actual):
    """What is wrong with our array, if anything."""
    expected = value.arrays[feed]
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} instead of {expected.dtype}{expected.shape}"
    allowed = 0.0
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        if not value.is_exact:
            moved = _largest([np.asarray(value.shaken[feed].astype(float) - expected)])
            allowed = 8 * (moved + value.slack[feed])
            same |= np.abs(actual.astype(float) - expected) <= allowed
    if same.all():
        return None
    place = tuple(np.argwhere(~same)[0].tolist())
    return f"{actual[place]!s} instead of {expected[place]!s} at {place}, within {allowed:.2g}"
