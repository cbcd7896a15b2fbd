"""`streamckpt demo`: train, be killed, resume, reshard and merge, checking each against a run that never saved."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ..format.errors import CheckpointError
from ..listing import checkpoints, verify
from ..storage import pinned
from ..storage.base import redact

STEPS, EVERY, KILL_AFTER = 30, 8, 19


@contextlib.contextmanager
def _ranks(count: int, task: str, run: str, scratch: Path) -> Iterator[list[subprocess.Popen[str]]]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": str(count), "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", f"{__package__}.demo_job", task, run, str(scratch / secrets.token_hex(4))]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            output = subprocess.DEVNULL if rank else subprocess.PIPE
            process = subprocess.Popen([*command, str(rank), str(count)], env=environment, stdout=output, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def _run(count: int, task: str, run: str, scratch: Path, kill_after: int | None = None) -> Any:
    """Shows what rank 0 says, and returns its result."""
    result = None
    with _ranks(count, task, run, scratch) as ranks:
        assert ranks[0].stdout is not None
        for line in ranks[0].stdout:
            event = json.loads(line)
            result = event.get("result", result)
            if "say" in event:
                print(f"   {event['say']}", flush=True)
            if kill_after is not None and event.get("step") == kill_after:
                for process in ranks:
                    process.send_signal(signal.SIGKILL)
                print(f"   SIGKILL to both ranks in step {kill_after + 1}", flush=True)
                break
        codes = [process.wait() for process in ranks]
    if codes != [0 if kill_after is None else -signal.SIGKILL] * count:
        raise CheckpointError(f"The demo's ranks ended with exit codes {codes}.")
    return result


def _check(passed: bool, claim: str) -> None:
    if not passed:
        raise CheckpointError(f"The demo failed this check: {claim}.")
    print(f"   ok: {claim}", flush=True)


def demo(
    url: Annotated[
        str | None, typer.Argument(help="Where to make the demo's run. A temporary folder by default.")
    ] = None,
) -> None:
    """Train a small transformer on 2 ranks, kill it, resume it, reshard it and merge it."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="streamckpt-") as folder:
        scratch = Path(folder)
        home = f"{pinned(url or folder).rstrip('/')}/demo-{secrets.token_hex(3)}"
        run = f"{home}/run"
        checkpoints(run)  # A URL that cannot work should say so now.

        print(f"1. Train {STEPS} steps with FSDP2 on 2 ranks, saving every {EVERY}, and get killed", flush=True)
        _run(2, "train", run, scratch, KILL_AFTER)
        survivor = verify(run).step
        _check(EVERY <= survivor < STEPS, f"step {survivor} survived, and every checksum matches")

        print("2. Start the same program again", flush=True)
        resumed = _run(2, "train", run, scratch)
        _check(
            list(resumed["losses"]) == [str(step) for step in range(survivor, STEPS)],
            f"it went on from step {survivor}",
        )

        print("3. Train the same model without a break and without streamckpt", flush=True)
        unbroken = _run(2, "plain", run, scratch)
        _check(resumed["losses"].items() <= unbroken["losses"].items(), "each loss after the restart is the same")
        _check(resumed["state"] == unbroken["state"], "weights and AdamW state are equal, bit for bit")

        print("4. Load it on 3 ranks", flush=True)
        _check(_run(3, "load", run, scratch)["state"] == unbroken["state"], "weights and AdamW state are equal")

        print("5. Merge it to safetensors", flush=True)
        merged = _run(1, "merge", run, scratch)
        _check(merged["weights"] == unbroken["weights"], "the file holds the same weights")
    print(
        f"All checks passed in {time.monotonic() - began:.0f} s."
        + (f" The files are in {redact(home)}." if url else "")
    )
