"""What `compile` does when a stage cannot be built, or gives the wrong answer."""

from collections.abc import Iterator
from functools import partial

from tvm_prep.errors import PrepError, UnsupportedError, VerificationError
from tvm_prep.graph.evaluation import Feeds, HostModel
from tvm_prep.ops.randomness import seeded
from tvm_prep.pipeline.prepare import Prepared
from tvm_prep.pipeline.stage_builder import StageBuilder
from tvm_prep.report.progress import Progress
from tvm_prep.runtime.answers.judge import Difference
from tvm_prep.split.cutting import Detour
from tvm_prep.split.partition import needs_bounds_check
from tvm_prep.split.stage import Stage
from tvm_prep.verify.culprit import Bisection, Culprit

_MOST_RECOVERIES = 20
_NO_CULPRIT = (
    "The prepared graph is right, and so is each stage by itself: small differences add up. "
    "If the total is small enough for your use, raise `rtol` or `atol`."
)


class Recovery:
    """Each method returns once the stages are cut so as to avoid the fault, or raises."""

    def __init__(self, prepared: Prepared, builder: StageBuilder, progress: Progress) -> None:
        self._prepared, self._builder, self._progress = prepared, builder, progress
        self._detours: dict[str, Detour] = {}
        self._count = 0

    def after_failed_build(self, stage: Stage, error: UnsupportedError) -> None:
        with self._progress.step("Find the node that TVM cannot build"):
            feeds = next((values for each, values in self._on_host() if each is stage), None)
            if not self._search(stage, feeds, error, UnsupportedError):
                raise error

    def after_wrong_answer(self, difference: Difference) -> None:
        if self._builder.give_up_winograd():
            self._prepared.report.note(
                "Verification failed with Winograd convolutions, so there are none."
            )
            return
        with self._progress.step("Find the first node that differs"):
            for stage, values in self._on_host(difference.feeds):
                if stage.engine == "tvm" and self._search(
                    stage, values, difference, VerificationError
                ):
                    return
        raise VerificationError(f"{difference} {_NO_CULPRIT}") from None

    def _on_host(self, feeds: Feeds | None = None) -> Iterator[tuple[Stage, Feeds]]:
        """Each stage with the inputs that it should get. By default, from the first sample."""
        given = feeds or next(iter(self._prepared.verifier.inputs), None)
        values = dict(given or {})
        for stage in self._prepared.stages if given is not None else ():
            yield stage, values
            names = [str(value.name) for value in stage.graph.graph.outputs]
            values.update(zip(names, HostModel(seeded(stage.graph)).run(values), strict=True))

    def _search(
        self, stage: Stage, feeds: Feeds | None, error: PrepError, kind: type[PrepError]
    ) -> bool:
        search = Bisection(
            stage.graph, feeds, self._prepared.verifier.tolerance, self._builder.runs_here
        )
        generic = partial(self._builder.runner, generic=True)
        build = generic if stage.place == "generic" else self._builder.runner
        if (culprit := search.narrow(build)) is None:
            return False
        if stage.place == "generic" or search.fails(culprit, generic):
            detour = Detour("host", "TVM's importer gets it wrong")
        else:
            checks = any(map(needs_bounds_check, culprit.nodes))
            detour = Detour("host" if checks else "generic", "its fast schedule gets it wrong")
        cause = f"The fault is at {culprit}: {detour.reason}"
        self._count += 1
        if self._prepared.options.split != "auto" or self._count > _MOST_RECOVERIES:
            advice = 'With split="auto", `compile` works around it. ' * (self._count == 1)
            raise kind(f"{error} {cause}. {advice}{culprit.save()}") from error.__cause__
        # Nodes of the same kind are likely to share the fault, and a round for each would be slow.
        alike = [
            search.part(place, place + 1)
            for place, node in enumerate(search.nodes)
            if len(culprit.nodes) == 1
            and node.op_type == culprit.nodes[0].op_type
            and node is not culprit.nodes[0]
        ]
        self._avoid([culprit, *(part for part in alike if search.fails(part, build))], detour)
        way = "on the host" if detour.place == "host" else "with the generic schedule"
        self._prepared.report.note(f"{cause}, so it runs {way}. {culprit.save()}")
        return True

    def _avoid(self, parts: list[Culprit], detour: Detour) -> None:
        self._detours |= {str(node.name): detour for part in parts for node in part.nodes}
        self._prepared._reroute(self._detours)
