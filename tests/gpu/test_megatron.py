"""What Megatron-Core does only on GPUs: real streams and generators, and Transformer Engine's layers and optimizer."""

import pytest
import torch

import streamckpt
from streamckpt import Checkpointer
from tests.support.compare import assert_same
from tests.support.ranks import passes_on_ranks, use_gpus

pytestmark = pytest.mark.cuda

LAYOUTS = {
    "pipeline": {"pp": 2, "chunks": 2},
    "overlapped gathers": {"distributed": True, "overlap": True},
    "grouped experts": {"ep": 2, "experts": "grouped", "distributed": True},
    "offloaded": {"distributed": True, "offloaded": 1.0},
    "Megatron-FSDP": {"fsdp": "optim_grads_params", "distributed": True},
}


def _resume_and_move(run, options):
    from tests.integrations.megatron_jobs import Setup, build, local_state, run_schedule, train

    use_gpus(run.parent)
    setup = Setup(on_gpu=True, dropout=0.1, **options)
    state = build(setup, seed=0)
    with Checkpointer(run, state) as ckpt:
        train(state, ckpt.steps(2))
    expected = local_state(state)
    expected_loss = run_schedule(state["model"], 9, forward_only=True)

    state = build(setup, seed=1)
    with Checkpointer(run, state) as ckpt:
        ckpt.resume()
    assert_same(local_state(state), expected)

    state = build(setup.at_size_1(), seed=2)
    streamckpt.load(run, state)
    assert run_schedule(state["model"], 9, forward_only=True) == pytest.approx(expected_loss, rel=1e-2)
    train(state, [2])


@pytest.mark.parametrize("transformer_engine", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_megatron_resumes_and_moves_to_size_1(run, layout, transformer_engine):
    pytest.importorskip("megatron.core")
    if transformer_engine:
        pytest.importorskip("transformer_engine.pytorch")
    elif layout == "grouped experts":
        pytest.importorskip("grouped_gemm")
    if torch.cuda.device_count() < 2:
        pytest.skip("Megatron needs NCCL, and so a GPU for each of two ranks")
    passes_on_ranks(2, _resume_and_move, run, {**LAYOUTS[layout], "transformer_engine": transformer_engine})
