"""A model and its optimizer move from layout to layout. Megatron's own dist_checkpointing says what each must hold."""

import math
from unittest import TestCase

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor
from megatron.core.utils import unwrap_model

import streamckpt
from tests.integrations.megatron_jobs import (
    Setup,
    build,
    build_chunk,
    configure,
    local_state,
    run_schedule,
    save_as_megatron,
    train,
)
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks

KINDS = ("weight", "master", "exp_avg", "exp_avg_sq")


def _records(chunks, value_of):
    """For dist_checkpointing: the models' records, with `value_of(tensor, kind)` for each kind that a tensor has."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    records = {}
    for number, chunk in enumerate(chunks):
        for name, record in unwrap_model(chunk).sharded_state_dict(metadata=metadata).items():
            if isinstance(record.data, torch.Tensor):
                for kind in KINDS if record.data.requires_grad else KINDS[:1]:
                    value = value_of(record.data, kind)
                    records[f"{number}/{name}/{kind}"] = make_sharded_optimizer_tensor(record, value, kind)
    return records


def _held(optimizer, tensor, kind):
    """What the optimizer has of one kind for a parameter, and which of its elements those are."""
    if kind == "weight":
        return tensor.detach(), slice(None)
    for part in optimizer.chained_optimizers:
        if not part.config.use_distributed_optimizer:
            stepped = getattr(tensor, "main_param", tensor)
            if stepped in part.state:
                return (stepped if kind == "master" else part.state[stepped][kind]), slice(None)
        elif tensor in part.model_param_gbuf_map:
            elements = part._get_model_param_range_map(tensor)["param"]
            held = part._get_main_param_and_optimizer_states(tensor)
            return held["param" if kind == "master" else kind], slice(elements.start, elements.end)
    assert optimizer.config.use_distributed_optimizer
    return torch.empty(0), slice(0)


def _blank(tensor, kind):
    return torch.empty(tensor.shape, dtype=tensor.dtype if kind == "weight" else torch.float32)


def _start(folder, setup):
    """Trains, and saves in both ways. Returns the loss on a batch."""
    state = build(setup, seed=0)
    train(state, range(2))
    streamckpt.save(folder / "0", state)
    records = _records(state["model"], lambda tensor, kind: _held(state["optim"], tensor, kind)[0])
    save_as_megatron(records, folder / "oracle")
    return run_schedule(state["model"], 9, forward_only=True)


def _move(folder, setups, first):
    """Each layout loads what the one before it has saved. Returns their losses on the same batch."""
    losses = []
    for number, setup in enumerate(setups, first):
        state = build(setup, seed=number + 1)
        streamckpt.load(folder / str(number), state)
        streamckpt.save(folder / str(number + 1), state)
        losses.append(run_schedule(state["model"], 9, forward_only=True))
        if setup.fsdp:  # Megatron stores those in another format. The next layout shows what it has loaded and saved.
            continue

        expected = dist_checkpointing.load(_records(state["model"], _blank), str(folder / "oracle"))
        for index, chunk in enumerate(state["model"]):
            for name, tensor in unwrap_model(chunk).state_dict(keep_vars=True).items():
                for kind in () if tensor is None else KINDS if tensor.requires_grad else KINDS[:1]:
                    held, elements = _held(state["optim"], tensor, kind)
                    wanted = expected[f"{index}/{name}/{kind}"].flatten()[elements]
                    assert_same(held.detach().flatten(), wanted, f"{setup}: {kind} of {name}")
        found = local_state(state)
        assert {float(each["step"]) for group in found["stepped"] for _, each in group} == {2.0}
        assert found["sched"]["num_steps"] == 2
        for group in state["optim"].param_groups:
            assert group["weight_decay"] == pytest.approx(0.028 * group["wd_mult"])
            assert setup.ep > 1 or not group["is_expert_parallel"]
    return losses


def _size_1_model(folder, setup):
    """The state dict of a model at size 1 that Megatron has loaded."""
    model = unwrap_model(build_chunk(setup, configure(setup, seed=9)))
    loaded = dist_checkpointing.load(_records([model], _blank), str(folder / "oracle"))
    return {name: loaded[f"0/{name}/weight"] for name, item in model.state_dict().items() if item is not None}


DENSE = Setup()
UNTIED = Setup(tied=False, layers=2, dtype=torch.float32)
EXPERTS = Setup(experts="sequential")
GROUPED = Setup(experts="grouped", layers=2)
PREDICTING = Setup(predicted_tokens=2, layers=2, tied=False)
JOURNEYS = {
    "dense": [
        DENSE.but(tp=2, pp=2),
        DENSE.but(pp=2, chunks=2, distributed=True, overlap=True, vocabulary=44),
        DENSE.but(tp=2, distributed=True, vocabulary=36),
        DENSE.but(pp=4),
        DENSE.but(distributed=True, instances=2, overlap=True),
        DENSE.but(pp=2, first_stage_layers=3, distributed=True),
        DENSE,
    ],
    "untied": [
        UNTIED.but(tp=4),
        UNTIED.but(tp=2, fsdp="optim_grads_params", distributed=True, vocabulary=40),
        UNTIED.but(tp=2, fsdp="torch"),
        UNTIED.but(pp=2, distributed=True),
        UNTIED.but(vocabulary=30),
    ],
    "predicted tokens": [
        PREDICTING.but(tp=2, pp=2),
        PREDICTING.but(distributed=True),
        PREDICTING.but(pp=2),
        PREDICTING,
    ],
    "experts": [
        EXPERTS.but(pp=2, ep=2),
        EXPERTS.but(ep=4, distributed=True),
        EXPERTS.but(tp=2, ep=2, etp=2),
        EXPERTS.but(pp=2, chunks=2, distributed=True),
        EXPERTS,
    ],
    "grouped": [
        GROUPED.but(ep=2, etp=2),
        GROUPED.but(ep=2, distributed=True),
        GROUPED.but(tp=2, distributed=True),
        GROUPED.but(pp=2, ep=2),
        GROUPED,
    ],
}


def _on_four_ranks(folder, setups):
    return [_start(folder, setups[0]), *_move(folder, setups[1:], 0)]


def _on_one_rank(folder, setups):
    assert dist.get_world_size() == 1
    return _move(folder, setups[-1:], len(setups) - 2), _size_1_model(folder, setups[0].at_size_1())


@pytest.mark.parametrize("name", JOURNEYS)
def test_each_layout_gets_what_megatron_would_load_and_a_merge_is_the_model_at_size_1(tmp_path, name):
    setups = JOURNEYS[name]
    (tmp_path / "oracle").mkdir()
    losses = passes_on_ranks(4, _on_four_ranks, tmp_path, setups[:-1])[0]
    last_loss, weights = passes_on_ranks(1, _on_one_rank, tmp_path, setups)[0]
    for setup, loss in zip(setups, losses + last_loss, strict=True):
        if setup.vocabulary == setups[0].vocabulary:  # The padding has a share in the loss.
            assert loss == pytest.approx(losses[0], rel=1e-5 if setup.dtype == torch.float32 else 5e-3), setup

    with pytest.warns(streamckpt.CheckpointWarning, match="_extra_state"):
        streamckpt.merge(tmp_path / "0", tmp_path / "model.safetensors")
    assert_same_items(safetensors.torch.load_file(tmp_path / "model.safetensors"), weights)


def _cast(run):
    plain = Setup(layers=2, experts="sequential")
    sharded = plain.but(fsdp="optim_grads_params", distributed=True)
    state = build(sharded.but(ep=2), seed=0)
    train(state, range(1))
    expected = run_schedule(state["model"], 9, forward_only=True)
    for step, setup in enumerate([plain.but(pp=2), sharded]):
        streamckpt.save(run, state, step)
        state = build(setup, seed=step + 1)
        streamckpt.load(run, state, cast=True)
        assert run_schedule(state["model"], 9, forward_only=True) == pytest.approx(expected, rel=1e-6)


def test_half_precision_moves_from_and_to_megatron_fsdp_with_a_cast(run):
    passes_on_ranks(2, _cast, run)


def _embeddings(state):
    """All rows of the weights, the masters and the moments."""
    model = state["model"][0]
    optimizer = state["optim"]
    name = "embedding.word_embeddings.weight"
    parameter = unwrap_model(model).get_parameter(name)
    found = []
    for kind in KINDS:
        shards = [None] * parallel_state.get_tensor_model_parallel_world_size()
        group = parallel_state.get_tensor_model_parallel_group()
        dist.all_gather_object(shards, _held(optimizer, parameter, kind)[0].detach().float(), group)
        found.append(torch.cat(shards))
    return torch.stack(found)


def _padded(tp):
    """300 tokens, padded as Megatron-LM does by default."""
    return Setup(layers=1, tp=tp, vocabulary=math.ceil(300 / (128 * tp)) * 128 * tp)


def _repad(folder):
    state = build(_padded(4), seed=0)
    train(state, range(1))
    streamckpt.save(folder / "sharded", state)
    expected = _embeddings(state)
    whole = streamckpt.full_state_dict(state["model"][0])
    if dist.get_rank() == 0:
        streamckpt.merge(folder / "sharded", folder / "merged", format="streamckpt")
    dist.barrier()

    for source in ("sharded", "merged"):
        state = build(_padded(1), seed=1)
        with TestCase().assertLogs("streamckpt", "WARNING") as logged:
            streamckpt.load(folder / source, state)
        assert "dropped as padding: model.0.embedding.word_embeddings.weight" in logged.output[0]
        assert_same(_embeddings(state), expected[:, :384].clone())
    streamckpt.save(folder / "small", state)

    state = build(_padded(4), seed=2)
    streamckpt.load(folder / "small", state)
    expected[:, 384:] = 0
    assert_same(_embeddings(state), expected)

    model = build(_padded(1), seed=3)["model"][0]
    streamckpt.load_full_state_dict(model, whole)
    assert_same(unwrap_model(model).embedding.word_embeddings.weight.detach().float(), expected[0, :384].clone())

    # 384 rows can only have been rounded up to a multiple of 128.
    state = build(Setup(layers=1, vocabulary=256, distributed=True), seed=4)
    before = local_state(state)
    for only in (None, "optim"):
        with pytest.raises(streamckpt.StateMismatchError, match=r"word_embeddings.weight\S* has 256 rows.*Give it 384"):
            streamckpt.load(folder / "small", state, only=only)
    assert_same(local_state(state), before)


def test_a_vocabulary_is_padded_anew_but_loses_no_more_rows_than_padding_explains(tmp_path):
    passes_on_ranks(4, _repad, tmp_path)
