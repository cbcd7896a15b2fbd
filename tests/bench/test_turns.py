"""A contender's turn in bench.peers: what is charged to a save, and what is checked."""

import subprocess
import sys

import pytest

from bench import cpu_time, earlier, training_loop
from bench.races import Effort
from bench.training_loop import SaveStretch
from tests.support.ranks import passes_on_ranks, run_script

_HELPER = """
import sys, time
while time.process_time() < 0.3:
    pass
print(flush=True)
sys.stdin.read()
"""


def test_a_save_is_charged_all_that_its_stretch_took_beyond_the_steps():
    stretches = [
        SaveStretch(steps=2, seconds=3.0, blocks=0.1, step_cpu=2.5, all_cpu=4.5),
        SaveStretch(steps=4, seconds=6.0, blocks=0.1, step_cpu=4.5, all_cpu=8.5),
    ]
    cost = training_loop.cost_of_a_save(stretches, quiet_steps=[0.5, 1.0, 1.5])
    assert cost == {"lost": 1.5, "stalled": 1.0, "save cpu": 3.0}


def _busy_helper():
    """Starts a process, and returns it once it has spent 0.3 CPU seconds. It ends when its input is closed."""
    helper = subprocess.Popen([sys.executable, "-c", _HELPER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    helper.stdout.readline()
    return helper


def test_a_helper_process_counts_while_it_lives_and_after_it_has_ended():
    samples = []
    with cpu_time.counted(samples):
        helper = _busy_helper()
    helper.communicate()
    with cpu_time.counted(samples):
        _busy_helper().communicate()
    assert min(samples) > 0.25


def _turn(folder, effort, tears):
    import torch

    from bench import contenders, trial, work

    class Torn(contenders.TorchSave):
        """It writes the state as it is when the save is waited for, not as it was at the call."""

        def start(self, step):
            self._step = step

        def wait(self):
            super().start(self._step)

    weights = torch.ones(1000)
    job = work.Work({"tensors": {"weights": weights}}, step=lambda contender: weights.add_(1))
    kind = Torn if tears else contenders.TorchSave
    plan = trial.Trial("tiny", kind.__name__, effort, folder, {}, cache=None, release_tree=None, device="cpu")
    return trial.Turn(plan, job, kind(folder, {}, job.state)).run()


@pytest.mark.slow
def test_a_turn_gives_one_cost_for_its_loop_and_keeps_the_first_save_apart(tmp_path):
    effort = Effort(rounds=1, loop_saves=3, idle_saves=2, loads=4)
    (samples,) = passes_on_ranks(1, _turn, str(tmp_path), effort, False)
    counts = {measure: len(values) for measure, values in samples.items()}
    expected = {"lost": 1, "save cpu": 1, "first blocks": 1, "blocks": 5, "durable": 2, "load": 5, "load cpu": 5}
    assert expected.items() <= counts.items()
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000006"]


@pytest.mark.slow
def test_a_save_that_training_tore_fails_the_turn_though_a_sound_idle_save_follows(tmp_path):
    with pytest.raises(AssertionError, match="Torn did not give back the state as it was at the call"):
        passes_on_ranks(1, _turn, str(tmp_path), Effort(rounds=1, loop_saves=1, idle_saves=1), True)


@pytest.mark.slow
def test_the_release_saves_and_loads_with_no_module_of_this_tree(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", earlier.FIRST_RELEASE], cwd=earlier.ROOT).returncode:
        pytest.skip("this checkout lacks the first release")
    if sys.version_info < (3, 14):
        pytest.importorskip("backports.zstd")
    earlier.check_out(earlier.FIRST_RELEASE, tmp_path)
    done = run_script(
        """
        import sys, torch
        from bench import contenders

        tree = sys.argv[1]
        state = {"weights": torch.ones(1000)}
        release = contenders.Release(f"{tree}/run", {}, state, tree=tree)
        release.start(1)
        release.wait()
        state["weights"].zero_()
        release.load(1, state)
        assert state["weights"].sum() == 1000
        assert type(release._ckpt).__module__ == "streamckpt.checkpointer"
        for name, module in list(sys.modules.items()):
            assert not name.startswith("streamckpt") or module.__file__.startswith(tree), name
        """,
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
