"""An earlier commit beside this tree, for the benchmarks that take turns with it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from bench.gpu.prepare import build_kernel

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "6a9f24b"


def add_option(parser):
    parser.add_argument(
        "--against", default=FIRST_RELEASE, help="the commit to compare with; the first release by default"
    )


def check_out(commit, folder):
    """Unpacks a commit into `folder`, and builds its kernel."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    build_kernel(folder)


def environment_of(tree):
    """The environment in which a process imports the streamckpt of `tree`."""
    return os.environ | {"PYTHONPATH": f"{tree}:{tree}/daemon"}


def import_from(tree):
    """Imports and returns the streamckpt of `tree`. From then on this process imports no module of any other."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("streamckpt", "streamckpt_daemon"):
            del sys.modules[name]
    sys.path[:0] = [str(tree), f"{tree}/daemon"]
    library = importlib.import_module("streamckpt")
    if not Path(library.__file__).is_relative_to(tree):
        raise ImportError(f"{tree} has no streamckpt; found {library.__file__}")
    for name in library.__all__:  # They are imported on first use, which must not be timed.
        getattr(library, name)
    return library
