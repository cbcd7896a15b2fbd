"""`save`, which is a job of one save."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from .engine.run import check_step
from .engine.runtime import DEFAULT_TIMEOUT
from .format.errors import one_of
from .format.names import Names, Patterns
from .job.handle import SaveStats
from .job.job import Compression, Job, Settings
from .sidecar.launch import Daemon, address_of
from .state.capture import Selection
from .state.live import Layouts, check_state
from .state.metrics import MetricsLike
from .state.ranks import Group
from .storage import StorageOptions, Url


def save(
    url: Url,
    state: Mapping[Any, Any],
    step: int = 0,
    *,
    metrics: MetricsLike = None,
    daemon: Daemon = None,
    compression: Compression = "auto",
    incremental: bool = False,
    layouts: Layouts = None,
    per_rank: Names = None,
    exclude: Names = None,
    trainable_only: bool = False,
    overwrite: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
    storage_options: StorageOptions = None,
) -> SaveStats:
    """Saves one checkpoint, and returns when it is committed. All ranks must call it."""
    check_state(state)
    step = check_step(step)
    settings = Settings(
        url=url,
        storage_options=storage_options,
        group=group,
        timeout=timeout,
        selection=Selection(
            "none", layouts, Patterns(per_rank, "per_rank"), Patterns(exclude, "exclude"), trainable_only
        ),
        address=address_of(daemon),
        compress=one_of("compression", compression, Compression) == "auto",
        incremental=incremental,
        overwrite=overwrite,
        retain=False,
    )
    with contextlib.closing(Job(settings)) as job:
        job.enter()
        handle = job.save(state, step, metrics, lambda: None)
        handle.wait()
    return handle.stats
