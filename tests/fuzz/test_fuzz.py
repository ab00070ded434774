"""A quick, seeded run of the fuzzer, and proof that it can fail."""

import numpy as np

from tests.fuzz.__main__ import run
from tests.fuzz.trial import judge, shrunk, trial_of
from tests.routes import ROUTES
from tests.support import run_ort


def test_random_graphs():
    assert run(range(40), workers=1) == {"right": 40}


def test_a_fault_is_found_on_other_feeds_and_shrunk(monkeypatch):
    def blind_to_nan(model, *_, **__):
        return lambda feeds: run_ort(model, {k: np.nan_to_num(v) for k, v in feeds.items()})

    for route in ROUTES:
        monkeypatch.setitem(ROUTES, route, blind_to_nan)
    trials = (trial_of(seed) for seed in range(40))
    trial = next(t for t in trials if len(t.graph.nodes) > 5 and judge(t)[0] == "wrong")
    assert judge(trial)[1].startswith("feed 3")
    assert len(shrunk(trial, "wrong").graph.nodes) == 1
