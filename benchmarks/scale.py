"""Whether a very large model fits in memory, and a very long one is prepared in linear time.

python -m benchmarks.scale [size] [length]
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import tvm_prep
from benchmarks.page import table, write_section

WIDTH, LAYERS = 4096, 33
MAX_MEMORY_RATIO = 4
MAX_ERROR = 1e-3
NODE_COUNTS = (2_000, 20_000)
# Ten times the nodes may cost this many times as much. A quadratic step would cost a hundred.
MAX_GROWTH = 15


def peak_bytes() -> int:
    """Mapped files included. Unlike getrusage, this does not inherit the parent's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def parse(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')


def write_large_model(folder: Path) -> None:
    """Dense layers with external weights, and an input with numpy's answer to it."""
    layers = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Relu(p{i})" for i in range(LAYERS))
    model = parse(f"large (float[1, {WIDTH}] h0) => (float[1, {WIDTH}] h{LAYERS}) {{ {layers} }}")
    random = np.random.default_rng(0)
    answer = given = random.standard_normal((1, WIDTH), np.float32)
    with (folder / "large.data").open("wb") as file:
        for layer in range(LAYERS):
            weight = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (24 / WIDTH) ** 0.5
            answer = np.maximum(answer @ weight, 0)
            tensor = model.graph.initializer.add(name=f"w{layer}", dims=weight.shape)
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            place = {"location": "large.data", "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.data)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "case.npz", given=given, answer=answer)


def long_model(nodes: int) -> onnx.ModelProto:
    """Blocks of ten nodes as exporters write them: shape arithmetic, and operators to rewrite."""
    block = """
        shape{i} = Shape(h{i})  rows{i} = Gather(shape{i}, first)
        rest{i} = Constant<value_ints = [-1]>()  target{i} = Concat<axis = 0>(rows{i}, rest{i})
        flat{i} = Reshape(h{i}, target{i})  product{i} = MatMul(flat{i}, w{i})
        bent{i} = Celu(product{i})  kept{i} = Dropout(bent{i})
        sum{i} = Add(kept{i}, h{i})  h{next} = Tanh(sum{i})
    """
    count, random = nodes // 10, np.random.default_rng(0)
    body = "".join(block.format(i=i, next=i + 1) for i in range(count))
    model = parse(
        f"long (float[n, 8] h0) => (float[n, 8] h{count}) <int64[1] first = {{0}}> {{ {body} }}"
    )
    for i in range(count):
        weight = 0.05 * random.standard_normal((8, 8), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    return model


def measure(step: str, argument: str) -> dict[str, float]:
    folder, error, before = Path(argument), 0.0, 0
    if step == "prepare":
        model = long_model(int(argument))
        tvm_prep.prepare(long_model(10), dims={"n": 2})  # Imports are no part of the growth.
        before = peak_bytes()
    # Processor time, since other work on the machine should not bend the ratio.
    started = time.process_time()
    if step == "prepare":
        tvm_prep.prepare(model, dims={"n": 2})
    elif step == "compile":
        tvm_prep.compile(folder / "large.onnx", split="never").save(folder / "bundle")
    else:
        case = np.load(folder / "case.npz")
        (result,) = tvm_prep.load(folder / "bundle").run(None, {"h0": case["given"]})
        error = float(np.abs(result - case["answer"]).max() / case["answer"].max())
    seconds = time.process_time() - started
    return {"seconds": seconds, "bytes": peak_bytes() - before, "error": error}


def in_fresh_process(step: str, argument: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scale", "--measure", step, str(argument)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def check_size() -> tuple[list[list[str]], bool]:
    with tempfile.TemporaryDirectory() as folder:
        write_large_model(Path(folder))
        size = Path(folder, "large.data").stat().st_size
        results = [in_fresh_process(step, folder) for step in ("compile", "run")]
    jobs = (
        f"Compile, verify and save {size / 1e9:.2f} GB of dense layers",
        "Load it and run it once",
    )
    rows = [
        [job, f"{found['seconds']:.1f} s", f"{found['bytes'] / size:.2f} times its size"]
        for job, found in zip(jobs, results, strict=True)
    ]
    fits = all(found["bytes"] <= MAX_MEMORY_RATIO * size for found in results)
    return rows, fits and results[1]["error"] <= MAX_ERROR


def check_length() -> tuple[list[list[str]], bool]:
    short, long = results = [in_fresh_process("prepare", count) for count in NODE_COUNTS]
    rows = [
        [
            f"`prepare`, {count:,} nodes",
            f"{found['seconds']:.1f} s",
            f"{found['bytes'] / 1e6:.0f} MB above the imports",
        ]
        for count, found in zip(NODE_COUNTS, results, strict=True)
    ]
    return rows, max(long[key] / short[key] for key in ("seconds", "bytes")) <= MAX_GROWTH


def main(names: list[str]) -> int | str | None:
    checks = {"size": check_size, "length": check_length}
    if not set(names) <= checks.keys():
        return __doc__
    results = {name: checks[name]() for name in names or checks}
    rows = [row for own, _ in results.values() for row in own]
    print(*(lines := table(["Job", "CPU time", "Peak memory"], rows)), sep="\n")
    if not names:
        method = "`make scale` builds these models. Peak memory includes mapped files."
        write_section("Large models", method, lines)
    missed = [name for name, (_, passed) in results.items() if not passed]
    return f"Missed a limit: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.exit(main(sys.argv[1:]))
