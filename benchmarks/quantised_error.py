"""How far MiniLM int8 is from unoptimised ONNX Runtime, beside how far optimised ONNX Runtime is.

python -m benchmarks.quantised_error
"""

import numpy as np

import tvm_prep
from benchmarks.engines import SAMPLE_SEED, onnxruntime_runner, relative_error
from benchmarks.models import MODELS
from benchmarks.page import table, write_section
from benchmarks.results import MAX_QUANTISED_ERROR

INPUTS = 200
METHOD = f"""`make quantised-error` runs MiniLM int8 on {INPUTS} seeded inputs. The error is the
largest difference from ONNX Runtime with optimisation off, as a share of the largest output."""


def main() -> None:
    model = MODELS["minilm_int8"]
    compiled = tvm_prep.compile(model.path(), samples=[model.inputs(SAMPLE_SEED)], threads=1)
    inputs = [model.inputs(seed) for seed in range(1, INPUTS + 1)]
    answers = list(map(onnxruntime_runner(model.path(), optimized=False), inputs))
    engines = {
        "`tvm_prep`": lambda feeds: compiled.run(None, feeds),
        "ONNX Runtime, optimised": onnxruntime_runner(model.path()),
    }
    rows = []
    for name, run in engines.items():
        errors = np.array(list(map(relative_error, map(run, inputs), answers)))
        above = np.count_nonzero(errors > MAX_QUANTISED_ERROR)
        rows.append([name, f"{np.median(errors):.1%}", f"{errors.max():.1%}", str(above)])
    columns = ["Engine", "Median", "Largest", f"Inputs above {MAX_QUANTISED_ERROR:.0%}"]
    print(*(lines := table(columns, rows)), sep="\n")
    write_section("Error of a quantised model", METHOD, lines)


if __name__ == "__main__":
    main()
