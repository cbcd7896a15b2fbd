"""How much a rank does at once: derived from its share of the machine, unless the user's environment says otherwise."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from streamckpt.base.errors import UsageError
from streamckpt.engine.host import cpu, memory
from streamckpt.storage import InFlight

# The environment variables that override the derived values.
THREADS = "STREAMCKPT_THREADS"
READS = "STREAMCKPT_READS"
WRITES = "STREAMCKPT_WRITES"
MAX_SETTING = 512

# The host memory that one more codec thread, request or open file takes, at most.
THREAD_BYTES = 16 << 20
REQUEST_BYTES = 10 << 20  # A range that is read, or a part that is uploaded, with its connection's buffers.
# A range that is read from a file system. Its trips between threads cost as much as decoding 4 MiB, so it is large.
# A larger one loses that gain again, in the page faults of each load's new buffers.
FILE_RANGE_BYTES = 16 << 20
FILE_BYTES = 64 << 20  # A file that is written to a disk.

_MEMORY_DIVISOR = 32  # By default, each setting may take 1/32 of the rank's share of the free memory.

_FEW_CORES = 5  # With up to this many cores, the codec threads leave just one to training.

_MAX_THREADS = 32  # Each chunk takes the GIL, so more would only queue for it.
_MAX_FILES = 8
_MAX_REQUESTS = 64
_MAX_REQUESTS_PER_NODE = 256  # At the 50 MB/s or more of one connection to S3, these fill 100 Gb/s.

# A shortage of memory never brings a value below these.
_MIN_THREADS = 4  # If there are that many cores.
_MIN_FILE_READS = 3
_MIN_READS = 6
_MIN_UPLOADS = 4


@dataclass(frozen=True)
class MachineShare:
    """One rank's part of its node.

    Attributes:
        ranks: How many ranks share the node.
        cores: The cores for one rank. It is 0 where there are more ranks than cores.
        free_memory: The free bytes for one rank.
    """

    ranks: int
    cores: int
    free_memory: int

    @classmethod
    def of_this_rank(cls) -> MachineShare:
        """The share of a trainer, whose launcher says how many ranks the node has."""
        ranks = cpu.ranks_on_node()
        return cls(ranks=ranks, cores=cpu.cores_per_rank(), free_memory=_free_memory() // ranks)

    @classmethod
    def one_of(cls, ranks: int) -> MachineShare:
        """One rank's share in a sidecar, which divides what it has among the `ranks` that it serves."""
        return cls(ranks=ranks, cores=cpu.cores() // ranks, free_memory=_free_memory() // ranks)

    def afford(self, wanted: int, cost: int, *, least: int) -> int:
        """As many of `wanted` as the memory allows at `cost` bytes each, but never fewer than `least`."""
        affordable = self.free_memory // _MEMORY_DIVISOR // cost
        return max(least, min(wanted, affordable))


def codec_threads(share: MachineShare, *, beside_training: bool = False) -> int:
    """How many threads encode or decode chunks.

    With `beside_training`, they leave one core to training if there are at most `_FEW_CORES`. With more cores they take
    half, but never fewer than they would with `_FEW_CORES`.
    """
    cores = share.cores
    if beside_training:
        if cores <= _FEW_CORES:
            cores -= 1
        else:
            cores = max(cores // 2, _FEW_CORES - 1)
    wanted = min(max(cores, 1), _MAX_THREADS)
    return _setting(THREADS) or share.afford(wanted, THREAD_BYTES, least=min(wanted, _MIN_THREADS))


def in_flight(share: MachineShare, *, local: bool) -> InFlight:
    """How many large requests to storage are under way at once.

    A disk is kept busy by half as many requests again as there are threads. A network needs more, to hide its latency.
    """
    if local:
        threads = codec_threads(share)
        reads = share.afford(threads * 3 // 2, FILE_RANGE_BYTES, least=_MIN_FILE_READS)
        writes = share.afford(min(threads, _MAX_FILES), FILE_BYTES, least=1)
        return InFlight(_setting(READS) or reads, _setting(WRITES) or writes, range_size=FILE_RANGE_BYTES)
    wanted = min(_MAX_REQUESTS, _MAX_REQUESTS_PER_NODE // share.ranks)
    reads = share.afford(wanted, REQUEST_BYTES, least=_MIN_READS)
    writes = share.afford(wanted, REQUEST_BYTES, least=_MIN_UPLOADS)
    return InFlight(_setting(READS) or reads, _setting(WRITES) or writes)


def _free_memory() -> int:
    """The free bytes of the host or of a cgroup, whichever has the fewest. It is 0 if none can be read."""
    return min(memory.headroom().values(), default=0)


def _setting(name: str) -> int | None:
    """The value of one of the environment variables, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SETTING:
        raise UsageError(
            f"{name} must be an integer from 1 to {MAX_SETTING}, got {text!r:.80}.",
            remedy="Correct it, or unset it to use a value that fits this machine.",
        )
    return int(text)
