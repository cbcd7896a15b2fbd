"""A small GPT that trains through Megatron's own wrappers, optimizers and schedules, on any layout."""

import dataclasses
import multiprocessing
import types

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    FullyShardedDataParallel,
    TorchFullyShardedDataParallel,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.support import megatron_cpu

LENGTH = 8
TOKENS = 30  # The real size of the vocabulary.


@dataclasses.dataclass(frozen=True)
class Setup:
    """A layout, a model and an optimizer. The ranks that are left over are data-parallel."""

    tp: int = 1
    pp: int = 1
    chunks: int | None = None
    ep: int = 1
    etp: int | None = None
    first_stage_layers: int | None = None
    layers: int = 4
    vocabulary: int = 32
    tied: bool = True
    experts: str | None = None  # "sequential" or "grouped".
    dtype: torch.dtype = torch.bfloat16
    dropout: float = 0.0
    distributed: bool = False
    overlap: bool = False
    gathers_in_step: bool = False
    fsdp: str | None = None  # "torch", or a sharding strategy of Megatron-FSDP.
    instances: int = 1  # Of the distributed optimizer.
    layer_wise: bool = False
    offloaded: float = 0.0  # The fraction of the optimizer that is on the CPU.
    precision_aware: bool = False
    frozen: str | None = None  # The parameters with this in their names.
    predicted_tokens: int | None = None
    on_gpu: bool = False
    transformer_engine: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def at_size_1(self):
        return self.but(tp=1, pp=1, chunks=None, ep=1, etp=None, first_stage_layers=None)


def configure(setup, seed):
    """Sets up Megatron's parallel state anew, seeds it as Megatron-LM does, and returns the model's config."""
    if not setup.on_gpu:
        megatron_cpu.patch()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        setup.tp,
        setup.pp,
        setup.chunks,
        expert_model_parallel_size=setup.ep,
        expert_tensor_parallel_size=setup.etp,
        num_distributed_optimizer_instances=setup.instances,
    )
    seed += 100 * parallel_state.get_pipeline_model_parallel_rank()
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    experts = {}
    if setup.experts:
        experts = {
            "num_moe_experts": 4,
            "moe_layer_freq": [0] + [1] * (setup.layers - 1),
            "moe_grouped_gemm": setup.experts == "grouped",
            "moe_ffn_hidden_size": 8,
            "moe_shared_expert_intermediate_size": 12,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_load_balancing_type": "none",
            "moe_token_dispatcher_type": "alltoall",
        }
    return TransformerConfig(
        num_layers=setup.layers,
        hidden_size=16,
        num_attention_heads=4,
        ffn_hidden_size=24,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=not setup.experts,
        hidden_dropout=setup.dropout,
        attention_dropout=setup.dropout,
        init_method_std=0.3,
        transformer_impl="transformer_engine" if setup.transformer_engine else "local",
        use_cpu_initialization=True,
        params_dtype=setup.dtype,
        pipeline_dtype=setup.dtype,
        bf16=setup.dtype == torch.bfloat16,
        fp16=setup.dtype == torch.float16,
        tensor_model_parallel_size=setup.tp,
        pipeline_model_parallel_size=setup.pp,
        virtual_pipeline_model_parallel_size=setup.chunks,
        num_layers_in_first_pipeline_stage=setup.first_stage_layers,
        expert_model_parallel_size=setup.ep,
        expert_tensor_parallel_size=setup.etp,
        # In 0.16.1 it passes an argument that the wrapper for torch's FSDP does not take. That needs no finishing.
        finalize_model_grads_func=None if setup.fsdp == "torch" else finalize_model_grads,
        mtp_num_layers=setup.predicted_tokens,
        **experts,
    )


def build_chunk(setup, config, stage=None):
    spec = get_gpt_decoder_block_spec(config, setup.transformer_engine, vp_stage=stage)
    mtp_spec = setup.predicted_tokens and get_gpt_mtp_block_spec(config, spec, setup.transformer_engine, stage)
    chunk = GPTModel(
        config,
        spec,
        setup.vocabulary,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=setup.tied,
        position_embedding_type="rope" if setup.predicted_tokens else "learned_absolute",
        mtp_block_spec=mtp_spec,
        vp_stage=stage,
    )
    for name, parameter in chunk.named_parameters():
        parameter.requires_grad = not (setup.frozen and setup.frozen in name)
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if setup.on_gpu:
        chunk.cuda()
    return chunk if setup.dtype == torch.float32 else Float16Module(config, chunk)


def build(setup, seed):
    """The state of a job: the list of this rank's chunks, the optimizer and the scheduler."""
    config = configure(setup, seed)
    wrapper_config = DistributedDataParallelConfig(
        use_distributed_optimizer=setup.distributed,
        overlap_grad_reduce=setup.distributed,  # Without it there is only one bucket.
        overlap_param_gather=setup.overlap,
        grad_reduce_in_fp32=True,
        bucket_size=1500,
        num_distributed_optimizer_instances=setup.instances,
    )
    wrap = DistributedDataParallel
    if setup.fsdp == "torch":
        wrap = TorchFullyShardedDataParallel
    elif setup.fsdp:
        wrap = FullyShardedDataParallel
        wrapper_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, use_megatron_fsdp=True, data_parallel_sharding_strategy=setup.fsdp
        )
    stages = range(setup.chunks) if setup.chunks else [None]
    chunks = [build_chunk(setup, config, stage) for stage in stages]
    chunks = [wrap(config, wrapper_config, chunk) for chunk in chunks]
    if setup.distributed and not setup.fsdp:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if setup.chunks else chunks[0].no_sync
    return with_optimizer(setup, config, chunks)


def with_optimizer(setup, config, chunks):
    optimizer_config = OptimizerConfig(
        lr=0.01,
        min_lr=0.001,
        bf16=config.bf16,
        fp16=config.fp16,
        params_dtype=setup.dtype,
        initial_loss_scale=64.0,
        loss_scale_window=2,
        use_distributed_optimizer=setup.distributed,
        overlap_param_gather=setup.overlap,
        overlap_param_gather_with_optimizer_step=setup.gathers_in_step,
        optimizer_cpu_offload=setup.offloaded > 0,
        optimizer_offload_fraction=setup.offloaded,
        use_precision_aware_optimizer=setup.precision_aware,
        pin_cpu_grads=setup.on_gpu,
    )
    if setup.layer_wise:  # It makes the masters itself.
        parts = get_megatron_optimizer(dataclasses.replace(optimizer_config, bf16=False), chunks).chained_optimizers
        groups = ProcessGroupCollection.use_mpu_process_groups()
        optimizer = LayerWiseDistributedOptimizer(parts, optimizer_config, groups)
    else:
        optimizer = get_megatron_optimizer(optimizer_config, chunks)
    config.grad_scale_func = optimizer.scale_loss
    scheduler = OptimizerParamScheduler(optimizer, 0.001, 0.01, 0.001, 2, 10, "cosine", 0.01, 0.1, 10, "linear")
    return {"model": chunks, "optim": optimizer, "sched": scheduler}


def _forward_step(batches, chunk):
    device = torch.cuda.current_device()
    tokens = next(batches).to(device)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    positions = torch.arange(LENGTH, device=device).expand(2, LENGTH)
    output = chunk(tokens, positions, mask, labels=tokens.roll(-1, 1))
    return output, lambda losses: (losses.float().mean(), losses.detach().float().mean())


def run_schedule(chunks, step, *, forward_only=False):
    """One global batch, which is the same on any layout. Returns its loss, on all ranks."""
    ranks = parallel_state.get_data_parallel_world_size()
    batch = torch.randint(TOKENS, (4, 2, LENGTH), generator=torch.Generator().manual_seed(step))
    own = batch[parallel_state.get_data_parallel_rank() :: ranks]
    for chunk in chunks:
        chunk.train(not forward_only)
    losses = get_forward_backward_func()(
        forward_step_func=_forward_step,
        data_iterator=[iter(own) for _ in chunks],
        model=chunks,
        num_microbatches=len(own),
        seq_length=LENGTH,
        micro_batch_size=2,
        forward_only=forward_only,
    )
    total = torch.tensor([float(sum(losses)), len(losses)], device=torch.cuda.current_device())
    dist.all_reduce(total)
    return float(total[0] / total[1])


def train(state, steps):
    """Returns the loss of each step."""
    losses = []
    for step in steps:
        for chunk in state["model"]:
            chunk.zero_grad_buffer()
        state["optim"].zero_grad()
        losses.append(run_schedule(state["model"], step))
        state["optim"].step()
        state["sched"].step(1)
    return losses


def local_state(state):
    """Copies of all that this rank holds, as Megatron's own objects give it."""
    for chunk in state["model"]:
        if isinstance(chunk, DistributedDataParallel) and chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)
    parts = getattr(state["optim"], "chained_optimizers", [state["optim"]])
    groups = [(part, group) for part in parts for group in part.param_groups]
    found = {
        "weights": [dict(chunk.state_dict()) for chunk in state["model"]],
        "stepped": [[(tensor, dict(part.state[tensor])) for tensor in group["params"]] for part, group in groups],
        "settings": [{**group, "params": None} for _, group in groups],
        "scalers": [part.grad_scaler.state_dict() for part in parts if getattr(part, "grad_scaler", None)],
        "sched": state["sched"].state_dict(),
        "tracker": tensor_parallel.get_cuda_rng_tracker().get_states(),
    }
    return torch.utils._pytree.tree_map_only(torch.Tensor, _local_copy, found)


def save_as_megatron(records, folder):
    """Writes one of Megatron's own checkpoints into a folder that exists."""
    results = multiprocessing.get_context("fork").SimpleQueue()  # Megatron's takes seconds to start.
    filesystem_async._results_queue = types.SimpleNamespace(put=results.put, get_nowait=results.get)
    dist_checkpointing.save(records, str(folder))


def _local_copy(tensor):
    tensor = tensor.detach()
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu().clone()
