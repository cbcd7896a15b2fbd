import subprocess
import sys

import pytest

from tests.support.runs import steps
from tests.support.sidecars import ROOT

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.parametrize("name", ["deepspeed", "accelerate", "lightning", "trainer", "trl"])
def test_the_example_runs_as_its_first_lines_say(run, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = ROOT / f"examples/with_{name}.py"
    launcher = TORCHRUN if "\ntorchrun " in script.read_text() else []
    done = subprocess.run([sys.executable, *launcher, script, run], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "Checkpoint(step=30" in done.stdout, done.stderr
    assert steps(run) == [20, 30]
