"""Other frameworks on a GPU. Each is skipped where its package is missing."""

import os

import pytest
import torch

import streamckpt
from streamckpt import Checkpointer
from tests.integrations import gemini_support as gemini
from tests.support import models
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks, use_gpus


def _gemini(folder):
    """What CPU ranks cannot show: chunks that really move, pinned memory, and ColossalAI's compiled Adams."""
    use_gpus(folder)
    for setup in ("gathered", "half_offloaded", "offloaded", "auto", "no_masters", "fp16", "fused"):
        state = gemini.build(setup)
        with Checkpointer(folder / setup, state, every=2) as ckpt:
            for _ in ckpt.steps(4):
                gemini.train(state)
        resumed = gemini.build(setup, init=1)
        with Checkpointer(folder / setup, resumed) as ckpt:
            ckpt.resume(2)
            gemini.train(resumed, 2)
        assert_same(gemini.contents(resumed), gemini.contents(state), setup)

        expected = gemini.colossalai().zero.gemini.utils.get_static_torch_model(state["model"], only_rank_0=False)
        found = streamckpt.static_model(state["model"], only_rank_0=False)
        assert_same_items(dict(found.named_parameters(remove_duplicate=False)), dict(expected.named_parameters()))


@pytest.mark.cuda
def test_gemini_resumes_with_its_chunks_on_the_gpu_and_on_the_host(tmp_path):
    pytest.importorskip("colossalai")
    passes_on_ranks(min(torch.cuda.device_count(), 2), _gemini, tmp_path)


def _deepspeed_with_fused_adamw(run):
    import deepspeed

    use_gpus(run.parent)
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")

    def job(seed):
        models.seed(seed)
        model = torch.nn.Linear(8, 8).cuda()
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        with Checkpointer(run, {"model": engine}, every=2) as ckpt:
            if seed:
                ckpt.resume(2)
            for _ in ckpt.steps(4):
                engine.backward(engine(torch.rand(8, device="cuda")).square().sum())
                engine.step()
        return model.weight.detach().clone()

    assert_same(job(0), job(1))


@pytest.mark.cuda
def test_deepspeed_resumes_with_a_fused_optimizer(run):
    pytest.importorskip("deepspeed")
    passes_on_ranks(1, _deepspeed_with_fused_adamw, run)


@pytest.fixture
def pl():
    """Imports Lightning. That must come before the simulation, in which other packages' imports would find a GPU."""
    return pytest.importorskip("lightning.pytorch")


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_resumes_and_broadcasts_no_tensor_of_a_gpu(tmp_path, pl, gpu, monkeypatch):
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from streamckpt.integrations.lightning import CheckpointCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Score(pl.Callback):
        """Keeps a tensor on the GPU, as EarlyStopping does."""

        def state_dict(self):
            return {"best": torch.tensor(0.5, device="cuda")}

        def load_state_dict(self, state):
            restored.append(state["best"].item())

    def broadcast(self, sent, src=0):
        leaves = torch.utils._pytree.tree_leaves(sent)
        assert all(leaf.is_cpu for leaf in leaves if isinstance(leaf, torch.Tensor))
        return sent

    def fit(name, seed, steps):
        torch.manual_seed(seed)
        callbacks = [CheckpointCallback(tmp_path / name), Score()]
        trainer = pl.Trainer(
            accelerator="cpu" if gpu else "gpu",
            devices=1,
            max_steps=steps,
            callbacks=callbacks,
            # Lightning would otherwise look for a cluster, and start MPI if that is installed.
            plugins=[LightningEnvironment()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Module()
        trainer.fit(module, torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4)))
        return module.state_dict()

    restored = []
    monkeypatch.setattr(pl.strategies.SingleDeviceStrategy, "broadcast", broadcast)
    fit("run", 0, 3)
    assert_same(fit("run", 1, 6), fit("unbroken", 0, 6))
    assert restored == [0.5]
