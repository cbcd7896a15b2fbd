"""Tiny torchtitan recipes, made of its own models, tokenizer and data loader."""

import json
import random
from functools import partial

from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common import decoder_sharding as sharding
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.trainer import Trainer

DIM = 32
HEADS = 4
KV_HEADS = 2
LAYERS = 4
HIDDEN = 48
EXPERTS = 4
VOCABULARY = 64
LENGTH = 16


def write_assets(folder):
    """A tokenizer and a data set."""
    folder.mkdir()
    words = ["<s>", "</s>", *(f"w{number}" for number in range(VOCABULARY - 2))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    rng = random.Random(0)
    texts = [" ".join(rng.choices(words[2:], k=rng.randint(3, 30))) for _ in range(300)]
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def _ends(parallelism):
    enable_sp = parallelism.enable_sequence_parallel
    normal = {"weight": partial(nn.init.normal_, std=0.1)}
    return {
        "max_context_length": LENGTH,
        "dim": DIM,
        "vocab_size": VOCABULARY,
        "tok_embeddings": Embedding.Config(
            num_embeddings=VOCABULARY,
            embedding_dim=DIM,
            param_init=normal,
            sharding_config=sharding.token_embedding_sharding_config(enable_sp=enable_sp),
        ),
        "norm": RMSNorm.Config(
            normalized_shape=DIM,
            param_init={"weight": nn.init.ones_},
            sharding_config=sharding.pre_lm_head_norm_sharding_config(enable_sp=enable_sp),
        ),
        "lm_head": Linear.Config(
            in_features=DIM,
            out_features=VOCABULARY,
            param_init=normal,
            sharding_config=sharding.lm_head_sharding_config(),
        ),
    }


def llama(parallelism, tied=False):
    layers = llama3._build_llama3_layers(
        n_layers=LAYERS,
        dim=DIM,
        n_heads=HEADS,
        n_kv_heads=KV_HEADS,
        hidden_dim=HIDDEN,
        rope=ComplexRoPE.Config(dim=DIM // HEADS, max_context_length=LENGTH, theta=10000),
        attn_backend="flex",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return llama3.Llama3Model.Config(**_ends(parallelism), layers=layers, enable_weight_tying=tied)


def mixture(parallelism):
    layers = qwen3._build_qwen3_moe_layers(
        n_layers=LAYERS,
        dim=DIM,
        n_heads=HEADS,
        n_kv_heads=KV_HEADS,
        head_dim=DIM // HEADS,
        moe_hidden_dim=HIDDEN,
        num_experts=EXPERTS,
        top_k=2,
        rope=CosSinRoPE.Config(dim=DIM // HEADS, max_context_length=LENGTH, theta=10000),
        attn_backend="flex",
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    for layer in layers:
        layer.feed_forward.load_balance_coeff = 1e-3  # So that a buffer is trained too.
    return qwen3.Qwen3Model.Config(**_ends(parallelism), layers=layers)


MODELS = {"llama": llama, "tied": partial(llama, tied=True), "mixture": mixture}


def _parallelism(tp=1, pp=1, ep=1, replicas=1, schedule="1F1B"):
    """The ranks that are left over shard with FSDP."""
    return ParallelismConfig(
        data_parallel_replicate_degree=replicas,
        tensor_parallel_degree=tp,
        pipeline_parallel_degree=pp,
        pipeline_parallel_schedule=schedule,
        expert_parallel_degree=ep,
        num_pp_microbatches=4 if pp > 1 else 1,
    )


def recipe(assets, *, model="llama", steps=6, ema=False, dtype="float32", is_seed=False, **layout):
    parallelism = _parallelism(**layout)
    documents = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(f"{assets}/data.jsonl",)), processor=TextProcessor.Config()
    )
    optimizers = [AdamW.Config(pattern="norm", lr=2e-3, weight_decay=0), AdamW.Config(pattern=".*", lr=1e-2)]
    config = Trainer.Config(
        model=MODELS[model](parallelism),
        parallelism=parallelism,
        create_seed_checkpoint=is_seed,
        hf_assets_path=str(assets),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=optimizers),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2, total_steps=12),
            ema=EMA.Config(decays=[0.9]) if ema else None,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=2 * LENGTH,
            max_context_length=LENGTH,
            steps=steps,
            dtype=dtype,
            disable_cuda_graphs=True,
        ),
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=documents)),
    )
    if "ZeroBubble" in parallelism.pipeline_parallel_schedule:  # Its two backward passes cannot both recompute.
        config.activation_remat = None
    config.debug.seed = 0
    config.debug.enable_structured_logging = False
    return config
