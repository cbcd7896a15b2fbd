"""Jobs that train through Megatron-Core's own schedules and optimizers, and go on from a checkpoint."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer
from tests.integrations.megatron_jobs import Setup, build, local_state, run_schedule, train
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import steps

DROPOUT = Setup(dropout=0.1)
JOBS = {
    "tensor and pipeline": (4, DROPOUT.but(tp=2, pp=2, first_stage_layers=1, dtype=torch.float32)),
    "virtual stages": (4, DROPOUT.but(pp=2, chunks=2, distributed=True, overlap=True, gathers_in_step=True)),
    "experts in fp16": (4, DROPOUT.but(pp=2, ep=2, experts="sequential", dtype=torch.float16, distributed=True)),
    "grouped experts": (4, DROPOUT.but(ep=2, etp=2, experts="grouped", layers=2)),
    "distributed fp32": (2, DROPOUT.but(dtype=torch.float32, distributed=True, overlap=True, layers=2)),
    "offloaded": (2, DROPOUT.but(distributed=True, offloaded=1.0, precision_aware=True, layers=1)),
    "torch's FSDP": (4, DROPOUT.but(tp=2, fsdp="torch", tied=False, layers=1)),
    "Megatron-FSDP": (4, DROPOUT.but(tp=2, fsdp="optim_grads_params", distributed=True, layers=1)),
}


def _train_and_die(run, setup, options):
    """Leaves on disk what an unbroken run of 4 steps ends with. Then it trains 3 steps of another, and is killed."""
    state = build(setup, seed=0)
    losses = train(state, range(4))
    torch.save((losses, local_state(state)), f"{run}-unbroken-{dist.get_rank()}")

    state = build(setup, seed=0)
    with Checkpointer(run, state, **options) as ckpt:
        for step in ckpt.steps(4):
            if step == 3:
                ckpt.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            train(state, [step])


def _resume(run, setup, options):
    """Returns the step that it went on from."""
    expected_losses, expected_state = torch.load(f"{run}-unbroken-{dist.get_rank()}", weights_only=False)
    state = build(setup, seed=1)
    with Checkpointer(run, state, **options) as ckpt:
        losses = train(state, ckpt.steps(4))
    first_step = 4 - len(losses)
    assert losses == expected_losses[first_step:]
    assert_same(local_state(state), expected_state)
    return first_step


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_job_resumes_and_equals_an_unbroken_one(run, name):
    size, setup = JOBS[name]
    assert on_ranks(size, _train_and_die, run, setup, {"every": 2}) == [-signal.SIGKILL] * size
    assert passes_on_ranks(size, _resume, run, setup, {"every": 2}) == [2] * size


def test_it_resumes_from_a_snapshot(run, new_sidecar):
    sidecar = new_sidecar().start("--rescue-after", "1h")
    setup = DROPOUT.but(pp=2, chunks=2, distributed=True, overlap=True)
    options = {"every": 100, "snapshot_every": 1, "daemon": sidecar.socket}
    assert on_ranks(4, _train_and_die, run, setup, options) == [-signal.SIGKILL] * 4
    assert steps(run) == []
    assert set(passes_on_ranks(4, _resume, run, setup, options)) <= {2, 3}


def _resume_elsewhere(run, setup, options):
    expected_losses, _ = torch.load(f"{run}-unbroken-0")
    state = build(setup, seed=1)
    with Checkpointer(run, state, **options) as ckpt:
        with pytest.warns(streamckpt.CheckpointWarning, match="random state was left"):
            ckpt.resume()
        losses = train(state, ckpt.steps(4))
    assert len(losses) in (1, 2)
    assert losses == pytest.approx(expected_losses[-len(losses) :], rel=5e-3)


def test_a_snapshot_serves_another_layout(run, new_sidecar):
    sidecar = new_sidecar().start("--rescue-after", "1h")
    setup = Setup(layers=2, distributed=True, overlap=True)
    options = {"every": 100, "snapshot_every": 1, "daemon": sidecar.socket}
    assert on_ranks(2, _train_and_die, run, setup.but(pp=2), options) == [-signal.SIGKILL] * 2
    passes_on_ranks(2, _resume_elsewhere, run, setup.but(tp=2), options)


def _roll_back(run, setups):
    for number, setup in enumerate(setups):
        state = build(setup, seed=0)
        train(state, range(2))
        streamckpt.save(f"{run}-{number}", state)
        expected = train(state, range(2, 4)), local_state(state)
        streamckpt.load(f"{run}-{number}", dict(reversed(state.items())))
        assert_same((train(state, range(2, 4)), local_state(state)), expected, str(setup))


def test_a_job_that_has_gone_on_can_roll_back(run):
    small = Setup(layers=1)
    setups = [
        small.but(dtype=torch.float16),
        small.but(distributed=True, overlap=True),
        small.but(distributed=True, offloaded=0.5),
        small.but(distributed=True, offloaded=1.0, precision_aware=True),
        small.but(fsdp="torch", tied=False),
    ]
    setups += [small.but(fsdp=kind, distributed=True) for kind in ("optim", "optim_grads", "optim_grads_params")]
    passes_on_ranks(2, _roll_back, run, setups)


def _load_weights_alone(run, setups):
    for number, setup in enumerate(setups):
        state = build(setup, seed=0)
        train(state, range(1))
        streamckpt.save(f"{run}-{number}", {"model": state["model"]})
        expected_loss = run_schedule(state["model"], 9, forward_only=True)

        for is_wrapped in (True, False):
            state = build(setup, seed=1)
            (chunk,) = state["model"]
            streamckpt.load(f"{run}-{number}", {"model": [chunk if is_wrapped else chunk.module.module]})
            for group in state["optim"].param_groups:
                group["lr"] = 0.0
            train(state, [0])  # This copies the masters into the weights.
            assert run_schedule(state["model"], 9, forward_only=True) == expected_loss, setup


def test_the_masters_follow_weights_that_are_loaded_without_the_optimizer(run):
    small = Setup(layers=1)
    setups = [
        small,
        small.but(distributed=True),
        small.but(distributed=True, overlap=True),
        small.but(distributed=True, offloaded=0.5),
        small.but(distributed=True, offloaded=1.0, precision_aware=True),
        small.but(fsdp="torch", tied=False),
    ]
    passes_on_ranks(2, _load_weights_alone, run, [*setups, small.but(fsdp="optim_grads_params", distributed=True)])


def _load_in_two_calls(run):
    setup = Setup(layers=1, distributed=True)
    state = build(setup, seed=0)
    train(state, range(2))
    streamckpt.save(run, state)
    expected = local_state(state)["stepped"]

    state = build(setup, seed=1)
    streamckpt.load(run, state, only=["optim"])
    streamckpt.load(run, {"model": state["model"]})
    assert_same(local_state(state)["stepped"], expected)

    with pytest.raises(streamckpt.UnsupportedValueError, match="its model or its engine must be in the state"):
        streamckpt.save(run, {"optim": state["optim"]}, 1)
    state["optim"].config.use_precision_aware_optimizer = True  # Transformer Engine would then have the masters.
    with pytest.raises(streamckpt.UnsupportedValueError, match="Set use_precision_aware_optimizer=False"):
        streamckpt.save(run, state, 1)


def test_masters_that_were_loaded_first_stay_and_what_cannot_be_saved_is_refused(run):
    passes_on_ranks(2, _load_in_two_calls, run)


def _resume_fewer(run):
    state = build(Setup(layers=2, distributed=True), seed=1)
    with Checkpointer(run, state) as ckpt:
        with pytest.warns(streamckpt.CheckpointWarning, match="random state was left"):
            ckpt.resume()
        return train(state, ckpt.steps(4))


def _train_on_more(run):
    state = build(Setup(layers=2, pp=2, distributed=True, overlap=True), seed=0)
    with Checkpointer(run, state) as ckpt:
        train(state, ckpt.steps(2))
    return train(state, range(2, 4))


def test_a_job_goes_on_with_fewer_ranks(run):
    expected = passes_on_ranks(4, _train_on_more, run)[0]
    assert passes_on_ranks(2, _resume_fewer, run)[0] == pytest.approx(expected, rel=2e-3)


def _go_on_by_a_detour(run, setup, detour):
    """Steps that follow a stay on another layout equal those of an unbroken run."""
    state = build(setup, seed=0)
    train(state, range(2))
    streamckpt.save(run, state)
    expected = train(state, range(2, 4)), local_state(state)["stepped"]

    state = build(detour, seed=1)
    streamckpt.load(run, state)
    streamckpt.save(run, state, 1)
    assert train(state, range(2, 4)) == pytest.approx(expected[0], rel=5e-3), detour

    state = build(setup, seed=2)
    streamckpt.load(run, state)
    assert_same((train(state, range(2, 4)), local_state(state)["stepped"]), expected, str(detour))


def _take_detours(run):
    plain = Setup(layers=2, distributed=True)
    offloaded = plain.but(offloaded=0.5, precision_aware=True, overlap=True)
    frozen = plain.but(frozen="attention")
    pairs = [(offloaded, plain.but(pp=2)), (plain, offloaded.but(tp=2)), (frozen.but(overlap=True), frozen.but(pp=2))]
    pairs.append((Setup(layers=2, layer_wise=True), plain.but(tp=2)))
    for number, (setup, detour) in enumerate(pairs):
        _go_on_by_a_detour(f"{run}-{number}", setup, detour)


def test_offloaded_frozen_and_layer_wise_optimizers_come_back_from_other_layouts(run):
    passes_on_ranks(2, _take_detours, run)


def _overflow_at_first(run):
    setup = Setup(layers=1, dtype=torch.float16, distributed=True)
    state = build(setup, seed=0)
    (optimizer,) = state["optim"].chained_optimizers
    optimizer.grad_scaler.scale.fill_(2.0**30)
    train(state, range(2))
    assert not optimizer.optimizer.state  # Both steps were skipped.
    optimizer.grad_scaler.scale.fill_(8.0)
    streamckpt.save(run, state)
    expected = train(state, range(2, 4)), local_state(state)["stepped"]

    state = build(setup, seed=1)
    train(state, range(1))
    streamckpt.load(run, state)
    assert_same((train(state, range(2, 4)), local_state(state)["stepped"]), expected)


def test_an_optimizer_whose_steps_have_all_overflowed_comes_back(run):
    passes_on_ranks(2, _overflow_at_first, run)


def _move_scalers(run):
    setup = Setup(layers=2, experts="sequential", dtype=torch.float16)
    state = build(setup.but(ep=2, distributed=True), seed=0)
    train(state, range(3))
    state["optim"].chained_optimizers[1].grad_scaler.update(found_inf=True)  # As when only the experts overflow.
    streamckpt.save(run, state)
    dense, experts = local_state(state)["scalers"]
    assert dense != experts and dense["scale"] == 128

    for other, expected in ((setup.but(ep=2), [dense, experts]), (setup, [dense])):
        state = build(other, seed=1)
        streamckpt.load(run, state)
        assert_same(local_state(state)["scalers"], expected)


def test_each_grad_scaler_of_a_chain_comes_back(run):
    passes_on_ranks(2, _move_scalers, run)


def _predict_with_tied_stages(run):
    state = build(Setup(layers=2, pp=2, predicted_tokens=1), seed=0)
    with pytest.raises(streamckpt.UnsupportedValueError, match="sharded_state_dict of GPTModel fails"):
        streamckpt.save(run, state)
    if dist.get_rank() == 1:
        with pytest.raises(AssertionError, match=r"output_layer\.weight"):
            state["model"][0].module.module.sharded_state_dict()


def test_a_model_that_megatron_cannot_save_itself_is_refused_on_all_ranks(run):
    passes_on_ranks(2, _predict_with_tied_stages, run)


def _resume_on_other_sizes(run):
    state = build(DROPOUT.but(pp=2, layers=2), seed=0)
    with Checkpointer(run, state) as ckpt:
        train(state, ckpt.steps(1))

    # The two stages were seeded differently, and two tensor-parallel ranks must be seeded alike.
    state = build(DROPOUT.but(tp=2, layers=2), seed=1)
    seeded = torch.get_rng_state(), local_state(state)["tracker"]
    with Checkpointer(run, state) as ckpt:
        with pytest.warns(streamckpt.CheckpointWarning, match="another way.*torch's global.*Megatron's global"):
            ckpt.resume()
        assert_same((torch.get_rng_state(), local_state(state)["tracker"]), seeded)
        assert len(train(state, ckpt.steps(3))) == 2  # The last save would fail if the replicas had drifted apart.


def test_random_state_is_left_when_the_same_ranks_get_other_roles(run):
    passes_on_ranks(2, _resume_on_other_sizes, run)
