"""Drawn shapes, dtypes, opsets and attributes for each family of rules, against the reference.

TVM_PREP_EXAMPLES sets how many examples each family gets.
"""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import tvm_prep
from tests.support import run_tvm
from tvm_prep.graph.evaluation import HostError, HostModel

FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int32", "int64", "int8", "uint8", "int16", "uint32", "uint64"]
FAMILIES = []


def family(function):
    FAMILIES.append(function)
    return function


class Draw:
    """In `node`, arrays become inputs of the model, and lists and numpy scalars constants."""

    def __init__(self, random):
        self.random = random
        self._data = np.random.default_rng(random.getrandbits(32))

    def one(self, *choices):
        return self.random.choice(choices)

    def int(self, low, high):
        return self.random.randint(low, high)

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def shape(self, fewest=1, most=4):
        return self.ints(self.int(fewest, most), 1, 5)

    def axis(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def array(self, shape, dtype="float32", low=None, high=20):
        kind = np.dtype(dtype).kind
        if kind == "f":
            return np.array(self._data.standard_normal(shape), dtype)
        low = (-20 if kind == "i" else 0) if low is None else low
        return np.array(self._data.integers(low, 2 if kind == "b" else high, shape), dtype)

    def node(self, op_type, *operands, opsets=(13, 18, 22), outputs=1, **attributes):
        names = ["" if value is None else f"i{place}" for place, value in enumerate(operands)]
        pairs = [(name, value) for name, value in zip(names, operands, strict=True) if name]
        feeds = {name: value for name, value in pairs if isinstance(value, np.ndarray)}
        results = [f"o{place}" for place in range(outputs)]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(op_type, names, results, **attributes)],
            "drawn",
            [
                onnx.helper.make_tensor_value_info(
                    name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in results],
            [onnx.numpy_helper.from_array(np.array(v), k) for k, v in pairs if k not in feeds],
        )
        imports = [onnx.helper.make_opsetid("", self.one(*opsets))]
        model = onnx.helper.make_model_gen_version(graph, opset_imports=imports)
        return onnx.shape_inference.infer_shapes(model, check_type=True), feeds

    def window(self, rank):
        kernel = self.ints(rank, 1, 3)
        found = {"kernel_shape": kernel, "strides": self.ints(rank, 1, 3)}
        if self.int(0, 2):
            pads = [self.int(0, size - 1) for size in kernel * 2]
            return found | {"pads": pads, "dilations": self.ints(rank, 1, 2)}
        return found | {"auto_pad": self.one("SAME_UPPER", "SAME_LOWER", "VALID")}


@family
def pooling(d):
    kind, rank = d.one("MaxPool", "AveragePool", "LpPool"), d.int(1, 3)
    x, window = d.array([2, 2, *d.ints(rank, 5, 8)], d.one("float32", "float16")), d.window(rank)
    window["ceil_mode"] = d.int(0, "pads" in window)
    if kind == "MaxPool":
        outputs = d.int(1, 1 + ("pads" in window or max(window["strides"]) < 3))
        return d.node(kind, x, outputs=outputs, storage_order=d.int(0, 1), **window)
    extra = {"p": d.int(1, 3)} if kind == "LpPool" else {"count_include_pad": d.int(0, 1)}
    return d.node(kind, x, opsets=(19, 22), **window, **extra)


@family
def convolution(d):
    kind, rank, group = d.one("Conv", "ConvTranspose"), d.int(1, 3), d.int(1, 2)
    dtype, window = d.one(*FLOATS), d.window(rank)
    x = d.array([2, 2 * group, *d.ints(rank, 5, 7)], dtype)
    channels = [3 * group, 2] if kind == "Conv" else [2 * group, 3]
    weights, bias = d.array(channels + window["kernel_shape"], dtype), d.array([3 * group], dtype)
    if kind == "ConvTranspose" and "pads" in window:
        window["output_padding"] = [d.int(0, stride - 1) for stride in window["strides"]]
    return d.node(kind, x, weights, bias, opsets=(11, 22), group=group, **window)


@family
def patches(d):
    rank = d.int(2, 3)
    image, block, strides = d.ints(rank, 5, 7), d.ints(rank, 1, 3), d.ints(rank, 1, 3)
    pads, gaps = d.ints(2 * rank, 0, 2), d.ints(rank, 1, 2)
    padded = np.add(image, pads[:rank]) + pads[rank:]
    space = ((padded - np.multiply(gaps, np.subtract(block, 1)) - 1) // strides + 1).tolist()
    window, taps = {"strides": strides, "pads": pads, "dilations": gaps}, np.prod(block)
    if rank == 3 or d.int(0, 1):
        columns = d.array([2, 2 * taps, np.prod(space)])
        return d.node("Col2Im", columns, image, block, opsets=[18], **window)
    group, shifts = d.ints(2, 1, 2)
    x, weights = d.array([2, 4, *image]), d.array([2, 4 // group, *block])
    offsets, mask = (d.array([2, shifts * taps * count, *space]) for count in (rank, 1))
    operands = (x, weights, offsets, d.array([2]), mask)[: d.int(3, 5)]
    return d.node("DeformConv", *operands, opsets=[19], group=group, offset_group=shifts, **window)


@family
def resize(d):
    mode, rank = d.one("nearest", "linear", "cubic"), 2
    dtype = d.one("float32", "uint8", "int32") if mode == "nearest" else "float32"
    x = d.array([1, 2, *d.ints(rank, 2, 7)], dtype)
    scales = [np.float32(v) for v in (1, 1, *(d.one(0.5, 0.75, 1.5, 2, 3) for _ in range(rank)))]
    target = d.one([scales], [None, [1, 2, *d.ints(rank, 2, 9)]])
    return d.node(
        "Resize",
        x,
        None,
        *target,
        mode=mode,
        coordinate_transformation_mode=d.one("half_pixel", "align_corners", "asymmetric"),
        nearest_mode=d.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        exclude_outside=d.int(0, mode == "cubic"),
    )


@family
def grid_sample(d):
    rank, dtype = d.int(2, 3), d.one("float32", "float64")
    x, grid = d.array([2, 3, *d.ints(rank, 2, 5)], dtype), d.ints(rank, 1, 4)
    return d.node(
        "GridSample",
        x,
        d.array([2, *grid, rank], dtype),
        opsets=(20, 22),
        mode=d.one("linear", "nearest", "cubic" if rank == 2 else "linear"),
        padding_mode=d.one("zeros", "border", "reflection"),
        align_corners=d.int(0, 1),
    )


@family
def fourier(d):
    parts, dtype, inverse = d.int(1, 2), d.one("float32", "float64"), d.int(0, 1)
    if d.int(0, 1):
        length = d.one(4, 7, 16, 1100)
        x, window = d.array([2, length + 9, parts], dtype), d.one(None, d.array([length], dtype))
        operands = x, np.int64(d.int(1, 5)), window if parts == 1 else None, np.int64(length)
        return d.node("STFT", *operands, opsets=[17], onesided=d.int(0, parts == 1))
    shape = d.ints(d.int(2, 3), 2, 6)
    length, axis = d.one(None, np.int64(d.one(3, 8, 1200))), d.int(0, len(shape) - 1)
    options = {"inverse": inverse, "onesided": d.int(0, parts == 1 + inverse)}
    x = d.array([*shape, parts], dtype)
    return d.node("DFT", x, length, np.int64(axis), opsets=[20], **options)


@family
def einsum(d):
    lengths = dict(zip("abcD", d.ints(4, 1, 4), strict=True))
    terms = ["".join(d.one(*lengths) for _ in range(d.int(1, 3))) for _ in range(d.int(1, 3))]
    dots, dtype = d.one("", "..."), d.one("float32", "float64", "int64")
    kept = [label for label in sorted(set("".join(terms))) if d.int(0, 1)]
    d.random.shuffle(kept)
    result = d.one("", f"->{dots}{''.join(kept)}")
    arrays = [d.array([2] * bool(dots) + [lengths[c] for c in term], dtype) for term in terms]
    return d.node("Einsum", *arrays, equation=",".join(dots + term for term in terms) + result)


@family
def reduction(d):
    kind = d.one("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    exact = ["int32", "int64"] if kind in ("L1", "Max", "Min", "Sum", "SumSquare") else []
    shape = d.shape(0, 3)
    x = d.array(shape, d.one(*FLOATS, *exact))
    axes = [axis - d.one(0, len(shape)) for axis in range(len(shape)) if d.int(0, 1)]
    options = {"keepdims": d.int(0, 1), "noop_with_empty_axes": d.int(0, 1)}
    return d.node(f"Reduce{kind}", x, *[axes] * bool(axes), opsets=(18, 20), **options)


@family
def along_an_axis(d):
    kind = d.one("ArgMax", "ArgMin", "TopK", "CumSum", "CumProd", "Hardmax", "LogSoftmax")
    shape = d.shape()
    axis = d.axis(shape)
    if kind in ("Hardmax", "LogSoftmax"):
        return d.node(kind, d.array(shape, d.one(*FLOATS)), opsets=(11, 13), axis=axis)
    if kind.startswith("Cum"):
        x = d.array(shape, d.one("float32", "float64", "int32", "int64"))
        options = {"exclusive": d.int(0, 1), "reverse": d.int(0, 1)}
        return d.node(kind, x, np.int64(axis), opsets=[26], **options)
    x = d.array(shape, d.one(*FLOATS, *INTEGERS), high=3)
    if kind == "TopK":
        count = [d.int(1, shape[axis])]
        return d.node(kind, x, count, outputs=2, axis=axis, largest=d.int(0, 1))
    return d.node(kind, x, axis=axis, keepdims=d.int(0, 1), select_last_index=d.int(0, 1))


@family
def normalisation(d):
    shape, dtype = [2, 4, *d.ints(d.int(1, 3), 2, 4)], d.one(*FLOATS)
    x, axis, vectors = d.array(shape, dtype), d.axis(shape), d.array([4, 4], dtype) ** 2
    scale = d.array(shape[axis:][d.int(0, 1) :], dtype)
    kind = d.one("Layer", "RMS", "Lp", "Batch", "Instance", "Group", "LRN")
    training, name = d.int(0, 1), f"{kind}Normalization"
    if kind in ("Layer", "RMS"):
        outputs = d.int(1, 3 if kind == "Layer" else 1)
        return d.node(name, x, scale, opsets=[23], outputs=outputs, axis=axis)
    if kind == "Batch":
        outputs = 1 + 2 * training
        return d.node(name, x, *vectors, opsets=[15], outputs=outputs, training_mode=training)
    if kind == "Lp":
        return d.node(name, x, axis=axis, p=d.int(1, 2))
    if kind == "LRN":
        return d.node(kind, d.array([4, 4, 3, 2], dtype), size=d.int(1, 5), alpha=0.5)
    options = {"num_groups": 2} if kind == "Group" else {}
    return d.node(name, x, *vectors[:2], opsets=[21], epsilon=0.01, **options)


@family
def arithmetic(d):
    kind = d.one("Div", "Mod", "BitShift", "Equal", "Max", "Sub", "Less")
    dtype = d.one(*INTEGERS, *FLOATS[: 2 * (kind != "BitShift")], *["bool"] * (kind == "Equal"))
    shape = d.shape(0, 3)
    a, b = d.array(shape, dtype), d.array([d.one(1, n) for n in shape[d.int(0, 1) :]], dtype)
    options = {"Mod": {"fmod": d.int(0, 1)}, "BitShift": {"direction": d.one("LEFT", "RIGHT")}}
    return d.node(kind, a, np.where(b, b, np.ones_like(b)), opsets=[28], **options.get(kind, {}))


@family
def activation(d):
    kinds = """
    Celu Elu Expm1 Gelu HardSigmoid HardSwish LeakyRelu Log1p Mish Round Selu Shrink Sigmoid Sign
    Softplus Softsign Swish Tanh ThresholdedRelu
    """
    x = d.array(d.shape(0), d.one(*FLOATS))
    return d.node(d.one(*kinds.split()), np.array(x * d.one(1e-3, 1, 3)), opsets=[29])


@family
def moving(d):
    shape, dtype = d.ints(d.int(2, 4), 2, 5), d.one(*FLOATS, *INTEGERS, "bool")
    x, axis = d.array(shape, dtype), d.axis(shape)
    kind = d.one("Pad", "Trilu", "ReverseSequence", "GatherElements", "ScatterElements", "Slice")
    if kind == "Pad":
        pads, mode = d.ints(2, 0, 6), d.one("constant", "edge", "reflect", "wrap")
        axes = [d.one(np.int64, np.int32)(axis)]
        return d.node(kind, x, pads, d.array([], dtype)[()], axes, opsets=[19], mode=mode)
    if kind == "Trilu":
        k = d.array([], "int64", -6, 6)
        return d.node(kind, x, d.one(k, k[()]), opsets=[14], upper=d.int(0, 1))
    if kind == "Slice":
        return d.node(kind, x, d.ints(1, -7, 7), d.ints(1, -7, 7), [axis], [d.one(1, 2, -1, -2)])
    if kind == "ReverseSequence":
        time = d.int(0, 1)
        lengths = d.array([shape[1 - time]], "int64", 1, shape[time] + 1)
        return d.node(kind, x, lengths, time_axis=time, batch_axis=1 - time)
    indices = d.array(shape, d.one("int32", "int64"), -shape[axis], shape[axis])
    if kind == "GatherElements":
        return d.node(kind, x, indices, axis=axis)
    mode = "none" if dtype == "bool" else d.one("add", "max", "min", "mul", "mean")
    return d.node(kind, x, indices, d.array(shape, dtype), opsets=[29], axis=axis, reduction=mode)


@family
def matrices(d):
    size, dtype = d.int(1, 6), d.one("float32", "float64")
    if d.int(0, 1):
        return d.node("Det", d.array([*d.shape(0, 2), size, size], dtype))
    a, b, c = (d.array(shape, dtype) for shape in ([size] * 2, [size] * 2, [size] * d.int(0, 2)))
    return d.node("Gemm", a, b, c, alpha=0.5, beta=-2.0, transA=d.int(0, 1), transB=d.int(0, 1))


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind == "f":
            scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            atol = scale * (4e-3 if theirs.dtype == np.float16 else 1e-4) + 1e-6
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("make", FAMILIES)
@settings(
    max_examples=int(os.environ.get("TVM_PREP_EXAMPLES", "3")),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_agrees_with_the_reference(make, random):
    model, feeds = make(Draw(random))
    note(onnx.printer.to_text(model))
    try:
        if make is fourier:  # ONNX Runtime's long transforms are good to only 2e-4.
            expected = ReferenceEvaluator(model).run(None, feeds)
        else:
            expected = HostModel(ir.serde.deserialize_model(model)).run(feeds)
    except HostError:
        assume(False)
    if random.random() < 0.3:
        actual = run_tvm(tvm_prep.from_onnx(model, verify=False), feeds.values())
    else:
        actual = tvm_prep.compile(model, split="never", verify=False, threads=1).run(None, feeds)
    assert_close(actual, expected)
