"""A GPT in two pipeline stages, with Megatron-Core's distributed optimizer. It needs a GPU for each rank.

torchrun --standalone --nproc-per-node 2 examples/with_megatron.py runs/megatron

More ranks are data-parallel. The run also resumes with other values of TENSOR_PARALLEL and PIPELINE_PARALLEL.
"""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import streamckpt

TENSOR_PARALLEL = 1
PIPELINE_PARALLEL = 2
VOCABULARY = 128
LENGTH = 16

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(TENSOR_PARALLEL, PIPELINE_PARALLEL)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(100 * parallel_state.get_pipeline_model_parallel_rank())

config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    tensor_model_parallel_size=TENSOR_PARALLEL,
    pipeline_model_parallel_size=PIPELINE_PARALLEL,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    VOCABULARY,
    LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
    share_embeddings_and_output_weights=True,
).cuda()
wrapper_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
model = DistributedDataParallel(config, wrapper_config, Float16Module(config, gpt))
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=True), [model])


def forward_step(batches, stage):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH).expand_as(tokens).cuda()
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    return stage(tokens, positions, mask, labels=tokens), lambda losses: (losses.mean(), {})


with streamckpt.Checkpointer(sys.argv[1], {"model": model, "optim": optimizer}, every=10, keep=2) as ckpt:
    for step in ckpt.steps(30):
        seed = step * parallel_state.get_data_parallel_world_size() + parallel_state.get_data_parallel_rank()
        batches = torch.randint(VOCABULARY, (2, 4, LENGTH), generator=torch.Generator().manual_seed(seed))
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=model,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=4,
        )
        optimizer.step()

if dist.get_rank() == 0:
    print(streamckpt.checkpoints(sys.argv[1])[-1])
dist.destroy_process_group()
