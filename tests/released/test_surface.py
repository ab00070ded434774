"""What a released program may rely on is still there. `surface.txt` may only grow."""

import json
import subprocess
import sys

import pytest

import tvm_prep
from tests.released.surface import SMALL, listed, surface


def test_the_surface_is_the_listed_one():
    now = surface()
    assert sorted(listed() - now) == [], "These were released, and must keep working."
    assert sorted(now - listed()) == [], "Add these with `python -m tests.released.surface`."


def test_skip_takes_every_released_name():
    names = [line.split()[-1] for line in listed() if line.startswith("skip takes")]
    assert tvm_prep.prepare(SMALL, skip=names).report.verification.status == "passed"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--version"], 0), (["inspect", __file__], 1), (["run", "absent.bundle"], 2)],
)
def test_exit_statuses(arguments, status):
    done = subprocess.run([sys.executable, "-m", "tvm_prep", *arguments], capture_output=True)
    assert done.returncode == status, done.stderr


def test_the_schema_module_prints_the_schema():
    printed = subprocess.check_output([sys.executable, "-m", "tvm_prep.batch.schema"])
    assert "jobs" in json.loads(printed)["properties"]
