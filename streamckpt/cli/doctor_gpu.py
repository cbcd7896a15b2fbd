"""The doctor's check of one device: a real save, between kernels that keep it busy and change what is saved."""

from __future__ import annotations

import tempfile
import warnings

import torch

from ..checkpointer import Checkpointer
from ..format.errors import CheckpointError, CheckpointWarning
from ..loading import load


def check_device(device: torch.device, width: int = 2048) -> str | None:
    """Raises if the snapshot is wrong. Returns the warning, if staging had to take a slower path."""
    try:
        expected, found, notes = _save_under_load(device, width)
    except RuntimeError as error:
        raise CheckpointError(f"{device} failed: {error}") from error
    if not all(map(torch.equal, found, expected)):
        raise CheckpointError(
            f"On {device}, a staged snapshot differs from a synchronous copy.\nDo not train here, and report this."
        )
    return notes[0] if notes else None


def _save_under_load(device: torch.device, width: int) -> tuple[list[torch.Tensor], list[torch.Tensor], list[str]]:
    model = torch.nn.Linear(width, width, bias=False, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    load_of_work = torch.randn(width, width, device=device)

    def train() -> None:
        for _ in range(20):
            model(load_of_work).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        state = {"model": model, "optim": optimizer}
        with Checkpointer(folder, state, overlap="all", daemon=False, group="local") as ckpt:
            for step in range(3):  # The first save pins the arena, which waits for the device.
                train()
                # Copied in the compute stream's own order. Reading them now would let the device go idle.
                expected = [model.weight.detach().clone(), optimizer.state[model.weight]["exp_avg"].clone()]
                ckpt.save(step)
                train()
                ckpt.wait()
        saved = load(folder).state
    notes = [str(each.message) for each in caught if issubclass(each.category, CheckpointWarning)]
    return [each.cpu() for each in expected], [saved["model"]["weight"], saved["optim"]["state"][0]["exp_avg"]], notes
