"""`streamckpt copy`."""

import shutil

import pytest
import torch

import streamckpt
from streamckpt.storage.local import LocalStorage
from tests.cli.runs import save_history
from tests.support.compare import assert_same
from tests.support.faults import flip
from tests.support.formats import read_tensors
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps


def _save_history_on_a_rank(url):
    save_history(url)  # The state is not sent back.


@pytest.mark.slow
def test_a_copy_between_any_urls_stands_alone(run, s3_run, tmp_path, call):
    passes_on_ranks(2, _save_history_on_a_rank, run)
    expected = streamckpt.load(run).state
    back = tmp_path / "back"

    assert call("copy", run, s3_run, "--json").json["url"] == f"{s3_run}/step-00000003"
    assert call("copy", f"{s3_run}/step-00000003", back).code == 0
    assert call("diff", run, back).code == 0
    assert call("diff", s3_run, back).code == 0

    older_step = call("copy", run, back, "--step", 2)
    assert older_step.code == 1
    assert "--overwrite" in older_step.err
    assert call("copy", run, run, "--overwrite").code == 2

    shutil.rmtree(run)
    alone = tmp_path / "alone"
    shutil.move(back / "step-00000003", alone)
    assert_same(torch.from_numpy(read_tensors(alone)["base"]), expected["base"])
    assert_same(streamckpt.load(alone).state, expected)
    assert streamckpt.verify(alone).metrics["loss"] == 1 / 3


def test_a_copy_of_a_damaged_source_is_not_committed(run, tmp_path, call):
    save_history(run)
    flip(next(run.glob("step-00000001/*/*.data")), 50)
    out = tmp_path / "out"

    assert call("copy", run, out).code == 3
    assert steps(out) == []


def test_a_copy_that_is_damaged_as_it_is_written_is_not_committed(run, tmp_path, call, monkeypatch):
    save_history(run)
    out = tmp_path / "out"
    real_stream = LocalStorage._stream

    async def stream_and_damage(self, key, blocks):
        await real_stream(self, key, blocks)
        flip(out / key, 50)

    monkeypatch.setattr(LocalStorage, "_stream", stream_and_damage)
    assert call("copy", run, out).code == 3
    assert steps(out) == []
