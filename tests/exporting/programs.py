"""Running an exported folder's program, and building other programs against it."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def call_run(folder, arrays, *flags, prefix=()):
    """The finished process and the outputs, from an empty environment and another directory."""
    with tempfile.TemporaryDirectory() as scratch:
        files = ["-" if array is None else f"{place}.npy" for place, array in enumerate(arrays)]
        for file, array in zip(files, arrays, strict=True):
            if array is not None:
                np.save(Path(scratch, file), array)
        command = [*prefix, Path(folder, "run").absolute(), "-o", "out/new", *flags, *files]
        done = subprocess.run(command, cwd=scratch, env={}, capture_output=True, text=True)
        count = len(list(Path(scratch).glob("out/new/*")))
        return done, [np.load(Path(scratch, f"out/new/{place}.npy")) for place in range(count)]


def outputs_of(folder, feeds, *flags, prefix=()):
    done, outputs = call_run(folder, list(feeds.values()), *flags, prefix=prefix)
    assert done.returncode == 0, done.stderr
    return outputs


def needs_of(binary):
    """The libraries that a file needs, and the newest glibc that it asks for."""
    words = subprocess.check_output(["objdump", "-p", binary], text=True).split()
    needed = {words[place + 1] for place, word in enumerate(words) if word == "NEEDED"}
    versions = (word.removeprefix("GLIBC_") for word in words if word.startswith("GLIBC_"))
    return needed, max(tuple(map(int, version.split("."))) for version in versions)
