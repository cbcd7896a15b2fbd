"""Real tensor-parallel layers of Megatron-Core on CPU ranks."""

import contextlib

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules

import streamckpt
from streamckpt import Checkpointer
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks


def configure(seed, tp=None, **parallel):
    """Sets up Megatron's parallel state, by default with all ranks in one tensor-parallel group."""
    tp = tp or dist.get_world_size()
    # Megatron asks for the GPU in a few places that do not need one.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    parallel_state.initialize_model_parallel(tp, **parallel)
    torch.manual_seed(seed)
    return TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        ffn_hidden_size=24,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
    )


def build(kind, seed, tp=None):
    config = configure(seed, tp)
    if kind == "mlp":
        model = MLP(
            config,
            MLPSubmodules(
                linear_fc1=tensor_parallel.ColumnParallelLinear, linear_fc2=tensor_parallel.RowParallelLinear
            ),
        )
    else:
        spec = get_gpt_layer_local_spec()
        model = GPTModel(config, spec, 32, 8, parallel_output=False, share_embeddings_and_output_weights=True)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01)}


def forward(model, seed):
    generator = torch.Generator().manual_seed(seed)
    if isinstance(model, MLP):
        return sum(model(torch.randn(3, 2, 16, generator=generator)))
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    return model(torch.randint(32, (2, 8), generator=generator), torch.arange(8).expand(2, 8), mask)


def _job(url, kind, seed, total):
    """Trains to step `total`. Returns an output, the weights and the first moments."""
    state = build(kind, seed)

    def train(steps):
        for step in steps:
            (forward(state["model"], step) - 1).square().mean().backward()
            state["optim"].step()
            state["optim"].zero_grad()

    if url is None:
        train(range(total))
    else:
        with Checkpointer(url, state) as ckpt:
            train(ckpt.steps(total))
    moments = [state["optim"].state[p]["exp_avg"] for p in state["model"].parameters()]
    return forward(state["model"], 99).detach(), dict(state["model"].state_dict()), moments


@pytest.mark.parametrize("kind", ["mlp", "gpt"])
def test_a_resumed_run_equals_an_unbroken_one(run, kind):
    passes_on_ranks(2, _job, run, kind, 0, 2)
    assert_same(passes_on_ranks(2, _job, run, kind, 1, 4), passes_on_ranks(2, _job, None, kind, 0, 4))


def _loads(run, kind, tp):
    state = build(kind, 5, tp)
    streamckpt.load(run, state)
    streamckpt.save(f"{run}-{dist.get_world_size()}-{tp}", state)
    return forward(state["model"], 99).detach(), dict(state["model"].state_dict())


@pytest.mark.parametrize("kind", ["mlp", "gpt"])
def test_saved_at_tp_2_it_gives_the_same_outputs_at_1_and_4(run, tmp_path, kind):
    expected = passes_on_ranks(2, _job, run, kind, 0, 2)[0][0]
    for size, tp in ((4, 4), (4, 2), (1, 1)):
        output, weights = passes_on_ranks(size, _loads, run, kind, tp)[0]
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)  # The sums run in another order.
        assert_same(streamckpt.load(f"{run}-{size}-{tp}").state["optim"], streamckpt.load(run).state["optim"])
    with pytest.warns(streamckpt.CheckpointWarning, match="_extra_state"):
        streamckpt.merge(run, tmp_path / "model.safetensors")
    whole = {name: tensor for name, tensor in weights.items() if isinstance(tensor, torch.Tensor)}
    assert_same_items(safetensors.torch.load_file(tmp_path / "model.safetensors"), whole)


def _in_half_precision(run):
    from megatron.core.transformer.module import Float16Module

    model = build("mlp", 0)["model"]
    model.config.bf16 = True
    streamckpt.save(run, {"model": Float16Module(model.config, model)})
    return model.linear_fc1.weight.detach()


def test_its_wrapper_leaves_no_name_and_the_fused_halves_lie_in_order(run):
    shards = [weight.chunk(2) for weight in passes_on_ranks(2, _in_half_precision, run)]
    expected = torch.cat([shard[half] for half in (0, 1) for shard in shards])
    assert_same(streamckpt.load(run).state["model"]["linear_fc1.weight"], expected)
