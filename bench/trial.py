"""One contender's turn, in new processes: a training loop with saves, then saves with no training, then loads."""

import contextlib
import os
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import fsspec
import psutil
import torch
import torch.distributed as dist
import xxhash

from bench import cpu_time, limits, races, training_loop
from bench.contenders import CONTENDERS, Nothing, Release
from bench.tensors import local, tensors_of
from bench.work import WORKS


class Trial(NamedTuple):
    """All that a rank needs to run a turn.

    Attributes:
        work: The name of the state, in `WORKS`.
        contender: The contender's name.
        effort: How many saves and loads it makes.
        url: Where it saves.
        options: The storage options that lead through the capped link, or none for the disk.
        cache: The folder of the trained states.
        release_tree: The folder in which the first release is checked out.
        device: "cpu" or "cuda".
    """

    work: str
    contender: str
    effort: races.Effort
    url: str
    options: dict
    cache: str
    release_tree: str
    device: str


def run(trial):
    """Runs this rank's part of a turn, and returns the samples of each measure."""
    os.environ.update(LOCAL_WORLD_SIZE=str(dist.get_world_size()), MASTER_ADDR="127.0.0.1")
    if trial.device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    work = WORKS[trial.work](trial.cache, trial.device)
    if trial.contender == races.LIMITS:
        return limits.measure(tensors_of(work.state), trial.url, trial.options)
    if trial.contender == races.RELEASE:
        contender = Release(trial.url, trial.options, work.state, tree=trial.release_tree)
    else:
        contender = CONTENDERS[trial.contender](trial.url, trial.options, work.state)
    with contextlib.closing(contender):
        return Turn(trial, work, contender).run()


class Turn:
    """A contender's saves and loads, and their samples. Those of the job's first save have names of their own."""

    def __init__(self, trial, work, contender):
        self._trial = trial
        self._work = work
        self._contender = contender
        self._load_target = work.into or work.state
        self._raw_bytes = sum(tensor.nbytes for tensor in tensors_of(work.state).values())
        self._files, _ = fsspec.url_to_fs(trial.url, use_listings_cache=False)
        self._writes_files = not isinstance(contender, Nothing)
        self._samples = defaultdict(list, bytes=[self._raw_bytes])
        self._number = 0  # Of the latest save.

    def run(self):
        """Returns the samples. The loop's last save and the last idle one are loaded back and compared."""
        effort = self._trial.effort
        if effort.loop_saves:
            expected = self._train_and_save(effort.loop_saves)
        if effort.loop_saves and effort.idle_saves:
            self._load_back(expected, cold=True)
        for _ in range(effort.idle_saves):
            expected = self._save_while_idle()
        if self._writes_files:
            for _ in range(effort.loads):
                self._load_back(expected, cold=True)
            if not self._trial.options:
                self._load_back(expected, cold=False)
        return dict(self._samples)

    def _train_and_save(self, saves):
        """Trains one loop, with the job's first save and `saves` more. Returns the digests at the last one's call."""
        with _timed(self._samples["first step"]):
            self._work.step(self._contender)
        stretches = []
        quiet_steps = []
        for index in range(1 + saves):
            if index == saves:
                expected = self._digests()
            self._number += 1
            self._line_up()
            stretch = training_loop.train_beside_save(self._work.step, self._contender, self._number)
            stretches.append(stretch)
            self._samples_of_save("blocks").append(stretch.blocks)
            self._finish_save()
            quiet_steps += training_loop.train_quietly(self._work.step, self._contender)
        first = training_loop.cost_of_a_save(stretches[:1], quiet_steps)
        later = training_loop.cost_of_a_save(stretches[1:], quiet_steps)
        self._samples["step"].append(statistics.mean(quiet_steps))
        self._samples["first lost"].append(first["lost"])
        self._samples["lost"].append(later["lost"])
        if self._trial.device == "cpu":  # With a GPU, other threads do the backward pass.
            self._samples["stalled"].append(later["stalled"])
            self._samples["save cpu"].append(later["save cpu"])
        return expected

    def _save_while_idle(self):
        """Makes a save and waits for it at once. Returns the digests at its call."""
        if self._work.step:
            self._work.step(self._contender)
        expected = self._digests()
        self._number += 1
        with cpu_time.counted(self._samples_of_save("idle save cpu")):
            self._line_up()
            with _timed(self._samples_of_save("durable")):
                with _timed(self._samples_of_save("blocks")):
                    self._contender.start(self._number)
                self._contender.wait()
        dist.barrier()
        self._finish_save()
        return expected

    def _finish_save(self):
        """Notes the latest save's size, and deletes the save before it. No clock runs meanwhile."""
        if not self._writes_files:
            return
        stored_bytes = self._files.du(self._contender.folder(self._number))
        self._samples_of_save("size").append(stored_bytes / self._raw_bytes)
        if self._number > 1 and dist.get_rank() == 0 and not self._contender.needs_earlier_saves:
            self._files.rm(self._contender.folder(self._number - 1), recursive=True)
            os.sync()

    def _load_back(self, expected, cold):
        """Loads the latest save into zeroed tensors, and compares. `cold` first drops it from the page cache."""
        tensors = [local(tensor) for tensor in self._loaded_tensors().values()]
        for tensor in tensors:
            tensor.zero_()
        if cold:
            limits.forget(self._trial.url)
        seconds = []
        cpu_seconds = []
        with cpu_time.counted(cpu_seconds):
            read_before = _bytes_read()
            self._line_up()
            with _timed(seconds):
                self._contender.load(self._number, self._load_target)
                self._line_up()
            read = _bytes_read() - read_before
        if self._digests() != expected:
            raise AssertionError(f"{self._trial.contender} did not give back the state as it was at the call")
        if self._trial.options:  # A load from S3 goes round the capped link, so its time says nothing.
            return
        if not cold:
            self._samples["warm load"] += seconds
            return
        self._samples["load"] += seconds
        self._samples["load cpu"] += cpu_seconds
        if self._trial.work == "reshard":  # No contender there maps its files, so `read` has all bytes.
            self._samples["read over needed"].append(read / sum(tensor.nbytes for tensor in tensors))

    def _samples_of_save(self, measure):
        if self._number == 1:
            return self._samples[f"first {measure}"]
        return self._samples[measure]

    def _loaded_tensors(self):
        return tensors_of(self._load_target, self._contender.trainable_only)

    def _digests(self):
        return {name: _digest(local(tensor)) for name, tensor in self._loaded_tensors().items()}

    def _line_up(self):
        if self._trial.device == "cuda":
            torch.cuda.synchronize()
        dist.barrier()


@contextlib.contextmanager
def _timed(samples):
    began = time.perf_counter()
    yield
    samples.append(time.perf_counter() - began)


def _digest(tensor):
    data = tensor.reshape(-1).view(torch.uint8).cpu().numpy()
    return xxhash.xxh3_128_hexdigest(data)


def _bytes_read():
    return psutil.Process().io_counters().read_chars
