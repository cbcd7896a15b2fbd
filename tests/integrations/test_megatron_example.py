"""The example is written for GPUs, so it runs through the patches that put Megatron on the CPU."""

import subprocess
import sys

from tests.integrations.test_examples import TORCHRUN
from tests.support.runs import steps
from tests.support.sidecars import ROOT


def test_the_example_runs_as_its_first_lines_say(run):
    program = ["-m", "tests.support.megatron_cpu", ROOT / "examples/with_megatron.py", run]
    done = subprocess.run([sys.executable, *TORCHRUN, *program], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "Checkpoint(step=30" in done.stdout, done.stderr
    assert steps(run) == [20, 30]
