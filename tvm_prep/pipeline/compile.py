"""`compile`: from a model as exported to verified code that can be run and saved."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm_prep.cpu.emit.link import find_linker, link
from tvm_prep.cpu.target import describe_target, resolve_target
from tvm_prep.errors import PrepError, UnsupportedError
from tvm_prep.graph.evaluation import Feeds, HostError
from tvm_prep.graph.reading import ModelSource, Original, read_model
from tvm_prep.options import Options, parse_options
from tvm_prep.pipeline.bundling import Bundler, Code
from tvm_prep.pipeline.prepare import Prepared, prepare_with
from tvm_prep.pipeline.recovery import Recovery
from tvm_prep.pipeline.stage_builder import StageBuilder
from tvm_prep.pipeline.variants import options_by_variant, title
from tvm_prep.report.progress import Progress
from tvm_prep.runtime.answers.compare import BFLOAT16_RTOL, Tolerance
from tvm_prep.runtime.answers.judge import Difference
from tvm_prep.runtime.cpu_features import why_not_runnable
from tvm_prep.runtime.model import CompiledModel
from tvm_prep.runtime.threads import thread_count


def compile(model: ModelSource, *, threads: int | None = None, **options: Any) -> CompiledModel:
    """Prepare a model, compile it for a CPU, and verify the code against the original.

    `model` is a path or a `ModelProto`, which is left unchanged. Every input dimension needs a
    size. `threads` is as in `load`, and is not saved. The other keywords are those of `prepare`,
    but `shapes` may be a list: the result then takes each of those sets of shapes.
    """
    parsed = parse_options(**options)
    progress = Progress(parsed.progress)
    compiled = compile_with(model, parsed, progress, threads)
    progress.finish(compiled.report)
    return compiled


def compile_with(
    model: ModelSource, options: Options, progress: Progress, threads: int | None = None
) -> CompiledModel:
    """`compile` as one part of a longer job."""
    threads = thread_count(threads)
    target = resolve_target(options.target)
    cpu = describe_target(target)
    linker = find_linker(cpu["arch"])
    original = read_model(model)
    variants = options_by_variant(original, options)
    builder, bundler = StageBuilder(target, options.precision), Bundler(original.model, cpu)
    for variant in variants:
        with _named_in_errors(variant) if len(variants) > 1 else nullcontext():
            prepared = prepare_with(original, variant, progress, require_static=True)
            prepared.report.target = f"{cpu['cpu']} ({cpu['arch']})"
            bundler.add(prepared, _build(original, prepared, builder, linker, threads, progress))
    return CompiledModel(bundler.contents(), threads)


@contextmanager
def _named_in_errors(variant: Options) -> Iterator[None]:
    try:
        yield
    except PrepError as error:
        error.args = (f"At the shapes {title(variant.variants[0])}: {error}",)
        raise


def _build(
    original: Original,
    prepared: Prepared,
    builder: StageBuilder,
    linker: list[str],
    threads: int,
    progress: Progress,
) -> list[Code | None]:
    """Verified code for each stage. Working around a fault cuts the stages anew."""
    cpu = describe_target(builder.target)
    if prepared.options.precision == "bfloat16":
        _allow_for_bfloat16(prepared)
    recovery = Recovery(prepared, builder, progress)
    while True:
        codes: list[Code | None] = []
        try:
            for stage in prepared.stages:
                if stage.engine == "host":
                    codes.append(None)
                    continue
                with progress.step(
                    f"Compile stage {len(codes) + 1} of {len(prepared.stages)} for {cpu['cpu']}"
                ):
                    built = builder.build(stage.graph, generic=stage.place == "generic")
                    codes.append(Code(link(built.executable, linker), built.weights, built.kernels))
        except UnsupportedError as error:
            recovery.after_failed_build(prepared.stages[len(codes)], error)
            continue
        try:
            if prepared.verifier.active:
                _verify(original, prepared, cpu, codes, threads, progress)
        except Difference as difference:
            recovery.after_wrong_answer(difference)
        else:
            return codes


def _allow_for_bfloat16(prepared: Prepared) -> None:
    """From here on: the prepared graph has passed at the usual tolerance."""
    rtol = BFLOAT16_RTOL if prepared.options.rtol is None else prepared.options.rtol
    prepared.verifier.tolerance = Tolerance(rtol, prepared.options.atol)
    prepared.report.note(
        f"Products take bfloat16 factors, and may be off by {rtol:g} of an output's largest value."
    )


def _verify(
    original: Original,
    prepared: Prepared,
    cpu: dict[str, Any],
    codes: list[Code | None],
    threads: int,
    progress: Progress,
) -> None:
    if obstacle := why_not_runnable(cpu):
        record = prepared.report.verification
        record.status = "skipped"
        record.reason = (
            "not verified on its target. The prepared graph passed, but its code was not run: "
            f"{obstacle}. Run `tvm-prep verify BUNDLE` on the target"
        )
        warnings.warn(f"Verification skipped: {record.reason}.", stacklevel=5)
        return
    with progress.step("Verify the compiled code"):
        trial = Bundler(original.model, cpu)
        trial.add(prepared, codes, on_trial=True)
        model = CompiledModel(trial.contents(), threads)

        def run(feeds: Feeds) -> list[Any]:
            try:
                return model.run(None, feeds)
            except PrepError as error:
                raise HostError(str(error).rstrip(".")) from None

        prepared.verifier.check(run, "compiled code")
