"""The storage of one served rank, opened with its trainer's URL and credentials."""

from __future__ import annotations

import contextlib
import os

from streamckpt.base.errors import DaemonError, UsageError
from streamckpt.base.text import list_some, printable
from streamckpt.engine.host.concurrency import MachineShare
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.run.probe import Probe
from streamckpt.format.values import PLAIN_CODEC
from streamckpt.sidecar import protocol
from streamckpt.sidecar.storage_access import environment_checksums
from streamckpt_daemon.services import SharedServices


class RankStorage:
    """Opens a rank's run, opens it again when the credentials change, and closes it.

    Attributes:
        run: The run's URL without credentials. It is empty until the run has been opened.
    """

    def __init__(self, shared: SharedServices) -> None:
        self.run = ""
        self._shared = shared
        self._runtime: Runtime | None = None
        self._probe: Probe | None = None

    @property
    def is_open(self) -> bool:
        return self._runtime is not None

    @property
    def runtime(self) -> Runtime:
        assert self._runtime is not None
        return self._runtime

    def open(self, request: protocol.Open) -> None:
        """Opens the run's storage and writes the probe.

        It is called again when the job's credentials have changed, and then needs no storage.
        """
        url = os.fsdecode(request.url)
        options = PLAIN_CODEC.loads(request.options)
        is_absolute = url.startswith("/") or "://" in url
        if not is_absolute or request.rank >= request.world_size:
            raise DaemonError("The run must be an absolute path or a URL, and the rank must be below the world size.")
        _require_same_environment(url, request.environment)
        share = MachineShare.one_of(request.ranks_on_node)
        earlier_runtime = self._runtime
        self._runtime = Runtime(url, options, request.timeout, share, pace=self._shared.throttle)
        if earlier_runtime is not None:
            self._probe = None
            earlier_runtime.close()
            return
        storage = self._runtime.storage
        self.run = storage.show()
        self._probe = Probe(storage, request.probe)
        self._runtime.run(self._probe.lay())

    def remove_probe(self) -> None:
        if self._probe is not None:
            self.runtime.run(self._probe.remove())
            self._probe = None

    def close(self) -> None:
        runtime = self._runtime
        if runtime is None:
            return
        with contextlib.suppress(Exception):
            self.remove_probe()
        self._runtime = None
        self._probe = None
        runtime.close()


def _require_same_environment(url: str, trainer_checksums: dict[str, str]) -> None:
    """Raises if the trainer and the sidecar differ in a variable that the URL's backend may read."""
    differences = environment_checksums(url).items() ^ trainer_checksums.items()
    names = sorted({name for name, _ in differences})
    if names:
        raise UsageError(
            f"The trainer and the sidecar differ in {printable(list_some(names))}, which this backend may read.",
            remedy="Set them alike in both, or leave them unset and use storage_options.",
        )
