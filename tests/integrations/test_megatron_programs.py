"""Programs that hold Megatron's modules in their own way, and one that was written for the first release."""

import copy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from torch import nn

import streamckpt
from streamckpt import Checkpointer, Layout
from streamckpt.state.adapters.registry import with_chunks_joined
from streamckpt.state.snapshot.recapture import Recapturer
from tests.integrations import megatron_jobs
from tests.integrations.megatron_jobs import Setup, build, build_chunk, configure, run_schedule, train
from tests.integrations.megatron_release import make as release
from tests.state.test_recapture import assert_as_a_full_capture, full_captures, options
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import collectives_so_far, passes_on_ranks

STORED = Path(release.__file__).parent


def _resume_the_release(run):
    state = release.build(release.SETUP, seed=1)
    with Checkpointer(run, state) as ckpt:
        ckpt.resume()
        expected = safetensors.torch.load_file(STORED / f"rank-{dist.get_rank()}.safetensors")
        assert_same_items(release.held(state), expected)
        release.train(state, ckpt.steps(3))
    release.train(state, [3])
    unbroken = release.held(state)

    state = release.build(release.SETUP, seed=2)
    with Checkpointer(run, state) as ckpt:
        release.train(state, ckpt.steps(4))
    assert_same(release.held(state), unbroken)
    streamckpt.load(run, state, step=2)
    loss = run_schedule(state["model"], 9, forward_only=True)

    # It also goes into Megatron's own optimizer, on another layout.
    state = build(release.SETUP.but(tp=1, distributed=True), seed=3)
    streamckpt.load(run, {"model": state["model"], "optim": state["optim"]}, step=2)
    torch.testing.assert_close(run_schedule(state["model"], 9, forward_only=True), loss)
    assert {float(each["step"]) for each in state["optim"].optimizer.state.values()} == {2.0}
    train(state, [2])


def test_a_run_of_the_first_release_goes_on_with_its_list_and_its_own_tracker(run):
    shutil.copytree(STORED / "run", run)
    passes_on_ranks(2, _resume_the_release, run)


def _index_lists(run):
    setup = Setup(dtype=torch.float32)
    name = "decoder.layers.3.mlp.linear_fc2.bias"
    for number, layout in enumerate([setup.but(tp=2), setup.but(pp=2), setup.but(pp=2, chunks=2)]):
        chunks = build(layout, seed=0)["model"]
        for kind in (list, tuple):
            url = f"{run}-{number}-{kind.__name__}"
            state = {"model": kind(chunks)}
            streamckpt.save(url, state, exclude="model.0.embedding")
            (stored,) = streamckpt.load(url).state["model"]
            assert name in stored and not any(key.startswith("embedding") for key in stored)
            streamckpt.load(url, state, only="model.0.decoder")
            assert state["model"] == kind(chunks)

    # These are two models, and each is a stage of its own pipeline.
    layout = setup.but(pp=2)
    config = configure(layout, seed=0)
    streamckpt.save(run, {"models": [build_chunk(layout, config) for _ in range(2)]})
    teacher, student = streamckpt.load(run).state["models"]
    assert teacher.keys() == student.keys()
    layout = setup.but(tp=2)
    model = build_chunk(layout, configure(layout, seed=1))
    streamckpt.load(run, {"student": model}, rename={"models.1": "student"})
    assert_same_items(dict(streamckpt.full_state_dict(model)), dict(student))


def test_a_list_of_chunks_is_item_0_on_any_layout_and_a_list_of_models_stays_one(run):
    passes_on_ranks(2, _index_lists, run)


def _declare_embeddings(run):
    setup = Setup(layers=1, dtype=torch.float32)
    name = "embedding.word_embeddings.weight"
    layouts = {f"model.{name}": Layout((64, 16)).split(0, dist.get_rank(), 2)}
    for number, declared in enumerate([{"per_rank": "model"}, {"layouts": layouts}]):
        model = build_chunk(setup, configure(setup, seed=0))
        model.get_parameter(name).data += dist.get_rank()
        streamckpt.save(run, {"model": model}, number, **declared)
        other = build_chunk(setup, configure(setup, seed=1))
        streamckpt.load(run, {"model": other}, layouts=declared.get("layouts"))
        assert_same(dict(other.state_dict()), dict(model.state_dict()))


def test_embeddings_that_megatron_has_not_sharded_may_be_declared_as_any_other_tensor(run):
    passes_on_ranks(2, _declare_embeddings, run)


def _add_a_generator_late(run):
    setup = Setup(layers=1, tp=2, dtype=torch.float32)
    for total in (1, 2):
        with Checkpointer(run, {"model": build_chunk(setup, configure(setup, seed=0))}) as ckpt:
            ckpt.resume()
            tensor_parallel.get_cuda_rng_tracker().add("mine", seed=77)
            assert list(ckpt.steps(total)) == [total - 1]


def test_a_program_may_add_to_the_tracker_after_its_resume(run):
    passes_on_ranks(2, _add_a_generator_late, run)


class Critic(nn.Module):
    """A user's module around a chunk in its wrapper, with a layer of its own on the last stage."""

    def __init__(self, chunk):
        super().__init__()
        self.language = chunk
        if chunk.module.post_process:
            self.head = nn.Linear(16, 1)


def _critic(setup, seed):
    return Critic(build_chunk(setup, configure(setup, seed)))


def _move_a_users_module(run):
    setup = Setup(layers=2, experts="sequential")
    critic = _critic(setup.but(pp=2), seed=0)
    loss = run_schedule([critic.language], 9, forward_only=True)
    streamckpt.save(run, {"critic": critic})
    whole = streamckpt.full_state_dict(critic)

    critic = _critic(setup, seed=1)
    streamckpt.load(run, {"critic": critic})
    assert_same_items(dict(critic.state_dict()), dict(whole))
    critic = _critic(setup.but(ep=2), seed=2)
    streamckpt.load_full_state_dict(critic, whole)
    torch.testing.assert_close(run_schedule([critic.language], 9, forward_only=True), loss, rtol=5e-3, atol=0)


def test_a_users_module_around_a_pipeline_stage_has_the_names_of_size_1(run):
    passes_on_ranks(2, _move_a_users_module, run)


def _copy_stages():
    for setup in (Setup(layers=2, pp=2), Setup(layers=2, distributed=True, overlap=True)):
        state = build(setup, seed=0)
        train(state, range(1))
        copied = streamckpt.static_model(state["model"][0], dtype=None, only_rank_0=False)
        assert_same(dict(copied.state_dict()), megatron_jobs.local_state(state)["weights"][0])


def test_a_static_model_has_all_of_its_stage_as_of_the_last_step():
    passes_on_ranks(2, _copy_stages)


def _fully_sharded(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    whole = copy.deepcopy(model.state_dict())
    model, optimizer = fully_shard(
        model,
        torch.optim.Adam(model.parameters()),
        device_mesh=dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp")),
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[nn.Linear],
        device=torch.device("cpu"),
        calculate_per_token_loss=True,  # gloo cannot scale as it sums.
    )
    return {"model": model, "optim": optimizer}, whole


def _step(state):
    loss = state["model"](torch.ones(2, 5)).square().sum()
    loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    return loss.item()


def _resume_fully_shard(run):
    configure(Setup(), seed=0)
    state, whole = _fully_sharded(seed=0)
    assert_same_items(dict(streamckpt.full_state_dict(state["model"])), dict(whole))
    _step(state)
    streamckpt.save(run, state)
    expected = [_step(state) for _ in range(3)]

    state, _ = _fully_sharded(seed=1)
    streamckpt.load(run, state)
    assert [_step(state) for _ in range(3)] == expected


def test_a_plain_model_and_optimizer_under_megatrons_fully_shard_resume(run):
    passes_on_ranks(2, _resume_fully_shard, run)


def _bert(setup, seed):
    config = configure(setup, seed)
    stage = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    return BertModel(config, 2, bert_layer_local_spec, 32, 8, share_embeddings_and_output_weights=True, **stage)


def _move_bert(run):
    setup = Setup(layers=2, dtype=torch.float32)
    model = _bert(setup, seed=0)
    streamckpt.save(run, {"model": [model]})
    expected = dict(model.state_dict())
    for step, other in enumerate([setup.but(pp=2), setup.but(tp=2), setup], start=1):
        model = _bert(other, seed=step)
        streamckpt.load(run, {"model": [model]})
        streamckpt.save(run, {"model": [model]}, step)
    assert_same(dict(model.state_dict()), expected)


def test_bert_comes_back_from_other_layouts_unchanged(run):
    passes_on_ranks(2, _move_bert, run)


def _count_questions():
    state = build(Setup(layers=1, tp=2, distributed=True, overlap=True), seed=0)
    asked = []
    ask = megatron_jobs.GPTModel.sharded_state_dict
    megatron_jobs.GPTModel.sharded_state_dict = lambda *given, **options: asked.append(1) or ask(*given, **options)
    chosen = options()
    recapturer = Recapturer(chosen)
    with full_captures() as counted:
        for step in range(3):
            train(state, [step])
            assert_as_a_full_capture(recapturer, with_chunks_joined(state), chosen)
    assert asked == [1] and counted.call_count == 1


def test_megatron_is_asked_once_and_one_full_capture_serves_each_save():
    passes_on_ranks(4, _count_questions)


def _count_collectives(run, distributed):
    state = build(Setup(layers=1, tp=2, distributed=distributed), seed=0)
    groups = list(dist.distributed_c10d._world.pg_map)  # The world, and all that Megatron has made.
    with Checkpointer(run, state) as ckpt:
        for step in range(2):
            before_step = collectives_so_far(groups)
            train(state, [step])
            before_save = collectives_so_far(groups)
            ckpt.save(step + 1).wait()
            assert before_step < before_save == collectives_so_far(groups)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_save_gathers_nothing(run, distributed):
    passes_on_ranks(4, _count_collectives, run, distributed)
