"""One seed: its graph, how it is compiled, the verdict, and a smaller graph that fails too."""

import contextlib
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import onnx

import tvm_prep
from tests.cpu.kernel_check import targets_that_run_here
from tests.fuzz import trust
from tests.fuzz.data import FEEDS, SAMPLE
from tests.fuzz.graph import Graph, Growing, RejectedError
from tests.fuzz.steps import DTYPES, NETWORK_STEPS, STEPS
from tests.routes import ROUTES
from tvm_prep.cpu.target import Machine

FEWEST_NODES, MOST_NODES = 3, 15
FAULTS = ("wrong", "crash", "internal error")
# The tiles of AVX-512. LLVM splits their vectors for whatever this machine has.
WIDE = "16 lanes"


@dataclass(frozen=True)
class Trial:
    graph: Graph
    route: str
    target: str
    threads: int

    def __str__(self):
        text = onnx.printer.to_text(self.graph.model())
        return f"{self.route}, {self.target}, {self.threads} threads\n{text}"


def trial_of(seed):
    random = np.random.default_rng(seed)
    route = str(random.choice(["bundle", "bundle", "cpu_pipeline", "cpu_pipeline", "plain_tvm"]))
    target = str(random.choice([*targets_that_run_here(), WIDE]))
    with np.errstate(all="ignore"):
        while not (graph := _grown(random, is_open=random.random() < 0.7)):
            pass
    return Trial(graph, route, target, int(random.integers(1, 3)))


def _grown(random, is_open):
    symbols = {
        name: [int(random.integers(2, 7)), *random.permutation([0, 1, 3, 11]).tolist()]
        for name in ("n", "m")
    }
    g = Growing(random, symbols)
    sizes = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 19] * 3 + [0, 33, 70] + [*symbols] * 10 * is_open
    is_network = g.chance(0.25)
    if is_network:
        space = [g.choose(*[3, 5, 8, 13], *[*symbols] * is_open) for _ in range(g.choose(1, 2, 2))]
        g.input("float32", [g.choose(1, 2, *["n"] * is_open), g.choose(1, 3, 8, 12, 17), *space])
    for _ in range(0 if is_network else g.choose(1, 1, 2)):
        dims = [g.choose(*sizes) for _ in range(g.choose(0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4))]
        if np.prod([11 if dim in symbols else dim for dim in dims]) > 20_000:
            return None
        g.input(g.choose(*DTYPES), dims)
    wanted = g.between(FEWEST_NODES, MOST_NODES)
    for _ in range(200):
        kept = len(g.nodes), len(g.values)
        try:
            g.choose(*NETWORK_STEPS if is_network else STEPS)(g)
        except RejectedError:
            del g.nodes[kept[0] :], g.values[kept[1] :]
        if len(g.nodes) >= wanted:
            break
    nodes = g.nodes[:MOST_NODES]
    read = {value for node in nodes for value in node.inputs}
    made = [value for node in nodes for value in node.outputs]
    graph = Graph(nodes, [value for value in made if value not in read or g.chance(0.1)])
    return graph if len(nodes) >= FEWEST_NODES else None


def judge(trial):
    """A verdict and its reason. The verdicts that are not in FAULTS are "right" and "refused"."""
    graph = trial.graph
    try:
        run = _compiled(trial)
    except tvm_prep.VerificationError as error:
        return "wrong", str(error)
    except tvm_prep.PrepError as error:
        is_ours = isinstance(error, tvm_prep.InternalError) or "tvm_prep's" in str(error)
        return "internal error" if is_ours else "refused", str(error)
    except Exception as error:
        return "internal error", repr(error)
    values = [value for node in graph.nodes for value in node.outputs]
    for feed in range(FEEDS):
        if any(array is None for array in graph.feeds(feed).values()):
            continue
        has_answer = all(value.arrays[feed] is not None for value in values)
        try:
            results = run(graph.feeds(feed))
        except Exception as error:
            if trial.route == "bundle" and not isinstance(error, tvm_prep.PrepError):
                return "internal error", f"feed {feed}: {error!r}"
            if has_answer and all(value.trusted[feed] for value in values):
                return "wrong", f"feed {feed} has an answer, but raises {error!r}"
            continue
        for value, actual in zip(graph.outputs, results, strict=True):
            binds = has_answer and value.trusted[feed]
            if binds and (difference := trust.difference(value, feed, np.asarray(actual))):
                return "wrong", f"feed {feed}, {value.name}: {difference}"
    return "right", ""


def _compiled(trial):
    target, graph = trial.target, trial.graph
    is_fixed = all(isinstance(dim, int) for value in graph.inputs() for dim in value.input_dims())
    options = {"samples": [graph.feeds(SAMPLE)], "freeze": is_fixed}
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        if target == WIDE:
            stack.enter_context(
                mock.patch.object(Machine, "of", lambda _: Machine(16, 32, 1 << 20))
            )
            target = "native"
        return ROUTES[trial.route](graph.model(), target, trial.threads, strict=True, **options)


def shrunk(trial, verdict):
    """A trial with the same verdict, from which no output and no node can be taken."""
    for graph in _smaller(trial.graph):
        if (
            graph.inputs()
            and _size(graph) < _size(trial.graph)
            and judge(smaller := replace(trial, graph=graph))[0] == verdict
        ):
            return shrunk(smaller, verdict)
    return trial


def _size(graph):
    return len(graph.nodes), len(graph.outputs)


def _smaller(graph):
    made = [value for node in graph.nodes for value in node.outputs]
    for value in made:
        yield replace(graph, outputs=[value]).pruned()
    for value in graph.outputs if len(graph.outputs) > 2 else ():
        yield replace(graph, outputs=[v for v in graph.outputs if v is not value]).pruned()
    for node in reversed(graph.nodes):  # Its results become inputs.
        if not set(node.outputs) & set(graph.outputs):
            yield replace(graph, nodes=[n for n in graph.nodes if n is not node]).pruned()
