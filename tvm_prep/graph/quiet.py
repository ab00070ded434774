"""Silence for libraries that print from both Python and C++."""

import gc
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from tvm_prep.report.trace import log_held_back

# Descriptors belong to the process: threads that restored them out of order would lose them.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    """Discard warnings, standard output and standard error while the block runs."""
    with log_held_back(), _ONE_AT_A_TIME, ExitStack() as stack:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        sink = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.enter_context(redirect_stdout(sink))
        stack.enter_context(redirect_stderr(sink))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            yield
        except Exception as error:
            # A half-built TVM function complains when it is freed, so that must happen here.
            cause: BaseException | None = error
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            gc.collect()
            raise
