"""Incremental saves, which refer to the chunks of earlier ones."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from streamckpt.format.codec import chunk_codec
from tests.support.compare import assert_same
from tests.support.faults import data_reads, flip, intercept
from tests.support.formats import read_json, read_tensors
from tests.support.ranks import passes_on_ranks
from tests.support.runs import files, noise, prune, steps

pytestmark = [pytest.mark.usefixtures("mode"), pytest.mark.hooks_storage]
MIB = 1 << 18  # In elements.


def version(number, frozen=2 * MIB, changing=MIB // 8):
    """A state with a tensor that is always the same, and one that differs for each `number`. Sizes are in elements."""
    return {"frozen": noise(0, frozen), "changing": noise(number, changing)}


def train(url, numbers, sizes=(), **options):
    """Runs one job that saves version n as step n, for each of `numbers`. Returns how many bytes each save wrote."""
    state = version(99, *sizes)
    with Checkpointer(url, state, incremental=True, **options) as ckpt:
        ckpt.resume()
        handles = []
        for number in numbers:
            state.update(version(number, *sizes))
            handles.append(ckpt.save(number))
    return [handle.stats.stored_bytes for handle in handles]


def named_files(run):
    """The data files that the receipts of committed steps name."""
    names = set()
    for meta in run.glob("*/meta.json"):
        for receipt in meta.parent.glob("*/rank-*.json"):
            names.update(name for name, _ in read_json(receipt)["body"]["files"])
    return names


def data_files(url):
    """The size of each data file of a run, by its name."""
    return {name: size for name, size in files(url).items() if name.endswith(".data")}


def _train_last_layer(url, first):
    """Trains two steps from step `first` on, with all other layers frozen. Returns the checkpoints and the weights."""
    torch.manual_seed(0)
    frozen = [nn.Linear(512, 512).requires_grad_(False) for _ in range(8)]
    model = nn.Sequential(*frozen, nn.Linear(512, 40))
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.1)
    with Checkpointer(url, {"model": model, "optim": optimizer}, every=1, incremental=True, keep=2) as ckpt:
        for _ in ckpt.steps(first + 2):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            dist.barrier()
        ckpt.wait()
        return streamckpt.checkpoints(url), dict(model.state_dict())


def test_with_a_frozen_base_later_saves_write_under_3_percent_also_after_a_restart(disk_or_s3):
    (first, second), _ = passes_on_ranks(2, _train_last_layer, disk_or_s3, 0)[0]
    later, expected = passes_on_ranks(2, _train_last_layer, disk_or_s3, 2)[0]
    assert [each.step for each in later] == [3, 4]
    assert first.referenced_bytes == 0
    for each in (second, *later):
        assert each.stored_bytes < 0.03 * first.stored_bytes < 0.04 * each.referenced_bytes
    for url in (disk_or_s3, later[-1].url):
        assert_same(dict(streamckpt.load(url).state["model"]), expected)


def test_unchanged_chunks_are_neither_encoded_nor_read_and_references_go_straight_to_data(run, monkeypatch):
    train(run, [1, 2])
    encode_batch = chunk_codec.encode_batch
    encoded_sizes = []

    def encode_and_note(chunks, *arguments, **options):
        encoded_sizes.extend(len(chunk.data) for chunk in chunks)
        return encode_batch(chunks, *arguments, **options)

    monkeypatch.setattr(chunk_codec, "encode_batch", encode_and_note)
    state = version(0)
    with Checkpointer(run, state, incremental=True) as ckpt:
        ckpt.resume()
        state.update(version(3))
        with data_reads() as read_sizes:
            ckpt.save(3).wait()
    assert encoded_sizes == [MIB // 2]  # The bytes of the changing tensor.
    assert max(read_sizes) <= 2  # Only enough to see that a file is complete.
    shutil.rmtree(run / "step-00000002")
    assert_same(torch.from_numpy(read_tensors(run / "step-00000003")["frozen"]), version(3)["frozen"])


def test_retention_keeps_exactly_the_files_that_are_referenced(run):
    for number in range(1, 5):
        train(run, [number], keep=2)
        assert set(data_files(run)) == named_files(run)
    assert steps(run) == [3, 4]
    assert len(data_files(run)) == 3
    with pytest.warns(streamckpt.CheckpointWarning, match="will delete step 3"), Checkpointer(run, {}, keep=1) as ckpt:
        ckpt.save(5)
    assert sorted(path.name for path in run.iterdir()) == ["jobs", "step-00000005"]


def test_a_small_live_chunk_does_not_pin_a_large_file(run):
    written = train(run, range(1, 6), (MIB, 5 * MIB), keep=1)
    assert [round(size / (1 << 20)) for size in written] == [6, 5, 6, 5, 5]
    assert round(sum(data_files(run).values()) / (1 << 20)) == 6
    assert_same(streamckpt.load(run).state, version(5, MIB, 5 * MIB))


def test_saving_the_same_step_again_keeps_what_it_refers_to(disk_or_s3):
    assert train(disk_or_s3, [1, 1, 1])[-1] < 20_000
    assert_same(streamckpt.load(disk_or_s3).state, version(1))


@pytest.mark.thread_only
def test_nothing_refers_into_a_checkpoint_that_failed_to_load(run):
    streamckpt.save(run, version(1) | {"frozen": noise(7, 2 * MIB)}, 1)
    train(run, [2])
    flip(next(run.glob("step-00000002/*/*.data")), 1000)
    with pytest.warns(CheckpointWarning, match="damaged"):
        train(run, [3])
    assert_same(streamckpt.load(run).state, version(3))


@pytest.mark.parametrize("harm", [lambda path: flip(path, 1000), lambda path: path.unlink()], ids=["flip", "unlink"])
def test_a_base_that_this_job_has_not_read_is_checked_before_it_is_used(run, harm):
    stats = [streamckpt.save(run, version(number), number, incremental=True) for number in (1, 2)]
    assert stats[1].stored_bytes < stats[0].stored_bytes / 10
    harm(next(run.glob("step-00000001/*/*.data")))
    streamckpt.save(run, version(3), 3, incremental=True)
    assert_same(streamckpt.load(run).state, version(3))


@pytest.mark.parametrize("what", ["*/*.data", "meta.json"])
def test_references_are_checked_again_at_the_commit(run, what):
    def take_away(call, key, *_):
        if call == "put" and key.startswith("step-00000002") and key.endswith("rank-00000.json"):
            next((run / "step-00000001").glob(what)).unlink()

    with Checkpointer(run, version(1), incremental=True) as ckpt:
        ckpt.save(1).wait()
        with intercept(take_away), pytest.raises(streamckpt.CheckpointNotFoundError, match="deleted meanwhile"):
            ckpt.save(2).wait()
        ckpt.save(3)
    assert 2 not in steps(run)
    assert_same(streamckpt.load(run).state, version(1))


def test_a_prune_between_that_check_and_the_commit_keeps_the_referenced_files(run):
    train(run, [1])
    streamckpt.save(run, {}, 2)

    def prune_now(call, key, *_):
        if (call, key) == ("put", "step-00000003/meta.json"):
            assert prune(run, 1).removed == [1]

    with Checkpointer(run, version(0), incremental=True) as ckpt, intercept(prune_now):
        ckpt.resume(1)
        ckpt.save(3).wait()
    assert streamckpt.checkpoints(run)[-1].referenced_bytes
    assert_same(streamckpt.load(run).state, version(1))


@pytest.mark.thread_only
@pytest.mark.slow
def test_a_folder_that_is_taken_out_of_its_run_says_what_to_do(any_url, tmp_path, run):
    train(any_url, [1, 2])
    assert_same(streamckpt.load(f"{any_url}/step-00000002").state, version(2))
    if run.exists():
        shutil.copytree(run / "step-00000002", tmp_path / "alone")
        with pytest.raises(streamckpt.CorruptCheckpointError, match="streamckpt copy"):
            streamckpt.load(tmp_path / "alone")
