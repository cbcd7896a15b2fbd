"""The real coordinator and load planner for 1,024 ranks of a Llama-3-70B-shaped model with AdamW, on an S3 server."""

import contextlib
import os
import pickle
import statistics
import sys
import time
from collections import Counter
from unittest import mock

import numpy as np

from bench import llama
from bench.peak import in_new_process, peak_growth
from streamckpt.engine.commit.coordinator import commit
from streamckpt.engine.commit.merge_receipts import ReceiptMerger
from streamckpt.engine.commit.task import CommitTask
from streamckpt.engine.host.arena import Arena
from streamckpt.engine.host.runtime import Runtime, map_concurrently
from streamckpt.engine.host.stream_source import StagedArena
from streamckpt.engine.run import choosing
from streamckpt.engine.run.metadata_io import attempt_key
from streamckpt.engine.write import plan, world_plan, writer
from streamckpt.format.records import Attempt, receipt_name
from streamckpt.state.restore.restorer import CheckpointLocation
from streamckpt.storage.s3 import S3Storage
from tests.support import s3server

RANKS, LAYERS = 1024, 80
ATTEMPTS = [Attempt(1, number, number) for number in (1, 2, 3)]
WRITES_A_SECOND, READS_A_SECOND = 3500, 5500  # What S3 allows under one prefix.
# The sharding and the world size to load on, by the sharding that was saved.
LOADS = {
    "FSDP": [("FSDP", 1024), ("FSDP", 2048), ("FSDP", 768), ("FSDP", 512), ("FSDP", 64), ("FSDP and TP", 1024)],
    "HSDP": [("HSDP", 1024), ("FSDP", 512)],
    "FSDP and TP": [("FSDP and TP", 1024), ("FSDP and TP", 512), ("FSDP", 1024)],
}
MOST_READ = 1.1  # Of the checkpoint's size, by all ranks of HSDP together.


@contextlib.contextmanager
def _measured():
    """Yields a dict that gets the seconds, the growth of peak memory, and the requests that reached the server."""
    found, real = {"requests": Counter(), "receipts": set(), "checking": 0}, S3Storage._call

    def call(self, method, **arguments):
        found["requests"]["reads" if method.startswith(("get", "list", "head")) else "writes"] += 1
        found["receipts"].update(
            [key] if (key := arguments.get("Key", "")).endswith(".json") and "rank-" in key else []
        )
        return real(self, method, **arguments)

    began = time.perf_counter()
    with mock.patch.object(S3Storage, "_call", call), peak_growth(found, "memory"):
        yield found
    found["seconds"] = time.perf_counter() - began


@contextlib.contextmanager
def _timing(found, owner, *names):
    """Adds the time in those functions to found["checking"]. The rest of a commit is fetching the receipts."""

    def timed(function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            found["checking"] += time.perf_counter() - began
            return result

        return call

    with mock.patch.multiple(owner, **{name: timed(getattr(owner, name)) for name in names}):
        yield


def _put_receipts(runtime, agreed, values):
    async def put(rank):
        receipt = llama.receipt_of(agreed, values, rank)
        for attempt in ATTEMPTS:
            await runtime.storage.put(attempt_key(attempt, receipt_name(rank)), llama.sealed(receipt, attempt, rank))

    runtime.run(map_concurrently(put, range(RANKS), 4))


def _commits(url, holdings):
    """As rank 0: the first includes making the plan."""
    holdings, catalog, results = pickle.loads(holdings), None, []
    with Runtime(url, None) as runtime:
        runtime.run(runtime.storage.list())
        for attempt in ATTEMPTS:
            with (
                _measured() as found,
                _timing(found, ReceiptMerger, "__init__", "add", "meta"),
                _timing(found, plan, "make_plan"),
            ):
                catalog = catalog or plan.make_plan(holdings, 0).catalog
                task = CommitTask(attempt, llama.TOKEN, None, RANKS, catalog, [], sweep=not results)
                found["head"] = runtime.run(commit(runtime.storage, task))
            results.append({name: value for name, value in found.items() if name != "head"})
        meta = runtime.run(runtime.storage.read(f"{attempt.step_folder}/meta.json", 0, 1 << 30))
    return results, len(meta), found["head"].raw_bytes


def _plans_a_load(url, sharding, size):
    state, layouts = llama.rank_state(sharding, rank := size // 3, size, LAYERS)
    with Runtime(url, None) as runtime:
        latest = runtime.run(choosing.find_commit(runtime.storage, None))
        restoring = llama.restoring(runtime, state, layouts, rank, size)
        with _measured() as found:
            source, restore = restoring.prepare(CheckpointLocation(latest.folder, latest.checksum))
    ledger = restore.ledger
    assert not (ledger.mismatches or ledger.findings.missing or ledger.findings.unresizable)
    needed = 3 * sum(weight.nbytes for weight in state["model"].parameters())
    found["requests"]["reads"] += len(source.ranges)
    return found | {"over needed": source.planned_bytes / needed}


def _shares_a_load(url, sharding, size):
    with Runtime(url, None) as runtime:
        latest = runtime.run(choosing.find_commit(runtime.storage, None))
        found = llama.shared_load(runtime, latest.folder, sharding, size)
    over_stored = sum(found.read_by_rank) / found.stored_bytes
    print(
        f"  shared load as {sharding} on {size}: all ranks read {over_stored:.3f} of the checkpoint, and unshared "
        f"{found.wanted_bytes / found.stored_bytes:.3f}; "
        f"the busiest {max(found.read_by_rank) / statistics.mean(found.read_by_rank):.2f} of the mean; "
        f"{found.request_count:,} reads of data, {found.request_count / READS_A_SECOND:.0f} s for S3; "
        f"teams of up to {found.largest_team}; {found.published_bytes / 1e6:.2f} MB gathered; "
        f"{found.seconds:.2f} CPU s on each rank",
        flush=True,
    )
    return over_stored <= MOST_READ


def _requests_of_one_writer(runtime, agreed, values):
    """One rank's whole share, really encoded and uploaded."""
    own = plan.lay_out(agreed, 1)
    arena = Arena(own.size)
    np.random.default_rng(0).standard_normal(out=arena.data.view(np.float32), dtype=np.float32)
    task = writer.WriteTask(Attempt(2, 1, 9), llama.TOKEN, 1, own.stream, {}, {}, True)
    with _measured() as found:
        runtime.run(writer.write_rank(runtime.storage, runtime.pool, StagedArena(arena, 0, lambda: 1), task))
    return found["requests"]["writes"]


def _one_sharding(sharding, url):
    holdings, values = llama.holdings_of(sharding, RANKS, LAYERS)
    with Runtime(url, None) as runtime:
        _put_receipts(runtime, agreed := world_plan.plan_world(holdings), values)
        commits, meta_size, raw_bytes = in_new_process(_commits, url, pickle.dumps(holdings))
        writes = RANKS * _requests_of_one_writer(runtime, agreed, values) + commits[-1]["requests"]["writes"]
    print(f"{sharding}: {raw_bytes / 1e9:.0f} GB, and meta.json has {meta_size / 1e6:.2f} MB")
    for found in commits:
        times = f"{found['seconds']:.2f} s, of which planning and checking {found['checking']:.2f} s"
        print(f"  commit: {times}; {found['memory'] / 1e6:.0f} MB; {dict(found['requests'])}")
    print(f"  a save: {writes:,} writes, for which S3 needs {writes / WRITES_A_SECOND:.0f} s", flush=True)
    first, later = commits[0], statistics.mean(found["seconds"] for found in commits[1:])
    passed = later < first["seconds"] < 10 and first["memory"] < 1e9 and meta_size < 5e6
    for other, size in LOADS[sharding]:
        found = in_new_process(_plans_a_load, url, other, size)
        reads = size * found["requests"]["reads"]
        print(
            f"  load as {other} on {size}: planned in {found['seconds']:.2f} s from {len(found['receipts'])} receipts; "
            f"unshared, {found['over needed']:.2f} of the bytes needed; "
            f"{reads:,} reads, {reads / READS_A_SECOND:.0f} s for S3",
            flush=True,
        )
        passed &= found["seconds"] < 2 and len(found["receipts"]) < RANKS
    if sharding == "HSDP":
        passed &= in_new_process(_shares_a_load, url, sharding, RANKS)
    return passed


def main():
    os.environ.update(s3server.ENVIRONMENT)
    with s3server.running() as server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        chosen = sys.argv[1:] or LOADS
        return all([_one_sharding(name, f"s3://{s3server.BUCKET}/{at}") for at, name in enumerate(chosen)])  # noqa: C419


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
