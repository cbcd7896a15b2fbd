"""A state machine over saving, crashing, rolling back, damage, pruning and resuming, against a model of the run."""

import errno
import itertools
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import streamckpt
from tests.campaign.crashes import version
from tests.support import runs
from tests.support.compare import assert_same
from tests.support.faults import flip, intercept
from tests.support.formats import read_json


class Run(RuleBasedStateMachine):
    """Each save has a number of its own, and the model knows its step and its parent."""

    def __init__(self):
        super().__init__()
        self.run, self.ckpt = Path(tempfile.mkdtemp()) / "run", None
        self.numbers, self.parents, self.present = itertools.count(1), {}, {}  # Present: step to number.
        self.at = self.step = 0
        self.crashed = set()
        self.unsynced = mock.patch("os.fsync")
        self.unsynced.start()

    def teardown(self):
        if self.ckpt:
            self.ckpt.__exit__(None, None, None)
        self.unsynced.stop()
        shutil.rmtree(self.run.parent)

    def branch(self):
        """The numbers that are present on the latest's branch, newest first."""
        number, found = max(self.present.values(), default=0), []
        while number:
            found += [number] * (number in self.present.values())
            number = self.parents[number]
        return found

    def retained(self, keep):
        others = sorted(set(self.present.values()) - set(self.branch()), reverse=True)
        return {step: number for step, number in self.present.items() if number in (self.branch() + others)[:keep]}

    @initialize(keep=st.sampled_from([None, 1, 2, 3]), incremental=st.booleans())
    def start(self, keep, incremental):
        self.keep, self.incremental = keep, incremental
        self.restart()

    def _enter(self):
        if self.ckpt:
            self.ckpt.__exit__(None, None, None)
        self.state = version(0)
        options = {"keep": self.keep, "incremental": self.incremental, "daemon": False}
        self.ckpt = streamckpt.Checkpointer(self.run, self.state, **options).__enter__()

    def _resumed(self, step, number):
        self.step, self.at = step, number
        assert step == next((step for step, each in self.present.items() if each == number), 0)
        assert_same(self.state, version(number))

    @rule()
    def restart(self):
        self._enter()
        self._resumed(self.ckpt.resume(), max(self.present.values(), default=0))

    def _save(self, ahead):
        number, self.step = next(self.numbers), self.step + ahead
        self.parents[number] = self.at
        self.state.update(version(number))
        return number

    @rule(ahead=st.integers(0, 2))
    def save(self, ahead):
        number = self._save(ahead)
        self.ckpt.save(self.step).wait()
        self.present[self.step] = self.at = number
        self.present, self.crashed = self.retained(self.keep), set()

    @rule(ahead=st.integers(0, 2), call=st.integers(0, 30))
    def crash(self, ahead, call):
        number, calls = self._save(ahead), itertools.count()

        def dead(*_):
            if next(calls) >= call:
                raise OSError(errno.EIO, "the machine is gone")

        with intercept(dead), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.ckpt.save(self.step).wait()
                reported = True
            except streamckpt.StorageError:
                reported = False
        found = self._found()
        self.crashed.add(self.step)
        if reported or found.get(self.step) == number:
            self.present[self.step] = number
            assert self.retained(self.keep).items() <= found.items() <= self.present.items()
            self.present = found
        self.restart()

    @precondition(lambda self: self.present)
    @rule(data=st.data(), anew=st.booleans())
    def roll_back(self, data, anew):
        step = data.draw(st.sampled_from(sorted(self.present)))
        if anew:
            self._enter()
        self._resumed(self.ckpt.resume(step), self.present[step])

    @precondition(lambda self: self.present)
    @rule(what=st.sampled_from(["meta.json", "receipt"]))
    def resume_past_damage(self, what):
        latest, *earlier = self.branch()
        folder = self.run / f"step-{max(self.present, key=self.present.get):08d}"
        attempt = read_json(folder / "meta.json")["head"]["attempt"]
        path = folder / (what if what == "meta.json" else "{job:06d}-{save:06d}/rank-00000.json".format(**attempt))
        flip(path, 100)
        self._enter()
        if earlier:
            with pytest.warns(streamckpt.CheckpointWarning, match="is damaged"):
                self._resumed(self.ckpt.resume(), earlier[0])
        else:
            with pytest.raises(streamckpt.CorruptCheckpointError):
                self.ckpt.resume()
        flip(path, 100)
        if not earlier:
            self._resumed(self.ckpt.resume(), latest)

    @precondition(lambda self: self.present)
    @rule(keep=st.integers(1, 3))
    def prune(self, keep):
        runs.prune(self.run, keep)
        # A crashed save of a step that exists might still be alive, so that step stays until the next commit.
        self.present = self.retained(keep) | {
            s: n for s, n in self._found().items() if s in self.crashed and s in self.present
        }

    def _found(self):
        states = {each.step: streamckpt.load(each.url).state for each in streamckpt.checkpoints(self.run)}
        for state in states.values():
            assert_same(state, version(state["n"]))
        return {step: state["n"] for step, state in states.items()}

    @invariant()
    def the_run_is_as_the_model_says(self):
        assert self._found() == self.present
