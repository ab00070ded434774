"""Saving loses nothing, whatever happens meanwhile."""

import itertools
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_prep
from tests.runtime.samples import (
    assert_is_dense,
    compiled_dense,
    dense_feeds,
    python_command,
    run_python,
)
from tvm_prep import BundleError

# Dies, with no chance to clean up, just before its nth change to the file system.
SAVE_AND_DIE = """
    import os, signal, tvm_prep
    model, steps = tvm_prep.load(sys.argv[1]), int(sys.argv[3])

    def count(event, arguments):
        global steps
        if event in ("os.rename", "os.remove") and os.path.exists(arguments[0]):
            steps -= 1
            if steps < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    model.save(sys.argv[2])
"""


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def seed_of(bundle):
    """Which of the two dense models a bundle holds. It must be wholly one of them."""
    actual = tvm_prep.load(bundle, threads=1).run(None, dense_feeds())[0]
    (seed,) = (
        seed
        for seed in (0, 1)
        if np.array_equal(actual, compiled_dense(seed).run(None, dense_feeds())[0])
    )
    return seed


def test_a_killed_save_leaves_the_old_bundle_or_the_new_one(bundle, tmp_path):
    compiled_dense(1).save(tmp_path / "new")
    before, found = snapshot(bundle), []
    for steps in itertools.count():
        done = subprocess.run(python_command(SAVE_AND_DIE, tmp_path / "new", bundle, steps))
        found.append(seed_of(bundle))
        if done.returncode == 0:
            break
        assert done.returncode == -signal.SIGKILL
        compiled_dense(0).save(bundle)
        assert snapshot(bundle) == before, "the next save clears what the killed one left"
    assert found[:3] == [0, 0, 0]
    assert found[-2:] == [1, 1]


def test_a_killed_first_save_leaves_no_bundle(bundle, tmp_path):
    done = subprocess.run(python_command(SAVE_AND_DIE, bundle, tmp_path / "copy", 3))
    assert done.returncode == -signal.SIGKILL
    assert not (tmp_path / "copy").exists()


def test_a_failed_write_changes_nothing(bundle, tmp_path):
    compiled_dense(1).save(tmp_path / "new")
    before = snapshot(bundle)
    script = """
        import resource, tvm_prep
        model = tvm_prep.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for path in sys.argv[2:]:
            try:
                model.save(path)
            except tvm_prep.BundleError as error:
                print(error)
    """
    assert run_python(script, tmp_path / "new", bundle, tmp_path / "copy").count("too large") == 2
    assert snapshot(bundle) == before
    assert {path.name for path in tmp_path.iterdir()} == {"dense", "new"}


def test_replacing_a_bundle_spares_other_files_and_running_models(bundle, tmp_path):
    running = tvm_prep.load(bundle)
    (bundle / "notes.txt").write_text("mine")
    compiled_dense(1).save(bundle)
    assert (bundle / "notes.txt").read_text() == "mine"
    assert len(snapshot(bundle)) == 5
    assert_is_dense(tvm_prep.load(bundle), seed=1)
    assert_is_dense(running, seed=0)
    running.save(tmp_path / "a" / "b")
    assert_is_dense(tvm_prep.load(tmp_path / "a" / "b"), seed=0)


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_never_replaces_what_is_not_a_bundle(tmp_path, name):
    (tmp_path / name).write_text('{"name": "mine"}')
    for path in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(BundleError, match="Choose another path"):
            compiled_dense().save(path)
    assert snapshot(tmp_path) == {name: b'{"name": "mine"}'}


def test_saves_into_an_empty_folder_and_over_a_damaged_bundle(tmp_path):
    compiled_dense().save(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"{")
    compiled_dense().save(tmp_path)
    assert_is_dense(tvm_prep.load(tmp_path))


def test_saves_and_loads_at_the_same_time(tmp_path):
    models = [compiled_dense(0), compiled_dense(1)]

    def save_and_load(turn):
        models[turn % 2].save(tmp_path / "b")
        return seed_of(tmp_path / "b")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(24))) <= {0, 1}
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    assert len(snapshot(tmp_path / "b")) == 4
