"""Megatron's models other than GPT move between layouts. Its own dist_checkpointing says what each must hold."""

import dataclasses
import sys
from unittest import mock

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

import streamckpt
from tests.integrations.megatron_jobs import LENGTH, Setup, configure, save_as_megatron
from tests.support.compare import assert_same
from tests.support.ranks import passes_on_ranks

SMALL = Setup(layers=2, dtype=torch.float32)


def _mamba(setup, config):
    # These two packages have GPU kernels, which only the forward pass calls.
    sys.modules["megatron.core.inference.contexts.attention_context.triton.tensor_ops"] = mock.Mock()
    from megatron.core.ssm import mamba_mixer

    mamba_mixer.HAVE_MAMBA_SSM = True
    config = dataclasses.replace(
        config, mamba_state_dim=4, mamba_head_dim=8, mamba_num_groups=2, use_mamba_mem_eff_path=False
    )
    layers = mamba_mixer.MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return mamba_mixer.MambaMixer(config, layers, config.hidden_size, rmsnorm=False, pg_collection=groups)


def _t5(setup, config):
    encoder = t5_spec.get_t5_encoder_with_local_block_spec(setup.layers)
    decoder = t5_spec.get_t5_decoder_with_local_block_spec(setup.layers)
    return T5Model(
        config, config, encoder, decoder, setup.vocabulary, LENGTH, share_embeddings_and_output_weights=setup.tied
    )


MODELS = {
    "Mamba": (_mamba, [SMALL.but(tp=2), SMALL, SMALL.but(tp=2)]),
    "T5": (_t5, [SMALL.but(tp=2), SMALL, SMALL.but(tp=2)]),
}


def _records(model):
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    records = model.sharded_state_dict(metadata=metadata)
    return {name: record for name, record in records.items() if isinstance(record.data, torch.Tensor)}


def _move(folder, name):
    make, (first, *others) = MODELS[name]
    model = make(first, configure(first, seed=0))
    streamckpt.save(folder / "run", {"model": model}, 0)
    save_as_megatron(_records(model), folder / "oracle")
    for step, setup in enumerate(others, start=1):
        config = configure(setup, seed=step)
        model = make(setup, config)
        streamckpt.load(folder / "run", {"model": model})
        streamckpt.save(folder / "run", {"model": model}, step)
        for key, expected in dist_checkpointing.load(_records(make(setup, config)), str(folder / "oracle")).items():
            assert_same(model.state_dict()[key], expected.detach(), f"{setup}: {key}")


@pytest.mark.parametrize("name", MODELS)
def test_each_layout_gets_what_megatron_would_load(tmp_path, name):
    (tmp_path / "oracle").mkdir()
    passes_on_ranks(2, _move, tmp_path, name)
