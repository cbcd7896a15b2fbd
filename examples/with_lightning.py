"""One callback in place of ModelCheckpoint: it resumes, keeps the best, and gives that to `test` and to a new module.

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
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 1))

    def training_step(self, features):
        return nn.functional.mse_loss(self.net(features), features.sin().sum(1, keepdim=True))

    def validation_step(self, features):
        self.log("val_loss", self.training_step(features), sync_dist=True)

    def test_step(self, features):
        self.log("test_loss", self.training_step(features), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    training, validation, test = torch.randn(320, 32).split([256, 32, 32])
    callback = CheckpointCallback(sys.argv[1], every=10, keep=2, keep_best=("val_loss", "min"))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=30,
        val_check_interval=10,
        check_val_every_n_epoch=None,
        logger=False,
        callbacks=[callback],
    )
    trainer.fit(Regression(width=256), DataLoader(training, 16, shuffle=True), DataLoader(validation, 16))
    trainer.test(dataloaders=DataLoader(test, 16), ckpt_path="best")
    if trainer.is_global_zero:
        print(Regression.load_from_checkpoint(callback.best_model_path).hparams)
        print(streamckpt.checkpoints(sys.argv[1])[-1])
