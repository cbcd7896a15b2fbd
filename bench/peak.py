"""The peak resident memory of a piece of code, as Linux counts it."""

import contextlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def peak_growth(result, key):
    """Sets result[key] to the kernel's high-water mark less the resident size at the start."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    yield
    result[key] = _status("VmHWM") - before


def in_new_process(function, *arguments):
    """So that memory which an earlier measurement freed neither hides growth nor saves page faults."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
