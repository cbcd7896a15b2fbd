"""The kinds of state whose code differs on a GPU: checksums of replicas, typed values and tensor subclasses."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer
from tests.support import low_precision, simulated_cuda
from tests.support.compare import assert_same, counting, local_parts
from tests.support.ranks import passes_on_ranks


@dataclasses.dataclass
class Progress:
    total: torch.Tensor


def _tables_on_a_device(run, kind):
    with simulated_cuda.gpus(kind):
        own = torch.zeros(1 << 19)
        own[77] = dist.get_rank()
        streamckpt.save(run, {"own": own.cuda(), "same": Progress(counting(1 << 19).cuda())})
        state = {"own": torch.ones(1 << 19).cuda(), "same": Progress(None)}
        streamckpt.load(run, state)
        assert state["same"].total.is_cuda
        assert_same([state["own"].cpu(), state["same"].total.cpu()], [own, counting(1 << 19)])


def test_large_tensors_are_compared_on_their_device(run, kind):
    passes_on_ranks(2, _tables_on_a_device, run, kind)
    assert streamckpt.checkpoints(run)[0].raw_bytes == 3 * 4 << 19


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", low_precision.LOW_BIT)
def test_torchao_resumes_bit_for_bit(tmp_path, optimizer):
    pytest.importorskip("torchao")

    def job(run, init, total):
        state = low_precision.build(init, optimizer, low_precision.float8, device="cuda")
        with Checkpointer(tmp_path / run, state, every=1) as ckpt:
            for step in ckpt.steps(total):
                low_precision.train(state, step)
        return local_parts({name: each.state_dict() for name, each in state.items()})

    job("broken", 0, 2)
    assert_same(job("broken", 1, 4), job("unbroken", 0, 4))
