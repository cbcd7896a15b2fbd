"""The collectives that come before a snapshot: agreeing on its plan, and checking that the arenas fit in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from streamckpt.base.errors import warn
from streamckpt.base.text import list_some
from streamckpt.engine.host import memory
from streamckpt.engine.write.plan import SavePlan, make_plan
from streamckpt.engine.write.world_plan import Boxes, LocalEntry, WorldEntries
from streamckpt.format.codec.chunk_codec import checksum
from streamckpt.state.collective.ranks import Ranks
from streamckpt.state.snapshot.differences import Checksums, find_differences
from streamckpt.state.snapshot.options import CaptureOptions
from streamckpt.state.snapshot.recorder import CapturedState

_MEMORY_REMEDY = "Give the job more memory, spread it over more hosts, or save less with exclude= or trainable_only=."


class _RankSummary(NamedTuple):
    """What every rank tells the others of its captured state. A rank's list of entries is called its schema."""

    schema_checksum: str
    box_table: list[Boxes]
    checksums: Checksums


class _MemoryRequest(NamedTuple):
    """How many more bytes a rank needs, and how many are free in each pool: its host's memory, or a cgroup's."""

    growth: int
    free_by_pool: dict[str, int]


def agree_on_plan(
    ranks: Ranks,
    call: str,
    captured: CapturedState,
    options: CaptureOptions,
    capture_again: Callable[[], CapturedState],
) -> tuple[SavePlan, CapturedState]:
    """Collective. Returns this rank's part of the plan that all derive from what they hold, and the capture it is for.

    If tensors turn out to differ between ranks, that is added to `options`, and the state is captured again.
    """
    while True:
        holdings, checksums = exchange_entries(ranks, call, captured)
        found = find_differences(holdings, checksums)
        if found.own <= options.own and found.only_where_held <= options.only_where_held:
            return make_plan(holdings, ranks.rank), captured
        options.own |= found.own
        options.only_where_held |= found.only_where_held
        captured = ranks.agree(call, capture_again)


def exchange_entries(ranks: Ranks, call: str, captured: CapturedState) -> tuple[WorldEntries, list[Checksums]]:
    """Collective. What all ranks hold, and by rank the checksums of its presumed replicas.

    Ranks mostly hold the same entries. So they compare checksums first, and each distinct schema is sent by one rank.
    """
    own_checksum = checksum(msgspec.msgpack.encode(captured.entries))
    own_summary = _RankSummary(own_checksum, captured.box_table, captured.checksums)
    summaries = ranks.gather(call, lambda: own_summary, _RankSummary)

    senders: dict[str, int] = {}  # By a schema's checksum: the lowest rank that has it.
    for rank, summary in enumerate(summaries):
        senders.setdefault(summary.schema_checksum, rank)

    if len(senders) == 1:
        schemas = [captured.entries]
    else:
        is_sender = senders[own_checksum] == ranks.rank
        sent = ranks.gather(call, lambda: captured.entries if is_sender else [], list[LocalEntry])
        schemas = [sent[rank] for rank in senders.values()]

    schema_numbers = {schema_checksum: number for number, schema_checksum in enumerate(senders)}
    schema_by_rank = [schema_numbers[summary.schema_checksum] for summary in summaries]
    tables = [summary.box_table for summary in summaries]
    return WorldEntries(schemas, schema_by_rank, tables), [summary.checksums for summary in summaries]


def warn_of_unused_patterns(ranks: Ranks, call: str, options: CaptureOptions) -> None:
    """Collective. Warns of the patterns in `exclude` and `per_rank` that have matched nothing on any rank."""
    if not (options.exclude or options.per_rank):
        return
    unused_by_rank = ranks.gather(call, lambda: options.exclude.unused() + options.per_rank.unused(), list[str])
    unused_everywhere = set(unused_by_rank[0]).intersection(*unused_by_rank)
    if unused_everywhere:
        warn(f"These patterns match no entry of the state: {list_some(sorted(unused_everywhere))}.")


def require_memory(ranks: Ranks, call: str, growth: int, purpose: str = "Staging the state") -> None:
    """Collective. Raises `HostMemoryError` on all ranks unless each has room for its own `growth` in bytes.

    The ranks of one host draw on the same pools of memory, so their needs are added up.
    """

    def request() -> _MemoryRequest:
        return _MemoryRequest(growth, memory.headroom() if growth else {})

    needed: Counter[str] = Counter()
    free: dict[str, int] = {}
    for rank_growth, free_by_pool in ranks.gather(call, request, _MemoryRequest):
        for pool, free_bytes in free_by_pool.items():
            needed[pool] += rank_growth
            free[pool] = free_bytes
    memory.require_free(needed, free, purpose, _MEMORY_REMEDY)
