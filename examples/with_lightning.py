"""One callback in place of ModelCheckpoint and ckpt_path.

python examples/with_lightning.py runs/lightning
"""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))

    def training_step(self, features, _index):
        loss = nn.functional.mse_loss(self.net(features), features.sin().sum(1, keepdim=True))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    callback = CheckpointCallback(sys.argv[1], every=10, keep=2)
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=30, logger=False, callbacks=[callback])
    trainer.fit(Regression(), DataLoader(torch.randn(256, 32), 16, shuffle=True))
    if trainer.is_global_zero:
        print(streamckpt.checkpoints(sys.argv[1])[-1])
