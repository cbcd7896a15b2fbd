"""A gated MLP under Megatron-Core's tensor parallelism, on the CPU. Any number of ranks that divides 64 can resume it.

torchrun --standalone --nproc-per-node 2 examples/with_megatron.py runs/megatron
"""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules

import streamckpt

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(dist.get_world_size())
torch.manual_seed(0)
config = TransformerConfig(
    num_layers=1,
    hidden_size=32,
    num_attention_heads=dist.get_world_size(),
    ffn_hidden_size=64,
    gated_linear_unit=True,
    activation_func=torch.nn.functional.silu,
    tensor_model_parallel_size=dist.get_world_size(),
    use_cpu_initialization=True,
)
layers = MLPSubmodules(linear_fc1=tensor_parallel.ColumnParallelLinear, linear_fc2=tensor_parallel.RowParallelLinear)
model = MLP(config, layers)
optimizer = torch.optim.AdamW(model.parameters())

with streamckpt.Checkpointer(sys.argv[1], {"model": model, "optim": optimizer}, every=10, keep=2) as ckpt:
    for _step in ckpt.steps(30):
        features = torch.randn(8, 2, 32)
        output, bias = model(features)
        torch.nn.functional.mse_loss(output + bias, features.sin()).backward()
        optimizer.step()
        optimizer.zero_grad()

if dist.get_rank() == 0:
    print(streamckpt.checkpoints(sys.argv[1])[-1])
dist.destroy_process_group()
