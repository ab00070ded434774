"""onnxsim's fusions and clean-ups, kept only where they leave a sound model."""

import onnx_ir as ir

from tvm_prep.graph.inference import forget_shapes, infer_graph
from tvm_prep.graph.nodes import is_used
from tvm_prep.graph.quiet import quiet
from tvm_prep.graph.skeleton import fault_of
from tvm_prep.graph.writing import is_large
from tvm_prep.ops.table import random_nodes
from tvm_prep.report.faults import first_line
from tvm_prep.report.trace import is_strict, log, timed
from tvm_prep.rules.rule import model_rule, report_of

_LEFT_OUT = (
    # These make operators that TVM lacks, or takes for others.
    "fuse_attention",
    "fuse_gqa",
    "fuse_lp_normalization",
    "fuse_rope",
    # These wrap a MatMul in copies that stop TVM from fusing what follows it.
    "fuse_matmul_add_bias_into_gemm",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_qkv",
    # These change results: a zero can win a MaxPool, and a saturated Sigmoid ties an ArgMax.
    "fuse_pad_into_pool",
    "eliminate_nop_monotone_argmax",
    # Our own rule of this name does it, for the forms that TVM computes correctly.
    "fuse_layer_norm",
)


class _Unsuited(Exception):
    """onnxsim works as it should, but not in a way that this model can use."""


@model_rule
def simplify(model: ir.Model) -> int:
    """Runs onnxsim, which folds BatchNorm into Conv, merges duplicates and drops no-ops.

    The fusions that TVM cannot import, or that change results, are left out. So is all of onnxsim,
    with a note in the report, if it fails or the weights exceed 1 GiB.
    """
    try:
        if is_large(model):
            raise _Unsuited("the weights exceed 1 GiB")
        with quiet(), timed("onnxsim"):
            simpler = _simplified(model)
    except Exception as error:  # The model is right without it, only slower.
        if is_strict() and not isinstance(error, _Unsuited):
            raise
        log.warning("onnxsim was left out: %s", error)
        report_of(model).note(f"onnxsim was left out: {first_line(error)}")
        return 0
    before, after = ([node.op_type for node in m.graph.all_nodes()] for m in (model, simpler))
    model.graph = simpler.graph
    return int(before != after)


def _simplified(model: ir.Model) -> ir.Model:
    import onnxsim  # Takes a second to import, which `skip` saves.

    if any(value.shape is None for value in model.graph.outputs):
        raise _Unsuited("the rank of an output is not known")
    proto, _ = onnxsim.simplify(
        ir.serde.serialize_model(model),
        skipped_optimizers=list(_LEFT_OUT),
        tensor_size_threshold="16MB",
        certify=False,
    )
    simpler = ir.serde.deserialize_model(proto)
    _restore_inputs(simpler.graph, model.graph)
    if [v.name for v in simpler.graph.outputs] != [v.name for v in model.graph.outputs]:
        raise ValueError("it changed the model's outputs")
    if _domains(simpler) - _domains(model):
        raise ValueError("it brought in operators from outside the standard")
    if len(random_nodes(simpler)) != len(random_nodes(model)):
        raise _Unsuited("it merged or folded random operators")
    if fault := fault_of(simpler):
        raise ValueError(f"its result is invalid: {fault}")
    forget_shapes(simpler)
    infer_graph(simpler)
    return simpler


def _restore_inputs(graph: ir.Graph, original: ir.Graph) -> None:
    kept = {value.name: value for value in graph.inputs}
    inputs = [
        kept.pop(old.name)
        if old.name in kept
        else ir.Value(name=old.name, type=old.type, shape=old.shape)
        for old in original.inputs
    ]
    if any(is_used(value) and not value.is_initializer() for value in kept.values()):
        raise ValueError("it changed the model's inputs")
    graph.inputs.clear()
    graph.inputs.extend(inputs)


def _domains(model: ir.Model) -> set[str]:
    return {"", *(node.domain for node in model.graph.all_nodes())}
