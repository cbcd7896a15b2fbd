"""Makes torchtitan's trainer run on gloo ranks. Only devices and kernels are replaced, and nothing of its sharding.

The package imports this first, since torchtitan reads its device when its modules are imported.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def _nothing(*arguments):
    pass


utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    current_device=lambda: 0,
    empty_cache=_nothing,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=_nothing,
    set_device=_nothing,
    synchronize=_nothing,
)


def _attention(query, key, value, *, block_mask, scale, enable_gqa, **options):
    """FlexAttention has no backward pass on the CPU."""
    length = query.shape[2]
    mask = torch.nn.attention.flex_attention.create_mask(block_mask.mask_mod, 1, 1, length, length, "cpu")
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, attn_mask=mask, scale=scale, enable_gqa=enable_gqa), None


@torch.library.impl("aten::mm.dtype", "CPU")
def _mm_into_wider_dtype(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


@torch.library.impl("aten::addmm.dtype_out", "CPU")
def _addmm_into_wider_dtype(summand, left, right, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(summand, left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)


def _uneven_all_to_all(outputs, inputs, group):
    """gloo takes chunks of different sizes only as parts of one tensor."""
    sizes = [len(chunk) for chunk in outputs]
    received = torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(chunk) for chunk in inputs], group=group)
    for output, chunk in zip(outputs, received.split(sizes), strict=True):
        output.copy_(chunk)


def _divide_without_premul_sum(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """gloo cannot scale while it sums."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def _replace_kernels():
    from torchtitan.models.common.attention import FlexInnerAttention

    FlexInnerAttention.compiled_flex_attn = staticmethod(_attention)
    torch.compiler.set_stance("force_eager")  # Compiling would take most of the time.
    dist.all_to_all = _uneven_all_to_all
    FSDPModule.set_gradient_divide_factor = _divide_without_premul_sum


_replace_kernels()
