import numpy as np
import pytest

import tvm_prep
from tests.support import noise, parse, run_ort
from tvm_prep import VerificationError
from tvm_prep.rules import node_rule

RELU = parse("g (float[N,8] x) => (float[N,8] y) { y = Relu(x) }")


@node_rule("Relu")
def slightly_leaky(node, build):
    return build.op("LeakyRelu", node.inputs[0], alpha=0.01)


def feeds_of(model, **options):
    """The inputs that verification makes up."""
    seen = []

    def run(feeds):
        seen.append(feeds)
        return run_ort(model, feeds)

    tvm_prep.prepare(model, **options).verifier.check(run, "copy")
    return seen[0]


def test_a_wrong_rule_is_caught():
    with pytest.raises(VerificationError, match=r"output 'y' is off by.*slightly_leaky"):
        tvm_prep.prepare(RELU, rules=[slightly_leaky])


def test_tolerances_and_verify_false():
    report = tvm_prep.prepare(RELU, rules=[slightly_leaky], rtol=0.1).report
    assert 0 < report.verification.outputs[0].error < report.verification.outputs[0].tolerance
    unchecked = tvm_prep.prepare(RELU, rules=[slightly_leaky], verify=False)
    assert unchecked.report.verification.status == "skipped"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: [y[:1]], "has shape"),
        (lambda y: [y.astype(np.float64)], "is float64"),
        (lambda y: [np.where(y == y.max(), np.nan, y)], "NaN"),
        (lambda y: [y * np.float32(1.002)], "is off by"),
        (lambda y: [y, y], "2 outputs"),
    ],
)
def test_any_runner_can_be_checked(spoil, message):
    verifier = tvm_prep.prepare(RELU).verifier
    with pytest.raises(VerificationError, match=f"compiled code.*{message}"):
        verifier.check(lambda feeds: spoil(run_ort(RELU, feeds)[0]), "compiled code")


def test_integers_are_exact():
    model = parse("g (int64[4] x) => (int64[4] y) <int64 c = {1000000}> { y = Add(x, c) }")
    with pytest.raises(VerificationError, match="4 of 4"):
        tvm_prep.prepare(model).verifier.check(lambda f: [f["x"] + 1000001], "copy")


def test_measured_noise_widens_only_the_default():
    # Every input lies on a rounding tie, so its last bit moves the output by 1 in 100.
    model = parse("g (float[100] x) => (float[100] y) { y = Round(x) }")
    samples = [{"x": np.arange(100, dtype=np.float32) + 0.5}]

    def rounding_up(feeds):
        return [np.ceil(feeds["x"])]

    prepared = tvm_prep.prepare(model, samples=samples)
    prepared.verifier.check(rounding_up, "copy")
    assert prepared.report.verification.worst("copy").noise == 1
    with pytest.raises(VerificationError):
        prepared.verifier.check(lambda feeds: [feeds["x"] + 5], "copy")
    with pytest.raises(VerificationError):
        tvm_prep.prepare(model, samples=samples, rtol=1e-3).verifier.check(rounding_up, "copy")


def test_made_up_inputs_vary_and_stay_in_range():
    feeds = feeds_of(
        parse("""
        g (float[7,2] table, int32[B,T] ids, int64[4] divisor) => (float[B,T,2] y, int64[4] q) {
          wide = Cast<to=7>(ids)
          y = Gather(table, wide)
          q = Div(divisor, divisor)
        }""")
    )
    assert min(feeds["ids"].shape) > 1
    assert (feeds["ids"].min(), feeds["ids"].max()) == (0, 6)
    assert feeds["divisor"].min() > 0
    assert feeds["table"].std() > 0


def test_made_up_inputs_avoid_nan():
    assert feeds_of(parse("g (float[9] x) => (float[9] y) { y = Log(x) }"))["x"].min() > 0


def test_skipped_when_made_up_inputs_do_not_run():
    model = parse("""
    g (float[3] x, int64[1] i) => (float[1] y) <int64 c = {100}> {
      j = Sub(i, c) y = Gather(x, j) }""")
    with pytest.warns(UserWarning, match="samples"):
        assert tvm_prep.prepare(model).report.verification.status == "skipped"
    assert tvm_prep.prepare(model, samples=[noise(model, i=[101])]).verifier.active
    with pytest.raises(tvm_prep.InputError, match="cannot run on sample 1"):
        tvm_prep.prepare(model, samples=[noise(model, i=[0])])


def test_the_reference_evaluator_stands_in():
    model = parse("g (uint64[4] x) => (uint64[1] y) { y = ReduceProd(x) }")
    verification = tvm_prep.prepare(model).report.verification
    assert (verification.status, verification.reference) == ("passed", "onnx.reference")


@pytest.mark.parametrize("is_quantised", [True, False])
def test_only_a_quantised_graph_may_be_off_by_a_tenth_and_it_warns(is_quantised):
    # Every input lies on a rounding tie, so its last bit moves the output by 1 in 10.
    levels = "q = QuantizeLinear(x, one) y = DequantizeLinear(q, one)"
    body = levels if is_quantised else "y = Round(x)"
    model = parse(f"g (float[10] x) => (float[10] y) <float one = {{1}}> {{ {body} }}")
    prepared = tvm_prep.prepare(model, samples=[{"x": np.arange(10, dtype=np.float32) + 0.5}])
    warns = pytest.warns(UserWarning, match=r"off by 10.0%.*quantised")
    with warns if is_quantised else pytest.raises(VerificationError):
        prepared.verifier.check(lambda feeds: [np.ceil(feeds["x"])], "copy")


def test_the_report_says_where_onnx_runtime_and_the_standard_differ():
    model = parse("""g (float[1,1,9] x) => (float[1,1,?] y) {
        y = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x) }""")
    assert "can differ on MaxPool with SAME padding" in tvm_prep.prepare(model).report.notes[0]
