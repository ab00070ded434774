"""The three ways from a model to code. Each gives a function from feeds to a list of outputs."""

import tvm

import tvm_prep
from tvm_prep.cpu.target import resolve_target
from tvm_prep.runtime.format_1.threads import call_on_threads
from tvm_prep.runtime.tvm_tensors import to_result, to_tensor


def bundle(model, target="native", threads=1, **options):
    compiled = tvm_prep.compile(model, target=target, threads=threads, **options)
    return lambda feeds: compiled.run(None, feeds)


def cpu_pipeline(model, target="native", threads=1, **options):
    target, module = resolve_target(target), tvm_prep.from_onnx(model, **options)
    pipeline = tvm_prep.cpu_pipeline(target)
    return _runner(model, tvm.compile(module, target, relax_pipeline=pipeline), threads)


def plain_tvm(model, target="native", threads=1, **options):
    module = tvm_prep.from_onnx(model, **options)
    return _runner(model, tvm.compile(module, resolve_target(target)), threads)


def _runner(model, executable, threads):
    main = tvm.relax.VirtualMachine(executable, tvm.cpu(), memory_cfg="naive")["main"]

    def run(feeds):
        tensors = [to_tensor(feeds[value.name]) for value in model.graph.input]
        result = to_result(call_on_threads(threads, main, *tensors))
        return result if len(model.graph.output) > 1 else [result]

    return run


ROUTES = {route.__name__: route for route in (bundle, cpu_pipeline, plain_tvm)}
