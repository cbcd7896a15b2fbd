import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import streamckpt
from tests.support.compare import assert_same, assert_same_items, full
from tests.support.ranks import passes_on_ranks

TOKENS = torch.arange(12).view(2, 6)


def llama(init, tied=True):
    torch.manual_seed(init)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 26, "num_hidden_layers": 2}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=tied)
    )


def weights_and_moments(model, optimizer):
    found = {name: full(tensor) for name, tensor in model.state_dict().items()}
    return found | {f"{n}/{key}": full(v) for n, p in model.named_parameters() for key, v in optimizer.state[p].items()}


def _job(run, total):
    """Returns the contents as resumed and at the end, and the logits at the end."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    model = llama(size)
    if size > 1:
        mesh = init_device_mesh("cpu", (2, 2) if size == 4 else (size, 1), mesh_dim_names=("dp", "tp"))
        plan = {name: ColwiseParallel() for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")}
        for layer in model.model.layers:
            if size == 4:
                parallelize_module(
                    layer, mesh["tp"], plan | {"*.o_proj": RowwiseParallel(), "*.down_proj": RowwiseParallel()}
                )
            fully_shard(layer, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    with streamckpt.Checkpointer(run, {"model": model, "optim": optimizer}) as ckpt, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The world size has changed")
        steps = ckpt.steps(total)
        resumed = weights_and_moments(model, optimizer)
        for _ in steps:
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    ended, static = weights_and_moments(model, optimizer), streamckpt.static_model(model, only_rank_0=False)
    with torch.no_grad():
        logits = model(TOKENS).logits
        torch.testing.assert_close(static(TOKENS).logits, logits)
    return resumed, ended, logits


@pytest.mark.slow
def test_a_llama_goes_from_4_ranks_to_3_to_1_and_to_from_pretrained(run, tmp_path):
    _, on_four, logits_on_four = passes_on_ranks(4, _job, run, 2)[0]
    resumed, on_three, _ = passes_on_ranks(3, _job, run, 4)[0]
    assert_same(resumed, on_four)
    resumed, _, logits = _job(run, 6)
    assert_same(resumed, on_three)

    streamckpt.merge(run, tmp_path / "last")
    streamckpt.merge(run, tmp_path / "four", 2, max_shard_size="8kB")
    last, report = AutoModelForCausalLM.from_pretrained(tmp_path / "last", output_loading_info=True)
    four = AutoModelForCausalLM.from_pretrained(tmp_path / "four")
    assert not any(report.values()) and four.config.architectures == ["LlamaForCausalLM"]
    assert last.lm_head.weight is last.model.embed_tokens.weight
    with torch.no_grad():
        assert_same(last(TOKENS).logits, logits)
        torch.testing.assert_close(four(TOKENS).logits, logits_on_four)


def test_a_model_inside_another_module_with_a_tie_that_its_config_lacks(run, tmp_path):
    inner = llama(0, tied=False)
    inner.lm_head.weight = inner.model.embed_tokens.weight
    state = {"task": nn.ModuleDict({"backbone": inner, "probe": nn.Linear(1, 1)})}
    streamckpt.save(run, state, 1)
    inner.generation_config.eos_token_id = [3, 4]
    streamckpt.save(run, state, 2)
    streamckpt.merge(run, tmp_path / "out", only="task.backbone", dtype=torch.bfloat16)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_items(loaded.state_dict(), inner.bfloat16().state_dict())
    assert loaded.generation_config.eos_token_id == [3, 4]


def test_only_the_ties_that_from_pretrained_makes_are_dropped_and_an_inner_model_stands_alone(run, tmp_path):
    model = llama(0)
    model.model.layers[1].mlp = model.model.layers[0].mlp
    streamckpt.save(run, {"model": model})
    streamckpt.merge(run, tmp_path / "outer")
    streamckpt.merge(run, tmp_path / "inner", only="model.model")
    assert model.state_dict().keys() - load_file(tmp_path / "outer/model.safetensors").keys() == {"lm_head.weight"}
    assert_same_items(AutoModelForCausalLM.from_pretrained(tmp_path / "outer").state_dict(), model.state_dict())
    assert_same_items(AutoModel.from_pretrained(tmp_path / "inner").state_dict(), model.model.state_dict())
