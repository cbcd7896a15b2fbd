"""The position in the data: a resumed loader gives the batches that an unbroken run would have had."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import streamckpt
from streamckpt import Checkpointer
from tests.support import models
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes)")
TOTAL = 11  # An epoch has 4 batches.


class Numbers(Dataset):
    def __init__(self, noisy=False):
        self.noisy = noisy

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index + self.noisy * (torch.rand(()).item() + random.random()) / 2


class Shuffled(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(11), 11))


def distributed():
    return DistributedSampler(Numbers(), num_replicas=1, rank=0)


def forked(kind, data, **options):
    return kind(data, 3, num_workers=2, multiprocessing_context="fork", **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Numbers(noisy=True), 3, shuffle=True),
    "own generator": lambda: DataLoader(
        Numbers(), 3, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(9))
    ),
    "weighted": lambda: DataLoader(Numbers(), 3, sampler=WeightedRandomSampler([1.0] * 11, 11)),
    "set_epoch": lambda: DataLoader(Numbers(), 3, sampler=distributed()),
    "iterable": lambda: DataLoader(Shuffled(), 3),
    "workers": lambda: forked(DataLoader, Numbers(noisy=True), shuffle=True),
    "persistent workers": lambda: forked(DataLoader, Numbers(), shuffle=True, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Numbers(noisy=True), 3, shuffle=True),
    "stateful own generator": lambda: StatefulDataLoader(
        Numbers(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stateful set_epoch": lambda: StatefulDataLoader(Numbers(), 3, sampler=distributed()),
    "stateful workers": lambda: forked(StatefulDataLoader, Numbers(), shuffle=True),
    "stateful workers set_epoch": lambda: forked(StatefulDataLoader, Numbers(), sampler=distributed()),
    "stateful persistent": lambda: forked(StatefulDataLoader, Numbers(), shuffle=True, persistent_workers=True),
}


def set_epoch(loader, epoch):
    for owner in (loader.sampler, loader.dataset):
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)


def plain_loops(loader):
    for epoch in itertools.count():
        set_epoch(loader, epoch)
        yield from loader


def note(batch):
    """The batch, and the random numbers that a step would draw after it."""
    return batch.tolist(), torch.rand(()).item(), random.random()


def _resumes_anywhere(name, run):
    models.seed(0)
    expected = [note(batch) for batch in itertools.islice(plain_loops(LOADERS[name]()), TOTAL)]
    models.seed(0)
    with Checkpointer(run, {}, every=1) as ckpt:
        assert [note(batch) for _, batch in ckpt.batches(LOADERS[name](), TOTAL)] == expected
    for start in (2, 4, 5, 8):
        models.seed(start)
        loader = LOADERS[name]()
        with Checkpointer(run, {}, every=1) as ckpt:
            ckpt.resume(start)
            assert [note(batch) for _, batch in ckpt.batches(loader, TOTAL)] == expected[start:], start


@pytest.mark.parametrize("name", LOADERS)
def test_batches_equals_plain_loops_from_any_step(name, run):
    # Each resumed job saves the later steps again, so the last ones resume from a job that had itself resumed.
    passes_on_ranks(0, _resumes_anywhere, name, run)


def _own_loop(name, run):
    def job(start, init):
        models.seed(init)
        loader = LOADERS[name]()
        seen = []
        state = {"loader": loader, "epoch": 0}
        with Checkpointer(run, state) as ckpt:
            step = ckpt.save(0).step if start is None else ckpt.resume(start)
            while state["epoch"] < 3:
                set_epoch(loader, state["epoch"])
                for batch in loader:
                    seen.append(note(batch))
                    step += 1
                    if step != 8:
                        ckpt.save(step)
                state["epoch"] += 1
                if step == 8:
                    ckpt.save(step)  # Between two epochs.
        return seen

    models.seed(0)
    expected = [note(batch) for batch in itertools.islice(plain_loops(LOADERS[name]()), 12)]
    assert job(None, 0) == expected
    for start in (0, 2, 4, 6, 8):
        assert job(start, 1) == expected[start:], start


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOADERS if name.startswith("stateful")])
def test_a_stateful_loader_in_the_state(name, run):
    passes_on_ranks(0, _own_loop, name, run)


def test_a_stateful_loader_is_not_read_again_from_the_start(run):
    reads = []

    class Watched(Numbers):
        def __getitem__(self, index):
            reads.append(index)
            return index

    for total in (3, 4):
        reads.clear()
        with Checkpointer(run, {}) as ckpt:
            list(ckpt.batches(StatefulDataLoader(Watched(), 1), total))
    assert reads == [3]


def test_a_running_loader_is_refused(run):
    loader = LOADERS["stateful"]()
    streamckpt.save(run, {"loader": loader})
    next(iter(loader))
    with Checkpointer(run, {"loader": loader}) as ckpt, pytest.raises(streamckpt.UsageError, match="already running"):
        ckpt.resume()


def test_accumulation_crosses_epochs(run):
    seen = []
    for total in (2, 3):
        with Checkpointer(run, {}) as ckpt:
            seen += ckpt.batches("abcde", total, accumulate=3)
    assert seen == [(0, list("abc")), (1, list("dea")), (2, list("bcd"))]


def test_a_position_that_cannot_be_kept_is_reported(tmp_path):
    with Checkpointer(tmp_path / "a", {}) as ckpt:
        list(ckpt.batches("abcde", 4))
    with (
        Checkpointer(tmp_path / "a", {}) as ckpt,
        pytest.warns(streamckpt.CheckpointWarning, match="has 2 batches, not the 5"),
        pytest.raises(streamckpt.StateMismatchError, match="had taken 4 batches"),
    ):
        list(ckpt.batches("ab", 5))
    streamckpt.save(tmp_path / "b", {}, 4)
    with Checkpointer(tmp_path / "b", {}) as ckpt, pytest.warns(streamckpt.CheckpointWarning, match="no position"):
        assert list(ckpt.batches("abc", 5)) == [(4, "a")]


@pytest.mark.parametrize("start", [2, 3, 5])
def test_the_position_goes_to_the_loop_that_saved_it(run, start):
    def job(resume):
        with Checkpointer(run, {}, every=1) as ckpt:
            ckpt.resume(resume)
            return [batch for loader, total in (("ab", 3), ("uvwxyz", 7)) for _, batch in ckpt.batches(loader, total)]

    assert job(None) == list("abauvwx")
    assert job(start) == list("abauvwx")[start:]


class OwnOrder:
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        return iter(self.rng.permutation(5).tolist())


@pytest.mark.parametrize("where", ["sampler", "wrapped", "state"])
def test_a_generator_of_the_loaders_own_is_replayed(run, where):
    def job(resume):
        rng = np.random.default_rng(resume or 0)
        if where == "state":
            state = {"rng": rng}
            loader = DataLoader(range(5), None, collate_fn=lambda n: n + rng.random())
        else:
            state = {}
            loader = DataLoader(range(5), None, sampler=OwnOrder(rng))
        with Checkpointer(run, state, every=1) as ckpt:
            ckpt.resume(resume)
            return list(ckpt.batches(tqdm(loader, disable=True) if where == "wrapped" else loader, 14))

    unbroken = job(None)
    assert job(7) == unbroken[7:]


@pytest.mark.parametrize("same", [False, True])
def test_a_saved_position_goes_back_to_the_loop_that_it_came_from(run, same):
    def job(resume=None):
        first = list(range(10))
        with Checkpointer(run, {}, every=1) as ckpt:
            ckpt.resume(resume)
            seen = [batch for _, batch in ckpt.batches(first, 3)] + [None for _ in ckpt.steps(6)]
            return seen + [batch for _, batch in ckpt.batches(first if same else list(range(10, 20)), 8)]

    assert job() == [0, 1, 2, None, None, None, *([3, 4] if same else [10, 11])]
    assert job(5) == [None, *([3, 4] if same else [10, 11])]


def test_a_position_that_was_not_used_yet_follows_its_loops_new_total(run):
    with Checkpointer(run, {}) as ckpt:
        for step, _ in ckpt.batches(range(10), 8):
            if step == 3:
                ckpt.request_stop()
    for last in (6, 7):
        with Checkpointer(run, {}) as ckpt:
            assert list(ckpt.batches(range(10), 4)) == [] and list(ckpt.steps(last))
            if last == 7:
                assert [batch for _, batch in ckpt.batches(range(20, 30), 9)] == [20, 21]
