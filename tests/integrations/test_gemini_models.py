"""Whole models to and from Gemini, against ColossalAI's own functions. Also its tensor parallelism, and an export."""

import itertools
import sys
import types

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import streamckpt
from streamckpt import Checkpointer
from tests.integrations import gemini_support as gemini
from tests.support import models
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks

# By the number of ranks. The first of each is tried with every option of `static_model`.
SETUPS = {
    2: ("gathered", "offloaded", "no_masters", "accumulating", "accumulating_gathered"),
    3: ("sharded", "gathered"),
}


def _parameters(model):
    return {name: tensor.data for name, tensor in model.named_parameters(remove_duplicate=False)}


def _static_models_are_equal(model, *, with_options):
    get_static_torch_model = gemini.colossalai().zero.gemini.utils.get_static_torch_model
    choices = itertools.product([torch.float32, torch.bfloat16, torch.float16], [True, False])
    all_options = [{"device": torch.device("cpu"), "dtype": dtype, "only_rank_0": only} for dtype, only in choices]
    for options in [{}, *all_options] if with_options else [{}]:
        expected = get_static_torch_model(model, **options)
        found = streamckpt.static_model(model, **options)
        if dist.get_rank() and options.get("only_rank_0", True):
            assert found is None
            continue
        assert_same_items(_parameters(found), _parameters(expected))
        assert {type(parameter) for parameter in found.parameters()} == {nn.Parameter}
        if not options:
            assert type(found) is gemini.Net and found.head.weight is found.embed.weight
            # ColossalAI leaves the buffers in low precision, in which its model cannot run.
            assert_same(found.eval()(torch.arange(7)).data, _with_cast_buffers(expected)(torch.arange(7)).data)


def _with_cast_buffers(shallow_copy):
    model = gemini.Net().eval()
    model.load_state_dict(shallow_copy.state_dict())
    return model


def _whole_models():
    setups = SETUPS[dist.get_world_size()]
    for setup in setups:
        state = gemini.build(setup)
        model = state["model"]
        gemini.train(state)
        for buffer in model.buffers():  # Or rank 0's running statistics would stand for all.
            dist.broadcast(buffer, 0)
        before = gemini.contents(state)
        own = gemini.own_state_dict(model)
        found = streamckpt.full_state_dict(model)
        assert found.pop("blocks.4._extra_state") == {"calls": model.module.blocks[4].calls}
        assert_same_items(dict(found), own)
        assert bool(streamckpt.full_state_dict(model, only_rank_0=True)) == (dist.get_rank() == 0)
        _static_models_are_equal(model, with_options=setup == setups[0])
        assert_same(gemini.contents(state), before)

        models.seed(3)
        in_float32 = gemini.Net().state_dict()
        del in_float32["blocks.4._extra_state"]
        for given in (own, in_float32):
            ours, theirs = gemini.build(setup, init=1), gemini.build(setup, init=2)
            cast = setup == "no_masters" and given is in_float32
            streamckpt.load_full_state_dict(ours["model"], None if dist.get_rank() else given, cast=cast)
            theirs["model"].load_state_dict(given, strict=False)  # It takes a tied weight's second name for a stray.
            for each in (ours, theirs):
                models.seed(4 + dist.get_rank())
                gemini.train(each)
            assert_same(gemini.contents(ours), gemini.contents(theirs), setup)


@pytest.mark.parametrize("size", [2, 3])
def test_whole_models_equal_those_of_colossalai(size):
    passes_on_ranks(size, _whole_models)


class Parallel(nn.Module):
    """Its policy gives it a padded vocabulary, layers that are split by columns and by rows, and fused ones."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(7, 8)
        self.up = nn.Linear(8, 12)
        self.down = nn.Linear(12, 8).requires_grad_(False)
        self.fused = nn.Linear(8, 12)
        self.joined = nn.Linear(12, 8)
        self.head = nn.Linear(8, 7)
        self.drop_split = nn.Dropout(dropout)
        self.drop_whole = nn.Dropout(dropout)

    def forward(self, tokens):
        hidden = self.embed(tokens[None])
        hidden = hidden + self.drop_whole(self.down(self.drop_split(self.up(hidden).tanh())))
        return self.head(self.joined(self.fused(hidden).tanh()))[0]


def _register_policy():
    """ColossalAI finds the policy of a model by its class's name, in one of its own modules."""
    shardformer = gemini.colossalai().shardformer
    base = shardformer.policies.base_policy
    layer = shardformer.layer

    class Policy(base.Policy):
        def config_sanity_check(self):
            pass

        def preprocess(self):
            return self.model

        postprocess = preprocess

        def module_policy(self):
            layers = [
                ("embed", layer.VocabParallelEmbedding1D, {"make_vocab_size_divisible_by": 3}),
                ("up", layer.Linear1D_Col, {}),
                ("down", layer.Linear1D_Row, {}),
                ("fused", layer.FusedLinear1D_Col, {"split_sizes": [8, 4]}),
                ("joined", layer.FusedLinear1D_Row, {"split_sizes": [8, 4]}),
                ("drop_split", layer.DropoutForParallelInput, {}),
                ("drop_whole", layer.DropoutForReplicatedInput, {}),
            ]
            replacements = [base.SubModuleReplacementDescription(*each) for each in layers]
            return {Parallel: base.ModulePolicyDescription(sub_module_replacement=replacements)}

    sys.modules["colossalai.shardformer.policies.parallel"] = types.SimpleNamespace(Policy=Policy)
    policies = shardformer.policies.auto_policy
    policies._POLICY_LIST[f"{__name__}.Parallel"] = policies.PolicyLocation("parallel", "Policy")


def _parallel_job(init, dropout=0.0, **options):
    models.seed(init)
    state = gemini.boost(Parallel(dropout), **options)
    models.seed(100 + init + dist.get_rank() // 2)  # The ranks of a tensor-parallel group see the same data.
    return state


def _local(state):
    """Gemini cannot gather the optimizer of parameters that are both split among layers and in sharded chunks."""
    return [gemini.weights(state["model"]), state["optim"].optim.state_dict()["state"]]


def _tensor_parallel(folder):
    _register_policy()
    models.seed(0)
    frozen = Parallel().down.weight.data.bfloat16()
    for chunk in (None, 64):
        run = folder / str(chunk)
        state = _parallel_job(0, tp_size=2, chunk=chunk)
        with Checkpointer(run, state, every=2) as ckpt:
            for _ in ckpt.steps(2):
                gemini.train(state)
        if chunk is None:
            moments = gemini.moments(state)  # Sharded chunks train to the same.
        weights = gemini.own_state_dict(state["model"]) | {"down.weight": frozen}  # Gemini leaves that one split.
        assert weights["embed.weight"].shape == (7, 8) and state["model"].module.embed.weight.shape == (6, 8)
        assert_same_items(dict(streamckpt.full_state_dict(state["model"])), weights)
        models.seed(7 + dist.get_rank() // 2)
        gemini.train(state, 2)

        unsplit = _parallel_job(2, chunk=chunk and 128)
        streamckpt.load(run, unsplit)
        assert_same_items(gemini.own_state_dict(unsplit["model"]), weights)
        assert_same_items(gemini.moments(unsplit), moments)
        streamckpt.save(folder / f"unsplit-{chunk}", unsplit, 2)

        for source in (run, folder / f"unsplit-{chunk}"):
            resumed = _parallel_job(1, tp_size=2, chunk=chunk)
            with Checkpointer(source, resumed) as ckpt:
                assert ckpt.resume() == 2
                models.seed(7 + dist.get_rank() // 2)
                gemini.train(resumed, 2)
            assert_same(_local(resumed), _local(state))


def _dropout(run):
    """ColossalAI's dropout layers draw from generators of their own."""
    state = _parallel_job(0, 0.5, tp_size=2)
    with Checkpointer(run, state, every=2) as ckpt:
        for _ in ckpt.steps(2):
            gemini.train(state)
    gemini.train(state, 2)

    resumed = _parallel_job(1, 0.5, tp_size=2)
    with Checkpointer(run, resumed) as ckpt:
        ckpt.resume()
        gemini.train(resumed, 2)
    assert_same(_local(resumed), _local(state))

    wider = _parallel_job(2, 0.5, tp_size=4)
    with Checkpointer(run, wider) as ckpt, pytest.warns(streamckpt.CheckpointWarning, match="tp_size has changed"):
        ckpt.resume()


def _own_policy(run):
    """ColossalAI's policy for GPT-2 has fused layers and a tied, padded head. Its forward needs transformers 4."""
    import transformers

    def build(init):
        models.seed(init)
        config = transformers.GPT2Config(vocab_size=17, n_embd=8, n_layer=1, n_head=4, n_positions=8)
        return transformers.GPT2LMHeadModel(config).bfloat16()

    expected = dict(build(0).float().state_dict())
    streamckpt.save(run, gemini.boost(build(0), tp_size=2, chunk=1024))
    assert_same_items(dict(streamckpt.load(run).state["model"]), expected)
    wider = gemini.boost(build(1), tp_size=4)
    streamckpt.load(run, wider)
    assert_same_items(gemini.own_state_dict(wider["model"]), expected)


def _split_by_hand(folder):
    """Each pair of ranks shards its own half of the rows, which only `layouts` tells of."""
    half = dist.get_rank() // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][half]

    def build(init, keep_gathered):
        models.seed(init + half)
        layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        layers[1].weight = layers[0].weight
        adam = gemini.colossalai().nn.optimizer.HybridAdam(layers.parameters())
        shapes = gemini.colossalai().booster.plugin.gemini_plugin.get_param_info(adam)
        chunks = {2: {"chunk_size": 16, "keep_gathered": keep_gathered}}
        model = gemini.colossalai().zero.GeminiDDP(layers, chunks, zero_group=group, mixed_precision=torch.bfloat16)
        return {"model": model, "optim": gemini.colossalai().zero.GeminiOptimizer(adam, model, params_info=shapes)}

    rows = streamckpt.Layout((6,)).split(0, half, 2)
    layouts = {
        "model.1.weight": streamckpt.Layout((6, 3)).split(0, half, 2),
        "model.0.bias": rows,
        "model.1.bias": rows,
    }
    state = build(0, keep_gathered=False)
    state["optim"].backward(state["model"](torch.ones(3)).sum())
    state["optim"].step()
    streamckpt.save(folder, state, layouts=layouts)
    weights = gemini.weights(state["model"])
    stored = streamckpt.load(folder).state["model"]
    assert_same_items({name: tensor.chunk(2)[half] for name, tensor in stored.items()}, weights)
    for keep_gathered in (False, True):
        other = build(2, keep_gathered)
        streamckpt.load(folder, other, layouts=layouts)
        assert_same(gemini.weights(other["model"]), weights)
        assert_same(gemini.moments(other), gemini.moments(state))
    with pytest.raises(streamckpt.LayoutError, match=r"0.bias has shape \(3,\), but its layout selects \(6,\)"):
        streamckpt.load(folder, state, layouts=layouts | {"model.0.bias": streamckpt.Layout((6,))})


def _all_tensor_parallelism(folder):
    _tensor_parallel(folder / "layers")
    _dropout(folder / "dropout")
    _split_by_hand(folder / "by_hand")
    _own_policy(folder / "gpt2")


def test_tensor_parallelism_resumes_and_loads_to_and_from_none(tmp_path):
    passes_on_ranks(4, _all_tensor_parallelism, tmp_path)


def _train_a_language_model(run, with_lora):
    import peft
    import transformers

    gemini.colossalai()
    models.seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    state = gemini.boost(model, chunk=24 if with_lora else 256)
    tokens = torch.arange(8).view(1, 8) + dist.get_rank()
    state["optim"].backward(state["model"](input_ids=tokens, labels=tokens).loss)
    gemini.step(state)
    streamckpt.save(run, state, trainable_only=with_lora)
    static = streamckpt.static_model(state["model"], only_rank_0=False)
    assert static(tokens).logits.isfinite().all()
    return gemini.weights(state["model"])


def test_a_transformers_model_merges_into_its_own_folder(run, tmp_path):
    import transformers

    masters = passes_on_ranks(2, _train_a_language_model, run, False)[0]
    streamckpt.merge(run, tmp_path / "out", format="huggingface")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_same_items(_parameters(model), masters)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_lora_adapter_merges_into_its_own_folder(run, tmp_path):
    masters = passes_on_ranks(2, _train_a_language_model, run, True)[0]
    streamckpt.merge(run, tmp_path / "out", format="huggingface")
    expected = {name.replace(".default", ""): tensor for name, tensor in masters.items() if "lora_" in name}
    assert_same_items(safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors"), expected)
