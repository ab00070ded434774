"""Ways to run a model that only tests and benchmarks need, and measures of their error."""

from pathlib import Path

import numpy as np

import tvm_prep
from benchmarks.models import MODELS, Feeds, Model
from tvm_prep.cli.timing.runners import TimedRunner

SAMPLE_SEED, UNSEEN_SEED = 0, 1


def onnxruntime_runner(path: Path, threads: int = 1, optimized: bool = True) -> TimedRunner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def named_wrapper(name: Path, _threads: int) -> TimedRunner:
    return wrapper_runner(MODELS[str(name)])


def wrapper_runner(model: Model) -> TimedRunner:
    """What an existing TVM script gets from `from_onnx` and `cpu_pipeline`."""
    import onnx
    import tvm

    proto = onnx.load(model.path())
    names = [value.name for value in proto.graph.input if value.name in model.shapes]
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    mod = tvm_prep.from_onnx(proto, shape_dict={k: list(v) for k, v in model.shapes.items()})
    executable = tvm.compile(mod, target, relax_pipeline=tvm_prep.cpu_pipeline(target))
    return vm_runner(executable, names)


def vm_runner(executable: object, names: list[str]) -> TimedRunner:
    import tvm

    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]

    def run(feeds: Feeds) -> list[np.ndarray]:
        result = main(*(tvm.runtime.tensor(feeds[name]) for name in names))
        tensors = [result] if isinstance(result, tvm.runtime.Tensor) else result
        return [tensor.numpy() for tensor in tensors]

    return run


def relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest error of any output, as a share of that output's largest value."""
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return np.inf
    errors = [np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected, strict=True)]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def detection_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """`relative_error` once each detection is paired with its nearest, since ties may swap."""
    if len(actual[0]) != len(expected[0]) or not len(expected[0]):
        return 0.0 if [a.shape for a in actual] == [e.shape for e in expected] else np.inf
    ours, theirs = (
        np.hstack(
            [
                (a / np.abs(e).max()).reshape(len(a), -1)
                for a, e in zip(side[:3], expected, strict=False)
            ]
        )
        for side in (actual, expected)
    )
    order: list[int] = []
    for row in theirs:
        distances = np.abs(ours - row).max(axis=1)
        distances[order] = np.inf
        order.append(int(distances.argmin()))
    return relative_error([a[order] for a in actual], expected)
