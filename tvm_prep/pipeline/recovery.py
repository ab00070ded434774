"""What `compile` does when a stage cannot be built, or gives the wrong answer."""

from collections.abc import Iterator
from functools import partial

from tvm_prep.errors import PrepError, UnsupportedError, VerificationError
from tvm_prep.graph.evaluation import Feeds, HostModel
from tvm_prep.ops.table import is_converted_by_us
from tvm_prep.pipeline.preparation import Preparation
from tvm_prep.pipeline.stage_builder import StageBuilder
from tvm_prep.report.progress import Progress
from tvm_prep.report.trace import is_strict, log
from tvm_prep.rules.microsoft.quantised import ROUNDED_DATA
from tvm_prep.runtime.answers.judge import Difference
from tvm_prep.split.cutting import Detour
from tvm_prep.split.stage import Stage
from tvm_prep.verify.culprit import Bisection, Culprit
from tvm_prep.verify.seeding import seeded

_MOST_RECOVERIES = 20
_NO_WINOGRAD = "Verification failed with Winograd convolutions, so there are none."
_NO_ROUNDING = "Verification failed with 8-bit activations in MatMulNBits, so they stay float32."
_NO_CULPRIT = (
    "The prepared graph is right, and so is each stage by itself: small differences add up. "
    "If the total is small enough for your use, raise `rtol` or `atol`."
)


class Recovery:
    """Each method returns once the stages are cut so as to avoid the fault, or raises."""

    def __init__(self, preparation: Preparation, builder: StageBuilder, progress: Progress) -> None:
        self._preparation, self._builder, self._progress = preparation, builder, progress
        self._detours: dict[str, Detour] = {}
        self._count = 0

    def after_failed_build(self, stage: Stage, error: UnsupportedError) -> None:
        with self._progress.step("Find the node that TVM cannot build"):
            feeds = next((values for each, values in self._on_host() if each is stage), None)
            if not self._search(stage, feeds, error, type(error)):
                raise error

    def after_wrong_answer(self, difference: Difference, used_winograd: bool) -> None:
        notes = self._preparation.report.notes
        if ROUNDED_DATA in notes and not is_strict():
            log.warning("%s Building again with activations that are not rounded.", difference)
            self._builder.allows_rounding = False
            notes[notes.index(ROUNDED_DATA)] = _NO_ROUNDING
            return
        if used_winograd and not is_strict():
            log.warning("%s Building again with no Winograd convolutions.", difference)
            self._builder.allows_winograd = False
            notes.append(_NO_WINOGRAD)
            return
        with self._progress.step("Find the first node that differs"):
            for stage, values in self._on_host(difference.feeds):
                if stage.engine == "tvm" and self._search(
                    stage, values, difference, VerificationError
                ):
                    if _NO_WINOGRAD in notes:  # The fault was elsewhere, so it gets another try.
                        notes.remove(_NO_WINOGRAD)
                        self._builder.allows_winograd = True
                    return
        raise VerificationError(f"{difference} {_NO_CULPRIT}") from None

    def _on_host(self, feeds: Feeds | None = None) -> Iterator[tuple[Stage, Feeds]]:
        """Each stage with the inputs that it should get. By default, from the first sample."""
        given = feeds or next(iter(self._preparation.verifier.inputs), None)
        values = dict(given or {})
        for stage in self._preparation.stages if given is not None else ():
            yield stage, values
            names = [str(value.name) for value in stage.graph.graph.outputs]
            values.update(zip(names, HostModel(seeded(stage.graph)).run(values), strict=True))

    def _search(
        self, stage: Stage, feeds: Feeds | None, error: PrepError, kind: type[PrepError]
    ) -> bool:
        search = Bisection(
            stage.graph, feeds, self._preparation.verifier.tolerance, self._builder.runs_here
        )
        generic = partial(self._builder.runner, generic=True)
        build = generic if stage.place == "generic" else self._builder.runner
        if (culprit := search.narrow(build)) is None:
            return False
        if stage.place == "generic" or search.fails(culprit, generic):
            detour = Detour("host", self._blame(search, culprit))
        else:
            detour = Detour("generic", "its fast schedule gets it wrong")
        cause = f"The fault is at {culprit}: {detour.reason}"
        self._count += 1
        if self._preparation.options.split != "auto" or is_strict():
            advice = 'With split="auto" and no strict mode, `compile` works around it.'
            raise kind(f"{error} {cause}. {advice} {culprit.save()}") from error.__cause__
        if self._count > _MOST_RECOVERIES:
            raise kind(f"{error} {cause}. {culprit.save()}") from error.__cause__
        log.warning("%s %s.", error, cause)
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
        self._preparation.report.note(f"{cause}, so it runs {way}. {culprit.save()}")
        return True

    def _blame(self, search: Bisection, culprit: Culprit) -> str:
        """Whose fault it is that nodes fail even with TVM's own loops."""
        if any(is_converted_by_us(node, search.sizes) for node in culprit.nodes):
            return "tvm_prep's own conversion gets it wrong"
        if search.fails(culprit, self._builder.plain_runner):
            return "TVM's importer gets it wrong"
        return "tvm_prep's back end gets it wrong"

    def _avoid(self, parts: list[Culprit], detour: Detour) -> None:
        self._detours |= {str(node.name): detour for part in parts for node in part.nodes}
        self._preparation.cut_into_stages(self._detours)
