"""The cache: a bundle for each key. Bundles bring their own checksums, locks and atomic saves."""

import fcntl
import shutil
from contextlib import suppress
from pathlib import Path

from tvm_prep.errors import BundleError
from tvm_prep.report.record import Report
from tvm_prep.report.trace import ignoring, log
from tvm_prep.runtime import storage
from tvm_prep.runtime.contents import Contents


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "bundles"
        self._stored: set[str] = set()

    def restore(self, key: str, destination: Path) -> Report | None:
        """Put the cached bundle at `destination`. None if there is none, or it is damaged."""
        # A status must not depend on which of two equal jobs in a batch happened to end first.
        if key in self._stored:
            return None
        intact = False
        try:
            with storage.reading(self._folder / key) as contents:
                intact = True
                return deliver(contents, destination)
        except BundleError as error:
            log.debug("The cache entry is of no use: %s", error)
            if intact:
                raise
            return None

    def store(self, key: str, contents: Contents) -> None:
        self._stored.add(key)
        entry = self._folder / key
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("a") as lock:
            # Otherwise one batch could clear away the entry that another has just repaired.
            with ignoring("The file system cannot lock the cache", OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                storage.check_destination(entry)
            except BundleError as error:  # Too damaged to pass for a bundle.
                log.debug("The cache entry is replaced: %s", error)
                shutil.rmtree(entry, ignore_errors=True)
                entry.unlink(missing_ok=True)
            storage.write(contents, entry)


def deliver(contents: Contents, destination: Path) -> Report:
    """Save a bundle, unless the same one is there and whole."""
    current = None
    with suppress(BundleError), storage.reading(destination) as found:
        current = found.manifest
    if current != contents.manifest:
        storage.write(contents, destination)
    return Report.from_dict(contents.manifest.report)
