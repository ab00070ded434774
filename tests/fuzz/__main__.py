"""Compare tvm_prep with ONNX Runtime on random graphs.

python -m tests.fuzz [--first SEED] [--count N] [--workers N] [--no-shrink]
"""

import argparse
import os
import secrets
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.workers import Worker, serve
from tests.fuzz.trial import FAULTS, judge, shrunk, trial_of


def answer(seed, shrinks):
    trial = trial_of(seed)
    verdict, reason = judge(trial)
    if verdict == "right" or not shrinks:
        return verdict, reason
    trial = shrunk(trial, verdict)
    return verdict, f"{judge(trial)[1]}\n{trial}"


def run(seeds, workers, shrinks=True):
    """The number of graphs with each verdict. Every one that is not right is printed."""
    waiting, verdicts = iter(seeds), []

    def work(scratch):
        # With MALLOC_PERTURB_, memory that nothing has written does not happen to hold zeros.
        worker = Worker("tests.fuzz", {"TMPDIR": scratch, "MALLOC_PERTURB_": "85"}, patience=120)
        for seed in waiting:
            verdict, reason = worker.ask(seed, shrinks)
            verdicts.append(verdict)
            if verdict != "right":
                print(f"Seed {seed}: {verdict}. {reason}\n", flush=True)
        worker.close()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, [scratch] * workers))
    return Counter(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, help="the first seed; by default a random one")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--no-shrink", action="store_true", help="print only the reasons")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(answer)
        return 0
    first = secrets.randbelow(10**9) if arguments.first is None else arguments.first
    print(f"Seeds {first} to {first + arguments.count - 1}", flush=True)
    counts = run(range(first, first + arguments.count), arguments.workers, not arguments.no_shrink)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", *FAULTS)))
    return int(any(counts[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
