"""Wrote the runs in this folder. It needs the first release (git 6a9f24b) as `streamckpt`, and an empty folder."""

import sys
from pathlib import Path

from lightning.pytorch.callbacks import EMAWeightAveraging

from streamckpt.integrations.lightning import CheckpointCallback
from tests.integrations.lightning_support import Task, fit


class Halving(Task):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.bias"] = checkpoint["state_dict"]["head.bias"].half()
        del checkpoint["state_dict"]["head.weight"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fit(Task(), EMAWeightAveraging(decay=0.9), CheckpointCallback(folder / "averaged", every=4), dies_at=5)
    fit(Halving(), CheckpointCallback(folder / "halved"), epochs=2)
