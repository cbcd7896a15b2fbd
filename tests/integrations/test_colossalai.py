"""GeminiDDP needs a GPU, and ColossalAI installed by hand."""

import os

import pytest
import torch
import torch.distributed as dist

import streamckpt
from tests.support import models
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks


def _gemini(run):
    from colossalai.zero import GeminiDDP, GeminiOptimizer

    dist.destroy_process_group()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    def build(seed):
        models.seed(seed)
        return GeminiDDP(models.Net().cuda(), search_range_m=1, min_chunk_size_m=0.01)

    model, other = build(0), build(1)
    expected = dict(model.state_dict(only_rank_0=False))
    assert_same_items(dict(streamckpt.full_state_dict(model)), {name: t.cpu() for name, t in expected.items()})
    plain = streamckpt.static_model(model)
    assert type(plain) is models.Net and plain(torch.arange(7)).isfinite().all()
    streamckpt.save(run, {"model": model})
    streamckpt.load(run, {"model": other})
    assert_same(dict(other.state_dict(only_rank_0=False)), expected)
    with pytest.raises(streamckpt.UnsupportedValueError, match="GeminiOptimizer"):
        streamckpt.save(run, {"optim": object.__new__(GeminiOptimizer)})  # Building one compiles CUDA kernels.


@pytest.mark.cuda
def test_gemini_goes_through_its_own_state_dict(run):
    pytest.importorskip("colossalai")
    passes_on_ranks(1, _gemini, run)
