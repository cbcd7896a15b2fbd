"""A model as MindSpeed's LayerZeRO leaves it, which itself needs an NPU: nested wrappers, and flat parameter shards."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from streamckpt import Layout
from tests.support.compare import counting

FULL = {"0.weight": counting(4, 3), "0.bias": counting(4, start=20), "1.weight": counting(2, 4, start=30)}
# A shard of a (4, 6) weight, whose record has a negative dimension, for each of 4 ranks.
METAS = [{"tp_shard_dims": [0, -1], "tp_num_parts": [2, 2], "tp_rank": rank} for rank in range(4)]


class LayerZeRO3(nn.Module):
    def __init__(self, module):
        super().__init__()
        self._zero3_wrapped_module = module


def plain():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2, bias=False))


def build(factor):
    """This rank's state, with `factor` times `FULL` for its weights, and its layouts under LayerZeRO's own names."""
    layers = plain()
    infos = {}
    for name, full in FULL.items():
        length = full.numel() // dist.get_world_size()
        start = length * dist.get_rank()
        parameter = layers.get_parameter(name)
        parameter.data = full.flatten()[start : start + length] * factor
        infos[parameter] = {"shape": full.shape, "in_shard": True, "intra_param_start_idx": start}
        infos[parameter]["intra_param_end_idx"] = start + length - 1
    layers[0] = LayerZeRO3(checkpoint_wrapper(layers[0]))
    model = LayerZeRO3(layers)

    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = -parameter.detach()
    keyed = model.state_dict(keep_vars=True).items()
    layouts = {f"model.{key}": Layout.from_shard_flatten_info(infos[parameter]) for key, parameter in keyed}
    return {"model": model, "optim": optimizer}, layouts
