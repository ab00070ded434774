"""Split real detectors at NMS, and run the halves as a user would: in TVM and in ONNX Runtime.

python -m benchmarks.nms_check [MODEL ...]
"""

import sys
import tempfile

import onnx
import onnx_ir as ir
import tvm

import tvm_prep
from benchmarks.engines import (
    SAMPLE_SEED,
    UNSEEN_SEED,
    detection_error,
    onnxruntime_runner,
    vm_runner,
)
from benchmarks.models import BLANK, MODELS
from benchmarks.results import MAX_ERROR
from tvm_prep.cpu.target import resolve_target
from tvm_prep.graph.nodes import descendants

DETECTORS = ("faster_rcnn", "ssdlite", "retinanet")


def convs_ahead_of_nms(model: onnx.ModelProto) -> int:
    graph = ir.from_proto(model).graph
    behind = descendants(graph, [node for node in graph if node.op_type == "NonMaxSuppression"])
    return sum(node.op_type == "Conv" and node not in behind for node in graph)


def check(name: str) -> bool:
    model, target = MODELS[name], resolve_target("native")
    prepared = tvm_prep.prepare(model.path(), samples=[model.inputs(SAMPLE_SEED)], split="nms")
    network, tail = prepared.stages
    module = network.to_relax()
    executable = tvm.compile(module, target, relax_pipeline=tvm_prep.cpu_pipeline(target))
    run_network = vm_runner(executable, [value.name for value in network.model.graph.input])
    with tempfile.TemporaryDirectory() as folder:
        run_tail = onnxruntime_runner(prepared.save(folder).with_name("stage_2_host.onnx"))
    original, errors = onnxruntime_runner(model.path()), []
    for feeds in map(model.inputs, (UNSEEN_SEED, UNSEEN_SEED + 1, BLANK)):
        names = [value.name for value in network.model.graph.output]
        values = feeds | dict(zip(names, run_network(feeds), strict=True))
        found = run_tail({value.name: values[value.name] for value in tail.model.graph.input})
        errors.append(detection_error(found, original(feeds)))
    ahead = convs_ahead_of_nms(prepared.model)
    in_tvm = sum(node.op_type == "Conv" for node in network.model.graph.node)
    print(f"{model.title}: {in_tvm} of {ahead} Convs ahead of NMS in TVM, error {max(errors):.0e}")
    return in_tvm == ahead and max(errors) <= MAX_ERROR


if __name__ == "__main__":
    verdicts = [check(name) for name in sys.argv[1:] or DETECTORS]
    sys.exit(not all(verdicts))
