"""Models that are right on their sample, and were wrong or crashed on another input."""

import json

import pytest

from tests.routes import ROUTES
from tests.runtime.samples import run_python
from tests.support import CASES, Case, assert_same, case_names

SPECS = {
    name: json.loads((CASES / "edges" / f"{name}.json").read_text()) for name in case_names("edges")
}
REFUSED = [name for name, spec in SPECS.items() if spec.get("error")]


def samples_of(name):
    changed = SPECS[name].get("sample", {})
    return [] if changed is None else [Case.named(name).feeds(seed=0, **changed)]


def feeds_of(name):
    case = Case.named(name)
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in case.model.graph.input
    }
    return {key: array.reshape(shapes[key]) for key, array in case.feeds().items()}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", sorted(SPECS.keys() - REFUSED))
def test_the_answer_is_onnx_runtimes(name, route):
    case, feeds = Case.named(name), feeds_of(name)
    run = ROUTES[route](case.model, samples=samples_of(name))
    assert_same(run(feeds), case.expected(feeds))


def test_the_rest_are_errors_within_4_gb():
    script = """
        import resource, warnings, tvm_prep
        from tests.pipeline.test_edge_cases import *
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        warnings.simplefilter("ignore")
        for name in REFUSED:
            try:
                compiled = tvm_prep.compile(Case.named(name).model, samples=samples_of(name))
                compiled.run(None, feeds_of(name))
            except tvm_prep.PrepError as error:
                print(name, type(error).__name__)
    """
    kinds = dict.fromkeys(REFUSED, "InputError") | {"constant_pad_huge": "UnsupportedError"}
    assert dict(map(str.split, run_python(script).splitlines())) == kinds
